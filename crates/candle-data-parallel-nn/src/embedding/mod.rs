//! A table of vectors, looked up by index.

mod cpu;
mod cuda;

use autograd::Operation;
use candle_core::{Module, Result, Tensor, bail};
use candle_nn::VarBuilder;

use crate::indices::{as_u32, first_refused_if_known};
use crate::kernel::{Kernels, as_rows, dispatch};
use crate::sharding::{accept_placeholder, placeholder};

crate::wrapper! {
    /// A table of vectors. Its backward adds each row's terms in a fixed order, and in full precision.
    Embedding
}

impl Embedding {
    /// `embeddings` is `[count, hidden_size]`.
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        Self(candle_nn::Embedding::new(embeddings, hidden_size))
    }

    /// The table. In a fully sharded model it is a placeholder, which only layers can use.
    pub fn embeddings(&self) -> &Tensor {
        placeholder::exposed(self.table())
    }

    pub(crate) fn table(&self) -> &Tensor {
        self.0.embeddings()
    }
}

impl Module for Embedding {
    fn forward(&self, indexes: &Tensor) -> Result<Tensor> {
        let table = self.table();
        let count = table.dim(0)?;
        if indexes.dtype().is_int() && !table.device().is_cpu() {
            // candle gives zeros for the largest value of an index's type, and stops a GPU at any other that is too large.
            let skipped = match indexes.dtype() {
                candle_core::DType::U8 => u8::MAX.into(),
                candle_core::DType::U32 => u32::MAX.into(),
                _ => i64::MAX,
            };
            let allowed = |index| index == skipped || (0..count as i64).contains(&index);
            if let Some((place, index)) = first_refused_if_known(indexes, allowed)? {
                bail!("Embedding got the index {index} at place {place}, but its table has {count} rows");
            }
        }
        let is_usual = table.rank() == 2 && table.dtype().is_float() && indexes.dtype() != candle_core::DType::U8;
        let look_up = |table, indexes: &Tensor| candle_nn::Embedding::new(table, self.hidden_size()).forward(indexes);
        if !table.track_op() || !is_usual || !Kernels::Embedding.run_on(table.device()) {
            return look_up(placeholder::gathered(table)?, indexes);
        }
        let values = look_up(placeholder::values(table)?, &indexes.contiguous()?)?;
        let indices = as_u32(indexes, table.device())?;
        let for_definition = indices.clone();
        let shape = values.shape().clone();
        let backward = move |[table]: [&Tensor; 1], dy: &Tensor, earlier| {
            Ok([Some(dispatch!(table, backward(count, &indices, &as_rows(dy)?, earlier))?)])
        };
        Operation::adding("Embedding", [table], backward)
            .defined_as(move |inputs| {
                placeholder::gathered(&inputs[0])?.contiguous()?.index_select(&for_definition, 0)?.reshape(&shape)
            })
            .output(values)
    }
}

/// An [`Embedding`] with the weight `weight`.
pub fn embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    accept_placeholder(&vb);
    candle_nn::embedding(in_size, out_size, vb).map(Embedding)
}
