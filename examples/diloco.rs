//! Trains one language model with DiLoCo and one synchronously, on the same tokens.

use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_data_parallel::{Built, DataParallel, DiLoCo, Mean, Sampler};
use candle_nn::{ParamsAdamW, VarMap};
use clap::Parser;
use common::cli::{self, Progress, positive};
use common::corpus::{Corpus, Source};
use common::lstm::{Config, LstmLm};
use common::seeded;

/// Compares DiLoCo, whose devices talk once a round, with training that talks at every step.
#[derive(Parser)]
#[command(name = "diloco")]
struct Args {
    #[command(flatten)]
    common: cli::Common,
    #[command(flatten)]
    source: Source,
    #[arg(long, default_value_t = 12, value_parser = cli::up_to::<1_000_000_000>, value_name = "N")]
    rounds: usize,
    /// Steps that each device takes alone in a round
    #[arg(long, default_value_t = 50, value_parser = cli::up_to::<1_000_000_000>, value_name = "N")]
    inner_steps: usize,
    #[arg(long, default_value_t = 0.7)]
    outer_lr: f64,
    #[arg(long, default_value_t = 0.6)]
    outer_momentum: f64,
    #[arg(long, default_value_t = 0.005)]
    lr: f64,
    #[arg(long, default_value_t = 64, value_parser = cli::up_to::<32_768>, value_name = "N")]
    hidden: usize,
    /// Sequences on each device in a step
    #[arg(long, default_value_t = 4, value_parser = cli::up_to::<1_048_576>, value_name = "N")]
    rows: usize,
    /// Words in a sequence
    #[arg(long, default_value_t = 24, value_parser = positive, value_name = "N")]
    bptt: usize,
}

/// `[bptt + 1, batch]`: the listed sequences of a text, each with the word that follows it.
fn sequences(text: &[u32], indices: &[usize], bptt: usize) -> candle_core::Result<Tensor> {
    let words = (0..=bptt).flat_map(|step| indices.iter().map(move |index| text[index * bptt + step]));
    Tensor::from_iter(words, &Device::Cpu)?.reshape((bptt + 1, ()))
}

fn loss(model: &Built<LstmLm>, words: Tensor) -> candle_core::Result<Mean> {
    let steps = words.dim(0)? - 1;
    Ok(Mean(model.loss(&model.run(&words.narrow(0, 0, steps)?, None, false)?.0, &words.narrow(0, 1, steps)?)?))
}

/// Gives the held-out perplexity.
fn train(args: &Args, devices: &[Device], corpus: &Corpus, name: &str, diloco: Option<DiLoCo>) -> Result<f64> {
    let config = Config { words: corpus.words.len(), hidden: args.hidden, layers: 1, dropout: 0.0 };
    let vb = seeded::var_builder(&VarMap::new(), args.common.seed, DType::F32, &devices[0]);
    let dp = DataParallel::from_builder(vb, devices.to_vec(), 1, move |vb| LstmLm::new(config, vb))?;
    let builder = dp.trainer().adamw(ParamsAdamW { lr: args.lr, ..Default::default() }).clip_norm(1.0);
    let mut trainer = diloco.into_iter().fold(builder, |builder, settings| builder.diloco(settings)).build()?;

    // Each device reads its own shard, and gets its rows because a batch is split in order.
    let all = Sampler::new((corpus.train.len() - 1) / args.bptt).shuffle(args.common.seed);
    let reader = |index| all.shard(index, devices.len()).map(|shard| (0..).flat_map(move |epoch| shard.epoch(epoch)));
    let mut readers = (0..devices.len()).map(reader).collect::<Result<Vec<_>, _>>()?;
    let steps = args.rounds * args.inner_steps;
    let progress = Progress::new(name, steps);
    let started = Instant::now();
    for step in 1..=steps {
        let indices: Vec<usize> = readers.iter_mut().flat_map(|reader| reader.take(args.rows)).collect();
        let loss = trainer.step(sequences(&corpus.train, &indices, args.bptt)?, loss)?;
        progress.show(step, || Ok(format!("loss {:.3}", loss.to_scalar::<f32>()?)))?;
    }
    dp.synchronize()?;
    let tokens = steps * devices.len() * args.rows * args.bptt;
    progress.println(&format!(
        "{name}: {tokens} tokens at {:.0} a second",
        tokens as f64 / started.elapsed().as_secs_f64()
    ));

    let _hold = dp.hold_weights()?;
    let held_out = Sampler::new((corpus.held_out.len() - 1) / args.bptt).epoch(0);
    let mut total = 0.0;
    for indices in held_out.chunks(devices.len() * args.rows) {
        total += f64::from(dp.infer(sequences(&corpus.held_out, indices, args.bptt)?, loss)?.to_scalar::<f32>()?)
            * indices.len() as f64;
    }
    Ok((total / held_out.len() as f64).exp())
}

fn run(args: &Args) -> Result<ExitCode> {
    let devices = args.common.devices()?;
    let corpus = args.source.load()?;
    let is_enough = (corpus.train.len() - 1) / args.bptt >= devices.len() && corpus.held_out.len() > args.bptt;
    ensure!(is_enough, "the text is too short for --bptt {} on {} devices", args.bptt, devices.len());
    let settings =
        DiLoCo { inner_steps: args.inner_steps, outer_lr: args.outer_lr, outer_momentum: args.outer_momentum };
    let diloco = train(args, &devices, &corpus, "DiLoCo", Some(settings))?;
    let synchronous = train(args, &devices, &corpus, "synchronous", None)?;
    println!(
        "perplexity {diloco:.3} with DiLoCo after {} exchanges, against {synchronous:.3} after {} and {:.3} for a unigram model",
        args.rounds,
        args.rounds * args.inner_steps,
        corpus.unigram_perplexity()
    );
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    cli::report(run(&Args::parse()))
}
