//! What the crate keeps for each GPU, for the life of the process.

use std::collections::BTreeMap;
use std::sync::{Arc, Once};

use candle_core::Device;
use cudarc::driver::{CudaContext, DriverError, result, sys};
use parking_lot::{Mutex, RwLock};

use super::checked::Verdicts;
use super::copy::Relay;
use super::launch::Functions;
use super::pinned::PinnedPool;
use super::{Restore, Stream};
use crate::{Error, Result, warn};

/// Side streams whose numbers neither [`crate::Stream`] nor NCCL uses.
const SENDING: usize = 4;
const UPLOADING: usize = 6;
const LANES: std::ops::Range<usize> = 7..11;

pub struct Gpu {
    pub(super) ordinal: usize,
    pub(super) context: Arc<CudaContext>,
    /// The compute capability: 80 is 8.0.
    pub capability: usize,
    pub multiprocessors: usize,
    handles: Mutex<Vec<Device>>,
    side_streams: Mutex<BTreeMap<usize, Stream>>,
    pub(super) relay: Mutex<Relay>,
    pub(super) pinned: Mutex<PinnedPool>,
    pub(super) functions: Mutex<Functions>,
    pub(super) verdicts: Verdicts,
}

/// The number of visible GPUs. A broken driver is an error, not a machine without GPUs.
pub fn count() -> Result<usize> {
    use sys::CUresult::{CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY};
    match CudaContext::device_count() {
        Ok(count) => Ok(count as usize),
        Err(DriverError(CUDA_ERROR_NO_DEVICE)) => Ok(0),
        Err(DriverError(CUDA_ERROR_STUB_LIBRARY)) => {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                warn(
                    "no GPU can be used, because the `libcuda` that was loaded is the toolkit's stub, and not a driver: \
                     take the `stubs` folder out of LD_LIBRARY_PATH, or install NVIDIA's driver",
                )
            });
            Ok(0)
        }
        Err(error) => Err(Error::Device {
            device: "cuda".into(),
            message: format!("the driver did not start ({:?}); check `nvidia-smi`", error.0),
        }),
    }
}

fn failure(ordinal: usize, doing: &str, error: DriverError) -> Error {
    Error::Device { device: format!("cuda:{ordinal}"), message: format!("{doing} failed with {:?}", error.0) }
}

impl Gpu {
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static OPEN: RwLock<BTreeMap<usize, &'static Gpu>> = RwLock::new(BTreeMap::new());
        if let Some(gpu) = OPEN.read().get(&ordinal) {
            return Ok(gpu);
        }
        let mut open = OPEN.write();
        if let Some(gpu) = open.get(&ordinal) {
            return Ok(gpu);
        }
        let gpu = Self::open(ordinal).map_err(|error| failure(ordinal, "opening the GPU", error))?;
        gpu.check_candle_kernels()?;
        Ok(open.entry(ordinal).or_insert(Box::leak(Box::new(gpu))))
    }

    fn open(ordinal: usize) -> std::result::Result<Self, DriverError> {
        let _restore = Restore::current();
        // A wrapper of our own around the primary context: our streams do not turn on event
        // tracking for the user's handles.
        let context = CudaContext::new(ordinal)?;
        // SAFETY: this layer orders all work on its streams with its own events.
        unsafe { context.disable_event_tracking() };
        if context.has_async_alloc() {
            // Otherwise the pool gives its memory back at every wait, and maps it again each step.
            let mut keep_all = u64::MAX;
            let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            // SAFETY: the device is open, and this attribute is a 64-bit integer.
            unsafe {
                let pool = result::device::get_mem_pool(context.cu_device())?;
                result::mem_pool::set_attribute(pool, threshold, (&raw mut keep_all).cast())?;
            }
        }
        let (major, minor) = context.compute_capability()?;
        Ok(Self {
            ordinal,
            capability: (10 * major + minor) as usize,
            multiprocessors: context.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                as usize,
            verdicts: Mutex::default(),
            context,
            handles: Mutex::default(),
            side_streams: Mutex::default(),
            relay: Mutex::default(),
            pinned: Mutex::default(),
            functions: Mutex::default(),
        })
    }

    /// Makes this GPU's context current until the guard drops.
    pub fn bind(&self) -> Result<Restore> {
        let restore = Restore::current();
        self.context.bind_to_thread().map_err(|error| failure(self.ordinal, "binding the context", error))?;
        Ok(restore)
    }

    /// Runs driver calls under this GPU's context, and names the GPU if they fail.
    pub(super) fn call<T>(
        &self,
        doing: &str,
        calls: impl FnOnce() -> std::result::Result<T, DriverError>,
    ) -> Result<T> {
        let _restore = self.bind()?;
        calls().map_err(|error| failure(self.ordinal, doing, error))
    }

    /// The crate's `nth` candle handle of this GPU, with a stream and a seed of its own.
    pub fn handle(&self, nth: usize) -> Result<Device> {
        let _restore = Restore::current();
        let mut handles = self.handles.lock();
        while handles.len() <= nth {
            let device = Device::new_cuda_with_stream(self.ordinal)?;
            // SAFETY: the handle has one stream, and this layer orders every use from another.
            unsafe { device.as_cuda_device()?.disable_event_tracking() };
            // candle gives every handle the same seed, which would repeat dropout masks.
            device.set_seed(((self.ordinal as u64 + 1) << 32) + handles.len() as u64)?;
            handles.push(device);
        }
        Ok(handles[nth].clone())
    }

    /// A stream that runs beside candle's.
    pub fn side_stream(&'static self, index: usize) -> Result<Stream> {
        let mut streams = self.side_streams.lock();
        if let Some(stream) = streams.get(&index) {
            return Ok(stream.clone());
        }
        Ok(streams.entry(index).or_insert(Stream::new(self)?).clone())
    }

    /// The side stream that prepares what other GPUs fetch from this one.
    pub(super) fn sending_stream(&'static self) -> Result<Stream> {
        self.side_stream(SENDING)
    }

    /// The side stream on which a batch arrives while the last step runs.
    pub(super) fn uploading_stream(&'static self) -> Result<Stream> {
        self.side_stream(UPLOADING)
    }

    /// The side streams on which copies from several peers wait side by side.
    pub(super) fn lanes(&'static self) -> Result<Vec<Stream>> {
        LANES.map(|index| self.side_stream(index)).collect()
    }

    /// Waits for every stream of this GPU.
    pub fn synchronize(&self) -> Result<()> {
        self.call("waiting for the GPU", result::ctx::synchronize)
    }

    /// The product name, and the free and total bytes of memory.
    pub fn describe(&self) -> Result<(String, usize, usize)> {
        self.call("reading the GPU's properties", || {
            let (free, total) = self.context.mem_get_info()?;
            Ok((self.context.name()?, free, total))
        })
    }
}
