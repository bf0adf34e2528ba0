//! The matrix products of linear layers that share an input, adapters included, without a graph.
//!
//! The input is `[rows, inputs]`, and the result has each layer's outputs in columns of its own.

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};
use runtime::{empty, matmul};

use super::Linear;
use crate::pretrained::Adapter;
use crate::product::{affine_into, column_sums, multiply, product};
use crate::sharding::placeholder;

/// Joining reads and writes the weights, and then most of their gradients.
const PASSES_TO_JOIN: usize = 3;

/// Refuses an `x` that is not the input of a usual `layer`.
pub(crate) fn check_width(operation: &str, x: &Tensor, layer: &Linear) -> Result<()> {
    let inputs = layer.weight.dim(1)?;
    if x.dims().last() != Some(&inputs) {
        bail!(
            "shape mismatch in {operation}: the input is {:?}, and must end in {inputs} for a weight of {:?}",
            x.dims(),
            layer.weight.dims()
        );
    }
    Ok(())
}

#[derive(Clone)]
pub(crate) struct Products(Arc<[Linear]>);

/// What backward needs of forward.
pub(crate) struct Saved {
    /// The weights as one, if they were one product, and are not sharded.
    joined: Option<Tensor>,
    /// The input times every adapter's first matrix, as `[rows, ranks]`.
    low: Option<Tensor>,
}

/// The gradients that reach the layers' matrices.
pub(crate) struct Upstream<'a> {
    dy: &'a Tensor,
    joined: Option<&'a Tensor>,
    /// [`Saved::low`], and its gradient.
    low: Option<(&'a Tensor, Tensor)>,
}

/// The columns of `all`, cut into parts of these sizes.
fn parts(all: &Tensor, sizes: impl Iterator<Item = usize>) -> Result<Vec<Tensor>> {
    let mut end = 0;
    let next = |size: usize| {
        end += size;
        all.narrow(1, end - size, size)
    };
    sizes.map(next).collect()
}

/// The matrices, one under the other.
fn stacked(matrices: Vec<Tensor>) -> Result<Tensor> {
    if let [only] = &matrices[..] { Ok(only.clone()) } else { Tensor::cat(&matrices, 0)?.contiguous() }
}

impl Products {
    /// Of usual `layers`, for an `operation` on the device of `x`, and in its type.
    pub fn of<'a>(operation: &str, layers: impl IntoIterator<Item = &'a Linear>, x: &Tensor) -> Result<Self> {
        Ok(Self(layers.into_iter().map(|layer| layer.prepared(operation, x)).collect::<Result<_>>()?))
    }

    pub fn layers(&self) -> &[Linear] {
        &self.0
    }

    /// With their graphs, in the order in which [`backward`](Self::backward) gives their gradients.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.0.iter().flat_map(Linear::tensors)
    }

    fn outputs(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|layer| layer.weight.dims()[0])
    }

    /// Of the adapters, and 0 for a layer without one.
    fn ranks(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|layer| layer.adapter.as_ref().map_or(0, |adapter| adapter.down.dims()[0]))
    }

    fn downs(&self) -> Result<Option<Tensor>> {
        let downs: Vec<_> = self.0.iter().filter_map(|layer| Some(layer.adapter.as_ref()?.down.detach())).collect();
        (!downs.is_empty()).then(|| stacked(downs)).transpose()
    }

    /// All biases as one, with zeros for a layer without any.
    pub fn bias(&self) -> Result<Option<Tensor>> {
        let Some(any) = self.0.iter().find_map(Linear::bias) else { return Ok(None) };
        let or_zeros = |(layer, outputs): (&Linear, usize)| {
            layer.bias().map_or_else(|| Tensor::zeros(outputs, any.dtype(), any.device()), |bias| Ok(bias.detach()))
        };
        stacked(self.0.iter().zip(self.outputs()).map(or_zeros).collect::<Result<_>>()?).map(Some)
    }

    /// The weights as one, if that pays. Each further product costs a pass over the rows of `x`.
    fn joined_for(&self, x: &Tensor) -> Result<Option<Tensor>> {
        let pays =
            self.0.len() > 1 && PASSES_TO_JOIN * self.outputs().sum::<usize>() <= (self.0.len() - 1) * x.dim(0)?;
        pays.then(|| stacked(self.weights_for(x).collect::<Result<_>>()?)).transpose()
    }

    fn weights_for(&self, x: &Tensor) -> impl Iterator<Item = Result<Tensor>> {
        self.0.iter().map(|layer| Ok(layer.weight_for(x)?.detach()))
    }

    /// Calls `work` with the number of each product, its weight, and its part of `all`, which has the result's columns.
    fn each_product(
        &self,
        joined: Option<&Tensor>,
        all: &Tensor,
        work: impl Fn(usize, &Tensor, &Tensor) -> Result<()>,
    ) -> Result<()> {
        if let Some(joined) = joined {
            return work(0, joined, all);
        }
        let mut products = self.weights_for(all).zip(parts(all, self.outputs())?).enumerate();
        products.try_for_each(|(number, (weight, part))| work(number, &weight?, &part))
    }

    pub fn forward(&self, x: &Tensor, adds_bias: bool) -> Result<(Tensor, Saved)> {
        let y = empty((x.dim(0)?, self.outputs().sum::<usize>()), x.dtype(), x.device())?;
        let joined = self.joined_for(x)?;
        self.each_product(joined.as_ref(), &y, |number, weight, part| {
            let bias = match adds_bias {
                false => None,
                true if joined.is_some() => self.bias()?,
                true => self.0[number].bias.clone(),
            };
            affine_into(part, x, weight, bias.as_ref())
        })?;
        let joined = joined.filter(|_| !self.0.iter().any(|layer| placeholder::is_one(&layer.weight)));
        let Some(downs) = self.downs()? else { return Ok((y, Saved { joined, low: None })) };
        let low = product(x, &downs.t()?)?;
        let columns = parts(&y, self.outputs())?.into_iter().zip(parts(&low, self.ranks())?);
        for (layer, (y, low)) in self.0.iter().zip(columns) {
            if let Some(Adapter { up, scale, .. }) = &layer.adapter {
                matmul(&y, &low, &up.detach().t()?, *scale, true)?;
            }
        }
        Ok((y, Saved { joined, low: Some(low) }))
    }

    /// Which of each layer's weight, bias, and adapter's two matrices need a gradient. `needs` follows `tensors`.
    fn needs_by_layer(&self, needs: &[bool]) -> Vec<[bool; 4]> {
        let mut needs = needs.iter();
        let mut next_if = |exists: bool| exists && needs.next() == Some(&true);
        let exists = |layer: &Linear| [true, layer.bias.is_some(), layer.adapter.is_some(), layer.adapter.is_some()];
        self.0.iter().map(|layer| exists(layer).map(&mut next_if)).collect()
    }

    /// The gradients of the input and of the [`tensors`](Self::tensors), for those that `needs` lists in that order.
    /// It asks for `x` only if it must. `dy_sums` are the sums of the columns of `dy`, if the caller has them.
    pub fn backward(
        &self,
        x: impl FnOnce() -> Result<Tensor>,
        saved: &Saved,
        dy: &Tensor,
        dy_sums: Option<Tensor>,
        needs: &[bool],
    ) -> Result<Vec<Option<Tensor>>> {
        let upstream = self.upstream(saved, dy)?;
        let mut found = vec![needs[0].then(|| self.input_gradient(&upstream)).transpose()?];
        found.extend(self.gradients(x, &upstream, dy_sums, &needs[1..])?);
        Ok(found)
    }

    /// The first part of [`backward`](Self::backward), which both of the others need.
    pub fn upstream<'a>(&self, saved: &'a Saved, dy: &'a Tensor) -> Result<Upstream<'a>> {
        let joined = saved.joined.as_ref();
        let Some(low) = &saved.low else { return Ok(Upstream { dy, joined, low: None }) };
        let d_low = empty(low.shape(), low.dtype(), low.device())?;
        let columns = parts(dy, self.outputs())?.into_iter().zip(parts(&d_low, self.ranks())?);
        for (layer, (dy, d_low)) in self.0.iter().zip(columns) {
            if let Some(Adapter { up, scale, .. }) = &layer.adapter {
                matmul(&d_low, &dy, &up.detach(), *scale, false)?;
            }
        }
        Ok(Upstream { dy, joined, low: Some((low, d_low)) })
    }

    pub fn input_gradient(&self, Upstream { dy, joined, low }: &Upstream<'_>) -> Result<Tensor> {
        let dx = empty((dy.dim(0)?, self.0[0].weight.dim(1)?), dy.dtype(), dy.device())?;
        self.each_product(*joined, dy, |number, weight, dy| multiply(&dx, dy, weight, number > 0))?;
        if let Some(((_, d_low), downs)) = low.as_ref().zip(self.downs()?) {
            multiply(&dx, d_low, &downs, true)?;
        }
        Ok(dx)
    }

    /// As [`backward`](Self::backward), for the tensors alone.
    pub fn gradients(
        &self,
        x: impl FnOnce() -> Result<Tensor>,
        Upstream { dy, joined, low }: &Upstream<'_>,
        dy_sums: Option<Tensor>,
        needs: &[bool],
    ) -> Result<Vec<Option<Tensor>>> {
        let by_layer = self.needs_by_layer(needs);
        let [any_weight, any_bias, any_down] = std::array::from_fn(|at| by_layer.iter().any(|needs| needs[at]));
        let x = (any_weight || any_down).then(x).transpose()?;
        let against_x = |dy: &Tensor| x.as_ref().map(|x| product(&dy.t()?, x)).transpose();
        let is_whole = joined.is_some() && by_layer.iter().all(|needs| needs[0]);
        let d_weights = if is_whole { against_x(dy)? } else { None };
        let d_downs = low.as_ref().filter(|_| any_down).map_or(Ok(None), |(_, d_low)| against_x(d_low))?;
        let d_biases = any_bias.then(|| dy_sums.map_or_else(|| column_sums(dy), Ok)).transpose()?;

        let dy_parts = parts(dy, self.outputs())?;
        let mut found = Vec::new();
        let mut first_output = 0;
        let mut first_rank = 0;
        for ((layer, dy), [needs_weight, _, _, needs_up]) in self.0.iter().zip(&dy_parts).zip(by_layer) {
            let outputs = dy.dim(1)?;
            let own = |all: &Option<Tensor>| all.as_ref().map(|all| all.narrow(0, first_output, outputs)).transpose();
            let d_weight = if needs_weight && !is_whole { against_x(dy)? } else { own(&d_weights)? };
            // The CPU multiplies in full precision, and a placeholder keeps its own type.
            found.push(d_weight.map(|d_weight| d_weight.to_dtype(layer.weight.dtype())).transpose()?);
            if layer.bias.is_some() {
                found.push(own(&d_biases)?);
            }
            if let Some((Adapter { up, scale, .. }, (low, _))) = layer.adapter.as_ref().zip(low.as_ref()) {
                let rank = up.dim(1)?;
                found.push(d_downs.as_ref().map(|all| all.narrow(0, first_rank, rank)).transpose()?);
                let d_up = needs_up.then(|| empty(up.shape(), dy.dtype(), dy.device())).transpose()?;
                if let Some(d_up) = &d_up {
                    matmul(d_up, &dy.t()?, &low.narrow(1, first_rank, rank)?, *scale, false)?;
                }
                found.push(d_up);
                first_rank += rank;
            }
            first_output += outputs;
        }
        Ok(found)
    }
}
