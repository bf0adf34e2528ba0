//! Page-locked host memory, which copy engines use without making the host wait.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use cudarc::driver::{DriverError, result, sys};

use super::{Event, Gpu};
use crate::{Error, Result};

/// Past this many bytes in flight, in blocks of one size, the host has run far ahead and waits.
const MOST_IN_FLIGHT: usize = 512 << 20;
const FILLING_THREADS: usize = 8;

/// The bytes of all blocks that exist.
static PINNED: AtomicUsize = AtomicUsize::new(0);

/// Dropping a block does not free it: freeing waits for the whole GPU, and the pool uses it again.
pub(super) struct Pinned {
    address: usize,
    pub bytes: usize,
}

impl Pinned {
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        Self::with_advice(gpu, bytes, "for copies to and from the GPUs", "free host memory")
    }

    /// If the host has no room, the error gives the `purpose` and the `fix`.
    pub fn with_advice(gpu: &Gpu, bytes: usize, purpose: &str, fix: &str) -> Result<Self> {
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the memory is filled before it is read.
        let allocate = || match unsafe { result::malloc_host(bytes, flags) } {
            Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => Ok(None),
            other => other.map(Some),
        };
        let Some(address) = gpu.call("allocating pinned host memory", allocate)? else {
            let message = format!(
                "the host has no room to pin {bytes} more bytes {purpose}, beside the {} that it has: {fix}. \
                 Recomputing and micro-batches do not help",
                PINNED.load(Ordering::Relaxed)
            );
            return Err(Error::Device { device: format!("cuda:{}", gpu.ordinal), message });
        };
        PINNED.fetch_add(bytes, Ordering::Relaxed);
        Ok(Self { address: address as usize, bytes })
    }

    /// # Safety
    /// Nothing uses the block now, or does so again.
    pub unsafe fn free(&self, gpu: &Gpu) -> Result<()> {
        PINNED.fetch_sub(self.bytes, Ordering::Relaxed);
        // SAFETY: the address is from `malloc_host`, and the caller vouches for the rest.
        gpu.call("freeing pinned host memory", || unsafe { result::free_host(self.pointer().cast()) })
    }

    /// Kernels and copies reach pinned memory at the host's own address.
    pub fn address(&self) -> u64 {
        self.address as u64
    }

    pub fn pointer(&self) -> *mut u8 {
        self.address as *mut u8
    }
}

/// Copies each run of bytes to the start of its block, which no stream is using. One core copies at a tenth of a link's
/// rate, so several share the work. Their threads are not rayon's, whose pool the user's simulators may fill.
pub(super) fn fill(blocks: &mut [(Pinned, &[u8])]) {
    let copy = |share: &[(Pinned, &[u8])]| {
        for (block, bytes) in share {
            // SAFETY: the copy stays within both, and nothing else uses the block.
            unsafe { block.pointer().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len().min(block.bytes)) };
        }
    };
    let mut shares = blocks.chunks(blocks.len().div_ceil(FILLING_THREADS).max(1));
    let Some(first) = shares.next() else { return };
    thread::scope(|scope| {
        for share in shares {
            if thread::Builder::new().spawn_scoped(scope, move || copy(share)).is_err() {
                copy(share);
            }
        }
        copy(first);
    });
}

/// Blocks by size, oldest first, each with the events after which it is free.
#[derive(Default)]
pub(super) struct PinnedPool(BTreeMap<usize, VecDeque<(Pinned, Vec<Event>)>>);

impl PinnedPool {
    /// A block of at least `bytes` that no stream is using.
    pub fn take(&mut self, gpu: &Gpu, bytes: usize) -> Result<Pinned> {
        self.take_exactly(gpu, bytes.next_power_of_two())
    }

    /// As [`take`](Self::take), for sizes that repeat.
    pub fn take_exactly(&mut self, gpu: &Gpu, bytes: usize) -> Result<Pinned> {
        let bytes = bytes.max(1);
        let blocks = self.0.entry(bytes).or_default();
        let must_wait = blocks.len() * bytes >= MOST_IN_FLIGHT;
        let is_past = |free: &Event| if must_wait { free.synchronize().map(|()| true) } else { free.has_happened() };
        match blocks.front().into_iter().flat_map(|(_, free)| free).map(is_past).find(|past| !matches!(past, Ok(true)))
        {
            None => {}
            Some(Ok(_)) => return Pinned::new(gpu, bytes),
            // The block's last user may be another GPU, whose death must not spread to this one.
            Some(Err(_)) => {
                blocks.pop_front();
                return Pinned::new(gpu, bytes);
            }
        }
        blocks.pop_front().map_or_else(|| Pinned::new(gpu, bytes), |(block, _)| Ok(block))
    }

    pub fn give_back(&mut self, block: Pinned, free: Event) {
        self.give_back_after(block, vec![free]);
    }

    pub fn give_back_after(&mut self, block: Pinned, free: Vec<Event>) {
        self.0.entry(block.bytes).or_default().push_back((block, free));
    }

    pub fn give_back_idle(&mut self, block: Pinned) {
        self.0.entry(block.bytes).or_default().push_front((block, Vec::new()));
    }
}
