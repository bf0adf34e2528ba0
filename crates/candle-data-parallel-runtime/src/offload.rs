//! Tensors of a GPU whose values lie in pinned host memory.
//!
//! Kernels read and write them across the link, at about the rate of a copy, so a kernel that passes over its operands
//! once needs no room for them on the GPU.
#![cfg_attr(not(feature = "cuda"), allow(unused_variables))]

use candle_core::{DType, Device, Tensor};

#[cfg(feature = "cuda")]
use crate::cuda;
use crate::{Event, Parcel, Result, empty};

/// Owns the host memory of some tensors. When it drops, it waits for their GPU, and they lose their values.
#[derive(Default)]
pub struct Offloaded {
    #[cfg(feature = "cuda")]
    tensors: Vec<cuda::MappedTensor>,
}

impl Offloaded {
    /// As [`empty`], for a flat tensor in host memory.
    pub fn empty(&mut self, len: usize, dtype: DType, device: &Device) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        if device.is_cuda() && len > 0 {
            let mapped = cuda::MappedTensor::new(len, dtype, device)?;
            let tensor = mapped.tensor.clone();
            self.tensors.push(mapped);
            return Ok(tensor);
        }
        empty(len, dtype, device)
    }

    /// Replaces `tensor` by a contiguous copy in host memory, with the same device. One on the CPU is there already.
    pub fn take(&mut self, tensor: &mut Tensor) -> Result<()> {
        if tensor.device().is_cuda() {
            let copy = self.empty(tensor.elem_count(), tensor.dtype(), tensor.device())?.reshape(tensor.shape())?;
            crate::copy_into(&copy, tensor, crate::Route::Direct)?;
            *tensor = copy;
        }
        Ok(())
    }

    /// If `tensor` is from [`empty`](Self::empty): a parcel by which any GPU fetches it from where it lies, once `ready`
    /// has happened. Every fetch must have ended before this drops.
    pub fn parcel(&self, tensor: &Tensor, ready: &Event) -> Result<Option<Parcel>> {
        #[cfg(feature = "cuda")]
        if let Some((mapped, ready)) =
            self.tensors.iter().find(|own| own.tensor.id() == tensor.id()).zip(ready.gpu.clone())
        {
            return Ok(Some(Parcel { gpu: cuda::Parcel::of_mapped(mapped, ready)?, _source: tensor.clone() }));
        }
        Ok(None)
    }
}
