//! Recurrent layers: candle's, which here can be replicated.

use candle_core::{Result, Tensor};
pub use candle_nn::rnn::{Direction, GRUConfig, GRUState, LSTMConfig, LSTMState, RNN};
use candle_nn::{Init, VarBuilder};

use crate::graph::{MapTensors, TensorMap};

/// A layer's tensors by name, starting with the input's weight and the state's.
#[derive(Clone, Debug)]
struct Weights(Vec<(String, Tensor)>);

impl Weights {
    /// `inits` are those of the two weights and the two biases, and each name ends in `suffix`.
    fn get(
        vb: &VarBuilder,
        [inputs, hidden, gates]: [usize; 3],
        suffix: &str,
        inits: [Option<Init>; 4],
    ) -> Result<Self> {
        let rows = gates * hidden;
        let shapes = [
            ("weight_ih", vec![rows, inputs]),
            ("weight_hh", vec![rows, hidden]),
            ("bias_ih", vec![rows]),
            ("bias_hh", vec![rows]),
        ];
        let mut tensors = Vec::new();
        for ((name, shape), init) in shapes.into_iter().zip(inits) {
            let name = format!("{name}_{suffix}");
            tensors.extend(
                init.map(|init| vb.get_with_hints(shape, &name, init)).transpose()?.map(|tensor| (name, tensor)),
            );
        }
        Ok(Self(tensors))
    }

    /// The numbers of inputs and of hidden units, and a builder that gives these very tensors.
    fn arguments(&self) -> Result<(usize, usize, VarBuilder<'static>)> {
        let first = &self.0[0].1;
        let vb = VarBuilder::from_tensors(self.0.iter().cloned().collect(), first.dtype(), first.device());
        Ok((first.dim(1)?, self.0[1].1.dim(1)?, vb))
    }
}

macro_rules! recurrent {
    ($(#[$doc:meta])* $name:ident, $build:ident, $config:ident, $state:ident, $gates:literal, $suffix:expr) => {
        $(#[$doc])*
        #[allow(clippy::upper_case_acronyms)]
        #[derive(Clone, Debug)]
        pub struct $name {
            inner: candle_nn::$name,
            weights: Weights,
        }

        impl $name {
            /// A layer with PyTorch's weight names.
            pub fn new(in_dim: usize, hidden_dim: usize, config: $config, vb: VarBuilder) -> Result<Self> {
                let inits = [Some(config.w_ih_init), Some(config.w_hh_init), config.b_ih_init, config.b_hh_init];
                Self::around(Weights::get(&vb, [in_dim, hidden_dim, $gates], &$suffix(config), inits)?, config)
            }

            fn around(weights: Weights, config: $config) -> Result<Self> {
                let (inputs, hidden, vb) = weights.arguments()?;
                Ok(Self { inner: candle_nn::$name::new(inputs, hidden, config, vb)?, weights })
            }

            /// The settings that it was built with.
            pub fn config(&self) -> &$config {
                self.inner.config()
            }
        }

        impl RNN for $name {
            type State = $state;

            fn zero_state(&self, batch_dim: usize) -> Result<$state> {
                self.inner.zero_state(batch_dim)
            }

            fn step(&self, input: &Tensor, state: &$state) -> Result<$state> {
                self.inner.step(input, state)
            }

            fn states_to_tensor(&self, states: &[$state]) -> Result<Tensor> {
                self.inner.states_to_tensor(states)
            }
        }

        impl MapTensors for $name {
            fn map_tensors(&self, map: &mut TensorMap<'_>) -> Result<Self> {
                let tensors = self.weights.0.iter().map(|(name, tensor)| Ok((name.clone(), map(name, tensor)?)));
                Self::around(Weights(tensors.collect::<Result<_>>()?), *self.config())
            }
        }

        #[doc = concat!("Short for [`", stringify!($name), "::new`].")]
        pub fn $build(in_dim: usize, hidden_dim: usize, config: $config, vb: VarBuilder) -> Result<$name> {
            $name::new(in_dim, hidden_dim, config, vb)
        }
    };
}

fn lstm_suffix(config: LSTMConfig) -> String {
    format!("l{}{}", config.layer_idx, if matches!(config.direction, Direction::Backward) { "_reverse" } else { "" })
}

fn gru_suffix(_: GRUConfig) -> String {
    "l0".into()
}

recurrent! {
    /// One layer of a long short-term memory.
    LSTM, lstm, LSTMConfig, LSTMState, 4, lstm_suffix
}

recurrent! {
    /// One layer of a gated recurrent unit.
    GRU, gru, GRUConfig, GRUState, 3, gru_suffix
}
