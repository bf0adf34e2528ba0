//! Models whose weights are shared out among the devices, as in stage 3 of ZeRO (Rajbhandari and others, 2020).
//!
//! Before a step or a call, each device *publishes* its parts. A replica then *gathers* a weight by itself, whenever a
//! layer asks, so replicas that take different branches never wait for each other. In backward, each gradient is
//! *reduce-scattered* as soon as it is whole.

mod gather;
mod publish;
mod reduce_scatter;

use std::collections::BTreeMap;
use std::sync::Arc;

use layers::sharding::ShardedWeight;

pub(crate) use self::gather::Gatherer;
pub(crate) use self::publish::{Published, Publisher, Training};
pub(crate) use self::reduce_scatter::{Outboxes, ReduceScatter};

/// By their index among the model's parameters.
pub(crate) type ShardedWeights = BTreeMap<usize, Arc<ShardedWeight>>;
