//! The training loop's one step, as the caller's thread runs it: scatter, replicate, apply, gather, commit.

use std::collections::BTreeSet;
use std::sync::Arc;

use candle_core::Tensor;
use layers::replay::mix;
use runtime::{Stream, warn};

use super::accumulation::Accumulated;
use super::commit::Proposal;
use super::context::StepContext;
use super::replica::{Finished, MicroBatch};
use super::settings::asking;
use super::{Loss, State};
use crate::error::{Result, check_rate, invalid};
use crate::gather::{Gather, Joiner};
use crate::group::{GroupGuard, phase};
use crate::mode::Mode;
use crate::replicate::{Buffers, Instance};
use crate::scatter::{Batch, Scatter, scatter_on};
use crate::unreached::{CUT_GRAPH_ADVICE, first_names};
use crate::{Replicate, Sum, Weighted};

impl State {
    /// Runs a batch. Unless it `updates`, its gradients only join those that wait for the next step.
    pub(super) fn step<M: Replicate, I: Scatter, L: Loss, O: Gather>(
        &mut self,
        guard: &GroupGuard<'_>,
        instances: &[Arc<Instance<M>>],
        input: &I,
        updates: bool,
        f: impl Fn(&M, I::Shard) -> candle_core::Result<(L, O)> + Sync,
    ) -> Result<(Tensor, O::Output)> {
        let setup = self.setup.clone();
        self.status.pace()?;
        guard.check_copies()?;
        let learning_rates = self.learning_rates()?;
        self.strategy.between_steps(guard, &setup, &self.status)?;

        let shares = setup.replication.shares.lock().clone();
        let (batch, shards) =
            scatter_on(guard.group, input, setup.replication.dim, &shares, setup.micro_batches, Mode::Infer)?;
        if let Some(path) = &batch.first_tracked {
            guard.group.warn_once("a tracked input", || {
                format!(
                    "`{path}` is a variable, or was computed from one, but a step gives its input no gradient, so that \
                     variable will not learn: make it a field of the model, or detach the input"
                )
            });
        }
        self.catch_up(guard)?;

        let earlier = &self.accumulated;
        let mut jobs: Vec<_> = guard.group.ranks().map(|rank| (rank, Vec::new())).collect();
        batch.split.0.iter().zip(shards).for_each(|(part, shard)| jobs[part.rank].1.push((part.rows.clone(), shard)));
        // A replica without rows still takes part if it has optimizer state to update, or may have gradients to keep.
        let needs_all = !updates || earlier.rounds > 0;
        jobs.retain(|(rank, shards)| needs_all || !shards.is_empty() || *rank < self.strategy.shards().len());
        let step = Arc::new(StepContext {
            setup: setup.clone(),
            learning_rates,
            parity: self.status.parity,
            active: batch.split.ranks().into(),
            rounds: jobs.iter().map(|(_, shards)| shards.len()).max().unwrap_or(1),
            seed: (mix(self.seed) ^ self.status.steps() as u64).wrapping_add((earlier.rounds as u64) << 40),
            updates,
        });
        let mut finished = guard.run(jobs, |communicator, shards| {
            self.run_replica(&step, communicator, &instances[communicator.rank], shards, &f)
        })?;

        let proposals = finished.iter_mut().filter_map(|replica| replica.proposal.take()).collect();
        let (all, loss, output) = self.gather(guard, &step, &batch, finished)?;
        if !updates {
            guard.check_copies()?;
            self.accumulated = all;
            return Ok((loss, output));
        }
        let parameters = &setup.replication.parameters;
        let buffers =
            Buffers::merge(parameters, &all.buffers.iter().map(|one| &**one).collect::<Vec<_>>(), guard.route)?;
        guard.check_copies()?;

        self.accumulated = Accumulated::default();
        self.commit(guard, &step, proposals, &all)?;
        buffers.apply()?;
        self.note_used(&all.used);
        self.seed_gpus()?;
        // The step itself has been applied. If this fails it stays due, and the next step reports it.
        if self.strategy.between_steps(guard, &setup, &self.status).is_err() {
            self.synchronize()?;
        }
        Ok((loss, output))
    }

    /// Each rule's. They keep the proportions that they were given.
    fn learning_rates(&self) -> Result<Vec<f64>> {
        check_rate("the learning rate", self.learning_rate)?;
        let step = self.status.steps();
        let factor = asking("schedule", || self.schedule.as_ref().map_or(1.0, |schedule| schedule(step)))?;
        check_rate(&format!("the `schedule` of step {step}"), factor)?;
        let [(_, first), others @ ..] = &self.setup.rules[..] else { invalid!("the trainer has no optimizer") };
        let change = if *first > 0.0 { self.learning_rate / first } else { 1.0 };
        let rates = others.iter().map(|(_, rate)| rate * change);
        Ok([self.learning_rate].into_iter().chain(rates).map(|rate| rate * factor).collect())
    }

    /// What this batch and the accumulated ones give together, and the loss and the output to return.
    fn gather<O: Gather>(
        &self,
        guard: &GroupGuard<'_>,
        step: &StepContext,
        batch: &Batch,
        mut finished: Vec<Finished<O>>,
    ) -> Result<(Accumulated, Tensor, O::Output)> {
        let _phase = phase!(guard.group, "gather");
        let mut all = self.accumulated.clone();
        let earlier = all.losses.len();
        all.rounds += step.rounds;
        all.active.extend(step.active.iter());
        all.used.extend(finished.iter().flat_map(|replica| &replica.used));
        all.gradients = finished.iter_mut().filter_map(|replica| replica.kept.take()).collect();
        let mut copies = std::mem::take(&mut finished[0].losses);
        copies.sort_by_key(|(rank, _)| *rank);
        let mut copies = copies.into_iter().map(|(_, copy)| copy.wait());
        let mut outputs = Vec::new();
        for MicroBatch { loss, weight, output, buffers } in
            finished.into_iter().flat_map(|replica| replica.micro_batches)
        {
            all.losses.push((copies.next().transpose()?.unwrap_or(loss), weight));
            all.buffers.push(Arc::new(buffers));
            outputs.push(output);
        }
        if all.losses.iter().any(|(_, weight)| weight.is_some() != all.losses[0].1.is_some()) {
            invalid!("one batch of this step has a `Sum` as its loss, and another a mean: give all the same kind");
        }
        let dim = self.setup.replication.dim;
        let joiner = |batch| Joiner::new(guard.group, guard.group.primary(), dim, batch, None, Mode::Infer);
        let returned = &all.losses[if step.updates { 0 } else { earlier }..];
        let mut of_losses = joiner(Some(batch).filter(|_| returned.len() == outputs.len()));
        let loss = match returned.iter().map(|(loss, weight)| Some(Weighted(loss.clone(), (*weight)?))).collect() {
            Some(means) => of_losses.field::<Weighted>("0", means)?,
            None => of_losses.field("0", returned.iter().map(|(loss, _)| Sum(loss.clone())).collect())?,
        };
        let output = joiner(Some(batch)).field("1", outputs)?;
        Ok((all, loss, output))
    }

    /// `proposals` has one entry for each shard.
    fn commit(
        &mut self,
        guard: &GroupGuard<'_>,
        step: &StepContext,
        proposals: Vec<Proposal>,
        all: &Accumulated,
    ) -> Result<()> {
        let group = guard.group;
        let shards = self.strategy.shards();
        let commit = |rank: usize| self.strategy.commit(step, rank, &proposals[rank]);
        if shards.len() == 1 {
            let _phase = phase!(group, "update");
            group.run_wide(|| commit(0))?;
        } else {
            guard.run_all(|communicator| {
                let _phase = phase!(group, "update", communicator.rank);
                commit(communicator.rank)
            })?;
        }
        let parameters = &self.setup.replication.parameters;
        if !self.setup.averages.is_empty() {
            let ids = parameters.ids();
            parameters.changed(self.setup.averaged().filter_map(|average| ids.get(&average.id()).copied()));
        }
        if self.strategy.round().is_none() {
            parameters.changed(self.setup.trained_parameters());
            self.versions = parameters.versions();
            for weights in &self.setup.weights[..shards.len()] {
                weights.caught_up(&self.versions, self.setup.trained_parameters());
            }
        }
        // Under DiLoCo each shard has every variable, and the norms are the primary's.
        let with_norms = if self.strategy.round().is_some() { 1 } else { shards.len() };
        self.norms = proposals.into_iter().take(with_norms).map(|proposal| proposal.norms).collect();
        self.status.record(Stream::main(group.primary())?.read_later(shards[0].decision(step))?)?;
        if let Some(mut round) = self.strategy.round().map(|round| round.lock()) {
            round.steps += 1;
            all.active.iter().for_each(|&rank| round.has_worked[rank] = true);
        }
        Ok(())
    }

    fn note_used(&mut self, used: &BTreeSet<usize>) {
        used.iter().for_each(|&trained| self.status.was_used[trained] = true);
        if self.status.steps() != 1 {
            return;
        }
        if let unused @ [_, ..] = self.unused().as_slice() {
            warn(&format!(
                "{} of the trained variables got no gradient in the first step: {}. `Trainer::unused` has the full list. If \
                 that is not intended, note that {CUT_GRAPH_ADVICE}",
                unused.len(),
                first_names(unused)
            ));
        }
    }
}
