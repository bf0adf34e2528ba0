//! Nodes with a backward of their own, and any number of inputs and outputs.
//!
//! A [`Walk`](crate::Walk) takes such a node whole. candle's own backward must work too, and knows only small custom
//! ops, so it sees these, where a *token* is one number that nothing reads:
//!
//! ```text
//! first input -------------------------------> head --> each output, unless the head is the only one
//! other inputs --> a token each --> one token --^
//! ```
//! The head runs the backward. The gradients go around the tokens, through a [`Relay`].

use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Weak};
use std::thread::{self, ThreadId};

use candle_core::op::Op;
use candle_core::{CpuStorage, CustomOp1, CustomOp2, DType, Device, Layout, Result, Shape, Tensor, TensorId, bail};
use parking_lot::Mutex;

use crate::graph::{Marked, Order, custom_op, with_op};

/// How a backward runs.
#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// Whether the gradients get a graph, so that they can be differentiated.
    pub is_tracked: bool,
    /// Whatever the caller of the walk has to tell its nodes.
    pub context: Option<&'a dyn Any>,
}

/// The number under which a node that [takes over a ReLU](crate::Operation::taking_over_relu) gets the gradient of that.
pub const BEHIND_RELU: usize = usize::MAX;

/// What the backward of a node is asked for.
pub struct Request<'a> {
    /// The node's inputs.
    pub inputs: &'a [Tensor],
    /// Whether each needs a gradient.
    pub needs: &'a [bool],
    /// Each output that has a gradient, by its number, with that.
    pub gradients: Vec<(usize, Tensor)>,
    /// For an [adding](crate::Operation::adding) node: the first input's gradient so far, if it has any.
    pub earlier: Option<Tensor>,
    /// Those of the running backward.
    pub options: Options<'a>,
}

/// The answer to a [`Request`]. Each needed input is asked for once: the first, and then the others from the last on.
pub struct Gradients(Box<dyn FnMut(usize) -> Result<Option<Tensor>> + Send>);

impl Gradients {
    /// Gradients that are finished only when they are asked for, by the number of their input.
    pub fn lazy(gradient_of: impl FnMut(usize) -> Result<Option<Tensor>> + Send + 'static) -> Self {
        Self(Box::new(gradient_of))
    }

    pub(crate) fn take(&mut self, input: usize) -> Result<Option<Tensor>> {
        self.0(input)
    }
}

impl From<Vec<Option<Tensor>>> for Gradients {
    fn from(mut gradients: Vec<Option<Tensor>>) -> Self {
        Self::lazy(move |input| Ok(gradients.get_mut(input).and_then(Option::take)))
    }
}

type Definition = Box<dyn Fn(&[Tensor]) -> Result<Tensor> + Send + Sync>;

/// How a node gives gradients that have a graph.
pub(crate) enum Twice {
    Never,
    /// Its backward does, when it is asked to.
    Itself,
    /// By the graph of this function from its inputs to its one output.
    Definition(Definition),
}

pub(crate) fn no_second_derivative<T>(name: &str) -> Result<T> {
    bail!(
        "`{name}` has no second derivative, which `nn::gradients` needs: write that part in plain tensor operations, or \
         use `nn::backward` for a gradient that is not differentiated again"
    )
}

type Backward = Box<dyn Fn(Request<'_>) -> Result<Gradients> + Send + Sync>;

/// Makes a node whose outputs are the gradients that candle's backward got from another, for these of its outputs'.
pub(crate) type SecondOrder = fn(&Arc<Node>, &[(usize, Tensor)]) -> Node;

/// For each of some variables, a node that has it as an input.
pub(crate) type Users = HashMap<TensorId, Arc<Node>>;

pub(crate) struct Node {
    pub name: &'static str,
    pub backward: Backward,
    pub twice: Twice,
    pub inputs: Vec<Tensor>,
    /// Whether its backward is only an error, which a walk must not skip.
    pub refuses: bool,
    /// The order in which it takes over its first input's gradient so far, to add to that.
    pub adds: Option<Order>,
    /// See [`Operation::taking_over_relu`](crate::Operation::taking_over_relu).
    pub takes_over_relu: bool,
    pub second_order: SecondOrder,
    /// See [`Operation::chained`](crate::Operation::chained).
    pub find_earlier_users: Option<fn(&Node) -> Result<Users>>,
    pub note: Option<Box<dyn Any + Send + Sync>>,
    relays: Mutex<HashMap<ThreadId, Relay>>,
}

/// What one of candle's backwards has left with a node. candle names no backward, so its thread stands for it.
#[derive(Default)]
struct Relay {
    /// The head's gradient keeps these alive, so a backward that fails leaves none for the next.
    of_outputs: Weak<OutputGradients>,
    of_inputs: Option<InputGradients>,
    /// The variables whose gradients a later node has left to this one to mark.
    to_mark: HashSet<TensorId>,
}

type OutputGradients = Mutex<Vec<(usize, Tensor)>>;

struct InputGradients {
    gradients: Gradients,
    /// candle's gradients of variables can be differentiated, so ours must not pass for constants.
    second_order: Option<Outputs>,
    earlier_users: Users,
    untaken: usize,
}

/// The role of one tensor in a node's picture.
pub(crate) enum Link {
    Input(Arc<Node>, usize),
    Head {
        node: Arc<Node>,
        is_output: bool,
    },
    Output(Arc<Node>, usize),
    /// No part of a node: it only holds a value for as long as its tensor lives.
    Note(Box<dyn Any + Send + Sync>),
}

fn token(len: usize) -> Result<Tensor> {
    Tensor::zeros(len, DType::F32, &Device::Cpu)
}

fn linked(values: &Tensor, parent: &Tensor, link: Link, is_variable: bool) -> Result<Tensor> {
    with_op(values, Op::CustomOp1(parent.clone(), Arc::new(Box::new(link))), is_variable)
}

/// A variable on the memory of `values`, which carries `note`.
pub fn noted_variable(values: &Tensor, note: impl Any + Send + Sync) -> Result<Tensor> {
    linked(values, &token(0)?, Link::Note(Box::new(note)), true)
}

/// The note of a [`noted_variable`], or of the output of a [noted](crate::Operation::noted) operation, if it is a `T`.
pub fn note_of<T: Any>(tensor: &Tensor) -> Result<Option<&T>> {
    Ok(match custom_op(tensor)? {
        Some(Link::Note(note)) => note.downcast_ref(),
        Some(Link::Head { node, .. }) => node.note.as_ref().and_then(|note| note.downcast_ref()),
        _ => None,
    })
}

/// Whether the holder of `tensor` may overwrite it: nothing else can see its values, and no backward will read them.
/// candle's rules read their results. An [`Operation`](crate::Operation) that needs its own keeps a view of it.
pub fn is_disposable(tensor: &Tensor) -> bool {
    is_disposable_in(Order::Contiguous, tensor)
}

/// As [`is_disposable`], for an image whose channels are last in memory.
pub fn is_disposable_image(image: &Tensor) -> bool {
    is_disposable_in(Order::ChannelsLast, image)
}

fn is_disposable_in(order: Order, tensor: &Tensor) -> bool {
    let is_unread = !tensor.track_op() || matches!(custom_op(tensor), Ok(Some(Link::Head { .. })));
    is_unread && order.is_exclusive(tensor) && tensor.layout().start_offset() == 0
}

/// A node that takes its outputs one at a time. They are numbered from 0.
pub struct Outputs {
    node: Arc<Node>,
    head: Tensor,
    count: AtomicUsize,
}

impl Outputs {
    pub(crate) fn of(node: Node) -> Result<Self> {
        let node = Arc::new(node);
        Ok(Self { head: node.head(&token(1)?, false)?, node, count: AtomicUsize::new(0) })
    }

    /// The next output, on the memory of `values`.
    pub fn add(&self, values: &Tensor) -> Result<Tensor> {
        self.numbered(self.count.fetch_add(1, Ordering::Relaxed), values)
    }

    pub(crate) fn numbered(&self, number: usize, values: &Tensor) -> Result<Tensor> {
        linked(values, &self.head, Link::Output(self.node.clone(), number), false)
    }
}

impl Node {
    pub fn new(name: &'static str, inputs: Vec<Tensor>, backward: Backward) -> Self {
        let second_order: SecondOrder = |node, _| Self::refusing(node.name, node.variables());
        let relays = Mutex::default();
        Self {
            name,
            backward,
            twice: Twice::Never,
            inputs,
            refuses: false,
            adds: None,
            takes_over_relu: false,
            second_order,
            find_earlier_users: None,
            note: None,
            relays,
        }
    }

    /// For the gradients of `variables`, which `what` has worked out without a graph.
    pub fn refusing(what: &'static str, variables: Vec<Tensor>) -> Self {
        let refuse = move |_: Request<'_>| {
            bail!(
                "the loss depends on a gradient that came from {what} without its graph, so its second derivative would be \
                 lost: take that gradient with `nn::gradients`, or detach it if it is meant as a constant"
            )
        };
        let mut node = Self::new(what, variables, Box::new(refuse));
        node.twice = Twice::Itself;
        node.refuses = true;
        node
    }

    pub fn variables(&self) -> Vec<Tensor> {
        self.inputs.iter().filter(|input| input.is_variable()).cloned().collect()
    }

    /// The head, on the memory of `values`.
    pub fn head(self: &Arc<Self>, values: &Tensor, is_output: bool) -> Result<Tensor> {
        let one = token(1)?;
        let others = self.inputs.iter().enumerate().skip(1).filter(|(_, input)| input.track_op());
        let others = others.map(|(number, input)| linked(&one, input, Link::Input(self.clone(), number), false));
        let others = others.collect::<Result<Vec<_>>>()?;
        let others = with_op(&token(others.len())?, Op::Cat(others, 0), false)?;
        let first = self.inputs.first().unwrap_or(&one).clone();
        let link = Link::Head { node: self.clone(), is_output };
        with_op(values, Op::CustomOp2(first, others, Arc::new(Box::new(link))), false)
    }

    fn with_relay<T>(&self, work: impl FnOnce(&mut Relay) -> T) -> T {
        work(self.relays.lock().entry(thread::current().id()).or_default())
    }

    /// Keeps an output's gradient. The first of a backward gives the head's.
    fn relay_output(&self, number: usize, gradient: &Tensor) -> Result<Option<Tensor>> {
        let arrival = (number, gradient.detach());
        if let Some(arrived) = self.with_relay(|relay| relay.of_outputs.upgrade()) {
            arrived.lock().push(arrival);
            return Ok(None);
        }
        let arrived = Arc::new(Mutex::new(vec![arrival]));
        self.with_relay(|relay| relay.of_outputs = Arc::downgrade(&arrived));
        linked(&token(1)?, &token(0)?, Link::Note(Box::new(arrived)), false).map(Some)
    }

    fn run_for_candle(self: &Arc<Self>, own_gradient: Option<&Tensor>) -> Result<()> {
        let arrived = self.with_relay(|relay| std::mem::take(&mut relay.of_outputs)).upgrade();
        let mut of_outputs = arrived.map(|arrived| std::mem::take(&mut *arrived.lock())).unwrap_or_default();
        of_outputs.extend(own_gradient.map(|gradient| (0, gradient.detach())));
        let needs: Vec<bool> = self.inputs.iter().map(Tensor::track_op).collect();
        let has_variable = self.inputs.iter().any(Tensor::is_variable);
        let of_inputs = InputGradients {
            second_order: has_variable.then(|| Outputs::of((self.second_order)(self, &of_outputs))).transpose()?,
            earlier_users: self.find_earlier_users.map(|find| find(self)).transpose()?.unwrap_or_default(),
            gradients: (self.backward)(Request {
                inputs: &self.inputs,
                needs: &needs,
                gradients: of_outputs,
                earlier: None,
                options: Options::default(),
            })?,
            untaken: needs.iter().filter(|&&is_needed| is_needed).count(),
        };
        self.with_relay(|relay| relay.of_inputs = Some(of_inputs));
        Ok(())
    }

    fn relay_input(&self, number: usize) -> Result<Option<Tensor>> {
        let Some(input) = self.inputs.get(number).filter(|input| input.track_op()) else { return Ok(None) };
        let Some(mut of_inputs) = self.with_relay(|relay| relay.of_inputs.take()) else {
            bail!("candle's backward came to an input of {} before its output", self.name)
        };
        let gradient = of_inputs.gradients.take(number)?;
        let or_zeros = || gradient.clone().map_or_else(|| input.zeros_like(), Ok);
        let needs_mark = self.with_relay(|relay| relay.to_mark.remove(&input.id())) || gradient.is_some();
        let gradient = match (of_inputs.earlier_users.get(&input.id()), &of_inputs.second_order) {
            // candle panics at a computed tensor that gets no gradient.
            _ if !input.is_variable() => Some(or_zeros()?),
            (Some(earlier), _) if needs_mark => {
                earlier.with_relay(|relay| relay.to_mark.insert(input.id()));
                gradient
            }
            (None, Some(outputs)) if needs_mark => Some(outputs.numbered(number, &or_zeros()?)?),
            _ => gradient,
        };
        of_inputs.untaken -= 1;
        if of_inputs.untaken > 0 {
            self.with_relay(|relay| relay.of_inputs = Some(of_inputs));
        }
        Ok(gradient)
    }
}

impl Drop for Node {
    /// candle drops a graph recursively, and a custom op after its operands. So a node is the last to hold its inputs,
    /// and can move to a new stack whenever the old one runs low.
    fn drop(&mut self) {
        stacker::maybe_grow(256 << 10, 8 << 20, || {
            // These may hold the inputs too.
            self.backward = Box::new(|_| Ok(Vec::new().into()));
            self.twice = Twice::Never;
            self.inputs.clear();
        });
    }
}

impl Marked for Link {
    fn mark() -> &'static str {
        static MARK: LazyLock<String> = LazyLock::new(|| "data-parallel".into());
        &MARK
    }
}

impl CustomOp1 for Link {
    fn name(&self) -> &'static str {
        Self::mark()
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        bail!("a node's values are computed before it is made")
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        match self {
            Self::Input(node, number) => node.relay_input(*number),
            Self::Output(node, number) => node.relay_output(*number, gradient),
            Self::Head { .. } | Self::Note(_) => Ok(None),
        }
    }
}

impl CustomOp2 for Link {
    fn name(&self) -> &'static str {
        Self::mark()
    }

    fn cpu_fwd(&self, first: &CpuStorage, layout: &Layout, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        CustomOp1::cpu_fwd(self, first, layout)
    }

    fn bwd(
        &self,
        _: &Tensor,
        others: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let Self::Head { node, is_output } = self else { return Ok((None, None)) };
        node.run_for_candle(is_output.then_some(gradient))?;
        Ok((node.relay_input(0)?, Some(others.detach())))
    }
}
