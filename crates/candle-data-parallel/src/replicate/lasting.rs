//! The lasting replicas of one model, which the wrapper, its holds and its trainers share.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use candle_core::Device;
use layers::replay::{mix, random_seed};
use parking_lot::Mutex;
use runtime::{copy_into, flat};

use super::changes::LastLook;
use super::replicator::{check_no_new_variable, survey};
use super::{Fingerprint, Freshness, Instance, Parameters, Recipe, Replicate, Role, Weights, build_models, checksums};
use crate::backward::ModelLeaves;
use crate::error::Result;
use crate::fully_sharded::Publisher;
use crate::group::{DeviceGroup, GroupGuard};
use crate::mode::Mode;
use crate::split::Split;
use crate::unreached::Unreached;
use crate::{Transport, devices};

/// The part of [`LastingReplicas`] that does not depend on the model's type.
pub(crate) struct Replication {
    pub group: Arc<DeviceGroup>,
    pub parameters: Arc<Parameters>,
    pub dim: usize,
    pub shares: Mutex<Vec<f64>>,
    /// By rank.
    pub weights: Vec<Arc<Weights>>,
    pub leaves: Arc<ModelLeaves>,
    /// The trainers share it, so that one's steps are no outside change to another.
    pub fingerprint: Fingerprint,
    /// For the calls of a fully sharded model.
    pub publisher: Option<Publisher>,
    last_look: LastLook,
    /// The parameters of each live trainer.
    claims: Mutex<Vec<Weak<HashSet<usize>>>>,
    holds: AtomicUsize,
    /// The counter that the seeds of dropout come from.
    seeds: AtomicU64,
}

pub(crate) struct LastingReplicas<M> {
    pub replication: Arc<Replication>,
    /// For calls that build a graph.
    pub tracked: Vec<Arc<Instance<M>>>,
    /// Detached views of the same tensors, for calls that do not.
    detached: Vec<Arc<Instance<M>>>,
    /// Instances that trainers made for themselves.
    added: Mutex<Vec<Weak<Instance<M>>>>,
    /// Whether `for_each_mut` has changed a model that comes from a `build` function, which knows nothing of that.
    has_left_build: AtomicBool,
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

    /// Records that these `parameters` are a trainer's, for as long as it keeps the result.
    pub fn claim(&self, parameters: HashSet<usize>) -> Arc<HashSet<usize>> {
        let claim = Arc::new(parameters);
        let mut claims = self.claims.lock();
        claims.retain(|claim| claim.strong_count() > 0);
        claims.push(Arc::downgrade(&claim));
        claim
    }

    pub fn is_claimed(&self, parameter: usize) -> bool {
        self.claims.lock().iter().filter_map(Weak::upgrade).any(|claim| claim.contains(&parameter))
    }

    pub fn held_or(&self, otherwise: Freshness) -> Freshness {
        if self.holds.load(Ordering::SeqCst) > 0 { Freshness::Held } else { otherwise }
    }

    /// The seed of dropout for one call, or for one trainer.
    pub fn next_seed(&self) -> u64 {
        mix(self.seeds.fetch_add(1, Ordering::Relaxed))
    }

    pub fn restart_seeds(&self, seed: u64) {
        self.seeds.store(mix(seed), Ordering::Relaxed);
    }

    pub fn seed_gpus(&self, seed: u64) -> Result<()> {
        for (rank, device) in self.group.devices.iter().enumerate().filter(|(_, device)| !device.is_cpu()) {
            runtime::reseed(device, if rank == 0 { seed } else { mix(mix(seed) ^ rank as u64) })?;
        }
        Ok(())
    }

    pub fn mark_stale(&self) {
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

impl<M: Replicate> LastingReplicas<M> {
    pub fn new(model: &M, devices: impl IntoIterator<Item = Device>, dim: usize, transport: Transport) -> Result<Self> {
        let mut devices = devices::assign(devices)?;
        let parameters = Arc::new(survey(model, &devices[0])?);
        devices[0] = parameters.device.clone();
        let group = Arc::new(DeviceGroup::new(devices::assign(devices)?));
        group.set_transport(transport)?;
        let (weights, tracked, detached) = group.enter(|guard| {
            let weights = parameters.copy_to(guard, &Recipe::default(), Freshness::Unknown)?;
            let ids = parameters.ids();
            let build = |tracks| build_models(guard, &parameters, &weights, |_| (model, &ids), tracks);
            let tracked = Instance::all(&weights, build(true)?);
            let detached = Instance::all(&weights, build(false)?);
            Ok((weights, tracked, detached))
        })?;
        let unreached = Unreached::of(parameters.learning().map(|(index, variable)| (index, variable.name.clone())));
        let replication = Arc::new(Replication {
            leaves: Arc::new(ModelLeaves { unreached, ..parameters.leaves(&weights) }),
            shares: Mutex::new(vec![1.0; group.devices.len()]),
            fingerprint: Fingerprint::default(),
            publisher: Publisher::of(&parameters.sharded, &group.devices, None),
            last_look: LastLook::default(),
            claims: Mutex::default(),
            holds: AtomicUsize::new(0),
            seeds: AtomicU64::new(random_seed()),
            group,
            parameters,
            dim,
            weights,
        });
        Ok(Self { replication, tracked, detached, added: Mutex::default(), has_left_build: false.into() })
    }

    /// The second step of a call. The replicas exist already, so it only sends the current weights to
    /// those that have rows. Gives every rank's instance.
    pub fn replicate_on(&self, guard: &GroupGuard<'_>, split: &Split, mode: Mode) -> Result<&[Arc<Instance<M>>]> {
        let Replication { parameters, weights, last_look, .. } = &*self.replication;
        let active: Vec<_> = split.0.iter().map(|part| weights[part.rank].clone()).collect();
        match self.replication.held_or(Freshness::Unknown) {
            // Between two calls that build a graph, an optimizer has nearly always changed every weight.
            Freshness::Unknown if mode == Mode::Infer => last_look.send_changes(guard, parameters, weights, &active)?,
            freshness => parameters.send(guard, &active, freshness)?,
        }
        Ok(if mode.tracks_gradients() { &self.tracked } else { &self.detached })
    }

    /// Whether a new instance would be the same model as the existing ones.
    pub fn can_add_instances(&self) -> bool {
        !self.has_left_build.load(Ordering::SeqCst)
    }

    /// More instances, one on each rank, which `for_each_mut` keeps in step with the others.
    pub fn add_instances(&self, guard: &GroupGuard<'_>, recipe: &Recipe) -> Result<Vec<Arc<Instance<M>>>> {
        let parameters = &self.replication.parameters;
        let weights = parameters.copy_to(guard, recipe, Freshness::Versioned)?;
        let instances = Instance::all(&weights, self.models_like(guard, &self.tracked, &weights)?);
        Ok(self.keep_in_step(instances))
    }

    /// Instances on the memory of `originals`, in which the `untrained` parameters build no graph.
    pub fn freeze(
        &self,
        guard: &GroupGuard<'_>,
        originals: &[Arc<Instance<M>>],
        untrained: &[usize],
    ) -> Result<Vec<Arc<Instance<M>>>> {
        let views: Vec<_> = originals.iter().map(|own| Arc::new(own.weights.with_detached(untrained))).collect();
        let models = self.models_like(guard, originals, &views)?;
        let weights: Vec<_> = originals.iter().map(|own| own.weights.clone()).collect();
        Ok(self.keep_in_step(Instance::all(&weights, models)))
    }

    /// A model around each of `weights`, copied from the instance of the same rank.
    fn models_like(
        &self,
        guard: &GroupGuard<'_>,
        originals: &[Arc<Instance<M>>],
        weights: &[Arc<Weights>],
    ) -> Result<Vec<M>> {
        let templates: Vec<_> = originals.iter().map(|own| (own.model.read(), own.weights.ids())).collect();
        let template = |rank: usize| (&*templates[rank].0, &templates[rank].1);
        build_models(guard, &self.replication.parameters, weights, template, true)
    }

    fn keep_in_step(&self, instances: Vec<Arc<Instance<M>>>) -> Vec<Arc<Instance<M>>> {
        let mut added = self.added.lock();
        added.retain(|instance| instance.strong_count() > 0);
        added.extend(instances.iter().map(Arc::downgrade));
        instances
    }

    /// Runs `f` on the model and on every instance.
    pub fn for_each_mut(&self, model: &mut M, f: impl Fn(&mut M) -> candle_core::Result<()> + Sync) -> Result<()> {
        let parameters = &self.replication.parameters;
        self.replication.group.enter(|guard| {
            self.has_left_build.fetch_or(parameters.is_rebuilt, Ordering::SeqCst);
            // Instances on the model's device share its tensors, so `f` would change those once for each. So whatever
            // it changes in the model is put aside, and written back at the end.
            let is_writable = |&index: &usize| {
                parameters.list[index].role != Role::Indirect && parameters.list[index].source.is_contiguous()
            };
            let writable: Vec<usize> = (0..parameters.list.len()).filter(is_writable).collect();
            let before = checksums(parameters, &writable)?;
            f(model)?;
            let both = before.into_iter().zip(checksums(parameters, &writable)?);
            let changed: Vec<usize> = writable
                .iter()
                .zip(both)
                .filter(|(_, (before, after))| before != after)
                .map(|(index, _)| *index)
                .collect();
            let snapshot = |&index: &usize| Ok(flat(&parameters.list[index].source)?.force_contiguous()?);
            let snapshots = changed.iter().map(snapshot).collect::<Result<Vec<_>>>()?;
            let added: Vec<_> = self.added.lock().iter().filter_map(Weak::upgrade).collect();
            // `f` may write to the replicas' weights, whatever it does to the model's.
            self.replication.weights.iter().for_each(|weights| weights.is_as_last_seen.store(false, Ordering::SeqCst));
            let outcome = guard.run_all(|communicator| {
                let all = self.tracked.iter().chain(&self.detached).chain(&added);
                let mut own = all.filter(|instance| instance.weights.rank == communicator.rank);
                Ok(own.try_for_each(|instance| f(&mut instance.model.write()))?)
            });
            for (&index, values) in changed.iter().zip(&snapshots) {
                copy_into(&parameters.list[index].source, values, guard.route)?;
            }
            parameters.changed(changed);
            outcome.and_then(|_| check_no_new_variable(parameters, model))
        })
    }
}
