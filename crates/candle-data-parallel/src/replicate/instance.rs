//! One model on one device.

use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use runtime::{Route, copy_into};

use super::{Parameters, Replicate, Replicator, Weights};
use crate::autograd::HookSwitch;
use crate::error::Result;

pub(crate) struct Instance<M> {
    pub weights: Arc<Weights>,
    pub model: RwLock<M>,
    /// The tensors that the model holds: `weights`, or views of those.
    held: Arc<Weights>,
    parameters: Arc<Parameters>,
    /// The same model around plain variables, once a closure has needed those in place of gradient hooks.
    without_hooks: OnceLock<(Weights, RwLock<M>)>,
}

impl<M: Replicate> Instance<M> {
    pub(super) fn all(parameters: &Arc<Parameters>, weights: &[Arc<Weights>], models: Vec<M>) -> Vec<Arc<Self>> {
        let instance = |(weights, model): (&Arc<Weights>, M)| Self {
            weights: weights.clone(),
            held: weights.clone(),
            model: RwLock::new(model),
            parameters: parameters.clone(),
            without_hooks: OnceLock::new(),
        };
        weights.iter().zip(models).map(instance).map(Arc::new).collect()
    }

    /// An instance that gets its values through the same weights, and whose `model` holds a `view` of them.
    pub(super) fn on_view(&self, view: Arc<Weights>, model: M) -> Arc<Self> {
        Arc::new(Self {
            weights: self.weights.clone(),
            model: RwLock::new(model),
            held: view,
            parameters: self.parameters.clone(),
            without_hooks: OnceLock::new(),
        })
    }

    /// Runs a closure that builds a graph, on this device's thread. See [`HookSwitch`].
    pub fn run<T>(&self, closure: impl FnOnce(&RwLock<M>) -> Result<T>) -> Result<T> {
        let switch = &self.parameters.hook_switch;
        if self.held.hooks.is_empty() {
            return closure(&self.model);
        }
        let was_off = switch.is_off();
        if self.without_hooks.get().is_none() && was_off && !switch.is_stuck() {
            let weights = self.held.with_variables_for_hooks()?;
            let ids = self.held.ids();
            let model =
                self.model.read().replicate(&mut Replicator::copying(&self.parameters, &weights, &ids, true))?;
            self.without_hooks.get_or_init(|| (weights, RwLock::new(model)));
        }
        let Some((weights, model)) = self.without_hooks.get() else {
            let outcome = closure(&self.model);
            // The closure may have swallowed the error that was to stop it.
            return if switch.is_off() && !was_off { outcome.and(Err(HookSwitch::restart())) } else { outcome };
        };
        // Weights are sent to the hooks, and committed there.
        for &index in &self.held.hooks {
            copy_into(&weights.tensors[index], &self.held.tensors[index], Route::Direct)?;
        }
        closure(model)
    }

    pub(super) fn for_each_mut(&self, f: impl Fn(&mut M) -> candle_core::Result<()>) -> candle_core::Result<()> {
        f(&mut self.model.write())?;
        self.without_hooks.get().map_or(Ok(()), |(_, model)| f(&mut model.write()))
    }
}
