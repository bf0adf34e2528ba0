#![allow(unsafe_code)]

use candle_core::{Result, Tensor};

use crate::kernel::Argument::{Count, Float, Values};
use crate::kernel::{Kernel, ROWS, arithmetic_dtype, blocks_for_rows, empty_like, packed, rows_of};

static KERNEL: Kernel = Kernel::new(&[ROWS, include_str!("kernel.cu")]);

pub(super) fn losses(scores: &Tensor, targets: &Tensor) -> Result<Tensor> {
    let (rows, width) = rows_of(scores)?;
    let losses = runtime::empty(rows, arithmetic_dtype(scores.dtype()), scores.device())?;
    let arguments = [Values(&losses), Values(&packed(scores)?), Values(targets), Count(rows), Count(width)];
    // SAFETY: the signature of `losses`; there is a `u32` target for each row, and the kernel bounds it.
    unsafe { KERNEL.launch("losses", scores, blocks_for_rows(rows), &arguments)? };
    Ok(losses)
}

pub(super) fn backward(scores: &Tensor, targets: &Tensor, gradient: &Tensor, counted: f64) -> Result<Tensor> {
    let (rows, width) = rows_of(scores)?;
    let of_scores = empty_like(scores)?;
    let arguments = [
        Values(&of_scores),
        Values(&packed(scores)?),
        Values(targets),
        Values(gradient),
        Count(rows),
        Count(width),
        Float(counted),
    ];
    // SAFETY: the signature of `backward`; the loss's gradient is one value of the scores' type.
    unsafe { KERNEL.launch("backward", scores, blocks_for_rows(rows), &arguments)? };
    Ok(of_scores)
}
