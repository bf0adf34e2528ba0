//! A recurrent actor and a critic. There is no `forward`: closures call whatever methods they like.

use std::collections::HashMap;

use candle_core::{Module, Result, Tensor};
use candle_nn::ops::log_softmax;
use candle_nn::rnn::GRUState;
use candle_nn::{GRU, Init, Linear, RNN, VarBuilder, linear};
use common::mlp::Mlp;

pub const HIDDEN: usize = 32;

pub type Observations = HashMap<&'static str, Tensor>;

pub struct Policy {
    encoder: Linear,
    memory: GRU,
    actor: Linear,
    critic: Mlp,
}

/// Each part, scaled to about one.
fn features(seen: &Observations) -> Result<Tensor> {
    Tensor::cat(&[(&seen["cart"] * 0.7)?, (seen["pole"].narrow(1, 0, 1)? * 8.0)?, seen["pole"].narrow(1, 1, 1)?], 1)
}

impl Policy {
    pub fn new(vb: VarBuilder) -> Result<Self> {
        let small = |stdev| Init::Randn { mean: 0.0, stdev };
        let config = candle_nn::GRUConfig { w_ih_init: small(0.1), w_hh_init: small(0.1), ..Default::default() };
        Ok(Self {
            encoder: linear(4, HIDDEN, vb.pp("encoder"))?,
            memory: candle_nn::gru(HIDDEN, HIDDEN, config, vb.pp("memory"))?,
            actor: Linear::new(vb.get_with_hints((2, HIDDEN), "actor.weight", small(0.01))?, None),
            critic: Mlp::new(&[4, 64, 64, 1], vb.pp("critic"))?,
        })
    }

    /// The log-probabilities of both actions and the value for time-major `[steps * batch, ..]`
    /// observations, and the last `[batch, HIDDEN]` state.
    fn unroll(&self, seen: &Observations, state: &Tensor) -> Result<(Tensor, Tensor, Tensor)> {
        let features = features(seen)?;
        let batch = state.dim(0)?;
        let encoded = self.encoder.forward(&features)?.tanh()?;
        let mut state = GRUState { h: state.clone() };
        let mut memories = Vec::new();
        for start in (0..encoded.dim(0)?).step_by(batch) {
            state = self.memory.step(&encoded.narrow(0, start, batch)?, &state)?;
            memories.push(state.h.clone());
        }
        let scores = self.actor.forward(&(Tensor::cat(&memories, 0)? + encoded)?)?;
        Ok((log_softmax(&scores, 1)?, self.critic.forward(&features)?.squeeze(1)?, state.h))
    }

    /// One step: log-probabilities, values and the next state.
    pub fn act(&self, seen: &Observations, state: &Tensor) -> Result<(Tensor, Tensor, Tensor)> {
        self.unroll(seen, state)
    }

    /// The log-probability of each action taken, and each step's value.
    pub fn evaluate_actions(&self, seen: &Observations, state: &Tensor, actions: &Tensor) -> Result<(Tensor, Tensor)> {
        let (log_probs, values, _) = self.unroll(seen, state)?;
        Ok((log_probs.gather(&actions.unsqueeze(1)?, 1)?.squeeze(1)?, values))
    }
}
