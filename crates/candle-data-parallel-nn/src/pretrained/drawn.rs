//! A new weight's first values, of which any run can be drawn without the others.

use std::f64::consts::TAU;
use std::ops::Range;

use candle_core::{Device, Result, Shape, Tensor, bail};
use candle_nn::Init;
use candle_nn::init::NormalOrUniform;
use rayon::prelude::*;

use crate::replay::{mix, random_seed};

/// Each element depends only on the seed and on its place.
pub(super) struct Drawn {
    seed: u64,
    distribution: NormalOrUniform,
    centre: f64,
    /// The standard deviation, or half the width of a uniform distribution.
    spread: f64,
}

impl Drawn {
    /// With the distribution that candle gives the weight `name`, of this `shape`.
    pub fn new(name: &str, init: Init, shape: &Shape) -> Result<Self> {
        use NormalOrUniform::{Normal, Uniform};
        let (distribution, centre, spread) = match init {
            Init::Const(value) => (Uniform, value, 0.0),
            Init::Randn { mean, stdev } => (Normal, mean, stdev),
            Init::Uniform { lo, up } => (Uniform, lo.midpoint(up), (up - lo) / 2.0),
            Init::Kaiming { dist, fan, non_linearity } => {
                let deviation = non_linearity.gain() / (fan.for_shape(shape) as f64).sqrt();
                (dist, 0.0, if matches!(dist, Uniform) { deviation * 3f64.sqrt() } else { deviation })
            }
        };
        if !(spread.is_finite() && spread >= 0.0) {
            bail!("`{name}` starts from {init:?}: its spread must be finite, and not negative");
        }
        Ok(Self { seed: random_seed(), distribution, centre, spread })
    }

    /// Flat, in `f64`.
    pub fn run(&self, elements: Range<usize>) -> Result<Tensor> {
        // Strictly between 0 and 1.
        let fraction = |bits: u32| (f64::from(bits) + 0.5) / 2f64.powi(32);
        let draw = |place: usize| {
            let bits = mix(mix(place as u64) ^ self.seed);
            let [one, other] = [bits as u32, (bits >> 32) as u32].map(fraction);
            let standard = match self.distribution {
                NormalOrUniform::Uniform => 2.0 * one - 1.0,
                // Box and Muller's.
                NormalOrUniform::Normal => (-2.0 * one.ln()).sqrt() * (TAU * other).cos(),
            };
            self.centre + self.spread * standard
        };
        Tensor::from_vec(elements.clone().into_par_iter().map(draw).collect(), elements.len(), &Device::Cpu)
    }
}
