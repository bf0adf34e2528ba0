use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::IGNORE;
use crate::kernel::{Float, ReadGuard, from_rows, rows_of, sum, widened};
use crate::softmax::cpu::{exponentials, largest};

/// Each row's loss, in the arithmetic type.
pub(super) fn losses<A: Float>(scores: &Tensor, targets: &Tensor) -> Result<Tensor> {
    let (rows, width) = rows_of(scores)?;
    let wide = widened::<A>(scores)?;
    let guard = ReadGuard::of(&wide);
    let loss = |(row, target): (&[A], u32)| {
        if target == IGNORE {
            return A::zero();
        }
        let largest = largest(row);
        sum(width, |i| (row[i] - largest).exp()).ln() - (row[target as usize] - largest)
    };
    let all =
        guard.values::<A>()?.par_chunks(width).zip(targets.to_vec1::<u32>()?).with_min_len((16 << 10) / width + 1);
    Tensor::from_vec(all.map(loss).collect(), rows, scores.device())
}

/// `gradient` is that of the mean over `counted` rows.
pub(super) fn backward<A: Float>(scores: &Tensor, targets: &Tensor, gradient: &Tensor, counted: f64) -> Result<Tensor> {
    let (_, width) = rows_of(scores)?;
    let scale = widened::<A>(gradient)?.to_scalar::<A>()? / A::from_f64(counted);
    let targets = targets.to_vec1::<u32>()?;
    let wide = widened::<A>(scores)?;
    let guard = ReadGuard::of(&wide);
    let values = guard.values::<A>()?;
    from_rows(scores.shape(), scores.dtype(), |row, out: &mut [A]| {
        if targets[row] == IGNORE {
            return;
        }
        let scores = &values[row * width..][..width];
        let factor = scale / exponentials(scores, largest(scores), out);
        out.iter_mut().for_each(|out| *out *= factor);
        out[targets[row] as usize] -= scale;
    })
}
