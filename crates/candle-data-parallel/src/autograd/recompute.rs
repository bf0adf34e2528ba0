//! Activation checkpointing.
//!
//! ```text
//! input, weights --> one anchor each -> cat -> output
//! ```
//! Backward at the output runs the layer again and walks that graph, and each anchor then hands over a gradient.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ThreadId};

use candle_core::{DType, Module, ModuleT, Tensor, TensorId, Var};
use layers::replay::{self, State};
use parking_lot::Mutex;
use runtime::{Route, copy_into};

use super::hook::{collecting, is_placeholder, is_stub};
use super::node::{link, node};
use super::pass::common_root;
use crate::candle_internals::{Serial, backward_order};
use crate::error::{Result, contain, invalid};
use crate::group::Seat;
use crate::{Replicate, Replicator};

/// A layer that keeps only its input, and runs again in backward: less memory, for one more forward.
///
/// The second run has the same [`nn::Dropout`](crate::nn::Dropout) masks, and buffers change once. A layer that is
/// random in another way is an error in its first backward. Gradients through it are first derivatives only.
///
/// ```
/// use candle_core::{Device, Module, Tensor, Var};
/// use candle_data_parallel::{Recompute, nn};
///
/// let weight = Var::new(&[[3f32]], &Device::Cpu)?;
/// let layer = Recompute::new(nn::Linear::new(weight.as_tensor().clone(), None));
/// let y = layer.forward(&Tensor::new(&[[2f32]], &Device::Cpu)?)?;
/// assert_eq!(y.backward()?.get(&weight).unwrap().to_vec2::<f32>()?, [[2.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Recompute<L> {
    layer: Arc<L>,
    /// For each value of `train`, whether a second run has matched the first. Comparing waits for the device.
    is_repeatable: Arc<[AtomicBool; 2]>,
}

impl<L> Recompute<L> {
    /// Wraps `layer`, whose weights keep their names.
    pub fn new(layer: L) -> Self {
        Self { layer: Arc::new(layer), is_repeatable: Arc::default() }
    }

    /// The layer that was wrapped.
    pub fn layer(&self) -> &L {
        &self.layer
    }
}

impl<L: Replicate> Replicate for Recompute<L> {
    fn replicate(&self, to: &mut Replicator<'_>) -> Result<Self> {
        L::replicate(&self.layer, to).map(Self::new)
    }
}

impl<L: Module + Send + Sync + 'static> Module for Recompute<L> {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        Self::forward_t(self, x, false)
    }
}

/// The gradients that the anchors have yet to hand over, for each thread that is running a backward.
type Pending = Mutex<HashMap<ThreadId, HashMap<TensorId, Tensor>>>;

impl<L: ModuleT + Send + Sync + 'static> Recompute<L> {
    /// The layer's `forward_t`.
    pub fn forward_t(&self, x: &Tensor, train: bool) -> candle_core::Result<Tensor> {
        let seat = Seat::current();
        let state = replay::state();
        let started = Serial::now()?;
        let buffers_before = seat.buffer_values()?;
        let met_before = seat.meetings_so_far();
        let values = x.detach();
        let y = self.layer.forward_t(&values, train)?;
        let mut sources = weights_behind(&y, started);
        if sources.is_empty() && !x.track_op() {
            return Ok(y);
        }
        if seat.meetings_so_far() != met_before {
            invalid!(
                "`Recompute` cannot run `SyncBatchNorm` or a collective again: wrap the layers before and after it instead"
            );
        }
        // The input goes first, so that backward comes to it after the weights' gradients have left.
        let input = x.track_op().then(|| values.id());
        sources.splice(..0, input.map(|key| (key, x.clone())));
        let pending = Arc::new(Pending::default());
        let anchors = sources.iter().map(|source| anchor(source, &y, &pending)).collect::<Result<Vec<_>>>()?;
        let rerun = Rerun {
            recompute: Self { layer: self.layer.clone(), is_repeatable: self.is_repeatable.clone() },
            x: values,
            first_output: (!self.is_repeatable[usize::from(train)].load(Ordering::Relaxed)).then(|| y.detach()),
            input,
            train,
            state: State { is_repeat: true, ..state },
            seat,
            buffers_before,
        };
        let output = node(&Tensor::cat(&anchors, 0)?, (y.shape(), y.dtype(), y.device()), move |anchors, gradient| {
            let gradients = rerun.gradients(gradient)?;
            pending.lock().insert(thread::current().id(), gradients);
            Ok(Some(anchors.zeros_like()?))
        })?;
        copy_into(&output, &y.detach(), Route::Direct)?;
        Ok(output)
    }
}

/// The variables and hooks older than `started` that `y` depends on, each after the id that its gradient is found by.
fn weights_behind(y: &Tensor, started: Serial) -> Vec<(TensorId, Tensor)> {
    let nodes = backward_order(y);
    let is_weight = |node: &Tensor| node.is_variable() && !is_placeholder(node) && Serial::of(node) < started;
    let places = (0..nodes.len()).rev().filter(|&place| is_weight(nodes[place]));
    // A hook comes just before its stub.
    places.map(|place| (nodes[place].id(), nodes[place - usize::from(is_stub(nodes[place]))].clone())).collect()
}

fn anchor((key, source): &(TensorId, Tensor), output: &Tensor, pending: &Arc<Pending>) -> Result<Tensor> {
    let key = *key;
    let pending = pending.clone();
    link(source, output.device(), move |source, _| {
        match pending.lock().get_mut(&thread::current().id()).and_then(|gradients| gradients.remove(&key)) {
            // candle panics at a computed tensor that gets no gradient.
            None if !source.is_variable() => Ok(Some(source.zeros_like()?)),
            gradient => Ok(gradient),
        }
    })
}

/// What it takes to repeat one forward.
struct Rerun<L> {
    recompute: Recompute<L>,
    x: Tensor,
    /// Kept until the layer is known to repeat itself.
    first_output: Option<Tensor>,
    /// The key of the input's gradient, if it needs one.
    input: Option<TensorId>,
    train: bool,
    state: State,
    seat: Seat,
    buffers_before: Vec<Tensor>,
}

impl<L: ModuleT> Rerun<L> {
    fn gradients(&self, gradient: &Tensor) -> Result<HashMap<TensorId, Tensor>> {
        let buffers_now = self.seat.buffer_values()?;
        self.seat.set_buffers(&self.buffers_before)?;
        let gradients = contain(|| self.differentiate(gradient));
        self.seat.set_buffers(&buffers_now)?;
        gradients
    }

    fn differentiate(&self, gradient: &Tensor) -> Result<HashMap<TensorId, Tensor>> {
        let x = if self.input.is_some() { Var::from_tensor(&self.x)?.into_inner() } else { self.x.clone() };
        let forward = || contain(|| Ok(self.recompute.layer.forward_t(&x, self.train)?));
        let y = self.seat.resume(|| replay::with_state(self.state, forward))?;
        self.check_repeats(&y.detach())?;
        let Some(root) = common_root(&[(y.clone(), Some(gradient.clone()))], y.device())? else {
            return Ok(HashMap::new());
        };
        let (found, mut gradients) = collecting(|| contain(|| Ok(root.backward()?)));
        let found = found?;
        for variable in backward_order(&root).into_iter().filter(|node| node.is_variable() && !is_stub(node)) {
            let key = self.input.filter(|_| variable.id() == x.id()).unwrap_or(variable.id());
            gradients.extend(found.get(variable).map(|gradient| (key, gradient.detach())));
        }
        Ok(gradients)
    }

    fn check_repeats(&self, y: &Tensor) -> Result<()> {
        let Some(first) = &self.first_output else { return Ok(()) };
        let size = |tensor: &Tensor| tensor.to_dtype(DType::F32)?.abs()?.sum_all()?.to_scalar::<f32>();
        if first.shape() != y.shape() || size(&(first - y)?)? > 1e-3 * size(first)? {
            invalid!(
                "the layer in `Recompute` gave another output when it ran again, so its gradient would be wrong: use \
                 `candle_data_parallel::nn::Dropout`, draw other noise outside it, and change no weight before backward"
            );
        }
        self.recompute.is_repeatable[usize::from(self.train)].store(true, Ordering::Relaxed);
        Ok(())
    }
}
