//! The linear layer: `y = x Wᵀ + b`.

mod joined;
mod products;

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

pub use self::joined::JoinedLinear;
pub(crate) use self::products::{Products, check_width};
use crate::input::Input;
use crate::kernel::{check_alike, check_device, multipliable};
use crate::map_tensors::{MapTensors, TensorMap};
use crate::pretrained::Adapter;
use crate::replay;
use crate::sharding::{accept_placeholder, placeholder};

/// A linear layer over the last dimension. Its backward skips the gradients that nothing needs.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
    adapter: Option<Adapter>,
    /// Whether a frozen weight of 16 bits may have another type than the input. See [`compact`](crate::compact).
    converts: bool,
}

impl Linear {
    /// `weight` is `[outputs, inputs]`, and `bias` is `[outputs]`.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { weight, bias, adapter: None, converts: false }
    }

    pub(crate) fn converting(weight: Tensor, bias: Option<Tensor>, adapter: Option<Adapter>) -> Self {
        Self { weight, bias, adapter, converts: true }
    }

    /// The weight, without any LoRA adapter. In a fully sharded model it is a placeholder, which only layers can use.
    pub fn weight(&self) -> &Tensor {
        placeholder::exposed(&self.weight)
    }

    /// The weight's.
    pub(crate) fn dims(&self) -> &[usize] {
        self.weight.dims()
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// Whether the weight is a matrix, and the bias has a value for each of its rows.
    pub(crate) fn is_usual(&self) -> bool {
        self.weight.rank() == 2 && self.bias().is_none_or(|bias| bias.dims() == &self.weight.dims()[..1])
    }

    /// Whether it is one matrix product and a bias.
    pub(crate) fn is_plain(&self) -> bool {
        self.adapter.is_none() && self.is_usual()
    }

    fn converts_for(&self, x: &Tensor) -> bool {
        self.converts
            && !self.weight.track_op()
            && self.weight.dtype().size_in_bytes() == 2
            && self.weight.dtype() != x.dtype()
    }

    /// The weight, with its graph, as it multiplies `x`.
    pub(crate) fn weight_for(&self, x: &Tensor) -> Result<Tensor> {
        if self.converts_for(x) || placeholder::is_one(&self.weight) {
            return placeholder::gathered(&self.weight)?.to_dtype(x.dtype());
        }
        Ok(self.weight.clone())
    }

    /// The weight, and then whatever else it has.
    fn tensors(&self) -> impl Iterator<Item = &Tensor> + Clone {
        let of_adapter = self.adapter.iter().flat_map(|adapter| [&adapter.down, &adapter.up]);
        [&self.weight].into_iter().chain(&self.bias).chain(of_adapter)
    }

    /// A usual layer, with its graph, as an `operation` on the device of `x` and in its type takes it.
    pub(crate) fn prepared(&self, operation: &str, x: &Tensor) -> Result<Self> {
        let is_converted = self.converts_for(x);
        check_alike(operation, x, self.tensors().skip(usize::from(is_converted)))?;
        check_device(operation, x, [&self.weight])?;
        self.map_tensors(&mut |_, tensor| {
            if placeholder::is_one(tensor) {
                // The backward of a repeated forward follows at once, and need not gather the weight again.
                return match replay::state().is_repeat {
                    true => multipliable(&placeholder::gathered(tensor)?),
                    false => Ok(tensor.clone()),
                };
            }
            // A matrix product takes a transposed matrix as it is, but no other view.
            let is_transposed = tensor.rank() == 2 && tensor.t()?.is_contiguous();
            multipliable(&if is_transposed { tensor.clone() } else { tensor.contiguous()? })
        })
    }

    /// On candle's layer, which also broadcasts batches of weights and other biases, and is right for a contiguous input.
    fn plain(&self, x: &Tensor) -> Result<Tensor> {
        let through = |x: &Tensor, weight: &Tensor, bias: Option<&Tensor>| {
            candle_nn::Linear::new(weight.clone(), bias.cloned()).forward(&x.contiguous()?)
        };
        let y = through(x, &self.weight_for(x)?, self.bias())?;
        let Some(Adapter { down, up, scale }) = &self.adapter else { return Ok(y) };
        y + through(&(through(x, down, None)? * *scale)?, up, None)?
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        joined::side_by_side("Linear", std::slice::from_ref(self), &Input::kept(x))
    }
}

impl MapTensors for Linear {
    fn map_tensors(&self, map: &mut TensorMap<'_>) -> Result<Self> {
        Ok(Self {
            weight: map("weight", &self.weight)?,
            bias: self.bias().map(|bias| map("bias", bias)).transpose()?,
            adapter: self.adapter.as_ref().map(|adapter| adapter.map_tensors(map)).transpose()?,
            converts: self.converts,
        })
    }
}

pub(crate) fn affine(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    Linear::new(weight.clone(), bias.cloned()).forward(x)
}

/// A [`Linear`] with the weights `weight` and `bias`. Under [`Pretrained::lora`](crate::Pretrained::lora) it may
/// get an adapter too.
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// As [`linear`](fn@linear), without a bias.
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// As [`linear`](fn@linear), with or without a `bias`.
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    let adapter = Adapter::offered_by(&vb)?;
    accept_placeholder(&vb);
    let layer = candle_nn::linear_b(in_dim, out_dim, bias, vb)?;
    Ok(Linear { adapter, ..Linear::new(layer.weight().clone(), layer.bias().cloned()) })
}
