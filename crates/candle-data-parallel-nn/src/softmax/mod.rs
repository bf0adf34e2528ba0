//! Softmax and its logarithm.

mod cpu;
mod cuda;

use candle_core::shape::Dim;
use candle_core::{D, Result, Tensor};

use crate::graph::{attach, refuse_tracked};
use crate::kernel::{Kernels, arithmetic_dtype, check_float, dispatch};

fn along(x: &Tensor, dim: usize, is_log: bool) -> Result<Tensor> {
    check_float("softmax", x)?;
    if !Kernels::Softmax.run_on(x.device()) {
        let plain = if is_log { candle_nn::ops::log_softmax } else { candle_nn::ops::softmax };
        return plain(&x.to_dtype(arithmetic_dtype(x.dtype()))?, dim)?.to_dtype(x.dtype());
    }
    let last = x.rank() - 1;
    if dim != last {
        return along(&x.transpose(dim, last)?, last, is_log)?.transpose(dim, last)?.contiguous();
    }
    attach("softmax", dispatch!(x, forward(x, is_log))?, [x], move |_, y, gradient| {
        Ok([Some(dispatch!(y, backward(y, gradient, is_log))?)])
    })
}

/// Turns the values along `dim` into probabilities.
pub fn softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    let dim = dim.to_index(xs.shape(), "softmax")?;
    if xs.device().is_metal() { candle_nn::ops::softmax(xs, dim) } else { along(xs, dim, false) }
}

/// The logarithm of [`softmax`], without its underflow.
pub fn log_softmax<D: Dim>(xs: &Tensor, d: D) -> Result<Tensor> {
    let dim = d.to_index(xs.shape(), "log-softmax")?;
    if xs.device().is_metal() { candle_nn::ops::log_softmax(xs, dim) } else { along(xs, dim, true) }
}

/// [`softmax`] along the last dimension.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    if xs.device().is_metal() {
        return refuse_tracked("softmax_last_dim on Metal", [xs]).and_then(|()| candle_nn::ops::softmax_last_dim(xs));
    }
    softmax(xs, D::Minus1)
}
