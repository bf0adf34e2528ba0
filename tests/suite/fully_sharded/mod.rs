//! `DataParallel::fully_sharded`. The reference is the ordinary trainer, from the same file.

mod checkpoints;
mod equivalence;
mod machines;
mod refusals;
mod weights;

use nn::{Activation, FeedForward, JoinedLinear, Linear, Pretrained};
use tempfile::NamedTempFile;

use crate::faults::Fault;
use crate::support::*;

pub const WORDS: usize = 11;

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub width: usize,
    pub blocks: usize,
    pub is_tied: bool,
    pub recomputes: bool,
    /// Whether a row's first word picks one of two layers, so that replicas take different branches.
    pub has_experts: bool,
    pub fuses_loss: bool,
}

pub const PLAN: Plan =
    Plan { width: 6, blocks: 2, is_tied: true, recomputes: false, has_experts: false, fuses_loss: true };

struct Block {
    pair: JoinedLinear,
    norm: nn::RmsNorm,
    feed_forward: FeedForward,
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Candle<Tensor> {
        let pair = self.pair.forward(x)?.chunk(2, 2)?;
        let x = (x + (pair[0].tanh()? * &pair[1])?)?;
        &x + self.feed_forward.forward(&self.norm.forward(&x)?)?
    }
}

pub struct Net {
    plan: Plan,
    embedding: nn::Embedding,
    blocks: Vec<Recompute<Block>>,
    experts: Vec<Linear>,
    head: Linear,
}

impl Net {
    fn new(plan: Plan, vb: VarBuilder) -> Candle<Self> {
        let Plan { width, .. } = plan;
        let block = |vb: VarBuilder| {
            let linear = |inputs, outputs, name| nn::linear_b(inputs, outputs, name != "up", vb.pp(name));
            Ok(Recompute::new(Block {
                pair: JoinedLinear::new([("a", linear(width, width, "a")?), ("b", linear(width, width, "b")?)]),
                norm: nn::rms_norm(width, 0.5, vb.pp("norm"))?,
                feed_forward: FeedForward::gated(
                    linear(width, 5, "gate")?,
                    linear(width, 5, "up")?,
                    Activation::Silu,
                    linear(5, width, "down")?,
                ),
            }))
        };
        let embedding = nn::embedding(WORDS, width, vb.pp("embedding"))?;
        let experts =
            (0..if plan.has_experts { 2 } else { 0 }).map(|n| nn::linear(width, width, vb.pp("experts").pp(n)));
        Ok(Self {
            plan,
            blocks: (0..plan.blocks).map(|n| block(vb.pp("blocks").pp(n))).collect::<Candle<_>>()?,
            experts: experts.collect::<Candle<_>>()?,
            head: match plan.is_tied {
                true => Linear::new(embedding.embeddings().clone(), None),
                false => nn::linear(width, WORDS, vb.pp("head"))?,
            },
            embedding,
        })
    }

    fn hidden(&self, words: &Tensor, fault: Option<(Fault, usize)>) -> Candle<Tensor> {
        let mut x = self.embedding.forward(words)?;
        for block in &self.blocks {
            x = if self.plan.recomputes { block.forward(&x) } else { block.layer().forward(&x) }?;
        }
        let x = fault.map_or(Ok(x.clone()), |(fault, on)| fault.strike(on, &x))?;
        if self.experts.is_empty() {
            return Ok(x);
        }
        let rows = words.to_vec2::<u32>()?;
        let routed = |row: usize| self.experts[rows[row][0] as usize % 2].forward(&x.narrow(0, row, 1)?);
        Tensor::cat(&(0..rows.len()).map(routed).collect::<Candle<Vec<_>>>()?, 0)
    }

    pub fn scores(&self, words: Tensor) -> Candle<Tensor> {
        self.head.forward(&self.hidden(&words, None)?)
    }

    pub fn loss(&self, words: Tensor) -> Candle<Tensor> {
        self.faulty_loss(words, None)
    }

    pub fn faulty_loss(&self, words: Tensor, fault: Option<(Fault, usize)>) -> Candle<Tensor> {
        let hidden = self.hidden(&words, fault)?;
        let targets = words.roll(1, 1)?.contiguous()?;
        if self.plan.fuses_loss {
            return nn::loss::linear_cross_entropy(&hidden, &self.head, &targets);
        }
        nn::loss::cross_entropy(&self.head.forward(&hidden)?.flatten_to(1)?, &targets.flatten_all()?)
    }
}

pub type Wrapped = DataParallel<Built<Net>>;

/// A file with a net's first weights.
pub struct Source {
    plan: Plan,
    pub file: NamedTempFile,
}

impl Source {
    pub fn of(plan: Plan, stored: DType) -> Result<Self> {
        let vars = VarMap::new();
        Net::new(plan, seeded::var_builder(&vars, 1, stored, &Device::Cpu))?;
        let file = NamedTempFile::new()?;
        vars.save(&file)?;
        Ok(Self { plan, file })
    }

    pub fn open(&self, dtype: DType) -> Result<Pretrained> {
        Ok(Pretrained::open(&self.file, dtype, &primary())?)
    }

    pub fn wrap(&self, weights: &Pretrained, devices: Vec<Device>, is_sharded: bool) -> Result<Wrapped> {
        let plan = self.plan;
        let build = move |vb| Net::new(plan, vb);
        Ok(match is_sharded {
            true => DataParallel::fully_sharded(weights, devices, 0, build)?,
            false => DataParallel::from_builder(weights.builder(), devices, 0, build)?,
        })
    }

    pub fn start(&self, devices: usize, is_sharded: bool) -> Result<(Wrapped, Pretrained)> {
        let weights = self.open(DType::F32)?;
        Ok((self.wrap(&weights, team(devices), is_sharded)?, weights))
    }
}

pub fn words(seed: usize, rows: usize) -> Tensor {
    seeded::indices(seed as u64, (rows, 3), WORDS).unwrap()
}

/// The present value of everything that trains.
pub fn trained(weights: &Pretrained) -> Named {
    let names: Vec<String> = weights.vars().data().lock().unwrap().keys().cloned().collect();
    names.into_iter().map(|name| (name.clone(), values(&weights.tensor(&name).unwrap()))).collect()
}

pub fn train(trainer: &mut Trainer<Built<Net>>, until: usize) -> Result<()> {
    for step in trainer.steps()..until {
        trainer.step(words(step, 7), |net, words| net.loss(words))?;
    }
    Ok(())
}
