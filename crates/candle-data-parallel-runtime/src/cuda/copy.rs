//! Asynchronous copies: within a GPU, between GPUs, and to and from the host.

use std::collections::{BTreeMap, VecDeque};

use candle_core::Tensor;
use cudarc::driver::{result, sys};

use super::driver::Span;
use super::pinned::Pinned;
use super::{Event, Stream, link};
use crate::kernel::cpu::ReadGuard;
use crate::{Link, Result, Route, invalid};

/// Copies through the host move in pieces, so that one is sent while the last is received.
const PIECE: usize = 2 << 20;
const RELAY_SLOTS: usize = 4;

/// The pinned slots through which one GPU receives from GPUs that it cannot reach.
#[derive(Default)]
pub(super) struct Relay {
    /// Least recently used first, each with the event after which it is free.
    slots: VecDeque<(Pinned, Event)>,
    /// A stream on each sending GPU.
    senders: BTreeMap<usize, Stream>,
}

impl Stream {
    /// Copies `source`, which is whole once `ready` has happened, into `target` on this GPU.
    pub fn copy(&self, target: &Tensor, source: &Tensor, ready: Option<&Event>, route: Route) -> Result<()> {
        let to = self.local_span(target)?;
        let from = Span::of(source)?;
        if to.bytes != from.bytes {
            invalid!("cannot copy {:?} into {:?}", source.shape(), target.shape());
        }
        let is_local = to.gpu.ordinal == from.gpu.ordinal;
        if !is_local && (route == Route::Host || link(from.gpu, to.gpu)? != Link::Peer) {
            return self.relay(to, from, ready);
        }
        ready.map(|ready| self.wait(ready)).transpose()?;
        if is_local {
            // SAFETY: both spans are live and equally long, and the events above order the copy.
            let copy = || unsafe { result::memcpy_dtod_async(to.address, from.address, to.bytes, self.raw()) };
            return self.gpu.call("a copy", copy);
        }
        self.copy_from_peer(to, from)
    }

    pub(super) fn copy_from_peer(&self, to: Span, from: Span) -> Result<()> {
        let [to_context, from_context] = [to, from].map(|span| span.gpu.context.cu_ctx());
        // SAFETY: both spans are live and equally long, and each context owns its span.
        self.gpu.call(&format!("a copy from cuda:{}", from.gpu.ordinal), || unsafe {
            result::memcpy_peer_async(to_context, to.address, from_context, from.address, to.bytes, self.raw())
        })
    }

    fn relay(&self, to: Span, from: Span, ready: Option<&Event>) -> Result<()> {
        let mut relay = self.gpu.relay.lock();
        let sender = match relay.senders.get(&from.gpu.ordinal) {
            Some(sender) => sender.clone(),
            None => relay.senders.entry(from.gpu.ordinal).or_insert(Stream::new(from.gpu)?).clone(),
        };
        ready.map(|ready| sender.wait(ready)).transpose()?;
        for start in (0..to.bytes).step_by(PIECE) {
            let bytes = PIECE.min(to.bytes - start);
            let used = if relay.slots.len() < RELAY_SLOTS { None } else { relay.slots.pop_front() };
            let slot = match used {
                Some((slot, free)) => sender.wait(&free).map(|()| slot)?,
                None => Pinned::new(self.gpu, PIECE)?,
            };
            sender.write_pinned(&slot, from.address + start as u64, bytes)?;
            self.wait(&sender.record(false)?)?;
            self.read_pinned(to.address + start as u64, &slot, bytes)?;
            relay.slots.push_back((slot, self.record(false)?));
        }
        Ok(())
    }

    /// Copies a contiguous CPU tensor into `target`. The source may change as soon as this returns.
    pub fn upload(&self, target: &Tensor, source: &Tensor) -> Result<()> {
        let to = self.local_span(target)?;
        let guard = ReadGuard::of(source);
        let bytes = guard.bytes()?;
        if bytes.len() != to.bytes {
            invalid!("cannot copy {:?} into {:?}", source.shape(), target.shape());
        }
        for (index, piece) in bytes.chunks(PIECE).enumerate() {
            let block = self.gpu.pinned.lock().take(self.gpu, piece.len())?;
            // SAFETY: the block is at least as long as the piece, and no stream is using it.
            unsafe { block.pointer().copy_from_nonoverlapping(piece.as_ptr(), piece.len()) };
            self.read_pinned(to.address + (index * PIECE) as u64, &block, piece.len())?;
            let free = self.record(false)?;
            self.gpu.pinned.lock().give_back(block, free);
        }
        Ok(())
    }

    /// Starts to read a small `f64` tensor, without making the host wait.
    pub fn read_later(&self, source: &Tensor) -> Result<Readback> {
        let from = self.local_span(source)?;
        let block = self.gpu.pinned.lock().take(self.gpu, from.bytes)?;
        self.write_pinned(&block, from.address, from.bytes)?;
        Ok(Readback { arrived: self.record(false)?, block: Some(block), from })
    }

    pub fn zero(&self, target: &Tensor) -> Result<()> {
        let to = self.local_span(target)?;
        // SAFETY: the span is live, and zero bytes are a value of every element type.
        self.gpu.call("clearing memory", || unsafe { result::memset_d8_async(to.address, 0, to.bytes, self.raw()) })
    }

    /// The memory of a tensor that must be on this stream's GPU.
    pub(super) fn local_span(&self, tensor: &Tensor) -> Result<Span> {
        let span = Span::of(tensor)?;
        if span.gpu.ordinal != self.gpu.ordinal {
            invalid!("a tensor on cuda:{} was given to cuda:{}", span.gpu.ordinal, self.gpu.ordinal);
        }
        Ok(span)
    }

    fn write_pinned(&self, to: &Pinned, from: sys::CUdeviceptr, bytes: usize) -> Result<()> {
        // SAFETY: callers pass `bytes` of a live span, and a block at least that long, which lasts.
        let copy = || unsafe { sys::cuMemcpyDtoHAsync_v2(to.pointer().cast(), from, bytes, self.raw()).result() };
        self.gpu.call("a copy to the host", copy)
    }

    fn read_pinned(&self, to: sys::CUdeviceptr, from: &Pinned, bytes: usize) -> Result<()> {
        // SAFETY: as in `write_pinned`.
        let copy = || unsafe { sys::cuMemcpyHtoDAsync_v2(to, from.pointer().cast(), bytes, self.raw()).result() };
        self.gpu.call("a copy from the host", copy)
    }
}

/// Values on their way to the host.
pub struct Readback {
    block: Option<Pinned>,
    from: Span,
    arrived: Event,
}

impl Readback {
    /// The values, if they have arrived or `wait` is set.
    pub fn values(&self, wait: bool) -> Result<Option<Vec<f64>>> {
        if !self.arrived.has_happened()? {
            if !wait {
                return Ok(None);
            }
            self.arrived.synchronize()?;
        }
        let len = self.from.bytes / size_of::<f64>();
        // SAFETY: the copy has filled these bytes, and pinned blocks are aligned for any number.
        let read = |block: &Pinned| unsafe { std::slice::from_raw_parts(block.pointer().cast::<f64>(), len) }.to_vec();
        Ok(self.block.as_ref().map(read))
    }
}

impl Drop for Readback {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            self.from.gpu.pinned.lock().give_back(block, self.arrived.clone());
        }
    }
}
