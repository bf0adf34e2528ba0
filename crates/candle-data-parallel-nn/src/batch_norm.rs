//! Batch norm.

use candle_core::{ModuleT, Result, Tensor, Var};
use candle_nn::VarBuilder;
pub use candle_nn::batch_norm::BatchNormConfig;

use crate::replay;

crate::wrapper! {
    /// candle's batch norm, whose running statistics do not change again when a forward is recomputed.
    BatchNorm
}

impl BatchNorm {
    /// A norm with a scale and a shift, and a momentum of 0.1.
    pub fn new(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new(num_features, running_mean, running_var, weight, bias, eps).map(Self)
    }

    /// A norm without a scale or a shift.
    pub fn new_no_bias(num_features: usize, running_mean: Tensor, running_var: Tensor, eps: f64) -> Result<Self> {
        candle_nn::BatchNorm::new_no_bias(num_features, running_mean, running_var, eps).map(Self)
    }

    /// As [`new`](Self::new), with another momentum.
    pub fn new_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new_with_momentum(num_features, running_mean, running_var, weight, bias, eps, momentum)
            .map(Self)
    }

    /// As [`new_no_bias`](Self::new_no_bias), with another momentum.
    pub fn new_no_bias_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new_no_bias_with_momentum(num_features, running_mean, running_var, eps, momentum)
            .map(Self)
    }

    /// Normalises by the batch's statistics, and updates the running ones.
    pub fn forward_train(&self, x: &Tensor) -> Result<Tensor> {
        if !replay::state().is_repeat {
            return self.0.forward_train(x);
        }
        let running = [self.running_mean(), self.running_var()];
        let before = [running[0].detach().copy()?, running[1].detach().copy()?];
        let y = self.0.forward_train(x);
        running.into_iter().zip(&before).try_for_each(|(running, before)| Var::from_tensor(running)?.set(before))?;
        y
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        if train { self.forward_train(x) } else { self.0.forward_t(x, false) }
    }
}

/// A [`BatchNorm`] with the weights `weight`, `bias`, `running_mean` and `running_var`.
pub fn batch_norm<C: Into<BatchNormConfig>>(num_features: usize, config: C, vb: VarBuilder) -> Result<BatchNorm> {
    candle_nn::batch_norm(num_features, config, vb).map(BatchNorm)
}
