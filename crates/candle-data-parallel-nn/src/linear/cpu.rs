use candle_core::{Device, Result, Tensor};

use crate::kernel::{Float, ReadGuard, from_rows, rows_of, widened};

pub(super) fn add_bias<A: Float>(y: Tensor, bias: &Tensor) -> Result<Tensor> {
    let bias: Vec<A> = widened::<A>(bias)?.to_vec1()?;
    let wide = widened::<A>(&y)?;
    let guard = ReadGuard::of(&wide);
    let values = guard.values::<A>()?;
    from_rows(y.shape(), y.dtype(), |row, out: &mut [A]| {
        let sums = values[row * bias.len()..].iter().zip(&bias).map(|(&value, &bias)| value + bias);
        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum);
    })
}

pub(super) fn column_sums<A: Float>(x: &Tensor) -> Result<Tensor> {
    let (_, width) = rows_of(x)?;
    let wide = widened::<A>(x)?;
    let guard = ReadGuard::of(&wide);
    // In `f64`, because a running sum over many rows would round away the later ones.
    let mut sums = vec![0f64; width];
    for row in guard.values::<A>()?.chunks(width.max(1)) {
        sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += candle_core::WithDType::to_f64(value));
    }
    Tensor::from_vec(sums, width, &Device::Cpu)?.to_dtype(x.dtype())
}
