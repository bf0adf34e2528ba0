//! Teaches a decoder to name a sentence's topic, through adapters on frozen weights, which travel once.

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{Device, Tensor};
use candle_data_parallel::DataParallel;
use candle_data_parallel::nn::{self, ParamsAdamW};
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};
use common::cli::Progress;
use common::seeded;
use tokenizers::Tokenizer;

use crate::topics::{self, Examples};
use common::hub::{Files, encode};

/// The scores of the token after each row.
fn next_scores((model, cache): &(Llama, Cache), prompts: &Tensor) -> candle_core::Result<Tensor> {
    model.forward(prompts, 0, &mut cache.clone())
}

/// The prompts, and the first token of each answer. This model has no padding mask and scores only the last
/// position, so shorter prompts are padded in front.
fn tokenize(tokenizer: &Tokenizer, (texts, answers): Examples) -> Result<(Tensor, Tensor)> {
    let prompts = texts.iter().map(|text| encode(tokenizer, &format!("{text} Topic:"))).collect::<Result<Vec<_>>>()?;
    let longest = prompts.iter().map(Vec::len).max().unwrap_or(0);
    let prompts: Vec<_> =
        prompts.into_iter().map(|prompt| [vec![0; longest - prompt.len()], prompt].concat()).collect();
    let first_token = |topic: u32| {
        let answer = format!(" {}", topics::NAMES[topic as usize]);
        let encoding = tokenizer.encode(answer, false).map_err(|error| anyhow!(error))?;
        encoding.get_ids().first().copied().context("the tokenizer gives no token for a topic")
    };
    let answers = answers.into_iter().map(first_token).collect::<Result<Vec<_>>>()?;
    Ok((Tensor::new(prompts, &Device::Cpu)?, Tensor::new(answers, &Device::Cpu)?))
}

pub fn run(files: &Files, devices: &[Device], steps: usize, seed: u64) -> Result<()> {
    let tokenizer = files.tokenizer()?;
    let config = files.config::<LlamaConfig>()?.into_config(false);
    let weights =
        files.weights(&devices[0])?.lora(8, 16.0, |layer| layer.ends_with("q_proj") || layer.ends_with("v_proj"));
    let dp = DataParallel::from_builder(weights.builder(), devices.to_vec(), 0, move |vb| {
        let cache = Cache::new(false, vb.dtype(), &config, vb.device())?;
        Ok((Llama::load(vb, &config)?, cache))
    })?;
    let at_start = dp.weight_bytes_sent();

    let (unseen, answers) = tokenize(&tokenizer, topics::unseen())?;
    let score = || {
        let guesses = dp.infer(&unseen, |model, prompts| next_scores(model, &prompts)?.argmax(1))?;
        anyhow::Ok(topics::percent_right(&guesses.to_vec1()?, &answers.to_vec1()?))
    };

    let before = score()?;
    let mut trainer = dp.trainer().adamw(ParamsAdamW { lr: 2e-3, ..Default::default() }).clip_norm(1.0).build()?;
    let mut rng = seeded::rng(seed);
    let progress = Progress::new("fine-tuning the decoder", steps);
    for step in 1..=steps {
        let loss = trainer.step(tokenize(&tokenizer, topics::batch(&mut rng))?, |model, (prompts, answers)| {
            nn::loss::cross_entropy(&next_scores(model, &prompts)?, &answers)
        })?;
        progress.show(step, || Ok(format!("loss {:.3}", loss.to_scalar::<f32>()?)))?;
    }
    drop(progress);
    println!(
        "\ntopics that the decoder names for unseen words: {:.0}% right after LoRA, against {before:.0}% before",
        score()?
    );

    let later = dp.weight_bytes_sent() - at_start;
    let adapter_bytes: usize =
        weights.vars().all_vars().iter().map(|adapter| adapter.elem_count() * size_of::<f32>()).sum();
    // The adapters go out for each of the two scores, and once for the trainer.
    ensure!(
        later <= (3 * adapter_bytes * devices.len()) as u64,
        "{later} bytes of weights were sent after the start, which is more than the adapters"
    );
    match devices[0] {
        Device::Cpu => {
            println!("weights sent: {at_start} bytes at the start and {later} later, since CPU replicas share them")
        }
        _ => println!("weights sent: {at_start} bytes at the start, and {later} later: the frozen ones travelled once"),
    }
    Ok(())
}
