//! The two or three linear layers of a transformer's block, with their activation, as one operation.
//!
//! The activation's kernels then also add the biases, and sum their gradients.

mod cpu;
mod cuda;

use autograd::{Operation, Request};
use candle_core::{Context, Module, Result, Tensor, bail};
use candle_nn::Activation;

use crate::input::Input;
use crate::kernel::{Kernels, as_rows, dispatch};
use crate::linear::{Linear, Products, check_width};
use crate::map_tensors::{MapTensors, TensorMap};
use crate::norm::Normed;

/// `down(activation(up(x)))`, or with a gate, `down(activation(gate(x)) * up(x))`.
///
/// Both GELUs, ReLU and its square, SiLU and the sigmoid are fused. With another activation, the layers run one after
/// the other. The gate and `up` are joined as in a [`JoinedLinear`](crate::JoinedLinear).
#[derive(Clone, Debug)]
pub struct FeedForward {
    gate: Option<Linear>,
    up: Linear,
    activation: Activation,
    down: Linear,
}

/// An activation that the kernels have, by its number there.
#[derive(Clone, Copy)]
enum Curve {
    Gelu,
    TanhGelu,
    Relu,
    SquaredRelu,
    Silu,
    Sigmoid,
}

impl Curve {
    fn of(activation: Activation) -> Option<Self> {
        Some(match activation {
            Activation::Gelu => Self::Gelu,
            Activation::NewGelu | Activation::GeluPytorchTanh => Self::TanhGelu,
            Activation::Relu => Self::Relu,
            Activation::Relu2 => Self::SquaredRelu,
            Activation::Silu | Activation::Swish => Self::Silu,
            Activation::Sigmoid => Self::Sigmoid,
            _ => return None,
        })
    }
}

/// What goes into the activation.
struct Hidden {
    curve: Curve,
    is_gated: bool,
    /// The products of the first layers, side by side: what is curved, and then any factor of that.
    branches: Tensor,
    /// A row that has yet to be added to them.
    bias: Option<Tensor>,
}

impl Hidden {
    /// That of the activation's result.
    fn shape(&self) -> Result<(usize, usize)> {
        let (rows, columns) = self.branches.dims2()?;
        Ok((rows, columns / (1 + usize::from(self.is_gated))))
    }
}

struct HiddenGradients {
    branches: Tensor,
    /// If the kernel has summed it on the way.
    bias: Option<Tensor>,
    /// With a gate: the activation's result, made again. Keeping it would add half to what the layer holds.
    activated: Option<Tensor>,
}

impl FeedForward {
    /// `down(activation(up(x)))`.
    pub fn new(up: Linear, activation: Activation, down: Linear) -> Self {
        Self { gate: None, up, activation, down }
    }

    /// `down(activation(gate(x)) * up(x))`, as in SwiGLU.
    pub fn gated(gate: Linear, up: Linear, activation: Activation, down: Linear) -> Self {
        Self { gate: Some(gate), up, activation, down }
    }

    /// As `forward`. The norm's result is not kept for backward.
    pub fn forward_normed(&self, x: &Normed) -> Result<Tensor> {
        self.run(&x.input)
    }

    fn first_layers(&self) -> impl Iterator<Item = &Linear> {
        self.gate.iter().chain([&self.up])
    }

    fn run(&self, input: &Input) -> Result<Tensor> {
        let is_usual = self.first_layers().chain([&self.down]).all(Linear::is_usual);
        match Curve::of(self.activation).filter(|_| is_usual && Kernels::FeedForward.run_on(input.node.device())) {
            Some(curve) => self.fused(input, curve)?.to_dtype(input.node.dtype()),
            None => self.layer_by_layer(&input.tensor()?),
        }
    }

    fn layer_by_layer(&self, x: &Tensor) -> Result<Tensor> {
        let curved = self.gate.as_ref().unwrap_or(&self.up).forward(x)?;
        let activated = match self.activation {
            Activation::Mish => crate::ops::mish(&curved)?,
            activation => activation.forward(&curved)?,
        };
        self.down.forward(&if self.gate.is_some() { (activated * self.up.forward(x)?)? } else { activated })
    }

    fn check_shapes(&self, x: &Tensor) -> Result<()> {
        self.first_layers().try_for_each(|layer| check_width("FeedForward", x, layer))?;
        let width = self.down.dims()[1];
        if self.first_layers().any(|layer| layer.dims()[0] != width) {
            let shapes: Vec<_> = self.first_layers().chain([&self.down]).map(Linear::dims).collect();
            bail!("shape mismatch in FeedForward: the weights are {shapes:?}, and must agree on the hidden width");
        }
        Ok(())
    }

    fn fused(&self, input: &Input, curve: Curve) -> Result<Tensor> {
        self.check_shapes(&input.node)?;
        let first = Products::of("FeedForward", self.first_layers(), &input.node)?;
        let last = Products::of("FeedForward", [&self.down], &input.node)?;
        let Input { node, values, recall } = input.multipliable()?;
        let (branches, saved_first) = first.forward(&as_rows(&values)?, false)?;
        let hidden = Hidden { curve, is_gated: self.gate.is_some(), branches, bias: first.bias()? };
        let activated = dispatch!(node, forward(&hidden))?;
        let (y, saved_last) = last.forward(&activated, true)?;
        let y = y.reshape([&node.dims()[..node.rank() - 1], &[y.dim(1)?]].concat())?;
        let kept = (!hidden.is_gated).then_some(activated);

        let inputs = [&node].into_iter().chain(first.tensors()).chain(last.tensors()).cloned().collect();
        let definition = {
            let mut layers = first.layers().to_vec();
            let up = layers.remove(layers.len() - 1);
            let prepared = Self { gate: layers.pop(), up, activation: self.activation, down: last.layers()[0].clone() };
            let recall = recall.clone();
            move |inputs: &[Tensor]| prepared.layer_by_layer(&recall.tensor(&inputs[0])?)
        };
        let backward = move |Request { inputs, needs, gradients, .. }: Request<'_>| {
            let (needs_first, needs_last) = needs.split_at(1 + first.tensors().count());
            let dy = as_rows(&gradients[0].1)?;
            let upstream = last.upstream(&saved_last, &dy)?;
            let d_activated = last.input_gradient(&upstream)?;
            let HiddenGradients { branches, bias, activated } = dispatch!(dy, backward(&hidden, d_activated))?;
            let activated = || activated.or(kept.clone()).context("the activation's result is lost");
            let of_last = last.gradients(activated, &upstream, None, needs_last)?;
            let x = || as_rows(&recall.values(&inputs[0])?);
            let mut found = first.backward(x, &saved_first, &branches, bias, needs_first)?;
            found[0] = found[0].take().map(|dx| dx.reshape(inputs[0].shape())).transpose()?;
            found.extend(of_last);
            Ok(found.into())
        };
        Operation::new("FeedForward", inputs, backward).defined_as(definition).output(y)
    }
}

impl Module for FeedForward {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.run(&Input::kept(x))
    }
}

impl MapTensors for FeedForward {
    fn map_tensors(&self, map: &mut TensorMap<'_>) -> Result<Self> {
        let mut layer = |name: &str, layer: &Linear| {
            layer.map_tensors(&mut |field, tensor| map(&format!("{name}.{field}"), tensor))
        };
        Ok(Self {
            gate: self.gate.as_ref().map(|gate| layer("gate", gate)).transpose()?,
            up: layer("up", &self.up)?,
            activation: self.activation,
            down: layer("down", &self.down)?,
        })
    }
}
