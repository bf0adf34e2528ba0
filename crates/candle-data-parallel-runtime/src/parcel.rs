//! Copies between GPUs that the sender prepares, for collectives that repeat at every step.
//!
//! Through the host, the sender downloads a part once, however many GPUs fetch it. Over peer links, it works out
//! checksums, and the receiver raises a flag of its own if they do not match, so the host need not wait.
#![cfg_attr(not(feature = "cuda"), allow(unused_variables))]

use candle_core::Tensor;

#[cfg(feature = "cuda")]
use crate::cuda;
use crate::stream::on_gpu;
use crate::{Event, Result, Route, Stream, invalid};

/// Pinned memory for one sender's parcels. Before it sends again or drops, every fetch from it must have ended, or
/// be ordered before the sending stream.
#[derive(Default)]
pub struct Outbox(#[cfg(feature = "cuda")] cuda::Outbox);

/// A contiguous tensor that other GPUs may fetch.
#[derive(Clone)]
pub struct Parcel {
    #[cfg(feature = "cuda")]
    pub(crate) gpu: cuda::Parcel,
    pub(crate) _source: Tensor,
}

impl Outbox {
    /// One parcel for each of `parts`, which are finished on `stream`. `mismatch` is this GPU's flag, and is left alone.
    pub fn send(&mut self, stream: &Stream, parts: &[Tensor], route: Route, mismatch: &Tensor) -> Result<Vec<Parcel>> {
        on_gpu!(stream, stream => {
            let parcels = self.0.send(stream, parts, route, mismatch)?.into_iter().zip(parts);
            Ok(parcels.map(|(gpu, part)| Parcel { gpu, _source: part.clone() }).collect())
        });
        invalid!("parcels are for GPUs")
    }
}

impl Stream {
    /// Fills each tensor from its parcel, in order. Sets the one `f64` of `mismatch` to 1 if any arrived damaged.
    pub fn fetch(&self, parcels: &[(Tensor, Parcel)], mismatch: &Tensor) -> Result<()> {
        on_gpu!(self, stream => {
            stream.fetch(&parcels.iter().map(|(target, parcel)| (target, &parcel.gpu)).collect::<Vec<_>>(), mismatch)
        });
        invalid!("parcels are for GPUs")
    }

    /// As [`fetch`](Self::fetch), for readers that are not in step. The copies start once `after` has happened, in any
    /// order, so that one whose sender is busy with another reader does not hold up the rest.
    pub fn fetch_side_by_side(&self, parcels: &[(Tensor, Parcel)], after: &Event, mismatch: &Tensor) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let (Some(stream), Some(after)) = (&self.gpu, &after.gpu) {
            let parcels: Vec<_> = parcels.iter().map(|(target, parcel)| (target, &parcel.gpu)).collect();
            return stream.fetch_side_by_side(&parcels, after, mismatch);
        }
        invalid!("parcels are for GPUs")
    }

    /// As [`fetch`](Self::fetch), for tensors that something else has filled from parcels of the direct route.
    pub fn check_arrived(&self, parcels: &[(Tensor, Parcel)], mismatch: &Tensor) -> Result<()> {
        on_gpu!(self, stream => {
            stream.check_arrived(&parcels.iter().map(|(target, parcel)| (target, &parcel.gpu)).collect::<Vec<_>>(), mismatch)
        });
        invalid!("parcels are for GPUs")
    }

    /// Counts a [loss](crate::lost_copies) if the flag `mismatch` is raised when this stream gets here.
    pub fn report_mismatch(&self, mismatch: &Tensor) -> Result<()> {
        on_gpu!(self, stream => stream.report_mismatch(mismatch));
        Ok(())
    }
}
