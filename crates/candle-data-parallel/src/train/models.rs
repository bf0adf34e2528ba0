//! The models that a trainer's steps run, in which only what it trains builds a graph.

use std::sync::Arc;

use autograd::Serial;

use super::context::Setup;
use crate::error::Result;
use crate::group::GroupGuard;
use crate::replicate::{Instance, LastingReplicas, Replicate};

type Instances<M> = Vec<Arc<Instance<M>>>;

pub(super) struct Models<M> {
    replicas: Arc<LastingReplicas<M>>,
    /// By rank, with every variable tracked.
    tracked: Instances<M>,
    /// On the same memory.
    pub running: Instances<M>,
}

impl<M: Replicate> Models<M> {
    pub fn new(
        guard: &GroupGuard<'_>,
        replicas: Arc<LastingReplicas<M>>,
        tracked: Instances<M>,
        setup: &Setup,
    ) -> Result<Self> {
        let mut models = Self { replicas, tracked, running: Vec::new() };
        models.running = models.without(guard, setup, &vec![false; setup.trained.len()])?;
        Ok(models)
    }

    /// Instances in which the frozen variables, and those that are not trained at all, are constants. Where that cannot
    /// be, backward still leaves them out.
    pub fn without(&self, guard: &GroupGuard<'_>, setup: &Setup, is_frozen: &[bool]) -> Result<Instances<M>> {
        // A field of the type `Var` cannot be detached.
        let parameters = &setup.replication.parameters;
        let sharded = parameters.variables().filter(|(index, _)| parameters.sharded.contains_key(index));
        let detachable = parameters.learning().filter(|(_, variable)| !variable.needs_var).chain(sharded);
        let is_constant = |&index: &usize| setup.trained_index[index].is_none_or(|trained| is_frozen[trained]);
        let constants: Vec<_> = detachable.map(|(index, _)| index).filter(is_constant).collect();
        if constants.is_empty() || !self.replicas.can_add_instances() {
            return Ok(self.tracked.clone());
        }
        let start = Serial::now()?;
        let instances = self.replicas.freeze(guard, &self.tracked, &constants)?;
        *setup.rebuilt.lock() = Some(start..Serial::now()?);
        Ok(instances)
    }
}
