//! The trainer: loss, backward and the optimizer stay on the devices.
//!
//! A step first does everything that can fail, without writing to weights or optimizer state, and
//! then commits. A [`Strategy`] says where gradients are summed and where the optimizer runs.

mod builder;
mod checkpoint;
mod commit;
mod context;
mod decision;
mod loss;
mod replica;
mod shard;
mod status;
mod step;
mod strategy;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use candle_core::Tensor;
use runtime::copy_into;

pub use self::builder::TrainerBuilder;
use self::context::Setup;
use self::decision::Decision;
pub use self::loss::Loss;
pub(crate) use self::loss::check_loss;
use self::status::Status;
pub use self::strategy::DiLoCo;
use self::strategy::Strategy;
use crate::error::{Result, invalid};
use crate::group::GroupGuard;
use crate::replicate::{Freshness, Instance, LastingReplicas};
use crate::{Gather, Replicate, Scatter};

/// The part of a trainer that does not depend on the model's type.
struct State {
    setup: Arc<Setup>,
    strategy: Arc<dyn Strategy>,
    learning_rate: f64,
    /// Every tensor that a checkpoint holds as it is, under each of its names.
    named: Vec<(String, Tensor)>,
    /// Variables of `vars` that are not in the model.
    strays: Vec<String>,
    /// The parameters' versions when the shards last had their values.
    versions: Vec<u64>,
    status: Status,
}

/// Trains a wrapped model with a fused optimizer, without gathering outputs or gradients. It comes
/// from [`DataParallel::trainer`](crate::DataParallel::trainer), and shares the wrapper's replicas.
///
/// ```
/// use candle_core::{Device, Tensor, Var};
/// use candle_data_parallel::{DataParallel, devices};
///
/// let dp = DataParallel::new(Var::new(1f32, &Device::Cpu)?, devices::cpu(2), 0)?;
/// let mut trainer = dp.trainer().sgd(0.25).build()?;
/// let x = Tensor::new(&[1f32, 2., 3.], &Device::Cpu)?;
/// let loss = trainer.step(&x, |w, x| x.broadcast_mul(w)?.mean_all())?;
/// assert_eq!((loss.to_scalar::<f32>()?, dp.module().to_scalar::<f32>()?), (2.0, 0.5));
/// # Ok::<(), candle_data_parallel::Error>(())
/// ```
pub struct Trainer<M> {
    state: State,
    instances: Vec<Arc<Instance<M>>>,
    _replicas: Arc<LastingReplicas<M>>,
}

impl<M: Replicate> Trainer<M> {
    /// One optimizer step on the loss that `f` gives for each shard. It returns the whole batch's
    /// loss without waiting for the GPUs, and afterwards the model holds the new weights.
    ///
    /// A step that fails changes nothing. One whose gradient is not finite returns `Ok`, and is skipped.
    pub fn step<I: Scatter, L: Loss>(
        &mut self,
        input: I,
        f: impl Fn(&M, I::Shard) -> candle_core::Result<L> + Sync,
    ) -> Result<Tensor> {
        Ok(self.step_with(input, |model, shard| Ok((f(model, shard)?, ())))?.0)
    }

    /// As [`step`](Self::step), with a second output, which carries no gradient.
    pub fn step_with<I: Scatter, L: Loss, O: Gather>(
        &mut self,
        input: I,
        f: impl Fn(&M, I::Shard) -> candle_core::Result<(L, O)> + Sync,
    ) -> Result<(Tensor, O::Output)> {
        let _span = tracing::info_span!("step").entered();
        let instances = &self.instances;
        let switch = self.state.setup.replication.parameters.hook_switch.clone();
        switch.retrying(|| self.state.enter(|state, guard| state.step(guard, instances, &input, &f)))
    }

    /// Sets the learning rate of later steps. Under DiLoCo, this is the inner one.
    pub fn set_learning_rate(&mut self, lr: f64) {
        self.state.learning_rate = lr;
    }

    /// The learning rate, which [`load`](Self::load) restores.
    pub fn learning_rate(&self) -> f64 {
        self.state.learning_rate
    }

    /// The steps taken, skipped ones included.
    pub fn steps(&self) -> usize {
        self.state.status.steps()
    }

    /// The steps that were skipped because their gradient was not finite. It waits for the GPUs.
    pub fn skipped(&self) -> Result<usize> {
        Ok(self.state.settle()?.skipped)
    }

    /// The norm of the last step's gradient, before clipping; under DiLoCo, the primary's. It waits for the GPUs.
    pub fn grad_norm(&self) -> Result<f64> {
        let last = self.state.settle()?;
        if self.steps() == 0 {
            invalid!("there is no gradient norm yet: take a step first");
        }
        Ok(last.norm)
    }

    /// The names of the trained variables that have never had a gradient, sorted.
    pub fn unused(&self) -> Result<Vec<String>> {
        Ok(self.state.unused())
    }

    /// Writes weights, buffers and the optimizer's state to one safetensors file, atomically.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, &HashMap::new())
    }

    /// As [`save`](Self::save), with tensors of your own in the same file, such as a place in the data.
    pub fn save_with(&self, path: impl AsRef<Path>, extras: &HashMap<String, Tensor>) -> Result<()> {
        self.state.setup.replication.group.enter(|guard| self.state.save(guard, path.as_ref(), extras))
    }

    /// Resumes from a file of [`save`](Self::save), on any devices. A file that is damaged, or is
    /// not this model's and this optimizer's, is refused before anything changes.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.load_with(path).map(drop)
    }

    /// As [`load`](Self::load). It returns the extras of [`save_with`](Self::save_with), on the CPU.
    pub fn load_with(&mut self, path: impl AsRef<Path>) -> Result<HashMap<String, Tensor>> {
        self.state.enter(|state, guard| state.load(guard, path.as_ref()))
    }

    /// Goes on from the model's weights, after they were changed from outside. Without this, steps
    /// are refused with [`Error::WeightsChanged`](crate::Error::WeightsChanged); on GPUs the host
    /// may learn of that up to two steps late, and those steps are not applied or counted.
    pub fn reload(&mut self) -> Result<()> {
        self.state.enter(|state, _| state.reload(None))
    }
}

impl State {
    fn enter<T>(&mut self, work: impl FnOnce(&mut Self, &GroupGuard<'_>) -> Result<T>) -> Result<T> {
        self.setup.replication.group.clone().enter(|guard| work(self, guard))
    }

    /// Waits for every device. One that has died may have passed garbage to the others.
    fn synchronize(&self) -> Result<()> {
        runtime::synchronize(&self.setup.replication.group.devices)?;
        self.strategy.check()
    }

    fn settle(&self) -> Result<Decision> {
        self.synchronize().and_then(|()| self.status.settle())
    }

    fn unused(&self) -> Vec<String> {
        let unused = self.setup.trained.iter().zip(&self.status.was_used).filter(|(_, was_used)| !**was_used);
        let mut names: Vec<String> = unused.map(|(trained, _)| &trained.name).chain(&self.strays).cloned().collect();
        names.sort();
        names
    }

    /// Accepts the model's weights, of which the `changed` parameters, or all, are new.
    fn reload(&mut self, changed: Option<Vec<usize>>) -> Result<()> {
        self.status.forgive()?;
        let replication = &self.setup.replication;
        replication.group.run_wide(|| replication.fingerprint.accept(&replication.parameters, changed))?;
        self.strategy.round().iter().for_each(|round| round.lock().restart());
        Ok(())
    }

    /// Copies to the replicas and the master weights whatever something else has changed in the model.
    fn catch_up(&mut self, guard: &GroupGuard<'_>) -> Result<()> {
        let parameters = &self.setup.replication.parameters;
        parameters.send(guard, &self.setup.weights, self.setup.replication.held_or(Freshness::Versioned))?;
        let versions = parameters.versions();
        for piece in self.strategy.shards().iter().flat_map(|shard| &shard.pieces).filter(|piece| piece.is_master_copy)
        {
            let parameter = self.setup.trained[piece.trained].parameter;
            if self.versions[parameter] != versions[parameter] {
                copy_into(&piece.weights, &piece.within(self.setup.variable(piece.trained))?, guard.route)?;
            }
        }
        self.versions = versions;
        Ok(())
    }
}

impl<M> std::fmt::Debug for Trainer<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Trainer").field("steps", &self.state.status.steps()).finish_non_exhaustive()
    }
}
