//! The distinct tensors of a model, and what each one is to the engine.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use candle_core::{DType, Device, Tensor, TensorId};
use layers::sharding::Placeholder;
use parking_lot::Mutex;
use runtime::{Route, label, transfer};

use crate::error::{Result, invalid};
use crate::fully_sharded::ShardedWeights;
use autograd::memory_of;

/// In a mask, any value from here down stands for minus infinity, however it is rounded.
const MASKED: f64 = -8192.0;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Variable,
    /// Forward writes it, so each replica has its own.
    Buffer,
    /// Computed from variables: sent on each call, and passes its gradient on.
    Derived,
    /// A variable that the model holds only through a derived tensor.
    Indirect,
    /// A detached view of a variable, which changes with it.
    View,
    Frozen,
    /// A placeholder, which has no values. Its weight may train or be frozen.
    Sharded,
}

/// How a model's buffer follows those of its replicas, after a call or a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum BufferMerge {
    /// Their mean, weighted by rows, as for a running statistic.
    #[default]
    Mean,
    /// It gains the sum of their changes, as a count does.
    Sum,
    /// The largest.
    Max,
    /// The smallest.
    Min,
}

pub(crate) struct Parameter {
    pub name: String,
    /// The model's own tensor.
    pub source: Tensor,
    pub role: Role,
    /// Whether replicas need a real `Var` of it, and not just a tensor that gradients reach.
    pub needs_var: bool,
    /// Whether a layer holds it as a weight, even if it is frozen.
    pub is_weight: bool,
    /// Whether it is frozen in 16 bits, and its layer converts it at each use.
    pub is_compact: bool,
    /// For a buffer.
    pub merge: BufferMerge,
}

impl Parameter {
    /// Its type on replicas that compute in `dtype`. A plain tensor that is no weight, such as a table of frequencies,
    /// keeps its own unless the cast is harmless. For one of those, it waits for the primary.
    pub fn dtype_under(&self, dtype: DType) -> Result<DType> {
        let own = self.source.dtype();
        if !own.is_float() || self.role == Role::Buffer || own == dtype || self.is_compact {
            return Ok(own);
        } else if self.role != Role::Frozen || self.is_weight || self.source.elem_count() == 0 {
            return Ok(dtype);
        }
        let values = transfer(&self.source, &Device::Cpu, Route::Direct)?.to_dtype(DType::F64)?.maximum(MASKED)?;
        let changed = values.to_dtype(dtype)?.to_dtype(DType::F64)?.ne(&values)?.max_all()?;
        Ok(if changed.to_scalar::<u8>()? == 0 { dtype } else { own })
    }
}

pub(crate) struct Parameters {
    pub list: Vec<Parameter>,
    /// Those whose role is [`Role::Sharded`].
    pub sharded: Arc<ShardedWeights>,
    /// These must outlast the `Pretrained` that made them.
    _placeholders: Vec<Arc<Placeholder>>,
    /// The model's own handle of the primary.
    pub device: Device,
    /// Whether a new replica comes from a `build` function, and not from the model as it is.
    pub is_rebuilt: bool,
    /// Raised whenever the crate itself changes a tensor. Never 0.
    pub(super) versions: Mutex<Vec<u64>>,
    /// The bytes that have been copied to replicas.
    pub bytes_sent: AtomicU64,
    /// Those of the frozen tensors when they were last looked at.
    pub(super) frozen_digests: Mutex<Option<Digests>>,
}

/// Room for the digests of some parameters.
pub(crate) struct Digests {
    pub all: Tensor,
    /// By parameter. Those that are not covered have none.
    pub of: Vec<Tensor>,
    /// One `f64`, which stays raised from the first difference until the weights are accepted.
    pub(super) mismatch: Tensor,
}

/// The parameters found so far.
#[derive(Default)]
pub(super) struct Survey {
    pub list: Vec<Parameter>,
    pub is_rebuilt: bool,
    by_id: HashMap<TensorId, usize>,
    names: HashSet<String>,
}

impl Survey {
    /// The parameter of `tensor`, under the first of `names` that is free.
    pub fn note(&mut self, tensor: &Tensor, names: [String; 2]) -> &mut Parameter {
        let index = *self.by_id.entry(tensor.id()).or_insert(self.list.len());
        if index == self.list.len() {
            let numbered = (2..).map(|number| format!("{}#{number}", names[1]));
            let name =
                names.iter().cloned().chain(numbered).find(|name| !self.names.contains(name)).unwrap_or_default();
            self.names.insert(name.clone());
            let role = match (tensor.is_variable(), tensor.track_op()) {
                _ if Placeholder::of(tensor).is_some() => Role::Sharded,
                (true, _) => Role::Variable,
                (false, true) => Role::Derived,
                (false, false) => Role::Frozen,
            };
            self.list.push(Parameter {
                name,
                source: tensor.clone(),
                role,
                needs_var: false,
                is_weight: false,
                is_compact: false,
                merge: BufferMerge::Mean,
            });
        }
        &mut self.list[index]
    }

    /// For a tensor that has been noted.
    pub fn mark_compact(&mut self, tensor: &Tensor) {
        self.list[self.by_id[&tensor.id()]].is_compact = true;
    }

    /// Settles the roles that depend on other parameters.
    fn finish(&mut self) -> Result<()> {
        for index in 0..self.list.len() {
            let Parameter { name, source, role: Role::Derived, .. } = &self.list[index] else { continue };
            let name = format!("(behind {name})");
            let variables: Vec<Tensor> =
                autograd::nodes([source], |_| true)?.into_iter().filter(|node| node.is_variable()).cloned().collect();
            if variables.is_empty() {
                self.list[index].role = Role::View;
            }
            for variable in variables {
                if !self.by_id.contains_key(&variable.id()) {
                    self.note(&variable, [name.clone(), name.clone()]).role = Role::Indirect;
                }
            }
        }
        let changing: HashSet<_> = self
            .list
            .iter()
            .filter(|parameter| parameter.role != Role::Frozen)
            .map(|parameter| memory_of(&parameter.source))
            .collect();
        for parameter in self
            .list
            .iter_mut()
            .filter(|parameter| parameter.role == Role::Frozen && changing.contains(&memory_of(&parameter.source)))
        {
            parameter.role = Role::View;
        }
        Ok(())
    }
}

impl Parameters {
    /// The variables that can have a gradient.
    pub fn learning(&self) -> impl Iterator<Item = (usize, &Parameter)> {
        self.with_role(Role::Variable).filter(|(_, one)| one.source.dtype().is_float() && one.source.elem_count() > 0)
    }

    /// The tensors of a `survey`, which must all be on the GPU of `primary`, or all on the CPU.
    pub(super) fn new(mut survey: Survey, primary: &Device) -> Result<Self> {
        survey.finish()?;
        let held = || survey.list.iter().filter(|parameter| parameter.role != Role::Indirect);
        let device = held().next().map_or(primary, |parameter| parameter.source.device()).clone();
        for Parameter { name, source, .. } in held() {
            let is_on = label(source.device());
            let should_be = label(primary);
            if is_on != should_be {
                invalid!(
                    "the model's `{name}` is on {is_on}, but the primary, the first of `devices`, is {should_be}: \
                     build the model on `devices[0]`, or put its device first"
                );
            }
            if !source.device().same_device(&device) {
                invalid!(
                    "the model's `{name}` is on another handle of {is_on} than its other tensors, and candle does not \
                     order work between handles: make one `Device`, and build the whole model on it"
                );
            }
        }
        let versions = Mutex::new(vec![1; survey.list.len()]);
        let placeholders = survey.list.iter().enumerate();
        let placeholders: Vec<_> =
            placeholders.filter_map(|(index, parameter)| Some((index, Placeholder::of(&parameter.source)?))).collect();
        Ok(Self {
            sharded: Arc::new(placeholders.iter().map(|(index, one)| (*index, one.weight.clone())).collect()),
            _placeholders: placeholders.into_iter().map(|(_, one)| one).collect(),
            list: survey.list,
            device,
            is_rebuilt: survey.is_rebuilt,
            versions,
            bytes_sent: AtomicU64::new(0),
            frozen_digests: Mutex::default(),
        })
    }

    /// The variables, and the sharded weights that are not frozen for good.
    pub fn variables(&self) -> impl Iterator<Item = (usize, &Parameter)> {
        let is_variable = |(_, parameter): &(usize, &Parameter)| {
            parameter.role == Role::Variable || parameter.role == Role::Sharded && parameter.source.is_variable()
        };
        self.list.iter().enumerate().filter(is_variable)
    }

    /// An error if the model is fully sharded. `what` is something that needs whole weights, or whole gradients.
    pub fn refuse_sharded(&self, what: &str, fix: &str) -> Result<()> {
        if let Some(weight) = self.sharded.values().next() {
            invalid!("{what} needs whole weights, and this model's are fully sharded, as `{}` is: {fix}", weight.name);
        }
        Ok(())
    }

    /// The parameter of each of the model's own tensors.
    pub fn ids(&self) -> HashMap<TensorId, usize> {
        self.list.iter().enumerate().map(|(index, parameter)| (parameter.source.id(), index)).collect()
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = (usize, &Parameter)> {
        self.list.iter().enumerate().filter(move |(_, parameter)| parameter.role == role)
    }

    pub fn versions(&self) -> Vec<u64> {
        self.versions.lock().clone()
    }

    /// Each view, with the variable whose memory it shares.
    pub fn views(&self) -> Vec<(usize, usize)> {
        let variables: HashMap<_, _> =
            self.with_role(Role::Variable).map(|(index, one)| (memory_of(&one.source), index)).collect();
        self.with_role(Role::View)
            .filter_map(|(view, one)| Some((view, *variables.get(&memory_of(&one.source))?)))
            .collect()
    }

    /// Records that the listed variables have changed, and with them any views of variables.
    pub fn changed(&self, variables: impl IntoIterator<Item = usize>) {
        let views = self.with_role(Role::View).chain(self.with_role(Role::Derived)).map(|(index, _)| index);
        let mut versions = self.versions.lock();
        variables.into_iter().chain(views).for_each(|index| versions[index] += 1);
    }
}
