//! Batched greedy generation, with each replica's KV cache kept on its device by `call_mut`.

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use candle_data_parallel::DataParallel;
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};
use common::cli::Progress;

use common::hub::{Files, encode};

const PROMPTS: [&str; 5] = [
    "The capital of France is",
    "Bread is made from",
    "One, two, three, four,",
    "The moon goes around the",
    "A compiler is a program that",
];

struct Decoder {
    model: Llama,
    cache: Cache,
}

impl Decoder {
    /// The likeliest token after each row of `tokens`, which start at `position`.
    fn next(&mut self, tokens: &Tensor, position: usize) -> candle_core::Result<Tensor> {
        self.model.forward(tokens, position, &mut self.cache)?.argmax(1)
    }
}

/// This model has no padding mask, so rows advance together, and a longer prompt supplies its own tokens.
fn complete(
    prompts: &[Vec<u32>],
    more: usize,
    label: &str,
    mut next: impl FnMut(Tensor, usize) -> Result<Tensor>,
) -> Result<Vec<Vec<u32>>> {
    let lengths = || prompts.iter().map(Vec::len);
    let shortest = lengths().min().unwrap_or(0);
    let end = lengths().max().unwrap_or(0) + more;
    let mut rows = prompts.to_vec();
    let mut position = 0;
    let progress = Progress::new(label, end - shortest);
    for known in shortest..end {
        let unseen =
            Tensor::new(rows.iter().map(|row| row[position..known].to_vec()).collect::<Vec<_>>(), &Device::Cpu)?;
        for (row, token) in
            rows.iter_mut().zip(next(unseen, position)?.to_vec1::<u32>()?).filter(|(row, _)| row.len() == known)
        {
            row.push(token);
        }
        position = known;
        progress.show(known + 1 - shortest, || Ok(String::new()))?;
    }
    Ok(rows)
}

pub fn run(files: &Files, devices: &[Device], more: usize) -> Result<()> {
    let config = files.config::<LlamaConfig>()?.into_config(false);
    let tokenizer = files.tokenizer()?;
    let prompts = PROMPTS.iter().map(|prompt| encode(&tokenizer, prompt)).collect::<Result<Vec<_>>>()?;
    let weights = files.weights(&devices[0])?.freeze(|_| true);
    let mut dp = DataParallel::from_builder(weights.builder(), devices.to_vec(), 0, move |vb| {
        Ok(Decoder { cache: Cache::new(true, vb.dtype(), &config, vb.device())?, model: Llama::load(vb, &config)? })
    })?;
    let parallel = complete(&prompts, more, "in parallel", |tokens, position| {
        Ok(dp.call_mut(tokens, |decoder, tokens| decoder.next(&tokens, position))?)
    })?;
    // `call_mut` changed only the replicas, so the model's own cache is still empty.
    let mut decoder = dp.into_module();
    let alone = complete(&prompts, more, "on one device", |tokens, position| {
        Ok(decoder.next(&tokens.to_device(&devices[0])?, position)?)
    })?;

    println!("\ngenerated");
    for row in &parallel {
        println!("  {:?}", tokenizer.decode(row, true).map_err(anyhow::Error::msg)?);
    }
    ensure!(parallel == alone, "the generated tokens differ from one device's: {parallel:?} against {alone:?}");
    println!("generated tokens equal one device's");
    Ok(())
}
