//! Sentence embeddings from a stock BERT.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_data_parallel::nn::Pretrained;
use candle_data_parallel::{Built, Scatter};
use candle_transformers::models::bert::{BertModel, Config};
use tokenizers::Tokenizer;

use crate::hub::{Files, encode};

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
