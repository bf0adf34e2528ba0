//! Collectives among CPU replicas, which can read each other's buckets where they are.

use candle_core::Tensor;
use runtime::{Route, Stream};

use super::{Collective, Member, Offer, part};
use crate::error::Result;

pub(super) struct SharedMemory;

impl Collective for SharedMemory {
    fn copy(&self, stream: &Stream, target: &Tensor, (source, ready): &Offer) -> Result<()> {
        Ok(stream.copy(target, source, ready, Route::Direct)?)
    }

    /// The terms are views of buffers that the others are reading too, so their sum must go elsewhere.
    fn reduce_scatter(&self, member: Member<'_>, buffers: &[Offer], _: &Tensor) -> Result<Vec<Tensor>> {
        buffers.iter().map(|(buffer, _)| part(buffer, member.communicator.position(), buffers.len())).collect()
    }
}
