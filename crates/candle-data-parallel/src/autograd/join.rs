//! The nodes of the caller's graph behind which the replicas' graphs hide.
//!
//! ```text
//! variables ---------> one anchor each -> cat -> join --> every output
//! computed tensors --> one anchor each -> cat ----------> the outputs that depend on them
//! ```
//! Walking back, each output keeps its gradient, the join runs the replicas' backward, and each anchor hands
//! over the gradient of its tensor. candle needs a gradient for every computed tensor that it visits, and
//! zeros can turn into NaN further back. So those hang only on the outputs that use them, and if backward
//! comes to one before the join, the replicas run then, for the outputs so far.

use std::cell::{Cell, OnceCell};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use candle_core::{DType, Device, Shape, Tensor, TensorId};

use super::hidden::{HiddenGraph, ModelLeaves, Piece};
use super::hook::placeholder;
use super::node::{link, node, node2};
use super::{Origin, Reach};
use crate::candle_internals::backward_order;
use crate::error::{Result, invalid};
use crate::group::DeviceGroup;

/// One replica's graph.
pub(crate) struct ReplicaGraph {
    pub rank: usize,
    pub reach: Reach,
    pub meetings: Vec<Tensor>,
}

impl ReplicaGraph {
    /// Whether dropping the graph could overflow an ordinary stack.
    pub fn is_deep(&self) -> bool {
        self.reach.nodes > 500 || !self.meetings.is_empty()
    }
}

pub(crate) struct Join {
    graph: Arc<HiddenGraph>,
    node: Tensor,
    /// The caller's tensors that are not variables, each with its anchor.
    computed: Vec<(Tensor, Tensor)>,
    /// The place of each in `computed`.
    places: HashMap<TensorId, usize>,
    all_anchors: OnceCell<Tensor>,
    /// The number of tracked tensors in all replicas' outputs.
    roots: usize,
    /// How many more nodes may be visited to find out what single outputs depend on. Past that, an output is
    /// taken to depend on everything, so that many outputs of one large graph do not take quadratic time.
    budget: Cell<usize>,
}

/// The caller's tensors that the replicas' graphs start at, and the origin of each leaf that is not the model's.
/// A leaf without an origin was captured.
fn trace(
    model: Option<&Arc<ModelLeaves>>,
    replicas: &[ReplicaGraph],
    origin_of: impl Fn(TensorId) -> Option<Origin>,
) -> Result<(Vec<Tensor>, HashMap<TensorId, Origin>)> {
    let mut items = Vec::new();
    let mut sources = Vec::new();
    let mut origins = HashMap::new();
    let mut unknown = Vec::new();
    for replica in replicas {
        origins.extend(replica.reach.local.iter().map(|&id| (id, Origin::Untrained)));
        for variable in &replica.reach.variables {
            if let Some(item) = model.and_then(|model| model.by_rank[replica.rank].get(variable.id())) {
                items.extend(item);
                continue;
            }
            match origin_of(variable.id()) {
                Some(Origin::Dropped) => {
                    invalid!("the `Replicas` were dropped before `gather`: keep them until it returns")
                }
                Some(origin) => {
                    sources.extend(origin.source().cloned());
                    origins.insert(variable.id(), origin);
                }
                None => unknown.push(variable.clone()),
            }
        }
    }
    if let Some(model) = model {
        model.unreached.remove(&items);
        model.buckets.sort_by_arrival(&mut items);
        sources.splice(..0, items.into_iter().map(|item| model.sources[item].clone()));
    } else if sources.is_empty() {
        // Tensors that came from no replica at all are simply the caller's own.
        origins.extend(unknown.iter().map(|variable| (variable.id(), Origin::whole(variable))));
        sources = unknown;
    }
    let mut seen = HashSet::new();
    sources.retain(|source| seen.insert(source.id()));
    Ok((sources, origins))
}

impl Join {
    /// `None` if the replicas' outputs depend on no variable. `origin_of` knows the leaves that are not the model's.
    pub fn new(
        group: &Arc<DeviceGroup>,
        device: &Device,
        model: Option<&Arc<ModelLeaves>>,
        replicas: Vec<ReplicaGraph>,
        origin_of: impl Fn(TensorId) -> Option<Origin>,
    ) -> Result<Option<Self>> {
        if replicas.iter().all(|replica| replica.reach.variables.is_empty()) {
            return Ok(None);
        }
        let (mut sources, origins) = trace(model, &replicas, origin_of)?;
        let roots = replicas.iter().map(|replica| replica.reach.roots).sum();
        let nodes: usize = replicas.iter().map(|replica| replica.reach.nodes).sum();
        // Through a meeting, one replica's output depends on what only another's graph shows.
        let has_meetings = replicas.iter().any(|replica| !replica.meetings.is_empty());
        let budget = Cell::new(if has_meetings { 0 } else { 16 * nodes + (1 << 20) });
        let graph = Arc::new(HiddenGraph::new(group, device, model, replicas, origins));

        // Tensors on other GPUs go first, so that backward ends with the primary current.
        let is_near = |source: &Tensor| source.device().is_cpu() || source.device().location() == device.location();
        sources.sort_by_key(is_near);
        let mut anchors = Vec::new();
        let mut computed = Vec::new();
        // Backward takes the last anchor first, and should not wait for a late gradient while others are there.
        for source in sources.into_iter().rev() {
            let for_backward = graph.clone();
            let follows_join = source.is_variable() || !is_near(&source);
            let comes_last = follows_join && anchors.is_empty();
            let anchor = link(&source, device, move |source, spent| {
                if comes_last {
                    for_backward.check_copies()?;
                }
                for_backward.take_gradient(source, spent)
            })?;
            if follows_join { anchors.push(anchor) } else { computed.push((source, anchor)) }
        }
        let parent = if anchors.is_empty() { placeholder(device)? } else { Tensor::cat(&anchors, 0)? };
        let for_backward = graph.clone();
        let node = link(&parent, device, move |parent, _| {
            for_backward.run_replicas()?;
            if parent.is_variable() {
                return for_backward.check_copies().map(|()| None);
            }
            Ok(Some(parent.zeros_like()?))
        })?;
        let places = computed.iter().enumerate().map(|(place, (source, _))| (source.id(), place)).collect();
        Ok(Some(Self { graph, node, computed, places, all_anchors: OnceCell::new(), roots, budget }))
    }

    /// An output for the caller to fill, whose gradient goes to `pieces`.
    pub fn output(&self, shape: &Shape, dtype: DType, pieces: Vec<Piece>) -> Result<Tensor> {
        let graph = self.graph.clone();
        let like = (shape, dtype, self.node.device());
        let is_only_output = pieces.len() == self.roots;
        let anchors = if is_only_output { self.anchors_of_all()? } else { self.anchors_of(&pieces)? };
        let pieces = graph.hide(pieces);
        match (anchors, self.computed.as_slice()) {
            (None, _) => node(&self.node, like, move |join, gradient| graph.arrive(join, &pieces, gradient)),
            // candle's walk is recursive. Without the anchor, a chain of calls is no deeper than on one device.
            (_, [(source, _)]) if is_only_output && source.device().same_device(like.2) => {
                node2([source, &self.node], like, move |parents, gradient| {
                    let token = graph.arrive(&parents[1], &pieces, gradient)?;
                    Ok((graph.take_gradient(&parents[0], gradient)?, token))
                })
            }
            // The join goes first: an input may lead to an earlier call, and the weights' sums would wait throughout it.
            (Some(anchors), _) => node2([&anchors, &self.node], like, move |parents, gradient| {
                Ok((Some(parents[0].zeros_like()?), graph.arrive(&parents[1], &pieces, gradient)?))
            }),
        }
    }

    fn anchors_of_all(&self) -> Result<Option<Tensor>> {
        if self.all_anchors.get().is_none() && !self.computed.is_empty() {
            let all = Tensor::cat(&self.computed.iter().map(|(_, anchor)| anchor).collect::<Vec<_>>(), 0)?;
            self.all_anchors.get_or_init(|| all);
        }
        Ok(self.all_anchors.get().cloned())
    }

    /// The anchors of the computed tensors that `pieces` depend on, as one tensor.
    fn anchors_of(&self, pieces: &[Piece]) -> Result<Option<Tensor>> {
        if self.computed.is_empty() || self.budget.get() == 0 {
            return self.anchors_of_all();
        }
        let mut places = BTreeSet::new();
        for Piece { rank, root, .. } in pieces {
            let nodes = backward_order(root);
            self.budget.set(self.budget.get().saturating_sub(nodes.len()));
            let sources = nodes
                .into_iter()
                .filter(|node| node.is_variable())
                .filter_map(|leaf| self.graph.source_of(*rank, leaf));
            places.extend(sources.filter_map(|source| self.places.get(&source.id()).copied()));
        }
        let anchors: Vec<_> = places.into_iter().map(|place| &self.computed[place].1).collect();
        Ok((!anchors.is_empty()).then(|| Tensor::cat(&anchors, 0)).transpose()?)
    }
}
