#![allow(unsafe_code)]

use candle_core::{Result, Tensor};

use crate::kernel::Argument::{Count, Values};
use crate::kernel::{Kernel, ROWS, blocks_for_rows, empty_like, packed, rows_of};

static KERNEL: Kernel = Kernel::new(&[ROWS, include_str!("kernel.cu")]);

pub(super) fn forward(x: &Tensor, is_log: bool) -> Result<Tensor> {
    let (rows, width) = rows_of(x)?;
    let y = empty_like(x)?;
    let arguments = [Values(&y), Values(&packed(x)?), Count(rows), Count(width), Count(is_log.into())];
    // SAFETY: the signature of `forward`, with two tensors of one shape and type.
    unsafe { KERNEL.launch("forward", x, blocks_for_rows(rows), &arguments)? };
    Ok(y)
}

pub(super) fn backward(y: &Tensor, gradient: &Tensor, is_log: bool) -> Result<Tensor> {
    let (rows, width) = rows_of(y)?;
    let of_x = empty_like(y)?;
    let arguments = [Values(&of_x), Values(y), Values(gradient), Count(rows), Count(width), Count(is_log.into())];
    // SAFETY: the signature of `backward`; a gradient has the shape and type of its tensor.
    unsafe { KERNEL.launch("backward", y, blocks_for_rows(rows), &arguments)? };
    Ok(of_x)
}
