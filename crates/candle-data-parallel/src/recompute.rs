//! Activation checkpointing: backward runs a layer again, and walks that graph.

use std::any::TypeId;
use std::collections::HashSet;
use std::sync::Arc;

use autograd::Serial;
use candle_core::{DType, Module, ModuleT, Tensor};
use layers::replay::{self, State};
use parking_lot::Mutex;

use crate::error::{Result, contain, invalid};
use crate::gather::CrossEntropies;
use crate::group::RankHandle;
use crate::replicate::{Replicate, Replicator};

/// A layer that keeps only its input, and runs again in backward: less memory, for one more forward.
///
/// The second run has the same [`nn::Dropout`](crate::nn::Dropout) masks, and buffers change once. A layer that is
/// random in another way is an error in its first backward.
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
    /// The types of the forwards whose second run has matched the first. Comparing waits for the device.
    repeatable: Arc<Mutex<HashSet<TypeId>>>,
}

impl<L> Recompute<L> {
    /// Wraps `layer`, whose weights keep their names.
    pub fn new(layer: L) -> Self {
        Self { layer: Arc::new(layer), repeatable: Arc::default() }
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

impl<L: ModuleT + Send + Sync + 'static> Recompute<L> {
    /// The layer's `forward_t`.
    pub fn forward_t(&self, x: &Tensor, train: bool) -> candle_core::Result<Tensor> {
        // Two closures, so that each is checked.
        match train {
            true => self.forward_with(x, |layer, x| layer.forward_t(x, true)),
            false => self.forward_with(x, |layer, x| layer.forward_t(x, false)),
        }
    }
}

impl<L: Send + Sync + 'static> Recompute<L> {
    /// For a layer with more inputs than `x`, such as a mask: `forward` owns those, and runs the layer.
    pub fn forward_with<F>(&self, x: &Tensor, forward: F) -> candle_core::Result<Tensor>
    where
        F: Fn(&L, &Tensor) -> candle_core::Result<Tensor> + Send + Sync + 'static,
    {
        let handle = RankHandle::current();
        let state = replay::state();
        let started = Serial::now()?;
        let buffers_before = handle.buffer_values()?;
        let collectives_before = handle.collectives_run();
        let y = forward(&self.layer, x)?;
        // What the layer did not make itself: its input and its weights.
        let is_new = |tensor: &Tensor| Serial::of(tensor) > started;
        let inputs: Vec<Tensor> =
            autograd::nodes([&y], is_new)?.into_iter().filter(|node| !is_new(node)).cloned().collect();
        if inputs.is_empty() {
            return Ok(y);
        }
        if handle.collectives_run() != collectives_before {
            invalid!(
                "`Recompute` cannot run `SyncBatchNorm` or a collective again: wrap the layers before and after it instead"
            );
        }
        let rerun = Rerun {
            recompute: Self { layer: self.layer.clone(), repeatable: self.repeatable.clone() },
            x: x.clone(),
            first_output: (!self.repeatable.lock().contains(&TypeId::of::<F>())).then(|| y.detach()),
            forward,
            state: State { is_repeat: true, ..state },
            handle,
            buffers_before,
        };
        let values = y.detach();
        let note = CrossEntropies::note_for(&y);
        autograd::release(vec![y]);
        // The input goes first, so that candle's backward comes to it after the weights.
        let inputs = inputs.into_iter().rev().collect();
        let operation = autograd::recomputed("Recompute", inputs, move |walk| Ok(rerun.with_output(walk)?));
        note.into_iter().fold(operation, autograd::Operation::noted).output(values)
    }
}

/// What it takes to repeat one forward.
struct Rerun<L, F> {
    recompute: Recompute<L>,
    x: Tensor,
    /// Kept until the layer is known to repeat itself.
    first_output: Option<Tensor>,
    forward: F,
    state: State,
    handle: RankHandle,
    buffers_before: Vec<Tensor>,
}

impl<L, F: Fn(&L, &Tensor) -> candle_core::Result<Tensor> + 'static> Rerun<L, F> {
    /// Runs the layer again, and `walk` on its output, with the buffers as they were.
    fn with_output<T>(&self, walk: impl FnOnce(Tensor) -> candle_core::Result<T>) -> Result<T> {
        let buffers_now = self.handle.buffer_values()?;
        self.handle.set_buffers(&self.buffers_before)?;
        let forward = || contain(|| Ok((self.forward)(&self.recompute.layer, &self.x)?));
        let outcome = self.handle.resume(|| replay::with_state(self.state, forward)).and_then(|y| {
            self.check_repeats(&y.detach())?;
            contain(|| Ok(walk(y)?))
        });
        self.handle.set_buffers(&buffers_now)?;
        outcome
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
        self.recompute.repeatable.lock().insert(TypeId::of::<F>());
        Ok(())
    }
}
