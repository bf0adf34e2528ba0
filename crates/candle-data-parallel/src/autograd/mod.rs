//! Joins the replicas' graphs to the caller's.
//!
//! candle's backward runs on one thread, so the replicas' graphs are hidden from it. Each starts at
//! [`gradient_hook`]s or variables, which stand for the caller's tensors, and ends at outputs that hang on one
//! [`Join`] in the caller's graph. When backward reaches the join, every replica runs its own [`Pass`].

mod hidden;
mod hook;
mod join;
mod meeting;
mod node;
mod origin;
mod pass;
mod reach;
mod recompute;

pub(crate) use hidden::{ModelLeaves, Piece, Share};
pub(crate) use hook::{HookSwitch, gradient_hook};
pub(crate) use join::{Join, ReplicaGraph};
pub(crate) use meeting::Meeting;
pub(crate) use node::node;
pub(crate) use origin::{Input, Origin, Registration};
pub(crate) use pass::{Pass, Sink};
pub(crate) use reach::{Leaves, Reach};
pub use recompute::Recompute;
