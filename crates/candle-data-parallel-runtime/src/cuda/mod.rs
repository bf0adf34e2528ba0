//! The CUDA back end.
//!
//! Work is ordered by this layer's own events, never by cudarc's tracking, which misses many of
//! candle's writes. Every function leaves the thread's current context as it found it.
#![allow(unsafe_code)]

mod checked;
mod compatibility;
mod compile;
mod copy;
mod driver;
mod generator;
mod gpu;
mod kernels;
mod launch;
mod links;
mod mapped;
mod matmul;
#[cfg(feature = "nccl")]
pub mod nccl;
mod parcel;
mod pinned;
mod posting;
mod table;
mod timer;
mod trace;

pub use checked::losses;
pub use copy::Readback;
pub use driver::{Event, Restore, Stream, is_per_thread, storage, unreadable_storage};
pub use generator::reseed;
pub use gpu::{Gpu, count};
pub use kernels::Digesting;
pub use links::{examine, is_nvlink, link};
pub use mapped::MappedTensor;
pub use matmul::matmul;
pub use parcel::{Outbox, Parcel};
pub use posting::Posting;
pub use timer::time_launches;
