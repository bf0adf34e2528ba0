//! What every rank knows of a trainer, and of one of its steps.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Tensor};
use layers::sharding::ShardedWeight;
use parking_lot::Mutex;

use super::tables::TableCheck;
use crate::error::Result;
use crate::fully_sharded::{Outboxes, Published, Publisher};
use crate::optim::UpdateRule;
use crate::replicate::{Digests, Replication, Weights};
use autograd::Serial;
use runtime::flat;
use runtime::kernel::arithmetic_dtype;

/// A variable that the trainer updates. Gradients and state are indexed by its place in [`Setup::trained`].
pub(super) struct Trained {
    /// Its index among the model's parameters.
    pub parameter: usize,
    pub name: String,
    /// Its place in [`Setup::rules`].
    pub rule: usize,
    pub decays: bool,
    pub lr_scale: f64,
}

/// An optimizer, with the learning rate that it was given.
pub(super) type Rule = (Arc<dyn UpdateRule>, f64);

/// The variables of one call of `ema`.
pub(super) struct Average {
    pub decay: f64,
    /// Each with the trained variable that it follows.
    pub variables: Vec<(usize, Tensor)>,
    /// Each after the buffer that it follows.
    pub buffers: Vec<(Tensor, Tensor)>,
}

/// What is fixed when a trainer is built.
pub(super) struct Setup {
    pub replication: Arc<Replication>,
    /// The replicas that steps run, by rank.
    pub weights: Vec<Arc<Weights>>,
    pub trained: Vec<Trained>,
    /// For each of the model's parameters, its place in `trained`.
    pub trained_index: Vec<Option<usize>>,
    /// The trainer's own learning rate is that of the first.
    pub rules: Vec<Rule>,
    pub averages: Vec<Average>,
    /// The variables, buffers and averages, under each of their names in a checkpoint.
    pub named: Vec<(String, Tensor)>,
    /// Variables of `vars` that are not in the model.
    pub strays: Vec<(String, Tensor)>,
    /// The buffers that it would train, if they were not buffers.
    pub listed_buffers: HashSet<usize>,
    /// The parameters that another trainer's `load` must leave alone.
    pub claim: Arc<HashSet<usize>>,
    pub tables: TableCheck,
    /// The model's fingerprint.
    pub digests: Arc<Digests>,
    pub max_norm: Option<f64>,
    pub micro_batches: usize,
    /// The type of the replicas' weights, if it is not the model's.
    pub compute_dtype: Option<DType>,
    /// Whether the optimizer's state and master copies lie in host memory.
    pub offloads: bool,
    /// For a fully sharded model.
    pub publisher: Option<Publisher>,
    /// By rank, for the gradients of such a model. They drop after the publisher, which waits for the devices.
    pub outboxes: Vec<Outboxes>,
    /// Every tensor that `build` made for these replicas is older than this.
    pub built: Serial,
    /// Or it is from this span, in which they were last built again with fewer variables.
    pub rebuilt: Mutex<Option<Range<Serial>>>,
}

impl Setup {
    /// The model's own tensor of a trained variable, which has no values if that is [sharded](Self::sharded).
    pub fn variable(&self, trained: usize) -> &Tensor {
        &self.replication.parameters.list[self.trained[trained].parameter].source
    }

    pub fn sharded(&self, trained: usize) -> Option<&ShardedWeight> {
        self.replication.parameters.sharded.get(&self.trained[trained].parameter).map(|weight| &**weight)
    }

    pub fn variables(&self) -> impl Iterator<Item = &Tensor> {
        (0..self.trained.len()).map(|trained| self.variable(trained))
    }

    /// Whether the optimizer keeps a variable's weights in more bits than the model does.
    pub fn is_rounded(&self, trained: usize) -> bool {
        let dtype = self.variable(trained).dtype();
        dtype != arithmetic_dtype(dtype)
    }

    pub fn is_from_build(&self, made: Serial) -> bool {
        let was_building = made < self.built || self.rebuilt.lock().as_ref().is_some_and(|span| span.contains(&made));
        self.replication.parameters.is_rebuilt && was_building
    }

    pub fn has_f16_gradients(&self) -> bool {
        self.variables().any(|variable| self.compute_dtype.unwrap_or(variable.dtype()) == DType::F16)
    }

    /// Their indices among the model's parameters.
    pub fn trained_parameters(&self) -> impl Iterator<Item = usize> {
        self.trained.iter().map(|trained| trained.parameter)
    }

    /// Those of them whose values the model holds.
    pub fn whole_parameters(&self) -> impl Iterator<Item = usize> {
        self.trained_parameters().filter(|parameter| !self.replication.parameters.sharded.contains_key(parameter))
    }

    /// A replica's flat copy of a trained variable, unless it uses the model's own.
    pub fn copy_of(&self, rank: usize, trained: usize) -> Result<Option<Tensor>> {
        let parameter = self.trained[trained].parameter;
        let replica = &self.weights[rank];
        Ok(replica.is_copy[parameter].then(|| flat(&replica.tensors[parameter])).transpose()?)
    }

    pub fn digests_of(&self, trained: usize) -> Tensor {
        self.digests.of[self.trained[trained].parameter].clone()
    }

    pub fn averaged(&self) -> impl Iterator<Item = &Tensor> {
        self.averages.iter().flat_map(|average| &average.variables).map(|(_, variable)| variable)
    }

    /// The indices of the averages that are among the model's parameters.
    pub fn averaged_parameters(&self) -> Vec<usize> {
        let ids = if self.averages.is_empty() { Default::default() } else { self.replication.parameters.ids() };
        self.averaged().filter_map(|average| ids.get(&average.id()).copied()).collect()
    }

    pub fn rule(&self, trained: usize) -> &dyn UpdateRule {
        &*self.rules[self.trained[trained].rule].0
    }

    /// Whether its rule must see the whole variable, and not just any run of its elements.
    pub fn needs_whole(&self, trained: usize) -> bool {
        self.rule(trained).fused().is_none()
    }
}

pub(super) struct StepContext {
    pub setup: Arc<Setup>,
    /// For a fully sharded model.
    pub published: Option<Arc<Published>>,
    /// By trained variable.
    pub learning_rates: Vec<f64>,
    pub is_frozen: Arc<[bool]>,
    /// What the loss is multiplied by during backward, if gradients are in f16.
    pub loss_scale: Option<f64>,
    /// Which of each shard's two decisions is the last step's. This step writes the other.
    pub parity: usize,
    /// The ranks that have rows.
    pub active: Arc<[usize]>,
    /// The most micro-batches that any of them has.
    pub rounds: usize,
    /// For dropout.
    pub seed: u64,
    /// False if the gradients only accumulate.
    pub updates: bool,
}
