//! The workloads on candle's own layers and operations, as they are written without this crate.

pub mod gpt;
pub mod lstm;

use candle_core::{DType, Result, Tensor};

/// From the definition, in `f32`.
pub fn cross_entropy(scores: &Tensor, targets: &Tensor) -> Result<Tensor> {
    candle_nn::loss::cross_entropy(&scores.to_dtype(DType::F32)?.flatten_to(1)?, &targets.flatten_all()?)
}
