#![allow(unsafe_code)]

use candle_core::{Result, Tensor};

use crate::kernel::Argument::{Count, Values};
use crate::kernel::{Kernel, ROWS, arithmetic_dtype, blocks_for_elements, blocks_for_rows, packed, rows_of, runs_for};

static KERNEL: Kernel = Kernel::new(&[ROWS, include_str!("kernel.cu")]);

/// Adds in place, so no other tensor may share the memory of `y`.
pub(super) fn add_bias(y: Tensor, bias: &Tensor) -> Result<Tensor> {
    let (rows, width) = rows_of(&y)?;
    let arguments = [Values(&y), Values(&packed(bias)?), Count(rows), Count(width)];
    // SAFETY: the signature of `add_bias`; the caller checked the bias's length and type.
    unsafe { KERNEL.launch("add_bias", &y, blocks_for_rows(rows), &arguments)? };
    Ok(y)
}

pub(super) fn column_sums(x: &Tensor) -> Result<Tensor> {
    let (rows, width) = rows_of(x)?;
    let runs = runs_for(rows);
    let sums = runtime::empty((runs, width), arithmetic_dtype(x.dtype()), x.device())?;
    let arguments = [Values(&sums), Values(&packed(x)?), Count(rows), Count(width), Count(runs)];
    // SAFETY: the signature of `column_sums`, with the sizes of these two tensors.
    unsafe { KERNEL.launch("column_sums", x, blocks_for_elements(runs * width), &arguments)? };
    sums.sum(0)?.to_dtype(x.dtype())
}
