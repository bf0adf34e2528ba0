//! What the fused operations share. Each treats its input as rows along the last dimension, and computes in
//! `f32`, or in `f64` if it is given that.

use candle_core::{D, DType, Device, Result, Shape, Tensor, WithDType, bail};
use rayon::prelude::*;
pub(crate) use runtime::kernel::{Argument, Kernel, ReadGuard, THREADS, arithmetic_dtype};

/// A number that the CPU computes in.
pub(crate) trait Float: WithDType + num_traits::Float + std::iter::Sum {}
impl Float for f32 {}
impl Float for f64 {}

/// Calls the function of this name in `cuda`, or the one in `cpu` with the arithmetic type of `$like`.
macro_rules! dispatch {
    ($like:expr, $function:ident($($argument:expr),*)) => {
        match ($like.device().is_cpu(), $like.dtype()) {
            (false, _) => cuda::$function($($argument),*),
            (true, candle_core::DType::F64) => cpu::$function::<f64>($($argument),*),
            (true, _) => cpu::$function::<f32>($($argument),*),
        }
    };
}
pub(crate) use dispatch;

/// Refuses a tensor that is not of a type that the kernels have.
pub(crate) fn check_float(operation: &str, x: &Tensor) -> Result<()> {
    if !matches!(x.dtype(), DType::F16 | DType::BF16 | DType::F32 | DType::F64) {
        bail!("{operation} needs F32, BF16, F16 or F64, and got {:?}: convert the input", x.dtype());
    }
    Ok(())
}

/// Refuses `others` that are not on the device of `x`.
pub(crate) fn check_device<'a>(
    operation: &str,
    x: &Tensor,
    others: impl IntoIterator<Item = &'a Tensor>,
) -> Result<()> {
    match others.into_iter().find(|other| !other.device().same_device(x.device())) {
        Some(other) => bail!(
            "device mismatch in {operation}: the input is on {:?}, and another tensor is on {:?}",
            x.device(),
            other.device()
        ),
        None => Ok(()),
    }
}

/// The number of rows, and their length.
pub(crate) fn rows_of(x: &Tensor) -> Result<(usize, usize)> {
    let width = x.dim(D::Minus1)?;
    Ok((x.elem_count() / width.max(1), width))
}

/// A tensor's values without its graph, in one run of memory.
pub(crate) fn packed(x: &Tensor) -> Result<Tensor> {
    x.detach().contiguous()
}

/// As [`packed`], in the CPU's arithmetic type.
pub(crate) fn widened<A: Float>(x: &Tensor) -> Result<Tensor> {
    x.detach().to_dtype(A::DTYPE)?.contiguous()
}

/// A CPU tensor of this shape and type, whose rows `fill` writes in parallel. It gets each row's index.
pub(crate) fn from_rows<A: Float>(
    shape: &Shape,
    dtype: DType,
    fill: impl Fn(usize, &mut [A]) + Sync,
) -> Result<Tensor> {
    let width = shape.dims().last().map_or(1, |&width| width.max(1));
    let mut values = vec![A::zero(); shape.elem_count()];
    values.par_chunks_mut(width).enumerate().with_min_len((16 << 10) / width + 1).for_each(|(row, out)| fill(row, out));
    Tensor::from_vec(values, shape, &Device::Cpu)?.to_dtype(dtype)
}

/// Separate running sums, which vectorise, and round less than one.
pub(crate) fn sum<A: Float>(len: usize, term: impl Fn(usize) -> A) -> A {
    let mut sums = [A::zero(); 16];
    for start in (0..len - len % 16).step_by(16) {
        sums.iter_mut().enumerate().for_each(|(lane, sum)| *sum += term(start + lane));
    }
    sums.into_iter().chain((len - len % 16..len).map(term)).sum()
}

/// The start of every kernel's source here.
pub(crate) const ROWS: &str = include_str!("rows.cuh");

/// The blocks of a kernel that gives each row a warp.
pub(crate) fn blocks_for_rows(rows: usize) -> usize {
    rows.div_ceil(THREADS / 32).min(1 << 20)
}

/// The blocks of a kernel that gives each element a thread.
pub(crate) fn blocks_for_elements(len: usize) -> usize {
    len.div_ceil(THREADS).min(1 << 16)
}

/// Into how many runs the rows are cut, when columns are summed in two stages.
pub(crate) fn runs_for(rows: usize) -> usize {
    rows.div_ceil(32).clamp(1, 256)
}

pub(crate) fn empty_like(x: &Tensor) -> Result<Tensor> {
    Ok(runtime::empty(x.shape(), x.dtype(), x.device())?)
}
