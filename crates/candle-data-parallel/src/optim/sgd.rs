//! Stochastic gradient descent.

use candle_core::Tensor;
use runtime::kernel::Real;

use super::UpdateRule;
use super::fused::{Elementwise, Fused, Updates, fused_methods, zeros};
use crate::error::{Result, check_fraction, check_rate};

/// Gradient descent, as PyTorch's: `g += weight_decay * w; v = momentum * v + g; w -= lr * v`.
/// The default is plain descent, which keeps no state.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sgd {
    /// How much of the velocity a step keeps.
    pub momentum: f64,
    /// How much of a weight is added to its gradient.
    pub weight_decay: f64,
    /// Whether to descend along `g + momentum * v` in place of `v`.
    pub nesterov: bool,
}

impl UpdateRule for Sgd {
    fn name(&self) -> &'static str {
        if self.momentum == 0.0 { "sgd" } else { "sgd-momentum" }
    }

    fn check(&self) -> candle_core::Result<()> {
        check_fraction("`momentum`", self.momentum)?;
        Ok(check_rate("`weight_decay`", self.weight_decay)?)
    }

    fn init(&self, weight: &Tensor) -> candle_core::Result<Vec<Tensor>> {
        zeros(weight, usize::from(self.momentum != 0.0))
    }

    fused_methods!();
}

impl Fused for Sgd {
    fn apply(&self, updates: &Updates<'_>) -> Result<()> {
        let decay = updates.decay(self.weight_decay);
        let settings = [updates.learning_rate, decay, self.momentum, f64::from(self.nesterov)];
        if self.momentum == 0.0 { updates.run::<Self, 2>(&settings) } else { updates.run::<Self, 3>(&settings) }
    }
}

/// The velocity is the third value, if there is one.
impl<const N: usize> Elementwise<N> for Sgd {
    fn coefficients<A: Real>(settings: &[A], _: A) -> Vec<A> {
        settings.to_vec()
    }

    #[inline(always)]
    fn update<A: Real>(coefficients: &[A], mut values: [A; N]) -> [A; N] {
        let [rate, decay, momentum, nesterov] = std::array::from_fn(|at| coefficients[at]);
        // Not a plain product, which would turn an infinite weight into NaN even without decay.
        let mut direction = decay.select(values[1] + values[0] * decay, values[1]);
        if let Some(velocity) = values.get_mut(2) {
            *velocity = *velocity * momentum + direction;
            direction = nesterov.select(direction + *velocity * momentum, *velocity);
        }
        values[0] = values[0] - direction * rate;
        values
    }
}
