//! Muon (Jordan and others, 2024).

use candle_core::{DType, Result, Tensor, bail};

use super::{Step, UpdateRule};
use crate::error::{check_fraction, check_rate};

/// Far above real use, which is about 5.
const MOST_ITERATIONS: usize = 100;

/// Momentum, made nearly orthogonal by Newton-Schulz iterations, as `torch.optim.Muon` and with its defaults.
///
/// It is for the matrices inside a model: give embeddings, biases and norms another rule. A weight with more
/// dimensions counts as a matrix of its first. The iterations run in bf16 on a GPU whose trainer computes in that,
/// and otherwise in full precision.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Muon {
    /// How much of the gradient's running mean a step keeps.
    pub momentum: f64,
    /// Whether the direction looks one step of that mean ahead.
    pub nesterov: bool,
    /// A step shrinks a weight by this times the learning rate.
    pub weight_decay: f64,
    /// The number of iterations.
    pub ns_steps: usize,
    /// An iteration takes `x` to `a x + b (x xᵀ) x + c (x xᵀ)² x`.
    pub ns_coefficients: [f64; 3],
    /// The least norm that the direction is divided by.
    pub eps: f64,
    /// Whether to size steps like AdamW's, by `0.2 * sqrt(max(rows, columns))` in place of
    /// `sqrt(max(1, rows / columns))`, so that its learning rate carries over.
    pub match_rms_adamw: bool,
}

impl Default for Muon {
    fn default() -> Self {
        Self {
            momentum: 0.95,
            nesterov: true,
            weight_decay: 0.1,
            ns_steps: 5,
            ns_coefficients: [3.4445, -4.775, 2.0315],
            eps: 1e-7,
            match_rms_adamw: false,
        }
    }
}

impl Muon {
    /// `matrix` with its singular values brought near 1.
    fn orthogonalised(&self, matrix: &Tensor, dtype: DType) -> Result<Tensor> {
        let [a, b, c] = self.ns_coefficients;
        let (rows, columns) = matrix.dims2()?;
        // In two stages, because one sum of everything is one block on a GPU.
        let norm = matrix.sqr()?.sum(1)?.sum_all()?.sqrt()?.maximum(self.eps)?;
        let mut x = matrix.broadcast_div(&norm)?.to_dtype(dtype)?;
        for _ in 0..self.ns_steps {
            // The smaller of the two Gram matrices gives the same result.
            let gram = if rows > columns { x.t()?.matmul(&x)? } else { x.matmul(&x.t()?)? };
            let factor = ((&gram * b)? + (gram.matmul(&gram)? * c)?)?;
            x = ((&x * a)? + if rows > columns { x.matmul(&factor)? } else { factor.matmul(&x)? })?;
        }
        x.to_dtype(matrix.dtype())
    }
}

impl UpdateRule for Muon {
    fn name(&self) -> &'static str {
        "muon"
    }

    fn check(&self) -> Result<()> {
        check_fraction("`momentum`", self.momentum)?;
        check_rate("`weight_decay`", self.weight_decay)?;
        if !(self.eps > 0.0 && self.eps.is_finite()) {
            bail!("`eps` is {}: it must be finite and above 0", self.eps);
        }
        if self.ns_steps > MOST_ITERATIONS || !self.ns_coefficients.iter().all(|one| one.is_finite()) {
            bail!("`ns_steps` must be at most {MOST_ITERATIONS}, and `ns_coefficients` finite: got {self:?}");
        }
        Ok(())
    }

    fn init(&self, weight: &Tensor) -> Result<Vec<Tensor>> {
        if weight.rank() < 2 {
            bail!(
                "Muon is for matrices, and this weight has the shape {:?}: use `optimizer(AdamW::default(), ..)`, and \
                 `optimizer_for` to give Muon the matrices",
                weight.dims()
            );
        }
        Ok(vec![weight.zeros_like()?])
    }

    fn update(
        &self,
        weight: &Tensor,
        gradient: &Tensor,
        state: &[Tensor],
        step: &Step,
    ) -> Result<(Tensor, Vec<Tensor>)> {
        let [mean] = state else {
            bail!("Muon's `state` has {} tensors, and must have the one of `init`", state.len())
        };
        let news = (gradient * (1.0 - self.momentum))?;
        let mean = ((mean * self.momentum)? + &news)?;
        let direction =
            if self.nesterov { ((&mean * self.momentum)? + news)? } else { mean.clone() }.flatten_from(1)?;
        let (rows, columns) = direction.dims2()?;
        let size = match self.match_rms_adamw {
            true => 0.2 * (rows.max(columns) as f64).sqrt(),
            false => (rows as f64 / columns as f64).max(1.0).sqrt(),
        };
        let is_fast = step.compute_dtype() == Some(DType::BF16) && weight.device().is_cuda();
        let direction = self.orthogonalised(&direction, if is_fast { DType::BF16 } else { weight.dtype() })?;
        let rate = step.learning_rate();
        let shrink = if step.decays() { 1.0 - rate * self.weight_decay } else { 1.0 };
        Ok((((weight * shrink)? - (direction.reshape(weight.shape())? * (rate * size))?)?, vec![mean]))
    }
}
