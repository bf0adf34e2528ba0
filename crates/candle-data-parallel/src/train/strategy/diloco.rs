//! DiLoCo: each device trains alone for a round, and an outer step applies the mean change.

use std::sync::Arc;

use candle_core::Tensor;
use parking_lot::Mutex;
use runtime::kernel::arithmetic_dtype;
use runtime::{Route, Stream, copy_into, flat};

use super::{Choice, Copies, Reduction, Round, Strategy, after_backward};
use crate::collective::{Buckets, ReduceToPrimary, Schedule, Sizing, Totals, add_up};
use crate::error::{Result, check_fraction, check_rate, invalid};
use crate::group::{Communicator, GroupGuard, phase};
use crate::train::TrainerBuilder;
use crate::train::commit::Proposal;
use crate::train::context::{Setup, StepContext};
use crate::train::shard::Shard;
use crate::train::status::Status;
use crate::train::whole::FirstWeights;

/// The settings of DiLoCo (Douillard and others, 2023).
///
/// After `inner_steps` steps, with `d` the model's weights less the mean of the devices':
/// `v = outer_momentum * v + d; w -= outer_lr * (d + outer_momentum * v)`. Every device then starts
/// from `w`, and keeps its own optimizer state. A device that had no rows all round is left out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DiLoCo {
    /// The steps that each device takes alone.
    pub inner_steps: usize,
    /// The learning rate of the outer step.
    pub outer_lr: f64,
    /// The Nesterov momentum of the outer step.
    pub outer_momentum: f64,
}

impl Default for DiLoCo {
    fn default() -> Self {
        Self { inner_steps: 50, outer_lr: 0.7, outer_momentum: 0.9 }
    }
}

impl<M: crate::Replicate> TrainerBuilder<M> {
    /// Local steps on each device, then an outer Nesterov step.
    pub fn diloco(self, settings: DiLoCo) -> Self {
        let start = move |guard: &GroupGuard<'_>, setup: &Setup| LocalSteps::start(settings, guard, setup);
        self.strategy(Choice { copies: Copies::Required, start: Box::new(start) })
    }
}

struct LocalSteps {
    settings: DiLoCo,
    shards: Vec<Shard>,
    buckets: Arc<Buckets>,
    /// The outer momentum of each trained variable, on the primary, with its name in checkpoints.
    velocity: Vec<(String, Tensor)>,
    round: Mutex<Round>,
    /// By rank.
    views: Vec<Vec<View>>,
}

/// A replica's copy of a detached view of a trained variable. It must follow that device's own weights.
struct View {
    copy: Tensor,
    variable: Tensor,
    /// The element of the variable that each of the view's is.
    elements: Tensor,
}

fn views_of(setup: &Setup, rank: usize) -> Result<Vec<View>> {
    let parameters = &setup.replication.parameters;
    let weights = &setup.weights[rank];
    let view = |(view, variable): (usize, usize)| {
        let elements = parameters.list[view].source.strided_index().map(|element| element as i64);
        let elements = Tensor::from_iter(elements, &weights.device)?;
        Ok(View { copy: weights.tensors[view].clone(), variable: flat(&weights.tensors[variable])?, elements })
    };
    let is_trained = |&(view, variable): &(usize, usize)| {
        setup.trained_index[variable].is_some() && weights.tensors[view].elem_count() > 0
    };
    parameters.views().into_iter().filter(is_trained).map(view).collect()
}

impl LocalSteps {
    fn start(settings: DiLoCo, guard: &GroupGuard<'_>, setup: &Setup) -> Result<Arc<dyn Strategy>> {
        if settings.inner_steps == 0 {
            invalid!("DiLoCo's `inner_steps` is 0: it must be at least 1");
        }
        check_rate("DiLoCo's `outer_lr`", settings.outer_lr)?;
        check_fraction("DiLoCo's `outer_momentum`", settings.outer_momentum)?;
        let first_weights = FirstWeights::of(setup)?;
        let shards = guard.run_all(|Communicator { rank, device, members, .. }| {
            let home = |trained: usize| &setup.weights[*rank].tensors[setup.trained[trained].parameter];
            Shard::whole(setup, device, home, &first_weights, members.len())
        })?;
        let mut velocity = Vec::new();
        for (trained, variable) in setup.trained.iter().zip(setup.variables()) {
            let zeros = Tensor::zeros(variable.shape(), arithmetic_dtype(variable.dtype()), variable.device())?;
            velocity.push((format!("trainer/outer_velocity/{}", trained.name), zeros));
        }
        let items: Vec<_> = velocity.iter().map(|(_, zeros)| (zeros.dtype(), zeros.elem_count())).collect();
        let views = guard.run_all(|communicator| views_of(setup, communicator.rank))?;
        let round = Mutex::new(Round { steps: 0, has_worked: vec![false; shards.len()] });
        Ok(Arc::new(Self {
            settings,
            shards,
            buckets: Arc::new(Buckets::new(&items, Sizing::Even)),
            velocity,
            round,
            views,
        }))
    }

    /// Each rank's terms for the sum of the weights of the devices that have worked.
    fn sum_weights(&self, guard: &GroupGuard<'_>, has_worked: &[bool], was_used: &[bool]) -> Result<Vec<Totals>> {
        guard.run_all(|communicator| {
            let items = (0..was_used.len()).rev().filter(|&item| has_worked[communicator.rank] && was_used[item]);
            let schedule = Schedule { items: items.collect(), meetings: None };
            let mut sum = ReduceToPrimary::begin(communicator, &self.buckets, &schedule)?;
            for &item in &schedule.items {
                let weights = &self.shards[communicator.rank].pieces[item].weights;
                sum.put(item, Some(&weights.to_dtype(arithmetic_dtype(weights.dtype()))?.force_contiguous()?))?;
            }
            sum.finish()
        })
    }

    /// Each variable and velocity that the outer step changes, with its new values.
    fn outer_step(&self, setup: &Setup, terms: Vec<Totals>, workers: usize) -> Result<Vec<(Tensor, Tensor)>> {
        let DiLoCo { outer_lr, outer_momentum, .. } = self.settings;
        let mut writes = Vec::new();
        for ((total, variable), (_, velocity)) in
            add_up(terms, self.velocity.len())?.into_iter().zip(setup.variables()).zip(&self.velocity)
        {
            let Some(total) = total else { continue };
            let old = flat(variable)?.to_dtype(velocity.dtype())?;
            let change = (&old - (total.wait()? / workers as f64)?)?;
            let new_velocity = ((flat(velocity)? * outer_momentum)? + &change)?;
            let new = (old - ((change + (&new_velocity * outer_momentum)?)? * outer_lr)?)?;
            writes.extend([(variable.clone(), new.to_dtype(variable.dtype())?), (velocity.clone(), new_velocity)]);
        }
        Ok(writes)
    }
}

impl Strategy for LocalSteps {
    fn shards(&self) -> &[Shard] {
        &self.shards
    }

    fn prepare(&self, rank: usize) -> Result<()> {
        for View { copy, variable, elements } in &self.views[rank] {
            copy_into(copy, &variable.index_select(elements, 0)?, Route::Direct)?;
        }
        Ok(())
    }

    fn reduce(
        self: Arc<Self>,
        step: Arc<StepContext>,
        communicator: &Communicator,
        _: &Schedule,
        scale: f64,
    ) -> Result<Box<dyn Reduction>> {
        let communicator = communicator.clone();
        Ok(after_backward(&step.setup.clone(), move |own| {
            let shard = &self.shards[communicator.rank];
            let mut proposal = shard.propose_whole(&step, &communicator, shard.sum_whole(&[own])?, scale, true)?;
            proposal.released = communicator.barrier(("the end of a local step", 0), &Stream::main(&shard.device)?)?;
            Ok(Some(proposal))
        }))
    }

    fn commit(&self, step: &StepContext, rank: usize, proposal: &Proposal) -> Result<()> {
        self.shards[rank].commit_whole(step, rank, proposal, false)
    }

    fn round(&self) -> Option<&Mutex<Round>> {
        Some(&self.round)
    }

    fn between_steps(&self, guard: &GroupGuard<'_>, setup: &Setup, status: &Status) -> Result<()> {
        let Round { steps, has_worked } = self.round.lock().clone();
        if steps < self.settings.inner_steps {
            return Ok(());
        }
        // The outer step overwrites the model, so the host must first know that nothing else has changed it.
        status.settle()?;
        let _phase = phase!(guard.group, "outer");
        let terms = self.sum_weights(guard, &has_worked, &status.was_used)?;
        let workers = has_worked.iter().filter(|&&has_worked| has_worked).count();
        let writes = guard.group.run_wide(|| self.outer_step(setup, terms, workers))?;
        guard.check_copies()?;
        writes.iter().try_for_each(|(target, values)| copy_into(target, values, guard.route))?;
        self.round.lock().restart();
        let replication = &setup.replication;
        replication.parameters.changed(setup.trained_parameters());
        guard.group.run_wide(|| setup.digests.record(&replication.parameters, setup.trained_parameters()))
    }

    fn state(&self) -> Vec<(String, Tensor)> {
        self.velocity.clone()
    }
}
