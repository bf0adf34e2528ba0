//! What a trainer keeps between steps, and its one step, as the caller's thread runs it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use candle_core::Tensor;
use layers::replay::mix;
use runtime::{Stream, warn};

use super::accumulation::Accumulated;
use super::attempt::Attempt;
use super::average::update_averaged_buffers;
use super::checkpoint::Contents;
use super::context::{Setup, StepContext};
use super::decision::Decision;
use super::inputs::check_inputs;
use super::loss::Loss;
use super::loss_scale::LossScale;
use super::rates::LearningRates;
use super::replica::{MicroBatches, ReplicaStep, join_outcomes};
use super::shard::{Norms, fill_master};
use super::status::Status;
use super::stored::{Progress, Saved, Seed, Snapshot};
use super::strategy::Strategy;
use super::untrained::Untrained;
use crate::error::{Result, invalid};
use crate::gather::Gather;
use crate::group::{GroupGuard, Repair, phase};
use crate::mode::Mode;
use crate::replicate::{Buffers, Freshness, Instance, Replicate, Role};
use crate::scatter::{Batch, Scatter, scatter_on};
use crate::unreached::{CUT_GRAPH_ADVICE, first_names};

/// After so many skipped steps in a row, another is an error.
const MOST_SKIPS: usize = 100;

fn repair_of(setup: &Arc<Setup>, strategy: &Arc<dyn Strategy>) -> Arc<Repair> {
    let repair: Arc<Repair> = {
        let setup = setup.clone();
        let strategy = strategy.clone();
        Arc::new(move || strategy.repair(&setup))
    };
    setup.replication.group.on_lost_copy(&repair);
    repair
}

/// The part of a trainer that does not depend on the model's type.
pub(super) struct State {
    pub setup: Arc<Setup>,
    strategy: Arc<dyn Strategy>,
    pub rates: LearningRates,
    /// `None` unless gradients are in f16.
    pub loss_scale: Option<LossScale>,
    seed: Seed,
    /// The parameters' versions when the shards last had their values.
    versions: Vec<u64>,
    untrained: Untrained,
    accumulated: Accumulated,
    /// The last step's, by shard.
    pub norms: Vec<Norms>,
    pub status: Status,
    _repair: Arc<Repair>,
}

impl State {
    pub fn new(setup: Arc<Setup>, strategy: Arc<dyn Strategy>, rates: LearningRates, seed: Seed) -> Result<Self> {
        let state = Self {
            versions: vec![0; setup.replication.parameters.list.len()],
            untrained: Untrained::of(&setup),
            accumulated: Accumulated::default(),
            norms: Vec::new(),
            status: Status::new(setup.trained.len()),
            loss_scale: setup.has_f16_gradients().then_some(LossScale::FIRST),
            _repair: repair_of(&setup, &strategy),
            setup,
            strategy,
            rates,
            seed,
        };
        state.seed_gpus().map(|()| state)
    }

    pub fn enter<T>(&mut self, work: impl FnOnce(&mut Self, &GroupGuard<'_>) -> Result<T>) -> Result<T> {
        self.setup.replication.group.clone().enter(|guard| work(self, guard))
    }

    /// Runs a batch: scatter, replicate, apply, gather, commit. Unless it `updates`, its gradients only join those
    /// that wait for the next step.
    pub fn step<M: Replicate, I: Scatter, L: Loss, O: Gather>(
        &mut self,
        guard: &GroupGuard<'_>,
        instances: &[Arc<Instance<M>>],
        input: &I,
        updates: bool,
        f: impl Fn(&M, I::Shard) -> candle_core::Result<(L, O)> + Sync,
    ) -> Result<(Tensor, O::Output)> {
        let learning_rates = self.begin(guard)?;
        let attempt_at =
            |state: &mut Self, scale| state.attempt(guard, instances, input, (&learning_rates, scale, updates), &f);
        let (attempt, results) = match self.loss_scale {
            Some(scale) => self.without_overflow(scale, attempt_at)?,
            None => attempt_at(self, None)?,
        };
        if updates {
            self.refuse_endless_skips(&attempt)?;
            self.commit(guard, attempt)?;
        } else {
            guard.check_copies()?;
            self.accumulated = attempt.all;
        }
        Ok(results)
    }

    fn attempt<M: Replicate, I: Scatter, L: Loss, O: Gather>(
        &mut self,
        guard: &GroupGuard<'_>,
        instances: &[Arc<Instance<M>>],
        input: &I,
        (learning_rates, loss_scale, updates): (&[f64], Option<f64>, bool),
        f: impl Fn(&M, I::Shard) -> candle_core::Result<(L, O)> + Sync,
    ) -> Result<(Attempt, (Tensor, O::Output))> {
        let (batch, shards) = self.scatter(guard, input)?;
        self.catch_up(guard)?;
        let published = self.setup.publisher.as_ref().map(|publisher| publisher.publish(guard)).transpose()?;
        let step =
            Arc::new(StepContext { published, ..self.context(&batch, learning_rates.to_vec(), loss_scale, updates) });
        let mut outcomes = guard.run(self.jobs(&step, &batch, shards), |communicator, shards| {
            let replica =
                ReplicaStep { step: &step, strategy: &self.strategy, earlier: &self.accumulated, communicator };
            replica.run(&instances[communicator.rank], shards, &f)
        })?;
        let proposals = outcomes.iter_mut().filter_map(|outcome| outcome.proposal.take()).collect();
        let (all, loss, output) = join_outcomes(&step, &self.accumulated, &batch, outcomes)?;
        let decision = self.strategy.shards()[0].decision(&step).clone();
        Ok((Attempt { step, proposals, all, decision }, (loss, output)))
    }

    /// Runs the batch at ever smaller scales, until its gradient is finite or none is left.
    fn without_overflow<T>(
        &mut self,
        first: LossScale,
        attempt_at: impl Fn(&mut Self, Option<f64>) -> Result<(Attempt, T)>,
    ) -> Result<(Attempt, T)> {
        let mut scales = first.smaller();
        let mut scale = first;
        loop {
            let (attempt, results) = attempt_at(self, Some(scale.value))?;
            if !attempt.has_overflowed(&self.status)? {
                let next = first.after_batch(scale);
                self.loss_scale = Some(if attempt.step.updates { next.after_step() } else { next });
                return Ok((attempt, results));
            }
            let Some(smaller) = scales.next() else { return Ok((attempt, results)) };
            scale = smaller;
            // The side streams may still be using the attempt's memory.
            self.synchronize()?;
        }
    }

    fn refuse_endless_skips(&mut self, attempt: &Attempt) -> Result<()> {
        if !self.status.has_skipped(MOST_SKIPS)? || !attempt.has_overflowed(&self.status)? {
            return Ok(());
        }
        self.synchronize()?;
        // They may be the cause, and a skipped step would have dropped them too.
        self.accumulated = Accumulated::default();
        invalid!(
            "the last {MOST_SKIPS} steps were skipped, and this one's gradient is not finite either{}: look for NaN or huge \
             values in the data and the weights, lower the learning rate, or load an earlier checkpoint",
            attempt.first_overflow()?.map(|name| format!(", first in `{name}`")).unwrap_or_default()
        )
    }

    /// Deals with what earlier steps have left, and gives this one's learning rates.
    fn begin(&self, guard: &GroupGuard<'_>) -> Result<Vec<f64>> {
        self.status.pace()?;
        guard.check_copies()?;
        let learning_rates = self.rates.at(&self.setup, self.status.steps())?;
        self.strategy.between_steps(guard, &self.setup, &self.status)?;
        Ok(learning_rates)
    }

    fn scatter<I: Scatter>(&self, guard: &GroupGuard<'_>, input: &I) -> Result<(Batch, Vec<I::Shard>)> {
        let replication = &self.setup.replication;
        let shares = replication.shares.lock().clone();
        let (batch, shards) =
            scatter_on(guard.group, input, replication.dim, &shares, self.setup.micro_batches, Mode::Infer)?;
        check_inputs(&self.setup, &self.status.is_frozen, &batch.tracked)?;
        Ok((batch, shards))
    }

    /// Copies to the replicas and the master weights whatever something else has changed in the model.
    fn catch_up(&mut self, guard: &GroupGuard<'_>) -> Result<()> {
        let parameters = &self.setup.replication.parameters;
        let freshness = self.setup.replication.held_or(Freshness::Versioned);
        if freshness != Freshness::Held {
            guard.group.run_wide(|| self.untrained.notice_changes(&self.setup))?;
        }
        parameters.send(guard, &self.setup.weights, freshness)?;
        let versions = parameters.versions();
        for piece in self.strategy.shards().iter().flat_map(|shard| &shard.pieces).filter(|piece| piece.is_master_copy)
        {
            let parameter = self.setup.trained[piece.trained].parameter;
            if self.versions[parameter] != versions[parameter] {
                fill_master(&piece.weights, &piece.within(&self.strategy.source(&self.setup, piece.trained)?)?)?;
            }
        }
        if let Some(publisher) = &self.setup.publisher {
            publisher.forget(|parameter| self.versions[parameter] != versions[parameter]);
        }
        self.versions = versions;
        Ok(())
    }

    fn context(&self, batch: &Batch, learning_rates: Vec<f64>, loss_scale: Option<f64>, updates: bool) -> StepContext {
        let seed = mix(self.seed.value) ^ self.status.steps() as u64;
        StepContext {
            setup: self.setup.clone(),
            published: None,
            learning_rates,
            is_frozen: self.status.is_frozen.clone(),
            loss_scale,
            parity: self.status.parity,
            active: batch.split.ranks().into(),
            rounds: batch.split.0.chunk_by(|one, other| one.rank == other.rank).map(<[_]>::len).max().unwrap_or(1),
            seed: seed.wrapping_add((self.accumulated.rounds as u64) << 40),
            updates,
        }
    }

    /// The micro-batches of each rank that takes part. One without rows does if it has optimizer state to update, or
    /// may have gradients to keep.
    fn jobs<S>(&self, step: &StepContext, batch: &Batch, shards: Vec<S>) -> Vec<(usize, MicroBatches<S>)> {
        let mut jobs: Vec<_> = self.setup.replication.group.ranks().map(|rank| (rank, Vec::new())).collect();
        batch.split.0.iter().zip(shards).for_each(|(part, shard)| jobs[part.rank].1.push((part.rows.clone(), shard)));
        let needs_all = !step.updates || self.accumulated.rounds > 0;
        jobs.retain(|(rank, shards)| needs_all || !shards.is_empty() || *rank < self.strategy.shards().len());
        jobs
    }

    fn commit(&mut self, guard: &GroupGuard<'_>, attempt: Attempt) -> Result<()> {
        let group = guard.group;
        let parameters = self.setup.replication.parameters.clone();
        let has_buffers = parameters.with_role(Role::Buffer).next().is_some();
        let applies = has_buffers.then(|| Result::Ok(attempt.decided()?.get(0)?)).transpose()?;
        let Attempt { step, proposals, all, .. } = attempt;
        let step = &*step;
        let parts: Vec<_> = all.buffers.iter().map(|one| &**one).collect();
        let buffers = Buffers::merge_if(applies.as_ref(), &parameters, &parts, guard.route)?;
        guard.check_copies()?;
        self.accumulated = Accumulated::default();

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
        parameters.changed(self.setup.averaged_parameters());
        self.strategy.committed(&self.setup, &all.active);
        self.versions = parameters.versions();
        self.norms = proposals.into_iter().map(|proposal| proposal.norms).collect();
        self.status.record(Stream::main(group.primary())?.read_later(shards[0].decision(step))?)?;
        buffers.apply()?;
        update_averaged_buffers(&self.setup, shards[0].decision(step))?;

        self.note_used(&all.used);
        self.seed_gpus()?;
        // The step itself has been applied. If this fails it stays due, and the next step reports it.
        if self.strategy.between_steps(guard, &self.setup, &self.status).is_err() {
            self.synchronize()?;
        }
        Ok(())
    }

    fn note_used(&mut self, used: &BTreeSet<usize>) {
        used.iter().for_each(|&trained| self.status.was_used[trained] = true);
        if self.status.steps() != 1 {
            return;
        }
        let frozen: BTreeSet<_> = self.frozen().collect();
        let unused: Vec<_> = self.unused().into_iter().filter(|name| !frozen.contains(name)).collect();
        if !unused.is_empty() {
            warn(&format!(
                "{} of the trained variables got no gradient in the first step: {}. `Trainer::unused` has the full list. If \
                 that is not intended, note that {CUT_GRAPH_ADVICE}",
                unused.len(),
                first_names(&unused)
            ));
        }
    }

    pub fn unused(&self) -> Vec<String> {
        let unused = self.setup.trained.iter().zip(&self.status.was_used).filter(|(_, was_used)| !**was_used);
        let mut names: Vec<String> = unused
            .map(|(trained, _)| &trained.name)
            .chain(self.setup.strays.iter().map(|(name, _)| name))
            .cloned()
            .collect();
        names.sort();
        names
    }

    fn frozen(&self) -> impl Iterator<Item = &String> {
        let all = self.setup.trained.iter().zip(&*self.status.is_frozen);
        all.filter(|(_, is_frozen)| **is_frozen).map(|(trained, _)| &trained.name)
    }

    /// Starts the GPUs' generators from where the next step must find them, in an unbroken run as in a resumed one.
    fn seed_gpus(&self) -> Result<()> {
        let seed = self.seed.value ^ (self.status.steps() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        if self.seed.seeds_gpus { self.setup.replication.seed_gpus(seed) } else { Ok(()) }
    }

    /// Waits for every device. One that has died may have passed garbage to the others.
    fn synchronize(&self) -> Result<()> {
        runtime::synchronize(&self.setup.replication.group.devices)?;
        self.strategy.check()
    }

    /// Waits for every step, and gives the last one's decision.
    pub fn settle(&self) -> Result<Decision> {
        self.synchronize()?;
        let group = &self.setup.replication.group;
        if group.has_lost_copy()? {
            self.status.drain()?;
            group.enter(|guard| guard.check_copies())?;
        }
        self.status.settle()
    }

    /// Accepts the model's weights, of which the `changed` parameters, or all, are new.
    pub fn reload(&mut self, changed: Option<Vec<usize>>) -> Result<()> {
        self.status.forgive()?;
        let replication = &self.setup.replication;
        replication.group.run_wide(|| replication.fingerprint.accept(&replication.parameters, changed))?;
        self.strategy.restart();
        Ok(())
    }

    pub fn contents(&self) -> Contents<'_> {
        Contents { setup: &self.setup, strategy: &*self.strategy, parity: self.status.parity }
    }

    /// Waits for the devices, and copies the shards to the host.
    fn copy_shards(&self, guard: &GroupGuard<'_>) -> Result<Saved> {
        self.synchronize()?;
        let last = self.status.drain()?;
        guard.check_copies()?;
        let progress = Progress {
            learning_rate: self.rates.first,
            proportions: Some(self.rates.proportions.clone()),
            steps: self.status.steps(),
            seed: Some(self.seed),
            last,
            unused: self.unused(),
            frozen: self.frozen().cloned().collect(),
            loss_scale: self.loss_scale,
        };
        self.contents().copy_shards(progress, &self.versions, guard.route)
    }

    fn refuse_within_a_step(&self, method: &str) -> Result<()> {
        if self.accumulated.rounds > 0 {
            invalid!(
                "`{method}` was called while batches of `accumulate` wait for their step, and would lose their gradients: call \
                 it after the next `step`"
            );
        }
        Ok(())
    }

    /// If it `outlasts` the next step, it shares no memory with a model on the CPU.
    pub fn snapshot(
        &self,
        guard: &GroupGuard<'_>,
        extras: &HashMap<String, Tensor>,
        outlasts: bool,
    ) -> Result<Snapshot> {
        self.refuse_within_a_step("save")?;
        self.contents().snapshot(self.copy_shards(guard)?, extras, outlasts, guard.route)
    }

    pub fn freeze(&mut self, guard: &GroupGuard<'_>, is_frozen: Arc<[bool]>) -> Result<()> {
        self.refuse_within_a_step("freeze")?;
        self.strategy.flush(guard, &self.setup, &self.status)?;
        if let Some(regrouped) = self.strategy.regrouped(guard, &self.setup, &is_frozen)? {
            let contents = Contents { strategy: &*regrouped, ..self.contents() };
            contents.restore_shards(&self.copy_shards(guard)?, guard.route)?;
            self.adopt(regrouped);
        }
        self.status.is_frozen = is_frozen;
        Ok(())
    }

    /// The devices must be idle.
    fn adopt(&mut self, strategy: Arc<dyn Strategy>) {
        self._repair = repair_of(&self.setup, &strategy);
        self.strategy = strategy;
    }

    pub fn load(&mut self, guard: &GroupGuard<'_>, saved: &Saved) -> Result<()> {
        self.synchronize()?;
        let progress = &saved.progress;
        let is_frozen = progress.is_frozen(&self.setup);
        if is_frozen != self.status.is_frozen
            && let Some(regrouped) = self.strategy.regrouped(guard, &self.setup, &is_frozen)?
        {
            self.adopt(regrouped);
        }
        let changed = self.contents().restore_model(saved, guard.route)?;
        self.reload(changed)?;
        self.contents().restore_sharded(saved)?;
        self.catch_up(guard)?;
        self.contents().restore_shards(saved, guard.route)?;

        self.status.is_frozen = is_frozen;
        self.status.was_used = progress.was_used(&self.setup);
        self.status.restore(progress.steps, progress.last);
        self.rates.restore(progress.learning_rate, progress.proportions.clone());
        self.loss_scale = self.loss_scale.map(|own| progress.loss_scale.unwrap_or(own));
        if let Some(seed) = progress.seed {
            self.seed = Seed { value: seed.value, seeds_gpus: seed.seeds_gpus || self.seed.seeds_gpus };
        }
        self.accumulated = Accumulated::default();
        self.norms.clear();
        self.seed_gpus()
    }
}

impl Drop for State {
    /// Side streams may still be using the shards' memory, and the last steps may have lost a copy.
    fn drop(&mut self) {
        let group = &self.setup.replication.group;
        let has_side_streams = group.devices.len() > 1 || self.setup.publisher.is_some();
        let is_idle = has_side_streams && runtime::synchronize(&group.devices).is_ok();
        if is_idle && group.has_lost_copy().unwrap_or(false) {
            group.enter(|guard| guard.check_copies()).unwrap_or_else(|error| warn(&error.to_string()));
        }
    }
}
