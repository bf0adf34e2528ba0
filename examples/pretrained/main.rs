//! Unchanged candle-transformers models on every device: embeddings, generation, and fine-tuning.

mod embed;
mod finetune;
mod generate;
mod lora;
mod topics;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::cli::{self, positive};
use common::hub;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Task {
    Embed,
    Generate,
    /// Trains every weight of the encoder
    Finetune,
    /// Trains the decoder through adapters
    Lora,
}

/// Runs pretrained models on every device, and checks them against one. A difference exits with 1.
#[derive(Parser)]
#[command(name = "pretrained")]
struct Args {
    #[command(flatten)]
    common: cli::Common,
    #[arg(long, value_enum, value_delimiter = ',', default_value = "embed,generate,finetune,lora")]
    tasks: Vec<Task>,
    /// A BERT model: a Hugging Face name, or a folder with config.json, tokenizer.json and safetensors weights
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2", value_name = "MODEL")]
    encoder: String,
    /// A Llama model, given in the same way
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct", value_name = "MODEL")]
    decoder: String,
    /// Tokens to generate after the longest prompt
    #[arg(long, default_value_t = 12, value_parser = positive, value_name = "N")]
    tokens: usize,
    /// Steps of fine-tuning
    #[arg(long, default_value_t = 40, value_parser = positive, value_name = "N")]
    steps: usize,
}

fn run(args: &Args) -> Result<ExitCode> {
    let devices = args.common.devices()?;
    for task in &args.tasks {
        match task {
            Task::Embed => embed::run(&hub::Files::of(&args.encoder)?, &devices)?,
            Task::Generate => generate::run(&hub::Files::of(&args.decoder)?, &devices, args.tokens)?,
            Task::Finetune => finetune::run(&hub::Files::of(&args.encoder)?, &devices, args.steps, args.common.seed)?,
            Task::Lora => lora::run(&hub::Files::of(&args.decoder)?, &devices, args.steps, args.common.seed)?,
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    cli::report(run(&Args::parse()))
}
