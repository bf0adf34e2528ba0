//! The fine-tuning data: sentences that end in a word of one of four topics.

use rand::Rng;

pub const NAMES: [&str; 4] = ["animal", "food", "instrument", "vehicle"];
/// Model-labelled. The last `HELD_OUT` of each topic are never trained on.
const WORDS: [&str; 4] = [
    "tiger sparrow rabbit dolphin horse frog wolf owl giraffe squirrel penguin lizard",
    "soup bread cheese pasta cake rice salad curry pancake sandwich pudding noodles",
    "violin drum piano flute guitar harp cello organ trumpet banjo clarinet saxophone",
    "truck tram bicycle ferry bus taxi tractor train scooter van helicopter motorcycle",
];
const TRAINED: usize = 8;
const HELD_OUT: usize = 4;
const FRAMES: [&str; 3] = ["We talked about the", "Here is a picture of the", "She asked for the"];
const BATCH: usize = 12;

/// Sentences, and the topic of each.
pub type Examples = (Vec<String>, Vec<u32>);

fn example(topic: usize, word: usize, frame: usize) -> (String, u32) {
    let word = WORDS[topic].split(' ').nth(word).unwrap_or_default();
    (format!("{} {word}.", FRAMES[frame]), topic as u32)
}

pub fn batch(rng: &mut impl Rng) -> Examples {
    (0..BATCH)
        .map(|row| example(row % NAMES.len(), rng.random_range(0..TRAINED), rng.random_range(0..FRAMES.len())))
        .unzip()
}

pub fn unseen() -> Examples {
    let of_topic = |topic| (0..HELD_OUT).map(move |word| example(topic, TRAINED + word, word % FRAMES.len()));
    (0..NAMES.len()).flat_map(of_topic).unzip()
}

pub fn percent_right(guesses: &[u32], answers: &[u32]) -> f64 {
    100.0 * guesses.iter().zip(answers).filter(|(guess, answer)| guess == answer).count() as f64 / answers.len() as f64
}
