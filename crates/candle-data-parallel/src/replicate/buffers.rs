//! Merges the replicas' buffers into the model's.

use candle_core::{DType, Tensor};
use runtime::{Route, copy_into, flat, transfer};

use super::{Parameters, Role, Weights};
use crate::error::Result;

/// What one replica's buffers held after a forward.
#[derive(Default)]
pub(crate) struct Buffers {
    /// All their values, as one tensor of `f64`; nothing if the model has none.
    packed: Option<Tensor>,
    /// The rows of that forward.
    rows: usize,
}

fn pack(buffers: &[Tensor]) -> Result<Option<Tensor>> {
    let widen = |buffer: &Tensor| Ok(flat(buffer)?.to_dtype(DType::F64)?);
    let parts = buffers.iter().filter(|buffer| buffer.elem_count() > 0).map(widen).collect::<Result<Vec<_>>>()?;
    Ok(match parts.as_slice() {
        [] => None,
        [only] => Some(only.force_contiguous()?),
        _ => Some(Tensor::cat(&parts, 0)?),
    })
}

/// Converts everything before anything is written, so running out of memory changes nothing.
fn unpack(packed: &Tensor, buffers: &[Tensor]) -> Result<Merge> {
    let mut writes = Vec::new();
    let mut start = 0;
    for buffer in buffers.iter().filter(|buffer| buffer.elem_count() > 0) {
        let values = packed.narrow(0, start, buffer.elem_count())?;
        let values = if buffer.dtype().is_int() { values.round()? } else { values };
        writes.push((buffer.clone(), values.to_dtype(buffer.dtype())?));
        start += buffer.elem_count();
    }
    Ok(Merge(writes))
}

impl Buffers {
    pub fn read(weights: &Weights, rows: usize) -> Result<Self> {
        Ok(Self { packed: pack(&weights.buffers)?, rows })
    }

    pub fn restore(&self, weights: &Weights) -> Result<()> {
        self.packed.iter().try_for_each(|packed| unpack(packed, &weights.buffers)?.apply())
    }

    /// The mean of `parts`, each weighted by its rows, wherever that is finite.
    pub fn merge<'a>(parameters: &Parameters, parts: impl Iterator<Item = &'a Self>, route: Route) -> Result<Merge> {
        let buffers: Vec<_> = parameters.with_role(Role::Buffer).map(|(_, buffer)| buffer.source.clone()).collect();
        let Some(old) = pack(&buffers)? else { return Ok(Merge(Vec::new())) };
        let on_primary =
            |part: &Self| Some(transfer(part.packed.as_ref()?, old.device(), route).map(|values| (values, part.rows)));
        let parts = parts.filter_map(on_primary).collect::<runtime::Result<Vec<_>>>()?;
        let total: usize = parts.iter().map(|(_, rows)| rows).sum();
        // Adding differences from the first part leaves exact any value on which all agree.
        let mut merged = parts[0].0.clone();
        for (values, rows) in &parts[1..] {
            merged = (merged + ((values - &parts[0].0)? * (*rows as f64 / total as f64))?)?;
        }
        let is_finite = merged.abs()?.lt(f64::INFINITY)?;
        unpack(&is_finite.where_cond(&merged, &old)?, &buffers)
    }
}

/// Buffers, each with the values that it is to take.
pub(crate) struct Merge(Vec<(Tensor, Tensor)>);

impl Merge {
    pub fn apply(self) -> Result<()> {
        Ok(self.0.iter().try_for_each(|(buffer, values)| copy_into(buffer, values, Route::Direct))?)
    }
}
