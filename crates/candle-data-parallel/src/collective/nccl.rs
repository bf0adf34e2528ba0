//! Collectives by NCCL, which needs every GPU of the group, and parts of equal length.

use std::sync::Arc;

use candle_core::{Device, Tensor};
use runtime::{Event, Nccl, NcclOperation, Stream, warn};

use super::peer::PeerCopies;
use super::{Collective, Member, Offer, part};
use crate::error::Result;

/// NCCL if it starts, and otherwise peer copies.
pub(super) fn open(devices: &[Device]) -> Arc<dyn Collective> {
    match Nccl::new(devices) {
        Ok(nccl) => Arc::new(nccl),
        Err(error) => {
            warn(&format!("going on with plain copies: {error}"));
            Arc::new(PeerCopies)
        }
    }
}

/// The first member queues the operation for all, so that no rank can be missing from it.
fn run(nccl: &Nccl, operation: NcclOperation, name: &'static str, member: Member<'_>, buffers: &[Offer]) -> Result<()> {
    let Member { communicator, stream, bucket } = member;
    if communicator.position() == 0 {
        communicator.post((name, bucket), nccl.run(operation, buffers)?);
    }
    let done: Vec<Event> = communicator.receive((name, bucket), communicator.members[0])?;
    Ok(stream.wait(&done[communicator.position()])?)
}

impl Collective for Nccl {
    fn copy(&self, stream: &Stream, target: &Tensor, source: &Offer) -> Result<()> {
        PeerCopies.copy(stream, target, source)
    }

    fn reduce_scatter(&self, member: Member<'_>, buffers: &[Offer], _: &Tensor) -> Result<Vec<Tensor>> {
        run(self, NcclOperation::ReduceScatter, "NCCL's reduce-scatter", member, buffers)?;
        let own = member.communicator.position();
        Ok(vec![part(&buffers[own].0, own, buffers.len())?])
    }

    fn all_gather(&self, member: Member<'_>, buffers: &[Offer], _: bool) -> Result<()> {
        run(self, NcclOperation::AllGather, "NCCL's all-gather", member, buffers)
    }

    fn check(&self) -> Result<()> {
        Ok(Nccl::check(self)?)
    }
}
