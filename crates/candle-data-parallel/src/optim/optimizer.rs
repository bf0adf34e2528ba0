//! What the trainer asks of an optimizer, and the fused kernel for element-wise ones.

use std::marker::PhantomData;

use candle_core::Tensor;
use runtime::Stream;
use runtime::kernel::{Formula, Map, Operand, Real, Scalars, arithmetic_dtype};

use crate::error::Result;

/// A function from a weight, its gradient and its state to the new weight and state.
pub trait Optimizer: Send + Sync + 'static {
    /// Its name in checkpoints, which only an optimizer of that name loads.
    fn name(&self) -> &'static str;

    /// Refuses bad settings.
    fn check(&self) -> Result<()>;

    /// The state of a weight before the first step.
    fn init(&self, weight: &Tensor) -> Result<Vec<Tensor>>;

    /// Takes one step on one weight.
    fn update(&self, update: &Update<'_>) -> Result<()>;
}

/// `count` tensors of zeros like `weight`, in full precision.
pub(super) fn zeros(weight: &Tensor, count: usize) -> Result<Vec<Tensor>> {
    (0..count).map(|_| Ok(Tensor::zeros(weight.shape(), arithmetic_dtype(weight.dtype()), weight.device())?)).collect()
}

/// One step on one flat weight, or on a run of its elements.
pub struct Update<'a> {
    pub(crate) weight: &'a Tensor,
    pub(crate) gradient: &'a Tensor,
    pub(crate) state: &'a [Tensor],
    pub(crate) learning_rate: f64,
    /// False under `no_decay`.
    pub(crate) decays: bool,
    /// If given, the new weight goes here, and neither the weight nor the state changes.
    pub(crate) proposal: Option<&'a Tensor>,
    /// Two `f64`s on the device: whether to apply the step, and what clipping multiplies the gradient by.
    pub(crate) decision: &'a Tensor,
    /// One `f64` on the device: the number of steps that were applied before this one.
    pub(crate) applied: &'a Tensor,
    pub(crate) stream: &'a Stream,
}

/// The arithmetic of an optimizer that treats each element on its own, with `N - 2` tensors of state.
pub(super) trait Elementwise<const N: usize>: 'static {
    /// What all elements share. `count` is the number of this step, from 1.
    fn coefficients<A: Real>(settings: &[A], count: A) -> Vec<A>;

    /// The new values of `[weight, gradient, state..]`. The new gradient is ignored.
    fn update<A: Real>(coefficients: &[A], values: [A; N]) -> [A; N];
}

/// An [`Elementwise`] rule, with the clipping and the skipping that every rule needs.
struct Fused<R, const N: usize>(PhantomData<R>);

impl<R: Elementwise<N>, const N: usize> Formula for Fused<R, N> {
    fn evaluate<A: Real>(settings: &[A], device: &[A]) -> Vec<A> {
        let (decision, applied) = device.split_at(2);
        [decision, &R::coefficients(settings, applied[0] + A::constant(1.0))].concat()
    }
}

impl<R: Elementwise<N>, const N: usize> Map<N> for Fused<R, N> {
    #[inline]
    fn apply<A: Real>(uniforms: &[A], old: [A; N]) -> [A; N] {
        let mut clipped = old;
        clipped[1] = old[1] * uniforms[1];
        let new = R::update(&uniforms[2..], clipped);
        std::array::from_fn(|index| uniforms[0].select(new[index], old[index]))
    }
}

impl Update<'_> {
    /// Runs `R` as one pass over the tensors, on the CPU or as a CUDA kernel.
    pub(super) fn fused<R: Elementwise<N>, const N: usize>(&self, settings: &[f64]) -> Result<()> {
        let operands = std::array::from_fn(|index| match index {
            0 => Operand { source: self.weight, target: self.proposal.or(Some(self.weight)) },
            1 => Operand { source: self.gradient, target: None },
            _ => {
                let state = &self.state[index - 2];
                Operand { source: state, target: self.proposal.is_none().then_some(state) }
            }
        });
        let scalars = Scalars { host: settings, device: &[self.decision, self.applied] };
        Ok(self.stream.map::<Fused<R, N>, N>(operands, scalars)?)
    }
}
