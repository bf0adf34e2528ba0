//! One replica's backward, which hands over each gradient as soon as it is whole.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor, TensorId};

use super::HookSwitch;
use super::hook::{is_placeholder, is_stub};
use super::node::link;
use crate::candle_internals::{backward_order, says_gradient_is_missing};
use crate::collective::Schedule;
use crate::error::{Error, Result, contain, invalid};
use crate::group::Communicator;

/// Where gradients go.
pub(crate) trait Sink: 'static {
    /// Called once for each item of the schedule, with `None` if a custom op gave it no gradient.
    /// A plain variable's gradient still has its graph.
    fn put(&mut self, item: usize, gradient: Option<&Tensor>) -> Result<()>;
}

type Deliver = Rc<dyn Fn(TensorId, &Tensor) -> Result<()>>;

thread_local! {
    static RUNNING: RefCell<Option<(Communicator, Deliver)>> = const { RefCell::new(None) };
}

/// The communicator of the pass that this thread is running.
pub(super) fn running_communicator() -> Option<Communicator> {
    RUNNING.with_borrow(|pass| pass.as_ref().map(|(communicator, _)| communicator.clone()))
}

/// Hands the gradient of the hook with this stub to the pass that this thread is running, if there is one.
pub(super) fn deliver(stub: TensorId, gradient: &Tensor) -> Option<Result<()>> {
    RUNNING.with_borrow(|pass| pass.as_ref().map(|(_, deliver)| deliver.clone())).map(|deliver| deliver(stub, gradient))
}

/// A root of a backward, with its gradient or with none.
pub(crate) type Seed = (Tensor, Option<Tensor>);

/// One tensor whose backward gives each root its gradient, or zeros.
pub(super) fn common_root(seeds: &[Seed], device: &Device) -> Result<Option<Tensor>> {
    let seed = |(root, gradient): &Seed| {
        let gradient = gradient.clone();
        link(root, device, move |root, _| Ok(Some(gradient.clone().map_or_else(|| root.zeros_like(), Ok)?)))
    };
    let links = seeds.iter().filter(|(root, _)| root.track_op()).map(seed).collect::<Result<Vec<_>>>()?;
    Ok(if links.is_empty() { None } else { Some(Tensor::cat(&links, 0)?) })
}

pub(crate) struct Pass {
    pub schedule: Schedule,
    communicator: Communicator,
    seeds: Vec<Seed>,
    /// Every hook in the order of backward, with its stub and its item.
    hooks: Vec<(Tensor, TensorId, Option<usize>)>,
    variables: Vec<(usize, Tensor)>,
    /// Items whose gradient is zeros in the shape of a tensor.
    zeros: Vec<(usize, Tensor)>,
}

/// What the hooks of a running pass share.
struct Deliveries<S> {
    sink: S,
    /// The items of the hooks that have yet to fire, by stub.
    awaited: HashMap<TensorId, Option<usize>>,
    /// The stubs of hooks that get only a stand-in gradient.
    absent: HashSet<TensorId>,
}

impl Pass {
    /// Plans a backward from `seeds`. A root without a gradient is left out: what only it reaches gets
    /// zeros, as on one device, whatever its values. `meetings` are the nodes at which this replica's forward
    /// met the communicator's other members. `item_of` says where a variable's gradient goes.
    pub fn new(
        communicator: &Communicator,
        seeds: Vec<Seed>,
        meetings: &[Tensor],
        mut item_of: impl FnMut(&Tensor) -> Result<Option<usize>>,
    ) -> Result<Self> {
        let device = &communicator.device;
        let (mut seeds, left_out): (Vec<_>, Vec<_>) = seeds.into_iter().partition(|(_, gradient)| gradient.is_some());
        if !meetings.is_empty() {
            seeds.splice(..0, meetings_to_attend(communicator, &seeds, meetings)?);
        }
        let meetings: HashSet<_> = meetings.iter().map(Tensor::id).collect();
        let mut schedule = Schedule { items: Vec::new(), meetings: (!meetings.is_empty()).then(Vec::new) };
        let mut hooks = Vec::new();
        let mut variables = Vec::new();
        let mut reached = HashSet::new();
        let root = common_root(&seeds, device)?;
        for pair in root.as_ref().map(backward_order).unwrap_or_default().windows(2) {
            let node = pair[1];
            if let Some(positions) = schedule.meetings.as_mut().filter(|_| meetings.contains(&node.id())) {
                positions.push(schedule.items.len());
            }
            if !node.is_variable() || is_placeholder(node) {
                continue;
            }
            reached.insert(node.id());
            let item = item_of(node)?;
            // A hook comes just before its stub. Its gradient arrives during backward, and a variable's after it.
            if is_stub(node) {
                hooks.push((pair[0].clone(), node.id(), item));
                schedule.items.extend(item);
            } else {
                variables.extend(item.map(|item| (item, node.clone())));
            }
        }

        let mut zeros = Vec::new();
        let left_out = common_root(&left_out, device)?;
        for pair in left_out.as_ref().map(backward_order).unwrap_or_default().windows(2) {
            if pair[1].is_variable() && !is_placeholder(pair[1]) && !reached.contains(&pair[1].id()) {
                let like = pair[usize::from(!is_stub(pair[1]))].detach();
                zeros.extend(item_of(pair[1])?.map(|item| (item, like)));
            }
        }
        schedule.items.extend(variables.iter().chain(&zeros).map(|(item, _)| item));
        Ok(Self { schedule, communicator: communicator.clone(), seeds, hooks, variables, zeros })
    }

    /// Puts a gradient into `sink` for the items of the schedule. `switch` is that of the model's hooks.
    pub fn run<S: Sink>(mut self, sink: S, switch: Option<&HookSwitch>) -> Result<S> {
        let awaited = self.hooks.iter().map(|(_, stub, item)| (*stub, *item)).collect();
        let deliveries = Rc::new(RefCell::new(Deliveries { sink, awaited, absent: HashSet::new() }));
        let mut gradients = loop {
            match self.backward(&deliveries) {
                // A custom op may give a variable no gradient, but candle panics if it gives a hook none. So seed
                // the hook that was next, and go again. Later passes run on variables, if they can.
                Err(Error::Panic(message)) if says_gradient_is_missing(&message) => {
                    let mut deliveries = deliveries.borrow_mut();
                    match self.hooks.iter().find(|(_, stub, _)| deliveries.awaited.contains_key(stub)) {
                        Some((hook, stub, _)) if deliveries.absent.insert(*stub) => {
                            self.seeds.push((hook.clone(), None))
                        }
                        _ => return Err(Error::Panic(message)),
                    }
                    switch.map(HookSwitch::turn_off);
                }
                outcome => break outcome?,
            }
        };
        let Some(Deliveries { mut sink, .. }) = Rc::into_inner(deliveries).map(RefCell::into_inner) else {
            invalid!("a backward is still running")
        };
        for (item, variable) in self.variables {
            sink.put(item, gradients.remove(&variable).as_ref())?;
        }
        drop(gradients);
        self.zeros.iter().try_for_each(|(item, like)| sink.put(*item, Some(&like.zeros_like()?)))?;
        Ok(sink)
    }

    fn backward<S: Sink>(&self, deliveries: &Rc<RefCell<Deliveries<S>>>) -> Result<GradStore> {
        let Some(root) = common_root(&self.seeds, &self.communicator.device)? else { return Ok(GradStore::default()) };
        let deliveries = deliveries.clone();
        let deliver = move |stub, gradient: &Tensor| {
            let Deliveries { sink, awaited, absent } = &mut *deliveries.borrow_mut();
            let gradient = Some(gradient).filter(|_| !absent.contains(&stub));
            awaited.remove(&stub).flatten().map_or(Ok(()), |item| sink.put(item, gradient))
        };
        RUNNING.set(Some((self.communicator.clone(), Rc::new(deliver))));
        let gradients = contain(|| Ok(root.backward()?));
        RUNNING.set(None);
        gradients
    }
}

/// Every replica must attend each meeting that any of them reaches. As the first seeds, oldest first, the
/// meetings also come in one order on all of them: the newest first.
fn meetings_to_attend(communicator: &Communicator, seeds: &[Seed], meetings: &[Tensor]) -> Result<Vec<Seed>> {
    let root = common_root(seeds, &communicator.device)?;
    let nodes: HashSet<_> = root.iter().flat_map(backward_order).map(Tensor::id).collect();
    let own: Vec<usize> = (0..meetings.len()).filter(|&index| nodes.contains(&meetings[index].id())).collect();
    let all = communicator.exchange(("the backward of a collective or of `SyncBatchNorm`", usize::MAX), own)?;
    let all: BTreeSet<usize> = all.into_iter().flatten().collect();
    Ok(all.into_iter().filter_map(|index| Some((meetings.get(index)?.clone(), None))).collect())
}
