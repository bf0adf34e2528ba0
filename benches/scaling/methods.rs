//! The list of methods, and those that use plain candle or this crate's public API.

use std::time::Instant;

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_data_parallel::data::Loader;
use candle_data_parallel::{Built, DataParallel, DiLoCo, Mean, Profile, Sampler, Trainer, Transport, optim};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, VarMap};
use common::gpt::Gpt;
use common::seeded;

use crate::ddp::Ddp;
use crate::method::{MAX_NORM, Method, adamw};
use crate::torch_dp::TorchDp;
use crate::workload::{Layers, Net, Workload};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Kind {
    Single,
    /// Plain candle on one device, with the rows of all
    SingleAll,
    TorchDp,
    Ddp,
    DdpClip,
    DropIn,
    Call,
    Trainer,
    /// The trainer on the first device alone
    TrainerOne,
    TrainerClip,
    TrainerBf16,
    /// Muon on a GPT's hidden matrices, and AdamW on the rest
    TrainerMuon,
    /// With a moving average of every weight
    TrainerEma,
    /// With batches from four workers of a loader, each of which takes twice a step to make one
    TrainerLoader,
    Diloco,
}

pub struct Setup {
    pub workload: Workload,
    pub devices: Vec<Device>,
    pub transport: Transport,
    pub shares: Vec<f64>,
}

impl Kind {
    /// The devices whose rows make up the batch.
    pub fn devices(self, setup: &Setup) -> &[Device] {
        if matches!(self, Self::Single | Self::TrainerOne) { &setup.devices[..1] } else { &setup.devices }
    }

    pub fn steps_in_a_timing(self, usual: usize) -> usize {
        if self == Self::Diloco { DiLoCo::default().inner_steps } else { usual }
    }

    pub fn build(self, setup: &Setup) -> Result<Box<dyn Method>> {
        let workload = setup.workload;
        let devices = self.devices(setup);
        let batch = workload.batch(devices.len())?;
        if matches!(self, Self::TorchDp | Self::Ddp | Self::DdpClip) {
            // This turns peer access on, as PyTorch does. Without it, candle's copies would pass through the host.
            DataParallel::with_transport((), devices.to_vec(), 0, Transport::Peer)?;
        }
        Ok(match self {
            Self::Single | Self::SingleAll => {
                let mut plain = workload;
                plain.layers = Layers::Candle;
                let (model, vars) = plain.fresh(&devices[0])?;
                Box::new(Single { model, optimizer: adamw(&vars)?, batch, device: devices[0].clone() })
            }
            Self::TorchDp => Box::new(TorchDp::new(workload, devices, batch)?),
            Self::Ddp | Self::DdpClip => Box::new(Ddp::new(workload, devices, &batch, self == Self::DdpClip)?),
            _ => Box::new(Wrapped::new(self, setup, batch)?),
        })
    }
}

struct Single {
    model: Net,
    optimizer: AdamW,
    batch: (Tensor, Tensor),
    device: Device,
}

impl Method for Single {
    fn run(&mut self, steps: usize) -> Result<()> {
        for _ in 0..steps {
            let x = self.batch.0.to_device(&self.device)?;
            let y = self.batch.1.to_device(&self.device)?;
            self.optimizer.backward_step(&self.model.loss(&x, &y)?)?;
        }
        Ok(())
    }

    fn synchronize(&mut self) -> Result<()> {
        Ok(self.device.synchronize()?)
    }
}

enum Driver {
    DropIn(AdamW),
    Call(AdamW),
    Trainer(Box<Trainer<Built<Net>>>),
}

struct Wrapped {
    dp: DataParallel<Built<Net>>,
    driver: Driver,
    batch: (Tensor, Tensor),
    layers: Layers,
    loader: Option<Loader<(Tensor, Tensor)>>,
}

impl Wrapped {
    fn new(kind: Kind, setup: &Setup, batch: (Tensor, Tensor)) -> Result<Self> {
        let workload = setup.workload;
        let devices = kind.devices(setup);
        let vars = VarMap::new();
        let vb = seeded::var_builder(&vars, 0, DType::F32, &devices[0]);
        let mut dp = DataParallel::from_builder(vb, devices.to_vec(), workload.dim, move |vb| workload.build(vb))?;
        dp.set_transport(setup.transport)?;
        if !setup.shares.is_empty() && kind != Kind::TrainerOne {
            dp.set_shares(&setup.shares)?;
        }
        let dtype = if workload.is_bf16 { DType::BF16 } else { DType::F32 };
        let builder = dp.trainer().adamw(ParamsAdamW::default()).compute_dtype(dtype);
        let trainer =
            |builder: candle_data_parallel::TrainerBuilder<_>| builder.build().map(Box::new).map(Driver::Trainer);
        let driver = match kind {
            Kind::DropIn => Driver::DropIn(adamw(&vars)?),
            Kind::Call => Driver::Call(adamw(&vars)?),
            Kind::TrainerClip => trainer(builder.clip_norm(MAX_NORM))?,
            Kind::TrainerBf16 => trainer(builder.compute_dtype(DType::BF16))?,
            Kind::TrainerMuon => trainer(builder.optimizer_for(Gpt::is_hidden_matrix, optim::Muon::default(), 1e-3))?,
            Kind::TrainerEma => trainer(builder.ema(&workload.fresh(&devices[0])?.1, 0.999))?,
            Kind::Diloco => trainer(builder.diloco(DiLoCo::default()))?,
            _ => trainer(builder)?,
        };
        let mut wrapped = Self { dp, driver, batch, layers: workload.layers, loader: None };
        if kind == Kind::TrainerLoader {
            wrapped.loader = Some(wrapped.slow_loader()?);
        }
        Ok(wrapped)
    }

    /// Its workers sleep, as when they wait for a disk, so they take no core from the GPUs' threads.
    fn slow_loader(&mut self) -> Result<Loader<(Tensor, Tensor)>> {
        let mut time_two_steps = || {
            let start = Instant::now();
            self.run(2).and_then(|()| self.synchronize()).map(|()| start.elapsed())
        };
        time_two_steps()?;
        let delay = time_two_steps()?;
        let batch = self.batch.clone();
        let load = move |_: &[usize]| {
            std::thread::sleep(delay);
            Ok(batch.clone())
        };
        Ok(Loader::new(Sampler::new(1), 1, load).workers(4).epochs(usize::MAX))
    }
}

impl Driver {
    fn step(&mut self, dp: &DataParallel<Built<Net>>, layers: Layers, (x, y): &(Tensor, Tensor)) -> Result<()> {
        let mean_loss = |model: &Built<Net>, (x, y): (Tensor, Tensor)| Ok(Mean(model.loss(&x, &y)?));
        match self {
            Self::DropIn(optimizer) => {
                optimizer.backward_step(&layers.loss(&dp.forward(x)?, &y.to_device(&dp.devices()[0])?)?)?
            }
            Self::Call(optimizer) => optimizer.backward_step(&dp.call((x, y), mean_loss)?)?,
            Self::Trainer(trainer) => drop(trainer.step((x, y), mean_loss)?),
        }
        Ok(())
    }
}

impl Method for Wrapped {
    fn run(&mut self, steps: usize) -> Result<()> {
        for _ in 0..steps {
            let loaded = self.loader.as_mut().and_then(Iterator::next).transpose()?;
            self.driver.step(&self.dp, self.layers, loaded.as_ref().unwrap_or(&self.batch))?;
        }
        Ok(())
    }

    fn synchronize(&mut self) -> Result<()> {
        Ok(self.dp.synchronize()?)
    }

    fn profile(&mut self) -> Result<Option<Profile>> {
        let (outcome, profile) = self.dp.profile(|| self.driver.step(&self.dp, self.layers, &self.batch))?;
        outcome.map(|()| Some(profile))
    }
}
