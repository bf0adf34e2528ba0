//! Building a trainer.

use std::sync::Arc;

use candle_core::DType;
use candle_nn::{ParamsAdamW, VarMap};
use runtime::as_function;

use super::context::Setup;
use super::settings::{ByName, Settings, Variables};
use super::status::Status;
use super::strategy::{Choice, Copies};
use super::untrained::Untrained;
use super::{State, Trainer};
use crate::candle_internals::Serial;
use crate::error::{Result, contain, invalid};
use crate::group::{GroupGuard, Repair};
use crate::optim::{AdamW, Sgd, UpdateRule};
use crate::replicate::{Instance, LastingReplicas, Recipe};
use crate::{DataParallel, Replicate};

/// The settings of a [`Trainer`]. Choose an optimizer; the rest is optional, and may come in any order.
#[must_use = "call `build` to get the trainer"]
pub struct TrainerBuilder<M> {
    replicas: Arc<LastingReplicas<M>>,
    settings: Settings,
}

fn variables_of(vars: &VarMap) -> Variables {
    let vars = vars.data().lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    vars.iter().map(|(name, var)| (name.clone(), var.as_tensor().clone())).collect()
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
        self.settings.optimizer = Some((Arc::new(rule), lr));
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
        self.settings.schedule = Some(Box::new(factor));
        self
    }

    /// After each step that is not skipped, each of these variables becomes `decay * itself + (1 - decay) *` the
    /// trained one of its name. They may be in the model, as a teacher, and are not trained. Checkpoints hold them.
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
        self.settings.momentum = Some(m);
        self
    }

    /// Trains only these variables, under these names, and the others cost no gradient. Otherwise all are trained, named by
    /// [`Built`](crate::Built)'s `vb` or by field path. The others may change between steps.
    pub fn vars(mut self, vars: &VarMap) -> Self {
        self.settings.vars = Some(variables_of(vars));
        self
    }

    /// Leaves out weight decay where `exempt` holds for a variable's name. A closure that captures anything runs at
    /// once, so it must follow a [`vars`](Self::vars) that renames the variables.
    pub fn no_decay(mut self, exempt: impl Fn(&str) -> bool) -> Self {
        self.settings.no_decay = Some(self.by_name(exempt));
        self
    }

    /// Multiplies each variable's learning rate by what `scale` gives for its name, as in [`no_decay`](Self::no_decay).
    pub fn lr_scale(mut self, scale: impl Fn(&str) -> f64) -> Self {
        self.settings.lr_scale = Some(self.by_name(scale));
        self
    }

    /// Scales the gradient by `max / (norm + 1e-6)` when that is below 1.
    pub fn clip_norm(mut self, max: f64) -> Self {
        self.settings.max_norm = Some(max);
        self
    }

    /// Cuts each shard into `n` pieces that run in turn, to save memory. They are joined as if each
    /// were a replica, and their gradients travel once.
    pub fn micro_batches(mut self, n: usize) -> Self {
        self.settings.micro_batches = Some(n);
        self
    }

    /// Gives replicas their weights in this type, in which gradients travel too. The model and the
    /// optimizer keep full precision. Buffers and inputs are not cast.
    pub fn compute_dtype(mut self, dtype: DType) -> Self {
        self.settings.compute_dtype = Some(dtype);
        self
    }

    /// Makes each mask of [`nn::Dropout`](crate::nn::Dropout) depend only on this seed, the step, the piece of the
    /// batch and the order of the draws, so that a resumed run draws those of an unbroken one. It also seeds
    /// the GPUs' own generators anew for each step.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = Some(seed);
        self
    }

    /// Makes CPU replicas train as GPUs always do: with weights of their own, gradients in buckets, and a
    /// part of the optimizer's state each. That costs memory and time, and rehearses a run without GPUs.
    pub fn sharded(mut self) -> Self {
        self.settings.always_shards = true;
        self
    }

    pub(super) fn strategy(mut self, strategy: Choice) -> Self {
        self.settings.strategy = Some(strategy);
        self
    }

    fn by_name<T>(&self, question: impl Fn(&str) -> T) -> ByName<T> {
        as_function(question).map_or_else(
            |question| {
                let candidates = self.settings.candidates(&self.replicas.replication.parameters);
                ByName::Answers(contain(|| {
                    Ok(candidates.into_iter().map(|(_, name)| (name.clone(), question(&name))).collect())
                }))
            },
            ByName::Function,
        )
    }

    /// The models that steps run: the wrapper's own, wherever they will do.
    fn instances(&self, guard: &GroupGuard<'_>, copies: Copies, recipe: &Recipe) -> Result<Vec<Arc<Instance<M>>>> {
        let replicas = &self.replicas;
        let mut instances = replicas.tracked.clone();
        if recipe.dtype.is_some() || copies == Copies::Required {
            if !replicas.can_add_instances() {
                invalid!(
                    "`compute_dtype` and `diloco` need new replicas, and a `Built` model's would lack what `for_each_mut` changed: \
                     build the trainer before calling `for_each_mut`"
                );
            }
            instances = replicas.add_instances(guard, guard.group.ranks(), recipe)?;
        } else if copies == Copies::Preferred && replicas.can_add_instances() {
            let sharing = guard.group.devices.iter().filter(|device| device.same_device(guard.group.primary())).count();
            instances.splice(..sharing, replicas.add_instances(guard, 0..sharing, recipe)?);
        }
        Ok(instances)
    }

    /// Checks the settings, and allocates the optimizer's state.
    pub fn build(mut self) -> Result<Trainer<M>> {
        let replication = self.replicas.replication.clone();
        let parameters = &replication.parameters;
        let choice = self.settings.strategy.take();
        let choice = choice.unwrap_or_else(|| Choice::synchronous(&replication.group, self.settings.always_shards));
        let schedule = self.settings.schedule.take();
        let settings = &self.settings;
        let rules = settings.checked_rules()?;
        let trained = settings.checked_variables(parameters)?;
        let (averages, named_averages) = settings.checked_averages(parameters, &trained)?;
        let mut trained_index = vec![None; parameters.list.len()];
        trained.iter().enumerate().for_each(|(index, trained)| trained_index[trained.parameter] = Some(index));
        // A view of a variable follows the replica's own weights, if those differ from the model's.
        let views = parameters.views().into_iter().map(|(view, _)| view).filter(|_| choice.copies == Copies::Required);
        let recipe = Recipe {
            dtype: settings
                .compute_dtype
                .filter(|&dtype| parameters.list.iter().any(|one| one.dtype_under(dtype) != one.source.dtype())),
            private: trained
                .iter()
                .map(|trained| trained.parameter)
                .filter(|_| choice.copies != Copies::None)
                .chain(views)
                .collect(),
            ..Recipe::default()
        };
        replication.group.enter(|guard| {
            if !guard.group.run_wide(|| replication.fingerprint.matches(parameters))? {
                guard.group.run_wide(|| replication.fingerprint.accept(parameters, None))?;
            }
            let mut instances = self.instances(guard, choice.copies, &recipe)?;
            // A field of the type `Var` cannot be detached.
            let untrained =
                parameters.learning().filter(|(index, one)| trained_index[*index].is_none() && !one.needs_var);
            let untrained: Vec<_> = untrained.map(|(index, _)| index).collect();
            if !untrained.is_empty() && self.replicas.can_add_instances() {
                instances = self.replicas.freeze(guard, &instances, &untrained)?;
            }
            let status = Status::new(trained.len());
            let setup = Arc::new(Setup {
                replication: replication.clone(),
                weights: instances.iter().map(|instance| instance.weights.clone()).collect(),
                digests: replication.fingerprint.digests(parameters)?,
                max_norm: settings.max_norm,
                micro_batches: settings.micro_batches.unwrap_or(1),
                compute_dtype: recipe.dtype,
                built: Serial::now()?,
                trained,
                trained_index,
                rules,
                averages,
            });
            let strategy = (choice.start)(guard, &setup)?;
            let repair: Arc<Repair> = {
                let setup = setup.clone();
                let strategy = strategy.clone();
                Arc::new(move || strategy.repair(&setup))
            };
            guard.group.on_lost_copy(&repair);
            let state = State {
                named: settings.named(parameters).into_iter().chain(named_averages).chain(strategy.state()).collect(),
                strays: settings.strays(parameters),
                versions: vec![0; parameters.list.len()],
                learning_rate: setup.rules[0].1,
                seed: settings.seed.unwrap_or_else(|| replication.next_seed()),
                seeds_gpus: settings.seed.is_some(),
                untrained: Untrained::of(&setup),
                accumulated: Default::default(),
                norms: Vec::new(),
                saving: Default::default(),
                _repair: repair,
                schedule,
                setup,
                strategy,
                status,
            };
            state.seed_gpus()?;
            Ok(Trainer { state, instances, _replicas: self.replicas.clone() })
        })
    }
}

impl<M> std::fmt::Debug for TrainerBuilder<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TrainerBuilder").finish_non_exhaustive()
    }
}
