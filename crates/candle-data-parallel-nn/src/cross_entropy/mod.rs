//! The mean of `-log(softmax(scores)[target])`, without keeping the probabilities.

mod cpu;
mod cuda;

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::graph::attach;
use crate::kernel::{check_float, dispatch};

/// A target that [`cross_entropy`] leaves out of the mean, as it does -100 in `i64`.
pub const IGNORE: u32 = u32::MAX;

/// The targets as `u32`, checked on the host, because a kernel could not report a bad one.
fn checked(target: &Tensor, classes: usize) -> Result<Vec<u32>> {
    if !target.dtype().is_int() {
        bail!("cross_entropy needs targets of an integer type, and got {:?}: pass each row's class", target.dtype());
    }
    let ignored = if target.dtype() == DType::U32 { i64::from(IGNORE) } else { -100 };
    let values =
        runtime::transfer(target, &Device::Cpu, runtime::Route::Direct)?.to_dtype(DType::I64)?.to_vec1::<i64>()?;
    let class = |(row, value): (usize, i64)| match u32::try_from(value) {
        _ if value == ignored => Ok(IGNORE),
        Ok(class) if (class as usize) < classes => Ok(class),
        _ => bail!("cross_entropy's target in row {row} is {value}, but the scores have {classes} classes"),
    };
    values.into_iter().enumerate().map(class).collect()
}

/// The mean loss of `[rows, classes]` scores against `[rows]` classes, in the scores' type. With no target but
/// [`IGNORE`] it is 0. The host waits to read targets that are on a GPU; they may also be left on the CPU.
pub fn cross_entropy(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    if inp.device().is_metal() {
        return candle_nn::loss::cross_entropy(inp, target);
    }
    check_float("cross_entropy", inp)?;
    let (&[rows, classes], &[targets]) = (inp.dims(), target.dims()) else {
        bail!(
            "cross_entropy needs [rows, classes] scores and [rows] targets, and got {:?} and {:?}",
            inp.dims(),
            target.dims()
        )
    };
    if rows != targets || classes == 0 {
        bail!("cross_entropy got {targets} targets for scores of shape {:?}: pass one for each row", inp.dims());
    }
    let targets = checked(target, classes)?;
    let counted = targets.iter().filter(|&&target| target != IGNORE).count().max(1) as f64;
    let targets =
        runtime::transfer(&Tensor::from_vec(targets, rows, &Device::Cpu)?, inp.device(), runtime::Route::Direct)?;
    let loss = (dispatch!(inp, losses(inp, &targets))?.sum_all()? / counted)?.to_dtype(inp.dtype())?;
    attach("cross_entropy", loss, [inp], move |[scores], _, gradient| {
        Ok([Some(dispatch!(scores, backward(scores, &targets, gradient, counted))?)])
    })
}
