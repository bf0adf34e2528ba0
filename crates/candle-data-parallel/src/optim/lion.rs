//! Lion (Chen and others, 2023).

use candle_core::Tensor;
use runtime::kernel::Real;

use super::UpdateRule;
use super::fused::{Elementwise, Fused, Updates, fused_methods, zeros};
use crate::error::{Result, check_fraction, check_rate};

/// Steps by a sign: `w -= lr * (sign(beta1 * m + (1 - beta1) * g) + weight_decay * w); m = beta2 * m + (1 - beta2) * g`.
/// It has half of AdamW's state, and wants a third to a tenth of its learning rate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lion {
    /// The running mean's share of the direction.
    pub beta1: f64,
    /// How much of the running mean a step keeps.
    pub beta2: f64,
    /// A step shrinks a weight by this times the learning rate.
    pub weight_decay: f64,
}

impl Default for Lion {
    fn default() -> Self {
        Self { beta1: 0.9, beta2: 0.99, weight_decay: 0.0 }
    }
}

impl UpdateRule for Lion {
    fn name(&self) -> &'static str {
        "lion"
    }

    fn check(&self) -> candle_core::Result<()> {
        check_rate("`weight_decay`", self.weight_decay)?;
        check_fraction("`beta1`", self.beta1)?;
        Ok(check_fraction("`beta2`", self.beta2)?)
    }

    fn init(&self, weight: &Tensor) -> candle_core::Result<Vec<Tensor>> {
        zeros(weight, 1)
    }

    fused_methods!();
}

impl Fused for Lion {
    fn apply(&self, updates: &Updates<'_>) -> Result<()> {
        let shrink = 1.0 - updates.learning_rate * updates.decay(self.weight_decay);
        updates.run::<Self, 3>(&[
            updates.learning_rate,
            shrink,
            self.beta1,
            1.0 - self.beta1,
            self.beta2,
            1.0 - self.beta2,
        ])
    }
}

impl Elementwise<3> for Lion {
    fn coefficients<A: Real>(settings: &[A], _: A) -> Vec<A> {
        settings.to_vec()
    }

    #[inline(always)]
    fn update<A: Real>(coefficients: &[A], [weight, gradient, mean]: [A; 3]) -> [A; 3] {
        let [rate, shrink, keep1, take1, keep2, take2] = std::array::from_fn(|at| coefficients[at]);
        let zero = A::constant(0.0);
        let direction = mean * keep1 + gradient * take1;
        let sign = zero.is_below(direction) - direction.is_below(zero);
        [weight * shrink - sign * rate, gradient, mean * keep2 + gradient * take2]
    }
}
