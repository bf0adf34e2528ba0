//! The values of a sharded weight.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use candle_core::{DType, Device, Result, Shape, Tensor};
use parking_lot::Mutex;
use runtime::kernel::arithmetic_dtype;
use runtime::{Route, copy_into};

use super::part::{Part, chunks, each_chunk, elements_of, upload_chunk};

/// Where a weight's values come from before any device has them.
pub(crate) struct FirstValues {
    pub dtype: DType,
    /// Any run of the elements, flat and on the CPU.
    pub read: Box<dyn Fn(Range<usize>) -> Result<Tensor> + Send + Sync>,
}

/// A matrix whose elements are shared out among the devices.
///
/// A part is read only when it is first needed, since only then is it known whether it goes to host memory.
pub struct ShardedWeight {
    /// As its builder was asked for it.
    pub name: String,
    /// That of the whole.
    pub shape: Shape,
    /// The model's.
    pub dtype: DType,
    /// The parts': full precision if it trains, and otherwise as few bits as lose nothing.
    pub held_as: DType,
    /// False if it is frozen for good.
    pub trains: bool,
    /// When a placeholder of it last left its layer, or 0.
    pub(super) last_exposed: AtomicU64,
    first_values: FirstValues,
    /// By rank.
    parts: Vec<Mutex<Option<Arc<Part>>>>,
}

fn narrower(one: DType, other: DType) -> DType {
    if other.size_in_bytes() < one.size_in_bytes() { other } else { one }
}

impl ShardedWeight {
    pub(crate) fn new(
        name: &str,
        shape: Shape,
        dtype: DType,
        trains: bool,
        first_values: FirstValues,
        ranks: usize,
    ) -> Self {
        let held_as = if trains { arithmetic_dtype(dtype) } else { narrower(dtype, first_values.dtype) };
        let parts = (0..ranks).map(|_| Mutex::default()).collect();
        Self { name: name.into(), shape, dtype, held_as, trains, last_exposed: 0.into(), first_values, parts }
    }

    /// The elements that `rank` holds.
    pub fn elements(&self, rank: usize) -> Range<usize> {
        elements_of(self.shape.elem_count(), rank, self.parts.len())
    }

    /// The narrowest type that still gives a replica which computes in `dtype` the right values.
    pub fn travels_as(&self, dtype: DType) -> DType {
        narrower(narrower(self.held_as, self.dtype), dtype)
    }

    /// The part of `rank`, if it has any elements and has been [placed](Self::place).
    pub fn part(&self, rank: usize) -> Option<Arc<Part>> {
        self.parts[rank].lock().clone()
    }

    /// Whether [`place`](Self::place) has nothing left to do on any rank.
    pub fn is_placed(&self, offloads: bool) -> bool {
        (0..self.parts.len()).all(|rank| self.is_placed_on(rank, offloads))
    }

    fn is_placed_on(&self, rank: usize, offloads: bool) -> bool {
        self.elements(rank).is_empty() || self.part(rank).is_some_and(|part| !offloads || !part.is_on_gpu())
    }

    /// Gives `rank` its part, on its `device`. If it `offloads`, a part that is on the GPU moves to host memory for good,
    /// and nothing may be reading it.
    pub fn place(&self, rank: usize, device: &Device, offloads: bool) -> Result<()> {
        if self.is_placed_on(rank, offloads) {
            return Ok(());
        }
        let elements = self.elements(rank);
        let part = Part::new(elements.len(), self.held_as, device, offloads)?;
        match self.part(rank) {
            Some(on_gpu) => copy_into(&part.values, &on_gpu.values, Route::Direct)?,
            None => self.fill(&part.values, elements.start)?,
        }
        *self.parts[rank].lock() = Some(Arc::new(part));
        Ok(())
    }

    /// The first values of the `chunk` that is counted from `start`, rounded as the model's.
    fn first_chunk(&self, start: usize, chunk: &Range<usize>) -> Result<Tensor> {
        let values = (self.first_values.read)(start + chunk.start..start + chunk.end)?;
        values.to_dtype(narrower(self.dtype, values.dtype()))
    }

    fn fill(&self, part: &Tensor, start: usize) -> Result<()> {
        chunks(part.elem_count()).try_for_each(|chunk| {
            upload_chunk(&part.narrow(0, chunk.start, chunk.len())?, &self.first_chunk(start, &chunk)?)
        })
    }

    /// Passes its present values to `take` in order, a few at a time, on the CPU and in the model's type.
    pub fn each_chunk(&self, take: &mut dyn FnMut(Tensor) -> Result<()>) -> Result<()> {
        for rank in 0..self.parts.len() {
            let elements = self.elements(rank);
            match self.part(rank) {
                Some(part) => {
                    // The last step may have been queued by another thread, on a stream of its own.
                    runtime::synchronize(std::slice::from_ref(part.values.device()))?;
                    each_chunk(&part.values, self.dtype, take)?
                }
                None => chunks(elements.len())
                    .try_for_each(|chunk| take(self.first_chunk(elements.start, &chunk)?.to_dtype(self.dtype)?))?,
            }
        }
        Ok(())
    }

    /// Its present values, on the CPU.
    pub fn whole(&self) -> Result<Tensor> {
        let whole = Tensor::zeros(self.shape.elem_count(), self.dtype, &Device::Cpu)?;
        let mut filled = 0;
        self.each_chunk(&mut |chunk| {
            whole.slice_set(&chunk, 0, filled)?;
            filled += chunk.elem_count();
            Ok(())
        })?;
        whole.reshape(&self.shape)
    }
}

impl Drop for ShardedWeight {
    /// Any GPU may still be reading any part.
    fn drop(&mut self) {
        let parts = self.parts.iter_mut().filter_map(|part| part.get_mut().take()).collect::<Vec<_>>();
        let devices: Vec<_> = parts.iter().map(|part| part.values.device().clone()).collect();
        // This fails only on a GPU that has died, and that reads nothing more.
        drop(runtime::synchronize(&devices));
        for (part, device) in parts.into_iter().zip(&devices) {
            let _context = runtime::bind(device);
            drop(part);
        }
    }
}
