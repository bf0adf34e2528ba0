//! GPT-2 with tied embeddings.

use candle_core::{Module, ModuleT, Result, Tensor};
use candle_data_parallel::nn::ops::{Attention, dropout, self_attention};
use candle_data_parallel::nn::{self, Activation, Embedding, FeedForward, Init, LayerNorm, Linear, VarBuilder};
use candle_data_parallel::{Recompute, Replicate};

#[derive(Clone, Copy)]
pub struct Config {
    pub words: usize,
    /// The most in a row.
    pub tokens: usize,
    pub width: usize,
    pub heads: usize,
    pub layers: usize,
    pub dropout: f32,
    /// Whether each block runs again in backward, to save memory.
    pub recomputes: bool,
}

impl Config {
    pub const GPT2_SMALL: Self =
        Self { words: 50_304, tokens: 1024, width: 768, heads: 12, layers: 12, dropout: 0.0, recomputes: false };
}

#[derive(Replicate)]
struct Block {
    norm1: LayerNorm,
    qkv: Linear,
    out: Linear,
    norm2: LayerNorm,
    feed_forward: FeedForward,
    heads: usize,
    dropout: f32,
}

#[derive(Replicate)]
pub struct Gpt {
    words: Embedding,
    positions: Embedding,
    blocks: Vec<Recompute<Block>>,
    norm: LayerNorm,
    recomputes: bool,
}

fn normal(deviation: f64) -> Init {
    Init::Randn { mean: 0.0, stdev: deviation }
}

impl Block {
    fn new(Config { width, heads, layers, dropout, .. }: Config, vb: VarBuilder) -> Result<Self> {
        let linear = |inputs: usize, outputs: usize, name: &str, deviation: f64| -> Result<Linear> {
            let weight = vb.pp(name).get_with_hints((outputs, inputs), "weight", normal(deviation))?;
            Ok(Linear::new(weight, Some(vb.pp(name).get(outputs, "bias")?)))
        };
        // The layers that add to the residual stream start smaller, so that it does not grow with depth.
        let small = 0.02 / (2.0 * layers as f64).sqrt();
        let up = linear(width, 4 * width, "up", 0.02)?;
        Ok(Self {
            norm1: nn::layer_norm(width, 1e-5, vb.pp("norm1"))?,
            qkv: linear(width, 3 * width, "qkv", 0.02)?,
            out: linear(width, width, "out", small)?,
            norm2: nn::layer_norm(width, 1e-5, vb.pp("norm2"))?,
            feed_forward: FeedForward::new(up, Activation::NewGelu, linear(4 * width, width, "down", small)?),
            heads,
            dropout,
        })
    }
}

impl ModuleT for Block {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let drop = if train { self.dropout } else { 0.0 };
        let settings = Attention { causal: true, dropout: drop, ..Default::default() };
        let attended = self_attention(&self.qkv.forward(&self.norm1.forward(x)?)?, self.heads, &settings)?;
        let x = (x + dropout(&self.out.forward(&attended)?, drop)?)?;
        &x + dropout(&self.feed_forward.forward(&self.norm2.forward(&x)?)?, drop)?
    }
}

impl Gpt {
    pub fn new(config @ Config { words, tokens, width, layers, .. }: Config, vb: VarBuilder) -> Result<Self> {
        let table =
            |rows, name| vb.get_with_hints((rows, width), name, normal(0.02)).map(|table| Embedding::new(table, width));
        let block = |index: usize| Block::new(config, vb.pp("blocks").pp(index)).map(Recompute::new);
        Ok(Self {
            words: table(words, "words.weight")?,
            positions: table(tokens, "positions.weight")?,
            blocks: (0..layers).map(block).collect::<Result<_>>()?,
            norm: nn::layer_norm(width, 1e-5, vb.pp("norm"))?,
            recomputes: config.recomputes,
        })
    }

    /// Whether a variable is one of the matrices inside the blocks, which is what Muon is for.
    pub fn is_hidden_matrix(name: &str) -> bool {
        name.starts_with("blocks") && name.ends_with("weight") && !name.contains("norm")
    }

    fn hidden(&self, words: &Tensor, train: bool) -> Result<Tensor> {
        let (rows, tokens) = words.dims2()?;
        let places =
            Tensor::from_iter((0..rows).flat_map(|_| 0..tokens as u32), words.device())?.reshape(words.shape())?;
        let mut x = (self.words.forward(words)? + self.positions.forward(&places)?)?;
        for block in &self.blocks {
            x = if self.recomputes { block.forward_t(&x, train)? } else { block.layer().forward_t(&x, train)? };
        }
        self.norm.forward(&x)
    }

    fn decoder(&self) -> Linear {
        Linear::new(self.words.embeddings().clone(), None)
    }

    /// The mean cross-entropy of `targets` after `words`. Both are `[batch, tokens]`.
    pub fn loss(&self, words: &Tensor, targets: &Tensor, train: bool) -> Result<Tensor> {
        nn::loss::linear_cross_entropy(&self.hidden(words, train)?, &self.decoder(), targets)
    }
}

/// From `[batch, tokens]` words to `[batch, tokens, words]` scores.
impl Module for Gpt {
    fn forward(&self, words: &Tensor) -> Result<Tensor> {
        self.decoder().forward(&self.hidden(words, false)?)
    }
}
