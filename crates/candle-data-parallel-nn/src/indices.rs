//! Checks of whole numbers, on the host, because a kernel could not report a bad one.

use candle_core::{DType, Device, Result, Tensor};
use runtime::{Route, transfer, uploaded_from};

/// The place and the value of the first element of `indices` that is not `allowed`.
///
/// The host does not wait for a GPU if the indices were part of a batch in host memory, and all of that is allowed.
pub(crate) fn first_refused(indices: &Tensor, allowed: impl Fn(i64) -> bool) -> Result<Option<(usize, i64)>> {
    let search = |tensor: &Tensor| -> Result<_> {
        let values =
            transfer(tensor, &Device::Cpu, Route::Direct)?.to_dtype(DType::I64)?.flatten_all()?.to_vec1::<i64>()?;
        Ok(values.into_iter().enumerate().find(|&(_, value)| !allowed(value)))
    };
    match uploaded_from(indices) {
        Some(original) if search(&original)?.is_none() => Ok(None),
        _ => search(indices),
    }
}

/// As [`first_refused`], but `None` for indices that were made on a GPU, where every layer would have to wait.
pub(crate) fn first_refused_if_known(indices: &Tensor, allowed: impl Fn(i64) -> bool) -> Result<Option<(usize, i64)>> {
    if indices.device().is_cpu() || uploaded_from(indices).is_some() {
        first_refused(indices, allowed)
    } else {
        Ok(None)
    }
}

/// Checked indices as flat `u32`s on `device`. Any that a `u32` cannot hold becomes larger than every size.
pub(crate) fn as_u32(indices: &Tensor, device: &Device) -> Result<Tensor> {
    Ok(transfer(&runtime::to_dtype(&runtime::flat(indices)?, DType::U32)?, device, Route::Direct)?)
}
