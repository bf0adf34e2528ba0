//! Page-locked host memory, which copy engines use without making the host wait.

use std::collections::{BTreeMap, VecDeque};

use cudarc::driver::{result, sys};

use super::{Event, Gpu};
use crate::Result;

/// Past this many bytes in flight, in blocks of one size, the host has run far ahead and waits.
const MOST_IN_FLIGHT: usize = 512 << 20;

/// A block is never freed: freeing waits for the whole GPU, and the pool uses it again.
pub(super) struct Pinned {
    address: usize,
    pub bytes: usize,
}

impl Pinned {
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        // SAFETY: the memory is only read after a copy has filled it.
        let allocate =
            || unsafe { result::malloc_host(bytes, sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP) };
        Ok(Self { address: gpu.call("allocating pinned host memory", allocate)? as usize, bytes })
    }

    /// Kernels and copies reach pinned memory at the host's own address.
    pub fn address(&self) -> u64 {
        self.address as u64
    }

    pub fn pointer(&self) -> *mut u8 {
        self.address as *mut u8
    }
}

/// Blocks by size, oldest first, each with the event after which it is free, unless it is free already.
#[derive(Default)]
pub(super) struct PinnedPool(BTreeMap<usize, VecDeque<(Pinned, Option<Event>)>>);

impl PinnedPool {
    /// A block of at least `bytes` that no stream is using.
    pub fn take(&mut self, gpu: &Gpu, bytes: usize) -> Result<Pinned> {
        self.take_exactly(gpu, bytes.next_power_of_two())
    }

    /// As [`take`](Self::take), for sizes that repeat.
    pub fn take_exactly(&mut self, gpu: &Gpu, bytes: usize) -> Result<Pinned> {
        let bytes = bytes.max(1);
        let blocks = self.0.entry(bytes).or_default();
        if let Some((_, Some(free))) = blocks.front() {
            if blocks.len() * bytes >= MOST_IN_FLIGHT {
                free.synchronize()?;
            }
            if !free.has_happened()? {
                return Pinned::new(gpu, bytes);
            }
        }
        blocks.pop_front().map_or_else(|| Pinned::new(gpu, bytes), |(block, _)| Ok(block))
    }

    pub fn give_back(&mut self, block: Pinned, free: Event) {
        self.0.entry(block.bytes).or_default().push_back((block, Some(free)));
    }

    pub fn give_back_idle(&mut self, block: Pinned) {
        self.0.entry(block.bytes).or_default().push_front((block, None));
    }
}
