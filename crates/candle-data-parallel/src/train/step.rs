//! The training loop's one step, as the caller's thread runs it: scatter, replicate, apply, gather, commit.

use std::sync::Arc;

use candle_core::Tensor;
use runtime::{Stream, warn};

use super::commit::Proposal;
use super::context::StepContext;
use super::replica::{Finished, MicroBatch};
use super::{Loss, State};
use crate::error::{Result, check_rate};
use crate::gather::{Gather, Joiner};
use crate::group::{GroupGuard, phase};
use crate::mode::Mode;
use crate::replicate::{Buffers, Instance, Merge};
use crate::scatter::{Batch, Scatter, scatter_on};
use crate::unreached::{CUT_GRAPH_ADVICE, first_names};
use crate::{Replicate, Sum, Weighted};

impl State {
    pub(super) fn step<M: Replicate, I: Scatter, L: Loss, O: Gather>(
        &mut self,
        guard: &GroupGuard<'_>,
        instances: &[Arc<Instance<M>>],
        input: &I,
        f: impl Fn(&M, I::Shard) -> candle_core::Result<(L, O)> + Sync,
    ) -> Result<(Tensor, O::Output)> {
        let setup = self.setup.clone();
        check_rate("the learning rate", self.learning_rate)?;
        self.status.pace()?;
        self.strategy.between_steps(guard, &setup, &self.status)?;

        let shares = setup.replication.shares.lock().clone();
        let (batch, shards) =
            scatter_on(guard.group, input, setup.replication.dim, &shares, setup.micro_batches, Mode::Infer)?;
        if let Some(path) = &batch.first_tracked {
            guard.group.warn_once("a tracked input", || format!(
        "`{path}` is a variable, or was computed from one, but a step gives its input no gradient, so that variable will \
         not learn: make it a field of the model, or detach the input"
    ));
        }
        self.catch_up(guard)?;

        let mut jobs: Vec<_> = guard.group.ranks().map(|rank| (rank, Vec::new())).collect();
        batch.split.0.iter().zip(shards).for_each(|(part, shard)| jobs[part.rank].1.push((part.rows.clone(), shard)));
        // A replica without rows still takes part if it has optimizer state to update.
        jobs.retain(|(rank, shards)| !shards.is_empty() || *rank < self.strategy.shards().len());
        let step = Arc::new(StepContext {
            setup: setup.clone(),
            learning_rate: self.learning_rate,
            parity: self.status.parity,
            active: batch.split.ranks().into(),
            rounds: jobs.iter().map(|(_, shards)| shards.len()).max().unwrap_or(1),
        });
        let mut finished = guard.run(jobs, |communicator, shards| {
            self.run_replica(&step, communicator, &instances[communicator.rank], shards, &f)
        })?;

        let proposals = finished.iter_mut().filter_map(|replica| replica.proposal.take()).collect();
        let used: Vec<usize> = finished.iter().flat_map(|replica| &replica.used).copied().collect();
        let (loss, output, buffers) = self.gather(guard, &batch, finished)?;

        self.commit(guard, &step, proposals)?;
        buffers.apply()?;
        self.note_used(&used);
        // The step itself has been applied. If this fails it stays due, and the next step reports it.
        if self.strategy.between_steps(guard, &setup, &self.status).is_err() {
            self.synchronize()?;
        }
        Ok((loss, output))
    }

    /// The whole batch's loss and output, and what the model's buffers are to become.
    fn gather<O: Gather>(
        &self,
        guard: &GroupGuard<'_>,
        batch: &Batch,
        mut finished: Vec<Finished<O>>,
    ) -> Result<(Tensor, O::Output, Merge)> {
        let _phase = phase!(guard.group, "gather");
        let mut copies = std::mem::take(&mut finished[0].losses);
        copies.sort_by_key(|(rank, _)| *rank);
        let mut micro_batches: Vec<MicroBatch<O>> =
            finished.into_iter().flat_map(|replica| replica.micro_batches).collect();
        for (micro_batch, (_, copy)) in micro_batches.iter_mut().zip(copies) {
            micro_batch.loss = copy.wait()?;
        }
        let replication = &self.setup.replication;
        let buffers = Buffers::merge(
            &replication.parameters,
            &micro_batches.iter().map(|one| &one.buffers).collect::<Vec<_>>(),
            guard.route,
        )?;
        let mut joiner =
            Joiner::new(guard.group, guard.group.primary(), replication.dim, Some(batch), None, Mode::Infer);
        let loss = match micro_batches.iter().map(|one| Some(Weighted(one.loss.clone(), one.weight?))).collect() {
            Some(means) => joiner.field::<Weighted>("0", means)?,
            None => joiner.field("0", micro_batches.iter().map(|one| Sum(one.loss.clone())).collect())?,
        };
        let output = joiner.field("1", micro_batches.into_iter().map(|one| one.output).collect())?;
        Ok((loss, output, buffers))
    }

    /// `proposals` has one entry for each shard.
    fn commit(&mut self, guard: &GroupGuard<'_>, step: &StepContext, proposals: Vec<Proposal>) -> Result<()> {
        let group = guard.group;
        let shards = self.strategy.shards();
        let updates_model = self.strategy.round().is_none();
        let commit = |rank: usize| proposals[rank].commit(step, rank, &shards[rank], rank == 0 && updates_model);
        if shards.len() == 1 {
            let _phase = phase!(group, "update");
            group.run_wide(|| commit(0))?;
        } else {
            guard.run_all(|communicator| {
                let _phase = phase!(group, "update", communicator.rank);
                commit(communicator.rank)
            })?;
        }
        if updates_model {
            let parameters = &self.setup.replication.parameters;
            parameters.changed(self.setup.trained_parameters());
            self.versions = parameters.versions();
            for weights in &self.setup.weights[..shards.len()] {
                weights.caught_up(&self.versions, self.setup.trained_parameters());
            }
        }
        self.status.record(Stream::main(group.primary())?.read_later(shards[0].decision(step))?)?;
        if let Some(mut round) = self.strategy.round().map(|round| round.lock()) {
            round.steps += 1;
            step.active.iter().for_each(|&rank| round.has_worked[rank] = true);
        }
        Ok(())
    }

    fn note_used(&mut self, used: &[usize]) {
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
