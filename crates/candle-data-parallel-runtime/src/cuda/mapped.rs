//! A GPU's tensor over pinned host memory, for [`crate::Offloaded`].

use candle_core::cuda::{CudaStorage, CudaStorageSlice};
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Storage, Tensor};

use super::Gpu;
use super::pinned::Pinned;
use crate::kernel::lock_of;
use crate::{Result, invalid};

pub struct MappedTensor {
    pub tensor: Tensor,
    // After the tensor's storage has been taken apart, this frees what it pointed to.
    memory: HostMemory,
}

struct HostMemory {
    gpu: &'static Gpu,
    block: Pinned,
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // A GPU that cannot be waited for has died, and its memory stays.
        if self.gpu.synchronize().is_ok() {
            // SAFETY: no tensor points to the memory any more, and its GPU has finished with it.
            let _ = unsafe { self.block.free(self.gpu) };
        }
    }
}

impl MappedTensor {
    /// A flat one, whose values are unspecified until something fills it.
    pub fn new(len: usize, dtype: DType, device: &Device) -> Result<Self> {
        let device = device.as_cuda_device()?;
        let stream = device.cuda_stream();
        let gpu = Gpu::get(stream.context().ordinal())?;
        let purpose = "for `offload`, or for the weights that GPUs without peer access share";
        let fix = "free host memory, train fewer variables, as LoRA does, or leave out `offload` if it is on";
        let memory = HostMemory { gpu, block: Pinned::with_advice(gpu, len * dtype.size_in_bytes(), purpose, fix)? };
        let _restore = gpu.bind()?;
        macro_rules! slice {
            ($($dtype:ident)*) => { match dtype {
                // SAFETY: a GPU reaches pinned memory at the host's own address. `drop` takes the slice back, so it
                // neither outlives the memory nor frees it.
                $(DType::$dtype => CudaStorageSlice::$dtype(unsafe { stream.upgrade_device_ptr(memory.block.address(), len) }),)*
                dtype => invalid!("a tensor of {dtype:?} cannot be offloaded"),
            }};
        }
        let storage = CudaStorage { slice: slice!(U8 U32 I16 I32 I64 BF16 F16 F32 F64), device: device.clone() };
        let tensor = Tensor::from_storage(Storage::Cuda(storage), len, BackpropOp::none(), false);
        Ok(Self { tensor, memory })
    }
}

impl Drop for MappedTensor {
    /// Any view that is left gets an empty storage on the CPU, which no kernel takes.
    fn drop(&mut self) {
        let _restore = self.memory.gpu.bind();
        let nothing = Storage::Cpu(CpuStorage::U8(Vec::new()));
        let Storage::Cuda(storage) = std::mem::replace(&mut *lock_of(&self.tensor).write(), nothing) else { return };
        macro_rules! leak {
            ($($dtype:ident)*) => { match storage.slice {
                $(CudaStorageSlice::$dtype(slice) => _ = slice.leak(),)*
                _ => {}
            }};
        }
        leak!(U8 U32 I16 I32 I64 BF16 F16 F32 F64);
    }
}
