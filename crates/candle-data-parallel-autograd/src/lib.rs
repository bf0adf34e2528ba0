//! The backward of `candle-data-parallel`, which is the crate to use.
//!
//! candle records a graph. `graph.rs` reads it, a [`Walk`] orders it, and `rules/` has the derivative of each of
//! candle's operations. An [`Operation`] is a node with a backward of its own.

mod accumulate;
mod differentiate;
mod graph;
mod hazards;
mod linear;
mod node;
mod operation;
mod rules;
mod traverse;
mod walk;

pub use crate::differentiate::{backward, differentiable_under_candle, gradients, recomputed};
pub use crate::graph::{Serial, disguised, memory_of};
pub use crate::linear::linear_terms;
pub use crate::node::{
    BEHIND_RELU, Gradients, Options, Outputs, Request, is_disposable, is_disposable_image, note_of, noted_variable,
};
pub use crate::operation::Operation;
pub use crate::rules::convolution::Convolution;
pub use crate::rules::pooling::{max_pool, mean_pool};
pub use crate::traverse::{nodes, operands, release};
pub use crate::walk::{Visit, Walk};
