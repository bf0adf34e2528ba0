//! Trains a word-level LSTM language model on every device.
//!
//! The input is time-major, so `dim` is 1. The recurrent state stays on its devices between batches.

mod model;
mod resume;
mod stream;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::Ordering;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};
use candle_data_parallel::{Built, DataParallel, Host, Keep, Mean, Merged, Sharded, Trainer};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, VarMap};
use clap::Parser;
use common::cli::{self, Progress, positive};
use common::corpus::{Corpus, END_OF_LINE, Source};
use common::{lstm, seeded};

use crate::model::{LossKind, Model};
use crate::stream::Stream;

/// Trains a word-level LSTM language model on every device.
#[derive(Parser)]
#[command(name = "word_lm")]
struct Args {
    #[command(flatten)]
    common: cli::Common,
    #[command(flatten)]
    source: Source,
    #[arg(long, default_value_t = 3, value_parser = positive, value_name = "N")]
    epochs: usize,
    /// The width of the embedding and of each layer
    #[arg(long, default_value_t = 96, value_parser = cli::up_to::<32_768>, value_name = "N")]
    hidden: usize,
    #[arg(long, default_value_t = 1, value_parser = cli::up_to::<1_024>, value_name = "N")]
    layers: usize,
    /// Sequences in a batch, over all devices
    #[arg(long, default_value_t = 16, value_parser = positive, value_name = "N")]
    batch: usize,
    /// Words in a sequence
    #[arg(long, default_value_t = 20, value_parser = positive, value_name = "N")]
    bptt: usize,
    #[arg(long, default_value_t = 0.1)]
    dropout: f32,
    #[arg(long, default_value_t = 0.005)]
    lr: f64,
    #[arg(long, value_enum, default_value = "full")]
    loss: LossKind,
    /// Uses candle's optimizer and an unchanged loop, with the loss outside the closure
    #[arg(long)]
    drop_in: bool,
    /// Computes in bf16, over f32 weights
    #[arg(long, conflicts_with = "drop_in")]
    bf16: bool,
    /// Resumes from this file if it exists; saves to it after each epoch, at the end, and on Ctrl-C
    #[arg(long, value_name = "FILE", conflicts_with = "drop_in")]
    checkpoint: Option<PathBuf>,
    /// Also saves every N steps
    #[arg(long, value_name = "N", value_parser = positive, requires = "checkpoint")]
    save_every: Option<usize>,
    /// Stops after N steps in all
    #[arg(long, value_name = "N")]
    max_steps: Option<usize>,
    /// Prints the loss of every Nth step
    #[arg(long, value_name = "N", value_parser = positive)]
    log_every: Option<usize>,
    /// Prints where each device's time goes in the third step
    #[arg(long)]
    profile: bool,
}

type Wrapped = DataParallel<Built<Model>>;

/// The recurrent state: in pieces after a step, and whole after a resume.
#[derive(Default)]
struct Carried {
    kept: Option<Sharded>,
    resumed: Option<Tensor>,
}

enum Learner {
    Fast(Box<Trainer<Built<Model>>>),
    DropIn(AdamW),
}

impl Learner {
    fn step(&mut self, dp: &Wrapped, (words, targets): (Tensor, Tensor), state: &mut Carried) -> Result<Tensor> {
        let (loss, kept) = match self {
            Self::Fast(trainer) => {
                let input = (&words, Host(&targets), &state.kept, &state.resumed);
                trainer.step_with(input, |model, (words, targets, kept, resumed)| {
                    let (hidden, next) = model.lm.run(&words, kept.or(resumed).as_ref(), true)?;
                    Ok((model.loss(&hidden, &targets)?, Keep(next)))
                })?
            }
            Self::DropIn(optimizer) => {
                let (hidden, kept) = dp.call((&words, &state.kept), |model, (words, state)| {
                    let (hidden, next) = model.lm.run(&words, state.as_ref(), true)?;
                    Ok((Merged(words.dim(0)?, hidden), Keep(next)))
                })?;
                let loss = dp.module().loss(&hidden, &targets)?;
                optimizer.backward_step(&loss)?;
                (loss, kept)
            }
        };
        *state = Carried { kept: Some(kept), resumed: None };
        Ok(loss)
    }
}

fn perplexity(dp: &Wrapped, text: &Stream) -> Result<f64> {
    let _hold = dp.hold_weights()?;
    let mut state = None::<Sharded>;
    let mut total = 0.0;
    let mut count = 0.0;
    for (words, targets) in (0..text.batches()).map(|index| text.batch(index)).collect::<Result<Vec<_>>>()? {
        let (loss, next) = dp.infer((&words, Host(&targets), &state), |model, (words, targets, state)| {
            let (hidden, next) = model.lm.run(&words, state.as_ref(), false)?;
            Ok((Mean(model.loss(&hidden, &targets)?), Keep(next)))
        })?;
        state = Some(next);
        total += f64::from(loss.to_scalar::<f32>()?) * words.elem_count() as f64;
        count += words.elem_count() as f64;
    }
    Ok((total / count).exp())
}

fn sample(dp: &Wrapped, corpus: &Corpus, seed: u64) -> Result<String> {
    let model = dp.module();
    let mut rng = seeded::rng(seed);
    let mut state = None;
    let mut text = String::new();
    let mut word = corpus.words.iter().position(|word| word == END_OF_LINE).unwrap_or(0);
    for _ in 0..70 {
        let (hidden, next) = model.lm.run(&Tensor::new(&[[word as u32]], &dp.devices()[0])?, state.as_ref(), false)?;
        (word, state) = (seeded::draw(&model.probabilities(&hidden)?, &mut rng), Some(next));
        text += &if corpus.words[word] == END_OF_LINE { "\n".into() } else { format!("{} ", corpus.words[word]) };
    }
    Ok(text)
}

fn run(args: &Args) -> Result<ExitCode> {
    ensure!((0.0..1.0).contains(&args.dropout), "--dropout is {}: it must be at least 0 and below 1", args.dropout);
    ensure!(args.lr.is_finite() && args.lr >= 0.0, "--lr is {}: it must be finite and not negative", args.lr);
    let devices = args.common.devices()?;
    let corpus = args.source.load()?;
    ensure!(
        corpus.train.len() / 2 >= args.batch,
        "{} words are too few for --batch {}: give a longer --data",
        corpus.train.len(),
        args.batch
    );
    let train = Stream::new(&corpus.train, args.batch, args.bptt)?;
    let held_out = Stream::new(&corpus.held_out, args.batch.min(corpus.held_out.len() / 2), args.bptt)?;

    let vars = VarMap::new();
    let vb = seeded::var_builder(&vars, args.common.seed, DType::F32, &devices[0]);
    let config =
        lstm::Config { words: corpus.words.len(), hidden: args.hidden, layers: args.layers, dropout: args.dropout };
    let loss = args.loss;
    let dp = DataParallel::from_builder(vb, devices, 1, move |vb| Model::new(config, loss, vb))?;

    let params = ParamsAdamW { lr: args.lr, ..Default::default() };
    let mut state = Carried::default();
    let mut step = 0;
    let mut learner = if args.drop_in {
        dp.set_seed(args.common.seed)?;
        Learner::DropIn(AdamW::new(vars.all_vars(), params)?)
    } else {
        let builder = dp.trainer().adamw(params).seed(args.common.seed);
        let mut trainer = if args.bf16 { builder.compute_dtype(DType::BF16) } else { builder }.build()?;
        if let Some(path) = args.checkpoint.as_deref().filter(|path| path.exists()) {
            state.resumed = resume::load(&mut trainer, path, &train)?;
            trainer.set_learning_rate(args.lr);
            step = trainer.steps();
            println!("resumed from {} after step {step}", path.display());
        }
        Learner::Fast(Box::new(trainer))
    };
    let save = |learner: &Learner, state: &Carried| match (learner, &args.checkpoint) {
        (Learner::Fast(trainer), Some(path)) => resume::save(trainer, path, &train, state),
        _ => Ok(()),
    };
    // Finds a folder that cannot be written now, and not after an epoch.
    save(&learner, &state)?;
    let interrupted = args.checkpoint.is_some().then(cli::catch_ctrl_c).transpose()?;

    let last_step = args.epochs.saturating_mul(train.batches()).min(args.max_steps.unwrap_or(usize::MAX));
    let mut result = None;
    while step < last_step {
        let epoch = step / train.batches() + 1;
        let started = Instant::now();
        let mut tokens = 0;
        let progress = Progress::new(format!("epoch {epoch}"), train.batches());
        while step < last_step.min(epoch * train.batches()) {
            if step % train.batches() == 0 {
                state = Carried::default();
            }
            let batch = train.batch(step % train.batches())?;
            (step, tokens) = (step + 1, tokens + batch.0.elem_count());
            let loss = if args.profile && step == 3 {
                let (loss, profile) = dp.profile(|| learner.step(&dp, batch, &mut state))?;
                progress.println(&profile.to_string());
                loss?
            } else {
                learner.step(&dp, batch, &mut state)?
            };
            progress.show((step - 1) % train.batches() + 1, || Ok(format!("loss {:.3}", loss.to_scalar::<f32>()?)))?;
            if args.log_every.is_some_and(|every| step % every == 0) {
                progress.println(&format!("step {step} loss {}", loss.to_scalar::<f32>()?));
            }
            let stops = interrupted.is_some_and(|pressed| pressed.load(Ordering::SeqCst));
            if stops || args.save_every.is_some_and(|every| step % every == 0) {
                save(&learner, &state)?;
            }
            if stops {
                progress.println(&format!("saved after step {step}; the same command resumes"));
                return Ok(cli::INTERRUPTED.into());
            }
        }
        dp.synchronize()?;
        let speed = tokens as f64 / started.elapsed().as_secs_f64();
        drop(progress);
        save(&learner, &state)?;
        println!(
            "epoch {epoch}: {speed:.0} tokens/s, held-out perplexity {:.2}",
            result.insert(perplexity(&dp, &held_out)?)
        );
    }
    let result = result.map_or_else(|| perplexity(&dp, &held_out), Ok)?;
    println!("perplexity {result:.3}, against {:.3} for a unigram model", corpus.unigram_perplexity());
    println!("sample:\n{}", sample(&dp, &corpus, args.common.seed)?);
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    cli::report(run(&Args::parse()))
}
