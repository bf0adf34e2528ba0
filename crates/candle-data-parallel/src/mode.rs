//! What a parallel call is for, which each of its four steps needs to know.

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    /// Gradients flow to the weights and the inputs.
    Train,
    /// As `Train`, for the public steps, between which nothing can be kept.
    Standalone,
    /// No graph is built.
    Infer,
    /// A run of `verify`: as `Train`, but it leaves the model's buffers alone, and records the outputs.
    Trial,
    /// A trial with every row on the primary, whose outputs may have any shape.
    Reference,
}

impl Mode {
    pub fn tracks_gradients(self) -> bool {
        self != Self::Infer
    }

    pub fn is_trial(self) -> bool {
        matches!(self, Self::Trial | Self::Reference)
    }
}
