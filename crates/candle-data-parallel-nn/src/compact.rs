//! Layers whose frozen weights stay on a GPU in the 16 bits that their file has.
//!
//! A trainer shares them, where it would copy a weight that had been widened. Under an input of another type, each
//! product converts its weight for as long as it runs, so no result changes. Weights that train, those on the CPU, and
//! those from any builder but [`Pretrained`](crate::Pretrained)'s have the builder's type.

use candle_core::{DType, Result, Tensor};
use candle_nn::{Init, VarBuilder};

use crate::pretrained::{Adapter, NARROW_WEIGHTS, OWN_HEAD};
use crate::sharding::accept_placeholder;
use crate::{Embedding, Linear};

fn offers(vb: &VarBuilder, mark: &str) -> bool {
    // A builder of zeros claims to have every name.
    vb.contains_tensor(mark) && !vb.contains_tensor("no_such_tensor")
}

/// Whether one of these layers took the weight `name` in 16 bits. `was_offered` has the builder's answers to it.
#[doc(hidden)]
pub fn is_compact(name: &str, was_offered: impl Fn(&str) -> bool) -> bool {
    let Some(layer) = name.strip_suffix("weight") else { return false };
    NARROW_WEIGHTS.iter().filter(|(mark, _)| was_offered(&format!("{layer}{mark}"))).count() == 1
}

fn weight(shape: (usize, usize), init: Init, vb: &VarBuilder) -> Result<Tensor> {
    let is_offered =
        |(mark, narrow): &&(&str, DType)| narrow.size_in_bytes() < vb.dtype().size_in_bytes() && offers(vb, mark);
    let dtype = NARROW_WEIGHTS.iter().find(is_offered).map_or(vb.dtype(), |&(_, narrow)| narrow);
    accept_placeholder(vb);
    vb.get_with_hints_dtype(shape, "weight", init, dtype)
}

/// As [`linear_b`](crate::linear_b). A new weight starts from `init`, and a new bias from 0.
pub fn linear(inputs: usize, outputs: usize, bias: bool, init: Init, vb: VarBuilder) -> Result<Linear> {
    let adapter = Adapter::offered_by(&vb)?;
    let weight = weight((outputs, inputs), init, &vb)?;
    let bias = bias.then(|| vb.get_with_hints(outputs, "bias", Init::Const(0.0))).transpose()?;
    Ok(Linear::converting(weight, bias, adapter))
}

/// As [`embedding`](fn@crate::embedding). Its vectors have the table's type, so convert them.
pub fn embedding(words: usize, width: usize, init: Init, vb: VarBuilder) -> Result<Embedding> {
    Ok(Embedding::new(weight((words, width), init, &vb)?, width))
}

/// The layer that scores each word by the embedding's own table. As in transformers, it is a layer of its own if the
/// files have other values for it under `vb`, or a loaded adapter changes it.
pub fn tied_head(embedding: &Embedding, vb: VarBuilder) -> Result<Linear> {
    let table = embedding.table();
    if offers(&vb, OWN_HEAD) {
        return linear(table.dim(1)?, table.dim(0)?, false, Init::Const(0.0), vb);
    }
    Ok(Linear::converting(table.clone(), None, None))
}
