//! Train and run a [candle](https://github.com/huggingface/candle) model on every GPU of one
//! machine, from one ordinary process.
//!
//! ```
//! use candle_core::{DType, Module, Tensor};
//! use candle_data_parallel::{DataParallel, devices};
//! use candle_nn::{Optimizer, SGD, VarBuilder, VarMap, linear, loss::mse};
//!
//! let devices = devices::all()?;
//! let vars = VarMap::new();
//! let primary = devices[0].clone();
//! let model = linear(2, 1, VarBuilder::from_varmap(&vars, DType::F32, &primary))?;
//! let mut optimizer = SGD::new(vars.all_vars(), 0.3)?;
//! let x = Tensor::new(&[[1f32, 0.], [0., 1.], [1., 1.], [0., 0.]], &primary)?;
//! let y = x.sum_keepdim(1)?;
//!
//! let dp = DataParallel::new(model, devices, 0)?;
//! for _ in 0..100 {
//!     optimizer.backward_step(&mse(&dp.forward(&x)?, &y)?)?;
//! }
//! assert!(mse(&dp.forward(&x)?, &y)?.to_scalar::<f32>()? < 1e-3);
//! # Ok::<(), candle_data_parallel::Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | wrap a model | [`DataParallel`], [`Replicate`](trait@Replicate), [`Built`], [`devices`] |
//! | pass in and return more than one tensor | [`Scatter`](trait@Scatter), [`Gather`](trait@Gather) |
//! | train at full speed, and save checkpoints | [`Trainer`], [`optim`], [`data::Loader`] |
//! | see the whole batch inside a closure | [`collective`], [`SyncBatchNorm`] |
//! | use layers with a right backward, and fine-tune | [`nn`], [`nn::Pretrained`], [`Recompute`] |
//! | fine-tune a Llama, a Qwen or a Mistral | [`models::Decoder`] |
//! | train a model that is larger than a GPU | [`DataParallel::fully_sharded`], [`TrainerBuilder::offload`] |
//! | check that a closure may be split, and its gradients | [`DataParallel::verify`], [`DataParallel::check_gradients`] |
//! | run the four steps yourself | [`scatter()`], [`replicate()`], [`parallel_apply()`], [`gather()`] |
//!
//! The `cuda` feature enables GPUs; without it, replicas are CPU threads. The `nccl` feature hands
//! the trainer's collectives to NCCL.
#![forbid(unsafe_code)]

// The derives name this crate as its users do.
extern crate self as candle_data_parallel;

mod axis;
mod backward;
mod checkpoint;
pub mod collective;
pub mod data;
mod data_parallel;
pub mod devices;
pub mod diagnose;
mod error;
mod fully_sharded;
pub mod gather;
mod gradient_check;
mod group;
mod mode;
pub mod models;
pub mod optim;
pub mod parallel_apply;
mod recompute;
pub mod replicate;
mod sampler;
pub mod scatter;
mod sharded;
mod split;
mod sync_batch_norm;
mod train;
mod transport;
mod tree;
mod unreached;
mod verify;

#[doc(hidden)]
pub use candle_core::Tensor as __Tensor;
pub use candle_data_parallel_derive::{Gather, Replicate, Scatter};
pub use layers as nn;
pub use runtime::Link;

pub use crate::data_parallel::DataParallel;
pub use crate::error::{Error, Result};
pub use crate::gather::{Concat, Each, Gather, Joiner, Keep, Mean, Sum, Weighted, gather};
pub use crate::gradient_check::GradientCheck;
pub use crate::group::{Profile, Replica, replica};
pub use crate::parallel_apply::parallel_apply;
pub use crate::recompute::Recompute;
pub use crate::replicate::{BufferMerge, Built, Hold, Replicas, Replicate, Replicator, replicate};
pub use crate::sampler::Sampler;
pub use crate::scatter::{Cutter, Host, Scatter, Whole, scatter};
pub use crate::sharded::Sharded;
pub use crate::sync_batch_norm::{SyncBatchNorm, sync_batch_norm};
pub use crate::train::{DiLoCo, Loss, Saving, Trainer, TrainerBuilder};
pub use crate::transport::Transport;
pub use crate::tree::{Along, Items, Merged};
pub use crate::verify::{Cause, Verdict};
