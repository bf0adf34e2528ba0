#![allow(unsafe_code)]

use candle_core::{Result, Tensor};
use runtime::empty;

use crate::kernel::cuda::Argument::{Count, Values, View};
use crate::kernel::cuda::{COLUMNS, Kernel, Launch, ROWS, lanes, over_columns, over_packs, over_rows_in_packs};
use crate::kernel::{arithmetic_dtype, packed, rows_of};

static KERNEL: Kernel = Kernel::new(&[ROWS, COLUMNS, include_str!("kernel.cu")]);

pub(super) fn copy(target: &Tensor, source: &Tensor) -> Result<()> {
    let (outer, middle, inner, width) = target.dims4()?;
    let steps = [target, source]
        .into_iter()
        .flat_map(|view| view.stride()[..3].iter().copied().chain([view.layout().start_offset()]));
    // The rows start at multiples of this.
    let common = 1 << steps.fold(width, |all, step| all | step).trailing_zeros();
    let rows = outer * middle * inner;
    let launch = over_rows_in_packs(target, rows, width, lanes(target, common));
    let mut arguments = vec![View(target), View(source), Count(rows), Count(middle), Count(inner), Count(width)];
    arguments.extend([target, source].into_iter().flat_map(|view| &view.stride()[..3]).map(|&stride| Count(stride)));
    // SAFETY: the signature of `copy`, with the sizes and the strides of these two views.
    Ok(unsafe { KERNEL.launch("copy", &launch, &arguments) }?)
}

pub(super) fn column_sums(x: &Tensor) -> Result<Tensor> {
    let (rows, width) = rows_of(x)?;
    let launch = over_columns(x, rows, width);
    let partial = empty((launch.grid.blocks[1], width), arithmetic_dtype(x.dtype()), x.device())?;
    // SAFETY: the signature of `column_sums`, with a row of sums for each run.
    unsafe {
        KERNEL.launch("column_sums", &launch, &[Values(&partial), Values(&packed(x)?), Count(rows), Count(width)])?
    };
    finish_sums(&partial, x)
}

/// The second stage of a sum of columns: from `[runs, n]` in the arithmetic type, to `[n]` in the type of `like`.
pub(crate) fn finish_sums(partial: &Tensor, like: &Tensor) -> Result<Tensor> {
    let (runs, width) = partial.dims2()?;
    let sums = empty(width, like.dtype(), like.device())?;
    let launch = Launch::new(like, width.div_ceil(8));
    // SAFETY: the signature of `finish_sums`, with the sizes of these two tensors.
    unsafe { KERNEL.launch("finish_sums", &launch, &[Values(&sums), Values(partial), Count(runs), Count(width)])? };
    Ok(sums)
}

pub(super) fn scale(target: &Tensor, x: &Tensor, factor: &Tensor) -> Result<()> {
    let len = target.elem_count();
    let launch = over_packs(target, len, lanes(target, len));
    // SAFETY: the signature of `scale`; `x` is as long as the target, and it and the factor have the arithmetic type.
    Ok(unsafe { KERNEL.launch("scale", &launch, &[Values(target), Values(&packed(x)?), Values(factor), Count(len)]) }?)
}
