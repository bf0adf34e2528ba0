//! Moving tensors among the members of a run: weights out, and gradients back in buckets.
//!
//! A bucket is cut into one part for each member, its *owner*. A [`Collective`] brings each owner its
//! part of every member's bucket (reduce-scatter), and brings every member the finished parts (all-gather).

mod broadcast;
mod buckets;
mod host;
mod nccl;
mod peer;
mod reduce;
mod reducer;
mod shared_memory;
#[cfg(test)]
mod tests;
mod total;

use std::sync::Arc;

use candle_core::{Device, Tensor};
use runtime::{Event, Route, Stream};

pub(crate) use self::broadcast::{Receivers, broadcast};
pub(crate) use self::buckets::{Buckets, Plan, Schedule};
pub(crate) use self::reduce::ReduceToPrimary;
pub(crate) use self::reducer::{Arrived, Reducer, Wire};
pub(crate) use self::total::{Total, Totals, add_up};
use crate::Transport;
use crate::error::Result;
use crate::group::Communicator;
use crate::split::even_part;

/// A contiguous tensor that other members may read once the event has happened.
pub(crate) type Offer = (Tensor, Event);

/// A way for buckets to travel. Every member calls the same methods in the same order, with one offer
/// for each member. By default the parts travel by [`copy`](Self::copy), with all links busy at once.
pub(crate) trait Collective: Send + Sync {
    /// Copies another member's tensor into `target`, on `stream`.
    fn copy(&self, stream: &Stream, target: &Tensor, source: &Offer) -> Result<()>;

    /// The terms whose sum is this member's part of `buffers`, valid on `stream`. `inbox` has room for
    /// the other members' terms.
    fn reduce_scatter(&self, member: Member<'_>, buffers: &[Offer], inbox: &Tensor) -> Result<Vec<Tensor>> {
        let own = member.communicator.position();
        buffers.iter().try_for_each(|(_, filled)| member.stream.wait(filled))?;
        let mut terms = vec![part(&buffers[own].0, own, buffers.len())?; buffers.len()];
        let len = terms[own].elem_count();
        for (place, other) in member.communicator.ring().skip(1).enumerate() {
            let (buffer, filled) = &buffers[other];
            terms[other] = inbox.narrow(0, place * len, len)?;
            self.copy(member.stream, &terms[other], &(part(buffer, own, buffers.len())?, filled.clone()))?;
        }
        Ok(terms)
    }

    /// Fills this member's buffer with the parts that the others own. It may skip that unless it `is_wanted`.
    fn all_gather(&self, member: Member<'_>, buffers: &[Offer], is_wanted: bool) -> Result<()> {
        if !is_wanted {
            return Ok(());
        }
        let owned =
            |(owner, (buffer, ready)): (usize, &Offer)| Ok((part(buffer, owner, buffers.len())?, ready.clone()));
        let parts = buffers.iter().enumerate().map(owned).collect::<Result<Vec<_>>>()?;
        let whole = &buffers[member.communicator.position()].0;
        self.gather(member.stream, whole, &parts, &mut member.communicator.ring().skip(1))
    }

    /// Fills the places of `owners` in `whole` with their `parts`.
    fn gather(
        &self,
        stream: &Stream,
        whole: &Tensor,
        parts: &[Offer],
        owners: &mut dyn Iterator<Item = usize>,
    ) -> Result<()> {
        parts.iter().try_for_each(|(_, ready)| stream.wait(ready))?;
        for owner in owners {
            self.copy(stream, &part(whole, owner, parts.len())?, &parts[owner])?;
        }
        Ok(())
    }

    /// Call after a wait for the devices. Fails if something that was on its way never arrived.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

/// One member's side of a collective on one bucket.
#[derive(Clone, Copy)]
pub(crate) struct Member<'a> {
    pub communicator: &'a Communicator,
    /// Where the result is needed.
    pub stream: &'a Stream,
    pub bucket: usize,
}

/// The part of a flat buffer that `owner` has, of `owners`.
fn part(buffer: &Tensor, owner: usize, owners: usize) -> Result<Tensor> {
    let elements = even_part(buffer.elem_count(), owner, owners);
    Ok(buffer.narrow(0, elements.start, elements.len())?)
}

/// The collective that `transport` means on these devices.
pub(crate) fn open(devices: &[Device], transport: Transport) -> Arc<dyn Collective> {
    match transport {
        _ if devices[0].is_cpu() => Arc::new(shared_memory::SharedMemory),
        Transport::Nccl => nccl::open(devices),
        _ => by_copies(transport.route()),
    }
}

/// A collective that needs no setting up, and works among any of a group's devices.
pub(crate) fn by_copies(route: Route) -> Arc<dyn Collective> {
    match route {
        Route::Direct => Arc::new(peer::PeerCopies),
        Route::Host => Arc::new(host::ThroughHost),
    }
}
