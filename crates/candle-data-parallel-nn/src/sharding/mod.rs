//! Weights that are cut into one part for each device, and that a layer gathers for as long as it needs them.
//!
//! The parts of a [`ShardedWeight`] are its only copy. A model holds a [`placeholder`] in its place.

mod part;
pub mod placeholder;
mod weight;

use candle_nn::VarBuilder;

pub use self::part::{Part, chunks, each_chunk, upload_chunk};
pub use self::placeholder::Placeholder;
pub(crate) use self::weight::FirstValues;
pub use self::weight::ShardedWeight;

/// A layer asks its builder about this name to say that its `weight` may be a placeholder.
pub(crate) const TAKES_PLACEHOLDER: &str = "weight_may_be_sharded";

/// Call it before the layer at this prefix asks for its `weight`.
pub(crate) fn accept_placeholder(vb: &VarBuilder) {
    vb.contains_tensor(TAKES_PLACEHOLDER);
}
