//! Weights and data from a seed, the same on every device. candle's CPU generator has no seed.

use candle_core::{DType, Device, Result, Shape, Tensor, Var};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder, VarMap};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

pub fn rng(seed: u64) -> SmallRng {
    SmallRng::seed_from_u64(seed)
}

/// Standard normal values, as `f32` on the CPU.
pub fn normal(seed: u64, shape: impl Into<Shape>) -> Result<Tensor> {
    let shape = shape.into();
    Tensor::from_vec(
        rng(seed).sample_iter(StandardNormal).take(shape.elem_count()).collect::<Vec<f32>>(),
        shape,
        &Device::Cpu,
    )
}

/// Indices below `end`, on the CPU.
pub fn indices(seed: u64, shape: impl Into<Shape>, end: usize) -> Result<Tensor> {
    let shape = shape.into();
    let mut rng = rng(seed);
    Tensor::from_vec((0..shape.elem_count()).map(|_| rng.random_range(0..end as u32)).collect(), shape, &Device::Cpu)
}

/// Draws an index with these probabilities.
pub fn draw(probabilities: &[f32], rng: &mut impl Rng) -> usize {
    let mut left: f32 = rng.random();
    let is_drawn = |probability: &f32| {
        left -= probability;
        left < 0.0
    };
    probabilities.iter().position(is_drawn).unwrap_or(0)
}

/// As `VarBuilder::from_varmap`, but a new variable's values depend only on `seed` and its name.
pub fn var_builder(vars: &VarMap, seed: u64, dtype: DType, device: &Device) -> VarBuilder<'static> {
    VarBuilder::from_backend(Box::new(Seeded { vars: vars.clone(), seed }), dtype, device.clone())
}

struct Seeded {
    vars: VarMap,
    seed: u64,
}

impl SimpleBackend for Seeded {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> Result<Tensor> {
        if !self.contains_tensor(name) {
            let mut rng =
                rng(name.bytes().fold(self.seed, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)));
            // Uniform values with the mean and the deviation that `init` asks for.
            let (mean, deviation) = match init {
                Init::Const(value) => (value, 0.0),
                Init::Randn { mean, stdev } => (mean, stdev),
                Init::Uniform { lo, up } => ((lo + up) / 2.0, (up - lo) / 12f64.sqrt()),
                Init::Kaiming { fan, non_linearity, .. } => {
                    (0.0, non_linearity.gain() / (fan.for_shape(&shape) as f64).sqrt())
                }
            };
            let mean = mean as f32;
            let width = (deviation * 12f64.sqrt()) as f32;
            let values = (0..shape.elem_count()).map(|_| mean + width * (rng.random::<f32>() - 0.5)).collect();
            let values = Tensor::from_vec(values, &shape, &Device::Cpu)?.to_dtype(dtype)?.to_device(device)?;
            self.vars.data().lock().unwrap().insert(name.to_string(), Var::from_tensor(&values)?);
        }
        self.vars.get(shape, name, init, dtype, device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        SimpleBackend::get_unchecked(&self.vars, name, dtype, device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.vars.contains_tensor(name)
    }
}
