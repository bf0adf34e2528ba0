//! One replica's tensors, and keeping them equal to the model's.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{DType, Device, Tensor, TensorId};
use layers::sharding::Placeholder;
use parking_lot::Mutex;
use runtime::{empty, variable};

use super::fingerprint::notice_frozen_changes;
use super::{BufferMerge, Parameter, Parameters, Role};
use crate::backward::{Leaves, ModelLeaves, Origin, as_computed};
use crate::collective::{Buckets, Receivers, Sizing, broadcast};
use crate::error::Result;
use crate::fully_sharded::Gatherer;
use crate::group::{Communicator, GroupGuard, phase};
use crate::unreached::Unreached;

/// How a replica's tensors differ from the model's.
#[derive(Default)]
pub(crate) struct Recipe {
    /// The type of floating-point weights, if not the model's.
    pub dtype: Option<DType>,
    /// With that, the type of each parameter.
    pub dtypes: Vec<DType>,
    /// Parameters to copy even where the model's memory could be shared.
    pub private: HashSet<usize>,
    /// Whether the public `gather`, which knows no model, must be able to trace the leaves back to it.
    pub is_standalone: bool,
    /// By rank: replicas whose copies of frozen tensors to use too, where the type is the same.
    pub lenders: Vec<Arc<Weights>>,
}

impl Recipe {
    /// For replicas that compute in `dtype`.
    pub fn computing_in(parameters: &Parameters, dtype: DType) -> Result<Self> {
        let dtypes =
            parameters.list.iter().map(|parameter| parameter.dtype_under(dtype)).collect::<Result<Vec<_>>>()?;
        let casts = parameters.list.iter().zip(&dtypes).any(|(parameter, dtype)| parameter.source.dtype() != *dtype);
        Ok(Self { dtype: casts.then_some(dtype), dtypes, ..Self::default() })
    }
}

/// What is known of the model's variables. `Var::set` leaves no trace.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Freshness {
    /// Anything may have changed them, and may again.
    Unknown,
    /// Only the crate changes them, and it raises their versions.
    Versioned,
    /// As `Versioned`, and the frozen tensors do not change either, so they need no check.
    Held,
}

pub(crate) struct Weights {
    pub rank: usize,
    pub device: Device,
    /// The type of floating-point weights, if not the model's.
    pub dtype: Option<DType>,
    /// One for each parameter.
    pub tensors: Vec<Tensor>,
    /// Whether each is a copy, rather than the model's own tensor.
    pub is_copy: Vec<bool>,
    /// Those that are buffers.
    pub buffers: Vec<(BufferMerge, Tensor)>,
    pub leaves: Arc<Leaves>,
    /// Those among the tensors that stand for sharded weights, and what they ask for their values.
    placeholders: Vec<Arc<Placeholder>>,
    pub gatherer: Arc<Gatherer>,
    /// The version of each copy's values, or 0 if they may be stale.
    versions: Mutex<Vec<u64>>,
    /// Whether the copies equal the model at the [last look](super::changes::LastLook), and nothing has written them since.
    pub(super) is_as_last_seen: AtomicBool,
}

impl Weights {
    /// Shares what it can with the model. The copies of the rest have yet to be filled.
    fn new(parameters: &Parameters, communicator: &Communicator, recipe: &Recipe) -> Result<Self> {
        let device = &communicator.device;
        let mut tensors = Vec::new();
        let mut is_copy = Vec::new();
        let mut leaves = Leaves::new();
        let mut versions = vec![0; parameters.list.len()];
        let mut placeholders = Vec::new();
        let gatherer = Arc::new(Gatherer::new(communicator.rank, device));
        for (index, parameter) in parameters.list.iter().enumerate() {
            let source = &parameter.source;
            let role = parameter.role;
            let dtype = recipe.dtypes.get(index).copied().unwrap_or(source.dtype());
            let can_share =
                device.same_device(source.device()) && dtype == source.dtype() && !recipe.private.contains(&index);
            let copies = role == Role::Buffer || (!matches!(role, Role::Indirect | Role::Sharded) && !can_share);
            let is_tracked = matches!(role, Role::Variable | Role::Buffer | Role::Derived);
            let lender = recipe.lenders.get(communicator.rank).filter(|lender| {
                role == Role::Frozen && lender.is_copy[index] && lender.tensors[index].dtype() == dtype
            });
            let leaf = match (copies, is_tracked) {
                (false, _) => match parameters.sharded.get(&index) {
                    Some(weight) => {
                        let gatherer = gatherer.clone();
                        let gather = move || gatherer.gather(index)?.to_dtype(dtype);
                        let placeholder = Placeholder::new(weight.clone(), dtype, device, Some(Box::new(gather)))?;
                        placeholders.push(placeholder.clone());
                        placeholder.tensor.clone()
                    }
                    None => source.clone(),
                },
                (true, false) => match lender {
                    Some(lender) => {
                        versions[index] = lender.versions.lock()[index];
                        lender.tensors[index].clone()
                    }
                    None => empty(source.shape(), dtype, device)?,
                },
                (true, true) if recipe.is_standalone => {
                    Origin::whole(source).variable(&empty(source.shape(), dtype, device)?)?
                }
                (true, true) => variable(source.shape(), dtype, device)?,
            };
            // Only a replica that shares the model's derived tensors can reach the variables behind them.
            if leaf.is_variable() && (role != Role::Indirect || device.same_device(&parameters.device)) {
                leaves.insert(leaf.id(), index);
            }
            // The public steps hand out replicas' tensors, on which a backward must be an error.
            let is_guarded = recipe.is_standalone && role == Role::Variable && !parameter.needs_var;
            tensors.push(if copies && (role == Role::Derived || is_guarded) { as_computed(&leaf)? } else { leaf });
            is_copy.push(copies);
        }
        Ok(Self {
            rank: communicator.rank,
            device: device.clone(),
            dtype: recipe.dtype,
            buffers: parameters
                .with_role(Role::Buffer)
                .map(|(index, buffer)| (buffer.merge, tensors[index].clone()))
                .collect(),
            versions: Mutex::new(versions),
            is_as_last_seen: false.into(),
            leaves: Arc::new(leaves),
            placeholders,
            gatherer,
            tensors,
            is_copy,
        })
    }

    /// The same memory, through tensors that build no graph for these `parameters`.
    pub fn with_detached(&self, parameters: &[usize]) -> Self {
        let mut tensors = self.tensors.clone();
        parameters.iter().for_each(|&index| tensors[index] = tensors[index].detach());

        Self {
            device: self.device.clone(),
            is_copy: self.is_copy.clone(),
            buffers: self.buffers.clone(),
            leaves: self.leaves.clone(),
            placeholders: self.placeholders.clone(),
            gatherer: self.gatherer.clone(),
            versions: Mutex::default(),
            is_as_last_seen: false.into(),
            tensors,
            ..*self
        }
    }

    /// The parameter of each of these tensors.
    pub fn ids(&self) -> HashMap<TensorId, usize> {
        self.tensors.iter().enumerate().map(|(index, tensor)| (tensor.id(), index)).collect()
    }

    /// Records that the copies of `parameters` have these `versions`.
    pub fn caught_up(&self, versions: &[u64], parameters: impl IntoIterator<Item = usize>) {
        self.is_as_last_seen.store(false, Ordering::SeqCst);
        let mut own = self.versions.lock();
        parameters.into_iter().for_each(|index| own[index] = versions[index]);
    }

    /// Records that the copies of `parameters` must be sent again.
    pub fn forget(&self, parameters: impl IntoIterator<Item = usize>) {
        let mut own = self.versions.lock();
        parameters.into_iter().for_each(|index| own[index] = 0);
    }

    /// Records that the model's variables may have changed without a new version.
    pub fn mark_stale(&self, parameters: &Parameters) {
        let mut versions = self.versions.lock();
        let changing =
            versions.iter_mut().zip(&parameters.list).filter(|(_, parameter)| parameter.role != Role::Frozen);
        changing.for_each(|(version, _)| *version = 0);
    }
}

impl Parameters {
    /// New weights on each rank, with the model's current values.
    pub fn copy_to(&self, guard: &GroupGuard<'_>, recipe: &Recipe, freshness: Freshness) -> Result<Vec<Arc<Weights>>> {
        let weights = guard.run_all(|communicator| Weights::new(self, communicator, recipe).map(Arc::new))?;
        self.send(guard, &weights, freshness).map(|()| weights)
    }

    /// What a backward through these replicas, one for each rank, needs to bring its gradients to the model.
    pub fn leaves(&self, replicas: &[Arc<Weights>]) -> ModelLeaves {
        let items = self.list.iter().map(|parameter| {
            let source = &parameter.source;
            let has_gradient = matches!(parameter.role, Role::Variable | Role::Buffer | Role::Derived | Role::Indirect);
            (source.dtype(), if has_gradient && source.dtype().is_float() { source.elem_count() } else { 0 })
        });
        ModelLeaves {
            sources: self.list.iter().map(|parameter| parameter.source.clone()).collect(),
            buckets: Arc::new(Buckets::new(&items.collect::<Vec<_>>(), Sizing::CutTail)),
            by_rank: replicas.iter().map(|weights| weights.leaves.clone()).collect(),
            unreached: Unreached::default(),
        }
    }

    /// Sends each replica its buffers, and whatever else it lacks or may lack.
    pub fn send(&self, guard: &GroupGuard<'_>, replicas: &[Arc<Weights>], freshness: Freshness) -> Result<()> {
        if freshness == Freshness::Unknown {
            replicas.iter().for_each(|weights| weights.mark_stale(self));
        }
        self.send_where(guard, replicas, freshness, |weights, index, is_behind| {
            // The fingerprint does not cover integer variables, such as a pruning mask.
            let Parameter { role, source, .. } = &self.list[index];
            weights.is_copy[index] && (is_behind || *role == Role::Variable && source.dtype().is_int())
        })
    }

    /// As [`send`](Self::send), if the variables that replicas lack are known: `differing` has each with its rank.
    pub(super) fn send_differing(
        &self,
        guard: &GroupGuard<'_>,
        replicas: &[Arc<Weights>],
        differing: &HashSet<(usize, usize)>,
    ) -> Result<()> {
        for weights in replicas {
            weights.forget(differing.iter().filter(|(rank, _)| *rank == weights.rank).map(|(_, index)| *index));
        }
        self.send_where(guard, replicas, Freshness::Unknown, |weights, index, is_behind| {
            let is_versioned = matches!(self.list[index].role, Role::Buffer | Role::Frozen);
            weights.is_copy[index] && if is_versioned { is_behind } else { differing.contains(&(weights.rank, index)) }
        })
    }

    /// `lacks` is asked about each parameter of each replica, and told whether that is a buffer or has an old version.
    fn send_where(
        &self,
        guard: &GroupGuard<'_>,
        replicas: &[Arc<Weights>],
        freshness: Freshness,
        lacks: impl Fn(&Weights, usize, bool) -> bool,
    ) -> Result<()> {
        let _phase = phase!(guard.group, "weights");
        let copies_frozen =
            |weights: &Arc<Weights>| self.with_role(Role::Frozen).any(|(index, _)| weights.is_copy[index]);
        if freshness != Freshness::Held && replicas.iter().any(copies_frozen) {
            guard.group.run_wide(|| notice_frozen_changes(self))?;
        }
        let versions = self.versions();
        let mut by_receivers: BTreeMap<Vec<usize>, Vec<usize>> = BTreeMap::new();
        for (index, parameter) in self.list.iter().enumerate() {
            let lacks = |weights: &Weights| {
                let is_behind = parameter.role == Role::Buffer || weights.versions.lock()[index] != versions[index];
                lacks(weights, index, is_behind)
            };
            let receivers: Vec<usize> = (0..replicas.len()).filter(|&receiver| lacks(&replicas[receiver])).collect();
            if !receivers.is_empty() {
                by_receivers.entry(receivers).or_default().push(index);
            }
        }
        for (receivers, indices) in by_receivers {
            let sources: Vec<Tensor> = indices.iter().map(|&index| self.list[index].source.clone()).collect();
            let wanted = |weights: &Weights| {
                (weights.rank, indices.iter().map(|&index| weights.tensors[index].clone()).collect())
            };
            let targets: Receivers = receivers.iter().map(|&receiver| wanted(&replicas[receiver])).collect();
            let bytes: usize =
                targets[0].1.iter().map(|target| target.elem_count() * target.dtype().size_in_bytes()).sum();
            receivers.iter().for_each(|&receiver| replicas[receiver].is_as_last_seen.store(false, Ordering::SeqCst));
            broadcast(guard, &sources, targets, indices.iter().all(|&index| self.list[index].role == Role::Buffer))?;
            self.bytes_sent.fetch_add((bytes * receivers.len()) as u64, Ordering::Relaxed);
            let stays_valid = |&index: &usize| freshness != Freshness::Unknown || self.list[index].role == Role::Frozen;
            if indices.iter().any(|index| stays_valid(index) && self.list[*index].role != Role::Buffer) {
                guard.check_copies()?;
            }
            for receiver in receivers {
                replicas[receiver].caught_up(&versions, indices.iter().copied().filter(stays_valid));
            }
        }
        Ok(())
    }
}
