//! Collectives among CPU replicas, which can read each other's buckets where they are.

use candle_core::Tensor;
use runtime::Route;

use super::{Collective, Member, part};
use crate::error::Result;

pub(super) struct SharedMemory;

impl Collective for SharedMemory {
    fn route(&self) -> Route {
        Route::Direct
    }

    /// The terms are views of buffers that the others are reading too, so their sum must go elsewhere.
    fn reduce_scatter(&self, member: Member<'_>, buffer: &Tensor, _: &Tensor) -> Result<Vec<Tensor>> {
        let buffers = member.communicator.exchange(member.topic, buffer.clone())?;
        buffers.iter().map(|buffer| part(buffer, member.communicator.position(), buffers.len())).collect()
    }
}
