//! What a replica's outputs were computed from.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use candle_core::{Device, Tensor, TensorId};
use parking_lot::RwLock;

use super::HookSwitch;
use super::hook::{is_placeholder, is_stub};
use super::pass::common_root;
use crate::candle_internals::{Serial, backward_order, memory_of};
use crate::error::Result;

/// The variables at which the graphs of one replica's model start.
pub(crate) struct Leaves {
    /// The item that each one's gradient is for, if any. A hook is listed by its stub.
    items: RwLock<HashMap<TensorId, Option<usize>>>,
    /// The memory of the variables and hooks, whose views follow them.
    memory: RwLock<HashSet<usize>>,
    pub switch: Arc<HookSwitch>,
}

impl Leaves {
    pub fn new(switch: Arc<HookSwitch>) -> Self {
        Self { items: RwLock::default(), memory: RwLock::default(), switch }
    }

    pub fn insert(&self, id: TensorId, tensor: &Tensor, item: Option<usize>) {
        self.items.write().insert(id, item);
        self.memory.write().insert(memory_of(tensor).addr());
    }

    pub fn get(&self, id: TensorId) -> Option<Option<usize>> {
        self.items.read().get(&id).copied()
    }
}

/// A result of variables that is older than the closure which used it. It passes its gradient on but keeps its
/// first value, so the model seems to train and does not change.
pub(crate) struct Stale {
    pub made: Serial,
    pub message: String,
}

#[derive(Default)]
pub(crate) struct Reach {
    /// The variables that existed before the closure ran.
    pub variables: Vec<Tensor>,
    /// Those that the closure made, whose gradient nothing outside it can ask for.
    pub local: HashSet<TensorId>,
    pub stale: Option<Stale>,
    /// The number of tracked outputs.
    pub roots: usize,
    pub nodes: usize,
    /// Whether any of the arithmetic was in 16 bits or fewer.
    pub has_half_precision: bool,
}

impl Reach {
    /// `closure` is the leaves of the model that the closure ran, and when it started, if those are known.
    pub fn of(roots: &[Tensor], device: &Device, closure: Option<(&Leaves, Serial)>) -> Result<Self> {
        let tracked: Vec<_> = roots.iter().filter(|root| root.track_op()).map(|root| (root.clone(), None)).collect();
        let root =
            if let [(only, _)] = tracked.as_slice() { Some(only.clone()) } else { common_root(&tracked, device)? };
        let nodes = root.as_ref().map(backward_order).unwrap_or_default();
        let mut reach = Self { roots: tracked.len(), nodes: nodes.len(), ..Self::default() };
        reach.has_half_precision =
            nodes.iter().any(|node| node.dtype().is_float() && node.dtype().size_in_bytes() <= 2);
        reach.variables =
            nodes.iter().filter(|node| node.is_variable() && !is_placeholder(node)).copied().cloned().collect();
        let Some((leaves, started)) = closure else { return Ok(reach) };

        let uses_hooks =
            reach.variables.iter().any(|variable| is_stub(variable) && leaves.get(variable.id()).is_some());
        let is_local = |variable: &mut Tensor| Serial::of(variable) > started && leaves.get(variable.id()).is_none();
        // A local variable may be a copy of a hook, where on one device it would be the weight itself.
        let may_have_hooks = uses_hooks || !leaves.switch.is_off();
        if reach.variables.iter_mut().any(is_local) && (!may_have_hooks || leaves.switch.turn_off()) {
            reach.local = reach.variables.extract_if(.., is_local).map(|variable| variable.id()).collect();
        }

        let memory = leaves.memory.read();
        // A hook comes just before its stub.
        let computed = nodes.windows(2).filter(|pair| !pair[0].is_variable() && !is_stub(pair[1])).map(|pair| pair[0]);
        let mut older = computed.filter(|node| Serial::of(node) < started);
        reach.stale = older.find(|node| !memory.contains(&memory_of(node).addr())).map(|node| Stale {
            made: Serial::of(node),
            message: format!(
                "the closure uses a tensor ({:?} of {:?}) that was computed from variables beforehand, in `build` or outside \
                 the closure, and would keep its first value while they train: compute it in forward",
                node.dims(),
                node.dtype()
            ),
        });
        Ok(reach)
    }
}
