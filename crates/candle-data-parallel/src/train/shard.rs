//! The part of the optimizer's state that one device holds.

use std::ops::Range;

use candle_core::{DType, Device, Tensor};
use runtime::kernel::{Scalars, arithmetic_dtype, squares_for};
use runtime::{Stream, empty, flat};

use super::context::{Setup, StepContext};
use super::decision::{Decision, Report};
use crate::error::Result;
use crate::group::Communicator;
use crate::optim::optimizer::Update;

/// A flat gradient, or none, for each trained variable.
pub(super) type Gradients = Vec<Option<Tensor>>;

/// A run of one trained variable's elements, with their state.
pub(super) struct Piece {
    pub trained: usize,
    pub elements: Range<usize>,
    pub weights: Tensor,
    /// Whether `weights` is the optimizer's own copy, and not the model's or a replica's memory.
    pub is_master_copy: bool,
    pub state: Vec<Tensor>,
}

impl Piece {
    /// It updates `shared` in place if that is given, and otherwise a master copy, which has yet to be filled.
    pub fn new(
        setup: &Setup,
        trained: usize,
        elements: Range<usize>,
        device: &Device,
        shared: Option<&Tensor>,
    ) -> Result<Self> {
        let weights = shared.map_or_else(|| empty(elements.len(), setup.variable(trained).dtype(), device), flat)?;
        Ok(Self {
            trained,
            elements,
            state: setup.optimizer.init(&weights)?,
            weights,
            is_master_copy: shared.is_none(),
        })
    }

    /// This piece's elements of a tensor shaped like its variable.
    pub fn within(&self, whole: &Tensor) -> Result<Tensor> {
        Ok(flat(whole)?.narrow(0, self.elements.start, self.elements.len())?)
    }
}

pub(super) struct Shard {
    pub device: Device,
    pub pieces: Vec<Piece>,
    /// The last step's decision and the next one's, so that a step that fails overwrites nothing.
    pub decisions: [Tensor; 2],
    /// Room for the sum of the squared gradient, and after it for the partial sums.
    squares: Tensor,
    report: Tensor,
    reports: Tensor,
    /// Stands in for a decision to apply the step unclipped.
    go_ahead: Tensor,
    /// Stands in for the fingerprint's mismatch on the ranks that do not check it.
    no_mismatch: Tensor,
}

impl Shard {
    /// `sums` are the lengths of the sums that a step may make, and `shards` is the number of shards in all.
    pub fn new(device: &Device, pieces: Vec<Piece>, sums: impl Iterator<Item = usize>, shards: usize) -> Result<Self> {
        let zeros = |shape: &[usize]| Tensor::zeros(shape, DType::F64, device);
        Ok(Self {
            device: device.clone(),
            pieces,
            decisions: [zeros(&[Decision::LEN])?, zeros(&[Decision::LEN])?],
            squares: zeros(&[1 + sums.map(squares_for).sum::<usize>()])?,
            report: zeros(&[Report::LEN])?,
            reports: zeros(&[shards, Report::LEN])?,
            go_ahead: Tensor::new(&[1f64, 1.], device)?,
            no_mismatch: Tensor::zeros(1, DType::I64, device)?,
        })
    }

    /// A shard with one piece for each trained variable. It updates the tensor that `home` gives for the
    /// variable's index, if that has the variable's type, and otherwise a master copy.
    pub fn whole<'a>(
        setup: &Setup,
        device: &Device,
        home: impl Fn(usize) -> &'a Tensor,
        shards: usize,
    ) -> Result<Self> {
        let piece = |(trained, variable): (usize, &Tensor)| {
            let shared = Some(home(trained)).filter(|home| home.dtype() == variable.dtype());
            Piece::new(setup, trained, 0..variable.elem_count(), device, shared)
        };
        let pieces = setup.variables().enumerate().map(piece).collect::<Result<_>>()?;
        Self::new(device, pieces, setup.variables().map(|variable| variable.elem_count()), shards)
    }

    /// Sums `terms` into `target`. `squares` counts the partial norms that this step has made.
    pub fn sum(
        &self,
        stream: &Stream,
        target: &Tensor,
        terms: &[Tensor],
        scale: f64,
        squares: &mut usize,
    ) -> Result<()> {
        let free = self.squares.narrow(0, 1 + *squares, self.squares.elem_count() - 1 - *squares)?;
        *squares += stream.sum(target, terms, scale, Some(&free))?;
        Ok(())
    }

    /// For a [`whole`](Self::whole) shard: the sums of the gradients of `ranks`, which are all in its memory.
    pub fn sum_whole(&self, ranks: &[Gradients], scale: f64, squares: &mut usize) -> Result<Gradients> {
        let stream = Stream::main(&self.device)?;
        let sum = |piece: &Piece| {
            let terms: Vec<Tensor> = ranks.iter().filter_map(|gradients| gradients[piece.trained].clone()).collect();
            let Some(first) = terms.first() else { return Ok(None) };
            let dtype = arithmetic_dtype(piece.weights.dtype());
            let total = if first.dtype() == dtype { first.clone() } else { empty(first.shape(), dtype, &self.device)? };
            self.sum(&stream, &total, &terms, scale, squares).map(|()| Some(total))
        };
        self.pieces.iter().map(sum).collect()
    }

    /// Queues the step's decision on `stream`, from this shard's `squares` partial norms and those of the other
    /// members, who all decide alike. With `norm_is_local`, each clips by its own norm.
    pub fn decide(
        &self,
        step: &StepContext,
        communicator: &Communicator,
        stream: &Stream,
        squares: usize,
        norm_is_local: bool,
    ) -> Result<()> {
        let replication = &step.setup.replication;
        let mismatch = match communicator.rank {
            0 => replication.fingerprint.compare(&replication.parameters)?,
            _ => self.no_mismatch.clone(),
        };
        stream.wait(&Stream::main(&self.device)?.record()?)?;
        let total = self.squares.narrow(0, 0, 1)?;
        stream.total(&total, &self.squares.narrow(0, 1, squares)?)?;
        stream.evaluate::<Report>(&self.report, Scalars { host: &[], device: &[&total, &mismatch] })?;
        communicator.all_gather(("the gradient's norm", 0), stream, &self.report, &self.reports)?;
        let has_gradient = squares > 0 || !norm_is_local;
        let host = [step.setup.max_norm.unwrap_or(f64::INFINITY), f64::from(norm_is_local), f64::from(has_gradient)];
        let device = [&self.decisions[step.parity], &self.report, &flat(&self.reports)?];
        Ok(stream.evaluate::<Decision>(self.decision(step), Scalars { host: &host, device: &device })?)
    }

    pub fn decision(&self, step: &StepContext) -> &Tensor {
        &self.decisions[1 - step.parity]
    }

    /// Updates a piece and its state, or only writes its new weights to `proposal`.
    pub fn update(
        &self,
        step: &StepContext,
        stream: &Stream,
        piece: &Piece,
        gradient: &Tensor,
        proposal: Option<&Tensor>,
    ) -> Result<()> {
        let trained = &step.setup.trained[piece.trained];
        // Without clipping, a proposal need not wait for the decision: the commit drops it if that says no.
        let is_speculative = proposal.is_some() && step.setup.max_norm.is_none();
        step.setup.optimizer.update(&Update {
            weight: &piece.weights,
            gradient,
            state: &piece.state,
            learning_rate: step.learning_rate * trained.lr_scale,
            decays: trained.decays,
            proposal,
            decision: &if is_speculative { &self.go_ahead } else { self.decision(step) }.narrow(0, 0, 2)?,
            applied: &self.decisions[step.parity].narrow(0, Decision::APPLIED, 1)?,
            stream,
        })
    }
}
