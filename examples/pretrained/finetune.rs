//! Trains every weight of an encoder, under a new head, to tell topics apart.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_data_parallel::nn::{self, ParamsAdamW, VarMap};
use candle_data_parallel::{Built, DataParallel, Replicate};
use candle_transformers::models::bert::{BertModel, Config};
use common::cli::Progress;
use common::seeded;

use crate::topics;
use common::encoder::{self, Sentences};
use common::hub::Files;

const ENCODER_RATE: f64 = 5e-5;
/// The head starts from nothing, so it needs far larger steps.
const HEAD_RATE: f64 = 0.03;

#[derive(Replicate)]
struct Classifier {
    encoder: Built<BertModel>,
    head: nn::Linear,
}

impl Classifier {
    fn scores(&self, sentences: &Sentences) -> candle_core::Result<Tensor> {
        self.head.forward(&encoder::embed(&self.encoder, sentences)?)
    }
}

pub fn run(files: &Files, devices: &[Device], steps: usize, seed: u64) -> Result<()> {
    let tokenizer = files.tokenizer()?;
    let weights = files.weights(&devices[0])?;
    let encoder = encoder::load(files, &weights)?;
    let vb = seeded::var_builder(&VarMap::new(), seed, DType::F32, &devices[0]);
    let head = nn::linear(files.config::<Config>()?.hidden_size, topics::NAMES.len(), vb)?;
    let dp = DataParallel::new(Classifier { encoder, head }, devices.to_vec(), 0)?;

    let (texts, answers) = topics::unseen();
    let unseen = Sentences::new(&tokenizer, &texts, &Device::Cpu)?;
    let score = || {
        let guesses = dp.infer(&unseen, |model, sentences| model.scores(&sentences)?.argmax(1))?;
        anyhow::Ok(topics::percent_right(&guesses.to_vec1()?, &answers))
    };

    let before = score()?;
    let mut trainer = dp
        .trainer()
        .adamw(ParamsAdamW { lr: ENCODER_RATE, ..Default::default() })
        .lr_scale(|name| if name.starts_with("head.") { HEAD_RATE / ENCODER_RATE } else { 1.0 })
        .build()?;
    let mut rng = seeded::rng(seed);
    let progress = Progress::new("fine-tuning the encoder", steps);
    for step in 1..=steps {
        let (texts, answers) = topics::batch(&mut rng);
        let batch = (Sentences::new(&tokenizer, &texts, &Device::Cpu)?, Tensor::new(answers, &Device::Cpu)?);
        let loss = trainer
            .step(batch, |model, (sentences, answers)| nn::loss::cross_entropy(&model.scores(&sentences)?, &answers))?;
        progress.show(step, || Ok(format!("loss {:.3}", loss.to_scalar::<f32>()?)))?;
    }
    drop(progress);
    let unused = trainer.unused()?;
    ensure!(unused.is_empty(), "these weights got no gradient: {unused:?}");
    println!("\nall {} weights of the encoder were trained", weights.vars().all_vars().len());
    println!("topics of unseen words: {:.0}% right after fine-tuning, against {before:.0}% before", score()?);
    Ok(())
}
