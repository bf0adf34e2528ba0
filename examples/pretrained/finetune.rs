//! Trains a topic classifier on a frozen encoder, whose weights travel once.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_data_parallel::{Built, DataParallel, Replicate};
use candle_nn::{Linear, ParamsAdamW, VarMap};
use candle_transformers::models::bert::{BertModel, Config};
use common::cli::Progress;
use common::seeded;
use rand::Rng;

use crate::embed::{self, Sentences};
use crate::hub::Files;

/// Model-labelled words of four topics. The last `HELD_OUT` of each are never trained on.
const TOPICS: [[&str; 12]; 4] = [
    [
        "tiger", "sparrow", "rabbit", "dolphin", "horse", "frog", "wolf", "owl", "giraffe", "squirrel", "penguin",
        "lizard",
    ],
    ["soup", "bread", "cheese", "pasta", "cake", "rice", "salad", "curry", "pancake", "sandwich", "pudding", "noodles"],
    [
        "violin",
        "drum",
        "piano",
        "flute",
        "guitar",
        "harp",
        "cello",
        "organ",
        "trumpet",
        "banjo",
        "clarinet",
        "saxophone",
    ],
    [
        "truck",
        "tram",
        "bicycle",
        "ferry",
        "bus",
        "taxi",
        "tractor",
        "train",
        "scooter",
        "van",
        "helicopter",
        "motorcycle",
    ],
];
const HELD_OUT: usize = 4;
const FRAMES: [&str; 3] = ["We talked about the", "Here is a picture of the", "She asked for the"];
const BATCH: usize = 12;

#[derive(Replicate)]
struct Classifier {
    encoder: Built<BertModel>,
    head: Linear,
}

impl Classifier {
    fn scores(&self, sentences: &Sentences) -> candle_core::Result<Tensor> {
        self.head.forward(&embed::embed(&self.encoder, sentences)?)
    }
}

pub fn run(files: &Files, devices: &[Device], steps: usize, seed: u64) -> Result<()> {
    let tokenizer = files.tokenizer()?;
    let width = files.config::<Config>()?.hidden_size;
    let mut rng = seeded::rng(seed);
    let head =
        candle_nn::linear(width, TOPICS.len(), seeded::var_builder(&VarMap::new(), seed, DType::F32, &devices[0]))?;
    let dp = DataParallel::new(Classifier { encoder: embed::load(files, &devices[0])?, head }, devices.to_vec(), 0)?;
    let at_start = dp.weight_bytes_sent();

    let batch = |picks: &[(usize, usize, usize)]| {
        let texts: Vec<_> =
            picks.iter().map(|&(topic, word, frame)| format!("{} {}.", FRAMES[frame], TOPICS[topic][word])).collect();
        anyhow::Ok((
            Sentences::new(&tokenizer, &texts, &Device::Cpu)?,
            Tensor::from_iter(picks.iter().map(|pick| pick.0 as u32), &devices[0])?,
        ))
    };
    let trained = TOPICS[0].len() - HELD_OUT;
    let unseen: Vec<_> = (0..TOPICS.len())
        .flat_map(|topic| (0..HELD_OUT).map(move |word| (topic, trained + word, word % FRAMES.len())))
        .collect();
    let (sentences, topics) = batch(&unseen)?;
    let accuracy = || {
        let guesses = dp.infer(&sentences, |model, sentences| model.scores(&sentences)?.argmax(1))?;
        anyhow::Ok(100.0 * guesses.eq(&topics)?.to_dtype(DType::F32)?.mean_all()?.to_scalar::<f32>()?)
    };

    let before = accuracy()?;
    let mut trainer = dp.trainer().adamw(ParamsAdamW { lr: 0.03, ..Default::default() }).build()?;
    let progress = Progress::new("fine-tuning", steps);
    for step in 1..=steps {
        let picks: Vec<_> = (0..BATCH)
            .map(|row| (row % TOPICS.len(), rng.random_range(0..trained), rng.random_range(0..FRAMES.len())))
            .collect();
        let loss = trainer.step(batch(&picks)?, |model, (sentences, topics)| {
            candle_nn::loss::cross_entropy(&model.scores(&sentences)?, &topics)
        })?;
        progress.show(step, || Ok(format!("loss {:.3}", loss.to_scalar::<f32>()?)))?;
    }
    drop(progress);
    println!("\ntopics of unseen words: {:.0}% right after fine-tuning, against {before:.0}% before", accuracy()?);

    let later = dp.weight_bytes_sent() - at_start;
    let head_bytes = ((width + 1) * TOPICS.len() * size_of::<f32>()) as u64;
    // The head goes out for each of the two evaluations, and once for the trainer.
    ensure!(
        later <= 3 * head_bytes * devices.len() as u64,
        "{later} bytes of weights were sent after the start, which is more than the head"
    );
    match devices[0] {
        Device::Cpu => {
            println!("weights sent: {at_start} bytes at the start and {later} later, since CPU replicas share them")
        }
        _ => println!("weights sent: {at_start} bytes at the start, and {later} later: the frozen ones travelled once"),
    }
    Ok(())
}
