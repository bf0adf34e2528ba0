//! A linear layer and its cross-entropy in one, a few rows at a time.
//!
//! The scores of all rows would be the largest tensor of a language model. So forward works out the gradients too,
//! while it has the scores of some rows, and backward only scales them. Log-probabilities have a factor for each row,
//! which only backward knows, so it works the scores out again.

use autograd::Operation;
use candle_core::{DType, Module, Result, Tensor, bail};
use runtime::empty;

use super::{Rows, checked, cpu, cuda, in_full_precision, mean, plain, plain_rows};
use crate::kernel::{Kernels, arithmetic_dtype, as_rows, dispatch, multipliable};
use crate::linear::{Linear, affine, check_width};
use crate::product::{affine_into, column_sums, corner, multiply, padded, scaled, whole};
use crate::tracking::or_constant;

/// The bytes of scores at a time, on the CPU and on a GPU. Each run of rows reads and writes the weight's whole
/// gradient, so on a GPU the scores may take as much room as that.
const SCORE_BYTES: [usize; 2] = [32 << 20, 256 << 20];

/// [`cross_entropy`](super::cross_entropy) of the scores that `linear` gives for `hidden`, without keeping them.
/// `hidden` is `[.., width]`, and `targets` is `[..]`. The loss is in `f32`, or in `f64` for a layer in that.
pub fn linear_cross_entropy(hidden: &Tensor, linear: &Linear, targets: &Tensor) -> Result<Tensor> {
    check_rows("linear_cross_entropy", hidden, targets)?;
    if !linear.is_plain() || !Kernels::CrossEntropy.run_on(hidden.device()) {
        let scores = linear.forward(hidden)?.reshape((targets.elem_count(), ()))?;
        return match hidden.device().is_metal() {
            true => super::cross_entropy(&scores.to_dtype(DType::F32)?, &targets.flatten_all()?),
            false => in_full_precision(&scores, &targets.flatten_all()?),
        };
    }
    let (weight, bias) = operands("linear_cross_entropy", hidden, linear)?;
    let classes = weight.dim(0)?;
    let (targets, count) = checked(targets, classes, hidden)?;
    let hidden = multipliable(hidden)?;
    let (losses, sums) = in_runs(&hidden, &weight, bias.as_ref(), &targets, None)?;
    let (loss, share) = mean(&losses, &targets, classes)?;
    let backward = move |inputs: [&Tensor; 3], gradient: &Tensor| {
        let factor = (gradient * &share)?;
        let of = |input: usize| sums[input].as_ref().map(|sum| scaled(sum, &factor, inputs[input])).transpose();
        Ok([of(0)?, of(1)?, of(2)?])
    };
    let has_bias = bias.is_some();
    let definition = move |inputs: &[Tensor]| {
        let scores = affine(&inputs[0], &inputs[1], has_bias.then_some(&inputs[2]))?;
        plain(&scores.reshape((targets.elem_count(), classes))?, &targets, classes)
    };
    let operation = Operation::of("linear_cross_entropy", [&hidden, &weight, &or_constant(bias, &weight)], backward);
    count.note_on(operation.defined_as(definition).output(loss)?)
}

/// The logarithm of each target's probability under the scores that `linear` gives for `hidden`, without keeping them.
/// It has the shape of `targets`, is 0 for an [ignored](super::IGNORE) one, and is in `f32`, or in `f64` for a layer in that.
pub fn linear_log_probs(hidden: &Tensor, linear: &Linear, targets: &Tensor) -> Result<Tensor> {
    check_rows("linear_log_probs", hidden, targets)?;
    let shape = targets.shape().clone();
    // Unlike `neg`, this leaves an ignored target's 0 without a sign.
    let from_losses = move |losses: Tensor| losses.affine(-1.0, 0.0)?.reshape(&shape);
    if !linear.is_plain() || !Kernels::CrossEntropy.run_on(hidden.device()) {
        let scores = linear.forward(hidden)?.reshape((targets.elem_count(), ()))?;
        let classes = scores.dim(1)?;
        return from_losses(plain_rows(&scores, &checked(targets, classes, hidden)?.0, classes)?);
    }
    let (weight, bias) = operands("linear_log_probs", hidden, linear)?;
    let classes = weight.dim(0)?;
    let (targets, _) = checked(targets, classes, hidden)?;
    let hidden = multipliable(hidden)?;
    let has_bias = bias.is_some();
    let (losses, _) =
        in_runs(&hidden.detach(), &weight.detach(), bias.as_ref().map(Tensor::detach).as_ref(), &targets, None)?;
    let log_probs = from_losses(losses)?;
    let definition = {
        let targets = targets.clone();
        move |inputs: &[Tensor]| {
            let scores = affine(&inputs[0], &inputs[1], has_bias.then_some(&inputs[2]))?;
            from_losses(plain_rows(&scores.reshape((targets.elem_count(), classes))?, &targets, classes)?)
        }
    };
    let backward = move |inputs @ [hidden, weight, bias]: [&Tensor; 3], gradient: &Tensor| {
        let factors = gradient.flatten_all()?.neg()?;
        let (_, sums) = in_runs(hidden, weight, has_bias.then_some(bias), &targets, Some(&factors))?;
        let like = |sum: &Tensor, input: &Tensor| sum.to_dtype(input.dtype())?.reshape(input.shape());
        let of = |input: usize| sums[input].as_ref().map(|sum| like(sum, inputs[input])).transpose();
        Ok([of(0)?, of(1)?, of(2)?])
    };
    let operation = Operation::of("linear_log_probs", [&hidden, &weight, &or_constant(bias, &weight)], backward);
    operation.defined_as(definition).output(log_probs)
}

fn check_rows(operation: &str, hidden: &Tensor, targets: &Tensor) -> Result<()> {
    if hidden.dims().split_last().map(|(_, rows)| rows) != Some(targets.dims()) {
        bail!(
            "{operation} got targets of shape {:?} for an input of {:?}: pass one for each row",
            targets.dims(),
            hidden.dims()
        );
    }
    Ok(())
}

/// The weight and the bias of a plain layer, with their graphs.
fn operands(operation: &str, hidden: &Tensor, linear: &Linear) -> Result<(Tensor, Option<Tensor>)> {
    check_width(operation, hidden, linear)?;
    let linear = linear.prepared(operation, hidden)?;
    if linear.dims()[0] == 0 {
        bail!("{operation} got a layer without outputs: it needs one for each class");
    }
    Ok((multipliable(&linear.weight_for(hidden)?)?, linear.bias().cloned()))
}

/// Each row's loss, and the gradients of their sum, with any `factors`, for those of the three tensors that need one.
/// All are in the arithmetic type.
fn in_runs(
    hidden: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    targets: &Tensor,
    factors: Option<&Tensor>,
) -> Result<(Tensor, [Option<Tensor>; 3])> {
    let x = as_rows(hidden)?;
    let rows = x.dim(0)?;
    let (classes, own_width) = weight.dims2()?;
    // Zeros fill both sides of the table up to what tensor cores are fast with. The kernel leaves those classes out.
    let (columns, width) = (whole(classes, &x), whole(own_width, &x));
    let x = padded(&x, [rows, width])?;
    let table = padded(&weight.detach(), [columns, width])?;
    let padded_bias = bias.map(|bias| bias.detach().pad_with_zeros(0, 0, columns - classes)).transpose()?;
    let wide = arithmetic_dtype(x.dtype());
    let room = |shape: &[usize]| empty(shape, wide, x.device());
    let losses = room(&[rows])?;
    let d_hidden = hidden.track_op().then(|| room(&[rows, width])).transpose()?;
    let d_weight = weight.track_op().then(|| room(&[columns, width])).transpose()?;
    let mut d_bias =
        bias.filter(|bias| bias.track_op()).map(|_| Tensor::zeros(classes, wide, x.device())).transpose()?;
    let needs_gradient = d_hidden.is_some() || d_weight.is_some() || d_bias.is_some();

    let is_gpu = x.device().is_cuda();
    let gradient_bytes = if is_gpu && d_weight.is_some() { columns * width * wide.size_in_bytes() } else { 0 };
    let most_rows = SCORE_BYTES[usize::from(is_gpu)].max(gradient_bytes) / (columns * x.dtype().size_in_bytes());
    let run = rows.div_ceil(rows.div_ceil(most_rows.max(64)).max(1)).next_multiple_of(8).max(8);
    let scores = empty((run.min(rows), columns), x.dtype(), x.device())?;
    // Even without rows there is one run, which clears the weight's gradient.
    for start in (0..rows.max(1)).step_by(run) {
        let len = run.min(rows - start);
        let part = |all: &Tensor| all.narrow(0, start, len);
        let scores = scores.narrow(0, 0, len)?;
        affine_into(&scores, &part(&x)?, &table, padded_bias.as_ref())?;
        let factors = factors.map(part).transpose()?;
        let pass = Rows {
            scores: &scores,
            classes,
            targets: &part(targets)?,
            losses: Some(&part(&losses)?),
            d_scores: needs_gradient.then_some(&scores),
            factor: factors.as_ref(),
        };
        dispatch!(x, rows(pass))?;
        if let Some(d_hidden) = &d_hidden {
            multiply(&part(d_hidden)?, &scores, &table, false)?;
        }
        if let Some(d_weight) = &d_weight {
            multiply(d_weight, &scores.t()?, &part(&x)?, start > 0)?;
        }
        if let Some(d_bias) = &mut d_bias {
            *d_bias = (&*d_bias + column_sums(&scores)?.narrow(0, 0, classes)?.to_dtype(wide)?)?;
        }
    }
    let unpadded = |sum: Option<Tensor>, rows| sum.map(|sum| corner(&sum, (rows, own_width))?.contiguous()).transpose();
    Ok((losses, [unpadded(d_hidden, rows)?, unpadded(d_weight, classes)?, d_bias]))
}
