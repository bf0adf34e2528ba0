//! One device's side of one step, up to its proposal.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::Tensor;
use runtime::Stream;
use runtime::kernel::Conversion;

use super::Zero1;
use super::whole::{NewWeights, run_whole_rules};
use crate::collective::{Arrived, GradientOrder, Reducer, Wire};
use crate::error::Result;
use crate::group::Communicator;
use crate::train::commit::{Arrival, Proposal};
use crate::train::context::StepContext;
use crate::train::shard::Piece;
use crate::train::strategy::Reduction;

pub(super) struct Pipeline {
    zero1: Arc<Zero1>,
    step: Arc<StepContext>,
    rank: usize,
    reducer: Reducer,
    scale: f64,
    /// The buckets that are summed, and whose new weights must wait for the decision.
    waiting: Vec<usize>,
    /// By trained variable: the finished gradient of this rank's part of a sharded weight.
    sharded: HashMap<usize, Tensor>,
    proposal: Proposal,
}

impl Pipeline {
    pub fn new(
        zero1: Arc<Zero1>,
        step: Arc<StepContext>,
        communicator: &Communicator,
        order: &GradientOrder,
        scale: f64,
    ) -> Result<Self> {
        let rank = communicator.rank;
        let flags = &zero1.shards[rank].mismatches;
        let wire = Wire {
            collective: zero1.collective.clone(),
            dtype: step.setup.compute_dtype,
            is_padded: true,
            mismatches: Some([flags[0].clone(), flags[1 + step.parity].clone()]),
        };
        let mut plan = zero1.buckets.agree(communicator, order)?;
        // One replica could wait at a bucket, and another at a sharded weight's gradient.
        plan.overlaps &= step.published.is_none();
        let reducer = Reducer::new(communicator.clone(), zero1.buckets.clone(), plan, &order.items, wire)?;
        Ok(Self {
            zero1,
            step,
            rank,
            reducer,
            scale,
            waiting: Vec::new(),
            sharded: HashMap::new(),
            proposal: Proposal::default(),
        })
    }

    /// Sums the buckets that are full, and proposes new weights for those that need not wait for the decision.
    fn advance(&mut self) -> Result<()> {
        let zero1 = self.zero1.clone();
        let setup = self.step.setup.clone();
        while let Some(Arrived { bucket, terms, stream }) = self.reducer.next()? {
            stream.sum(&zero1.parts[self.rank][bucket].gradient, &terms, self.scale)?;
            let has_whole = zero1.buckets.list[bucket].segments.iter().any(|segment| setup.needs_whole(segment.item));
            // The decision goes ahead of the last new weights, so that most of the commit runs while those travel.
            if zero1.holds_back || has_whole || self.reducer.plan.order.last() == Some(&bucket) {
                self.waiting.push(bucket);
            } else {
                self.propose(bucket, &stream, &NewWeights::new())?;
            }
        }
        Ok(())
    }

    /// Computes this rank's part of a bucket's new weights, and gathers the other parts. `whole` has the new weights of
    /// the variables whose rules need them whole.
    fn propose(&mut self, bucket: usize, stream: &Stream, whole: &NewWeights) -> Result<()> {
        let shard = &self.zero1.shards[self.rank];
        let part = &self.zero1.parts[self.rank][bucket];
        let on_wire = self.reducer.own_part(bucket)?;
        if part.exact.is_some() {
            stream.wait(&self.zero1.model_landed.lock().clone())?;
        }
        let mut updates = Vec::new();
        let mut committed = Vec::new();
        let mut narrowed = Vec::new();
        for place in self.zero1.used_places(&self.reducer.plan, self.rank, bucket) {
            let proposed = place.within(part.exact.as_ref().unwrap_or(&on_wire))?;
            let mirror = part.exact.as_ref().map(|_| place.within(&on_wire)).transpose()?;
            if let Some(piece) = place.piece {
                let gradient = place.within(&part.gradient)?;
                let mut update = shard.pieces[piece].update(&gradient);
                update.proposal = Some(proposed);
                update.mirror = mirror;
                updates.push((place.trained, update));
                committed.push((piece, gradient));
            } else if let Some((weights, ready)) = whole.get(&place.trained) {
                let own = weights.narrow(0, place.elements.start, place.elements.len())?;
                stream.copy(&proposed, &own, ready, self.zero1.collective.route())?;
                narrowed.extend(mirror.map(|mirror| Conversion::new(mirror, proposed)));
            }
        }
        shard.update(&self.step, stream, updates)?;
        stream.convert(&narrowed, None)?;
        self.proposal.updates.extend(committed);
        let is_for_model = self.rank == 0 && part.exact.is_none();
        let arrived = self.reducer.all_gather(bucket, stream)?;
        let buffer = self.reducer.buffer(bucket)?;
        let variables = self.variables_in(bucket, &buffer)?;
        self.proposal.arrivals.push(Arrival { variables, arrived, is_for_replica: true, is_for_model });
        self.proposal.lent.push(buffer);
        Ok(())
    }

    /// The variables of a bucket that have a gradient, each with its place in `values`.
    fn variables_in(&self, bucket: usize, values: &Tensor) -> Result<Vec<(usize, Tensor)>> {
        let used =
            self.zero1.buckets.list[bucket].segments.iter().filter(|segment| self.reducer.plan.used[segment.item]);
        used.map(|segment| Ok((segment.item, segment.within(values)?))).collect()
    }

    /// Brings the primary the new weights in the model's own type. No forward needs them, so they go last.
    fn gather_exact(&mut self, stream: &Stream) -> Result<()> {
        for &bucket in self.reducer.plan.order.clone().iter() {
            let part = &self.zero1.parts[self.rank][bucket];
            let Some(exact) = &part.exact else { continue };
            let own = exact.narrow(0, 0, part.gradient.elem_count())?;
            if let Some(arrived) = self.reducer.gather(bucket, &own, stream, || Ok(exact.clone()))? {
                let variables = self.variables_in(bucket, exact)?;
                self.proposal.arrivals.push(Arrival { variables, arrived, is_for_replica: false, is_for_model: true });
            }
        }
        Ok(())
    }
}

impl Reduction for Pipeline {
    fn put(&mut self, trained: usize, gradient: Option<Tensor>) -> Result<()> {
        if self.step.setup.sharded(trained).is_some() {
            let scaled = |sum: Tensor| if self.scale == 1.0 { Ok(sum) } else { sum * self.scale };
            self.sharded.extend(gradient.map(scaled).transpose()?.map(|sum| (trained, sum)));
            return Ok(());
        }
        self.reducer.put(trained, gradient.as_ref())?;
        if self.reducer.plan.overlaps { self.advance() } else { Ok(()) }
    }

    fn finish(mut self: Box<Self>) -> Result<Option<Proposal>> {
        self.advance()?;
        self.reducer.check_all_launched()?;
        let stream = self.reducer.reducing.clone();
        let communicator = self.reducer.communicator.clone();
        let mut gradients = Vec::new();
        for &bucket in self.reducer.plan.order.iter() {
            for place in self.zero1.used_places(&self.reducer.plan, self.rank, bucket) {
                gradients.push((place.trained, place.within(&self.zero1.parts[self.rank][bucket].gradient)?));
            }
        }
        let shard = &self.zero1.shards[self.rank];
        let of_piece = |(place, piece): (usize, &Piece)| Some((place, self.sharded.get(&piece.trained)?.clone()));
        let sharded: Vec<_> = shard.pieces.iter().enumerate().filter_map(of_piece).collect();
        gradients.extend(sharded.iter().map(|(piece, sum)| (shard.pieces[*piece].trained, sum.clone())));
        let norms = shard.decide(&self.step, &communicator, &stream, &gradients, 1.0, false);
        if !sharded.is_empty() {
            // The main stream frees their gradients, at once if the step fails.
            Stream::main(&shard.device)?.wait(&stream.record()?)?;
        }
        self.proposal.norms = norms?;
        // A variable whose gradient was announced, and never came, is left alone as on one device.
        let given =
            communicator.exchange(("the list of gradients", 0), Arc::<[bool]>::from(&*self.reducer.is_given))?;
        let is_given = |trained: usize| given.iter().any(|given| given[trained]);
        let whole = run_whole_rules(&self.zero1, &self.step, &self.reducer, &mut self.proposal, is_given)?;
        // Forward needs them in the opposite order to backward's.
        std::mem::take(&mut self.waiting)
            .into_iter()
            .rev()
            .try_for_each(|bucket| self.propose(bucket, &stream, &whole))?;
        self.proposal.decided = stream.record()?;
        self.proposal.released = self.reducer.finish()?;
        self.gather_exact(&stream)?;
        self.reducer.report_mismatches()?;

        let mut proposal = self.proposal;
        let pieces = &self.zero1.shards[self.rank].pieces;
        proposal.updates.retain(|(piece, _)| is_given(pieces[*piece].trained));
        proposal.updates.extend(sharded);
        proposal.arrivals.iter_mut().for_each(|arrival| arrival.variables.retain(|(trained, _)| is_given(*trained)));
        Ok(Some(proposal))
    }
}
