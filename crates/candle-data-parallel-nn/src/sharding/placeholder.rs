//! The tensor that a model holds in place of a sharded weight.
//!
//! It has the weight's shape, type and device, over one column of memory that no operation can read. Layers know it by
//! that memory, and gather the values when they run. Any other use is an error, which [`explain`] puts into words.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Weak};

use autograd::{Operation, disguised, memory_of};
use candle_core::{DType, Device, Result, Tensor, bail};
use parking_lot::Mutex;

use super::ShardedWeight;

/// Gives one replica the whole of a weight, without a graph.
pub type Gather = Box<dyn Fn() -> Result<Tensor> + Send + Sync>;

/// Layers know the tensor for as long as this lives.
pub struct Placeholder {
    /// A variable, unless the weight is frozen.
    pub tensor: Tensor,
    /// What it stands for.
    pub weight: Arc<ShardedWeight>,
    /// Only a replica's has one.
    gather: Option<Gather>,
}

static BY_MEMORY: LazyLock<Mutex<HashMap<usize, Weak<Placeholder>>>> = LazyLock::new(Mutex::default);

impl Placeholder {
    /// For a `weight` that has several columns.
    pub fn new(weight: Arc<ShardedWeight>, dtype: DType, device: &Device, gather: Option<Gather>) -> Result<Arc<Self>> {
        let column = runtime::unreadable(weight.shape.dim(0)?, device)?.unsqueeze(1)?;
        let tensor = disguised(&column.broadcast_as(&weight.shape)?, dtype, weight.trains)?;
        let placeholder = Arc::new(Self { tensor, weight, gather });
        BY_MEMORY.lock().insert(memory_of(&placeholder.tensor), Arc::downgrade(&placeholder));
        Ok(placeholder)
    }

    /// The one that `tensor` is, detached or not. A transposed or narrowed view is none.
    pub fn of(tensor: &Tensor) -> Option<Arc<Self>> {
        if tensor.stride() != [1, 0] {
            return None;
        }
        let memory = memory_of(tensor);
        let known = BY_MEMORY.lock().get(&memory).cloned();
        known?.upgrade().filter(|placeholder| placeholder.tensor.layout() == tensor.layout())
    }
}

impl Drop for Placeholder {
    fn drop(&mut self) {
        BY_MEMORY.lock().remove(&memory_of(&self.tensor));
    }
}

/// The weight that `tensor` stands for, if it is a placeholder.
pub fn weight_of(tensor: &Tensor) -> Option<Arc<ShardedWeight>> {
    Placeholder::of(tensor).map(|placeholder| placeholder.weight.clone())
}

pub(crate) fn is_one(tensor: &Tensor) -> bool {
    Placeholder::of(tensor).is_some()
}

/// The values of a weight, without a graph.
pub(crate) fn values(weight: &Tensor) -> Result<Tensor> {
    let Some(placeholder) = Placeholder::of(weight) else { return Ok(weight.detach()) };
    let Some(gather) = &placeholder.gather else {
        bail!(
            "`{}` is sharded over the devices, so the wrapped model cannot run by itself: run it in the closure of `infer` \
             or of a trainer's `step`",
            placeholder.weight.name
        )
    };
    gather()
}

/// The values of a weight with its graph, which keeps them.
pub(crate) fn gathered(weight: &Tensor) -> Result<Tensor> {
    if !is_one(weight) {
        return Ok(weight.clone());
    }
    let identity = Operation::in_any_order("a gathered weight", [weight], |_, dy| Ok([Some(dy.clone())]));
    identity.differentiable().output(values(weight)?)
}

/// `weight`, on its way to the user's own code. candle's errors name no tensor, so the last to go there is blamed.
pub(crate) fn exposed(weight: &Tensor) -> &Tensor {
    static CLOCK: AtomicU64 = AtomicU64::new(1);
    if let Some(weight) = weight_of(weight) {
        weight.last_exposed.store(CLOCK.fetch_add(1, Ordering::Relaxed), Ordering::Relaxed);
    }
    weight
}

/// A clear message in place of `error`, if that is from reading a placeholder of one of these `weights`.
pub fn explain<'a>(error: &str, weights: impl Iterator<Item = &'a Arc<ShardedWeight>>) -> Option<String> {
    let mut suspects: Vec<_> =
        weights.map(|weight| (weight.last_exposed.load(Ordering::Relaxed), &weight.name)).collect();
    suspects.sort_by_key(|&(time, _)| std::cmp::Reverse(time));
    let (&(time, name), others) = suspects.split_first().filter(|_| runtime::is_from_unreadable(error))?;
    let others: Vec<_> = others
        .iter()
        .filter(|(other, _)| *other > 0 || time == 0)
        .take(3)
        .map(|(_, name)| format!("`{name}`"))
        .collect();
    let doubt =
        if others.is_empty() { String::new() } else { format!(", or another such weight ({})", others.join(", ")) };
    Some(format!(
        "`{name}` is sharded over the devices, and the model has used it as a tensor{doubt}. Only `nn::Linear` and \
         `nn::Embedding` gather its values: to tie it, pass it as it is to `nn::Linear::new`; to read it, use \
         `Pretrained::tensor`; to keep it whole, take it with `vb.get` before any layer does ({error})"
    ))
}
