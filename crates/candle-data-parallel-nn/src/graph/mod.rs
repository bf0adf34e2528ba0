//! Gives a computed tensor a backward of our own.

mod many;

use candle_core::{
    CpuStorage, CudaStorage, CustomOp3, DType, InplaceOp1, Layout, Result, Shape, Storage, Tensor, bail,
};
use parking_lot::Mutex;

pub(crate) use self::many::attach_many;
use crate::kernel::packed;

/// Gives the tensor that takes the place of a named one.
pub type TensorMap<'a> = dyn FnMut(&str, &Tensor) -> Result<Tensor> + 'a;

/// A layer that can be rebuilt around other tensors, which is how it is replicated.
pub trait MapTensors: Sized {
    /// The same layer around the tensors that `map` gives.
    fn map_tensors(&self, map: &mut TensorMap<'_>) -> Result<Self>;
}

/// Holds a tensor's memory between taking it out of one tensor and putting it into another.
struct Memory(Mutex<Storage>);

impl Memory {
    fn swap_cpu(&self, other: &mut CpuStorage) -> Result<()> {
        let Storage::Cpu(own) = &mut *self.0.lock() else { bail!("the tensors are on different devices") };
        std::mem::swap(own, other);
        Ok(())
    }
}

impl InplaceOp1 for Memory {
    fn name(&self) -> &'static str {
        "take-memory"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        self.swap_cpu(storage)
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
        let Storage::Cuda(own) = &mut *self.0.lock() else { bail!("the tensors are on different devices") };
        std::mem::swap(own, storage);
        Ok(())
    }
}

struct Attached<F, const N: usize> {
    name: &'static str,
    memory: Memory,
    shape: Shape,
    backward: F,
}

impl<F, const N: usize> Attached<F, N> {
    fn take(&self) -> Storage {
        std::mem::replace(&mut *self.memory.0.lock(), Storage::Cpu(CpuStorage::U8(Vec::new())))
    }
}

impl<F: Fn([&Tensor; N], &Tensor, &Tensor) -> Result<[Option<Tensor>; N]>, const N: usize> CustomOp3
    for Attached<F, N>
{
    fn name(&self) -> &'static str {
        self.name
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let Storage::Cpu(storage) = self.take() else { bail!("the tensors of {} are on different devices", self.name) };
        Ok((storage, self.shape.clone()))
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let Storage::Cuda(storage) = self.take() else {
            bail!("the tensors of {} are on different devices", self.name)
        };
        Ok((storage, self.shape.clone()))
    }

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        c: &Tensor,
        output: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let inputs = std::array::from_fn(|index| [a, b, c][index]);
        let mut gradients = (self.backward)(inputs, &output.detach(), &packed(gradient)?)?.into_iter();
        Ok((gradients.next().flatten(), gradients.next().flatten(), gradients.next().flatten()))
    }
}

/// `value` as a function of up to three `inputs`. It takes over the memory of `value` without a copy, so no other
/// tensor may share that. `backward` gets the inputs, the output and its contiguous gradient. It must give a
/// gradient to every input that is tracked, and need give none to the others.
pub(crate) fn attach<const N: usize>(
    name: &'static str,
    value: Tensor,
    inputs: [&Tensor; N],
    backward: impl Fn([&Tensor; N], &Tensor, &Tensor) -> Result<[Option<Tensor>; N]> + Send + Sync + 'static,
) -> Result<Tensor> {
    if !any_tracked(inputs) {
        return Ok(value);
    }
    let value =
        if value.is_contiguous() && value.layout().start_offset() == 0 { value } else { value.force_contiguous()? };
    let memory = Memory(Mutex::new(runtime::storage(0, DType::U8, value.device())?));
    value.inplace_op1(&memory)?;
    let [a, b, c] = std::array::from_fn(|index| inputs[index.min(N - 1)]);
    a.apply_op3(b, c, Attached { name, memory, shape: value.shape().clone(), backward })
}

pub(crate) fn any_tracked<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> bool {
    tensors.into_iter().any(Tensor::track_op)
}

/// The gradient of `input`, if it needs one.
pub(crate) fn if_tracked(input: &Tensor, gradient: impl FnOnce() -> Result<Tensor>) -> Result<Option<Tensor>> {
    input.track_op().then(gradient).transpose()
}

/// For an operation without a backward: an error where it would cut the graph in silence.
pub(crate) fn refuse_tracked<'a>(name: &str, tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    if any_tracked(tensors) {
        bail!(
            "{name} has no backward, and its input depends on variables: freeze or detach those, or run it under `infer`"
        );
    }
    Ok(())
}
