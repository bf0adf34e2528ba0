//! Adds up the gradients of micro-batches, and of the batches that `accumulate` ran.

use std::collections::BTreeSet;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use runtime::kernel::{Formula, Map, Operand, Real, Run, Scalars, arithmetic_dtype, blocks_in};
use runtime::{Stream, empty, flat};

use super::commit::Proposal;
use super::loss::Normalizer;
use super::shard::Gradients;
use super::strategy::Reduction;
use crate::backward::Pass;
use crate::collective::GradientOrder;
use crate::error::Result;
use crate::fully_sharded::ReduceScatter;
use crate::gather::Weigher;
use crate::replicate::Buffers;

/// What one rank has kept of earlier batches.
#[derive(Clone)]
pub(super) struct Kept {
    pub sums: Gradients,
    pub normalizer: Normalizer,
    pub weigher: Weigher,
    /// What the sums are multiplied by.
    pub loss_scale: f64,
    /// Known only under loss scaling.
    pub has_overflowed: bool,
}

impl Kept {
    pub fn nothing(trained: usize) -> Self {
        Self {
            sums: vec![None; trained],
            normalizer: Normalizer::default(),
            weigher: Weigher::default(),
            loss_scale: 1.0,
            has_overflowed: false,
        }
    }
}

/// The batches that wait for the next step. Nothing here changes in place, so a step that fails leaves them whole.
#[derive(Clone, Default)]
pub(super) struct Accumulated {
    /// The rounds of micro-batches that they took.
    pub rounds: usize,
    /// By rank.
    pub kept: Vec<Kept>,
    /// Each micro-batch's loss, with what that is a mean over.
    pub losses: Vec<(Tensor, Option<f64>)>,
    /// Whether any of those weights is the user's own.
    pub has_given_weight: bool,
    pub buffers: Vec<Arc<Buffers>>,
    /// The ranks that had rows.
    pub active: BTreeSet<usize>,
    /// The trained variables that got a gradient.
    pub used: BTreeSet<usize>,
}

struct Add;

impl Formula for Add {
    fn evaluate<A: Real>(_: &[A], _: &[A]) -> Vec<A> {
        Vec::new()
    }
}

impl Map<2> for Add {
    #[inline(always)]
    fn apply<A: Real>(_: &[A], [earlier, gradient]: [A; 2]) -> [A; 2] {
        [earlier + gradient, gradient]
    }
}

/// The sum of two flat tensors in full precision, in new memory and in one pass.
fn wide_sum(earlier: Tensor, gradient: Tensor) -> Result<Tensor> {
    let sum = empty(earlier.shape(), arithmetic_dtype(gradient.dtype()), earlier.device())?;
    let stream = Stream::main(sum.device())?;
    if earlier.dtype() == gradient.dtype() {
        stream.sum(&sum, &[earlier, gradient], 1.0)?;
        return Ok(sum);
    }
    let run =
        Run::of([Operand { source: earlier, target: Some(sum.clone()) }, Operand { source: gradient, target: None }]);
    stream.map::<Add, 2>(&[run], Scalars { host: &[], device: &[] })?;
    Ok(sum)
}

/// Adds up one replica's gradients, and passes them on during the last backward of a step.
pub(super) struct Accumulator<'a> {
    /// For a sharded weight: this rank's part of the sum over all ranks.
    pub sums: Gradients,
    /// For a fully sharded model, whose gradients travel in every backward.
    pub reduce_scatter: Option<ReduceScatter<'a>>,
    pub reduction: Option<Box<dyn Reduction>>,
    /// The trained variables that have had a gradient.
    pub used: Vec<usize>,
}

impl Accumulator<'_> {
    /// Runs one micro-batch's backward.
    pub fn add(&mut self, pass: Pass) -> Result<()> {
        self.reduce_scatter.as_mut().map(|sharded| sharded.begin_round(&pass.order)).transpose()?;
        pass.run(false, |trained, gradient| {
            self.used.extend(gradient.as_ref().map(|_| trained));
            let gradient = gradient.as_ref().map(flat).transpose()?;
            match &mut self.reduce_scatter {
                Some(sharded) if sharded.is_sharded(trained) => sharded.put(trained, gradient, &mut self.sums),
                _ => self.put(trained, gradient),
            }
        })?;
        self.reduce_scatter.as_mut().map_or(Ok(()), |sharded| sharded.end_round(&mut self.sums))
    }

    fn put(&mut self, trained: usize, gradient: Option<Tensor>) -> Result<()> {
        let is_sharded = self.reduce_scatter.as_ref().is_some_and(|sharded| sharded.is_sharded(trained));
        let total = match (self.sums[trained].take(), gradient) {
            (earlier, _) if is_sharded => earlier,
            (Some(earlier), Some(gradient)) => Some(wide_sum(earlier, gradient)?),
            // A reduction may overwrite what it is given.
            (Some(earlier), None) => Some(earlier.force_contiguous()?),
            (None, gradient) => gradient,
        };
        match &mut self.reduction {
            Some(reduction) => reduction.put(trained, total)?,
            None => self.sums[trained] = total,
        }
        Ok(())
    }

    pub fn scale(&mut self, factor: f64) -> Result<()> {
        for sum in self.sums.iter_mut().flatten().filter(|_| factor != 1.0) {
            *sum = (sum.to_dtype(arithmetic_dtype(sum.dtype()))? * factor)?;
        }
        Ok(())
    }

    /// It waits for the device.
    pub fn is_finite(&self, device: &Device) -> Result<bool> {
        let sums = self.sums.iter().flatten();
        let squares = empty(sums.clone().map(|sum| blocks_in(sum.elem_count())).sum::<usize>(), DType::F64, device)?;
        let mut runs = Vec::new();
        let mut start = 0;
        for sum in sums {
            runs.push((sum.clone(), squares.narrow(0, start, blocks_in(sum.elem_count()))?));
            start += blocks_in(sum.elem_count());
        }
        Stream::main(device)?.squares(&runs)?;
        Ok(squares.to_vec1::<f64>()?.iter().all(|sum| sum.is_finite()))
    }

    /// The order of the last micro-batch, followed by the variables that only earlier ones used.
    pub fn order(&self, last: &GradientOrder) -> GradientOrder {
        let mut is_left: Vec<bool> = self.sums.iter().map(Option::is_some).collect();
        last.items.iter().for_each(|&trained| is_left[trained] = false);
        let earlier = (0..is_left.len()).filter(|&trained| is_left[trained]);
        GradientOrder {
            items: last.items.iter().copied().chain(earlier).collect(),
            collectives: last.collectives.clone(),
        }
    }

    pub fn finish(mut self) -> Result<Option<Proposal>> {
        for trained in 0..self.sums.len() {
            if self.sums[trained].is_some() {
                self.put(trained, None)?;
            }
        }
        self.reduction.map_or(Ok(None), Reduction::finish)
    }
}
