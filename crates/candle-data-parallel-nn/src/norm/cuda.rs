#![allow(unsafe_code)]

use candle_core::{Result, Tensor};
use runtime::empty;

use super::Norm;
use crate::kernel::Argument::{Count, Float, Optional, Values};
use crate::kernel::{
    Kernel, ROWS, arithmetic_dtype, blocks_for_elements, blocks_for_rows, empty_like, packed, rows_of, runs_for,
};

static KERNEL: Kernel = Kernel::new(&[ROWS, include_str!("kernel.cu")]);

pub(super) fn forward(norm: Norm, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let (rows, width) = rows_of(x)?;
    let y = empty_like(x)?;
    let bias = bias.map(packed).transpose()?;
    let arguments = [
        Values(&y),
        Values(&packed(x)?),
        Values(&packed(weight)?),
        Optional(bias.as_ref()),
        Count(rows),
        Count(width),
        Float(norm.eps),
        Count(norm.remove_mean.into()),
    ];
    // SAFETY: the signature of `forward`; `Norm::apply` gave the weight and bias the input's width and type.
    unsafe { KERNEL.launch("forward", x, blocks_for_rows(rows), &arguments)? };
    Ok(y)
}

pub(super) fn backward(
    norm: Norm,
    x: &Tensor,
    weight: &Tensor,
    gradient: &Tensor,
    is_trained: bool,
) -> Result<(Tensor, Option<Tensor>)> {
    let (rows, width) = rows_of(x)?;
    let x = packed(x)?;
    let wide = arithmetic_dtype(x.dtype());
    let of_x = empty_like(&x)?;
    let statistics = empty((rows, 2), wide, x.device())?;
    let arguments = [
        Values(&of_x),
        Values(&statistics),
        Values(&x),
        Values(&packed(weight)?),
        Values(gradient),
        Count(rows),
        Count(width),
        Float(norm.eps),
        Count(norm.remove_mean.into()),
    ];
    // SAFETY: the signature of `backward`; a gradient has the shape and type of its tensor.
    unsafe { KERNEL.launch("backward", &x, blocks_for_rows(rows), &arguments)? };
    if !is_trained {
        return Ok((of_x, None));
    }
    let runs = runs_for(rows);
    let sums = empty((runs, width), wide, x.device())?;
    let arguments =
        [Values(&sums), Values(&statistics), Values(&x), Values(gradient), Count(rows), Count(width), Count(runs)];
    // SAFETY: the signature of `weight_sums`, with the same tensors.
    unsafe { KERNEL.launch("weight_sums", &x, blocks_for_elements(runs * width), &arguments)? };
    Ok((of_x, Some(sums.sum(0)?.to_dtype(x.dtype())?)))
}
