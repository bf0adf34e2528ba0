//! Graph nodes whose backward is a closure.

use candle_core::{CpuStorage, CudaStorage, CustomOp1, CustomOp2, DType, Device, Layout, Shape, Storage, Tensor};
use parking_lot::Mutex;
use runtime::storage;

use crate::error::{Result, invalid};

/// The shape, type and device of a tensor that is yet to be made.
pub(crate) type Like<'a> = (&'a Shape, DType, &'a Device);

/// A gradient, or none, for each of a node's parents.
type Gradients = (Option<Tensor>, Option<Tensor>);
type Backward = Box<dyn Fn(&[Tensor], &Tensor) -> Result<Gradients> + Send + Sync>;

struct Node {
    storage: Mutex<Option<Storage>>,
    shape: Shape,
    /// The parents and the closure, until the node drops.
    graph: Option<(Vec<Tensor>, Backward)>,
}

impl Node {
    fn new(parents: &[&Tensor], (shape, dtype, device): Like<'_>, backward: Backward) -> Result<Self> {
        let storage = Mutex::new(Some(storage(shape.elem_count(), dtype, device)?));
        Ok(Self { storage, shape: shape.clone(), graph: Some((parents.iter().copied().cloned().collect(), backward)) })
    }

    fn on_cpu(&self) -> candle_core::Result<(CpuStorage, Shape)> {
        match self.storage.lock().take() {
            Some(Storage::Cpu(storage)) => Ok((storage, self.shape.clone())),
            _ => invalid!("a node on a GPU cannot follow one on the CPU"),
        }
    }

    fn on_gpu(&self) -> candle_core::Result<(CudaStorage, Shape)> {
        match self.storage.lock().take() {
            Some(Storage::Cuda(storage)) => Ok((storage, self.shape.clone())),
            _ => invalid!("a node on the CPU cannot follow one on a GPU"),
        }
    }

    fn backward(&self, gradient: &Tensor) -> candle_core::Result<Gradients> {
        let run = |(parents, backward): &(Vec<Tensor>, Backward)| backward(parents, &gradient.detach());
        Ok(self.graph.as_ref().map(run).transpose()?.unwrap_or_default())
    }
}

impl Drop for Node {
    /// candle drops a graph recursively. This node holds the last reference to its parents, so a long chain of
    /// calls can move to a new stack here whenever the old one runs low.
    fn drop(&mut self) {
        stacker::maybe_grow(256 << 10, 8 << 20, || self.graph = None);
    }
}

impl CustomOp1 for Node {
    fn name(&self) -> &'static str {
        "data-parallel"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        self.on_cpu()
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> candle_core::Result<(CudaStorage, Shape)> {
        self.on_gpu()
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> candle_core::Result<Option<Tensor>> {
        Ok(self.backward(gradient)?.0)
    }
}

impl CustomOp2 for Node {
    fn name(&self) -> &'static str {
        "data-parallel"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        self.on_cpu()
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> candle_core::Result<(CudaStorage, Shape)> {
        self.on_gpu()
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor, gradient: &Tensor) -> candle_core::Result<Gradients> {
        self.backward(gradient)
    }
}

/// A tensor for the caller to fill. `backward` gets the parent and this tensor's gradient, and
/// gives the parent's. The two are both on the CPU, or both on GPUs.
pub(crate) fn node(
    parent: &Tensor,
    like: Like<'_>,
    backward: impl Fn(&Tensor, &Tensor) -> Result<Option<Tensor>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let backward = move |parents: &[Tensor], gradient: &Tensor| Ok((backward(&parents[0], gradient)?, None));
    Ok(parent.apply_op1(Node::new(&[parent], like, Box::new(backward))?)?)
}

/// As [`node`], with two parents on one device. Backward visits what only the second leads to first.
pub(super) fn node2(
    parents: [&Tensor; 2],
    like: Like<'_>,
    backward: impl Fn(&[Tensor], &Tensor) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    Ok(parents[0].apply_op2(parents[1], Node::new(&parents, like, Box::new(backward))?)?)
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
