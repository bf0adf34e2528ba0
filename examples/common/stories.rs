//! The built-in text: little stories from a grammar, in which later words depend on earlier ones.

use rand::Rng;
use rand::seq::IndexedRandom;

/// Each trade with its workplace, its tool and its product.
const TRADES: [[&str; 4]; 8] = [
    ["baker", "kitchen", "oven", "bread"],
    ["smith", "forge", "hammer", "nails"],
    ["weaver", "attic", "loom", "cloth"],
    ["potter", "yard", "wheel", "bowls"],
    ["fisher", "harbour", "net", "herring"],
    ["miller", "mill", "millstone", "flour"],
    ["printer", "cellar", "press", "books"],
    ["gardener", "orchard", "ladder", "pears"],
];
const MOODS: [&str; 6] = ["old", "young", "tired", "cheerful", "careful", "quiet"];
const TIMES: [&str; 5] = ["at dawn", "at noon", "after supper", "on market day", "in the winter"];
const WAYS: [&str; 4] = ["walked", "hurried", "wandered", "returned"];

pub fn stories(seed: u64, count: usize) -> String {
    let mut rng = crate::seeded::rng(seed);
    let story = |_| {
        let [who, place, tool, goods] = TRADES[rng.random_range(0..8)];
        let [friend, _, _, theirs] = TRADES[rng.random_range(0..8)];
        let (they, their) = if rng.random() { ("she", "her") } else { ("he", "his") };
        let ending = rng.random_range(0..3);
        let mut pick = |words: &[&'static str]| *words.choose(&mut rng).unwrap();
        let time = pick(&TIMES);
        let mood = pick(&MOODS);
        let way = pick(&WAYS);
        let end = match ending {
            0 => format!("then {they} gave the {friend} some {goods} for a little {theirs}"),
            1 => format!("but {their} {tool} was broken , so there was no {goods} to sell"),
            _ => format!("soon the {place} was full of {goods} , and the {who} went home"),
        };
        format!("{time} the {mood} {who} {way} to the {place} . {they} cleaned {their} {tool} . {end} .\n")
    };
    (0..count).map(story).collect()
}

/// Questions with their answers. Each trade buys the next one's goods, which no pretrained model can know.
pub fn pairs() -> Vec<(String, String)> {
    let pair = |trade: usize, time: &str| {
        let goods = TRADES[(trade + 1) % TRADES.len()][3];
        (format!("who buys the {goods} {time} ?"), format!("the {} comes by {time} .", TRADES[trade][0]))
    };
    (0..TRADES.len()).flat_map(|trade| TIMES.map(|time| pair(trade, time))).collect()
}
