//! All of candle-nn, under the same paths, with a right backward on the CPU and on CUDA GPUs.
//!
//! candle-nn's fused norms, softmax and rope, its CPU attention and its KV caches cut the graph in silence, and
//! some of its layers have a wrong gradient. Those are replaced here, and the rest is re-exported. A replaced
//! type dereferences to the original where it wraps one.
//!
//! [`backward`] and [`gradients`] are right for `Tensor`'s own operations too, where `Tensor::backward` is not.

mod attend;
pub mod attention;
pub mod batch_norm;
mod channel_norm;
pub mod compact;
pub mod conv;
mod cross_entropy;
mod dropout;
pub mod embedding;
mod feed_forward;
pub mod group_norm;
mod indices;
mod input;
mod kernel;
pub mod kv_cache;
pub mod layer_norm;
pub mod linear;
pub mod loss;
mod map_tensors;
mod memory_order;
pub mod moe;
mod norm;
pub mod ops;
mod pooling;
mod pretrained;
mod product;
#[doc(hidden)]
pub mod replay;
pub mod rnn;
mod rope;
#[doc(hidden)]
pub mod sharding;
mod softmax;
mod tracking;

pub use autograd::{backward, gradients};
pub use candle_nn::*;

pub use crate::batch_norm::{BatchNorm, batch_norm};
pub use crate::channel_norm::AfterNorm;
#[doc(hidden)]
pub use crate::channel_norm::Peers;
pub use crate::conv::{
    Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, conv_transpose1d, conv_transpose1d_no_bias, conv_transpose2d,
    conv_transpose2d_no_bias, conv1d, conv1d_no_bias, conv2d, conv2d_no_bias,
};
#[doc(hidden)]
pub use crate::cross_entropy::TargetCount;
pub use crate::embedding::{Embedding, embedding};
pub use crate::feed_forward::FeedForward;
pub use crate::group_norm::{GroupNorm, group_norm};
pub use crate::kernel::Kernels;
pub use crate::layer_norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use crate::linear::{JoinedLinear, Linear, linear, linear_b, linear_no_bias};
#[doc(hidden)]
pub use crate::map_tensors::{MapTensors, TensorMap};
pub use crate::norm::Normed;
pub use crate::ops::Dropout;
pub use crate::pretrained::Pretrained;
pub use crate::rnn::{GRU, LSTM, gru, lstm};

/// Whether the `candle-nn` stand-in is part of this build.
#[doc(hidden)]
pub const HAS_STAND_IN: bool = cfg!(feature = "stand-in");

/// Rotary position embeddings.
pub mod rotary_emb {
    pub use candle_nn::rotary_emb::*;

    pub use crate::rope::{Rotation, rope, rope_i, rope_thd};
}

/// The older path of [`attention::varlen`].
pub mod varlen_attention {
    pub use crate::attention::varlen::*;
}

/// The older path of [`attention::flash_attn`].
pub mod cpu_flash_attention {
    pub use crate::attention::run_flash_attn_cpu;
}

/// Declares a layer that wraps candle-nn's of the same name, and has its getters through `Deref`.
macro_rules! wrapper {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name(candle_nn::$name);

        impl std::ops::Deref for $name {
            type Target = candle_nn::$name;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        impl From<candle_nn::$name> for $name {
            fn from(layer: candle_nn::$name) -> Self {
                Self(layer)
            }
        }
    };
}
use wrapper;
