//! Building a trainer.

use std::sync::Arc;

use candle_core::DType;
use candle_nn::{ParamsAdamW, VarMap};

use super::Trainer;
use super::average_names::checked_averages;
use super::context::Setup;
use super::memory::Needs;
use super::models::Models;
use super::rates::LearningRates;
use super::settings::{Settings, Variables};
use super::sharding;
use super::state::State;
use super::stored::Seed;
use super::strategy::{Choice, Copies, DiLoCo};
use super::tables::TableCheck;
use crate::error::{Result, invalid};
use crate::fully_sharded::{Outboxes, Publisher, Training};
use crate::group::GroupGuard;
use crate::optim::{AdamW, Sgd, UpdateRule};
use crate::replicate::{Instance, LastingReplicas, Recipe};
use crate::{DataParallel, Replicate};
use autograd::Serial;

/// The settings of a [`Trainer`]. Choose an optimizer; the rest is optional, and may come in any order.
///
/// Calls that choose variables or scale a rate add up. Any other, made again, replaces its setting with a warning.
#[must_use = "call `build` to get the trainer"]
pub struct TrainerBuilder<M> {
    replicas: Arc<LastingReplicas<M>>,
    settings: Settings,
}

fn variables_of(vars: &VarMap) -> Variables {
    let vars = vars.data().lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    vars.iter().map(|(name, var)| (name.clone(), var.as_tensor().clone())).collect()
}

/// Sets a setting that has one value.
fn replace<T>(name: &str, setting: &mut Option<T>, value: T) {
    if setting.replace(value).is_some() {
        runtime::warn(&format!("the trainer's `{name}` was set twice, and the later one replaces the earlier"));
    }
}

impl<M: Replicate> DataParallel<M> {
    /// Starts to build a trainer, the fast path.
    pub fn trainer(&self) -> TrainerBuilder<M> {
        TrainerBuilder { replicas: self.replicas.clone(), settings: Settings::default() }
    }
}

impl<M: Replicate> TrainerBuilder<M> {
    /// The rule for all variables, with its learning rate: one of [`optim`](crate::optim), or your own.
    pub fn optimizer(mut self, rule: impl UpdateRule, lr: f64) -> Self {
        replace("optimizer", &mut self.settings.optimizer, (Arc::new(rule), lr));
        self.settings.takes_momentum = false;
        self
    }

    /// The rule for the variables whose names it `matches`. Of several that match, the last wins.
    pub fn optimizer_for(
        mut self,
        matches: impl Fn(&str) -> bool + Send + Sync + 'static,
        rule: impl UpdateRule,
        lr: f64,
    ) -> Self {
        self.settings.optimizers_for.push((Box::new(matches), (Arc::new(rule), lr)));
        self
    }

    /// Multiplies every learning rate by what `factor` gives for the number of steps taken so far.
    pub fn schedule(mut self, factor: impl Fn(usize) -> f64 + Send + Sync + 'static) -> Self {
        self.settings.schedules.push(Box::new(factor));
        self
    }

    /// After each step that is not skipped, each of these variables becomes `decay * itself + (1 - decay) *` the
    /// trained one, or the buffer, of its name. They may be in the model, as a teacher, and are not trained. Checkpoints hold them.
    pub fn ema(mut self, vars: &VarMap, decay: f64) -> Self {
        self.settings.averages.push((variables_of(vars), decay));
        self
    }

    /// AdamW, as candle's.
    pub fn adamw(self, params: ParamsAdamW) -> Self {
        let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = params;
        self.optimizer(AdamW { beta1, beta2, eps, weight_decay }, lr)
    }

    /// Plain gradient descent, as candle's.
    pub fn sgd(self, lr: f64) -> Self {
        let mut builder = self.optimizer(Sgd::default(), lr);
        builder.settings.takes_momentum = true;
        builder
    }

    /// Momentum for [`sgd`](Self::sgd): `v = m * v + g; w -= lr * v`.
    pub fn momentum(mut self, m: f64) -> Self {
        replace("momentum", &mut self.settings.momentum, m);
        self
    }

    /// Trains only these variables, under these names, and the others cost no gradient. Otherwise all are trained, named by
    /// [`Built`](crate::Built)'s `vb` or by field path. The others may change between steps.
    pub fn vars(mut self, vars: &VarMap) -> Self {
        let all = self.settings.vars.get_or_insert_default();
        for (name, variable) in variables_of(vars) {
            if all.insert(name.clone(), variable.clone()).is_some_and(|other| other.id() != variable.id()) {
                self.settings.clash = Some(name);
            }
        }
        self
    }

    /// Leaves out weight decay where `exempt` holds for a variable's name.
    pub fn no_decay(mut self, exempt: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.settings.no_decay.push(Box::new(exempt));
        self
    }

    /// Multiplies each variable's learning rate by what `scale` gives for its name.
    pub fn lr_scale(mut self, scale: impl Fn(&str) -> f64 + Send + Sync + 'static) -> Self {
        self.settings.lr_scale.push(Box::new(scale));
        self
    }

    /// Scales the gradient by `max / (norm + 1e-6)` when that is below 1.
    pub fn clip_norm(mut self, max: f64) -> Self {
        replace("clip_norm", &mut self.settings.max_norm, max);
        self
    }

    /// Cuts each shard into `n` pieces that run in turn, to save memory. They are joined as if each
    /// were a replica, and their gradients travel once.
    pub fn micro_batches(mut self, n: usize) -> Self {
        replace("micro_batches", &mut self.settings.micro_batches, n);
        self
    }

    /// Gives replicas their weights in this type, in which gradients travel too. The model and the
    /// optimizer keep full precision. Buffers and inputs are not cast, nor is a plain tensor that is no layer's
    /// weight, if that would round it.
    /// In f16 the loss is scaled, and a batch whose gradient overflows runs again with a smaller scale.
    pub fn compute_dtype(mut self, dtype: DType) -> Self {
        replace("compute_dtype", &mut self.settings.compute_dtype, dtype);
        self
    }

    /// Makes each mask of [`nn::Dropout`](crate::nn::Dropout) depend only on this seed, the step, the piece of the
    /// batch and the order of the draws, so that a resumed run draws those of an unbroken one. It also seeds
    /// the GPUs' own generators anew for each step.
    pub fn seed(mut self, seed: u64) -> Self {
        replace("seed", &mut self.settings.seed, seed);
        self
    }

    /// Makes CPU replicas train as GPUs always do: with weights of their own, gradients in buckets, and a
    /// part of the optimizer's state each. That costs memory and time, and rehearses a run without GPUs.
    pub fn sharded(mut self) -> Self {
        self.settings.always_shards = true;
        self
    }

    /// Keeps the optimizer's state, and its own full-precision weights, in pinned host memory. The update still runs on
    /// the GPUs, and reads them across the link. The results are the same, bit for bit. On the CPU it changes nothing.
    ///
    /// The weights of a [fully sharded](DataParallel::fully_sharded) model move there too, and stay after this trainer.
    pub fn offload(mut self) -> Self {
        self.settings.offloads = true;
        self
    }

    /// Local steps on each device, then an outer Nesterov step.
    pub fn diloco(mut self, settings: DiLoCo) -> Self {
        replace("diloco", &mut self.settings.strategy, settings.choice());
        self
    }

    /// The models that steps run: the wrapper's own, wherever they will do.
    fn instances(&self, guard: &GroupGuard<'_>, copies: Copies, recipe: &Recipe) -> Result<Vec<Arc<Instance<M>>>> {
        let replicas = &self.replicas;

        if recipe.dtype.is_some()
            || copies == Copies::Required
            || (copies == Copies::Preferred && replicas.can_add_instances())
        {
            if !replicas.can_add_instances() {
                invalid!(
                    "`compute_dtype` and `diloco` need new replicas, and a `Built` model's would lack what `for_each_mut` changed: \
                     build the trainer before calling `for_each_mut`"
                );
            }
            return replicas.add_instances(guard, recipe);
        }
        Ok(replicas.tracked.clone())
    }

    /// Checks the settings, and allocates the optimizer's state.
    pub fn build(mut self) -> Result<Trainer<M>> {
        let replication = self.replicas.replication.clone();
        let parameters = &replication.parameters;
        sharding::check_settings(&self.settings, parameters)?;
        let choice = self.settings.strategy.take();
        let choice = choice.unwrap_or_else(|| Choice::synchronous(&replication, self.settings.always_shards));
        let schedules = std::mem::take(&mut self.settings.schedules);
        let settings = &self.settings;
        let rules = settings.checked_rules()?;
        let trained = settings.checked_variables(parameters)?;
        sharding::check_rules(&rules, &trained, parameters)?;
        let devices = &replication.group.devices;
        let needs = Needs::of(settings, &rules, &trained, parameters, devices);
        let (averages, named_averages) = checked_averages(settings, parameters, &trained)?;
        let mut trained_index = vec![None; parameters.list.len()];
        trained.iter().enumerate().for_each(|(index, trained)| trained_index[trained.parameter] = Some(index));
        // A view of a variable follows the replica's own weights, if those differ from the model's.
        let views = parameters.views().into_iter().map(|(view, _)| view).filter(|_| choice.copies == Copies::Required);
        let private = trained
            .iter()
            .map(|trained| trained.parameter)
            .filter(|_| choice.copies != Copies::None)
            .chain(views)
            .collect();
        let started = replication.group.enter(|guard| {
            if settings.offloads && !parameters.sharded.is_empty() {
                sharding::check_can_offload(&replication)?;
                runtime::synchronize(devices)?;
            }
            let cast = settings.compute_dtype.map(|dtype| Recipe::computing_in(parameters, dtype)).transpose()?;
            let recipe =
                Recipe { private, lenders: self.replicas.replication.weights.clone(), ..cast.unwrap_or_default() };
            if !guard.group.run_wide(|| replication.fingerprint.matches(parameters))? {
                guard.group.run_wide(|| replication.fingerprint.accept(parameters, None))?;
            }
            let instances = self.instances(guard, choice.copies, &recipe)?;
            let training = Training { compute_dtype: recipe.dtype, offloads: settings.offloads };
            let setup = Arc::new(Setup {
                replication: replication.clone(),
                weights: instances.iter().map(|instance| instance.weights.clone()).collect(),
                digests: replication.fingerprint.digests(parameters)?,
                max_norm: settings.max_norm,
                micro_batches: settings.micro_batches.unwrap_or(1),
                compute_dtype: recipe.dtype,
                offloads: settings.offloads,
                publisher: Publisher::of(&parameters.sharded, devices, Some(training)),
                outboxes: devices.iter().map(|_| Outboxes::default()).collect(),
                built: Serial::now()?,
                rebuilt: Default::default(),
                named: settings.named(parameters).into_iter().chain(named_averages).collect(),
                strays: settings.strays(parameters),
                listed_buffers: settings.listed_buffers(parameters),
                claim: replication.claim(settings.claim(parameters, &trained)),
                tables: TableCheck::default(),
                trained,
                trained_index,
                rules,
                averages,
            });
            let models = Models::new(guard, self.replicas.clone(), instances, &setup)?;
            // This puts the parts where they will stay, for the strategy to find.
            setup.publisher.as_ref().map(|publisher| publisher.publish(guard)).transpose()?;
            let strategy = (choice.start)(guard, &setup)?;
            let rates = LearningRates::new(&setup, schedules);
            let seed = Seed {
                value: settings.seed.unwrap_or_else(|| replication.next_seed()),
                seeds_gpus: settings.seed.is_some(),
            };
            Ok((State::new(setup, strategy, rates, seed)?, models))
        });
        let (state, models) = started.map_err(|error| error.with_memory_advice(|rank| needs.advice(rank, false)))?;
        Ok(Trainer { state, saving: Default::default(), models, needs })
    }
}

impl<M> std::fmt::Debug for TrainerBuilder<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TrainerBuilder").finish_non_exhaustive()
    }
}
