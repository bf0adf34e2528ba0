use candle_core::{Result, Tensor};

use crate::kernel::{Float, ReadGuard, from_rows, rows_of, sum, widened};

pub(crate) fn largest<A: Float>(row: &[A]) -> A {
    row.iter().fold(A::neg_infinity(), |largest, &value| if value > largest { value } else { largest })
}

/// Writes `exp(row - largest)` to `out`, and gives their sum.
pub(crate) fn exponentials<A: Float>(row: &[A], largest: A, out: &mut [A]) -> A {
    out.iter_mut().zip(row).for_each(|(out, &value)| *out = (value - largest).exp());
    sum(out.len(), |i| out[i])
}

pub(super) fn forward<A: Float>(x: &Tensor, is_log: bool) -> Result<Tensor> {
    let (_, width) = rows_of(x)?;
    let wide = widened::<A>(x)?;
    let guard = ReadGuard::of(&wide);
    let values = guard.values::<A>()?;
    from_rows(x.shape(), x.dtype(), |row, out: &mut [A]| {
        let x = &values[row * width..][..width];
        let largest = largest(x);
        let total = exponentials(x, largest, out);
        if is_log {
            let log = total.ln();
            out.iter_mut().zip(x).for_each(|(out, &value)| *out = value - largest - log);
        } else {
            out.iter_mut().for_each(|out| *out /= total);
        }
    })
}

pub(super) fn backward<A: Float>(y: &Tensor, gradient: &Tensor, is_log: bool) -> Result<Tensor> {
    let (_, width) = rows_of(y)?;
    let wide = [widened::<A>(y)?, widened::<A>(gradient)?];
    let guards = wide.each_ref().map(ReadGuard::of);
    let outputs = guards[0].values::<A>()?;
    let gradients = guards[1].values::<A>()?;
    from_rows(y.shape(), y.dtype(), |row, out: &mut [A]| {
        let y = &outputs[row * width..][..width];
        let gradient = &gradients[row * width..][..width];
        if is_log {
            let total = sum(width, |i| gradient[i]);
            (0..width).for_each(|i| out[i] = gradient[i] - y[i].exp() * total);
        } else {
            let mean = sum(width, |i| gradient[i] * y[i]);
            (0..width).for_each(|i| out[i] = y[i] * (gradient[i] - mean));
        }
    })
}
