use candle_core::{Result, Tensor};

use crate::kernel::cpu::{Float, ReadGuard, WriteGuard, each_row, sum_rows, widened};
use crate::kernel::rows_of;

pub(super) fn copy<A: Float>(target: &Tensor, source: &Tensor) -> Result<()> {
    let (_, middle, inner, width) = target.dims4()?;
    let start = |view: &Tensor, row: usize| {
        let strides = view.stride();
        row / (middle * inner) * strides[0] + row / inner % middle * strides[1] + row % inner * strides[2]
    };
    let from = ReadGuard::of(source);
    let from = from.view::<A>()?;
    let mut to = WriteGuard::of(target);
    let to = to.view::<A>()?;
    let copy_row = |row: usize, to: &mut [A]| to.copy_from_slice(&from[start(source, row)..][..width]);
    if target.is_contiguous() {
        each_row(to, width, copy_row);
    } else {
        (0..target.elem_count() / width).for_each(|row| copy_row(row, &mut to[start(target, row)..][..width]));
    }
    Ok(())
}

pub(super) fn column_sums<A: Float>(x: &Tensor) -> Result<Tensor> {
    let (rows, width) = rows_of(x)?;
    let wide = widened::<A>(x)?;
    let guard = ReadGuard::of(&wide);
    let values = guard.values::<A>()?;
    let sums = sum_rows(
        rows,
        width,
        #[inline(always)]
        |row, sums: &mut [A]| {
            for (sum, &value) in sums.iter_mut().zip(&values[row * width..]) {
                *sum += value;
            }
        },
    );
    sums?.to_dtype(x.dtype())
}

pub(super) fn scale<A: Float>(target: &Tensor, x: &Tensor, factor: &Tensor) -> Result<()> {
    const RUN: usize = 4096;
    let factor = factor.to_scalar::<A>()?;
    let guard = ReadGuard::of(x);
    let values = guard.values::<A>()?;
    each_row(
        WriteGuard::of(target).values()?,
        RUN,
        #[inline(always)]
        |run, out: &mut [A]| {
            for (out, &value) in out.iter_mut().zip(&values[run * RUN..]) {
                *out = value * factor;
            }
        },
    );
    Ok(())
}
