//! One replica's side of a training step, and joining the sides of all.

use std::ops::Range;
use std::sync::Arc;

use autograd::Serial;
use candle_core::{Device, Tensor};
use runtime::{Posting, Stream, empty};

use super::accumulation::{Accumulated, Accumulator, Kept};
use super::commit::Proposal;
use super::context::StepContext;
use super::loss::{Loss, Normalizer, check_loss};
use super::strategy::Strategy;
use crate::backward::{Pass, ReplicaGraph};
use crate::error::{Result, invalid};
use crate::fully_sharded::ReduceScatter;
use crate::gather::{CrossEntropies, Gather, Joiner, Sum, Weigher, Weighted, detach, or_equal};
use crate::group::{BatchScope, Communicator, phase};
use crate::mode::Mode;
use crate::parallel_apply::{Applied, apply};
use crate::replicate::{Buffers, Instance, Replicate};
use crate::scatter::Batch;

/// One rank's shards, each with its rows.
pub(super) type MicroBatches<S> = Vec<(Range<usize>, S)>;

/// What one micro-batch gave.
struct MicroBatch<O> {
    loss: Tensor,
    /// The same, for the primary of several GPUs. After backward, a copy would queue behind the gradients.
    posted: Option<Posting>,
    /// What the loss is a mean over; `None` for a sum.
    weight: Option<f64>,
    /// For a plain mean: its rows, and what else its weight depends on.
    plain_mean: Option<(usize, CrossEntropies)>,
    output: O,
    buffers: Buffers,
}

/// What one replica's side gave.
pub(super) struct Outcome<O> {
    micro_batches: Vec<MicroBatch<O>>,
    /// The trained variables that got a gradient here.
    used: Vec<usize>,
    pub proposal: Option<Proposal>,
    /// In place of a proposal, if the gradients only accumulate.
    kept: Option<Kept>,
}

pub(super) struct ReplicaStep<'a> {
    pub step: &'a Arc<StepContext>,
    pub strategy: &'a Arc<dyn Strategy>,
    pub earlier: &'a Accumulated,
    pub communicator: &'a Communicator,
}

impl ReplicaStep<'_> {
    /// Runs the micro-batches, and then proposes a step or keeps the gradients.
    pub fn run<M: Replicate, S, L: Loss, O: Gather>(
        &self,
        instance: &Instance<M>,
        shards: MicroBatches<S>,
        f: impl Fn(&M, S) -> candle_core::Result<(L, O)>,
    ) -> Result<Outcome<O>> {
        let Self { step, strategy, earlier, communicator } = *self;
        let Communicator { rank, device, .. } = communicator;
        strategy.prepare(*rank)?;
        let mut kept = earlier.kept.get(*rank).cloned().unwrap_or_else(|| Kept::nothing(step.setup.trained.len()));
        let sums = std::mem::take(&mut kept.sums);
        let mut accumulator = Accumulator { sums, reduce_scatter: None, reduction: None, used: Vec::new() };
        let loss_scale = step.loss_scale.unwrap_or(1.0);
        accumulator.scale(loss_scale / kept.loss_scale)?;
        let micro_batches = match &step.published {
            None => self.run_rounds(instance, shards, f, &mut accumulator, &mut kept)?,
            Some(published) => {
                let shard = &strategy.shards()[*rank];
                let flags @ [of_weights, of_gradients] = [shard.mismatch_of_used_weights(step), &shard.mismatches[0]];
                let weights = (0..step.setup.trained.len()).map(|trained| step.setup.sharded(trained)).collect();
                let outboxes = &step.setup.outboxes[*rank];
                accumulator.reduce_scatter =
                    Some(ReduceScatter::new(communicator, published, outboxes, weights, of_gradients));
                let rounds = || self.run_rounds(instance, shards, f, &mut accumulator, &mut kept);
                let micro_batches = instance.weights.gatherer.during(published, of_weights, rounds)?;
                // A step's decision drops damaged gradients. Nothing would drop those that are kept.
                published.report(device, &flags, !step.updates).map(|()| micro_batches)?
            }
        };

        let _phase = phase!(step.setup.replication.group, "reduce", *rank);
        let used = std::mem::take(&mut accumulator.used);
        if step.updates {
            return Ok(Outcome { micro_batches, used, proposal: accumulator.finish()?, kept: None });
        }
        let has_overflowed = step.loss_scale.is_some() && !accumulator.is_finite(device)?;
        let kept = Kept { sums: accumulator.sums, loss_scale, has_overflowed, ..kept };
        Ok(Outcome { micro_batches, used, proposal: None, kept: Some(kept) })
    }

    /// Forward and backward for each micro-batch. A rank with fewer than the others, or none, still goes through
    /// every round, because the rounds end in collectives.
    fn run_rounds<M: Replicate, S, L: Loss, O: Gather>(
        &self,
        instance: &Instance<M>,
        shards: MicroBatches<S>,
        f: impl Fn(&M, S) -> candle_core::Result<(L, O)>,
        accumulator: &mut Accumulator<'_>,
        Kept { normalizer, weigher, .. }: &mut Kept,
    ) -> Result<Vec<MicroBatch<O>>> {
        let Self { step, strategy, earlier, communicator } = *self;
        let group = &step.setup.replication.group;
        let rank = communicator.rank;
        let initial_buffers = (shards.len() > 1).then(|| Buffers::read(&instance.weights, 0)).transpose()?;
        let mut shards = shards.into_iter();
        let loss_scale = step.loss_scale.unwrap_or(1.0);
        let mut micro_batches = Vec::new();
        for round in 0..step.rounds {
            let mut graph = None;
            if let Some((rows, shard)) = shards.next() {
                let _phase = phase!(group, "forward", rank);
                initial_buffers
                    .iter()
                    .filter(|_| round > 0)
                    .try_for_each(|buffers| buffers.restore(&instance.weights))?;
                let (micro_batch, own_graph) = self.forward(instance, rows, |model| f(model, shard))?;
                micro_batches.push(micro_batch);
                graph = Some(own_graph);
            }

            let mut own = micro_batches.get_mut(round);
            let loss_weights = self.weigh_losses(round, own.as_deref_mut(), weigher)?;
            accumulator.scale(normalizer.add_round(
                &loss_weights,
                earlier.rounds + round,
                earlier.rounds + step.rounds,
            ))?;

            let _phase = phase!(group, "backward", rank);
            let pass = self.plan_backward(graph, own.map_or(0.0, |own| normalizer.seed(own.weight) * loss_scale))?;
            if step.updates && round + 1 == step.rounds {
                let order = accumulator.order(&pass.order);
                accumulator.reduction = Some(strategy.clone().reduce(
                    step.clone(),
                    communicator,
                    &order,
                    normalizer.correction() / loss_scale,
                )?);
            }
            accumulator.add(pass)?;
        }
        Ok(micro_batches)
    }

    fn among_active(&self) -> Communicator {
        self.communicator.among(self.step.active.clone())
    }

    fn forward<M: Replicate, L: Loss, O: Gather>(
        &self,
        instance: &Instance<M>,
        rows: Range<usize>,
        closure: impl FnOnce(&M) -> candle_core::Result<(L, O)>,
    ) -> Result<(MicroBatch<O>, ReplicaGraph)> {
        let setup = &*self.step.setup;
        let weights = &instance.weights;
        let scope = if setup.micro_batches > 1 { BatchScope::MicroBatches } else { self.strategy.scope() };
        let count = rows.len();
        let started = Serial::now()?;
        let Applied { output: (loss, mut output), collectives, buffers } =
            apply(&self.among_active(), weights, rows, scope, self.step.seed, || Ok(closure(&instance.model.read())?))?;
        detach(&mut output);
        let (loss, weight) = loss.into_parts(count);
        check_loss(&loss)?;
        let plain_mean =
            L::IS_PLAIN_MEAN.then(|| CrossEntropies::behind(&loss)).transpose()?.map(|behind| (count, behind));
        let value = loss.detach().contiguous()?;
        let travels = self.communicator.members.len() > 1 && weights.device.is_cuda() && Posting::suits(&value);
        let posted = travels.then(|| Stream::main(value.device())?.post(&value)).transpose()?;
        let micro_batch = MicroBatch { loss: value, posted, weight, plain_mean, output, buffers };
        let mut graph = ReplicaGraph::of(weights.rank, &weights.device, vec![loss], Some(started))?;
        graph.collectives = collectives;
        if weights.rank == self.step.active[0] {
            setup.tables.refuse_rounded_angles(&graph.half_constants)?;
        }
        if let Some(stale) = graph.stale.take() {
            // One that is newer than the trainer may be a state that is carried from step to step on purpose.
            if setup.is_from_build(stale.made) {
                invalid!("{}", stale.message);
            }
            setup.replication.group.warn_once("a stale tensor", || stale.message);
        }
        Ok((micro_batch, graph))
    }

    /// Settles the weights of the round's losses, and gives them.
    fn weigh_losses<O>(
        &self,
        round: usize,
        own: Option<&mut MicroBatch<O>>,
        weigher: &mut Weigher,
    ) -> Result<Vec<f64>> {
        let claim = own.as_ref().map(|own| (own.weight, own.plain_mean.clone())).unwrap_or_default();
        let (claims, position) = match self.strategy.scope() {
            BatchScope::Local => (vec![claim], 0),
            _ => (self.communicator.exchange(("the end of forward", round), claim)?, self.communicator.position()),
        };
        let plain_means: Vec<_> = claims.iter().filter_map(|(_, plain_mean)| plain_mean.clone()).collect();
        let mut weighed = weigher.weigh(&plain_means)?.into_iter();
        let weights: Vec<_> =
            claims.into_iter().map(|(weight, plain_mean)| plain_mean.map_or(weight, |_| weighed.next())).collect();
        own.into_iter().for_each(|own| own.weight = weights[position]);
        Ok(weights.into_iter().map(Normalizer::usable).collect())
    }

    /// `seed` is the gradient of the loss. At 0 the shard is left out, even if its loss is not finite. The pass is
    /// the last to hold the graph, and so frees it on the way.
    fn plan_backward(&self, graph: Option<ReplicaGraph>, seed: f64) -> Result<Pass> {
        let Some(graph) = graph else { return Pass::new(&self.among_active(), Vec::new(), &[], |_| Ok(None)) };
        // A device that trains on its own takes no step at all, where the others count zeros.
        let counts = seed > 0.0 || self.strategy.scope() != BatchScope::Local;
        let seeded = |loss: &Tensor| Ok((loss.clone(), (seed > 0.0).then(|| loss.ones_like()? * seed).transpose()?));
        let seeds = graph.roots.iter().filter(|_| counts).map(seeded).collect::<Result<_>>()?;
        let leaves = &self.step.setup.weights[graph.rank].leaves;
        Pass::new(&self.among_active(), seeds, &graph.collectives, |variable| match leaves.get(&variable.id()) {
            Some(&parameter) => self.trained_index(parameter),
            None if graph.local.contains(&variable.id()) => Ok(None),
            None => invalid!(
                "backward reached a variable of shape {:?} that is not the model's, so it would never learn; make it a field of \
                 the model, or detach it. In a step, even an input that is `Whole` gets no gradient",
                variable.dims()
            ),
        })
    }

    /// The place among the trained variables of a parameter that the loss depends on, unless it is frozen.
    fn trained_index(&self, parameter: usize) -> Result<Option<usize>> {
        let setup = &*self.step.setup;
        if setup.listed_buffers.contains(&parameter) {
            invalid!(
                "the loss's gradient reaches the buffer `{}`, and a trainer does not train buffers: detach it in forward, \
                 leave it out of `vars`, or remove its `buffer` mark so that it learns",
                setup.replication.parameters.list[parameter].name
            );
        }
        Ok(setup.trained_index[parameter].filter(|&trained| !self.step.is_frozen[trained]))
    }
}

/// Brings the losses to the primary in one launch, if all were posted and are alike. Joining them reports any that are not.
fn collect_losses<O>(micro_batches: &mut [MicroBatch<O>], primary: &Device) -> Result<()> {
    let like = micro_batches[0].loss.clone();
    let posting = |one: &MicroBatch<O>| {
        one.posted.clone().filter(|_| (one.loss.shape(), one.loss.dtype()) == (like.shape(), like.dtype()))
    };
    let Some(postings) = micro_batches.iter().map(posting).collect::<Option<Vec<_>>>() else { return Ok(()) };
    let losses = empty([&[postings.len()], like.dims()].concat(), like.dtype(), primary)?;
    Stream::main(primary)?.collect(&losses, &postings)?;
    for (place, one) in micro_batches.iter_mut().enumerate() {
        one.loss = losses.get(place)?;
    }
    Ok(())
}

/// What this batch and the `earlier` ones give together, and the loss and the output to return.
pub(super) fn join_outcomes<O: Gather>(
    step: &StepContext,
    earlier: &Accumulated,
    batch: &Batch,
    mut outcomes: Vec<Outcome<O>>,
) -> Result<(Accumulated, Tensor, O::Output)> {
    let group = &*step.setup.replication.group;
    let _phase = phase!(group, "gather");
    let mut all = earlier.clone();
    all.rounds += step.rounds;
    all.active.extend(step.active.iter());
    all.used.extend(outcomes.iter().flat_map(|outcome| &outcome.used));
    all.kept = outcomes.iter_mut().filter_map(|outcome| outcome.kept.take()).collect();
    let mut micro_batches: Vec<_> = outcomes.into_iter().flat_map(|outcome| outcome.micro_batches).collect();
    collect_losses(&mut micro_batches, group.primary())?;
    let mut outputs = Vec::new();
    for MicroBatch { loss, weight, plain_mean, output, buffers, .. } in micro_batches {
        all.losses.push((loss, weight));
        all.has_given_weight |= plain_mean.is_none();
        all.buffers.push(Arc::new(buffers));
        outputs.push(output);
    }
    if all.losses.iter().any(|(_, weight)| weight.is_some() != all.losses[0].1.is_some()) {
        invalid!("one batch of this step has a `Sum` as its loss, and another a mean: give all the same kind");
    }

    let joiner = |batch| Joiner::new(group, group.primary(), step.setup.replication.dim, batch, None, Mode::Infer);
    let returned = &all.losses[if step.updates { 0 } else { earlier.losses.len() }..];
    let mut of_losses = joiner(Some(batch).filter(|_| returned.len() == outputs.len()));
    let loss = match returned.iter().map(|(_, weight)| *weight).collect::<Option<Vec<f64>>>() {
        Some(weights) => {
            let weights = if all.has_given_weight { weights } else { or_equal(weights) };
            of_losses.field(
                "0",
                returned.iter().zip(weights).map(|((loss, _), weight)| Weighted(loss.clone(), weight)).collect(),
            )?
        }
        None => of_losses.field("0", returned.iter().map(|(loss, _)| Sum(loss.clone())).collect())?,
    };
    let output = joiner(Some(batch)).field("1", outputs)?;
    Ok((all, loss, output))
}
