//! One device's run of a weight's elements, and its way to the host.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use runtime::kernel::Conversion;
use runtime::{Event, Offloaded, Parcel, Route, Stream, empty, flat, transfer};

/// Parts start at multiples of so many elements, which is 16 bytes at least.
const UNIT: usize = 8;
/// So many elements pass through host memory at a time.
const CHUNK: usize = 4 << 20;

/// The elements that `rank` holds, of `len`. The last ranks may have none.
pub(super) fn elements_of(len: usize, rank: usize, ranks: usize) -> Range<usize> {
    let each = len.div_ceil(ranks).next_multiple_of(UNIT);
    len.min(rank * each)..len.min((rank + 1) * each)
}

/// Cuts `0..len` into runs that are small enough for host memory.
pub fn chunks(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(CHUNK).map(move |start| start..len.min(start + CHUNK))
}

/// Passes the elements of `tensor` to `take` in order, a few at a time, on the CPU and as `dtype`.
pub fn each_chunk(tensor: &Tensor, dtype: DType, take: &mut dyn FnMut(Tensor) -> Result<()>) -> Result<()> {
    let all = flat(tensor)?;
    chunks(all.elem_count()).try_for_each(|chunk| {
        take(transfer(&all.narrow(0, chunk.start, chunk.len())?, &Device::Cpu, Route::Direct)?.to_dtype(dtype)?)
    })
}

/// Fills `target` from a flat `chunk` of any floats. It waits, since an upload holds pinned memory until it ends.
pub fn upload_chunk(target: &Tensor, chunk: &Tensor) -> Result<()> {
    let _context = runtime::bind(target.device());
    let stream = Stream::main(target.device())?;
    stream.convert(&[Conversion::new(target.clone(), transfer(chunk, target.device(), Route::Direct)?)], None)?;
    Ok(stream.record()?.sleep_until()?)
}

/// A flat tensor of a device, in that device's memory or in the host's.
pub struct Part {
    /// Unspecified until something fills them.
    pub values: Tensor,
    /// Whether a GPU's values lie in host memory.
    pub is_offloaded: bool,
    memory: Offloaded,
}

impl Part {
    /// If it `offloads`, a GPU's part takes pinned host memory.
    pub fn new(len: usize, dtype: DType, device: &Device, offloads: bool) -> Result<Self> {
        let mut memory = Offloaded::default();
        let values = if offloads { memory.empty(len, dtype, device)? } else { empty(len, dtype, device)? };
        Ok(Self { values, is_offloaded: offloads && device.is_cuda(), memory })
    }

    /// Whether it takes a GPU's own memory.
    pub fn is_on_gpu(&self) -> bool {
        self.values.device().is_cuda() && !self.is_offloaded
    }

    /// If it is offloaded: the way for any GPU to read it, once `ready` has happened.
    pub fn parcel(&self, ready: &Event) -> Result<Option<Parcel>> {
        Ok(self.memory.parcel(&self.values, ready)?)
    }
}

#[cfg(test)]
mod tests {
    use super::elements_of;

    #[test]
    fn parts_cover_a_weight_in_whole_units() {
        let parts = |len, ranks| (0..ranks).map(|rank| elements_of(len, rank, ranks)).collect::<Vec<_>>();
        assert_eq!(parts(50, 3), [0..24, 24..48, 48..50]);
        assert_eq!(parts(12, 4), [0..8, 8..12, 12..12, 12..12]);
    }
}
