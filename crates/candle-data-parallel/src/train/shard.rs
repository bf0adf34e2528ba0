//! The part of the optimizer's state that one device holds.

use std::collections::HashMap;
use std::ops::Range;

use candle_core::{DType, Device, Tensor};
use parking_lot::Mutex;
use runtime::kernel::{Scalars, arithmetic_dtype, blocks_in};
use runtime::{Offloaded, Readback, Route, Stream, copy_into, flat, transfer};

use super::context::{Setup, StepContext, Trained};
use super::counts::MissedSteps;
use super::decision::{Decision, Report};
use crate::error::Result;
use crate::group::Communicator;
use crate::optim::fused::{Update, Updates};

/// A flat gradient, or none, for each trained variable.
pub(super) type Gradients = Vec<Option<Tensor>>;

/// A run of one trained variable's elements, with their state.
pub(super) struct Piece {
    pub trained: usize,
    pub elements: Range<usize>,
    /// In full precision, even if the variable has 16 bits.
    pub weights: Tensor,
    /// Whether `weights` is the optimizer's own copy, and not the model's memory, a replica's, or a sharded weight's.
    pub is_master_copy: bool,
    /// Flat for a fused rule. Any other rule chooses its shapes.
    pub state: Vec<Tensor>,
    /// Under `offload`, the memory of the state and of a master copy.
    offloaded: Offloaded,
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
        let weights = match shared {
            Some(shared) => flat(shared)?,
            None => Tensor::zeros(elements.len(), arithmetic_dtype(setup.variable(trained).dtype()), device)?,
        };
        let state = if setup.needs_whole(trained) { Vec::new() } else { setup.rule(trained).init(&weights)? };
        let is_master_copy = shared.is_none();
        let mut piece =
            Self { trained, elements, state: Vec::new(), weights, is_master_copy, offloaded: Offloaded::default() };
        if setup.offloads && is_master_copy {
            piece.offloaded.take(&mut piece.weights)?;
        }
        piece.with_state(setup, state)
    }

    /// Gives it its rule's first `state`.
    pub fn with_state(mut self, setup: &Setup, state: Vec<Tensor>) -> Result<Self> {
        self.state = state;
        if setup.offloads {
            self.state.iter_mut().try_for_each(|tensor| self.offloaded.take(tensor))?;
        }
        Ok(self)
    }

    /// This piece's elements of a tensor shaped like its variable.
    pub fn within(&self, whole: &Tensor) -> Result<Tensor> {
        Ok(flat(whole)?.narrow(0, self.elements.start, self.elements.len())?)
    }

    /// An update of the piece in place.
    pub fn update(&self, gradient: &Tensor) -> Update {
        let state = self.state.clone();
        Update {
            weight: self.weights.clone(),
            gradient: gradient.clone(),
            state,
            proposal: None,
            mirror: None,
            digests: None,
        }
    }
}

/// Makes the flat `master` equal to `values`. If those have fewer bits, an element that rounds to its value stays.
/// A repair starts from the master copies, so they never cross a peer link.
pub(super) fn fill_master(master: &Tensor, values: &Tensor) -> Result<()> {
    if master.dtype() == values.dtype() {
        return Ok(copy_into(master, values, Route::Host)?);
    }
    let values = transfer(values, master.device(), Route::Host)?;
    let _context = runtime::bind(master.device());
    let is_unchanged = master.to_dtype(values.dtype())?.eq(&values)?;
    Ok(copy_into(master, &is_unchanged.where_cond(master, &values.to_dtype(master.dtype())?)?, Route::Host)?)
}

/// Where a step left each variable's sums of squares in a shard.
#[derive(Default)]
pub(super) struct Norms {
    /// Each with the trained variable that it is of.
    pub sums: Vec<(usize, Tensor)>,
    /// What the gradients had yet to be multiplied by.
    pub scale: f64,
}

/// The norm of each trained variable's gradient, from the sums of every shard. The devices must be idle.
pub(super) fn gradient_norms<'a>(setup: &Setup, shards: impl IntoIterator<Item = &'a Norms>) -> Result<Vec<f64>> {
    let mut squares = vec![0.0; setup.trained.len()];
    for Norms { sums, scale } in shards {
        for (trained, sums) in sums {
            let sum: f64 = transfer(sums, &Device::Cpu, Route::Direct)?.to_vec1::<f64>()?.iter().sum();
            squares[*trained] += sum * scale * scale;
        }
    }
    Ok(squares.into_iter().map(f64::sqrt).collect())
}

pub(super) struct Shard {
    pub device: Device,
    pub pieces: Vec<Piece>,
    /// The last step's decision and the next one's, so that a step that fails overwrites nothing.
    pub decisions: [Tensor; 2],
    /// The last decision on its way to the host, if a rule needs the count of steps there.
    pub last_decision: Mutex<Option<Readback>>,
    pub missed: Mutex<MissedSteps>,
    /// By the step's parity: room for the sum of the squared gradient, and after it for the partial sums.
    squares: [Tensor; 2],
    /// The flags that a damaged copy raises: one for gradients, and then one for weights by the step's parity.
    pub mismatches: [Tensor; 3],
    pub report: Tensor,
    reports: Tensor,
    /// Stands in for a decision to apply the step unclipped.
    go_ahead: Tensor,
    /// Stands in for the fingerprint's mismatch on the ranks that do not check it.
    no_mismatch: Tensor,
}

impl Shard {
    /// `gradients` are the lengths of those that a step may have here, and `shards` is the number of shards in all.
    pub fn new(
        device: &Device,
        pieces: Vec<Piece>,
        gradients: impl Iterator<Item = usize>,
        shards: usize,
    ) -> Result<Self> {
        let zeros = |len: usize| Tensor::zeros(len, DType::F64, device);
        let squares = 1 + gradients.map(blocks_in).sum::<usize>();
        Ok(Self {
            device: device.clone(),
            pieces,
            decisions: [zeros(Decision::LEN)?, zeros(Decision::LEN)?],
            last_decision: Mutex::default(),
            missed: Mutex::default(),
            squares: [zeros(squares)?, zeros(squares)?],
            mismatches: [zeros(1)?, zeros(1)?, zeros(1)?],
            report: zeros(Report::LEN)?,
            reports: zeros(shards * Report::LEN)?.reshape((shards, ()))?,
            go_ahead: Tensor::new(&[1f64, 1.], device)?,
            no_mismatch: zeros(1)?,
        })
    }

    /// Queues the step's decision on `stream`, from this shard's `gradients` of trained variables, times `scale`, and
    /// those of the other members, who all decide alike. With `norm_is_local`, each clips by its own norm.
    pub fn decide(
        &self,
        step: &StepContext,
        communicator: &Communicator,
        stream: &Stream,
        gradients: &[(usize, Tensor)],
        scale: f64,
        norm_is_local: bool,
    ) -> Result<Norms> {
        let setup = &*step.setup;
        let has_changed = match communicator.rank {
            0 => setup.digests.compare(&setup.replication.parameters, setup.whole_parameters())?,
            _ => self.no_mismatch.clone(),
        };
        stream.wait(&Stream::main(&self.device)?.record()?)?;
        let squares = &self.squares[step.parity];
        let mut norms = Norms { sums: Vec::new(), scale };
        let mut runs = Vec::new();
        let mut end = 1;
        for (trained, gradient) in gradients {
            let sums = squares.narrow(0, end, blocks_in(gradient.elem_count()))?;
            end += sums.elem_count();
            norms.sums.push((*trained, sums.clone()));
            runs.push((gradient.clone(), sums));
        }
        stream.squares(&runs)?;
        let total = squares.narrow(0, 0, 1)?;
        stream.total(&total, &squares.narrow(0, 1, end - 1)?)?;
        let device = [&total, &has_changed, &self.mismatches[0], self.mismatch_of_used_weights(step), &self.report];
        stream.evaluate::<Report>(&self.report, Scalars { host: &[scale], device: &device })?;
        communicator.all_gather(("the gradient's norm", 0), stream, &self.report, &self.reports)?;

        let host = [setup.max_norm.unwrap_or(f64::INFINITY), f64::from(norm_is_local), scale];
        let device = [&self.decisions[step.parity], &self.report, &flat(&self.reports)?];
        stream.evaluate::<Decision>(self.decision(step), Scalars { host: &host, device: &device })?;
        Ok(norms)
    }

    /// The flag of the weights that this step computes with, which the last one sent, or this one gathers.
    pub fn mismatch_of_used_weights(&self, step: &StepContext) -> &Tensor {
        &self.mismatches[2 - step.parity]
    }

    pub fn decision(&self, step: &StepContext) -> &Tensor {
        &self.decisions[1 - step.parity]
    }

    /// Runs fused rules on pieces of these trained variables, with one launch for all that share their settings.
    pub fn update(&self, step: &StepContext, stream: &Stream, mut updates: Vec<(usize, Update)>) -> Result<()> {
        let setup = &*step.setup;
        let missed = updates.iter().map(|(trained, _)| Ok((*trained, self.missed.lock().of(*trained)?)));
        let missed = missed.collect::<Result<HashMap<_, _>>>()?;
        let settings = |trained: usize| {
            let Trained { rule, decays, .. } = setup.trained[trained];
            (rule, decays, step.learning_rates[trained].to_bits(), missed[&trained])
        };
        updates.sort_by_key(|(trained, _)| settings(*trained));
        let (variables, mut rest): (Vec<usize>, Vec<Update>) = updates.into_iter().unzip();
        for group in variables.chunk_by(|&one, &other| settings(one) == settings(other)) {
            let list: Vec<Update> = rest.drain(..group.len()).collect();
            // Without clipping, a proposal need not wait for the decision: the commit drops it if that says no.
            let is_speculative = list[0].proposal.is_some() && setup.max_norm.is_none();
            let updates = Updates {
                list: &list,
                learning_rate: step.learning_rates[group[0]],
                missed: missed[&group[0]],
                decays: setup.trained[group[0]].decays,
                decision: &if is_speculative { &self.go_ahead } else { self.decision(step) }.narrow(0, 0, 2)?,
                applied: &self.decisions[step.parity].narrow(0, Decision::APPLIED, 1)?,
                stream,
            };
            setup.rule(group[0]).fused().map(|rule| rule.apply(&updates)).transpose()?;
        }
        Ok(())
    }
}
