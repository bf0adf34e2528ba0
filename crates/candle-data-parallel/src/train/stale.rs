//! Finds tensors that a `Built` model computed from its variables while it was built.
//!
//! Such a tensor passes its gradient on but keeps its first value, so the model would seem to train
//! and never change. `compute_dtype` can turn a harmless `to_dtype` in `build` into one.

use std::collections::HashSet;

use candle_core::Tensor;

use crate::candle_internals::{Serial, backward_order, memory_of};
use crate::error::{Result, invalid};
use crate::replicate::Weights;

/// Fails if `loss` depends on a result of variables that is older than `start`, and is not a view of a weight.
pub(super) fn check_not_stale(loss: &Tensor, start: Serial, weights: &Weights) -> Result<()> {
    let live: HashSet<_> = weights.tensors.iter().map(memory_of).collect();
    let is_stale = |node: &&Tensor| !node.is_variable() && Serial::of(node) < start && !live.contains(&memory_of(node));
    if let Some(node) = backward_order(loss).into_iter().find(is_stale) {
        invalid!(
            "the loss uses a tensor ({:?} of {:?}) that was computed from variables before the step, in `build` or outside \
             the closure, and would keep its first value: compute it in forward, or pass it in the input as `Whole`",
            node.dims(),
            node.dtype()
        );
    }
    Ok(())
}
