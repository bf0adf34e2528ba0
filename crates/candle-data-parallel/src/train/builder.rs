//! A trainer's settings, and their checks.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use candle_core::{DType, Tensor};
use candle_nn::{ParamsAdamW, VarMap};
use runtime::warn;

use super::context::{Setup, Trained};
use super::status::Status;
use super::strategy::{Choice, Copies};
use super::{State, Trainer};
use crate::candle_internals::Serial;
use crate::error::{Result, check_rate, contain, invalid};
use crate::group::GroupGuard;
use crate::optim::optimizer::Optimizer;
use crate::optim::{AdamW, Sgd};
use crate::replicate::{Instance, LastingReplicas, Parameters, Recipe, Role};
use crate::{DataParallel, Replicate};

/// The settings of a [`Trainer`]. Choose an optimizer; the rest is optional.
#[must_use = "call `build` to get the trainer"]
pub struct TrainerBuilder<M> {
    replicas: Arc<LastingReplicas<M>>,
    settings: Settings,
}

/// What a group's closure said for each name, or its panic. It may borrow, so it cannot be kept itself.
type Answers<T> = Result<BTreeMap<String, T>>;

#[derive(Default)]
struct Settings {
    optimizer: Option<(Arc<dyn Optimizer>, f64)>,
    /// Whether the optimizer came from `sgd`, which `momentum` completes.
    takes_momentum: bool,
    momentum: Option<f64>,
    vars: Option<BTreeMap<String, Tensor>>,
    no_decay: Option<Answers<bool>>,
    lr_scale: Option<Answers<f64>>,
    max_norm: Option<f64>,
    micro_batches: Option<usize>,
    compute_dtype: Option<DType>,
    seed: Option<u64>,
    always_shards: bool,
    strategy: Option<Choice>,
}

fn is_trainable(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
}

impl<M: Replicate> DataParallel<M> {
    /// Starts to build a trainer, the fast path.
    pub fn trainer(&self) -> TrainerBuilder<M> {
        TrainerBuilder { replicas: self.replicas.clone(), settings: Settings::default() }
    }
}

impl<M: Replicate> TrainerBuilder<M> {
    /// One of the optimizers of [`optim`](crate::optim), with its learning rate.
    pub fn optimizer(mut self, optimizer: impl Optimizer, lr: f64) -> Self {
        self.settings.optimizer = Some((Arc::new(optimizer), lr));
        self.settings.takes_momentum = false;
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
    /// [`Built`](crate::Built)'s `vb` or by field path. Call it before the two group settings.
    pub fn vars(mut self, vars: &VarMap) -> Self {
        let vars = vars.data().lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        self.settings.vars = Some(vars.iter().map(|(name, var)| (name.clone(), var.as_tensor().clone())).collect());
        self
    }

    /// Leaves out weight decay where `exempt` holds for a variable's name.
    pub fn no_decay(mut self, exempt: impl Fn(&str) -> bool) -> Self {
        self.settings.no_decay = Some(self.for_each_name(exempt));
        self
    }

    /// Multiplies each variable's learning rate by what `scale` gives for its name.
    pub fn lr_scale(mut self, scale: impl Fn(&str) -> f64) -> Self {
        self.settings.lr_scale = Some(self.for_each_name(scale));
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
    /// the GPUs' own generators, once, in `build`.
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

    fn for_each_name<T>(&self, question: impl Fn(&str) -> T) -> Answers<T> {
        let chosen = self.settings.chosen(&self.replicas.replication.parameters);
        contain(|| Ok(chosen.into_iter().map(|(_, name)| (name.clone(), question(&name))).collect()))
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
        let settings = &self.settings;
        let (optimizer, learning_rate) = settings.checked_optimizer()?;
        let trained = settings.checked_variables(parameters)?;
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
            settings.seed.map(|seed| replication.seed_gpus(seed)).transpose()?;
            let status = Status::new(trained.len());
            let setup = Arc::new(Setup {
                replication: replication.clone(),
                weights: instances.iter().map(|instance| instance.weights.clone()).collect(),
                max_norm: settings.max_norm,
                micro_batches: settings.micro_batches.unwrap_or(1),
                compute_dtype: recipe.dtype,
                built: Serial::now()?,
                seed: settings.seed.unwrap_or_else(|| replication.next_seed()),
                trained,
                trained_index,
                optimizer,
            });
            let strategy = (choice.start)(guard, &setup)?;
            let named = settings.named(parameters).into_iter().chain(strategy.state()).collect();
            let strays = settings.strays(parameters);
            let state = State {
                versions: vec![0; parameters.list.len()],
                setup,
                strategy,
                learning_rate,
                named,
                strays,
                status,
            };
            Ok(Trainer { state, instances, _replicas: self.replicas.clone() })
        })
    }
}

impl Settings {
    /// The parameters to train, in the model's order, with their names.
    fn chosen(&self, parameters: &Parameters) -> Vec<(usize, String)> {
        // Reversed, so that a tied variable gets the first of its names.
        let names: HashMap<_, _> = self.vars.iter().flatten().rev().map(|(name, var)| (var.id(), name)).collect();
        let mut chosen = Vec::new();
        for (index, variable) in parameters.with_role(Role::Variable) {
            let name =
                if self.vars.is_some() { names.get(&variable.source.id()).copied() } else { Some(&variable.name) };
            if is_trainable(variable.source.dtype()) && variable.source.elem_count() > 0 {
                chosen.extend(name.map(|name| (index, name.clone())));
            }
        }
        chosen
    }

    fn checked_optimizer(&self) -> Result<(Arc<dyn Optimizer>, f64)> {
        let Some((mut optimizer, learning_rate)) = self.optimizer.clone() else {
            invalid!("the trainer has no optimizer: call `adamw(..)` or `sgd(..)`")
        };
        match self.momentum {
            Some(momentum) if self.takes_momentum => optimizer = Arc::new(Sgd { momentum, ..Sgd::default() }),
            Some(_) => {
                invalid!("`momentum` is for `sgd`: with `adamw`, set `beta1`, and with `optimizer`, its own field")
            }
            None => {}
        }
        check_rate("the learning rate", learning_rate)?;
        optimizer.check()?;
        if let Some(max) = self.max_norm.filter(|max| max.is_nan() || *max <= 0.0) {
            invalid!("`clip_norm` is {max}: it must be above 0");
        }
        if self.micro_batches == Some(0) {
            invalid!("`micro_batches` is 0: it must be at least 1");
        }
        if let Some(dtype) = self.compute_dtype.filter(|&dtype| !is_trainable(dtype)) {
            invalid!("`compute_dtype` is {dtype:?}: use BF16, F16, F32 or F64");
        }
        Ok((optimizer, learning_rate))
    }

    fn checked_variables(&self, parameters: &Parameters) -> Result<Vec<Trained>> {
        if let Some((_, derived)) = parameters.with_role(Role::Derived).next() {
            invalid!(
                "the model's `{}` is computed from variables, which the trainer does not support: keep the variable in the \
                 field, and compute from it in forward",
                derived.name
            );
        }
        let chosen = self.chosen(parameters);
        if chosen.is_empty() && self.vars.is_some() {
            invalid!("no variable of `vars` is in the model: pass the `VarMap` that it was built from");
        } else if chosen.is_empty() {
            invalid!("the model has no variable to train: build it from a `VarMap`, or from `Var`s");
        }
        let names: Vec<&str> = chosen.iter().map(|(_, name)| name.as_str()).collect();
        let groups = self.group("no_decay", &self.no_decay, &names, false)?.into_iter().zip(self.group(
            "lr_scale",
            &self.lr_scale,
            &names,
            1.0,
        )?);
        let trained = |((parameter, name), (is_exempt, lr_scale)): ((usize, String), (bool, f64))| {
            check_rate(&format!("the `lr_scale` of `{name}`"), lr_scale)?;
            Ok(Trained { parameter, name, decays: !is_exempt, lr_scale })
        };
        chosen.into_iter().zip(groups).map(trained).collect()
    }

    /// The value of the group setting `setting` for each of `names`. Without the setting, all get `usual`.
    fn group<T: Copy + PartialEq>(
        &self,
        setting: &str,
        answers: &Option<Answers<T>>,
        names: &[&str],
        usual: T,
    ) -> Result<Vec<T>> {
        let answers = match answers {
            None => return Ok(vec![usual; names.len()]),
            Some(Err(error)) => invalid!("the closure of `{setting}` {error}"),
            Some(Ok(answers)) => answers,
        };
        if let Some(name) = names.iter().find(|name| !answers.contains_key(**name)) {
            invalid!(
                "`vars` renamed a variable to `{name}` after its group was set: call `vars` before `no_decay` and `lr_scale`"
            );
        }
        let values: Vec<T> = names.iter().map(|name| answers[*name]).collect();
        if values.iter().all(|value| *value == usual) {
            let hint = if self.vars.is_some() { "" } else { "; to use the names of a `VarMap`, call `vars` first" };
            warn(&format!(
                "`{setting}` matches no variable. Their names are like {:?}{hint}",
                &names[..names.len().min(6)]
            ));
        }
        Ok(values)
    }

    /// Every variable and buffer under its names in `vars`, or else under the model's own.
    fn named(&self, parameters: &Parameters) -> BTreeMap<String, Tensor> {
        let mut named = self.vars.clone().unwrap_or_default();
        let listed: HashSet<_> = named.values().map(Tensor::id).collect();
        let stored = parameters.list.iter().filter(|parameter| matches!(parameter.role, Role::Variable | Role::Buffer));
        for parameter in stored.filter(|parameter| !listed.contains(&parameter.source.id())) {
            let prefix = if named.contains_key(&parameter.name) { "model/" } else { "" };
            named.insert(format!("{prefix}{}", parameter.name), parameter.source.clone());
        }
        named
    }

    /// The names of `vars` that are not in the model.
    fn strays(&self, parameters: &Parameters) -> Vec<String> {
        let ids = parameters.ids();
        self.vars
            .iter()
            .flatten()
            .filter(|(_, var)| !ids.contains_key(&var.id()))
            .map(|(name, _)| name.clone())
            .collect()
    }
}

impl<M> std::fmt::Debug for TrainerBuilder<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TrainerBuilder").finish_non_exhaustive()
    }
}
