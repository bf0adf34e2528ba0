//! The LSTM language model, a step at a time.

use candle_core::{Module, Result, Tensor};
use candle_nn::{Embedding, Init, LSTM, LSTMConfig, Linear, RNN, VarBuilder};
use common::lstm::Config;

pub struct LstmLm {
    embedding: Embedding,
    layers: Vec<LSTM>,
    decoder: Linear,
}

impl LstmLm {
    pub fn new(Config { words, hidden, layers, .. }: Config, vb: VarBuilder) -> Result<Self> {
        let table = vb.get_with_hints((words, hidden), "embedding.weight", Init::Uniform { lo: -0.1, up: 0.1 })?;
        let layer =
            |layer_idx| candle_nn::lstm(hidden, hidden, LSTMConfig { layer_idx, ..Default::default() }, vb.pp("lstm"));
        Ok(Self {
            embedding: Embedding::new(table.clone(), hidden),
            layers: (0..layers).map(layer).collect::<Result<_>>()?,
            decoder: Linear::new(table, Some(vb.get(words, "decoder.bias")?)),
        })
    }
}

/// From `[steps, batch]` words to `[steps, batch, words]` scores.
impl Module for LstmLm {
    fn forward(&self, words: &Tensor) -> Result<Tensor> {
        let (steps, batch) = words.dims2()?;
        let embedded = self.embedding.forward(words)?;
        let mut inputs = (0..steps).map(|step| embedded.get(step)).collect::<Result<Vec<_>>>()?;
        for layer in &self.layers {
            let mut state = layer.zero_state(batch)?;
            for input in &mut inputs {
                state = layer.step(input, &state)?;
                *input = state.h.clone();
            }
        }
        self.decoder.forward(&Tensor::cat(&inputs, 0)?)?.reshape((steps, batch, ()))
    }
}
