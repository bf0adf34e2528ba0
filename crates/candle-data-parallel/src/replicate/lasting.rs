//! The lasting replicas of one model, which the wrapper, its holds and its trainers share.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use candle_core::{Device, Tensor};
use parking_lot::{Mutex, RwLock};
use runtime::copy_into;

use super::{Fingerprint, Freshness, Parameters, Recipe, Replicate, Role, Weights, build_models};
use crate::autograd::ModelLeaves;
use crate::error::Result;
use crate::group::{DeviceGroup, GroupGuard};
use crate::mode::Mode;
use crate::split::Split;
use crate::{Transport, devices};

/// One model on one device.
pub(crate) struct Instance<M> {
    pub weights: Arc<Weights>,
    pub model: RwLock<M>,
}

/// The part of [`LastingReplicas`] that does not depend on the model's type.
pub(crate) struct Replication {
    pub group: Arc<DeviceGroup>,
    pub parameters: Parameters,
    pub dim: usize,
    pub shares: Mutex<Vec<f64>>,
    /// By rank.
    pub weights: Vec<Arc<Weights>>,
    pub leaves: Arc<ModelLeaves>,
    /// The trainers share it, so that one's steps are no outside change to another.
    pub fingerprint: Fingerprint,
    holds: AtomicUsize,
}

pub(crate) struct LastingReplicas<M> {
    pub replication: Arc<Replication>,
    /// For calls that build a graph.
    pub tracked: Vec<Arc<Instance<M>>>,
    /// Detached views of the same tensors, for calls that do not.
    detached: Vec<Arc<Instance<M>>>,
    /// Instances that trainers made for themselves.
    added: Mutex<Vec<Weak<Instance<M>>>>,
    /// Whether `for_each_mut` has changed the replicas in a way that a new one would lack.
    has_diverged: AtomicBool,
}

/// While this lives, calls do not send the weights again. Only a trainer may change them meanwhile.
#[must_use = "the weights are held only until this guard drops"]
pub struct Hold(Arc<Replication>);

impl Replication {
    pub fn hold(self: &Arc<Self>) -> Result<Hold> {
        self.group.enter(|guard| {
            self.mark_stale();
            self.parameters.send(guard, &self.weights, Freshness::Versioned)?;
            self.holds.fetch_add(1, Ordering::SeqCst);
            Ok(Hold(self.clone()))
        })
    }

    fn mark_stale(&self) {
        self.weights.iter().for_each(|weights| weights.mark_stale(&self.parameters));
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // The held weights may have been swapped in for an evaluation, and be swapped out next.
        if self.0.holds.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.0.mark_stale();
        }
    }
}

impl std::fmt::Debug for Hold {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Hold").finish_non_exhaustive()
    }
}

fn instances<M>(weights: &[Arc<Weights>], models: Vec<M>) -> Vec<Arc<Instance<M>>> {
    let instance =
        |(weights, model): (&Arc<Weights>, M)| Instance { weights: weights.clone(), model: RwLock::new(model) };
    weights.iter().zip(models).map(instance).map(Arc::new).collect()
}

impl<M: Replicate> LastingReplicas<M> {
    pub fn new(model: &M, devices: impl IntoIterator<Item = Device>, dim: usize, transport: Transport) -> Result<Self> {
        let mut devices = devices::assign(devices)?;
        let parameters = Parameters::survey(model, &devices[0])?;
        devices[0] = parameters.device.clone();
        let group = Arc::new(DeviceGroup::new(devices::assign(devices)?));
        group.set_transport(transport)?;
        let (weights, tracked, detached) = group.enter(|guard| {
            let weights = parameters.copy_to(guard, group.ranks(), &Recipe::default(), Freshness::Unknown)?;
            let ids = parameters.ids();
            let build = |tracks| build_models(guard, &parameters, &weights, |_| (model, &ids), tracks);
            let tracked = instances(&weights, build(true)?);
            let detached = instances(&weights, build(false)?);
            Ok((weights, tracked, detached))
        })?;
        let replication = Arc::new(Replication {
            leaves: Arc::new(parameters.leaves(&weights)),
            shares: Mutex::new(vec![1.0; group.devices.len()]),
            fingerprint: Fingerprint::default(),
            holds: AtomicUsize::new(0),
            group,
            parameters,
            dim,
            weights,
        });
        Ok(Self { replication, tracked, detached, added: Mutex::default(), has_diverged: AtomicBool::new(false) })
    }

    /// The second step of a call. The replicas exist already, so it only sends the current weights to
    /// those that have rows. Gives every rank's instance.
    pub fn replicate_on(&self, guard: &GroupGuard<'_>, split: &Split, mode: Mode) -> Result<&[Arc<Instance<M>>]> {
        let Replication { parameters, weights, holds, .. } = &*self.replication;
        let active: Vec<_> = split.0.iter().map(|part| weights[part.rank].clone()).collect();
        let freshness = if holds.load(Ordering::SeqCst) > 0 { Freshness::Versioned } else { Freshness::Unknown };
        parameters.send(guard, &active, freshness)?;
        Ok(if mode.tracks_gradients() { &self.tracked } else { &self.detached })
    }

    /// Whether a new instance would be the same model as the existing ones.
    pub fn can_add_instances(&self) -> bool {
        !self.has_diverged.load(Ordering::SeqCst)
    }

    /// More instances, one on each of `ranks`, which `for_each_mut` keeps in step with the others.
    pub fn add_instances(
        &self,
        guard: &GroupGuard<'_>,
        ranks: Range<usize>,
        recipe: &Recipe,
    ) -> Result<Vec<Arc<Instance<M>>>> {
        let parameters = &self.replication.parameters;
        let weights = parameters.copy_to(guard, ranks, recipe, Freshness::Versioned)?;
        let templates: Vec<_> = self.tracked.iter().map(|own| (own.model.read(), own.weights.ids())).collect();
        let template = |rank: usize| (&*templates[rank].0, &templates[rank].1);
        let instances = instances(&weights, build_models(guard, parameters, &weights, template, true)?);
        let mut added = self.added.lock();
        added.retain(|instance| instance.strong_count() > 0);
        added.extend(instances.iter().map(Arc::downgrade));
        Ok(instances)
    }

    /// Runs `f` on the model and on every instance.
    pub fn for_each_mut(&self, model: &mut M, f: impl Fn(&mut M) -> candle_core::Result<()> + Sync) -> Result<()> {
        let parameters = &self.replication.parameters;
        self.replication.group.enter(|guard| {
            self.has_diverged.store(parameters.is_rebuilt, Ordering::SeqCst);
            f(model)?;
            // Instances on the model's device share its `Var`s, so `f` would change those again.
            let variables = parameters.with_role(Role::Variable).filter(|(_, variable)| variable.needs_var);
            let snapshot = |source: &Tensor| Ok((source.clone(), source.detach().force_contiguous()?));
            let snapshots = variables.map(|(_, variable)| snapshot(&variable.source)).collect::<Result<Vec<_>>>()?;
            let added: Vec<_> = self.added.lock().iter().filter_map(Weak::upgrade).collect();
            let outcome = guard.run_all(|communicator| {
                let all = self.tracked.iter().chain(&self.detached).chain(&added);
                let mut own = all.filter(|instance| instance.weights.rank == communicator.rank);
                Ok(own.try_for_each(|instance| f(&mut instance.model.write()))?)
            });
            snapshots.iter().try_for_each(|(variable, values)| copy_into(variable, values, guard.route))?;
            if !snapshots.is_empty() {
                self.replication.mark_stale();
            }
            outcome.and_then(|_| parameters.check_no_new_variable(model))
        })
    }
}
