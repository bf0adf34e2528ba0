//! Dropout whose mask is a function of a key and an element's index. So it is the same on every device, and
//! backward computes it again in place of keeping it.

mod cpu;
mod cuda;

use candle_core::{ModuleT, Result, Tensor, bail};

use crate::graph::attach;
use crate::kernel::{check_float, dispatch};
use crate::replay;

#[derive(Clone, Copy)]
struct Mask {
    key: u64,
    /// An element is dropped if the high half of its hash is below this.
    threshold: u32,
    scale: f64,
}

/// Zeroes each element with probability `drop_p`, and scales the others up to keep the mean.
pub fn dropout(xs: &Tensor, drop_p: f32) -> Result<Tensor> {
    if !(0.0..1.0).contains(&drop_p) {
        bail!("dropout probability has to be in [0, 1), got {drop_p}");
    }
    if xs.device().is_metal() {
        return candle_nn::ops::dropout(xs, drop_p);
    }
    check_float("dropout", xs)?;
    if drop_p == 0.0 {
        return Ok(xs.clone());
    }
    let probability = f64::from(drop_p);
    let mask =
        Mask { key: replay::draw(), threshold: (probability * 2f64.powi(32)) as u32, scale: 1.0 / (1.0 - probability) };
    attach("dropout", dispatch!(xs, apply(mask, xs))?, [xs], move |_, _, gradient| {
        Ok([Some(dispatch!(gradient, apply(mask, gradient))?)])
    })
}

/// [`dropout`] as a layer. Under a trainer its masks follow `seed`, and under a wrapper `set_seed`.
#[derive(Clone, Debug)]
pub struct Dropout {
    drop_p: f32,
}

impl Dropout {
    /// A layer that drops with this probability.
    pub fn new(drop_p: f32) -> Dropout {
        Self { drop_p }
    }

    /// Drops only if `train` is set.
    pub fn forward(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        if train { dropout(xs, self.drop_p) } else { Ok(xs.clone()) }
    }
}

impl ModuleT for Dropout {
    fn forward_t(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        self.forward(xs, train)
    }
}
