//! A graph node whose backward is a closure.

use candle_core::{CpuStorage, CudaStorage, CustomOp1, DType, Device, Layout, Shape, Storage, Tensor};
use parking_lot::Mutex;
use runtime::storage;

use crate::error::{Result, invalid};

struct Node<F> {
    storage: Mutex<Option<Storage>>,
    shape: Shape,
    backward: F,
}

impl<F: Fn(&Tensor, &Tensor) -> Result<Option<Tensor>>> CustomOp1 for Node<F> {
    fn name(&self) -> &'static str {
        "data-parallel"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        match self.storage.lock().take() {
            Some(Storage::Cpu(storage)) => Ok((storage, self.shape.clone())),
            _ => invalid!("a node on a GPU cannot follow one on the CPU"),
        }
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> candle_core::Result<(CudaStorage, Shape)> {
        match self.storage.lock().take() {
            Some(Storage::Cuda(storage)) => Ok((storage, self.shape.clone())),
            _ => invalid!("a node on the CPU cannot follow one on a GPU"),
        }
    }

    fn bwd(&self, parent: &Tensor, _: &Tensor, gradient: &Tensor) -> candle_core::Result<Option<Tensor>> {
        Ok((self.backward)(parent, &gradient.detach())?)
    }
}

/// A tensor for the caller to fill. `backward` gets the parent and this tensor's gradient, and
/// gives the parent's. The two are both on the CPU, or both on GPUs.
pub(crate) fn node(
    parent: &Tensor,
    (shape, dtype, device): (&Shape, DType, &Device),
    backward: impl Fn(&Tensor, &Tensor) -> Result<Option<Tensor>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let storage = Mutex::new(Some(storage(shape.elem_count(), dtype, device)?));
    Ok(parent.apply_op1(Node { storage, shape: shape.clone(), backward })?)
}

/// A node of one element on `device`, whose value nothing reads.
pub(super) fn link(
    parent: &Tensor,
    device: &Device,
    backward: impl Fn(&Tensor, &Tensor) -> Result<Option<Tensor>> + Send + Sync + 'static,
) -> Result<Tensor> {
    if parent.device().is_cpu() == device.is_cpu() {
        return node(parent, (&1.into(), DType::F32, device), backward);
    }
    Ok(node(parent, (&1.into(), DType::F32, parent.device()), backward)?.to_device(device)?)
}
