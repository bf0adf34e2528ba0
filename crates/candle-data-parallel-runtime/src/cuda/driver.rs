//! Checked driver calls: contexts, streams, events and the addresses of tensors.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::cuda::{CudaStorage, CudaStorageSlice};
use candle_core::{CudaDevice, DType, DeviceLocation, Storage, Tensor};
use cudarc::driver::{CudaStream, DevicePtr, DriverError, result, sys};

use super::Gpu;
use crate::{Error, Result, invalid};

/// `CU_STREAM_PER_THREAD`: a different stream on every thread.
const PER_THREAD: usize = 2;
const POLL_EVERY: Duration = Duration::from_micros(20);

/// Puts the thread's current context back when dropped.
pub struct Restore(Option<sys::CUcontext>);

impl Restore {
    pub fn current() -> Self {
        Self(result::ctx::get_current().ok().flatten())
    }
}

impl Drop for Restore {
    fn drop(&mut self) {
        if let Some(context) = self.0 {
            // SAFETY: the context was current on this thread when the guard was made.
            let _ = unsafe { result::ctx::set_current(context) };
        }
    }
}

pub fn is_per_thread(device: &CudaDevice) -> bool {
    device.cuda_stream().cu_stream() as usize == PER_THREAD
}

/// Uninitialised memory. The caller fills it before anything depends on its values.
pub fn storage(device: &CudaDevice, dtype: DType, len: usize) -> Result<Storage> {
    let _restore = Restore::current();
    // SAFETY: every bit pattern is a value of candle's element types, and the host never reads it.
    let storage = unsafe { device.alloc_uninit(&len.into(), dtype) };
    storage.map(Storage::Cuda).map_err(|error| Error::Device {
        device: format!("cuda:{}", device.cuda_stream().context().ordinal()),
        message: format!("allocating {} bytes failed with {error}", len * dtype.size_in_bytes()),
    })
}

/// candle allocates no `F8E8M0` itself.
pub fn unreadable_storage(device: &CudaDevice, len: usize) -> Result<Storage> {
    let _restore = Restore::current();
    let slice = CudaStorageSlice::F8E8M0(device.alloc_zeros(len)?);
    Ok(Storage::Cuda(CudaStorage { slice, device: device.clone() }))
}

/// The device memory of a contiguous tensor.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub gpu: &'static Gpu,
    pub address: sys::CUdeviceptr,
    pub bytes: usize,
    pub element_bytes: usize,
}

impl Span {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        if !tensor.is_contiguous() {
            invalid!("expected a contiguous tensor, got one with the strides {:?}", tensor.stride());
        }
        Self::starting_at(tensor)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.bytes / self.element_bytes
    }

    /// For a tensor with any strides, of which only the address counts.
    pub fn starting_at(tensor: &Tensor) -> Result<Self> {
        let (storage, layout) = tensor.storage_and_layout();
        let (Storage::Cuda(storage), DeviceLocation::Cuda { gpu_id }) = (&*storage, tensor.device().location()) else {
            invalid!("expected a tensor on a GPU, got one on {:?}", tensor.device().location())
        };
        // On a handle with event tracking, taking an address binds that handle's context.
        let _restore = Restore::current();
        macro_rules! address {
            ($($variant:ident)*) => { match &storage.slice {
                $(CudaStorageSlice::$variant(slice) => slice.device_ptr(slice.stream()).0,)*
                _ => invalid!("{:?} tensors cannot be moved between devices", storage.dtype()),
            }};
        }
        let size = tensor.dtype().size_in_bytes();
        let address = address!(U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3) + (layout.start_offset() * size) as u64;
        Ok(Self { gpu: Gpu::get(gpu_id)?, address, bytes: tensor.elem_count() * size, element_bytes: size })
    }
}

/// A queue of work on one GPU.
#[derive(Clone)]
pub struct Stream {
    pub(super) gpu: &'static Gpu,
    inner: Arc<CudaStream>,
    /// Where the checksums of its peer copies are compared, if not here.
    pub(super) checks: Option<Arc<Stream>>,
}

impl Stream {
    /// The stream on which candle runs this handle's kernels.
    pub fn of(device: &CudaDevice) -> Result<Self> {
        let inner = device.cuda_stream();
        Ok(Self { gpu: Gpu::get(inner.context().ordinal())?, inner, checks: None })
    }

    pub(super) fn new(gpu: &'static Gpu) -> Result<Self> {
        Ok(Self { gpu, inner: gpu.call("creating a stream", || gpu.context.new_stream())?, checks: None })
    }

    pub(super) fn raw(&self) -> sys::CUstream {
        self.inner.cu_stream()
    }

    /// Marks the work queued so far.
    pub fn record(&self, timed: bool) -> Result<Event> {
        use sys::CUevent_flags::{CU_EVENT_DEFAULT, CU_EVENT_DISABLE_TIMING};
        self.gpu.call("recording an event", || {
            let raw = result::event::create(if timed { CU_EVENT_DEFAULT } else { CU_EVENT_DISABLE_TIMING })?;
            let event = Event(Arc::new(OwnedEvent { gpu: self.gpu, raw: raw as usize, is_past: false.into() }));
            // SAFETY: the event and the stream are alive, and both belong to the current context.
            unsafe { result::event::record(raw, self.raw()) }.map(|()| event)
        })
    }

    /// Holds later work back until `event`, of any GPU, has happened. The host goes on.
    pub fn wait(&self, event: &Event) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: both are alive, and the driver allows an event to be destroyed under a wait.
        self.gpu.call("ordering two streams", || unsafe { result::stream::wait_event(self.raw(), event.raw(), flags) })
    }

    pub(super) fn synchronize(&self) -> Result<()> {
        self.gpu.call("waiting for a stream", || self.inner.synchronize())
    }
}

struct OwnedEvent {
    gpu: &'static Gpu,
    raw: usize,
    /// Whether the host has seen it happen, so that the driver need not be asked again.
    is_past: AtomicBool,
}

impl Drop for OwnedEvent {
    fn drop(&mut self) {
        // SAFETY: this is the last handle. The driver defers the release of a pending event.
        let _ = self.gpu.call("destroying an event", || unsafe { result::event::destroy(self.raw as sys::CUevent) });
    }
}

/// A point in a stream. It is recorded once, so a wait on it can never be for future work.
#[derive(Clone)]
pub struct Event(Arc<OwnedEvent>);

impl Event {
    fn raw(&self) -> sys::CUevent {
        self.0.raw as sys::CUevent
    }

    pub fn has_happened(&self) -> Result<bool> {
        if self.0.is_past.load(Ordering::Acquire) {
            return Ok(true);
        }
        // SAFETY: the event is alive.
        let is_past =
            self.0.gpu.call("asking about an event", || match unsafe { result::event::query(self.raw()) } {
                Err(DriverError(sys::CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
                other => other.map(|()| true),
            })?;
        Ok(self.0.is_past.fetch_or(is_past, Ordering::AcqRel) || is_past)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.0.gpu.call("waiting for an event", || unsafe { result::event::synchronize(self.raw()) })
    }

    /// Waits without keeping a core busy, which the driver's own wait does.
    pub fn sleep_until(&self) -> Result<()> {
        while !self.has_happened()? {
            std::thread::sleep(POLL_EVERY);
        }
        Ok(())
    }

    /// Both events are timed, belong to one GPU, and have happened.
    pub fn seconds_since(&self, start: &Event) -> Result<f64> {
        // SAFETY: both events are alive; the driver reports any other misuse.
        let ms = self.0.gpu.call("timing", || unsafe { result::event::elapsed(start.raw(), self.raw()) })?;
        Ok(f64::from(ms) / 1e3)
    }
}
