//! Collectives by NCCL, which needs every GPU of the group, and parts of equal length. They carry no checksums.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use runtime::{Event, Nccl, NcclOperation, Route, warn};

use super::parcels::Parcels;
use super::{Collective, Member, Offer, part};
use crate::error::Result;

/// What NCCL has no collective for goes by `others`.
struct OnNccl {
    nccl: Nccl,
    others: Parcels,
}

/// NCCL if it starts, and otherwise peer copies.
pub(super) fn open(devices: &[Device], buffers: &[(DType, usize)]) -> Arc<dyn Collective> {
    let others = Parcels::new(Route::Direct);
    match Nccl::new(devices, buffers) {
        Ok(nccl) => Arc::new(OnNccl { nccl, others }),
        Err(error) => {
            warn(&format!("going on with plain copies: {error}"));
            Arc::new(others)
        }
    }
}

impl OnNccl {
    /// The first member queues the operation for all, so that no rank can be missing from it.
    fn run(&self, operation: NcclOperation, name: &'static str, member: Member<'_>, buffer: &Tensor) -> Result<()> {
        let Member { communicator, topic, .. } = member;
        let buffers = communicator.exchange(topic, (buffer.clone(), member.after.record()?))?;
        if communicator.position() == 0 {
            communicator.post((name, topic.1), self.nccl.run(operation, &buffers)?);
        }
        let done: Vec<Event> = communicator.receive((name, topic.1), communicator.members[0])?;
        Ok(member.stream.wait(&done[communicator.position()])?)
    }
}

impl Collective for OnNccl {
    fn offer(&self, member: Member<'_>, parts: Vec<Tensor>) -> Result<Vec<Offer>> {
        self.others.offer(member, parts)
    }

    fn route(&self) -> Route {
        self.others.route()
    }

    fn reduce_scatter(&self, member: Member<'_>, buffer: &Tensor, _: &Tensor) -> Result<Vec<Tensor>> {
        self.run(NcclOperation::ReduceScatter, "NCCL's reduce-scatter", member, buffer)?;
        Ok(vec![part(buffer, member.communicator.position(), member.communicator.members.len())?])
    }

    fn all_gather(&self, member: Member<'_>, buffer: &Tensor) -> Result<()> {
        self.run(NcclOperation::AllGather, "NCCL's all-gather", member, buffer)
    }

    fn check(&self) -> Result<()> {
        if self.route() == Route::Host {
            crate::error::invalid!(
                "a link between the GPUs lost data, and NCCL's collectives carry no checksums, so the weights may be wrong: \
                 resume from the last checkpoint, with `set_transport(Transport::Host)`"
            );
        }
        Ok(self.nccl.check()?)
    }

    fn distrust_links(&self) {
        self.others.distrust_links();
    }
}
