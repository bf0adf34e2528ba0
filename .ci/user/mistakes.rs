//! Compile errors, each of which must point at its own line.

use candle_core::Tensor;
use renamed::{Gather, Replicate, Scatter};

#[derive(Replicate)]
struct Model {
    fine: Tensor,
    lstm: candle_nn::LSTM, // error
}

#[derive(Replicate)]
struct Misspelt {
    #[replicate(copy)] // error
    name: String,
}

#[derive(Scatter)]
struct Batch {
    fine: Tensor,
    lengths: Vec<usize>, // error
}

#[derive(Gather)]
struct Report {
    fine: Tensor,
    #[gather(mean)]
    accuracy: f32, // error
}

fn sequential(vb: candle_nn::VarBuilder<'static>) {
    let _ = renamed::Built::new(vb, |_| Ok(candle_nn::seq())); // error
}

fn main() {}
