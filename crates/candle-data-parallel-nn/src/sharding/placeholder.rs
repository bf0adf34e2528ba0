//! The tensor that a model holds in place of a sharded weight.
//!
//! It has the weight's shape, type and device, over one column of NaNs. Layers know it by that memory, and gather the
//! values when they run. It is a variable even if the weight is frozen, so that any other use shows in the graph.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};

use autograd::{Operation, memory_of, note_of, noted_variable, operation_name};
use candle_core::{DType, Device, Result, Tensor, bail};
use parking_lot::Mutex;
use runtime::{Route, transfer};

use super::ShardedWeight;

/// Gives one replica the whole of a weight, without a graph.
pub type Gather = Box<dyn Fn() -> Result<Tensor> + Send + Sync>;

/// The one operation through which layers take a placeholder.
const TAKEN: &str = "a sharded weight";
/// The name of an operation that takes them too, and has [checked](check_uses) the graph within it.
pub const RECOMPUTE: &str = "Recompute";

struct Placeholder {
    weight: Arc<ShardedWeight>,
    /// The model's own has none.
    gather: Option<Gather>,
    memory: Tensor,
}

/// What the variable carries.
struct Note {
    placeholder: Arc<Placeholder>,
    is_constant: bool,
}

static BY_MEMORY: LazyLock<Mutex<HashMap<usize, Weak<Placeholder>>>> = LazyLock::new(Mutex::default);

impl Drop for Placeholder {
    fn drop(&mut self) {
        BY_MEMORY.lock().remove(&memory_of(&self.memory));
    }
}

/// A placeholder of `weight`, which must have several columns.
pub fn new(weight: Arc<ShardedWeight>, dtype: DType, device: &Device, gather: Option<Gather>) -> Result<Tensor> {
    let column =
        Tensor::full(f32::NAN, (weight.shape.dim(0)?, 1), &Device::Cpu)?.to_dtype(dtype)?.force_contiguous()?;
    let memory = transfer(&column, device, Route::Direct)?.broadcast_as(&weight.shape)?;
    let is_constant = !weight.trains;
    let placeholder = Arc::new(Placeholder { weight, gather, memory: memory.clone() });
    BY_MEMORY.lock().insert(memory_of(&memory), Arc::downgrade(&placeholder));
    noted_variable(&memory, Note { placeholder, is_constant })
}

/// A transposed or narrowed view of one is not it.
fn find(tensor: &Tensor) -> Option<Arc<Placeholder>> {
    if tensor.stride() != [1, 0] {
        return None;
    }
    let memory = memory_of(tensor);
    let known = BY_MEMORY.lock().get(&memory).cloned();
    known?.upgrade().filter(|placeholder| placeholder.memory.layout() == tensor.layout())
}

/// The weight that `tensor` stands for, if it is a placeholder.
pub fn weight_of(tensor: &Tensor) -> Option<Arc<ShardedWeight>> {
    find(tensor).map(|placeholder| placeholder.weight.clone())
}

pub(crate) fn is_one(tensor: &Tensor) -> bool {
    find(tensor).is_some()
}

/// `tensor`, such that layers give it no gradient.
pub fn constant(tensor: &Tensor) -> Result<Tensor> {
    match find(tensor) {
        Some(placeholder) => noted_variable(&tensor.detach(), Note { placeholder, is_constant: true }),
        None => Ok(tensor.detach()),
    }
}

/// A weight as an input of a layer's operation. It is still a placeholder if it was one.
pub(crate) fn taken(weight: &Tensor) -> Result<Tensor> {
    if is_one(weight) { standing_for(weight, weight.detach()) } else { Ok(weight.clone()) }
}

/// The values of a weight, without a graph.
pub(crate) fn values(weight: &Tensor) -> Result<Tensor> {
    let Some(placeholder) = find(weight) else { return Ok(weight.detach()) };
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
    if is_one(weight) { standing_for(weight, values(weight)?) } else { Ok(weight.clone()) }
}

/// `values`, whose gradient goes to `placeholder`.
fn standing_for(placeholder: &Tensor, values: Tensor) -> Result<Tensor> {
    if note_of::<Note>(placeholder)?.is_some_and(|note| note.is_constant) {
        return Ok(values);
    }
    Operation::in_any_order(TAKEN, [placeholder], |_, dy| Ok([Some(dy.clone())])).differentiable().output(values)
}

/// The error for a placeholder of the weight `name` that was used as a tensor.
pub fn misuse(name: &str) -> String {
    format!(
        "`{name}` is sharded over the devices, and only `nn::Linear` and `nn::Embedding` gather its values: to tie it, pass \
         it as it is to `nn::Linear::new`, and to read it, use `Pretrained::tensor`. A weight that the model takes with \
         `vb.get` is not sharded"
    )
}

/// Refuses a graph, given by its `roots` and all its `nodes`, in which anything but a layer has used a placeholder.
pub fn check_uses<'a>(roots: &'a [Tensor], nodes: &[&'a Tensor]) -> Result<()> {
    if !nodes.iter().any(|node| node.is_variable() && is_one(node)) {
        return Ok(());
    }
    let mut used: Vec<&Tensor> = roots.iter().collect();
    for node in nodes {
        if !matches!(operation_name(node)?, Some(TAKEN | RECOMPUTE)) {
            used.extend(autograd::operands(node)?);
        }
    }
    for variable in used.into_iter().filter(|tensor| tensor.is_variable()) {
        if let Some(note) = note_of::<Note>(variable)? {
            bail!("{}", misuse(&note.placeholder.weight.name));
        }
    }
    Ok(())
}
