//! Devices, streams, events, copies and kernels for `candle-data-parallel`, which is the crate to use.
//!
//! Everything here works on the CPU and on CUDA GPUs, and exists with and without the GPU features,
//! so the crates above need neither `unsafe` nor feature gates.

#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod error;
mod file;
mod indices;
pub mod kernel;
mod locks;
mod matmul;
mod memory;
mod nccl;
mod offload;
mod parcel;
mod pending_copy;
mod posting;
mod stream;

pub use crate::device::{
    ContextGuard, Link, MAX_DEVICES, bind, capability, describe, examine_links, gpu_count, handle, has_nvlink,
    is_per_thread, label, link, lost_copies, multiprocessors, ordinal, reseed, synchronize, time_launches,
};
pub use crate::error::{Error, Result, is_out_of_memory, warn};
pub use crate::file::replace_file;
pub use crate::indices::{Uploaded, uploaded_from};
pub use crate::locks::Locks;
pub use crate::matmul::matmul;
pub use crate::memory::{
    Route, contiguous, copy_all, copy_into, empty, flat, is_from_unreadable, lacks_kernels, multipliable, packed,
    to_dtype, transfer, unreadable, upload_ahead, variable,
};
pub use crate::nccl::{Nccl, NcclOperation};
pub use crate::offload::Offloaded;
pub use crate::parcel::{Outbox, Parcel};
pub use crate::pending_copy::PendingCopy;
pub use crate::posting::Posting;
pub use crate::stream::{Event, Readback, Stream, Timestamp};
