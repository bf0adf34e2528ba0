//! Whether a step is applied, and how far its gradient is clipped.
//!
//! The devices work that out themselves and keep the answer, so the host never has to wait for it.

use runtime::kernel::{Formula, Real};

/// What the devices decided about a step, and their counts after it. A tensor of `f64` holds it.
#[derive(Clone, Copy, Default)]
pub(super) struct Decision {
    pub norm: f64,
    /// Steps that changed the weights: the `t` of Adam's bias correction.
    pub applied: usize,
    /// Steps whose gradient was not finite.
    pub skipped: usize,
    /// Steps that found the weights changed from outside.
    pub refused: usize,
}

impl Decision {
    /// The tensor starts with two values that only the devices read: whether to apply the step, and what
    /// clipping multiplies the gradient by. The fields follow in order.
    pub const LEN: usize = 6;
    pub const APPLIED: usize = 3;

    pub fn from_values(values: &[f64]) -> Self {
        Self { norm: values[2], applied: values[3] as usize, skipped: values[4] as usize, refused: values[5] as usize }
    }

    pub fn values(self) -> [f64; Self::LEN] {
        [0.0, 0.0, self.norm, self.applied as f64, self.skipped as f64, self.refused as f64]
    }
}

/// What one rank tells the others: its sum of squared gradients, and whether it found the weights changed.
pub(super) struct Report;

impl Report {
    pub const LEN: usize = 2;
}

impl Formula for Report {
    /// `device` is the sum of squares, and the fingerprint's mismatch.
    fn evaluate<A: Real>(_: &[A], device: &[A]) -> Vec<A> {
        vec![device[0], device[1].select(A::constant(1.0), A::constant(0.0))]
    }
}

impl Formula for Decision {
    /// `host` is the largest norm allowed, whether the norm is this rank's alone, and whether its optimizer
    /// has any gradient. `device` is the last decision, this rank's report, and every rank's.
    fn evaluate<A: Real>(host: &[A], device: &[A]) -> Vec<A> {
        let [zero, one] = [0.0, 1.0].map(A::constant);
        let [max_norm, norm_is_local, has_gradient] = std::array::from_fn(|at| host[at]);
        let [_, _, _, applied, skipped, refused, own_squares, _] = std::array::from_fn(|at| device[at]);
        let reports = device[Self::LEN + Report::LEN..].chunks(Report::LEN);
        let squares = reports.clone().fold(zero, |sum, report| sum + report[0]);
        let refuses = reports.fold(zero, |any, report| report[1].select(one, any));
        let applies = refuses.select(zero, squares.is_below(A::constant(f64::INFINITY)));
        let norm = norm_is_local.select(own_squares, squares).sqrt();
        let scale = max_norm / (norm + A::constant(1e-6));
        let scale = scale.is_below(one).select(scale, one);
        vec![
            applies,
            scale,
            norm,
            applied + applies * has_gradient,
            skipped + one - applies - refuses,
            refused + refuses,
        ]
    }
}
