//! The ways to share a step among devices: where gradients are summed, and who holds the optimizer's state.

mod diloco;
mod shared;
mod zero1;

use std::sync::Arc;

use candle_core::Tensor;
use parking_lot::Mutex;

pub use self::diloco::DiLoCo;
use super::commit::Proposal;
use super::context::{Setup, StepContext};
use super::shard::{Gradients, Shard};
use super::status::Status;
use crate::collective::Schedule;
use crate::error::Result;
use crate::group::{Communicator, DeviceGroup, GroupGuard};

pub(super) trait Strategy: Send + Sync {
    /// The optimizer's state, on ranks 0, 1 and so on. Each of these ranks takes part in every step.
    fn shards(&self) -> &[Shard];

    /// Runs on each rank's thread before its first forward of a step.
    fn prepare(&self, _rank: usize) -> Result<()> {
        Ok(())
    }

    /// Starts one rank's side of a step, just before its last backward. `schedule` lists the gradients that
    /// the rank will put, and their sum is to be multiplied by `scale`.
    fn reduce(
        self: Arc<Self>,
        step: Arc<StepContext>,
        communicator: &Communicator,
        schedule: &Schedule,
        scale: f64,
    ) -> Result<Box<dyn Reduction>>;

    /// Applies the step to one rank's shard and replica, and to the model, on that rank's thread.
    fn commit(&self, step: &StepContext, rank: usize, proposal: &Proposal) -> Result<()>;

    /// The progress of the round, if each device trains on its own rows and a step leaves the model alone.
    fn round(&self) -> Option<&Mutex<Round>> {
        None
    }

    /// Does any work that is due between two steps. If this fails, it must stay due.
    fn between_steps(&self, _: &GroupGuard<'_>, _: &Setup, _: &Status) -> Result<()> {
        Ok(())
    }

    /// Tensors of its own that a checkpoint holds, with their names there.
    fn state(&self) -> Vec<(String, Tensor)> {
        Vec::new()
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
    /// Takes over the flat gradient of a scheduled variable. `None` if backward gave it none after all.
    fn put(&mut self, trained: usize, gradient: Option<Tensor>) -> Result<()>;

    /// What to commit, if this rank has a shard.
    fn finish(self: Box<Self>) -> Result<Option<Proposal>>;
}

/// The steps since the devices last had the same weights.
#[derive(Clone)]
pub(super) struct Round {
    pub steps: usize,
    /// Whether each device has had rows in them.
    pub has_worked: Vec<bool>,
}

impl Round {
    pub fn restart(&mut self) {
        self.steps = 0;
        self.has_worked.fill(false);
    }
}

/// Which replicas need their own copy of the trained variables, where they could share the model's memory.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Copies {
    None,
    /// A copy has gradient hooks, so its gradients can travel during backward. The strategy works without.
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
    pub fn synchronous(group: &DeviceGroup, always_shards: bool) -> Self {
        let is_sharded = group.devices.len() > 1 && (group.primary().is_cuda() || always_shards);
        if is_sharded {
            Self { copies: Copies::Preferred, start: Box::new(zero1::Zero1::start) }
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
