//! GPT-2 with tied embeddings. It avoids candle's fused norm and softmax, which have no backward.

use candle_core::{D, Module, Result, Tensor};
use candle_nn::{Embedding, Init, LayerNorm, Linear, VarBuilder, layer_norm, linear};
use common::gpt::Config;

struct Block {
    norm1: LayerNorm,
    qkv: Linear,
    out: Linear,
    norm2: LayerNorm,
    up: Linear,
    down: Linear,
    heads: usize,
}

pub struct Gpt {
    words: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
    /// Frozen: 0 where a token may look, and very negative elsewhere.
    mask: Tensor,
}

fn normalize(norm: &LayerNorm, x: &Tensor) -> Result<Tensor> {
    let centred = x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?;
    let scale = (centred.sqr()?.mean_keepdim(D::Minus1)? + norm.eps())?.sqrt()?.recip()?;
    let y = centred.broadcast_mul(&scale)?.broadcast_mul(norm.weight())?;
    norm.bias().map_or(Ok(y.clone()), |bias| y.broadcast_add(bias))
}

impl Block {
    fn new(Config { width, heads, .. }: Config, vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            norm1: layer_norm(width, 1e-5, vb.pp("norm1"))?,
            qkv: linear(width, 3 * width, vb.pp("qkv"))?,
            out: linear(width, width, vb.pp("out"))?,
            norm2: layer_norm(width, 1e-5, vb.pp("norm2"))?,
            up: linear(width, 4 * width, vb.pp("up"))?,
            down: linear(4 * width, width, vb.pp("down"))?,
            heads,
        })
    }

    fn forward(&self, x: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let (batch, tokens, width) = x.dims3()?;
        let qkv = self.qkv.forward(&normalize(&self.norm1, x)?)?;
        let part = |index: usize| {
            qkv.narrow(2, index * width, width)?.reshape((batch, tokens, self.heads, ()))?.transpose(1, 2)?.contiguous()
        };
        let scores = (part(0)? / ((width / self.heads) as f64).sqrt())?.matmul(&part(1)?.t()?)?.broadcast_add(mask)?;
        // The shift cancels, so no gradient need flow through it.
        let odds = scores.broadcast_sub(&scores.detach().max_keepdim(D::Minus1)?)?.exp()?;
        let attended = odds.matmul(&part(2)?)?.broadcast_div(&odds.sum_keepdim(D::Minus1)?)?;
        let x = (x + self.out.forward(&attended.transpose(1, 2)?.reshape((batch, tokens, width))?)?)?;
        &x + self.down.forward(&self.up.forward(&normalize(&self.norm2, &x)?)?.gelu()?)?
    }
}

impl Gpt {
    pub fn new(config @ Config { words, tokens, width, layers, .. }: Config, vb: VarBuilder) -> Result<Self> {
        let table = |rows, name| {
            Ok::<_, candle_core::Error>(Embedding::new(
                vb.get_with_hints((rows, width), name, Init::Randn { mean: 0.0, stdev: 0.02 })?,
                width,
            ))
        };
        let mask = (0..tokens * tokens).map(|index| if index % tokens > index / tokens { -1e4f32 } else { 0.0 });
        Ok(Self {
            words: table(words, "words.weight")?,
            positions: table(tokens, "positions.weight")?,
            blocks: (0..layers).map(|index| Block::new(config, vb.pp("blocks").pp(index))).collect::<Result<_>>()?,
            norm: layer_norm(width, 1e-5, vb.pp("norm"))?,
            mask: Tensor::from_iter(mask, vb.device())?.reshape((tokens, tokens))?.to_dtype(vb.dtype())?,
        })
    }
}

/// From `[batch, tokens]` words to `[batch, tokens, words]` scores.
impl Module for Gpt {
    fn forward(&self, words: &Tensor) -> Result<Tensor> {
        let x = self.words.forward(words)?.broadcast_add(self.positions.embeddings())?;
        let x = self.blocks.iter().try_fold(x, |x, block| block.forward(&x, &self.mask))?;
        Linear::new(self.words.embeddings().clone(), None).forward(&normalize(&self.norm, &x)?)
    }
}
