//! Kernels on flat, contiguous tensors: conversions, sums, checksums, and element-wise [`Map`]s.
//!
//! They are methods of [`Stream`], which checks every type and length before a launch.

pub(crate) mod cpu;
mod map;
mod source;
#[cfg(test)]
mod tests;

use candle_core::{DType, Tensor};

pub use self::cpu::ReadGuard;
pub use self::map::{Formula, Map, Operand, Real, Scalars};
pub use self::source::{Argument, Kernel};
use crate::stream::on_gpu;
use crate::{MAX_DEVICES, Result, Stream, invalid};

/// The size of every kernel's blocks.
pub const THREADS: usize = 256;
pub(crate) const MOST_BLOCKS: usize = 1024;

/// The type in which kernels compute on `dtype`.
pub fn arithmetic_dtype(dtype: DType) -> DType {
    if dtype == DType::F64 { dtype } else { DType::F32 }
}

/// The most values that [`Stream::sum`] writes to `squares` for `len` elements.
pub fn squares_for(len: usize) -> usize {
    len.div_ceil(THREADS).clamp(1, MOST_BLOCKS)
}

impl Stream {
    /// `target = source`, in the target's type. With a `condition` the types are equal, and the
    /// target keeps its values if the condition's first `f64` is 0.
    pub fn convert(&self, target: &Tensor, source: &Tensor, condition: Option<&Tensor>) -> Result<()> {
        on_gpu!(self, stream => stream.convert(target, source, condition));
        cpu::convert(target, source, condition)
    }

    /// `target = scale * (terms[0] + terms[1] + ..)`, added in that order. The target may be one of the terms.
    /// Writes partial sums of the squared result to the start of `squares`, and returns how many.
    pub fn sum(&self, target: &Tensor, terms: &[Tensor], scale: f64, squares: Option<&Tensor>) -> Result<usize> {
        if !(1..=MAX_DEVICES).contains(&terms.len()) || terms.iter().any(|term| term.shape() != target.shape()) {
            invalid!("a sum needs 1 to {MAX_DEVICES} terms of the shape {:?}", target.shape());
        }
        on_gpu!(self, stream => stream.sum(target, terms, scale, squares));
        cpu::sum(target, terms, scale, squares).map(|()| 1)
    }

    /// Writes the sum of the `f64`s of `source` to the one of `target`.
    pub fn total(&self, target: &Tensor, source: &Tensor) -> Result<()> {
        on_gpu!(self, stream => stream.total(target, source));
        cpu::write(target, &[source.to_vec1::<f64>()?.iter().sum()])
    }

    /// Adds `factor` times a hash of the bits of `source`, of any type, to the one `i64` of `total`.
    pub fn checksum(&self, total: &Tensor, source: &Tensor, salt: u32, factor: i64) -> Result<()> {
        on_gpu!(self, stream => stream.checksum(total, source, salt, factor));
        cpu::checksum(total, source, salt, factor)
    }

    /// Writes the results of `F` to `target`, a tensor of as many `f64`s.
    pub fn evaluate<F: Formula>(&self, target: &Tensor, scalars: Scalars<'_>) -> Result<()> {
        on_gpu!(self, stream => stream.evaluate::<F>(target, scalars));
        cpu::write(target, &cpu::evaluate::<F>(scalars)?)
    }

    /// Runs `M` on each element of `operands`, which are equally long and do not overlap each other.
    pub fn map<M: Map<N>, const N: usize>(&self, operands: [Operand<'_>; N], scalars: Scalars<'_>) -> Result<()> {
        let first = operands[0].source;
        let mut tensors = operands.iter().flat_map(|operand| operand.target.into_iter().chain([operand.source]));
        if tensors.any(|tensor| tensor.shape() != first.shape()) {
            invalid!("every operand of an element-wise kernel must have the shape {:?}", first.shape());
        }
        on_gpu!(self, stream => stream.map::<M, N>(operands, scalars));
        match arithmetic_dtype(first.dtype()) {
            DType::F64 => cpu::map::<f64, M, N>(operands, scalars),
            _ => cpu::map::<f32, M, N>(operands, scalars),
        }
    }
}
