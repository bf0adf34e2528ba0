//! The replicas' graphs behind a [`Join`], and their backward.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once, Weak};
use std::thread::{self, ThreadId};

use candle_core::{Device, Tensor, TensorId};
use parking_lot::Mutex;
use runtime::{PendingCopy, bind, copy_into, warn};

use super::hook::is_stub;
use super::node::{link, node};
use super::pass::Seed;
use super::{Input, Join, Leaves, Origin, Pass, Reach, ReplicaGraph, Sink};
use crate::axis::Axis;
use crate::collective::{Buckets, ReduceToPrimary, Total, Totals, add_up};
use crate::error::{Result, invalid};
use crate::group::{Communicator, DeviceGroup, GroupGuard, PendingCheck, phase, with_deep_stack_if};
use crate::unreached::Unreached;

/// A larger graph could overflow the caller's stack, if the caller got to hold it.
const MOST_NODES_TO_SHOW: usize = 5000;

/// A model's tensors, whose gradients travel in buckets.
pub(crate) struct ModelLeaves {
    pub sources: Vec<Tensor>,
    pub buckets: Arc<Buckets>,
    /// Each rank's leaves, whose items index `sources`.
    pub by_rank: Vec<Arc<Leaves>>,
    pub unreached: Unreached,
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
pub(super) struct DeepDrop<T> {
    values: Vec<T>,
    primary: Device,
    is_deep: bool,
}

impl<T> Drop for DeepDrop<T> {
    fn drop(&mut self) {
        let _context = bind(&self.primary);
        with_deep_stack_if(self.is_deep, || self.values.clear());
    }
}

/// The replicas' tensors behind one output.
pub(super) struct Pieces {
    list: DeepDrop<Piece>,
    /// Keeps the caller's tensors that the graphs start at, so that no other thread frees those.
    _graph: Arc<HiddenGraph>,
}

impl Drop for Pieces {
    /// Each tensor of a graph takes a driver call to free, and the GPUs may be waiting for the caller's next work.
    /// So the other GPUs' large graphs drop on a thread each.
    fn drop(&mut self) {
        if !self.list.is_deep || self.list.primary.is_cpu() {
            return;
        }
        let primary = self.list.primary.clone();
        let is_far = |piece: &mut Piece| piece.root.device().location() != primary.location();
        let far: Vec<Piece> = self.list.values.extract_if(.., is_far).collect();
        thread::scope(|scope| {
            for piece in far {
                let own = DeepDrop { primary: piece.root.device().clone(), values: vec![piece], is_deep: true };
                // If there is no thread to be had, it drops here.
                let _ = thread::Builder::new().spawn_scoped(scope, move || drop(own));
            }
            drop(DeepDrop { values: std::mem::take(&mut self.list.values), primary, is_deep: true });
        });
    }
}

/// Outputs whose gradient has yet to go to the replicas, each with that gradient.
type Arrivals = Mutex<Vec<(Arc<Pieces>, Tensor)>>;

/// The state of one backward of the caller's. Several threads may each run one on the same graph.
#[derive(Default)]
struct Walk {
    /// The join's gradient keeps these alive, so a backward that fails leaves none for the next.
    arrivals: Weak<Arrivals>,
    /// The flat gradient of each of the caller's tensors so far.
    results: HashMap<TensorId, Total>,
    /// Tensors of the primary that would otherwise be freed while another GPU is current.
    spent: Vec<Tensor>,
    /// For the first run of the replicas, and so for the later ones too.
    check: Option<PendingCheck>,
}

pub(super) struct HiddenGraph {
    group: Arc<DeviceGroup>,
    model: Option<Arc<ModelLeaves>>,
    /// Each rank that has a graph, with its meetings.
    meetings: DeepDrop<(usize, Vec<Tensor>)>,
    /// The origin of each reached variable that is not the model's.
    origins: HashMap<TensorId, Origin>,
    /// Whether the graph starts at the caller's own variables alone, so that their gradients can keep theirs.
    shows_gradient_graphs: bool,
    walks: Mutex<HashMap<ThreadId, Walk>>,
    walks_started: AtomicUsize,
}

/// The gradient of one replica's part of an input.
struct InputGradient {
    input: Arc<Input>,
    piece: Piece,
    start: usize,
    /// Whether a hook delivered it, which gets only a gradient's values.
    lost_its_graph: bool,
}

/// What one replica's backward gave.
struct Contribution {
    terms: Totals,
    inputs: Vec<InputGradient>,
    /// The graph of the gradients of inputs.
    graph: ReplicaGraph,
}

/// Collects one replica's gradients: the model's for the sum, and the others as they are.
struct Collector {
    reduction: Option<ReduceToPrimary>,
    /// Items from this one on are not the model's.
    first_input: usize,
    kept: Vec<(usize, Tensor)>,
}

impl Sink for Collector {
    fn put(&mut self, item: usize, gradient: Option<&Tensor>) -> Result<()> {
        match &mut self.reduction {
            Some(reduction) if item < self.first_input => reduction.put(item, gradient)?,
            _ => self.kept.extend(gradient.map(|gradient| (item, gradient.clone()))),
        }
        Ok(())
    }
}

impl HiddenGraph {
    pub fn new(
        group: &Arc<DeviceGroup>,
        device: &Device,
        model: Option<&Arc<ModelLeaves>>,
        replicas: Vec<ReplicaGraph>,
        origins: HashMap<TensorId, Origin>,
    ) -> Self {
        let is_deep = replicas.iter().any(ReplicaGraph::is_deep);
        let is_alone = group.devices.len() == 1 && origins.is_empty();
        let shows_gradient_graphs = is_alone && replicas[0].reach.nodes <= MOST_NODES_TO_SHOW;
        let values = replicas.into_iter().map(|replica| (replica.rank, replica.meetings)).collect();
        let meetings = DeepDrop { values, primary: device.clone(), is_deep };
        let walks_started = AtomicUsize::new(0);
        Self {
            group: group.clone(),
            model: model.cloned(),
            meetings,
            origins,
            shows_gradient_graphs,
            walks: Mutex::default(),
            walks_started,
        }
    }

    pub fn hide(self: &Arc<Self>, values: Vec<Piece>) -> Arc<Pieces> {
        let list = DeepDrop { values, primary: self.meetings.primary.clone(), is_deep: self.meetings.is_deep };
        Arc::new(Pieces { list, _graph: self.clone() })
    }

    /// The caller's tensor that a leaf of this rank's graph stands for.
    pub fn source_of(&self, rank: usize, leaf: &Tensor) -> Option<&Tensor> {
        match self.model.as_ref().and_then(|model| Some((model, model.by_rank[rank].get(leaf.id())?))) {
            Some((model, item)) => item.map(|item| &model.sources[item]),
            None => self.origins.get(&leaf.id())?.source(),
        }
    }

    fn with_walk<T>(&self, work: impl FnOnce(&mut Walk) -> T) -> T {
        work(self.walks.lock().entry(thread::current().id()).or_default())
    }

    /// Keeps an output's gradient. The first output of a backward gets a token to give `join` as its gradient.
    pub fn arrive(&self, join: &Tensor, pieces: &Arc<Pieces>, gradient: &Tensor) -> Result<Option<Tensor>> {
        let arrival = (pieces.clone(), gradient.clone());
        if let Some(arrivals) = self.with_walk(|walk| walk.arrivals.upgrade()) {
            arrivals.lock().push(arrival);
            return Ok(None);
        }
        self.model.iter().for_each(|model| model.unreached.report());
        if self.walks_started.fetch_add(1, Ordering::Relaxed) == 1 {
            self.warn_of_second_derivatives();
        }
        let arrivals = Arc::new(Mutex::new(vec![arrival]));
        self.with_walk(|walk| *walk = Walk { arrivals: Arc::downgrade(&arrivals), ..Walk::default() });
        let token = link(join, join.device(), move |_, _| {
            let _lives_with_the_token = &arrivals;
            Ok(None)
        })?;
        Ok(Some(token))
    }

    /// A loss that holds the weights' gradients cannot be told from a second, ordinary one, so both get this.
    fn warn_of_second_derivatives(&self) {
        let has_variable_input = || self.origins.values().filter_map(Origin::source).any(Tensor::is_variable);
        if self.model.is_some() && !self.shows_gradient_graphs && !has_variable_input() {
            self.group.warn_once("second derivatives", || {
                "`backward` ran twice through one parallel call. If the second loss was built from the weights' gradients, \
                 note that it treats them as constants: to differentiate them, call `backward` inside the closure"
                    .into()
            });
        }
    }

    /// The gradient of one of the caller's tensors. `spent` is the gradient of the node that asks.
    pub fn take_gradient(self: &Arc<Self>, source: &Tensor, spent: &Tensor) -> Result<Option<Tensor>> {
        self.run_replicas()?;
        let gradient = self.with_walk(|walk| {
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
    }

    /// Runs the replicas' backward from the outputs that have arrived since it last did, if any have.
    pub fn run_replicas(self: &Arc<Self>) -> Result<()> {
        let arrivals = self.with_walk(|walk| walk.arrivals.upgrade()).map(|all| std::mem::take(&mut *all.lock()));
        let Some(arrivals) = arrivals.filter(|arrivals| !arrivals.is_empty()) else { return Ok(()) };
        let check = self.group.enter_with_later_check(|guard| {
            let active: Arc<[usize]> = self.meetings.values.iter().map(|(rank, _)| *rank).collect();
            let mut jobs: Vec<_> =
                active.iter().copied().zip(self.scatter_gradients(guard, &active, &arrivals)?).collect();
            // The sums arrive on the primary, even if it had no rows.
            if active[0] != 0 {
                jobs.insert(0, (0, Vec::new()));
            }
            let contributions =
                guard.run(jobs, |communicator, seeds| self.replica_backward(communicator, &active, seeds))?;
            let is_deep = contributions.iter().any(|contribution| contribution.graph.is_deep());
            let mut results = self.with_walk(|walk| std::mem::take(&mut walk.results));
            for (source, mut total) in with_deep_stack_if(is_deep, || self.gather_gradients(guard, contributions))? {
                if let Some(earlier) = results.remove(&source.id()) {
                    let _context = bind(source.device());
                    total = Total::of((earlier.wait()? + total.wait()?)?);
                }
                results.insert(source.id(), total);
            }
            self.with_walk(|walk| walk.results = results);
            Ok(())
        })?;
        self.with_walk(|walk| walk.check = walk.check.take().or(Some(check)));
        Ok(())
    }

    /// Waits for the checksums of this backward's copies. It must be called at or after the join, and the later that
    /// is, the more work the GPUs have in the meantime.
    pub fn check_copies(&self) -> Result<()> {
        self.with_walk(|walk| walk.check.take()).map_or(Ok(()), |check| self.group.check(check))
    }

    /// Each active rank's seeds.
    fn scatter_gradients(
        &self,
        guard: &GroupGuard<'_>,
        active: &[usize],
        arrivals: &[(Arc<Pieces>, Tensor)],
    ) -> Result<Vec<Vec<Seed>>> {
        let _phase = phase!(self.group, "scatter");
        let mut seeds = vec![Vec::new(); active.len()];
        for (pieces, gradient) in arrivals {
            let _context = bind(gradient.device());
            let send = |Piece { rank, root, share }: &Piece| {
                let gradient = match share {
                    Share::Rows(axis, rows) => axis.cut(gradient, rows)?,
                    Share::Times(factor) => gradient.affine(*factor, 0.0)?,
                    Share::LeftOut => return Ok(None),
                };
                let copy = PendingCopy::start(&gradient, root.device(), guard.route);
                copy.map(Some).map_err(|error| self.group.blame(*rank, error.into()))
            };
            // Each travels while the next is cut, and the primary's own comes last.
            let copies = pieces.list.values.iter().rev().map(send).collect::<Result<Vec<_>>>()?;
            for (Piece { rank, root, .. }, copy) in pieces.list.values.iter().rev().zip(copies) {
                let gradient =
                    copy.map(PendingCopy::wait).transpose().map_err(|error| self.group.blame(*rank, error.into()))?;
                seeds[active.partition_point(|other| other < rank)].push((root.clone(), gradient));
            }
        }
        Ok(seeds)
    }

    fn replica_backward(
        &self,
        communicator: &Communicator,
        active: &Arc<[usize]>,
        seeds: Vec<Seed>,
    ) -> Result<Contribution> {
        let rank = communicator.rank;
        let model = self.model.as_deref();
        let leaves = model.map(|model| &*model.by_rank[rank]);
        let meetings = self.meetings.values.iter().find(|(other, _)| *other == rank).map_or(&[][..], |(_, own)| own);
        let running = phase!(self.group, "backward", rank);
        let first_input = model.map_or(0, |model| model.sources.len());
        let mut parts = Vec::new();
        let pass = Pass::new(&communicator.among(active.clone()), seeds, meetings, |variable| {
            if let Some(item) = leaves.and_then(|leaves| leaves.get(variable.id())) {
                return Ok(item);
            }
            match self.origins.get(&variable.id()) {
                Some(Origin::Part { input, rows }) => parts.push((input, rows, is_stub(variable))),
                Some(_) => return Ok(None),
                None => invalid!(
                    "backward reached a variable of shape {:?} that came neither through the input nor through the model, so \
                     its gradient would be lost; pass it in the input as `Whole(&tensor)`, make it a field of the model, or \
                     detach it",
                    variable.dims()
                ),
            }
            Ok(Some(first_input + parts.len() - 1))
        })?;
        let mut schedule = pass.schedule.clone();
        schedule.items.retain(|&item| item < first_input);
        let begin = |model: &ModelLeaves| ReduceToPrimary::begin(communicator, &model.buckets, &schedule);
        let reduction = model.filter(|_| !self.shows_gradient_graphs).map(begin).transpose()?;
        let collector = Collector { reduction, first_input, kept: Vec::new() };
        let Collector { reduction, kept, .. } = pass.run(collector, leaves.map(|leaves| &*leaves.switch))?;
        drop(running);

        let _phase = phase!(self.group, "reduce", rank);
        let mut terms = reduction.map(ReduceToPrimary::finish).transpose()?.unwrap_or_default();
        terms.resize_with(first_input, || None);
        let mut inputs = Vec::new();
        for (item, root) in kept {
            let Some(&(input, rows, lost_its_graph)) = item.checked_sub(first_input).map(|index| &parts[index]) else {
                terms[item] = Some(Total::of(root.flatten_all()?));
                continue;
            };
            let share = input.axis.map_or(Share::Times(1.0), |axis| Share::Rows(axis, rows.clone()));
            inputs.push(InputGradient {
                input: input.clone(),
                piece: Piece { rank, root, share },
                start: rows.start,
                lost_its_graph,
            });
        }
        let roots: Vec<_> = inputs.iter().map(|gradient| gradient.piece.root.clone()).collect();
        let graph =
            ReplicaGraph { rank, reach: Reach::of(&roots, &communicator.device, None)?, meetings: meetings.to_vec() };
        Ok(Contribution { terms, inputs, graph })
    }

    /// Each of the caller's tensors that got a gradient, with that.
    fn gather_gradients(
        &self,
        guard: &GroupGuard<'_>,
        contributions: Vec<Contribution>,
    ) -> Result<Vec<(Tensor, Total)>> {
        let _phase = phase!(self.group, "gather");
        let mut terms = Vec::new();
        let mut graphs = Vec::new();
        let mut inputs: Vec<Vec<InputGradient>> = Vec::new();
        let mut places = HashMap::new();
        for contribution in contributions {
            terms.push(contribution.terms);
            let has_graph = self.meetings.values.iter().any(|(rank, _)| *rank == contribution.graph.rank);
            graphs.extend(has_graph.then_some(contribution.graph));
            for gradient in contribution.inputs {
                let place = *places.entry(Arc::as_ptr(&gradient.input)).or_insert(inputs.len());
                inputs.resize_with(inputs.len().max(place + 1), Vec::new);
                inputs[place].push(gradient);
            }
        }
        let mut results = Vec::new();
        if let Some(model) = &self.model {
            let totals = self.group.run_wide(|| add_up(terms, model.sources.len()))?;
            results
                .extend(model.sources.iter().zip(totals).filter_map(|(source, total)| Some((source.clone(), total?))));
        }
        // As on one device, the gradient of a variable can be differentiated again. So it is an output of a new join.
        let primary = &self.meetings.primary;
        let join = Join::new(&self.group, primary, self.model.as_ref(), graphs, |id| self.origins.get(&id).cloned())?;
        for parts in inputs {
            let source = parts[0].input.source.clone();
            let _context = bind(source.device());
            let gradient = self.assemble(guard, join.as_ref(), parts)?;
            results.push((source, Total::of(gradient.flatten_all()?)));
        }
        Ok(results)
    }

    /// The gradient of an input, from those of its parts.
    fn assemble(&self, guard: &GroupGuard<'_>, join: Option<&Join>, parts: Vec<InputGradient>) -> Result<Tensor> {
        // The input may live on another GPU, which is then current, and the primary's parts must not be freed there.
        let values = parts.iter().map(|part| part.piece.root.clone()).collect();
        let _last_references = DeepDrop { values, primary: self.meetings.primary.clone(), is_deep: false };
        let input = parts[0].input.clone();
        let source = &input.source;
        let values = input.assemble(parts.iter().map(|part| (part.start, &part.piece.root)), guard.route)?;
        let is_near = source.device().is_cpu() || source.device().same_device(&self.meetings.primary);
        let lost_its_graph = parts.iter().any(|part| part.lost_its_graph);
        let pieces: Vec<Piece> =
            parts.into_iter().map(|part| part.piece).filter(|piece| piece.root.track_op()).collect();
        let gradient = match join {
            Some(join) if is_near && !pieces.is_empty() => join.output(source.shape(), source.dtype(), pieces)?,
            _ if source.is_variable() && (lost_its_graph || !is_near && !pieces.is_empty()) => {
                constant_with_a_warning(source)?
            }
            _ => return Ok(values),
        };
        copy_into(&gradient, &values, guard.route)?;
        Ok(gradient.to_device(source.device())?)
    }
}

/// Room for a gradient of `variable` that lacks its graph, and says so if a later backward comes to it.
fn constant_with_a_warning(variable: &Tensor) -> Result<Tensor> {
    static WARNED: Once = Once::new();
    node(variable, (variable.shape(), variable.dtype(), variable.device()), |_, _| {
        WARNED.call_once(|| {
            warn(
                "a loss depends on a gradient that came through `gather`, or to another GPU, and treats it as a constant. \
                 For second derivatives, use `DataParallel::call` with inputs on the primary; otherwise detach the gradient",
            )
        });
        Ok(None)
    })
}
