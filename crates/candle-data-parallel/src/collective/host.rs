//! Collectives through pinned host memory, for GPUs without peer access.

use candle_core::Tensor;
use runtime::{Route, Stream};

use super::{Collective, Offer};
use crate::error::Result;

pub(super) struct ThroughHost;

impl Collective for ThroughHost {
    fn copy(&self, stream: &Stream, target: &Tensor, (source, ready): &Offer) -> Result<()> {
        Ok(stream.copy(target, source, ready, Route::Host)?)
    }
}
