//! A small network, trained on all devices and on one.

use std::time::Duration;

use candle_core::{Device, Module, Tensor, Var};
use candle_nn::{AdamW, Linear, Optimizer, ParamsAdamW};

use super::{median_time, noise, relative_error};
use crate::error::Result;
use crate::{DataParallel, Mean, devices};

const TOLERANCE: f64 = 1e-4;
/// Scaling is measured on the first width at which one device's step takes this long.
const LONG_ENOUGH: Duration = Duration::from_millis(20);

fn network(width: usize, device: &Device) -> candle_core::Result<(Vec<Linear>, Vec<Var>)> {
    let weight = |seed| Var::from_tensor(&noise(seed, (width, width), (3.0 / width as f64).sqrt(), device)?);
    let vars = (0..4).map(weight).collect::<candle_core::Result<Vec<_>>>()?;
    Ok((vars.iter().map(|var| Linear::new(var.as_tensor().clone(), None)).collect(), vars))
}

fn loss(layers: &[Linear], x: &Tensor) -> candle_core::Result<Tensor> {
    let y = layers.iter().try_fold(x.clone(), |h, layer| layer.forward(&h)?.tanh())?;
    (y - x)?.sqr()?.mean(1)?.mean_all()
}

/// Parallel training against plain candle on the primary.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrainingCheck {
    /// The relative error of the gradients of one `call`.
    pub gradient_error: f64,
    /// The relative error of the weights after three steps of the trainer.
    pub weight_error: f64,
    /// Whether both are below 1e-4.
    pub is_correct: bool,
}

/// Trains a small network on an uneven batch, with `call` and with the trainer.
pub fn check_training(devices: &[Device]) -> Result<TrainingCheck> {
    let devices = devices::assign(devices.iter().cloned())?;
    let _context = runtime::bind(&devices[0]);
    let x = noise(9, (3 * devices.len() + 1, 24), 1.0, &devices[0])?;
    let (alone, expected) = network(24, &devices[0])?;
    let (model, found) = network(24, &devices[0])?;
    let dp = DataParallel::new(model, devices, 0)?;

    let wanted = loss(&alone, &x)?.backward()?;
    let got = dp.call(&x, |m, x| Ok(Mean(loss(m, &x)?)))?.backward()?;
    let gradient_error =
        relative_error(found.iter().zip(&expected).map(|(found, expected)| (got.get(found), wanted.get(expected))))?;

    // A large `eps` keeps Adam from turning the rounding of a tiny gradient into a full step.
    let params = ParamsAdamW { lr: 0.05, eps: 1e-3, ..Default::default() };
    let mut optimizer = AdamW::new(expected.clone(), params.clone())?;
    let mut trainer = dp.trainer().adamw(params).build()?;
    for _ in 0..3 {
        optimizer.backward_step(&loss(&alone, &x)?)?;
        trainer.step(&x, |m, x| loss(m, &x))?;
    }
    dp.synchronize()?;
    let weight_error = relative_error(
        found.iter().zip(&expected).map(|(found, expected)| (Some(found.as_tensor()), Some(expected.as_tensor()))),
    )?;
    Ok(TrainingCheck {
        gradient_error,
        weight_error,
        is_correct: gradient_error < TOLERANCE && weight_error < TOLERANCE,
    })
}

/// The trainer's speed on more and more devices.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scaling {
    /// The network is four square layers of this width.
    pub width: usize,
    /// The rows on each device.
    pub rows_per_device: usize,
    /// For 1, 2, 4, .. devices, and for all.
    pub rows: Vec<ScalingRow>,
}

/// The trainer's speed on the first few devices.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ScalingRow {
    /// How many.
    pub devices: usize,
    /// The median time of a step.
    pub step: Duration,
    /// Rows a second over those of one device.
    pub speed_up: f64,
}

/// Times the trainer, on a network that is sized to suit the primary's speed.
pub fn measure_scaling(devices: &[Device]) -> Result<Scaling> {
    let devices = devices::assign(devices.iter().cloned())?;
    let _context = runtime::bind(&devices[0]);
    let time = |width: usize, count: usize| {
        let dp = DataParallel::new(network(width, &devices[0])?.0, devices[..count].to_vec(), 0)?;
        let mut trainer = dp.trainer().adamw(ParamsAdamW::default()).build()?;
        let x = noise(9, (count * width / 2, width), 1.0, &Device::Cpu)?;
        median_time(dp.devices(), || trainer.step(&x, |m, x| loss(m, &x)).map(drop))
    };
    let mut width = 32;
    let mut one = time(32, 1)?;
    while one < LONG_ENOUGH && width < 4096 {
        width *= 2;
        one = time(width, 1)?;
    }
    let row = |count: usize| {
        let step = if count == 1 { one } else { time(width, count)? };
        Ok(ScalingRow { devices: count, step, speed_up: count as f64 * one.as_secs_f64() / step.as_secs_f64() })
    };
    let counts = (1..=devices.len()).filter(|&count| count.is_power_of_two() || count == devices.len());
    Ok(Scaling { width, rows_per_device: width / 2, rows: counts.map(row).collect::<Result<_>>()? })
}
