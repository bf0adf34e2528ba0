//! candle-transformers' BERT-base encoder, unchanged, under a head with two classes.
//!
//! Its `BertModel` cannot run in bf16: it multiplies the mask by `f32::MIN`, which is infinite there, so every score
//! becomes NaN. The embeddings and the mask are therefore made here.

use candle_core::{Module, Result, Tensor};
use candle_data_parallel::nn::{self, Embedding, LayerNorm, Linear, VarBuilder};
use candle_transformers::models::bert::{BertEncoder, Config};

pub const CLASSES: usize = 2;

pub struct Bert {
    words: Embedding,
    positions: Embedding,
    kinds: Embedding,
    norm: LayerNorm,
    encoder: BertEncoder,
    head: Linear,
}

impl Bert {
    pub fn new(vb: VarBuilder) -> Result<Self> {
        let config = Config::default();
        let width = config.hidden_size;
        Ok(Self {
            words: nn::embedding(config.vocab_size, width, vb.pp("words"))?,
            positions: nn::embedding(config.max_position_embeddings, width, vb.pp("positions"))?,
            kinds: nn::embedding(config.type_vocab_size, width, vb.pp("kinds"))?,
            norm: nn::layer_norm(width, config.layer_norm_eps, vb.pp("norm"))?,
            encoder: BertEncoder::load(vb.pp("encoder"), &config)?,
            head: nn::linear(width, CLASSES, vb.pp("head"))?,
        })
    }
}

/// From `[batch, tokens]` words to `[batch, 1, classes]` scores.
impl Module for Bert {
    fn forward(&self, words: &Tensor) -> Result<Tensor> {
        let (rows, tokens) = words.dims2()?;
        let places = self.positions.forward(&Tensor::arange(0, tokens as u32, words.device())?)?;
        let x = (self.words.forward(words)? + self.kinds.forward(&words.zeros_like()?)?)?.broadcast_add(&places)?;
        let mask = Tensor::zeros((rows, 1, 1, tokens), x.dtype(), x.device())?;
        self.head.forward(&self.encoder.forward(&self.norm.forward(&x)?, &mask)?.narrow(1, 0, 1)?)
    }
}
