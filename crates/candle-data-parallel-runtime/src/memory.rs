//! Allocating tensors and moving them between devices.
//!
//! candle's own `to_device` races between GPUs and copies a view's whole storage, so it is used
//! only for compact tensors on their way to the CPU.

use candle_core::backend::BackendDevice;
use candle_core::cpu_backend::CpuDevice;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Shape, Storage, Tensor};

use crate::kernel::{Conversion, arithmetic_dtype};
use crate::stream::on_gpu;
use crate::{Event, Result, Stream, bind, invalid, label};

/// The way that a copy takes from one GPU to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// A peer copy where the [`Link`](crate::Link) allows it, and through the host elsewhere.
    Direct,
    /// Through pinned host memory, without testing the link.
    Host,
}

/// Memory whose values are unspecified until something fills it.
fn storage(len: usize, dtype: DType, device: &Device) -> Result<Storage> {
    match device {
        Device::Cpu => Ok(Storage::Cpu(CpuDevice.zeros_impl(&len.into(), dtype)?)),
        // Drivers without memory pools refuse an empty allocation.
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => crate::cuda::storage(device, dtype, len.max(1)),
        other => invalid!("{} is not supported: use CUDA GPUs or CPU replicas", label(other)),
    }
}

/// A tensor whose values are unspecified until something fills it.
pub fn empty(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
    allocate(shape.into(), dtype, device, false)
}

/// As [`empty`], but a leaf that gradients reach.
pub fn variable(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
    allocate(shape.into(), dtype, device, true)
}

fn allocate(shape: Shape, dtype: DType, device: &Device, is_variable: bool) -> Result<Tensor> {
    Ok(Tensor::from_storage(storage(shape.elem_count(), dtype, device)?, shape, BackpropOp::none(), is_variable))
}

/// A tensor of `F8E8M0`, a type that candle only stores. Whatever reads its values is an error.
pub fn unreadable(len: usize, device: &Device) -> Result<Tensor> {
    let storage = match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => crate::cuda::unreadable_storage(device, len)?,
        _ => Storage::Cpu(CpuStorage::F8E8M0(vec![0; len])),
    };
    Ok(Tensor::from_storage(storage, len, BackpropOp::none(), false))
}

/// Whether `error` is from reading an [`unreadable`] tensor. candle's GPU kernels do not all name the type.
pub fn is_from_unreadable(error: &str) -> bool {
    [
        "F8E8M0",
        "Map1 does not uspport this dtype",
        "dtype mismatch in copy",
        "dtype mismatch in binary op",
        "dtype mismatch in ternary op",
    ]
    .iter()
    .any(|sign| error.contains(sign))
}

/// Whether candle can only allocate and copy this type on this device, and has no kernels for it.
pub fn lacks_kernels(dtype: DType, device: &Device) -> bool {
    device.is_cuda() && matches!(dtype, DType::I16 | DType::I32 | DType::F8E4M3)
}

/// As candle's `contiguous`, without the graph, and for every type.
pub fn contiguous(tensor: &Tensor) -> Result<Tensor> {
    let tensor = tensor.detach();
    if tensor.is_contiguous() || !lacks_kernels(tensor.dtype(), tensor.device()) {
        return Ok(tensor.contiguous()?);
    }
    transfer(&tensor.to_device(&Device::Cpu)?, tensor.device(), Route::Direct)
}

/// A tensor's values without its graph, in one run of memory. On a GPU, that starts where a 16-byte load may.
pub fn packed(x: &Tensor) -> candle_core::Result<Tensor> {
    let offset = x.layout().start_offset() * x.dtype().size_in_bytes();
    if x.device().is_cpu() || offset.is_multiple_of(16) {
        x.detach().contiguous()
    } else {
        x.detach().force_contiguous()
    }
}

/// `x`, with its graph, in a type that its device can multiply matrices in, with sums in full precision.
pub fn multipliable(x: &Tensor) -> candle_core::Result<Tensor> {
    x.to_dtype(if x.device().is_cpu() { arithmetic_dtype(x.dtype()) } else { x.dtype() })
}

/// As candle's `to_dtype`, for every pair of types.
pub fn to_dtype(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.dtype() == dtype || ![tensor.dtype(), dtype].iter().any(|&dtype| lacks_kernels(dtype, tensor.device())) {
        return Ok(tensor.to_dtype(dtype)?);
    }
    transfer(&transfer(tensor, &Device::Cpu, Route::Direct)?.to_dtype(dtype)?, tensor.device(), Route::Direct)
}

/// One dimension and no graph. For a contiguous tensor, this is a view of the same memory.
pub fn flat(tensor: &Tensor) -> Result<Tensor> {
    Ok(contiguous(tensor)?.reshape(tensor.elem_count())?)
}

/// Fills the contiguous `target` from `source`, which has its type and size, on any device. The
/// copy is ordered with the main streams of both.
pub fn copy_into(target: &Tensor, source: &Tensor, route: Route) -> Result<()> {
    if target.elem_count() == 0 {
        return Ok(());
    }
    let _context = bind(source.device());
    let to = Stream::main(target.device())?;
    if target.device().is_cpu() || source.device().is_cpu() {
        return to.upload(target, &transfer(source, &Device::Cpu, route)?);
    }
    let source = contiguous(source)?;
    if target.device().same_device(source.device()) {
        return to.copy(target, &source, &Event::default(), route);
    }
    let from = Stream::main(source.device())?;
    to.copy(target, &source, &from.record()?, route)?;
    // The source's stream may free or overwrite it next.
    from.wait(&to.record()?)
}

/// As [`copy_into`] for each target and source, which are all on one device, and may differ in type. On a GPU, one
/// launch copies many tensors of floats.
pub fn copy_all(copies: impl IntoIterator<Item = (Tensor, Tensor)>) -> Result<()> {
    let has_kernel = |dtype| matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64);
    let mut conversions = Vec::new();
    for (target, source) in copies {
        if target.device().is_cuda() && has_kernel(target.dtype()) && has_kernel(source.dtype()) {
            conversions.push(Conversion::new(flat(&target)?, flat(&source)?));
        } else {
            copy_into(&target, &to_dtype(&source.detach(), target.dtype())?, Route::Direct)?;
        }
    }
    conversions.first().map_or(Ok(()), |first| Stream::main(first.target.device())?.convert(&conversions, None))
}

/// As [`transfer`], for a batch: from the host, it crosses the link while the device is still at its earlier work.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
pub fn upload_ahead(source: &Tensor, device: &Device, route: Route) -> Result<Tensor> {
    if source.device().is_cpu() && source.elem_count() > 0 {
        let stream = Stream::main(device)?;
        on_gpu!(stream, stream => {
            let target = empty(source.shape(), source.dtype(), device)?;
            stream.upload(&target, &contiguous(source)?, true).map(|()| target)
        });
    }
    transfer(source, device, route)
}

/// The tensor on `device`, contiguous and without its graph. It is copied only if it must be.
pub fn transfer(source: &Tensor, device: &Device, route: Route) -> Result<Tensor> {
    let source = source.detach();
    if source.device().same_device(device) && source.is_contiguous() {
        return Ok(source);
    }
    if device.is_cpu() && source.elem_count() > 0 {
        let _context = bind(source.device());
        let compact = if source.is_contiguous() { source.force_contiguous()? } else { contiguous(&source)? };
        return Ok(compact.to_device(device)?);
    }
    let target = empty(source.shape(), source.dtype(), device)?;
    copy_into(&target, &source, route)?;
    Ok(target)
}
