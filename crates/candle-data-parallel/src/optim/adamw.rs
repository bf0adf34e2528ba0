//! AdamW (Loshchilov and Hutter, 2019).

use candle_core::Tensor;
use runtime::kernel::Real;

use super::UpdateRule;
use super::fused::{Elementwise, Fused, Updates, fused_methods, zeros};
use crate::error::{Result, check_fraction, check_rate};

/// Adam with decoupled weight decay, as candle's and PyTorch's, and with their defaults.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamW {
    /// How much of the gradient's running mean a step keeps.
    pub beta1: f64,
    /// How much of the squared gradient's running mean a step keeps.
    pub beta2: f64,
    /// Added to the root of that mean before dividing by it.
    pub eps: f64,
    /// A step shrinks a weight by this times the learning rate.
    pub weight_decay: f64,
}

impl Default for AdamW {
    fn default() -> Self {
        Self { beta1: 0.9, beta2: 0.999, eps: 1e-8, weight_decay: 0.01 }
    }
}

impl UpdateRule for AdamW {
    fn name(&self) -> &'static str {
        "adamw"
    }

    fn check(&self) -> candle_core::Result<()> {
        check_rate("`weight_decay`", self.weight_decay)?;
        check_rate("`eps`", self.eps)?;
        check_fraction("`beta1`", self.beta1)?;
        Ok(check_fraction("`beta2`", self.beta2)?)
    }

    fn init(&self, weight: &Tensor) -> candle_core::Result<Vec<Tensor>> {
        zeros(weight, 2)
    }

    fused_methods!();
}

impl Fused for AdamW {
    fn apply(&self, updates: &Updates<'_>) -> Result<()> {
        let decay = updates.decay(self.weight_decay);
        let shrink = 1.0 - updates.learning_rate * decay;
        updates.run::<Self, 4>(&[updates.learning_rate, shrink, self.eps, self.beta1, self.beta2])
    }
}

impl Elementwise<4> for AdamW {
    fn coefficients<A: Real>(settings: &[A], count: A) -> Vec<A> {
        let one = A::constant(1.0);
        let moment = |beta: A| [beta, one - beta, one / (one - beta.power(count))];
        [&settings[..3], &moment(settings[3]), &moment(settings[4])].concat()
    }

    #[inline(always)]
    fn update<A: Real>(coefficients: &[A], [weight, gradient, mean, square]: [A; 4]) -> [A; 4] {
        let [rate, shrink, eps, keep1, take1, unbias1, keep2, take2, unbias2] =
            std::array::from_fn(|at| coefficients[at]);
        let mean = mean * keep1 + gradient * take1;
        let square = square * keep2 + gradient * gradient * take2;
        let direction = mean * unbias1 / ((square * unbias2).sqrt() + eps);
        [weight * shrink - direction * rate, gradient, mean, square]
    }
}
