#![allow(unsafe_code)]

use candle_core::{Result, Tensor};

use super::Layout;
use crate::kernel::Argument::{Count, Float, Values};
use crate::kernel::{Kernel, ROWS, blocks_for_rows, empty_like, packed, rows_of};

static KERNEL: Kernel = Kernel::new(&[ROWS, include_str!("kernel.cu")]);

pub(super) fn rotate(layout: Layout, x: &Tensor, cos: &Tensor, sin: &Tensor, direction: f64) -> Result<Tensor> {
    let (rows, width) = rows_of(x)?;
    let y = empty_like(x)?;
    let arguments = [
        Values(&y),
        Values(&packed(x)?),
        Values(&packed(cos)?),
        Values(&packed(sin)?),
        Count(rows),
        Count(width / 2),
        Count(layout.tokens),
        Count(layout.rows_per_token),
        Count(layout.rows_per_table),
        Count(layout.is_interleaved.into()),
        Float(direction),
    ];
    // SAFETY: the signature of `rotate`; the caller checked that the tables cover every row, in the input's type.
    unsafe { KERNEL.launch("rotate", x, blocks_for_rows(rows), &arguments)? };
    Ok(y)
}
