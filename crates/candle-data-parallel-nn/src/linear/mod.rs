//! The linear layer: `y = x Wᵀ + b`.

mod cpu;
mod cuda;

use candle_core::{Module, Result, Tensor, bail};
use candle_nn::VarBuilder;

use crate::graph::{MapTensors, TensorMap, attach, if_tracked};
use crate::kernel::{check_device, check_float, dispatch, packed, rows_of};
use crate::pretrained::Adapter;

/// A linear layer over the last dimension. Its backward skips the gradients that nothing needs.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
    adapter: Option<Adapter>,
}

impl Linear {
    /// `weight` is `[outputs, inputs]`, and `bias` is `[outputs]`.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { weight, bias, adapter: None }
    }

    /// The weight, without any LoRA adapter.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let y = affine(x, &self.weight, self.bias())?;
        let Some(Adapter { down, up, scale }) = &self.adapter else { return Ok(y) };
        y + affine(&(affine(x, down, None)? * *scale)?, up, None)?
    }
}

impl MapTensors for Linear {
    fn map_tensors(&self, map: &mut TensorMap<'_>) -> Result<Self> {
        Ok(Self {
            weight: map("weight", &self.weight)?,
            bias: self.bias().map(|bias| map("bias", bias)).transpose()?,
            adapter: self.adapter.as_ref().map(|adapter| adapter.map_tensors(map)).transpose()?,
        })
    }
}

/// The sum of all rows.
pub(crate) fn column_sums(x: &Tensor) -> Result<Tensor> {
    dispatch!(x, column_sums(x))
}

fn affine(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let is_usual = weight.rank() == 2 && bias.is_none_or(|bias| bias.dims() == &weight.dims()[..1]);
    if x.device().is_metal() || !is_usual {
        // candle's layer also broadcasts batches of weights and other biases, and is right for a contiguous input.
        return candle_nn::Linear::new(weight.clone(), bias.cloned()).forward(&x.contiguous()?);
    }
    check_float("Linear", x)?;
    check_device("Linear", x, bias.into_iter().chain([weight]))?;
    if let Some(other) = bias.into_iter().chain([weight]).find(|other| other.dtype() != x.dtype()) {
        bail!(
            "dtype mismatch in Linear: the input is {:?}, and the layer is {:?}: convert the input",
            x.dtype(),
            other.dtype()
        );
    }
    let (outputs, inputs) = weight.dims2()?;
    if x.dims().last() != Some(&inputs) {
        bail!(
            "shape mismatch in Linear: the input is {:?}, and must end in {inputs} for a weight of {:?}",
            x.dims(),
            weight.dims()
        );
    }
    let leading = &x.dims()[..x.rank() - 1];
    let rows: usize = leading.iter().product();
    // A matrix product takes a transposed matrix as it is, but no other view.
    let weight = &if weight.t()?.is_contiguous() { weight.clone() } else { weight.contiguous()? };
    let mut y = packed(x)?.reshape((rows, inputs))?.matmul(&weight.detach().t()?)?;
    if let Some(bias) = bias {
        y = dispatch!(y, add_bias(y, bias))?;
    }
    let has_bias = bias.is_some();
    attach(
        "linear",
        y.reshape([leading, &[outputs]].concat())?,
        [x, weight, bias.unwrap_or(weight)],
        move |[x, weight, bias], _, gradient| {
            let gradient = gradient.reshape((rows, outputs))?;
            Ok([
                if_tracked(x, || gradient.matmul(weight)?.reshape(x.shape()))?,
                if_tracked(weight, || gradient.t()?.matmul(&x.reshape(rows_of(x)?)?))?,
                if has_bias { if_tracked(bias, || column_sums(&gradient))? } else { None },
            ])
        },
    )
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
    let layer = candle_nn::linear_b(in_dim, out_dim, bias, vb.clone())?;
    Ok(Linear { weight: layer.weight().clone(), bias: layer.bias().cloned(), adapter: Adapter::offered_by(&vb)? })
}
