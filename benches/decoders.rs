//! The trainer's rate on a decoder, which is opened from a folder as a user's is. `docs/performance.md` has the figures.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Shape, Tensor};
use candle_data_parallel::models::{Decoder, DecoderConfig};
use candle_data_parallel::nn::var_builder::SimpleBackend;
use candle_data_parallel::nn::{Init, Pretrained, VarBuilder};
use candle_data_parallel::{Built, DataParallel, Transport, devices, optim};
use clap::Parser;
use common::cli::{self, positive};
use common::{seeded, simulator};
use rand::Rng;
use safetensors::{Dtype, View};
use serde_json::{Value, json};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Name {
    #[value(name = "qwen-0.5b")]
    Qwen,
    #[value(name = "llama-1b")]
    Llama,
    #[value(name = "llama-3b")]
    MiddleLlama,
    #[value(name = "llama-8b")]
    LargeLlama,
}

/// Times AdamW's steps in bf16 over f32 weights.
#[derive(Parser)]
struct Args {
    #[arg(long, value_enum)]
    workload: Option<Name>,
    /// Changes to its `config.json`, such as `num_hidden_layers=4`
    #[arg(long, value_delimiter = ',', value_name = "KEY=JSON")]
    set: Vec<String>,
    /// Rows for each device, in each micro-batch
    #[arg(long, value_parser = positive)]
    rows: Option<usize>,
    #[arg(long, value_parser = positive)]
    tokens: Option<usize>,
    #[arg(long, default_value_t = 1, value_parser = positive)]
    micro_batches: usize,
    /// Adapters of this rank on every linear layer of the blocks
    #[arg(long, value_parser = positive, value_name = "RANK")]
    lora: Option<usize>,
    #[arg(long)]
    recompute: bool,
    /// `DataParallel::fully_sharded`
    #[arg(long)]
    sharded: bool,
    #[arg(long)]
    offload: bool,
    /// Afterwards, saves a checkpoint and an export in this folder, and resumes from the first
    #[arg(long, value_name = "FOLDER")]
    save: Option<PathBuf>,
    /// Rows of documents of 50 to 500 tokens
    #[arg(long)]
    packed: bool,
    #[arg(long, default_value = "auto")]
    devices: String,
    #[arg(long, default_value_t = 10, value_parser = positive)]
    steps: usize,
    /// Steps before those
    #[arg(long, default_value_t = 4, value_parser = positive)]
    warm_up: usize,
    /// Where the random weights are written
    #[arg(long, default_value = env!("CARGO_TARGET_TMPDIR"))]
    cache: PathBuf,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

/// Its configuration, rows and tokens.
fn workload(name: Name) -> (Value, usize, usize) {
    let (family, [words, width, hidden, layers, heads, key_heads], is_tied, rows, tokens) = match name {
        Name::Qwen => ("qwen2", [151_936, 896, 4864, 24, 14, 2], true, 8, 1024),
        Name::Llama => ("llama", [128_256, 2048, 8192, 16, 32, 8], true, 4, 2048),
        Name::MiddleLlama => ("llama", [128_256, 3072, 8192, 28, 24, 8], true, 4, 2048),
        Name::LargeLlama => ("llama", [128_256, 4096, 14_336, 32, 32, 8], false, 1, 2048),
    };
    let config = json!({
        "model_type": family, "vocab_size": words, "hidden_size": width, "intermediate_size": hidden,
        "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": key_heads,
        "tie_word_embeddings": is_tied,
    });
    (config, rows, tokens)
}

/// A weight in bf16 whose values are made when it is written: ones for a norm, and otherwise a run of noise, repeated.
struct Weight(Shape);

impl View for Weight {
    fn dtype(&self) -> Dtype {
        Dtype::BF16
    }

    fn shape(&self) -> &[usize] {
        self.0.dims()
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let mut rng = seeded::rng(self.0.elem_count() as u64);
        let value = |_| if self.0.rank() == 1 { 1.0 } else { rng.random_range(-0.03f32..0.03) };
        let run: Vec<u8> =
            (0..65_521).map(value).flat_map(|value| ((value.to_bits() >> 16) as u16).to_le_bytes()).collect();
        let mut bytes = run.repeat(self.data_len().div_ceil(run.len()));
        bytes.truncate(self.data_len());
        bytes.into()
    }

    fn data_len(&self) -> usize {
        2 * self.0.elem_count()
    }
}

/// Lists the weights that a model asks for.
#[derive(Clone, Default)]
struct Listing(Arc<Mutex<Vec<(String, Weight)>>>);

impl SimpleBackend for Listing {
    fn get(&self, shape: Shape, name: &str, _: Init, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        self.0.lock().unwrap().push((name.into(), Weight(shape.clone())));
        Tensor::zeros((), dtype, device)?.broadcast_as(shape)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("`{name}` has no shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}

/// A model's folder within `cache`, where it is kept for later runs.
fn folder_of(config: &Value, cache: &Path) -> Result<PathBuf> {
    let text = config.to_string();
    let folder = cache.join(format!("decoder-{:08x}", crc32fast::hash(text.as_bytes())));
    if !folder.join("config.json").exists() {
        let listing = Listing::default();
        let builder = VarBuilder::from_backend(Box::new(listing.clone()), DType::F32, Device::Cpu);
        Decoder::new(&DecoderConfig::from_json(&text)?, builder)?;
        std::fs::create_dir_all(&folder)?;
        let weights = std::mem::take(&mut *listing.0.lock().unwrap());
        safetensors::serialize_to_file(weights, None, &folder.join("model.safetensors"))?;
        std::fs::write(folder.join("config.json"), text)?;
    }
    Ok(folder)
}

fn packed_positions(rows: usize, tokens: usize) -> Result<Tensor> {
    let mut rng = seeded::rng(3);
    let row = |_| std::iter::repeat_with(|| 0..rng.random_range(50..=500u32)).flatten().take(tokens).collect();
    Ok(Tensor::new((0..rows).map(row).collect::<Vec<Vec<u32>>>(), &Device::Cpu)?)
}

/// The most that this process has had in memory, in MiB, where Linux says.
fn host_peak() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
}

fn run(args: &Args) -> Result<ExitCode> {
    let Some(name) = args.workload else {
        println!("decoders: skipped, since it needs a --workload");
        return Ok(ExitCode::SUCCESS);
    };
    let devices = devices::parse(&args.devices)?;
    let dilation = simulator::dilation();
    ensure!(dilation.is_some() || !simulator::is_present(), "on the simulator, set GPUSIM_TIMING=10");
    let (mut config, rows, tokens) = workload(name);
    for change in &args.set {
        let (key, value) = change.split_once('=').context("--set takes KEY=JSON")?;
        config[key] = serde_json::from_str(value).unwrap_or_else(|_| value.into());
    }
    let folder = folder_of(&config, &args.cache)?;
    let config = DecoderConfig::open(&folder)?;
    let count = devices.len();
    let shape = (args.rows.unwrap_or(rows) * args.micro_batches * count, args.tokens.unwrap_or(tokens));
    let positions = args.packed.then(|| packed_positions(shape.0, shape.1)).transpose()?;
    let batch = (seeded::indices(1, shape, config.words())?, positions, seeded::indices(2, shape, config.words())?);

    let mut weights = Pretrained::open(&folder, DType::F32, &devices[0])?;
    if let Some(rank) = args.lora {
        weights = weights.lora(rank, 2.0 * rank as f64, |layer| layer.ends_with("_proj"));
    }
    let recomputes = args.recompute;
    let build = move |vb| Ok(Decoder::new(&config, vb)?.recompute(recomputes));
    let mut dp = match args.sharded {
        true => DataParallel::fully_sharded(&weights, devices, 0, build)?,
        false => DataParallel::with_transport(Built::new(weights.builder(), build)?, devices, 0, Transport::Peer)?,
    };
    dp.set_transport(Transport::Peer)?;
    dp.set_stall_warning(Duration::from_secs(3600));
    let builder = dp.trainer().optimizer(optim::AdamW::default(), 1e-5).compute_dtype(DType::BF16);
    let builder = if args.offload { builder.offload() } else { builder };
    let mut trainer = builder.micro_batches(args.micro_batches).build()?;
    let mut seconds_of = |steps: usize| {
        let start = Instant::now();
        for _ in 0..steps {
            trainer.step(&batch, |model, (tokens, positions, targets)| match positions {
                Some(positions) => model.loss_packed(&tokens, &positions, &targets),
                None => model.loss(&tokens, &targets),
            })?;
        }
        dp.synchronize()?;
        anyhow::Ok(start.elapsed().as_secs_f64() / steps as f64 / dilation.unwrap_or(1.0))
    };
    seconds_of(args.warm_up)?;
    let seconds = seconds_of(args.steps)?;

    if let Some(folder) = &args.save {
        weights.save_folder(folder)?;
        trainer.save(folder.join("checkpoint.safetensors"))?;
        trainer.load(folder.join("checkpoint.safetensors"))?;
    }

    let rate = (shape.0 * shape.1) as f64 / seconds;
    let timing = if dilation.is_some() { "modelled" } else { "measured" };
    println!(
        "{timing}, on {count} devices: {:.1} ms a step, {rate:.0} tokens a second, {:.0} on each",
        seconds * 1e3,
        rate / count as f64
    );
    // Both peaks are from the start, with the loading.
    if let Some(peak) = (0..count).filter_map(|gpu| simulator::counter("peak_memory", gpu)).reduce(f64::max) {
        println!("a peak of {:.0} MiB on a GPU", peak / f64::from(1 << 20));
    }
    host_peak().inspect(|peak| println!("a peak of {peak:.0} MiB on the host"));
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    cli::report(run(&Args::parse()))
}
