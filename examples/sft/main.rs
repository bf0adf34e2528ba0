//! Fine-tunes a decoder from the hub on a JSON-lines file, on every device. This is the whole loop, to copy from.

mod demo;
mod documents;
mod rows;
mod template;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_data_parallel::data::Loader;
use candle_data_parallel::models::{Decoder, DecoderConfig, Sampling};
use candle_data_parallel::nn::Pretrained;
use candle_data_parallel::{Built, DataParallel, Items, Mean, Sampler, Trainer, optim};
use clap::Parser;
use common::cli::{self, Progress, up_to};
use common::hub::{self, Files};

use crate::documents::{Document, Reader};
use crate::rows::{Batch, Rows};
use crate::template::Template;

/// Without `--eval`, one line in so many is held out, up to a limit.
const HELD_OUT_EVERY: usize = 20;
const MOST_HELD_OUT: usize = 500;
/// The name of a checkpoint's extra that says which run it is of.
const RUN: &str = "run";

/// Fine-tunes a Llama, SmolLM2, Qwen or Mistral on conversations or text.
#[derive(Parser)]
#[command(name = "sft")]
struct Args {
    #[command(flatten)]
    common: cli::Common,
    /// A Hugging Face name, or a folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// JSON lines of `messages`, or of `prompt` and `completion`, or of `text` [default: built-in conversations]
    #[arg(long, value_name = "FILE", requires = "output")]
    data: Option<PathBuf>,
    /// Held-out lines [default: every twentieth of --data, up to 500]
    #[arg(long, value_name = "FILE", requires = "data")]
    eval: Option<PathBuf>,
    /// The folder for the tuned model, which transformers opens. With --lora, `adapter` in it has PEFT's files
    #[arg(long, value_name = "FOLDER")]
    output: Option<PathBuf>,
    /// Trains only adapters of this rank, on every linear layer of the blocks
    #[arg(long, value_name = "RANK", num_args = 0..=1, default_missing_value = "16", value_parser = up_to::<4096>)]
    lora: Option<usize>,
    /// Computes in bf16
    #[arg(long)]
    bf16: bool,
    /// Keeps only each block's input: much less memory, for a third more time
    #[arg(long)]
    recompute: bool,
    /// Shares the weights out among the devices, for a model that is too large for one
    #[arg(long)]
    sharded: bool,
    /// Keeps the optimizer's state in host memory, and with --sharded the weights too
    #[arg(long)]
    offload: bool,
    /// Tokens in a row [default: 1024, or 128 for the built-in data]
    #[arg(long, value_parser = up_to::<{ 1 << 20 }>, value_name = "N")]
    tokens: Option<usize>,
    /// Rows in a step, over all devices [default: 8, or 2 for the built-in data]
    #[arg(long, value_parser = up_to::<{ 1 << 20 }>, value_name = "N")]
    batch: Option<usize>,
    /// Runs each device's rows in so many parts, for less memory
    #[arg(long, default_value_t = 1, value_parser = up_to::<{ 1 << 20 }>, value_name = "N")]
    micro_batches: usize,
    #[arg(long, default_value_t = 3, value_parser = up_to::<{ 1 << 20 }>, value_name = "N")]
    epochs: usize,
    /// AdamW's highest learning rate [default: 2e-5, or 2e-4 with --lora; ten times that for the built-in data]
    #[arg(long)]
    lr: Option<f64>,
    /// Resumes from this file if it exists; saves to it at each evaluation, and on Ctrl-C
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Evaluates every N steps, and after the last
    #[arg(long, default_value_t = 100, value_parser = cli::positive, value_name = "N")]
    eval_every: usize,
}

type Model = DataParallel<Built<Decoder>>;

/// Everything that is known of the data, before any weight is read.
struct Data {
    reader: Reader,
    train: Arc<Rows>,
    held_out: Rows,
    /// The start of a held-out document, to show the model's answer to.
    prompt: Vec<u32>,
    batch: usize,
}

impl Data {
    fn read(args: &Args, files: &Files, config: &DecoderConfig) -> Result<Self> {
        let tokenizer = hub::read_whole_text_tokenizer(&files.folder().join("tokenizer.json"))?;
        let template = Template::of(files.folder())?;
        let end_token = template.end_token.as_deref().and_then(|token| tokenizer.token_to_id(token));
        let end_token = end_token.or(config.end_tokens().first().copied());
        let reader = Reader { tokenizer, template, words: config.words(), end_token };
        let read =
            |path: &Path| reader.read(&common::text::read_exactly(path)?).with_context(|| path.display().to_string());
        let (train, held_out) = match (&args.data, &args.eval) {
            (Some(data), Some(eval)) => (read(data)?, read(eval)?),
            (Some(data), None) => hold_out(read(data)?)?,
            (None, _) => (reader.read(&demo::conversations(false))?, reader.read(&demo::conversations(true))?),
        };
        let tokens = args.tokens.unwrap_or(if args.data.is_some() { 1024 } else { 128 });
        let Document { tokens: first, is_learned, .. } = &held_out[0];
        let before_reply = is_learned.iter().position(|&is_learned| is_learned).filter(|&start| start > 1);
        let prompt = first[..before_reply.unwrap_or(first.len().div_ceil(2).min(16)).min(tokens)].to_vec();
        Ok(Self {
            train: Arc::new(packed("training", &train, tokens)?),
            held_out: packed("held-out", &held_out, tokens)?,
            batch: args.batch.unwrap_or(if args.data.is_some() { 8 } else { 2 }),
            prompt,
            reader,
        })
    }

    fn decoded(&self, tokens: &[u32]) -> Result<String> {
        self.reader.tokenizer.decode(tokens, true).map_err(anyhow::Error::msg)
    }
}

/// Those to train on, and those held out. A line's documents stay together.
fn hold_out(documents: Vec<Document>) -> Result<(Vec<Document>, Vec<Document>)> {
    let lines: Vec<_> = documents.chunk_by(|one, other| one.line == other.line).collect();
    ensure!(lines.len() > 1, "--data has one line, which leaves none to hold out: add more, or give an --eval");
    let every = HELD_OUT_EVERY.max(lines.len().div_ceil(MOST_HELD_OUT));
    let part = |is_held_out| {
        lines
            .iter()
            .enumerate()
            .filter(|(place, _)| (place % every == 0) == is_held_out)
            .flat_map(|(_, line)| line.to_vec())
            .collect()
    };
    Ok((part(false), part(true)))
}

fn packed(name: &str, documents: &[Document], tokens: usize) -> Result<Rows> {
    let rows = Rows::pack(documents, tokens);
    let learned = rows.learned(0..rows.len());
    ensure!(learned > 0, "the {name} data has nothing to learn within a row of {tokens} tokens: raise --tokens");
    println!(
        "{name} data: {} documents in {} rows of {tokens}, with {learned} tokens to learn",
        documents.len(),
        rows.len()
    );
    if let Some(first) = rows.cut_lines.first() {
        println!("{} lines lose their ends, from line {first} on: raise --tokens to keep them", rows.cut_lines.len());
    }
    Ok(rows)
}

/// The mean loss of the held-out tokens.
fn evaluate(dp: &Model, data: &Data, micro_batches: usize) -> Result<f64> {
    let _hold = dp.hold_weights()?;
    let all: Vec<usize> = (0..data.held_out.len()).collect();
    let mut total = 0.0;
    for rows in all.chunks(data.batch.div_ceil(micro_batches)) {
        let loss = dp.infer(data.held_out.batch(rows)?, |model, (tokens, positions, targets)| {
            Ok(Mean(model.loss_packed(&tokens, &positions, &targets)?))
        })?;
        total += f64::from(loss.to_scalar::<f32>()?) * data.held_out.learned(rows.iter().copied()) as f64;
    }
    Ok(total / data.held_out.learned(all) as f64)
}

fn answer(dp: &Model, data: &Data) -> Result<String> {
    let stop = dp.module().config().end_tokens().iter().copied().chain(data.reader.end_token).collect();
    let sampling = Sampling { max_tokens: 40, stop, ..Sampling::default() };
    let answers =
        dp.infer(Items(vec![data.prompt.clone()]), |model, prompts| Ok(Items(model.generate(&prompts, &sampling)?)))?;
    data.decoded(&answers[0])
}

fn open_weights(args: &Args, folder: &Path, device: &Device) -> Result<Pretrained> {
    let Some(rank) = args.lora else { return Ok(Pretrained::open(folder, DType::F32, device)?) };
    // Evaluation then runs in bf16 too. The optimizer keeps the adapters in f32 either way.
    let weights = Pretrained::open(folder, if args.bf16 { DType::BF16 } else { DType::F32 }, device)?;
    Ok(weights.lora(rank, 2.0 * rank as f64, |layer| layer.ends_with("_proj")))
}

/// A checkpoint file, and what tells this run from others.
struct Checkpoint<'a> {
    path: &'a Path,
    run: Vec<i64>,
}

impl Checkpoint<'_> {
    fn save(&self, trainer: &Trainer<Built<Decoder>>) -> Result<()> {
        let extras = HashMap::from([(RUN.to_string(), Tensor::new(self.run.as_slice(), &Device::Cpu)?)]);
        Ok(trainer.save_with(self.path, &extras)?)
    }

    fn resume(&self, trainer: &mut Trainer<Built<Decoder>>) -> Result<()> {
        if !self.path.exists() {
            // Finds a folder that cannot be written now, and not after an hour.
            return self.save(trainer);
        }
        let run = trainer.load_with(self.path)?.get(RUN).map(Tensor::to_vec1::<i64>).transpose()?;
        ensure!(
            run.as_ref() == Some(&self.run),
            "{} is of a run with other data, or another --tokens, --batch or --seed: use those, or a new --checkpoint",
            self.path.display()
        );
        println!("resumed after step {}", trainer.steps());
        Ok(())
    }
}

fn batches_of(args: &Args, data: &Data) -> Loader<Batch> {
    let rows = data.train.clone();
    Loader::new(Sampler::new(rows.len()).shuffle(args.common.seed), data.batch, move |some: &[usize]| rows.batch(some))
}

fn build_trainer(args: &Args, dp: &Model, batches: &Loader<Batch>) -> Result<Trainer<Built<Decoder>>> {
    let steps = args.epochs * batches.batches_per_epoch();
    let usual_lr = if args.lora.is_some() { 2e-4 } else { 2e-5 } * if args.data.is_some() { 1.0 } else { 10.0 };
    let builder = dp
        .trainer()
        .optimizer(optim::AdamW { weight_decay: 0.0, ..Default::default() }, args.lr.unwrap_or(usual_lr))
        .schedule(optim::warmup_cosine(steps / 20, steps, 0.1))
        .clip_norm(1.0)
        .micro_batches(args.micro_batches)
        .compute_dtype(if args.bf16 { DType::BF16 } else { DType::F32 });
    Ok(if args.offload { builder.offload() } else { builder }.build()?)
}

/// Gives `false` if Ctrl-C has stopped it.
fn train(
    args: &Args,
    dp: &Model,
    mut trainer: Trainer<Built<Decoder>>,
    batches: Loader<Batch>,
    data: &Data,
) -> Result<bool> {
    let steps = args.epochs * batches.batches_per_epoch();
    let run = vec![data.train.checksum().into(), data.batch as i64, args.common.seed as i64];
    let checkpoint = args.checkpoint.as_deref().map(|path| Checkpoint { path, run });
    checkpoint.iter().try_for_each(|checkpoint| checkpoint.resume(&mut trainer))?;
    let interrupted = checkpoint.is_some().then(cli::catch_ctrl_c).transpose()?;

    // Nothing but the trainer changes the weights, so no step need look for that in the frozen ones.
    let _hold = dp.hold_weights()?;
    let progress = Progress::new("training", steps);
    let mut since = (Instant::now(), 0);
    for batch in batches.epochs(args.epochs).start_at(trainer.steps()) {
        let batch = batch?;
        since.1 += batch.0.elem_count();
        let loss = trainer
            .step(batch, |model, (tokens, positions, targets)| model.loss_packed(&tokens, &positions, &targets))?;
        let step = trainer.steps();
        progress.show(step, || Ok(format!("loss {:.3}", loss.to_scalar::<f32>()?)))?;
        if interrupted.is_some_and(|flag| flag.load(Ordering::SeqCst)) {
            checkpoint.iter().try_for_each(|checkpoint| checkpoint.save(&trainer))?;
            progress.println(&format!("saved after step {step}; the same command resumes"));
            return Ok(false);
        }
        if step.is_multiple_of(args.eval_every) || step == steps {
            let loss = loss.to_scalar::<f32>()?;
            dp.synchronize()?;
            let speed = since.1 as f64 / since.0.elapsed().as_secs_f64();
            checkpoint.iter().try_for_each(|checkpoint| checkpoint.save(&trainer))?;
            let held_out = evaluate(dp, data, args.micro_batches)?;
            progress.println(&format!("step {step}: loss {loss:.4}, held-out {held_out:.4}, {speed:.0} tokens/s"));
            since = (Instant::now(), 0);
        }
    }
    Ok(true)
}

/// Finds a folder that cannot take the model now, and not after training.
fn prepare_output(output: &Path, source: &Path, is_lora: bool) -> Result<()> {
    std::fs::create_dir_all(output)?;
    ensure!(output.canonicalize()? != source.canonicalize()?, "it is the model's own folder: choose another");
    let has_adapter = output.join("adapter_config.json").exists() || !is_lora && output.join("adapter").exists();
    ensure!(!has_adapter, "it holds an earlier adapter: choose another folder");
    tempfile::tempfile_in(output)?;
    Ok(())
}

fn run(args: &Args) -> Result<ExitCode> {
    let devices = args.common.devices()?;
    let files = Files::of(&args.model)?;
    let config = DecoderConfig::open(files.folder())?;
    let data = Data::read(args, &files, &config)?;
    if let Some(output) = &args.output {
        prepare_output(output, files.folder(), args.lora.is_some())
            .with_context(|| format!("--output {}", output.display()))?;
    }
    let weights = open_weights(args, files.folder(), &devices[0])?;
    let recomputes = args.recompute;
    let build = move |vb| Ok(Decoder::new(&config, vb)?.recompute(recomputes));
    let dp = match args.sharded {
        true => DataParallel::fully_sharded(&weights, devices, 0, build)?,
        false => DataParallel::from_builder(weights.builder(), devices, 0, build)?,
    };
    let batches = batches_of(args, &data);
    // Before the first call, which would put a sharded model's weights on the GPUs even under --offload.
    let trainer = build_trainer(args, &dp, &batches)?;

    // With quotes and escapes, since it is someone's text on a terminal.
    println!("prompt: {:?}", data.decoded(&data.prompt)?);
    println!("before: {:?}", answer(&dp, &data)?);
    let before = evaluate(&dp, &data, args.micro_batches)?;
    if !train(args, &dp, trainer, batches, &data)? {
        return Ok(cli::INTERRUPTED.into());
    }
    if let Some(output) = &args.output {
        weights.save_folder(output)?;
        args.lora.map(|_| weights.save_adapter(output.join("adapter"))).transpose()?;
        println!("saved the model in {}", output.display());
    }
    println!("after: {:?}", answer(&dp, &data)?);
    println!("held-out loss {:.4}, against {before:.4} before", evaluate(&dp, &data, args.micro_batches)?);
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    cli::report(run(&Args::parse()))
}
