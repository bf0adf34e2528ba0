//! [`crate::Outbox`] and [`crate::Parcel`] on GPUs.

use candle_core::{DType, Tensor};

use super::driver::Span;
use super::kernels::Digesting;
use super::pinned::Pinned;
use super::{Event, Gpu, MappedTensor, Stream, link};
use crate::kernel::blocks_in;
use crate::{Link, Result, Route, invalid};

/// Pinned memory, which goes back to its GPU's pool when this drops.
#[derive(Default)]
pub struct Outbox(Option<(&'static Gpu, Pinned)>);

#[derive(Clone)]
pub struct Parcel {
    source: Span,
    ready: Event,
    route: Route,
    /// In the outbox: the values if they go through the host, and otherwise their digests.
    pinned: u64,
}

impl Parcel {
    /// One of values that are in host memory already.
    pub fn of_mapped(mapped: &MappedTensor, ready: Event) -> Result<Self> {
        let source = Span::of(&mapped.tensor)?;
        Ok(Self { source, ready, route: Route::Host, pinned: source.address })
    }
}

impl Outbox {
    fn room(&mut self, gpu: &'static Gpu, bytes: usize) -> Result<u64> {
        if self.0.as_ref().is_none_or(|(_, block)| block.bytes < bytes) {
            // In two steps, because dropping the old block takes the same lock.
            let block = gpu.pinned.lock().take_exactly(gpu, bytes)?;
            *self = Self(Some((gpu, block)));
        }
        Ok(self.0.as_ref().map_or(0, |(_, block)| block.address()))
    }

    pub fn send(&mut self, stream: &Stream, parts: &[Tensor], route: Route, mismatch: &Tensor) -> Result<Vec<Parcel>> {
        let spans = parts.iter().map(|part| stream.local_span(part)).collect::<Result<Vec<_>>>()?;
        let bytes =
            |span: &Span| if route == Route::Host { span.bytes } else { blocks_in(span.len()) * size_of::<u64>() };
        let mut next = self.room(stream.gpu, spans.iter().map(bytes).sum())?;
        let mut placed = Vec::new();
        for span in spans {
            placed.push((span, next));
            next += bytes(&span) as u64;
        }
        if route == Route::Direct {
            // SAFETY: the outbox has a digest for each block of each span, and `address` checked the flag.
            unsafe { stream.digest_spans(&placed, stream.address(mismatch, DType::F64, 1)?, Digesting::Record)? };
            let ready = stream.record(false)?;
            return Ok(placed
                .into_iter()
                .map(|(source, pinned)| Parcel { source, ready: ready.clone(), route, pinned })
                .collect());
        }
        // Each part has an event of its own, so that it is uploaded while the next is downloaded.
        let sender = stream.gpu.sending_stream()?;
        sender.wait(&stream.record(false)?)?;
        let download = |(source, pinned): (Span, u64)| {
            sender.write_pinned(pinned, source.address, source.bytes)?;
            Ok(Parcel { source, ready: sender.record(false)?, route, pinned })
        };
        placed.into_iter().map(download).collect()
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        if let Some((gpu, block)) = self.0.take() {
            gpu.pinned.lock().give_back_idle(block);
        }
    }
}

impl Stream {
    pub fn check_arrived(&self, parcels: &[(&Tensor, &Parcel)], mismatch: &Tensor) -> Result<()> {
        let mut arrived = Vec::new();
        for (target, parcel) in parcels {
            if parcel.route != Route::Direct {
                invalid!("a parcel that goes through the host has no checksums");
            }
            self.wait(&parcel.ready)?;
            arrived.push((self.room_for(parcel, target)?, parcel.pinned));
        }
        self.compare(&arrived, mismatch)
    }

    fn room_for(&self, Parcel { source, .. }: &Parcel, target: &Tensor) -> Result<Span> {
        let room = self.local_span(target)?;
        if (room.bytes, room.element_bytes) != (source.bytes, source.element_bytes) {
            invalid!("a parcel of {} bytes does not fit {target:?}", source.bytes);
        }
        Ok(room)
    }

    pub fn fetch(&self, parcels: &[(&Tensor, &Parcel)], mismatch: &Tensor) -> Result<()> {
        // Readers that start together go round the senders in step, so that no two share a sender's link.
        let mut direct = parcels.iter().filter(|(_, parcel)| parcel.route == Route::Direct);
        direct.try_for_each(|(_, parcel)| self.wait(&parcel.ready))?;
        let arrived = parcels.iter().filter_map(|(target, parcel)| self.copy_parcel(target, parcel).transpose());
        self.compare(&arrived.collect::<Result<Vec<_>>>()?, mismatch)
    }

    pub fn fetch_side_by_side(&self, parcels: &[(&Tensor, &Parcel)], after: &Event, mismatch: &Tensor) -> Result<()> {
        self.wait(after)?;
        // The host is one sender, for which no other could stand in.
        let (direct, from_host): (Vec<_>, Vec<_>) =
            parcels.iter().partition(|(_, parcel)| parcel.route == Route::Direct);
        self.fetch(&from_host, mismatch)?;
        let lanes = self.gpu.lanes()?;
        let mut arrived = Vec::new();
        for (number, lane) in lanes.iter().enumerate().take(direct.len()) {
            lane.wait(after)?;
            let queued = direct.iter().skip(number).step_by(lanes.len()).try_for_each(|(target, parcel)| {
                lane.wait(&parcel.ready)?;
                lane.copy_parcel(target, parcel).map(|one| arrived.extend(one))
            });
            self.wait(&lane.record(false)?).and(queued)?;
        }
        self.compare(&arrived, mismatch)
    }

    /// Gives the target and the address of its digests, if the parcel has any. One that has must be ready.
    fn copy_parcel(&self, target: &Tensor, parcel: &Parcel) -> Result<Option<(Span, u64)>> {
        let Parcel { source, ready, route, pinned } = parcel;
        let to = self.room_for(parcel, target)?;
        if *route == Route::Host {
            self.wait(ready)?;
            return self.read_pinned(to.address, *pinned, to.bytes).map(|()| None);
        } else if link(source.gpu, to.gpu)? == Link::Peer {
            self.copy_from_peer(to, *source)?;
        } else {
            self.copy_span(to, *source, Some(ready), Route::Host)?;
        }
        Ok(Some((to, *pinned)))
    }

    fn compare(&self, arrived: &[(Span, u64)], mismatch: &Tensor) -> Result<()> {
        // SAFETY: each outbox has the digests of a span of this size, and `address` checked the flag.
        unsafe { self.digest_spans(arrived, self.address(mismatch, DType::F64, 1)?, Digesting::Compare) }
    }
}
