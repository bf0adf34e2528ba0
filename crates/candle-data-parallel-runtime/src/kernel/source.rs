//! Kernels that another crate writes in CUDA C++.
#![allow(unsafe_code)]
#![cfg_attr(not(feature = "cuda"), allow(unused_variables, dead_code))]

use candle_core::Tensor;

use crate::stream::on_gpu;
use crate::{Result, Stream, invalid, label};

/// The source of some kernels, in parts. It is compiled on first use, once for each element type.
///
/// It may use `T`, the element type; `A`, the [arithmetic type](super::arithmetic_dtype); `THREADS`, the size of
/// a block; and what `prelude.cuh` declares, such as `load` and `store`.
pub struct Kernel {
    pub(crate) source: &'static [&'static str],
}

/// One parameter of a kernel.
pub enum Argument<'a> {
    /// A pointer to a contiguous tensor's first element.
    Values(&'a Tensor),
    /// The same, or a null pointer.
    Optional(Option<&'a Tensor>),
    /// A `u64`.
    Count(usize),
    /// An `f64`.
    Float(f64),
}

impl Kernel {
    /// Kernels from these parts, in order. Keep the result in a `static`: its address identifies it.
    pub const fn new(source: &'static [&'static str]) -> Self {
        Self { source }
    }

    /// Queues the kernel `name` for the type of `like`, on its main stream. No `blocks` means no work.
    ///
    /// # Safety
    /// `arguments` match the kernel's signature, and each tensor covers what the kernel touches of it.
    pub unsafe fn launch(
        &'static self,
        name: &'static str,
        like: &Tensor,
        blocks: usize,
        arguments: &[Argument<'_>],
    ) -> Result<()> {
        let stream = Stream::main(like.device())?;
        on_gpu!(stream, gpu => {
            // SAFETY: the caller vouches for the arguments.
            unsafe { gpu.launch_source(self, name, like.dtype(), blocks, arguments) }
        });
        invalid!(
            "a layer cannot run on {}: it needs a CUDA GPU, and the `cuda` feature of candle-data-parallel or candle-nn",
            label(like.device())
        )
    }
}
