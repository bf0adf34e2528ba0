//! Tensors that travel among the replicas. A closure can call [`all_gather`] and [`all_sum`].

// The rest of this module sends weights out, and brings gradients back in buckets. A bucket is cut into one part for
// each member, its *owner*. A `Collective` brings each owner its part of every member's bucket (reduce-scatter), and
// brings every member the finished parts (all-gather).

mod broadcast;
mod buckets;
mod call;
mod copies;
mod in_closure;
mod nccl;
mod parcels;
mod reduce;
mod reducer;
mod shared_memory;
#[cfg(test)]
mod tests;
mod total;

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use runtime::{Event, Parcel, Route, Stream};

pub(crate) use self::broadcast::{Receivers, broadcast};
pub(crate) use self::buckets::{Buckets, GradientOrder, Plan, Sizing};
pub(crate) use self::call::CollectiveCall;
pub use self::in_closure::{all_gather, all_sum};
pub(crate) use self::reduce::ReduceToPrimary;
pub(crate) use self::reducer::{Arrived, Reducer, Wire};
pub(crate) use self::total::{Total, Totals, add_up};
use crate::Transport;
use crate::error::Result;
use crate::group::{Communicator, Topic};
use crate::split::even_part;

/// A contiguous tensor that other members may read.
#[derive(Clone)]
pub(crate) enum Offer {
    /// Once the event has happened.
    Plain(Tensor, Event),
    Packed(Parcel),
}

/// A way for buckets to travel. Every member calls the same methods in the same order. By default the parts travel
/// by [`offer`](Self::offer) and [`fetch`](Self::fetch), with all links busy at once.
pub(crate) trait Collective: Send + Sync {
    /// Makes `parts`, which are finished on the member's `stream`, ready for the others.
    fn offer(&self, member: Member<'_>, parts: Vec<Tensor>) -> Result<Vec<Offer>> {
        let ready = member.stream.record()?;
        Ok(parts.into_iter().map(|part| Offer::Plain(part, ready.clone())).collect())
    }

    /// Fills each tensor from another member's offer.
    fn fetch(&self, member: Member<'_>, copies: Vec<(Tensor, Offer)>) -> Result<()> {
        let mut parcels = Vec::new();
        for (target, offer) in copies {
            match offer {
                Offer::Plain(source, ready) => member.stream.copy(&target, &source, &ready, self.route())?,
                Offer::Packed(parcel) => parcels.push((target, parcel)),
            }
        }
        let mismatch = member.mismatch.filter(|_| !parcels.is_empty());
        Ok(mismatch.map_or(Ok(()), |mismatch| member.stream.fetch(&parcels, mismatch))?)
    }

    /// Every member's [`fetch`](Self::fetch) at once: of terms into an `inbox`, or else of the parts of `buffer`.
    fn exchange(
        &self,
        member: Member<'_>,
        _buffer: &Tensor,
        _inbox: Option<&Tensor>,
        copies: Vec<(Tensor, Offer)>,
    ) -> Result<()> {
        self.fetch(member, copies)
    }

    fn route(&self) -> Route;

    /// The terms whose sum is this member's part of every member's `buffer`. `inbox` has room for the others' terms.
    fn reduce_scatter(&self, member: Member<'_>, buffer: &Tensor, inbox: &Tensor) -> Result<Vec<Tensor>> {
        let communicator = member.communicator;
        let count = communicator.members.len();
        member.stream.wait(&member.after.record()?)?;
        // A member's `n`th fetch is from the `n`th after it, which offers that part as its `n`th.
        let readers = communicator.ring().skip(1).collect::<Vec<_>>().into_iter().rev();
        let parts = readers.map(|reader| part(buffer, reader, count)).collect::<Result<_>>()?;
        let offers =
            communicator.exchange(member.topic, (buffer.clone(), Arc::<[Offer]>::from(self.offer(member, parts)?)))?;
        let mut terms = vec![part(buffer, communicator.position(), count)?; count];
        let len = terms[0].elem_count();
        let mut copies = Vec::new();
        for (place, other) in communicator.ring().skip(1).enumerate() {
            terms[other] = inbox.narrow(0, place * len, len)?;
            copies.push((terms[other].clone(), offers[other].1[place].clone()));
        }
        self.exchange(member, buffer, Some(inbox), copies).map(|()| terms)
    }

    /// Fills this member's `buffer` with the parts that the others own.
    fn all_gather(&self, member: Member<'_>, buffer: &Tensor) -> Result<()> {
        let communicator = member.communicator;
        let count = communicator.members.len();
        member.stream.wait(&member.after.record()?)?;
        let own = self.offer(member, vec![part(buffer, communicator.position(), count)?])?.remove(0);
        let offers = communicator.exchange(member.topic, own)?;
        let copy = |owner: usize| Ok((part(buffer, owner, count)?, offers[owner].clone()));
        self.exchange(member, buffer, None, communicator.ring().skip(1).map(copy).collect::<Result<_>>()?)
    }

    /// Call after a wait for the devices. Fails if something that was on its way never arrived.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Goes through the host from now on, where it can. The devices must be idle.
    fn distrust_links(&self) {}
}

/// One member's side of a collective on one bucket.
#[derive(Clone, Copy)]
pub(crate) struct Member<'a> {
    pub communicator: &'a Communicator,
    /// The kind of the collective, and the bucket.
    pub topic: Topic,
    /// Where this member's own values are finished.
    pub after: &'a Stream,
    /// Where the result is needed.
    pub stream: &'a Stream,
    /// For a trainer: the flag that a damaged part raises.
    pub mismatch: Option<&'a Tensor>,
}

/// The part of a flat buffer that `owner` has, of `owners`.
fn part(buffer: &Tensor, owner: usize, owners: usize) -> Result<Tensor> {
    let elements = even_part(buffer.elem_count(), owner, owners);
    Ok(buffer.narrow(0, elements.start, elements.len())?)
}

/// The collective that `transport` means on these devices, for a trainer whose buffers have these types and lengths.
pub(crate) fn open(devices: &[Device], transport: Transport, buffers: &[(DType, usize)]) -> Arc<dyn Collective> {
    match transport {
        _ if devices[0].is_cpu() => Arc::new(shared_memory::SharedMemory),
        Transport::Nccl => nccl::open(devices, buffers),
        _ => Arc::new(parcels::Parcels::new(transport.route())),
    }
}

/// A collective that needs no setting up, and works among any of a group's devices.
pub(crate) fn by_copies(route: Route) -> Arc<dyn Collective> {
    Arc::new(copies::Copies(route))
}
