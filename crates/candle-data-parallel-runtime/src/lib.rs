//! Devices, streams, events, copies and kernels for `candle-data-parallel`, which is the crate to use.
//!
//! Everything here works on the CPU and on CUDA GPUs, and exists with and without the GPU features,
//! so the crates above need neither `unsafe` nor feature gates.

#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod error;
mod file;
pub mod kernel;
mod memory;
mod nccl;
mod pending_copy;
mod stream;

pub use crate::device::{
    ContextGuard, Link, MAX_DEVICES, bind, describe, gpu_count, handle, is_per_thread, label, link, ordinal,
    synchronize,
};
pub use crate::error::{Error, Result, warn};
pub use crate::file::replace_file;
pub use crate::memory::{
    Route, contiguous, copy_into, empty, flat, lacks_kernels, storage, to_dtype, transfer, variable,
};
pub use crate::nccl::{Nccl, NcclOperation};
pub use crate::pending_copy::PendingCopy;
pub use crate::stream::{Event, Readback, Stream, Timestamp};
