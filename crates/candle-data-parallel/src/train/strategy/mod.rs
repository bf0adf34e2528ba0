//! The ways to share a step among devices: where gradients are summed, and who holds the optimizer's state.

mod diloco;
mod shared;
mod unsharded;
mod zero1;

use std::collections::BTreeSet;
use std::sync::Arc;

use candle_core::Tensor;

pub use self::diloco::DiLoCo;
use super::commit::Proposal;
use super::context::{Setup, StepContext};
use super::shard::{Gradients, Shard};
use super::status::Status;
use super::stored::{Fields, Saved};
use crate::collective::GradientOrder;
use crate::error::Result;
use crate::group::{BatchScope, Communicator, GroupGuard};
use crate::replicate::Replication;

pub(super) trait Strategy: Send + Sync {
    /// The optimizer's state, on ranks 0, 1 and so on. Each of these ranks takes part in every step.
    fn shards(&self) -> &[Shard];

    /// Whether the replicas' rows are one batch, or each trains on its own.
    fn scope(&self) -> BatchScope {
        BatchScope::Shared
    }

    /// Runs on each rank's thread before its first forward of a step.
    fn prepare(&self, _rank: usize) -> Result<()> {
        Ok(())
    }

    /// Starts one rank's side of a step, just before its last backward. `order` lists the gradients that
    /// the rank will put, and their sum is to be multiplied by `scale`.
    fn reduce(
        self: Arc<Self>,
        step: Arc<StepContext>,
        communicator: &Communicator,
        order: &GradientOrder,
        scale: f64,
    ) -> Result<Box<dyn Reduction>>;

    /// Applies the step to one rank's shard and replica, and to the model, on that rank's thread.
    fn commit(&self, step: &StepContext, rank: usize, proposal: &Proposal) -> Result<()>;

    /// Records a step that every rank has committed, in which the `active` ones had rows.
    fn committed(&self, setup: &Setup, _active: &BTreeSet<usize>) {
        let parameters = &setup.replication.parameters;
        parameters.changed(setup.trained_parameters());
        let versions = parameters.versions();
        for weights in &setup.weights[..self.shards().len()] {
            weights.caught_up(&versions, setup.trained_parameters());
        }
    }

    /// Goes on from the model's weights, which are new.
    fn restart(&self) {}

    /// The weights of a trained variable that the shards start from, when the model's have changed.
    fn source(&self, setup: &Setup, trained: usize) -> Result<Tensor> {
        Ok(setup.variable(trained).clone())
    }

    /// Brings the model up to date with the replicas, if it lags behind them.
    fn flush(&self, _: &GroupGuard<'_>, _: &Setup, _: &Status) -> Result<()> {
        Ok(())
    }

    /// The same strategy with empty shards, if these frozen variables need another layout to cost nothing.
    fn regrouped(&self, _: &GroupGuard<'_>, _: &Setup, _is_frozen: &[bool]) -> Result<Option<Arc<dyn Strategy>>> {
        Ok(None)
    }

    /// Does any work that is due between two steps. If this fails, it must stay due.
    fn between_steps(&self, _: &GroupGuard<'_>, _: &Setup, _: &Status) -> Result<()> {
        Ok(())
    }

    /// Tensors of its own that a checkpoint holds, with their names there.
    fn state(&self) -> &[(String, Tensor)] {
        &[]
    }

    /// What else of its own a checkpoint holds.
    fn fields(&self) -> Fields {
        Vec::new()
    }

    /// How many shards a checkpoint holds apart. At 0, they are the parts of one.
    fn islands(&self) -> usize {
        0
    }

    /// Fits a checkpoint from other devices to these.
    fn fit(&self, _: &Setup, _: &mut Saved) -> Result<()> {
        Ok(())
    }

    /// Goes on from a checkpoint that the model and the shards have taken.
    fn resume(&self, _: &Setup, _: &Saved) -> Result<()> {
        Ok(())
    }

    /// Call after a wait for the devices. Fails if something that was on its way never arrived.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Undoes the damage of a lost copy, while the devices are idle.
    fn repair(&self, _: &Setup) -> Result<()> {
        Ok(())
    }
}

/// Takes one rank's gradients as backward produces them. It must not write to weights or optimizer state.
pub(super) trait Reduction {
    /// Takes over the flat gradient of an announced variable. `None` if backward gave it none after all. For a sharded
    /// weight, it is this rank's part of the sum over all ranks, and must not be overwritten.
    fn put(&mut self, trained: usize, gradient: Option<Tensor>) -> Result<()>;

    /// What to commit, if this rank has a shard.
    fn finish(self: Box<Self>) -> Result<Option<Proposal>>;
}

/// Which replicas need their own copy of the trained variables, where they could share the model's memory.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Copies {
    None,
    /// The strategy works without, but copies rehearse what it does on GPUs.
    Preferred,
    Required,
}

type Start = Box<dyn FnOnce(&GroupGuard<'_>, &Setup) -> Result<Arc<dyn Strategy>> + Send + Sync>;

/// A strategy before its trainer is built.
pub(super) struct Choice {
    pub copies: Copies,
    pub start: Start,
}

impl Choice {
    /// Synchronous training. Replicas that share one memory also share one optimizer, unless it `always_shards`.
    /// A fully sharded model's parts are shards even on one device.
    pub fn synchronous(replication: &Replication, always_shards: bool) -> Self {
        let group = &replication.group;
        let is_sharded = group.devices.len() > 1 && (group.primary().is_cuda() || always_shards);
        if is_sharded || replication.publisher.is_some() {
            Self {
                copies: if group.primary().is_cpu() { Copies::Preferred } else { Copies::None },
                start: Box::new(zero1::Zero1::start),
            }
        } else {
            Self { copies: Copies::None, start: Box::new(|_, setup| shared::Shared::start(setup)) }
        }
    }
}

/// A reduction that only collects gradients during backward, and then calls `finish` with them.
fn after_backward(
    setup: &Setup,
    finish: impl FnOnce(Gradients) -> Result<Option<Proposal>> + 'static,
) -> Box<dyn Reduction> {
    struct AfterBackward<F>(Gradients, F);
    impl<F: FnOnce(Gradients) -> Result<Option<Proposal>>> Reduction for AfterBackward<F> {
        fn put(&mut self, trained: usize, gradient: Option<Tensor>) -> Result<()> {
            self.0[trained] = gradient;
            Ok(())
        }

        fn finish(self: Box<Self>) -> Result<Option<Proposal>> {
            self.1(self.0)
        }
    }
    Box::new(AfterBackward(vec![None; setup.trained.len()], finish))
}
