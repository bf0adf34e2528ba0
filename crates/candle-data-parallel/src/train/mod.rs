//! The trainer: loss, backward and the optimizer stay on the devices.
//!
//! A step first does everything that can fail, without writing to weights or optimizer state, and
//! then commits. A [`Strategy`](strategy::Strategy) says where gradients are summed and where the optimizer runs.

mod accumulation;
mod attempt;
mod average;
mod average_names;
mod builder;
mod checkpoint;
mod commit;
mod context;
mod counts;
mod decision;
mod inputs;
mod loss;
mod loss_scale;
mod memory;
mod models;
mod rates;
mod replica;
mod saving;
mod settings;
mod shard;
mod sharding;
mod state;
mod status;
mod stored;
mod strategy;
mod streamed;
mod tables;
mod untrained;
mod whole;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use candle_core::Tensor;
use parking_lot::Mutex;

pub use self::builder::TrainerBuilder;
pub use self::loss::Loss;
pub(crate) use self::loss::check_loss;
use self::memory::Needs;
use self::models::Models;
pub use self::saving::Saving;
use self::saving::{Underway, after_earlier};
use self::shard::gradient_norms;
use self::state::State;
pub use self::strategy::DiLoCo;
use crate::error::{Result, asking, invalid};
use crate::{Gather, Replicate, Scatter};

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
    saving: Mutex<Option<Underway>>,
    models: Models<M>,
    needs: Needs,
}

impl<M: Replicate> Trainer<M> {
    /// One optimizer step on the loss that `f` gives for each shard. It returns the whole batch's
    /// loss without waiting for the GPUs, and afterwards the model holds the new weights.
    ///
    /// A step that fails changes nothing. One whose gradient is not finite returns `Ok`, and is skipped; after
    /// 100 of those in a row, another is an error.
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
        self.run(input, true, f)
    }

    /// Runs a batch without a step, and returns its loss. The next [`step`](Self::step) joins all such batches with its
    /// own, as it joins micro-batches, and returns the loss of all. A call that fails keeps the earlier batches.
    /// Until that step, [`save`](Self::save) and [`freeze`](Self::freeze) are errors.
    pub fn accumulate<I: Scatter, L: Loss>(
        &mut self,
        input: I,
        f: impl Fn(&M, I::Shard) -> candle_core::Result<L> + Sync,
    ) -> Result<Tensor> {
        Ok(self.run(input, false, |model, shard| Ok((f(model, shard)?, ())))?.0)
    }

    fn run<I: Scatter, L: Loss, O: Gather>(
        &mut self,
        input: I,
        updates: bool,
        f: impl Fn(&M, I::Shard) -> candle_core::Result<(L, O)> + Sync,
    ) -> Result<(Tensor, O::Output)> {
        let _span = tracing::info_span!("step").entered();
        let instances = &self.models.running;
        let outcome = self.state.enter(|state, guard| state.step(guard, instances, &input, updates, &f));
        // The devices are idle after an error, and `steps` must not count what they dropped.
        let outcome = outcome.inspect_err(|_| drop(self.state.status.drain()));
        outcome.map_err(|error| error.with_memory_advice(|rank| self.needs.advice(rank, true)))
    }

    /// Sets the learning rate of later steps. Under DiLoCo, this is the inner one. It is that of `optimizer`,
    /// and those of `optimizer_for` change in proportion. A schedule multiplies them all.
    pub fn set_learning_rate(&mut self, lr: f64) {
        self.state.rates.first = lr;
    }

    /// The learning rate before any schedule, which [`load`](Self::load) restores.
    pub fn learning_rate(&self) -> f64 {
        self.state.rates.first
    }

    /// The rate of this variable's next step, with the schedule, its group and its scale. It is 0 while frozen.
    pub fn learning_rate_of(&self, name: &str) -> Result<f64> {
        let setup = &self.state.setup;
        // A tied variable has several names.
        let id = setup.named.iter().find(|(other, _)| other == name).map(|(_, variable)| variable.id());
        let Some(trained) = setup.variables().position(|variable| Some(variable.id()) == id) else {
            let names: Vec<_> = setup.trained.iter().take(6).map(|one| &one.name).collect();
            invalid!(
                "`name` is {name:?}, which this trainer does not train: its variables have names such as {names:?}"
            )
        };
        Ok(if self.state.status.is_frozen[trained] { 0.0 } else { self.state.rates.at(setup, self.steps())?[trained] })
    }

    /// From the next step on, exactly the variables whose names it `matches` are frozen: they cost no gradient and no
    /// traffic, do not decay, and have no part in the norm. All keep their optimizer state. Checkpoints hold the set.
    ///
    /// On several GPUs, a new set moves that state through host memory. Under DiLoCo it ends the round.
    pub fn freeze(&mut self, matches: impl Fn(&str) -> bool) -> Result<()> {
        let trained = &self.state.setup.trained;
        let is_frozen: Arc<[bool]> = asking("freeze", || trained.iter().map(|one| matches(&one.name)).collect())?;
        if is_frozen == self.state.status.is_frozen {
            return Ok(());
        }
        let models = &mut self.models;
        self.state.enter(|state, guard| {
            let running = models.without(guard, &state.setup, &is_frozen)?;
            state.freeze(guard, is_frozen).map(|()| models.running = running)
        })
    }

    /// What the loss is multiplied by in backward, so that small gradients do not vanish in f16. Otherwise it is 1.
    pub fn loss_scale(&self) -> f64 {
        self.state.loss_scale.map_or(1.0, |scale| scale.value)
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

    /// As [`grad_norm`](Self::grad_norm), for each trained variable, sorted by name. One without a gradient has 0.
    pub fn grad_norms(&self) -> Result<Vec<(String, f64)>> {
        self.state.settle()?;
        if self.state.norms.is_empty() {
            invalid!("there are no gradient norms yet: take a step first");
        }
        let names = self.state.setup.trained.iter().map(|one| one.name.clone());
        let mut norms: Vec<_> = names.zip(gradient_norms(&self.state.setup, &self.state.norms)?).collect();
        norms.sort_by(|(one, _), (other, _)| one.cmp(other));
        Ok(norms)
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
    /// If an earlier save in the background failed unseen, it still writes this one, and then gives that error.
    pub fn save_with(&self, path: impl AsRef<Path>, extras: &HashMap<String, Tensor>) -> Result<()> {
        let earlier = self.finish_saving();
        let written = self.write(path.as_ref(), extras);
        after_earlier(earlier, written, &format!("has written {}", path.as_ref().display()))
    }

    /// As [`save_with`](Self::save_with), but it returns once everything is in host memory, and a thread writes the file.
    /// It first waits for any earlier save. A fully sharded model is never all in host memory, so its file is written first.
    pub fn save_in_background(&self, path: impl AsRef<Path>, extras: &HashMap<String, Tensor>) -> Result<Saving> {
        let earlier = self.finish_saving();
        let group = &self.state.setup.replication.group;
        let start = || {
            if self.state.setup.publisher.is_some() {
                return self.write(path.as_ref(), extras).map(|()| Saving::finished());
            }
            let snapshot = group.enter(|guard| self.state.snapshot(guard, extras, true))?;
            let (saving, underway) = Saving::start(snapshot, path.as_ref().into())?;
            *self.saving.lock() = Some(underway);
            Ok(saving)
        };
        after_earlier(earlier, start(), &format!("is writing {}", path.as_ref().display()))
    }

    /// Resumes from a file of [`save`](Self::save), on any devices. A file that is damaged, or is
    /// not this model's and this optimizer's, is refused before anything changes. What only another live trainer of this
    /// wrapper trains is left alone.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.load_with(path).map(drop)
    }

    /// As [`load`](Self::load). It returns the extras of [`save_with`](Self::save_with), on the CPU.
    pub fn load_with(&mut self, path: impl AsRef<Path>) -> Result<HashMap<String, Tensor>> {
        self.finish_saving()?;
        let models = &mut self.models;
        self.state.enter(|state, guard| {
            let saved = state.contents().read(path.as_ref())?;
            let is_frozen = saved.progress.is_frozen(&state.setup);
            let running = (is_frozen != state.status.is_frozen)
                .then(|| models.without(guard, &state.setup, &is_frozen))
                .transpose()?;
            state.load(guard, &saved)?;
            running.into_iter().for_each(|running| models.running = running);
            Ok(saved.into_extras())
        })
    }

    /// Goes on from the model's weights, after trained ones were changed from outside. Without this, steps
    /// are refused with [`Error::WeightsChanged`](crate::Error::WeightsChanged); on GPUs the host
    /// may learn of that up to two steps late, and those steps are not applied or counted.
    pub fn reload(&mut self) -> Result<()> {
        self.state.enter(|state, _| state.reload(None))
    }

    fn write(&self, path: &Path, extras: &HashMap<String, Tensor>) -> Result<()> {
        self.state.setup.replication.group.enter(|guard| self.state.snapshot(guard, extras, false)?.write(path))
    }

    /// Waits for a save in the background, and gives its error if nothing else has.
    fn finish_saving(&self) -> Result<()> {
        self.saving.lock().take().map_or(Ok(()), |underway| underway.0.take())
    }
}

impl<M> std::fmt::Debug for Trainer<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Trainer").field("steps", &self.state.status.steps()).finish_non_exhaustive()
    }
}
