//! The second step: one copy of a model for each device.

mod buffers;
mod built;
mod changes;
mod containers;
mod fingerprint;
mod instance;
mod lasting;
mod layers;
mod parameters;
mod replicator;
mod weights;

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;

use candle_core::{Device, TensorId};

pub(crate) use self::buffers::{Buffers, Merge};
pub use self::built::{Built, Shareable};
pub(crate) use self::fingerprint::{Fingerprint, checksums};
pub(crate) use self::instance::Instance;
pub use self::lasting::Hold;
pub(crate) use self::lasting::{LastingReplicas, Replication};
pub use self::parameters::BufferMerge;
pub(crate) use self::parameters::{Digests, Parameter, Parameters, Role};
pub use self::replicator::Replicator;
pub(crate) use self::weights::{Freshness, Recipe, Weights};
use crate::devices;
use crate::error::Result;
use crate::group::{DeviceGroup, GroupGuard};

/// A model that can be rebuilt around other tensors.
///
/// It derives on structs and enums. `#[replicate(clone)]` marks a plain `Clone` field, and
/// `#[replicate(buffer)]` a variable that forward writes; `buffer = "sum"`, `"max"` or `"min"` gives it
/// another [`BufferMerge`] than the mean. A model whose fields are private goes
/// through [`Built`]. By hand, pass each part to [`Replicator::field`]:
///
/// ```
/// use candle_core::Tensor;
/// use candle_data_parallel::{Replicate, Replicator, Result};
///
/// struct Scale {
///     factor: Tensor,
///     label: &'static str,
/// }
/// impl Replicate for Scale {
///     fn replicate(&self, to: &mut Replicator<'_>) -> Result<Self> {
///         Ok(Self { factor: to.field("factor", &self.factor)?, label: self.label })
///     }
/// }
/// let model = Scale { factor: Tensor::new(2f32, &candle_core::Device::Cpu)?, label: "twice" };
/// let replicas = candle_data_parallel::replicate(&model, &candle_data_parallel::devices::cpu(3))?;
/// assert_eq!(replicas[2].factor.to_scalar::<f32>()?, 2.0);
/// # Ok::<(), candle_data_parallel::Error>(())
/// ```
///
/// A field that hides its tensors does not compile, rather than being shared by accident:
///
/// ```compile_fail,E0277
/// #[derive(candle_data_parallel::Replicate)]
/// struct Model {
///     lstm: candle_nn::LSTM,
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be replicated",
    note = "derive `Replicate` on it, mark a field without tensors `#[replicate(clone)]`, or build it with `Built::new`",
    note = "candle's `Sequential` cannot go to other threads, even under `Built`: keep its layers in a `Vec` or a struct"
)]
pub trait Replicate: Send + Sync + Sized + 'static {
    /// The same model, with every tensor replaced by the one that `to` gives for it.
    fn replicate(&self, to: &mut Replicator<'_>) -> Result<Self>;
}

/// One model for each device, from [`replicate`]. It derefs to a slice.
pub struct Replicas<M> {
    models: Vec<M>,
    pub(crate) parameters: Parameters,
    pub(crate) weights: Vec<Arc<Weights>>,
    pub(crate) group: DeviceGroup,
}

impl<M> Deref for Replicas<M> {
    type Target = [M];

    fn deref(&self) -> &[M] {
        &self.models
    }
}

impl<M> std::fmt::Debug for Replicas<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Replicas").field("devices", &self.group.devices).finish_non_exhaustive()
    }
}

/// Copies `model`, with its weights as they are now, to each device. Gradients from the replicas
/// reach the model's variables through [`gather`](crate::gather()).
pub fn replicate<M: Replicate>(model: &M, devices: &[Device]) -> Result<Replicas<M>> {
    let group = DeviceGroup::new(devices::assign(devices.iter().cloned())?);
    let parameters = replicator::survey(model, group.primary())?;
    parameters.refuse_sharded("`replicate`", "build it with `Pretrained::builder`, from weights of its own")?;
    let (weights, models) = group.enter(|guard| {
        let recipe = Recipe { private: (0..parameters.list.len()).collect(), is_standalone: true, ..Recipe::default() };
        let weights = parameters.copy_to(guard, &recipe, Freshness::Held)?;
        let ids = parameters.ids();
        let models = build_models(guard, &parameters, &weights, |_| (model, &ids), true)?;
        Ok((weights, models))
    })?;
    Ok(Replicas { models, parameters, weights, group })
}

/// A model around each of `weights`, each built on its own device's thread. `template` gives the model to
/// imitate for a rank, with the parameter of each of its tensors. Unless it `tracks`, a model builds no graph.
fn build_models<'a, M: Replicate>(
    guard: &GroupGuard<'_>,
    parameters: &Parameters,
    weights: &[Arc<Weights>],
    template: impl Fn(usize) -> (&'a M, &'a HashMap<TensorId, usize>) + Sync,
    tracks: bool,
) -> Result<Vec<M>> {
    guard.run(weights.iter().map(|weights| (weights.rank, weights)).collect(), |_, weights| {
        let (template, ids) = template(weights.rank);
        template.replicate(&mut Replicator::copying(parameters, weights, ids, tracks))
    })
}
