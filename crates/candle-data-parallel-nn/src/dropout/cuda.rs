#![allow(unsafe_code)]

use candle_core::{Result, Tensor};

use super::Mask;
use crate::kernel::Argument::{Count, Float, Values};
use crate::kernel::{Kernel, blocks_for_elements, empty_like, packed};

static KERNEL: Kernel = Kernel::new(&[include_str!("kernel.cu")]);

pub(super) fn apply(mask: Mask, x: &Tensor) -> Result<Tensor> {
    let y = empty_like(x)?;
    let len = x.elem_count();
    let key = Float(f64::from_bits(mask.key));
    let arguments =
        [Values(&y), Values(&packed(x)?), Count(len), key, Count(mask.threshold as usize), Float(mask.scale)];
    // SAFETY: the signature of `apply`, with two tensors of `len` elements.
    unsafe { KERNEL.launch("apply", x, blocks_for_elements(len), &arguments)? };
    Ok(y)
}
