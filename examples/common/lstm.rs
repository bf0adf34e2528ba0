//! A word-level LSTM language model on time-major input, with its decoder tied to the embedding.

use candle_core::{Module, Result, Tensor};
use candle_data_parallel::nn::rnn::LSTMState;
use candle_data_parallel::nn::{self, Dropout, Embedding, Init, LSTM, LSTMConfig, Linear, RNN, VarBuilder};

#[derive(Clone, Copy)]
pub struct Config {
    pub words: usize,
    pub hidden: usize,
    pub layers: usize,
    pub dropout: f32,
}

/// It is wrapped with `from_builder`, so checkpoints have the builder's names.
pub struct LstmLm {
    embedding: Embedding,
    layers: Vec<LSTM>,
    pub decoder: Linear,
    dropout: Dropout,
}

impl LstmLm {
    pub fn new(Config { words, hidden, layers, dropout }: Config, vb: VarBuilder) -> Result<Self> {
        let table = vb.get_with_hints((words, hidden), "embedding.weight", Init::Uniform { lo: -0.1, up: 0.1 })?;
        let bound = (hidden as f64).sqrt().recip();
        let init = Init::Uniform { lo: -bound, up: bound };
        let config = |layer_idx| LSTMConfig { w_ih_init: init, w_hh_init: init, layer_idx, ..Default::default() };
        Ok(Self {
            embedding: Embedding::new(table.clone(), hidden),
            layers: (0..layers)
                .map(|index| nn::lstm(hidden, hidden, config(index), vb.pp("lstm")))
                .collect::<Result<_>>()?,
            decoder: Linear::new(table, Some(vb.get(words, "decoder.bias")?)),
            dropout: Dropout::new(dropout),
        })
    }

    /// From `[steps, batch]` words and a `[2 * layers, batch, hidden]` state, to the flattened
    /// `[steps * batch, hidden]` output and the next state, which carries no gradient.
    pub fn run(&self, words: &Tensor, state: Option<&Tensor>, train: bool) -> Result<(Tensor, Tensor)> {
        let mut x = self.dropout.forward(&self.embedding.forward(words)?, train)?;
        let mut last = Vec::new();
        for (index, layer) in self.layers.iter().enumerate() {
            let part = |state: &Tensor, which: usize| state.get(2 * index + which)?.to_dtype(x.dtype());
            let first = match state {
                Some(state) => LSTMState::new(part(state, 0)?, part(state, 1)?),
                None => layer.zero_state(words.dim(1)?)?,
            };
            let (outputs, after) = layer.run(&x, &first)?;
            last.extend([after.h.detach(), after.c.detach()]);
            x = outputs;
        }
        Ok((self.dropout.forward(&x, train)?.flatten_to(1)?, Tensor::stack(&last, 0)?))
    }

    /// The mean cross-entropy of `targets`, on any device, in the order of the rows of `hidden`.
    pub fn loss(&self, hidden: &Tensor, targets: &Tensor) -> Result<Tensor> {
        nn::loss::linear_cross_entropy(hidden, &self.decoder, &targets.flatten_all()?)
    }
}

/// `[steps, batch, words]` scores, from a zero state.
impl Module for LstmLm {
    fn forward(&self, words: &Tensor) -> Result<Tensor> {
        let (steps, batch) = words.dims2()?;
        self.decoder.forward(&self.run(words, None, false)?.0.reshape((steps, batch, ()))?)
    }
}
