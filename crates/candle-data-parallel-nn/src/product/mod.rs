//! Matrix products without a graph, and the copies and sums that go with them. On the CPU, all tensors are in their
//! arithmetic type.

mod cpu;
pub(crate) mod cuda;

use candle_core::{Result, Tensor};
use runtime::{empty, matmul};

use crate::kernel::{dispatch, empty_like};

/// Below this size on any side, a product gains less from aligned rows than copying them costs.
const WORTH_ALIGNING: usize = 256;

/// Copies between views of up to four dimensions, whose last is contiguous.
pub(crate) fn copy(target: &Tensor, source: &Tensor) -> Result<()> {
    if target.elem_count() == 0 {
        return Ok(());
    }
    let rows = |view: &Tensor| (view.rank()..4).try_fold(view.detach(), |view, _| view.unsqueeze(0));
    dispatch!(target, copy(&rows(target)?, &rows(source)?))
}

/// The sum of all rows.
pub(crate) fn column_sums(x: &Tensor) -> Result<Tensor> {
    dispatch!(x, column_sums(x))
}

/// Room for a matrix like `like`, with rows that start at multiples of 16 bytes on a GPU: all of it, and the matrix.
pub(crate) fn with_aligned_rows(rows: usize, width: usize, like: &Tensor) -> Result<(Tensor, Tensor)> {
    let unit = if like.device().is_cpu() { 1 } else { 16 / like.dtype().size_in_bytes() };
    let padded = empty((rows, width.next_multiple_of(unit)), like.dtype(), like.device())?;
    let matrix = padded.narrow(1, 0, width)?;
    Ok((padded, matrix))
}

fn is_aligned(matrix: &Tensor) -> bool {
    let steps = matrix.stride().iter().copied().filter(|&stride| stride > 1).chain([matrix.layout().start_offset()]);
    steps.into_iter().all(|step| (step * matrix.dtype().size_in_bytes()).is_multiple_of(16))
}

/// The matrix, or a copy of it that tensor cores read at full speed.
pub(crate) fn aligned(matrix: &Tensor) -> Result<Tensor> {
    if matrix.dtype().size_in_bytes() > 2 || is_aligned(matrix) {
        return Ok(matrix.clone());
    }
    if matrix.stride()[1] != 1 {
        return aligned(&matrix.t()?)?.t();
    }
    let (_, room) = with_aligned_rows(matrix.dim(0)?, matrix.dim(1)?, matrix)?;
    copy(&room, matrix).map(|()| room)
}

/// `target = a b`, or `target += a b` if it `adds`.
pub(crate) fn multiply(target: &Tensor, a: &Tensor, b: &Tensor, adds: bool) -> Result<()> {
    let is_large = a.dims().iter().chain(b.dims()).all(|&side| side >= WORTH_ALIGNING);
    if !is_large || a.dtype().size_in_bytes() > 2 {
        return Ok(matmul(target, a, b, 1.0, adds)?);
    }
    if is_aligned(target) {
        return Ok(matmul(target, &aligned(a)?, &aligned(b)?, 1.0, adds)?);
    }
    let (_, room) = with_aligned_rows(target.dim(0)?, target.dim(1)?, target)?;
    if adds {
        copy(&room, target)?;
    }
    multiply(&room, a, b, adds)?;
    copy(target, &room)
}

/// `a b`.
pub(crate) fn product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let target = empty((a.dim(0)?, b.dim(1)?), a.dtype(), a.device())?;
    multiply(&target, a, b, false).map(|()| target)
}

/// `target = x weightᵀ + bias`. The product adds to the bias, which saves a pass over the result, and a rounding.
pub(crate) fn affine_into(target: &Tensor, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<()> {
    if let Some(bias) = bias {
        copy(target, &bias.detach().contiguous()?.broadcast_as(target.shape())?)?;
    }
    multiply(target, x, &weight.detach().t()?, bias.is_some())
}

/// As [`affine_into`], in new memory.
pub(crate) fn affine(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let target = empty((x.dim(0)?, weight.dim(0)?), x.dtype(), x.device())?;
    affine_into(&target, x, weight, bias).map(|()| target)
}

/// `x`, which is contiguous and in an arithmetic type, times the one value of `factor`, in the type of `like`.
pub(crate) fn scaled(x: &Tensor, factor: &Tensor, like: &Tensor) -> Result<Tensor> {
    let target = empty_like(like)?;
    dispatch!(like, scale(&target, x, factor)).map(|()| target)
}
