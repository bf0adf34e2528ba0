//! Sentence embeddings from BERT.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_data_parallel::nn::Pretrained;
use candle_data_parallel::{Built, DataParallel, Scatter};
use candle_transformers::models::bert::{BertModel, Config};
use tokenizers::Tokenizer;

use crate::hub::{Files, encode};

const SENTENCES: [&str; 5] = [
    "The kettle is boiling.",
    "A violinist tunes her instrument before the concert.",
    "Water is heating on the stove.",
    "The train to the coast leaves at nine.",
    "Snow closed the mountain road.",
];

#[derive(Scatter)]
pub struct Sentences {
    tokens: Tensor,
    mask: Tensor,
}

impl Sentences {
    pub fn new(tokenizer: &Tokenizer, texts: &[impl AsRef<str>], device: &Device) -> Result<Self> {
        let encoded = texts.iter().map(|text| encode(tokenizer, text.as_ref())).collect::<Result<Vec<_>>>()?;
        let longest = encoded.iter().map(Vec::len).max().unwrap_or(0);
        let padded = |value: fn(Option<&u32>) -> u32| {
            let values = encoded.iter().flat_map(|tokens| (0..longest).map(move |at| value(tokens.get(at))));
            Tensor::from_iter(values, device)?.reshape((texts.len(), longest))
        };
        Ok(Self {
            tokens: padded(|token| token.copied().unwrap_or(0))?,
            mask: padded(|token| u32::from(token.is_some()))?,
        })
    }
}

pub fn load(files: &Files, weights: &Pretrained) -> Result<Built<BertModel>> {
    let config: Config = files.config()?;
    Ok(Built::new(weights.builder(), move |vb| BertModel::load(vb, &config))?)
}

/// The mean over real tokens, at unit length.
pub fn embed(model: &BertModel, Sentences { tokens, mask }: &Sentences) -> candle_core::Result<Tensor> {
    let states = model.forward(tokens, &tokens.zeros_like()?, Some(mask))?;
    let sum = states.broadcast_mul(&mask.to_dtype(DType::F32)?.unsqueeze(2)?)?.sum(1)?;
    sum.broadcast_div(&sum.sqr()?.sum_keepdim(1)?.sqrt()?)
}

pub fn run(files: &Files, devices: &[Device]) -> Result<()> {
    let weights = files.weights(&devices[0])?.freeze(|_| true);
    let dp = DataParallel::new(load(files, &weights)?, devices.to_vec(), 0)?;
    let sentences = Sentences::new(&files.tokenizer()?, &SENTENCES, &devices[0])?;
    let parallel = dp.infer(&sentences, |model, sentences| embed(model, &sentences))?;
    let gap = (&parallel - embed(dp.module(), &sentences)?)?.abs()?.sum_all()?.to_scalar::<f32>()?
        / parallel.elem_count() as f32;

    println!("\nsimilarity to {:?}", SENTENCES[0]);
    for (sentence, similarity) in SENTENCES.iter().zip(&parallel.matmul(&parallel.t()?)?.to_vec2::<f32>()?[0]).skip(1) {
        println!("  {similarity:>5.2}  {sentence}");
    }
    ensure!(gap < 1e-6, "the embeddings differ from one device's by {gap:.1e} on average");
    println!("embeddings equal one device's (mean difference {gap:.1e})");
    Ok(())
}
