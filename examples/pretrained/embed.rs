//! Sentence embeddings from BERT.

use anyhow::{Result, ensure};
use candle_core::Device;
use candle_data_parallel::DataParallel;
use common::encoder::{Sentences, embed, load};
use common::hub::Files;

const SENTENCES: [&str; 5] = [
    "The kettle is boiling.",
    "A violinist tunes her instrument before the concert.",
    "Water is heating on the stove.",
    "The train to the coast leaves at nine.",
    "Snow closed the mountain road.",
];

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
