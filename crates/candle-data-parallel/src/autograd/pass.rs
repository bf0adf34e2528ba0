//! One replica's backward, which hands over each gradient as soon as it is whole.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use candle_core::{DType, Device, Shape, Tensor, TensorId};
use runtime::variable;

use super::Origin;
use super::node::{link, node};
use crate::candle_internals::backward_order;
use crate::collective::Schedule;
use crate::error::{Error, Result, contain, invalid};
use crate::group::{Communicator, replica};

/// Where gradients go.
pub(crate) trait Sink: 'static {
    /// Called once for each item of the schedule, with `None` if a custom op gave it no gradient.
    fn put(&mut self, item: usize, gradient: Option<&Tensor>) -> Result<()>;
}

/// The variables of a replica's graph, each with the item that its gradient is for, if any.
pub(crate) type Leaves = HashMap<TensorId, Option<usize>>;

type Deliver = Rc<dyn Fn(TensorId, &Tensor) -> Result<()>>;

thread_local! {
    static RUNNING: RefCell<Option<(Communicator, Deliver)>> = const { RefCell::new(None) };
}

/// The communicator of the pass that this thread is running.
pub(super) fn running_communicator() -> Option<Communicator> {
    RUNNING.with_borrow(|pass| pass.as_ref().map(|(communicator, _)| communicator.clone()))
}

pub(crate) fn captured_variable(variable: &Tensor) -> Error {
    Error::Invalid(format!(
        "backward reached a variable of shape {:?} that came neither through the input nor through the model, so its \
         gradient would be lost; pass it in the input as `Whole(&tensor)`, make it a field of the model, or detach it",
        variable.dims()
    ))
}

/// A tensor, for the caller to fill, that hands its gradient to the running [`Pass`] as soon as that is whole.
///
/// candle tracks only what depends on a variable, so the hook hangs on an empty one, its *stub*. The stub's id
/// is returned too: by that, a walk of the graph recognises the hook.
pub(crate) fn gradient_hook(like: (&Shape, DType, &Device), origin: Option<Origin>) -> Result<(Tensor, TensorId)> {
    let stub = variable(0, DType::U8, like.2)?;
    let id = stub.id();
    let registration = origin.map(|origin| origin.register(id, None));
    let hook = node(&stub, like, move |_, gradient| {
        let _lives_with_the_hook = &registration;
        match RUNNING.with_borrow(|pass| pass.as_ref().map(|(_, deliver)| deliver.clone())) {
            Some(deliver) => deliver(id, gradient)?,
            // A closure may run a backward of its own, for variables that it made.
            None if replica().is_some() => {}
            None => invalid!(
                "`backward` was called on one replica's tensor: return it, or `gather` it, and call `backward` on the result"
            ),
        }
        Ok(None)
    })?;
    Ok((hook, id))
}

fn is_stub(variable: &Tensor) -> bool {
    variable.elem_count() == 0 && variable.dtype() == DType::U8
}

/// One tensor whose backward gives each root its gradient, or zeros.
fn common_root(seeds: &[(Tensor, Option<Tensor>)], device: &Device) -> Result<Option<Tensor>> {
    let seed = |(root, gradient): &(Tensor, Option<Tensor>)| {
        let gradient = gradient.clone();
        link(root, device, move |root, _| Ok(Some(gradient.clone().map_or_else(|| root.zeros_like(), Ok)?)))
    };
    let links = seeds.iter().filter(|(root, _)| root.track_op()).map(seed).collect::<Result<Vec<_>>>()?;
    Ok(if links.is_empty() { None } else { Some(Tensor::cat(&links, 0)?) })
}

/// What some tensors were computed from.
#[derive(Default)]
pub(crate) struct Reach {
    pub variables: Vec<Tensor>,
    pub nodes: usize,
}

impl Reach {
    pub fn of(roots: &[Tensor], device: &Device) -> Result<Self> {
        let tracked: Vec<_> = roots.iter().filter(|root| root.track_op()).map(|root| (root.clone(), None)).collect();
        let root =
            if let [(only, _)] = tracked.as_slice() { Some(only.clone()) } else { common_root(&tracked, device)? };
        let nodes = root.as_ref().map(backward_order).unwrap_or_default();
        Ok(Self {
            nodes: nodes.len(),
            variables: nodes.into_iter().filter(|node| node.is_variable()).cloned().collect(),
        })
    }
}

pub(crate) struct Pass {
    pub schedule: Schedule,
    communicator: Communicator,
    root: Option<Tensor>,
    hooks: HashMap<TensorId, usize>,
    variables: Vec<(usize, Tensor)>,
    /// Items whose gradient is zeros in the shape of a tensor.
    zeros: Vec<(usize, Tensor)>,
}

impl Pass {
    /// Plans a backward from `seeds`, which are roots with their gradients. A root without one is
    /// left out: what only it reaches gets zeros, as on one device, whatever its values. `meetings`
    /// are the nodes at which this replica's forward met the communicator's other members.
    pub fn new(
        communicator: &Communicator,
        seeds: Vec<(Tensor, Option<Tensor>)>,
        meetings: &[Tensor],
        mut classify: impl FnMut(&Tensor) -> Result<Option<usize>>,
    ) -> Result<Self> {
        let (seeds, left_out): (Vec<_>, Vec<_>) = seeds.into_iter().partition(|(_, gradient)| gradient.is_some());
        let mut root = common_root(&seeds, &communicator.device)?;
        if !meetings.is_empty() {
            // Every replica must attend each meeting that any of them reaches. Walking those first,
            // oldest first, also makes them all come in one order: the newest first.
            let own: HashSet<_> = root.iter().flat_map(backward_order).map(Tensor::id).collect();
            let reached: Vec<usize> =
                (0..meetings.len()).filter(|&index| own.contains(&meetings[index].id())).collect();
            let all: BTreeSet<usize> = communicator
                .exchange(("the backward of `SyncBatchNorm`", usize::MAX), reached)?
                .into_iter()
                .flatten()
                .collect();
            let attended = all.into_iter().filter_map(|index| Some((meetings.get(index)?.clone(), None)));
            root = common_root(&attended.chain(seeds).collect::<Vec<_>>(), &communicator.device)?;
        }

        let meetings: HashSet<_> = meetings.iter().map(Tensor::id).collect();
        let mut schedule = Schedule { items: Vec::new(), meetings: (!meetings.is_empty()).then(Vec::new) };
        let mut hooks = HashMap::new();
        let mut variables = Vec::new();
        for node in root.iter().flat_map(backward_order) {
            if node.is_variable() {
                match classify(node)? {
                    // A hook's gradient arrives during backward, and a plain variable's after it.
                    Some(item) if is_stub(node) => {
                        hooks.insert(node.id(), item);
                        schedule.items.push(item);
                    }
                    Some(item) => variables.push((item, node.clone())),
                    None => {}
                }
            } else if let Some(positions) = schedule.meetings.as_mut().filter(|_| meetings.contains(&node.id())) {
                positions.push(schedule.items.len());
            }
        }
        schedule.items.extend(variables.iter().map(|(item, _)| item));

        let mut zeros = Vec::new();
        let left_out = common_root(&left_out, &communicator.device)?;
        if let Some(nodes) = left_out.as_ref().map(backward_order) {
            let reached: HashSet<_> =
                hooks.keys().copied().chain(variables.iter().map(|(_, leaf)| leaf.id())).collect();
            for pair in nodes.windows(2).filter(|pair| pair[1].is_variable() && !reached.contains(&pair[1].id())) {
                // A hook comes just before its stub.
                let like = pair[usize::from(!is_stub(pair[1]))].detach();
                zeros.extend(classify(pair[1])?.map(|item| (item, like)));
            }
        }
        schedule.items.extend(zeros.iter().map(|(item, _)| item));
        Ok(Self { schedule, communicator: communicator.clone(), root, hooks, variables, zeros })
    }

    /// Puts a gradient into `sink` for the items of the schedule.
    pub fn run<S: Sink>(mut self, sink: S) -> Result<S> {
        let zeros = std::mem::take(&mut self.zeros);
        let mut sink = self.walk(sink)?;
        zeros.iter().try_for_each(|(item, like)| sink.put(*item, Some(&like.zeros_like()?)))?;
        Ok(sink)
    }

    fn walk<S: Sink>(self, sink: S) -> Result<S> {
        let Some(root) = self.root else { return Ok(sink) };
        let sink = Rc::new(RefCell::new(sink));
        let for_hooks = sink.clone();
        let hooks = self.hooks;
        let deliver = move |id, gradient: &Tensor| {
            hooks.get(&id).map_or(Ok(()), |&item| for_hooks.borrow_mut().put(item, Some(gradient)))
        };
        RUNNING.set(Some((self.communicator, Rc::new(deliver))));
        let gradients = contain(|| Ok(root.backward()?));
        RUNNING.set(None);
        let mut gradients = gradients?;
        let Some(mut sink) = Rc::into_inner(sink).map(RefCell::into_inner) else {
            invalid!("a backward is still running")
        };
        for (item, variable) in self.variables {
            sink.put(item, gradients.remove(&variable).map(|gradient| gradient.detach()).as_ref())?;
        }
        Ok(sink)
    }
}
