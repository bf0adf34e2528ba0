//! `candle_data_parallel::nn` under candle-nn's name. As a `[patch.crates-io]` entry, it gives every model of
//! candle-transformers a right backward.

pub use layers::*;
