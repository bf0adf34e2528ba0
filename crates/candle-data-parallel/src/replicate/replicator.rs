//! Walks a model: once to list its tensors, and once for each replica.

use std::borrow::Cow;
use std::collections::HashMap;

use candle_core::{DType, Device, Tensor, TensorId, Var};
use runtime::{bind, label};

use super::parameters::Survey;
use super::{BufferMerge, Parameter, Parameters, Replicate, Role, Weights};
use crate::error::{Result, contain, invalid};
use crate::tree::Path;

enum Task<'a> {
    Survey(&'a mut Survey),
    Copy { parameters: &'a Parameters, weights: &'a Weights, known: &'a HashMap<TensorId, usize>, tracks: bool },
}

/// Gives a [`Replicate`] the tensors of one replica. A tensor met twice gets the same answer, so
/// tied weights stay tied.
pub struct Replicator<'a> {
    path: Path,
    device: &'a Device,
    /// Set inside a part that forward writes.
    buffer: Option<BufferMerge>,
    /// Set inside a part whose tensors are weights.
    is_weight: bool,
    task: Task<'a>,
}

/// Lists the tensors of `model`.
pub(super) fn survey(model: &impl Replicate, primary: &Device) -> Result<Parameters> {
    let mut survey = Survey::default();
    let _context = bind(primary);
    let mut replicator = Replicator {
        path: Path::default(),
        device: primary,
        buffer: None,
        is_weight: false,
        task: Task::Survey(&mut survey),
    };
    contain(|| model.replicate(&mut replicator).map(drop))?;
    Parameters::new(survey, primary)
}

/// Refuses a `model` that has gained a variable, which nothing would train or send to the replicas.
pub(super) fn check_no_new_variable(parameters: &Parameters, model: &impl Replicate) -> Result<()> {
    if parameters.is_rebuilt {
        return Ok(());
    }
    let ids = parameters.ids();
    let is_new = |parameter: &Parameter| parameter.source.is_variable() && !ids.contains_key(&parameter.source.id());
    match survey(model, &parameters.device)?.list.into_iter().find(is_new) {
        Some(Parameter { name, .. }) => invalid!(
            "`for_each_mut` put a new variable in `{name}`, which the replicas do not share: use `into_module`, and wrap \
                 the model again"
        ),
        None => Ok(()),
    }
}

impl<'a> Replicator<'a> {
    pub(super) fn copying(
        parameters: &'a Parameters,
        weights: &'a Weights,
        known: &'a HashMap<TensorId, usize>,
        tracks: bool,
    ) -> Self {
        Self {
            path: Path::default(),
            device: &weights.device,
            buffer: None,
            is_weight: false,
            task: Task::Copy { parameters, weights, known, tracks },
        }
    }

    /// The replica's device.
    pub fn device(&self) -> &Device {
        self.device
    }

    /// The replica of one part of a model. Its variables are named after `name`.
    pub fn field<T: Replicate>(&mut self, name: impl Into<Cow<'static, str>>, value: &T) -> Result<T> {
        self.path.push(name);
        let replica = value.replicate(self);
        self.path.pop();
        replica
    }

    /// As [`field`](Self::field), for a part that a trainer's `compute_dtype` casts even if it is frozen. Any other
    /// plain tensor keeps its type, unless the cast changes none of its values.
    pub fn weight<T: Replicate>(&mut self, name: impl Into<Cow<'static, str>>, value: &T) -> Result<T> {
        let outer = std::mem::replace(&mut self.is_weight, true);
        let replica = self.field(name, value);
        self.is_weight = outer;
        replica
    }

    /// As [`field`](Self::field), for a part that forward writes. Each replica gets its own, and
    /// after a call the model's is their row-weighted mean.
    pub fn buffer<T: Replicate>(&mut self, name: impl Into<Cow<'static, str>>, value: &T) -> Result<T> {
        self.merged_buffer(name, BufferMerge::Mean, value)
    }

    /// As [`buffer`](Self::buffer), with a chosen way to merge the replicas' values.
    pub fn merged_buffer<T: Replicate>(
        &mut self,
        name: impl Into<Cow<'static, str>>,
        merge: BufferMerge,
        value: &T,
    ) -> Result<T> {
        let outer = self.buffer.replace(merge);
        let replica = self.field(name, value);
        self.buffer = outer;
        replica
    }

    pub(super) fn compute_dtype(&self) -> Option<DType> {
        match &self.task {
            Task::Survey(_) => None,
            Task::Copy { weights, .. } => weights.dtype,
        }
    }

    pub(super) fn survey(&mut self) -> Option<&mut Survey> {
        match &mut self.task {
            Task::Survey(survey) => Some(survey),
            Task::Copy { .. } => None,
        }
    }

    /// `name`, if given, is the one that a `VarBuilder` was asked for, and is used in place of the path.
    pub(super) fn leaf(
        &mut self,
        tensor: &Tensor,
        name: Option<&str>,
        is_buffer: bool,
        needs_var: bool,
    ) -> Result<Tensor> {
        match &mut self.task {
            Task::Survey(survey) => {
                let path = Some(self.path.to_string()).filter(|path| !path.is_empty());
                let full = path.as_deref().into_iter().chain(name).collect::<Vec<_>>().join(".");
                let full = if full.is_empty() { "weight".to_string() } else { full };
                let field = full.rsplit('.').next().unwrap_or_default();
                // Some files hold rotary frequencies beside the weights, as `inv_freq`.
                let is_built_weight = name.is_some() && !field.contains("freq");
                let is_weight = self.is_weight || is_built_weight || matches!(field, "weight" | "bias");
                let parameter = survey.note(tensor, [name.map_or(full.clone(), String::from), full]);
                parameter.needs_var |= needs_var;
                parameter.is_weight |= is_weight;
                if is_buffer || self.buffer.is_some() {
                    if parameter.role == Role::Derived || !tensor.is_contiguous() {
                        invalid!(
                            "the buffer `{}` is a view or a result of other tensors: make it a `Var`",
                            parameter.name
                        );
                    }
                    parameter.role = Role::Buffer;
                    parameter.merge = self.buffer.unwrap_or(parameter.merge);
                }
                Ok(tensor.clone())
            }
            Task::Copy { parameters, weights, known, tracks } => {
                let Some(&index) = known.get(&tensor.id()) else {
                    invalid!(
                        "the tensor `{}` was not in the model when it was wrapped, so it cannot be copied to {}: \
                         wrap the model again, or build the trainer before `for_each_mut` adds it",
                        self.path,
                        label(self.device)
                    )
                };
                let parameter = &parameters.list[index];
                let tensor = &weights.tensors[index];
                Ok(if *tracks || parameter.needs_var || parameter.role == Role::Buffer {
                    tensor.clone()
                } else {
                    tensor.detach()
                })
            }
        }
    }
}

impl Replicate for Tensor {
    fn replicate(&self, to: &mut Replicator<'_>) -> Result<Self> {
        to.leaf(self, None, false, false)
    }
}

impl Replicate for Var {
    fn replicate(&self, to: &mut Replicator<'_>) -> Result<Self> {
        Ok(Var::from_tensor(&to.leaf(self, None, false, true)?)?)
    }
}

/// A field that names the CPU in a model on a GPU goes on naming the CPU.
impl Replicate for Device {
    fn replicate(&self, to: &mut Replicator<'_>) -> Result<Self> {
        Ok(if self.is_cpu() { Device::Cpu } else { to.device.clone() })
    }
}
