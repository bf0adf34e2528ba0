//! Collectives by peer copies, which only the GPUs' copy engines work on.

use candle_core::Tensor;
use runtime::{Route, Stream};

use super::{Collective, Offer};
use crate::error::Result;

/// A pair of GPUs without a sound peer link goes through the host.
pub(super) struct PeerCopies;

impl Collective for PeerCopies {
    fn copy(&self, stream: &Stream, target: &Tensor, (source, ready): &Offer) -> Result<()> {
        Ok(stream.copy(target, source, ready, Route::Direct)?)
    }
}
