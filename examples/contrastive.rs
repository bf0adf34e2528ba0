//! Trains a stock sentence encoder to find a question's answer, with negatives from every device.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_data_parallel::data::Loader;
use candle_data_parallel::{Built, DataParallel, Sampler, collective, nn, optim, replica};
use candle_transformers::models::bert::BertModel;
use clap::Parser;
use common::cli::{self, Progress, positive};
use common::encoder::{self, Sentences, embed};
use common::hub::Files;
use common::{stories, text};
use tokenizers::Tokenizer;

/// One pair in this many is held out.
const HELD_OUT_EVERY: usize = 6;
/// Evaluation compares every held-out question with every answer, so it takes no more pairs than this.
const MOST_EVALUATED: usize = 6000;
const TEMPERATURE: f64 = 0.05;

/// Trains a sentence encoder on pairs of texts, with the other pairs of the whole batch as negatives.
#[derive(Parser)]
#[command(name = "contrastive")]
struct Args {
    #[command(flatten)]
    common: cli::Common,
    /// A BERT model: a Hugging Face name, or a folder with config.json, tokenizer.json and safetensors weights
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2", value_name = "MODEL")]
    encoder: String,
    /// A question, a tab and its answer on each line [default: built-in pairs]
    #[arg(long, value_name = "FILE")]
    pairs: Option<PathBuf>,
    #[arg(long, default_value_t = 30, value_parser = positive, value_name = "N")]
    steps: usize,
    /// Pairs in a batch, over all devices
    #[arg(long, default_value_t = 16, value_parser = positive, value_name = "N")]
    batch: usize,
    #[arg(long, default_value_t = 1e-4)]
    lr: f64,
}

type Pair = (String, String);

fn read_pairs(path: &Path) -> Result<Vec<Pair>> {
    let text = text::read(path)?;
    let lines = text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty());
    let pair = |(index, line): (usize, &str)| match line.trim().split('\t').collect::<Vec<_>>()[..] {
        [question, answer] => Ok((question.trim().into(), answer.trim().into())),
        _ => anyhow::bail!("line {} of {} is not a question, one tab and an answer", index + 1, path.display()),
    };
    lines.map(pair).collect()
}

/// Each question must pick its own answer among those of all devices.
fn loss(model: &BertModel, questions: &Sentences, answers: &Sentences) -> candle_core::Result<Tensor> {
    let all_answers = collective::all_gather(&embed(model, answers)?, 0)?;
    let scores = (embed(model, questions)?.matmul(&all_answers.t()?)? / TEMPERATURE)?;
    let rows = replica().map_or(0..scores.dim(0)?, |replica| replica.rows());
    nn::loss::cross_entropy(&scores, &Tensor::arange(rows.start as u32, rows.end as u32, &Device::Cpu)?)
}

/// The share of held-out questions whose nearest answer is their own.
fn percent_found(
    dp: &DataParallel<Built<BertModel>>,
    tokenizer: &Tokenizer,
    pairs: &[Pair],
    batch: usize,
) -> Result<f64> {
    let _hold = dp.hold_weights()?;
    let embedded = |texts: Vec<&String>| {
        let of =
            |texts| Ok(dp.infer(Sentences::new(tokenizer, texts, &Device::Cpu)?, |model, texts| embed(model, &texts))?);
        anyhow::Ok(Tensor::cat(&texts.chunks(batch).map(of).collect::<Result<Vec<_>>>()?, 0)?)
    };
    let questions = embedded(pairs.iter().step_by(HELD_OUT_EVERY).map(|(question, _)| question).collect())?;
    let answers = embedded(pairs.iter().map(|(_, answer)| answer).collect())?;
    let nearest = questions.matmul(&answers.t()?)?.argmax(1)?.to_vec1::<u32>()?;
    let found = nearest
        .iter()
        .zip(pairs.iter().step_by(HELD_OUT_EVERY))
        .filter(|(guess, own)| pairs[**guess as usize].1 == own.1);
    Ok(100.0 * found.count() as f64 / nearest.len() as f64)
}

fn run(args: &Args) -> Result<ExitCode> {
    let devices = args.common.devices()?;
    let pairs = args.pairs.as_deref().map_or_else(|| Ok(stories::pairs()), read_pairs).context("--pairs")?;
    ensure!(pairs.len() >= 3, "--pairs has {} pairs, and needs at least 3", pairs.len());
    let evaluated = &pairs[..pairs.len().min(MOST_EVALUATED)];
    let files = Files::of(&args.encoder)?;
    let tokenizer = Arc::new(files.tokenizer()?);
    let dp = DataParallel::new(encoder::load(&files, &files.weights(&devices[0])?)?, devices, 0)?;
    let before = percent_found(&dp, &tokenizer, evaluated, args.batch)?;

    let schedule = optim::warmup_linear(args.steps / 10, args.steps, 0.0);
    let mut trainer =
        dp.trainer().optimizer(optim::AdamW::default(), args.lr).schedule(schedule).clip_norm(1.0).build()?;
    let trained: Vec<Pair> = pairs
        .iter()
        .enumerate()
        .filter(|(index, _)| index % HELD_OUT_EVERY != 0)
        .map(|(_, pair)| pair.clone())
        .collect();
    let for_loader = tokenizer.clone();
    let sampler = Sampler::new(trained.len()).shuffle(args.common.seed);
    let batches = Loader::new(sampler, args.batch.min(trained.len()), move |rows: &[usize]| {
        let (questions, answers): (Vec<_>, Vec<_>) = rows.iter().map(|&row| (&trained[row].0, &trained[row].1)).unzip();
        let encode =
            |texts: &[&String]| Sentences::new(&for_loader, texts, &Device::Cpu).map_err(candle_core::Error::msg);
        Ok((encode(&questions)?, encode(&answers)?))
    });
    let progress = Progress::new("training", args.steps);
    for batch in batches.drop_last().epochs(usize::MAX).take(args.steps) {
        let loss = trainer.step(batch?, |model, (questions, answers)| loss(model, &questions, &answers))?;
        progress.show(trainer.steps(), || Ok(format!("loss {:.4}", loss.to_scalar::<f32>()?)))?;
        if trainer.steps() == 1 {
            progress.println(&format!("first loss {:.4}", loss.to_scalar::<f32>()?));
        }
    }
    drop(progress);
    let after = percent_found(&dp, &tokenizer, evaluated, args.batch)?;
    println!(
        "held-out questions found their answer among {}: {after:.0}%, against {before:.0}% before training",
        evaluated.len()
    );
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    cli::report(run(&Args::parse()))
}
