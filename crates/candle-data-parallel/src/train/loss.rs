//! What a training closure may return as its loss.

use candle_core::Tensor;

use crate::{Mean, Sum, Weighted};

/// A shard's loss: a `Tensor`, which is a mean over its rows, or [`Mean`], [`Weighted`] or [`Sum`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a loss",
    note = "return a scalar `Tensor`, `Mean`, `Weighted` or `Sum`; `step_with` takes a pair of a loss and another output"
)]
pub trait Loss {
    /// The scalar, and what it is a mean over, given its shard's rows; `None` for a sum.
    fn into_parts(self, rows: usize) -> (Tensor, Option<f64>);
}

impl Loss for Tensor {
    fn into_parts(self, rows: usize) -> (Tensor, Option<f64>) {
        (self, Some(rows as f64))
    }
}

impl Loss for Mean {
    fn into_parts(self, rows: usize) -> (Tensor, Option<f64>) {
        self.0.into_parts(rows)
    }
}

impl Loss for Weighted {
    fn into_parts(self, _: usize) -> (Tensor, Option<f64>) {
        (self.0, Some(self.1))
    }
}

impl Loss for Sum {
    fn into_parts(self, _: usize) -> (Tensor, Option<f64>) {
        (self.0, None)
    }
}

/// Turns the weights of shards' losses into the factors of their gradients. The total weight is
/// known only after the last micro-batch, so backward divides by an estimate, and the sum corrects it.
#[derive(Default)]
pub(super) struct Normalizer {
    estimate: f64,
    total: f64,
}

impl Normalizer {
    /// A bad weight counts as 0 here. Joining the losses reports it, before the commit.
    pub fn usable(weight: Option<f64>) -> f64 {
        weight.filter(|weight| weight.is_finite()).map_or(0.0, |weight| weight.max(0.0))
    }

    /// The gradient of a loss of weight `own`, in one of `rounds` whose losses weigh `round_total` together.
    pub fn seed(&mut self, own: Option<f64>, round_total: f64, rounds: usize) -> f64 {
        self.total += round_total;
        if self.estimate == 0.0 {
            self.estimate = self.total * rounds as f64;
        }
        match Self::usable(own) {
            _ if own.is_none() => 1.0,
            0.0 => 0.0,
            own => own / self.estimate,
        }
    }

    pub fn correction(&self) -> f64 {
        if self.total > 0.0 { self.estimate / self.total } else { 1.0 }
    }
}
