//! One replica's side of a training step: forward and backward for each micro-batch.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{Tensor, TensorId};
use runtime::{Event, PendingCopy, Stream};

use super::State;
use super::accumulation::Accumulator;
use super::commit::Proposal;
use super::context::StepContext;
use super::loss::{Loss, Normalizer, check_loss};
use super::shard::Gradients;
use crate::autograd::{Pass, Reach};
use crate::candle_internals::Serial;
use crate::error::{Result, invalid};
use crate::gather::{Gather, detach};
use crate::group::{BatchScope, Communicator, phase};
use crate::parallel_apply::{Applied, apply};
use crate::replicate::{Buffers, Instance, Replicate, Role};

/// What one micro-batch gave.
pub(super) struct MicroBatch<O> {
    pub loss: Tensor,
    /// What the loss is a mean over; `None` for a sum.
    pub weight: Option<f64>,
    pub output: O,
    pub buffers: Buffers,
}

pub(super) struct Finished<O> {
    pub micro_batches: Vec<MicroBatch<O>>,
    /// On the primary of several GPUs: the losses of every member's micro-batches, with their ranks.
    pub losses: Vec<(usize, PendingCopy)>,
    /// The trained variables that got a gradient here.
    pub used: Vec<usize>,
    pub proposal: Option<Proposal>,
    /// In place of a proposal, if the gradients only accumulate.
    pub kept: Option<(Gradients, Normalizer)>,
}

/// A micro-batch's graph.
struct Graph {
    loss: Tensor,
    /// The nodes at which it met the other replicas.
    meetings: Vec<Tensor>,
    /// The variables that the closure made.
    local: HashSet<TensorId>,
}

impl State {
    /// `shards` are this rank's micro-batches, each with its rows. A rank with fewer than the others, or
    /// none, still goes through every round, because the rounds end in collectives.
    pub(super) fn run_replica<M: Replicate, S, L: Loss, O: Gather>(
        &self,
        step: &Arc<StepContext>,
        communicator: &Communicator,
        instance: &Instance<M>,
        shards: Vec<(Range<usize>, S)>,
        f: impl Fn(&M, S) -> candle_core::Result<(L, O)>,
    ) -> Result<Finished<O>> {
        let group = &self.setup.replication.group;
        let rank = communicator.rank;
        let weights = &self.setup.weights[rank];
        let among_active = communicator.among(step.active.clone());
        self.strategy.prepare(rank)?;
        let initial_buffers = (shards.len() > 1).then(|| Buffers::read(weights, 0)).transpose()?;
        let mut shards = shards.into_iter();
        let earlier = self.accumulated.rounds;
        let nothing = || (vec![None; self.setup.trained.len()], Normalizer::default());
        let (sums, mut normalizer) = self.accumulated.gradients.get(rank).cloned().unwrap_or_else(nothing);
        let mut accumulator = Accumulator { sums, reduction: None, used: Vec::new() };
        let mut finished =
            Finished { micro_batches: Vec::new(), losses: Vec::new(), used: Vec::new(), proposal: None, kept: None };
        for round in 0..step.rounds {
            let mut graph = None;
            if let Some((rows, shard)) = shards.next() {
                let _phase = phase!(group, "forward", rank);
                initial_buffers.iter().filter(|_| round > 0).try_for_each(|buffers| buffers.restore(weights))?;
                let (micro_batch, own_graph) =
                    self.forward(&among_active, instance, rows, step.seed, |model| f(model, shard))?;
                finished.micro_batches.push(micro_batch);
                graph = Some(own_graph);
            }
            let own = finished.micro_batches.get(round);
            let loss_weights = self.exchange_losses(communicator, round, own, &mut finished.losses)?;
            accumulator.scale(normalizer.add_round(&loss_weights, earlier + round, earlier + step.rounds))?;
            let seed = own.map_or(0.0, |own| normalizer.seed(own.weight));

            let _phase = phase!(group, "backward", rank);
            let pass = self.plan_backward(&among_active, graph, seed)?;
            if step.updates && round + 1 == step.rounds {
                let schedule = accumulator.schedule(&pass.schedule);
                let reduction =
                    self.strategy.clone().reduce(step.clone(), communicator, &schedule, normalizer.correction());
                accumulator.reduction = Some(reduction?);
            }
            accumulator = pass.run(accumulator, Some(&weights.leaves.switch))?;
        }
        let _phase = phase!(group, "reduce", rank);
        finished.used = std::mem::take(&mut accumulator.used);
        if step.updates {
            finished.proposal = accumulator.finish()?;
        } else {
            finished.kept = Some((accumulator.sums, normalizer));
        }
        Ok(finished)
    }

    fn forward<M: Replicate, L: Loss, O: Gather>(
        &self,
        communicator: &Communicator,
        instance: &Instance<M>,
        rows: Range<usize>,
        seed: u64,
        closure: impl FnOnce(&M) -> candle_core::Result<(L, O)>,
    ) -> Result<(MicroBatch<O>, Graph)> {
        let weights = &self.setup.weights[communicator.rank];
        let scope = match (self.setup.micro_batches, self.strategy.round()) {
            (1, None) => BatchScope::Shared,
            (1, Some(_)) => BatchScope::Local,
            _ => BatchScope::MicroBatches,
        };
        let count = rows.len();
        let traced = || {
            instance.run(|model| {
                let started = Serial::now()?;
                let (loss, output) = closure(&model.read())?;
                let (loss, weight) = loss.into_parts(count);
                let reach = Reach::of(std::slice::from_ref(&loss), &weights.device, Some((&weights.leaves, started)))?;
                Ok((loss, weight, output, reach))
            })
        };
        let Applied { output: (loss, weight, mut output, reach), meetings, buffers } =
            apply(communicator, weights, rows, scope, seed, traced)?;
        check_loss(&loss)?;
        if let Some(stale) = reach.stale {
            let replication = &self.setup.replication;
            // One that is newer than the trainer may be a state that is carried from step to step on purpose.
            if replication.parameters.is_rebuilt && stale.made < self.setup.built {
                invalid!("{}", stale.message);
            }
            replication.group.warn_once("a stale tensor", || stale.message);
        }
        detach(&mut output);
        Ok((
            MicroBatch { loss: loss.detach().contiguous()?, weight, output, buffers },
            Graph { loss, meetings, local: reach.local },
        ))
    }

    /// The weights of the round's losses. The primary of several GPUs also starts to copy each loss now,
    /// while the links are free: after backward they would queue behind the gradients, and hold up the commit.
    fn exchange_losses<O>(
        &self,
        communicator: &Communicator,
        round: usize,
        own: Option<&MicroBatch<O>>,
        copies: &mut Vec<(usize, PendingCopy)>,
    ) -> Result<Vec<f64>> {
        let weight = Normalizer::usable(own.and_then(|own| own.weight));
        if self.strategy.round().is_some() {
            return Ok(vec![weight]);
        }
        let Communicator { device, members, route, .. } = communicator;
        let travels = device.is_cuda() && members.len() > 1;
        let offer = |own: &MicroBatch<O>| Ok::<_, runtime::Error>((own.loss.clone(), Stream::main(device)?.record()?));
        let offer: Option<(Tensor, Event)> = own.filter(|_| travels).map(offer).transpose()?;
        let all = communicator.exchange(("the end of forward", round), (weight, offer))?;
        for (&rank, (_, offer)) in members.iter().zip(&all).filter(|_| communicator.rank == 0) {
            if let Some((loss, ready)) = offer {
                copies.push((rank, PendingCopy::after(loss.clone(), ready, device, *route)?));
            }
        }
        Ok(all.iter().map(|(weight, _)| *weight).collect())
    }

    /// `seed` is the gradient of the loss. At 0 the shard is left out, even if its loss is not finite.
    fn plan_backward(&self, communicator: &Communicator, graph: Option<Graph>, seed: f64) -> Result<Pass> {
        let Some(Graph { loss, meetings, local }) = graph else {
            return Pass::new(communicator, Vec::new(), &[], |_| Ok(None));
        };
        let seeds = match self.strategy.round() {
            _ if seed > 0.0 => vec![(loss.clone(), Some(loss.ones_like()?.affine(seed, 0.0)?))],
            // A device that trains on its own takes no step at all, where the others count zeros.
            Some(_) => Vec::new(),
            None => vec![(loss, None)],
        };
        let leaves = &self.setup.weights[communicator.rank].leaves;
        Pass::new(communicator, seeds, &meetings, |variable| match leaves.get(variable.id()) {
            Some(parameter) => Ok(parameter.and_then(|parameter| self.trained_index(parameter))),
            None if local.contains(&variable.id()) => Ok(None),
            None => invalid!(
                "backward reached a variable of shape {:?} that is not the model's, so it would never learn; make it a field of \
                 the model, or detach it. In a step, even an input that is `Whole` gets no gradient",
                variable.dims()
            ),
        })
    }

    /// The place among the trained variables of a parameter that the loss depends on.
    fn trained_index(&self, parameter: usize) -> Option<usize> {
        let replication = &self.setup.replication;
        let reached = &replication.parameters.list[parameter];
        if reached.role == Role::Buffer {
            replication.group.warn_once("a buffer in the loss", || format!(
            "the loss depends on the buffer `{}`, and a trainer does not train buffers: detach it in forward, or remove \
             its `buffer` mark so that it learns",
            reached.name
        ));
        }
        self.setup.trained_index[parameter]
    }
}
