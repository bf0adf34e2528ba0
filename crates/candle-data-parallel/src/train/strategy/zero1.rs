//! The optimizer's state sharded over the devices, as in stage 1 of ZeRO (Rajbhandari and others, 2020).
//!
//! As soon as a bucket of gradients is full, and while backward goes on, each device sums its part,
//! proposes new weights for it, and sends those to the others, where they overwrite the gradients.
//! Clipping needs the whole norm first, so with it the proposals wait for the last bucket.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::Tensor;
use runtime::kernel::arithmetic_dtype;
use runtime::{Event, Stream, empty};

use super::{Reduction, Strategy};
use crate::collective::{self, Arrived, Buckets, Reducer, Schedule, Wire};
use crate::error::Result;
use crate::group::{Communicator, GroupGuard};
use crate::train::commit::{Change, Proposal};
use crate::train::context::{Setup, StepContext};
use crate::train::shard::{Piece, Shard};

pub(super) struct Zero1 {
    shards: Vec<Shard>,
    buckets: Arc<Buckets>,
    wire: Wire,
    /// The number of trained elements.
    elements: usize,
    /// By rank, then by bucket.
    parts: Vec<Vec<Part>>,
}

/// One device's part of one bucket.
struct Part {
    /// Its pieces in the shard, each with the element of the part at which it starts.
    pieces: Vec<(usize, usize)>,
    gradient: Tensor,
    /// If buckets travel in another type than the model's: the new weights in the model's, for the primary.
    /// On the primary this is the whole bucket, whose first part is the primary's own.
    exact: Option<Tensor>,
}

impl Zero1 {
    pub fn start(guard: &GroupGuard<'_>, setup: &Setup) -> Result<Arc<dyn Strategy>> {
        let items: Vec<_> = setup.variables().map(|variable| (variable.dtype(), variable.elem_count())).collect();
        let buckets = Arc::new(Buckets::new(&items, false));
        let (shards, parts) = guard.run_all(|communicator| lay_out(setup, &buckets, communicator))?.into_iter().unzip();
        let collective = collective::open(&guard.group.devices, guard.group.transport());
        let wire = Wire { collective, dtype: setup.compute_dtype, is_padded: true };
        Ok(Arc::new(Self { shards, buckets, wire, elements: items.iter().map(|(_, len)| len).sum(), parts }))
    }
}

/// Allocates one rank's part of every bucket.
fn lay_out(setup: &Setup, buckets: &Buckets, communicator: &Communicator) -> Result<(Shard, Vec<Part>)> {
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
        let mut part = Part { pieces: Vec::new(), gradient, exact: exact.transpose()? };
        for segment in &bucket.segments {
            let overlap = own.start.max(segment.at)..own.end.min(segment.at + segment.elements.len());
            if !overlap.is_empty() {
                let first = segment.elements.start + overlap.start - segment.at;
                part.pieces.push((pieces.len(), overlap.start - own.start));
                pieces.push(Piece::new(setup, segment.item, first..first + overlap.len(), device, None)?);
            }
        }
        parts.push(part);
    }
    Ok((Shard::new(device, pieces, parts.iter().map(|part| part.gradient.elem_count()), members.len())?, parts))
}

impl Strategy for Zero1 {
    fn shards(&self) -> &[Shard] {
        &self.shards
    }

    fn reduce(
        self: Arc<Self>,
        step: Arc<StepContext>,
        communicator: &Communicator,
        schedule: &Schedule,
        scale: f64,
    ) -> Result<Box<dyn Reduction>> {
        let plan = self.buckets.agree(communicator, schedule)?;
        let reducer =
            Reducer::new(communicator.clone(), self.buckets.clone(), plan, &schedule.items, self.wire.clone())?;
        let rank = communicator.rank;
        Ok(Box::new(Pipeline { zero1: self, step, rank, reducer, scale, squares: 0, proposed: 0, changes: Vec::new() }))
    }

    fn check(&self) -> Result<()> {
        self.wire.collective.check()
    }
}

/// One device's side of one step.
struct Pipeline {
    zero1: Arc<Zero1>,
    step: Arc<StepContext>,
    rank: usize,
    reducer: Reducer,
    scale: f64,
    /// The number of partial norms so far.
    squares: usize,
    /// The number of buckets whose new weights are on their way.
    proposed: usize,
    changes: Vec<Change>,
}

impl Pipeline {
    /// Sums the buckets that are full, and proposes new weights for those that need not wait for the decision.
    fn advance(&mut self, backward_has_ended: bool) -> Result<()> {
        let zero1 = self.zero1.clone();
        let clips = self.step.setup.max_norm.is_some();
        // Deferring a bucket may push its new weights past the end of backward, so it must be small.
        // With clipping they go only then in any case.
        let may_defer =
            |bucket: usize| !backward_has_ended && (clips || zero1.buckets.list[bucket].len <= zero1.elements / 8);
        while let Some(Arrived { bucket, terms, stream }) = self.reducer.next(may_defer)? {
            let gradient = &zero1.parts[self.rank][bucket].gradient;
            zero1.shards[self.rank].sum(&stream, gradient, &terms, self.scale, &mut self.squares)?;
            // The decision goes ahead of the last new weights, so that most of the commit runs while those travel.
            if !clips && self.reducer.plan.order.last() != Some(&bucket) {
                self.propose(bucket, &stream)?;
            }
        }
        Ok(())
    }

    /// Computes this rank's part of a bucket's new weights, and gathers the other parts.
    fn propose(&mut self, bucket: usize, stream: &Stream) -> Result<()> {
        let shard = &self.zero1.shards[self.rank];
        let part = &self.zero1.parts[self.rank][bucket];
        let is_used = self.reducer.plan.used.clone();
        let on_wire = self.reducer.own_part(bucket)?;
        let proposal = part.exact.as_ref().unwrap_or(&on_wire).narrow(0, 0, on_wire.elem_count())?;
        let mut updates = HashMap::new();
        for &(index, start) in part.pieces.iter().filter(|(index, _)| is_used[shard.pieces[*index].trained]) {
            let piece = &shard.pieces[index];
            let gradient = part.gradient.narrow(0, start, piece.elements.len())?;
            shard.update(
                &self.step,
                stream,
                piece,
                &gradient,
                Some(&proposal.narrow(0, start, piece.elements.len())?),
            )?;
            updates.insert(piece.trained, (index, gradient));
        }
        if let Some(exact) = &part.exact {
            stream.convert(&on_wire, &proposal, None)?;
            self.reducer.gather(bucket, &proposal, stream, || Ok(exact.clone()))?;
        }
        let exact = part.exact.clone().filter(|_| self.rank == 0);
        let arrived: Event = self.reducer.all_gather(bucket, stream, exact.is_none())?;
        let weights = exact.map_or_else(|| self.reducer.buffer(bucket), Ok)?;
        for segment in self.zero1.buckets.list[bucket].segments.iter().filter(|segment| is_used[segment.item]) {
            let gathered = Some((segment.within(&weights)?, arrived.clone()));
            self.changes.push(Change { trained: segment.item, update: updates.remove(&segment.item), gathered });
        }
        self.proposed += 1;
        Ok(())
    }
}

impl Reduction for Pipeline {
    fn put(&mut self, trained: usize, gradient: Option<Tensor>) -> Result<()> {
        self.reducer.put(trained, gradient.as_ref())?;
        if self.reducer.plan.overlaps { self.advance(false) } else { Ok(()) }
    }

    fn finish(mut self: Box<Self>) -> Result<Option<Proposal>> {
        self.advance(true)?;
        self.reducer.check_all_launched()?;
        let stream = self.reducer.reducing.clone();
        self.zero1.shards[self.rank].decide(&self.step, &self.reducer.communicator, &stream, self.squares, false)?;
        let decided = stream.record()?;
        let order = self.reducer.plan.order.clone();
        order[self.proposed..].iter().try_for_each(|&bucket| self.propose(bucket, &stream))?;
        // A variable whose gradient was announced, and never came, is left alone as on one device.
        let given = self
            .reducer
            .communicator
            .exchange(("the list of gradients", 0), Arc::<[bool]>::from(&*self.reducer.is_given))?;
        self.changes.retain(|change| given.iter().any(|given| given[change.trained]));
        Ok(Some(Proposal { released: self.reducer.finish()?, changes: self.changes, decided }))
    }
}
