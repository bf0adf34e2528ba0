//! What one replica's outputs were computed from.

use std::collections::HashSet;

use autograd::{Serial, memory_of};
use candle_core::{DType, Device, Tensor, TensorId};

use crate::error::Result;

/// A result of variables that is older than the closure which used it. It passes its gradient on but keeps its
/// first value, so the model seems to train and does not change.
pub(crate) struct Stale {
    pub made: Serial,
    pub message: String,
}

/// It holds the graph, and frees one of any depth when it drops.
pub(crate) struct ReplicaGraph {
    pub rank: usize,
    pub device: Device,
    /// The outputs that have a graph.
    pub roots: Vec<Tensor>,
    /// The results of the collectives that gradients flow through, oldest first.
    pub collectives: Vec<Tensor>,
    /// The variables that existed before the closure ran, in the order of backward.
    pub variables: Vec<Tensor>,
    /// Those that the closure made.
    pub local: HashSet<TensorId>,
    pub stale: Option<Stale>,
    pub nodes: usize,
    /// Whether any of the arithmetic was in 16 bits or fewer.
    pub has_half_precision: bool,
    /// The operands of 16 bits that have no graph.
    pub half_constants: Vec<Tensor>,
}

fn is_half(tensor: &Tensor) -> bool {
    matches!(tensor.dtype(), DType::BF16 | DType::F16)
}

impl ReplicaGraph {
    /// The graph of `roots`, without collectives. `started` is when their closure did, if that is known.
    pub fn of(rank: usize, device: &Device, mut roots: Vec<Tensor>, started: Option<Serial>) -> Result<Self> {
        roots.retain(|root| root.track_op() && root.dtype().is_float());
        let nodes = autograd::nodes(&roots, |_| true)?;
        let is_older = |tensor: &Tensor| started.is_none_or(|started| Serial::of(tensor) < started);
        let (variables, local): (Vec<&Tensor>, Vec<&Tensor>) =
            nodes.iter().rev().filter(|node| node.is_variable()).partition(|variable| is_older(variable));
        // A view follows its variable.
        let memory: HashSet<_> = variables.iter().map(|variable| memory_of(variable)).collect();
        let mut older = nodes.iter().rev().filter(|node| started.is_some() && !node.is_variable() && is_older(node));
        let stale = older.find(|node| !memory.contains(&memory_of(node))).map(|node| Stale {
            made: Serial::of(node),
            message: format!(
                "the closure uses a tensor ({:?} of {:?}) that was computed from variables beforehand, in `build` or outside \
                 the closure, and would keep its first value while they train: compute it in forward",
                node.dims(),
                node.dtype()
            ),
        });
        let mut half_constants = Vec::new();
        for node in nodes.iter().filter(|node| is_half(node)) {
            let constants = autograd::operands(node)?.into_iter().filter(|operand| !operand.track_op());
            half_constants.extend(constants.filter(|constant| is_half(constant)).cloned());
        }
        Ok(Self {
            half_constants,
            rank,
            device: device.clone(),
            collectives: Vec::new(),
            variables: variables.into_iter().cloned().collect(),
            local: local.into_iter().map(Tensor::id).collect(),
            stale,
            nodes: nodes.len(),
            has_half_precision: nodes.iter().any(|node| node.dtype().size_in_bytes() <= 2),
            roots,
        })
    }
}

impl Drop for ReplicaGraph {
    fn drop(&mut self) {
        let _context = runtime::bind(&self.device);
        let all = [&mut self.half_constants, &mut self.variables, &mut self.collectives, &mut self.roots];
        autograd::release(all.into_iter().flat_map(std::mem::take).collect());
    }
}
