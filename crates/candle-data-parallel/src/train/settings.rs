//! What a builder has been told, and its checks.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use candle_core::{DType, Tensor};
use runtime::warn;

use super::context::{Rule, Trained};
use super::rates::Schedule;
use super::strategy::Choice;
use crate::error::{Error, Result, asking, check_rate, contain, invalid};
use crate::optim::Sgd;
use crate::replicate::{Parameters, Role};

pub(super) type Variables = BTreeMap<String, Tensor>;
/// A setting that depends on a variable's name.
pub(super) type ByName<T> = Box<dyn Fn(&str) -> T + Send + Sync>;

#[derive(Default)]
pub(super) struct Settings {
    pub optimizer: Option<Rule>,
    pub optimizers_for: Vec<(ByName<bool>, Rule)>,
    /// Whether the optimizer came from `sgd`, which `momentum` completes.
    pub takes_momentum: bool,
    pub momentum: Option<f64>,
    pub schedules: Vec<Schedule>,
    pub vars: Option<Variables>,
    /// A name that two calls of `vars` gave to different variables.
    pub clash: Option<String>,
    pub averages: Vec<(Variables, f64)>,
    pub no_decay: Vec<ByName<bool>>,
    pub lr_scale: Vec<ByName<f64>>,
    pub max_norm: Option<f64>,
    pub micro_batches: Option<usize>,
    pub compute_dtype: Option<DType>,
    pub seed: Option<u64>,
    pub always_shards: bool,
    pub offloads: bool,
    pub strategy: Option<Choice>,
}

fn is_trainable(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
}

impl Settings {
    /// The parameters that can be trained, in the model's order, with their names.
    fn candidates(&self, parameters: &Parameters) -> Vec<(usize, String)> {
        // Reversed, so that a tied variable gets the first of its names.
        let names: HashMap<_, _> = self.vars.iter().flatten().rev().map(|(name, var)| (var.id(), name)).collect();
        let mut chosen = Vec::new();
        for (index, variable) in parameters.variables() {
            let name =
                if self.vars.is_some() { names.get(&variable.source.id()).copied() } else { Some(&variable.name) };
            if is_trainable(variable.source.dtype()) && variable.source.elem_count() > 0 {
                chosen.extend(name.map(|name| (index, name.clone())));
            }
        }
        chosen
    }

    /// The rule for all variables, if there is one, and then those for some.
    pub fn checked_rules(&self) -> Result<Vec<Rule>> {
        let mut rules: Vec<Rule> =
            self.optimizer.iter().chain(self.optimizers_for.iter().map(|(_, rule)| rule)).cloned().collect();
        if rules.is_empty() {
            invalid!("the trainer has no optimizer: call `optimizer(..)`, `adamw(..)` or `sgd(..)`");
        }
        match self.momentum {
            Some(momentum) if self.takes_momentum => rules[0].0 = Arc::new(Sgd { momentum, ..Sgd::default() }),
            Some(_) => {
                invalid!("`momentum` is for `sgd`: with `adamw`, set `beta1`, and with `optimizer`, its own field")
            }
            None => {}
        }
        for (rule, learning_rate) in &rules {
            check_rate("the learning rate", *learning_rate)?;
            contain(|| Ok(rule.check()?)).map_err(|error| Error::Invalid(error.to_string()))?;
        }
        if let Some(max) = self.max_norm.filter(|max| max.is_nan() || *max <= 0.0) {
            invalid!("`clip_norm` is {max}: it must be above 0");
        }
        if self.micro_batches == Some(0) {
            invalid!("`micro_batches` is 0: it must be at least 1");
        }
        if let Some(dtype) = self.compute_dtype.filter(|&dtype| !is_trainable(dtype)) {
            invalid!("`compute_dtype` is {dtype:?}: use BF16, F16, F32 or F64");
        }
        Ok(rules)
    }

    pub fn checked_variables(&self, parameters: &Parameters) -> Result<Vec<Trained>> {
        if let Some(name) = &self.clash {
            invalid!(
                "two calls of `vars` have different variables called `{name}`: build them under different prefixes"
            );
        }
        if let Some((_, derived)) = parameters.with_role(Role::Derived).next() {
            invalid!(
                "the model's `{}` is computed from variables, which the trainer does not support: keep the variable in the \
                 field, and compute from it in forward",
                derived.name
            );
        }
        let averaged: HashSet<_> =
            self.averages.iter().flat_map(|(variables, _)| variables.values()).map(Tensor::id).collect();
        let mut chosen = self.candidates(parameters);
        if chosen.is_empty() && self.vars.is_some() {
            invalid!("no variable of `vars` is in the model: pass the `VarMap` that it was built from");
        } else if chosen.is_empty() {
            invalid!("the model has no variable to train: build it from a `VarMap`, or from `Var`s");
        }
        chosen.retain(|(parameter, _)| !averaged.contains(&parameters.list[*parameter].source.id()));
        if chosen.is_empty() {
            invalid!("every variable is in the `VarMap` of `ema`: give that one variables of its own");
        }
        let names: Vec<&str> = chosen.iter().map(|(_, name)| name.as_str()).collect();
        let exempt = self.group("no_decay", &self.no_decay, &names, false, |one, other| one || other)?;
        let scales = self.group("lr_scale", &self.lr_scale, &names, 1.0, |one, other| one * other)?;
        let rules = self.rules_of(&names)?;
        let trained = |(place, (parameter, name)): (usize, (usize, String))| {
            check_rate(&format!("the `lr_scale` of `{name}`"), scales[place])?;
            Ok(Trained { parameter, name, rule: rules[place], decays: !exempt[place], lr_scale: scales[place] })
        };
        chosen.into_iter().enumerate().map(trained).collect()
    }

    /// For each of `names`, its place among the [`checked_rules`](Self::checked_rules).
    fn rules_of(&self, names: &[&str]) -> Result<Vec<usize>> {
        let first = usize::from(self.optimizer.is_some());
        let mut rules = vec![self.optimizer.as_ref().map(|_| 0); names.len()];
        for (rule, (matches, _)) in (first..).zip(&self.optimizers_for) {
            let matched: Vec<usize> =
                asking("optimizer_for", || (0..names.len()).filter(|&place| matches(names[place])).collect())?;
            if matched.is_empty() {
                self.warn_unmatched("optimizer_for", names);
            }
            matched.into_iter().for_each(|place| rules[place] = Some(rule));
        }
        let found = |(rule, name): (Option<usize>, &&str)| match rule {
            Some(rule) => Ok(rule),
            None => invalid!(
                "no `optimizer_for` matches `{name}`: add `optimizer(..)` for the rest, or leave it out of `vars`"
            ),
        };
        rules.into_iter().zip(names).map(found).collect()
    }

    fn warn_unmatched(&self, setting: &str, names: &[&str]) {
        let hint = if self.vars.is_some() { "" } else { "; to use the names of a `VarMap`, call `vars`" };
        warn(&format!(
            "`{setting}` matches no variable. Their names are like {:?}{hint}",
            &names[..names.len().min(6)]
        ));
    }

    /// The value of the group setting `setting` for each of `names`: `usual`, joined with what each of its calls gives.
    fn group<T: Copy + PartialEq>(
        &self,
        setting: &str,
        calls: &[ByName<T>],
        names: &[&str],
        usual: T,
        join: fn(T, T) -> T,
    ) -> Result<Vec<T>> {
        let mut joined = vec![usual; names.len()];
        for by_name in calls {
            let values: Vec<T> = asking(setting, || names.iter().map(|name| by_name(name)).collect())?;
            if values.iter().all(|value| *value == usual) {
                self.warn_unmatched(setting, names);
            }
            joined.iter_mut().zip(values).for_each(|(joined, value)| *joined = join(*joined, value));
        }
        Ok(joined)
    }

    /// The buffers that would be trained, if they were not buffers.
    pub fn listed_buffers(&self, parameters: &Parameters) -> HashSet<usize> {
        let listed: Option<HashSet<_>> = self.vars.as_ref().map(|vars| vars.values().map(Tensor::id).collect());
        let is_listed = |buffer: &Tensor| listed.as_ref().is_none_or(|listed| listed.contains(&buffer.id()));
        parameters
            .with_role(Role::Buffer)
            .filter(|(_, buffer)| is_listed(&buffer.source))
            .map(|(index, _)| index)
            .collect()
    }

    /// The parameters that a trainer of `trained` changes: those, their layers' buffers, and its averages.
    pub fn claim(&self, parameters: &Parameters, trained: &[Trained]) -> HashSet<usize> {
        let layer_of = |index: usize| parameters.list[index].name.rsplit_once('.').map(|(layer, _)| layer);
        let layers: HashSet<_> = trained.iter().filter_map(|one| layer_of(one.parameter)).collect();
        let ids = parameters.ids();
        let mut claim = self.listed_buffers(parameters);
        claim.extend(trained.iter().map(|one| one.parameter));
        let buffers = parameters.with_role(Role::Buffer).map(|(index, _)| index);
        claim.extend(buffers.filter(|&buffer| layer_of(buffer).is_some_and(|layer| layers.contains(layer))));
        claim.extend(
            self.averages.iter().flat_map(|(variables, _)| variables.values()).filter_map(|one| ids.get(&one.id())),
        );
        claim
    }

    /// Every variable and buffer under its names in `vars`, or else under the model's own.
    pub fn named(&self, parameters: &Parameters) -> Variables {
        let mut named = self.vars.clone().unwrap_or_default();
        let listed: HashSet<_> = named.values().map(Tensor::id).collect();
        let stored: BTreeMap<_, _> = parameters.variables().chain(parameters.with_role(Role::Buffer)).collect();
        for parameter in stored.values().filter(|parameter| !listed.contains(&parameter.source.id())) {
            let prefix = if named.contains_key(&parameter.name) { "model/" } else { "" };
            named.insert(format!("{prefix}{}", parameter.name), parameter.source.clone());
        }
        named
    }

    /// The variables of `vars` that are not in the model.
    pub fn strays(&self, parameters: &Parameters) -> Vec<(String, Tensor)> {
        let ids = parameters.ids();
        let strays = self.vars.iter().flatten().filter(|(_, var)| !ids.contains_key(&var.id()));
        strays.map(|(name, var)| (name.clone(), var.clone())).collect()
    }
}
