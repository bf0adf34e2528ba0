//! The node of the caller's graph behind which the replicas' graphs hide.
//!
//! ```text
//! variables and inputs -> one anchor each -> cat -> join -> outputs
//! ```
//! Walking back, each output keeps its gradient, the join runs the replicas' backward, and each
//! anchor hands over the gradient of its tensor.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};

use candle_core::{DType, Device, Shape, Tensor, TensorId};
use parking_lot::Mutex;
use runtime::{PendingCopy, bind, flat, variable};

use super::node::{link, node};
use super::{Input, Leaves, Origin, Pass, Reach, Sink, captured_variable};
use crate::axis::Axis;
use crate::collective::{Buckets, ReduceToPrimary, Total, Totals, add_up};
use crate::error::{Result, invalid};
use crate::group::{Communicator, DeviceGroup, GroupGuard, phase, with_deep_stack_if};

/// A model's tensors, whose gradients travel in buckets.
pub(crate) struct ModelLeaves {
    pub sources: Vec<Tensor>,
    pub buckets: Arc<Buckets>,
    /// Each rank's leaves, whose items index `sources`.
    pub by_rank: Vec<Arc<Leaves>>,
}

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

/// What a replica's tensor gets of an output's gradient.
pub(crate) enum Share {
    Rows(Axis, Range<usize>),
    Times(f64),
    /// Zeros, even if its own values are not finite.
    LeftOut,
}

/// A replica's tensor that went into an output.
pub(crate) struct Piece {
    pub rank: usize,
    pub root: Tensor,
    pub share: Share,
}

/// Holds parts of replicas' graphs, which need a deep stack and the primary's context to drop.
struct DeepDrop<T> {
    value: Option<T>,
    primary: Device,
    is_deep: bool,
}

impl<T> Drop for DeepDrop<T> {
    fn drop(&mut self) {
        let _context = bind(&self.primary);
        with_deep_stack_if(self.is_deep, || self.value = None);
    }
}

/// An output's gradient, waiting for the join.
struct Arrival {
    pieces: Arc<DeepDrop<Vec<Piece>>>,
    gradient: Tensor,
}

/// The state of one backward of the caller's. Several threads may each run one on the same graph.
#[derive(Default)]
struct Walk {
    /// That backward's own gradients keep these alive, so one that fails leaves nothing for the next.
    arrivals: Vec<Weak<Arrival>>,
    results: HashMap<TensorId, Total>,
    /// Tensors of the primary that would otherwise be freed while another GPU is current.
    spent: Vec<Tensor>,
}

struct Graph {
    group: Arc<DeviceGroup>,
    model: Option<Arc<ModelLeaves>>,
    meetings: DeepDrop<Vec<(usize, Vec<Tensor>)>>,
    /// The origin of each reached variable that is not the model's. A variable without one was captured.
    origins: HashMap<TensorId, Origin>,
    walks: Mutex<HashMap<ThreadId, Walk>>,
}

pub(crate) struct Join {
    graph: Arc<Graph>,
    node: Tensor,
}

impl Join {
    /// `None` if the replicas' outputs depend on no variable.
    pub fn new(
        group: &Arc<DeviceGroup>,
        device: &Device,
        model: Option<&Arc<ModelLeaves>>,
        replicas: Vec<ReplicaGraph>,
    ) -> Result<Option<Self>> {
        let mut sources = Vec::new();
        let mut origins = HashMap::new();
        let mut unknown = Vec::new();
        let mut items = Vec::new();
        for replica in &replicas {
            for variable in &replica.reach.variables {
                if let Some(item) = model.and_then(|model| model.by_rank[replica.rank].get(&variable.id())) {
                    items.extend(item);
                    continue;
                }
                match Origin::of(variable.id()) {
                    Some(Origin::Dropped) => {
                        invalid!("the `Replicas` were dropped before `gather`: keep them until it returns")
                    }
                    Some(origin) => {
                        if let Origin::Part { input, .. } = &origin {
                            sources.push(input.source.clone());
                        }
                        origins.insert(variable.id(), origin);
                    }
                    None => unknown.push(variable.clone()),
                }
            }
        }
        if let Some(model) = model {
            model.buckets.sort_by_arrival(&mut items);
            // Weights go first. An input may lead to an earlier call, and these sums would hold their memory throughout it.
            sources.splice(..0, items.into_iter().map(|item| model.sources[item].clone()));
        }
        if model.is_none() && sources.is_empty() {
            // Tensors that came from no replica at all are simply the caller's own.
            origins.extend(unknown.iter().map(|variable| (variable.id(), Origin::whole(variable))));
            sources = unknown;
        } else if !unknown.is_empty() {
            // Backward must get as far as the join, to report them.
            sources.push(variable(1, DType::F32, device)?);
        }
        let is_deep = replicas.iter().any(ReplicaGraph::is_deep);
        let meetings = replicas.into_iter().map(|replica| (replica.rank, replica.meetings)).collect();
        let meetings = DeepDrop { value: Some(meetings), primary: device.clone(), is_deep };
        let graph =
            Arc::new(Graph { group: group.clone(), model: model.cloned(), meetings, origins, walks: Mutex::default() });

        let mut seen = HashSet::new();
        sources.retain(|source| seen.insert(source.id()));
        if sources.is_empty() {
            return Ok(None);
        }
        // Inputs on other GPUs go first, so that the walk ends with the primary current.
        sources.sort_by_key(|source| source.device().is_cpu() || source.device().location() == device.location());
        // The walk takes the last anchor first, and should not wait for a late gradient while others are there.
        let anchors = sources.iter().rev().map(|source| graph.anchor(source, device)).collect::<Result<Vec<_>>>()?;
        let for_backward = graph.clone();
        let node = link(&Tensor::cat(&anchors, 0)?, device, move |anchors, _| {
            for_backward.group.enter(|guard| for_backward.backward(guard))?;
            Ok(Some(anchors.zeros_like()?))
        })?;
        Ok(Some(Self { graph, node }))
    }

    /// An output for the caller to fill, whose gradient goes to `pieces`.
    pub fn output(&self, shape: &Shape, dtype: DType, pieces: Vec<Piece>) -> Result<Tensor> {
        let graph = self.graph.clone();
        let device = self.node.device();
        let pieces =
            Arc::new(DeepDrop { value: Some(pieces), primary: device.clone(), is_deep: graph.meetings.is_deep });
        node(&self.node, (shape, dtype, device), move |join, gradient| {
            let arrival = Arc::new(Arrival { pieces: pieces.clone(), gradient: gradient.clone() });
            graph.with_walk(|walk| walk.arrivals.push(Arc::downgrade(&arrival)));
            // The join's gradient is a sum of these tokens, and so keeps each arrival alive.
            let token = link(join, join.device(), move |_, _| {
                let _lives_with_the_token = &arrival;
                Ok(None)
            })?;
            Ok(Some(token))
        })
    }
}

/// Collects one replica's gradients: the model's for the sum, and the others as they are.
struct Collector {
    reduction: Option<ReduceToPrimary>,
    /// Items from this one on are not the model's.
    first_input: usize,
    inputs: Vec<(usize, Tensor)>,
}

impl Sink for Collector {
    fn put(&mut self, item: usize, gradient: Option<&Tensor>) -> Result<()> {
        match (item.checked_sub(self.first_input), &mut self.reduction) {
            (None, Some(reduction)) => reduction.put(item, gradient)?,
            (input, _) => self.inputs.extend(input.zip(gradient.cloned())),
        }
        Ok(())
    }
}

/// The gradient of an input's rows from a given one on.
type InputGradient = (Arc<Input>, usize, Tensor);

impl Graph {
    fn with_walk<T>(&self, work: impl FnOnce(&mut Walk) -> T) -> T {
        work(self.walks.lock().entry(thread::current().id()).or_default())
    }

    fn anchor(self: &Arc<Self>, source: &Tensor, device: &Device) -> Result<Tensor> {
        let graph = self.clone();
        link(source, device, move |source, spent| {
            let gradient = graph.with_walk(|walk| {
                if source.device().location() != spent.device().location() {
                    walk.spent.push(spent.clone());
                }
                walk.results.remove(&source.id())
            });
            Ok(match gradient {
                Some(total) => Some(total.wait()?.reshape(source.shape())?),
                // candle panics at any other node that gets no gradient.
                None if !source.is_variable() => Some(source.zeros_like()?),
                None => None,
            })
        })
    }

    fn backward(&self, guard: &GroupGuard<'_>) -> Result<()> {
        let group = guard.group;
        let walk = self.with_walk(std::mem::take);
        let meetings = self.meetings.value.as_deref().unwrap_or_default();
        let active: Arc<[usize]> = meetings.iter().map(|(rank, _)| *rank).collect();
        let mut jobs: Vec<_> =
            meetings.iter().map(|(rank, meetings)| (*rank, (Vec::new(), meetings.as_slice()))).collect();
        let scattering = phase!(group, "scatter");
        for arrival in walk.arrivals.iter().filter_map(Weak::upgrade) {
            let _context = bind(arrival.gradient.device());
            let send = |Piece { rank, root, share }: &Piece| {
                let gradient = match share {
                    Share::Rows(axis, rows) => axis.cut(&arrival.gradient, rows)?,
                    Share::Times(factor) => arrival.gradient.affine(*factor, 0.0)?,
                    Share::LeftOut => return Ok(None),
                };
                PendingCopy::start(&gradient, root.device(), guard.route)
                    .map(Some)
                    .map_err(|error| group.blame(*rank, error.into()))
            };
            // Each travels while the next is cut, and the primary's own comes last.
            let pieces = arrival.pieces.value.as_deref().unwrap_or_default().iter().rev();
            let copies = pieces.clone().map(send).collect::<Result<Vec<_>>>()?;
            for (Piece { rank, root, .. }, copy) in pieces.zip(copies) {
                let gradient =
                    copy.map(PendingCopy::wait).transpose().map_err(|error| group.blame(*rank, error.into()))?;
                jobs[active.partition_point(|other| other < rank)].1.0.push((root.clone(), gradient));
            }
        }
        drop(scattering);
        if active[0] != 0 {
            jobs.insert(0, (0, (Vec::new(), &[])));
        }
        let (terms, inputs): (Vec<_>, Vec<_>) = guard
            .run(jobs, |communicator, (seeds, meetings)| self.replica_backward(communicator, &active, seeds, meetings))?
            .into_iter()
            .unzip();

        let _phase = phase!(group, "gather");
        let mut results = HashMap::new();
        if let Some(model) = &self.model {
            let totals = group.run_wide(|| add_up(terms, model.sources.len()))?;
            results.extend(model.sources.iter().zip(totals).filter_map(|(source, total)| Some((source.id(), total?))));
        }
        let mut inputs: Vec<InputGradient> = inputs.into_iter().flatten().collect();
        while let Some(input) = inputs.first().map(|(input, ..)| input.clone()) {
            let parts = inputs.extract_if(.., |(other, ..)| Arc::ptr_eq(other, &input));
            let parts: Vec<_> = parts.map(|(_, start, gradient)| (start, gradient)).collect();
            let _context = bind(input.source.device());
            let mut gradient = flat(&input.assemble(&parts, guard.route)?)?;
            if let Some(earlier) = results.remove(&input.source.id()) {
                gradient = (earlier.wait()? + gradient)?;
            }
            results.insert(input.source.id(), Total::of(gradient));
        }
        self.with_walk(|walk| walk.results = results);
        Ok(())
    }

    fn replica_backward(
        &self,
        communicator: &Communicator,
        active: &Arc<[usize]>,
        seeds: Vec<(Tensor, Option<Tensor>)>,
        meetings: &[Tensor],
    ) -> Result<(Totals, Vec<InputGradient>)> {
        let group = &self.group;
        let model = self.model.as_deref();
        let running = phase!(group, "backward", communicator.rank);
        let first_input = model.map_or(0, |model| model.sources.len());
        let mut origins = Vec::new();
        let pass = Pass::new(&communicator.among(active.clone()), seeds, meetings, |variable| {
            if let Some(leaf) = model.and_then(|model| model.by_rank[communicator.rank].get(&variable.id())) {
                return Ok(*leaf);
            }
            match self.origins.get(&variable.id()) {
                Some(Origin::Part { input, rows }) => origins.push((input.clone(), rows.start)),
                Some(_) => return Ok(None),
                None => return Err(captured_variable(variable)),
            }
            Ok(Some(first_input + origins.len() - 1))
        })?;
        let mut schedule = pass.schedule.clone();
        schedule.items.retain(|&item| item < first_input);
        let reduction =
            model.map(|model| ReduceToPrimary::begin(communicator, &model.buckets, &schedule)).transpose()?;
        let collector = pass.run(Collector { reduction, first_input, inputs: Vec::new() })?;
        drop(running);
        let _phase = phase!(group, "reduce", communicator.rank);
        let terms = collector.reduction.map(ReduceToPrimary::finish).transpose()?;
        let inputs = collector
            .inputs
            .into_iter()
            .map(|(index, gradient)| (origins[index].0.clone(), origins[index].1, gradient));
        Ok((terms.unwrap_or_default(), inputs.collect()))
    }
}
