use candle_core::{Result, Tensor};

use crate::kernel::cpu::{Float, ReadGuard, exponentiate, from_rows, scale, sum, sum_pairs, widened};
use crate::kernel::rows_of;

pub(super) fn forward<A: Float>(x: &Tensor, is_log: bool) -> Result<Tensor> {
    let (_, width) = rows_of(x)?;
    let wide = widened::<A>(x)?;
    let guard = ReadGuard::of(&wide);
    let values = guard.values::<A>()?;
    from_rows(
        x.shape(),
        x.dtype(),
        #[inline(always)]
        |row, out: &mut [A]| {
            let x = &values[row * width..][..width];
            out.copy_from_slice(x);
            let (largest, total) = exponentiate(out);
            if !is_log {
                return scale(out, total.recip());
            }
            let log = total.ln();
            for (out, &value) in out.iter_mut().zip(x) {
                *out = value - largest - log;
            }
        },
    )
}

pub(super) fn backward<A: Float>(y: &Tensor, gradient: &Tensor, is_log: bool) -> Result<Tensor> {
    let (_, width) = rows_of(y)?;
    let wide = [widened::<A>(y)?, widened::<A>(gradient)?];
    let guards = wide.each_ref().map(ReadGuard::of);
    let outputs = guards[0].values::<A>()?;
    let gradients = guards[1].values::<A>()?;
    from_rows(
        y.shape(),
        y.dtype(),
        #[inline(always)]
        |row, out: &mut [A]| {
            let y = &outputs[row * width..][..width];
            let gradient = &gradients[row * width..][..width];
            let total = if is_log { sum(gradient) } else { sum_pairs(gradient, y, |gradient, y| gradient * y) };
            for ((out, &y), &gradient) in out.iter_mut().zip(y).zip(gradient) {
                *out = if is_log { gradient - y.exponential() * total } else { y * (gradient - total) };
            }
        },
    )
}
