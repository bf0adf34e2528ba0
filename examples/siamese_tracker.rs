//! Learns to find a template in a search image. Both go through one backbone with batch norm,
//! twice before one backward, which needs no special setting here.

use std::process::ExitCode;

use anyhow::Result;
use candle_core::{DType, Device, Module, ModuleT, Tensor};
use candle_data_parallel::{DataParallel, Replicate, Scatter, Sum, SyncBatchNorm, sync_batch_norm};
use candle_nn::{Conv2d, ParamsAdamW, VarBuilder, VarMap, conv2d_no_bias};
use clap::Parser;
use common::cli::{self, Progress, positive};
use common::seeded;
use rand::Rng;

const SEARCH: usize = 16;
const TEMPLATE: usize = 8;
/// The places along each side where the template can be.
const PLACES: usize = SEARCH - TEMPLATE + 1;

/// Trains a siamese tracker with synchronised batch norm, on generated images.
#[derive(Parser)]
#[command(name = "siamese_tracker")]
struct Args {
    #[command(flatten)]
    common: cli::Common,
    #[arg(long, default_value_t = 300, value_parser = positive, value_name = "N")]
    steps: usize,
    /// Pairs of images in a batch, over all devices
    #[arg(long, default_value_t = 16, value_parser = cli::up_to::<1_048_576>, value_name = "N")]
    batch: usize,
    #[arg(long, default_value_t = 12, value_parser = cli::up_to::<4_096>, value_name = "N")]
    channels: usize,
    /// New pairs to test on
    #[arg(long, default_value_t = 500, value_parser = cli::up_to::<1_048_576>, value_name = "N")]
    tests: usize,
}

#[derive(Scatter)]
struct Pairs {
    template: Tensor,
    search: Tensor,
    place: Tensor,
}

/// Random texture, and a noisy patch of it under other light: half the time it is a negative.
fn generate(count: usize, rng: &mut impl Rng) -> Result<Pairs> {
    let search = seeded::normal(rng.random(), (count, 1, SEARCH, SEARCH))?;
    let mut patches = Vec::new();
    let mut places = Vec::new();
    for index in 0..count {
        let row = rng.random_range(0..PLACES);
        let column = rng.random_range(0..PLACES);
        let gain = rng.random_range(0.8..1.2) * if rng.random() { 1.0 } else { -1.0 };
        patches.push((search.get(index)?.narrow(1, row, TEMPLATE)?.narrow(2, column, TEMPLATE)? * gain)?);
        places.push((row * PLACES + column) as u32);
    }
    let noise = (seeded::normal(rng.random(), (count, 1, TEMPLATE, TEMPLATE))? * 0.2)?;
    Ok(Pairs { template: (Tensor::stack(&patches, 0)? + noise)?, search, place: Tensor::new(places, &Device::Cpu)? })
}

/// `[batch, PLACES * PLACES]`: the mean product of each template with each window of its image.
fn correlate(template: &Tensor, search: &Tensor) -> candle_core::Result<Tensor> {
    let (batch, _, side, _) = template.dims4()?;
    let wide = search.dim(3)?;
    // Every template pixel against every search pixel; a window is then a list of entries of that.
    let products =
        template.flatten_from(2)?.t()?.contiguous()?.matmul(&search.flatten_from(2)?.contiguous()?)?.flatten_from(1)?;
    let entry = |place: usize, pixel: usize| {
        (pixel * wide * wide + (place / PLACES + pixel / side) * wide + place % PLACES + pixel % side) as u32
    };
    let entries = (0..PLACES * PLACES).flat_map(|place| (0..side * side).map(move |pixel| entry(place, pixel)));
    products
        .index_select(&Tensor::from_iter(entries, search.device())?, 1)?
        .reshape((batch, PLACES * PLACES, ()))?
        .mean(2)
}

#[derive(Replicate)]
struct Tracker {
    layers: [(Conv2d, SyncBatchNorm); 2],
}

impl Tracker {
    fn new(channels: usize, vb: VarBuilder) -> Result<Self> {
        let layer = |name: &str, inputs, kernel| -> Result<_> {
            let conv = conv2d_no_bias(inputs, channels, kernel, Default::default(), vb.pp(name).pp("conv"))?;
            Ok((conv, sync_batch_norm(channels, 1e-5, vb.pp(name).pp("norm"))?))
        };
        Ok(Self { layers: [layer("first", 1, 3)?, layer("second", channels, 1)?] })
    }

    fn backbone(&self, image: &Tensor, train: bool) -> candle_core::Result<Tensor> {
        let [first, second] =
            self.layers.each_ref().map(|(conv, norm)| move |x: &Tensor| norm.forward_t(&conv.forward(x)?, train));
        second(&first(image)?.relu()?)
    }

    fn scores(&self, pairs: &Pairs, train: bool) -> candle_core::Result<Tensor> {
        correlate(&self.backbone(&pairs.template, train)?, &self.backbone(&pairs.search, train)?)
    }
}

fn hits(scores: &Tensor, pairs: &Pairs) -> candle_core::Result<Tensor> {
    scores.argmax(1)?.eq(&pairs.place)?.to_dtype(DType::F32)?.sum_all()
}

fn run(args: &Args) -> Result<ExitCode> {
    let devices = args.common.devices()?;
    let mut rng = seeded::rng(args.common.seed);
    let model =
        Tracker::new(args.channels, seeded::var_builder(&VarMap::new(), args.common.seed, DType::F32, &devices[0]))?;
    let dp = DataParallel::new(model, devices, 0)?;
    let mut trainer = dp.trainer().adamw(ParamsAdamW { lr: 0.01, ..Default::default() }).build()?;

    let progress = Progress::new("step", args.steps);
    let mut last = None;
    for step in 1..=args.steps {
        let pairs = generate(args.batch, &mut rng)?;
        let loss = trainer
            .step(pairs, |model, pairs| candle_nn::loss::cross_entropy(&model.scores(&pairs, true)?, &pairs.place))?;
        progress.show(step, || Ok(format!("loss {:.3}", loss.to_scalar::<f32>()?)))?;
        last = Some(loss);
    }
    drop(progress);
    last.iter().try_for_each(|loss| loss.to_scalar::<f32>().map(|loss| println!("last loss {loss:.5}")))?;

    let pairs = generate(args.tests, &mut rng)?;
    let found = dp.infer(&pairs, |model, pairs| Ok(Sum(hits(&model.scores(&pairs, false)?, &pairs)?)))?;
    let baseline = hits(&correlate(&pairs.template, &pairs.search)?, &pairs)?;
    let [found, baseline] =
        [found.to_scalar::<f32>()?, baseline.to_scalar()?].map(|hits| 100.0 * hits / args.tests as f32);
    println!(
        "found {found:.1}% of new targets, against {baseline:.1}% for correlating raw pixels and {:.1}% for a guess",
        100.0 / (PLACES * PLACES) as f32
    );
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    cli::report(run(&Args::parse()))
}
