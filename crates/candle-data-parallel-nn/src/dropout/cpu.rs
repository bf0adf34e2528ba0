use candle_core::{Result, Tensor};

use super::Mask;
use crate::kernel::cpu::{Float, ReadGuard, from_rows, widened};
use crate::replay::mix;

pub(super) fn apply<A: Float>(mask: Mask, x: &Tensor) -> Result<Tensor> {
    let wide = widened::<A>(x)?;
    let guard = ReadGuard::of(&wide);
    let values = guard.values::<A>()?;
    let scale = A::from_f64(mask.scale);
    from_rows(
        x.shape(),
        x.dtype(),
        #[inline(always)]
        |row, out: &mut [A]| {
            for (index, out) in (row * out.len()..).zip(out) {
                let is_kept = (mix(mask.key.wrapping_add(index as u64)) >> 32) as u32 >= mask.threshold;
                *out = values[index] * if is_kept { scale } else { A::zero() };
            }
        },
    )
}
