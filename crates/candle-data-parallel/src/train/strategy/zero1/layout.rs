//! Which device has what.

use std::ops::Range;

use candle_core::Tensor;
use runtime::empty;
use runtime::kernel::arithmetic_dtype;

use crate::collective::Buckets;
use crate::error::Result;
use crate::group::Communicator;
use crate::train::context::Setup;
use crate::train::shard::{Piece, Shard};
use crate::train::whole::FirstWeights;

/// One device's part of one bucket.
pub(super) struct BucketPart {
    pub places: Vec<Place>,
    pub gradient: Tensor,
    /// If buckets travel in another type than the model's: the new weights in the model's, for the primary.
    /// On the primary this is the whole bucket, whose first part is the primary's own.
    pub exact: Option<Tensor>,
}

/// A run of one trained variable's elements in a part.
pub(super) struct Place {
    pub trained: usize,
    pub elements: Range<usize>,
    /// The element of the part at which it starts.
    start: usize,
    /// Its piece in the shard, unless the variable's rule needs it whole.
    pub piece: Option<usize>,
}

impl Place {
    /// Its elements in a tensor that is laid out as the part.
    pub fn within(&self, part: &Tensor) -> Result<Tensor> {
        Ok(part.narrow(0, self.start, self.elements.len())?)
    }
}

/// The rank of each variable whose rule needs it whole. From the largest on, each goes where there is least so far.
pub(super) fn owners_of_whole(setup: &Setup, ranks: usize) -> Vec<Option<usize>> {
    let size = |trained: usize| setup.variable(trained).elem_count();
    let mut whole: Vec<usize> = (0..setup.trained.len()).filter(|&trained| setup.needs_whole(trained)).collect();
    whole.sort_by_key(|&trained| std::cmp::Reverse(size(trained)));
    let mut loads = vec![0; ranks];
    let mut owners = vec![None; setup.trained.len()];
    for trained in whole {
        // The primary also holds the model, so among equals it comes last.
        let rank = (0..ranks).rev().min_by_key(|&rank| loads[rank]).unwrap_or(0);
        loads[rank] += size(trained);
        owners[trained] = Some(rank);
    }
    owners
}

/// Allocates one rank's part of every bucket, the variables that it has whole, and the state of its sharded weights.
pub(super) fn lay_out(
    setup: &Setup,
    buckets: &Buckets,
    owners: &[Option<usize>],
    first_weights: &FirstWeights,
    communicator: &Communicator,
) -> Result<(Shard, Vec<BucketPart>)> {
    let Communicator { rank, device, members, .. } = communicator;
    let mut pieces = Vec::new();
    let mut parts = Vec::new();
    for bucket in &buckets.list {
        let len = bucket.part_len(members.len());
        let own = rank * len..(rank + 1) * len;
        let exact = setup
            .compute_dtype
            .filter(|&dtype| dtype != bucket.dtype)
            .map(|_| Tensor::zeros(if *rank == 0 { len * members.len() } else { len }, bucket.dtype, device));
        let gradient = empty(len, arithmetic_dtype(bucket.dtype), device)?;
        let mut part = BucketPart { places: Vec::new(), gradient, exact: exact.transpose()? };
        for segment in &bucket.segments {
            let overlap = own.start.max(segment.at)..own.end.min(segment.at + segment.elements.len());
            if overlap.is_empty() {
                continue;
            }
            let trained = segment.item;
            let first = segment.elements.start + overlap.start - segment.at;
            let elements = first..first + overlap.len();
            let piece = owners[trained].is_none().then_some(pieces.len());
            pieces.extend(piece.map(|_| Piece::new(setup, trained, elements.clone(), device, None)).transpose()?);
            part.places.push(Place { trained, elements, start: overlap.start - own.start, piece });
        }
        parts.push(part);
    }
    for trained in (0..owners.len()).filter(|&trained| owners[trained] == Some(*rank)) {
        pieces.push(first_weights.piece(setup, trained, device, None)?);
    }
    let mut gradients: Vec<_> = parts.iter().flat_map(|part| &part.places).map(|place| place.elements.len()).collect();
    for (trained, weight) in (0..owners.len()).filter_map(|trained| Some((trained, setup.sharded(trained)?))) {
        if let Some(part) = weight.part(*rank) {
            pieces.push(Piece::new(setup, trained, weight.elements(*rank), device, Some(&part.values))?);
            gradients.push(part.values.elem_count());
        }
    }
    Ok((Shard::new(device, pieces, gradients.into_iter(), members.len())?, parts))
}
