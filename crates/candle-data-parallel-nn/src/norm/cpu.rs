use candle_core::{Result, Tensor};

use super::Norm;
use crate::kernel::{Float, ReadGuard, from_rows, rows_of, sum, widened};
use crate::linear::column_sums;

/// A row's mean, and one over its deviation.
fn statistics<A: Float>(norm: Norm, x: &[A]) -> (A, A) {
    let count = A::from_f64(x.len() as f64);
    let mean = if norm.remove_mean { sum(x.len(), |i| x[i]) / count } else { A::zero() };
    let variance = sum(x.len(), |i| (x[i] - mean) * (x[i] - mean)) / count;
    (mean, (variance + A::from_f64(norm.eps)).sqrt().recip())
}

pub(super) fn forward<A: Float>(norm: Norm, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let (_, width) = rows_of(x)?;
    let weight: Vec<A> = widened::<A>(weight)?.to_vec1()?;
    let bias = bias.map_or(Ok(vec![A::zero(); width]), |bias| widened::<A>(bias)?.to_vec1())?;
    let wide = widened::<A>(x)?;
    let guard = ReadGuard::of(&wide);
    let values = guard.values::<A>()?;
    from_rows(x.shape(), x.dtype(), |row, out: &mut [A]| {
        let x = &values[row * width..][..width];
        let (mean, scale) = statistics(norm, x);
        (0..width).for_each(|i| out[i] = (x[i] - mean) * scale * weight[i] + bias[i]);
    })
}

/// The gradients of the input, and of the weight if that `is_trained`.
pub(super) fn backward<A: Float>(
    norm: Norm,
    x: &Tensor,
    weight: &Tensor,
    gradient: &Tensor,
    is_trained: bool,
) -> Result<(Tensor, Option<Tensor>)> {
    let (_, width) = rows_of(x)?;
    let count = A::from_f64(width as f64);
    let weight: Vec<A> = widened::<A>(weight)?.to_vec1()?;
    let wide = [widened::<A>(x)?, widened::<A>(gradient)?];
    let guards = wide.each_ref().map(ReadGuard::of);
    let values = guards[0].values::<A>()?;
    let gradients = guards[1].values::<A>()?;
    let row_of = |row: usize| (&values[row * width..][..width], &gradients[row * width..][..width]);
    let of_x = from_rows(x.shape(), x.dtype(), |row, out: &mut [A]| {
        let (x, gradient) = row_of(row);
        let (mean, scale) = statistics(norm, x);
        let shift = if norm.remove_mean { sum(width, |i| gradient[i] * weight[i]) / count } else { A::zero() };
        let slope = sum(width, |i| gradient[i] * weight[i] * (x[i] - mean) * scale) / count;
        (0..width).for_each(|i| out[i] = (gradient[i] * weight[i] - shift - (x[i] - mean) * scale * slope) * scale);
    })?;
    let of_weight = || {
        let terms = from_rows(x.shape(), A::DTYPE, |row, out: &mut [A]| {
            let (x, gradient) = row_of(row);
            let (mean, scale) = statistics(norm, x);
            (0..width).for_each(|i| out[i] = gradient[i] * (x[i] - mean) * scale);
        })?;
        column_sums(&terms)?.to_dtype(x.dtype())
    };
    Ok((of_x, is_trained.then(of_weight).transpose()?))
}
