//! Notices changes to the weights from outside a trainer, which `Var::set` gives no sign of.
//!
//! The kernel that writes a variable's new weights also records their digests, and the next step compares the
//! variable with those. Both happen on the primary, so the host never waits.

use std::sync::Arc;

use candle_core::{DType, Tensor};
use parking_lot::Mutex;
use runtime::kernel::blocks_in;
use runtime::{Stream, flat};

use super::{Parameters, Role};
use crate::error::Result;

/// It is empty until the first [`accept`](Self::accept).
#[derive(Default)]
pub(crate) struct Fingerprint(Mutex<Option<Arc<Digests>>>);

/// Room for the digests of some parameters.
pub(crate) struct Digests {
    pub all: Tensor,
    /// By parameter. Those that are not covered have none.
    pub of: Vec<Tensor>,
    /// One `f64`, which stays raised from the first difference until the weights are accepted.
    mismatch: Tensor,
}

impl Digests {
    pub fn new(parameters: &Parameters, is_covered: impl Fn(usize) -> bool) -> Result<Self> {
        let count =
            |index: usize| if is_covered(index) { blocks_in(parameters.list[index].source.elem_count()) } else { 0 };
        let counts: Vec<usize> = (0..parameters.list.len()).map(count).collect();
        let all = Tensor::zeros(counts.iter().sum::<usize>().max(1), DType::I64, &parameters.device)?;
        let mut end = 0;
        let next = |count: usize| {
            end += count;
            all.narrow(0, end - count, count)
        };
        let of = counts.into_iter().map(next).collect::<candle_core::Result<_>>()?;
        Ok(Self { all, of, mismatch: Tensor::zeros(1, DType::F64, &parameters.device)? })
    }

    fn runs(&self, parameters: &Parameters, listed: impl IntoIterator<Item = usize>) -> Result<Vec<(Tensor, Tensor)>> {
        listed.into_iter().map(|index| Ok((flat(&parameters.list[index].source)?, self.of[index].clone()))).collect()
    }

    pub fn record(&self, parameters: &Parameters, listed: impl IntoIterator<Item = usize>) -> Result<()> {
        Ok(Stream::main(&parameters.device)?.record_digests(&self.runs(parameters, listed)?, &self.mismatch)?)
    }

    /// An `f64` on the primary, which is 0 unless the listed variables differ from the record, or any ever has.
    pub fn compare(&self, parameters: &Parameters, listed: impl IntoIterator<Item = usize>) -> Result<Tensor> {
        Stream::main(&parameters.device)?.compare_digests(&self.runs(parameters, listed)?, &self.mismatch)?;
        Ok(self.mismatch.clone())
    }
}

fn covered(parameters: &Parameters) -> impl Iterator<Item = usize> {
    parameters.learning().map(|(index, _)| index)
}

impl Fingerprint {
    pub fn digests(&self, parameters: &Parameters) -> Result<Arc<Digests>> {
        Ok(match &mut *self.0.lock() {
            Some(digests) => digests.clone(),
            empty => empty
                .insert(Arc::new(Digests::new(parameters, |index| parameters.list[index].role == Role::Variable)?))
                .clone(),
        })
    }

    /// Whether the variables are as the crate last left them. It waits for the primary.
    pub fn matches(&self, parameters: &Parameters) -> Result<bool> {
        let Some(digests) = self.0.lock().clone() else { return Ok(false) };
        Ok(digests.compare(parameters, covered(parameters))?.to_vec1::<f64>()? == [0.0])
    }

    /// Takes the weights as they are. Every trainer and replica copies the `changed` variables, or all,
    /// before its next use; under DiLoCo that starts their round again.
    pub fn accept(&self, parameters: &Parameters, changed: Option<Vec<usize>>) -> Result<()> {
        let all = || parameters.with_role(Role::Variable).map(|(index, _)| index).collect();
        parameters.changed(changed.unwrap_or_else(all));
        let digests = self.digests(parameters)?;
        Stream::main(&parameters.device)?.zero(&digests.mismatch)?;
        digests.record(parameters, covered(parameters))
    }
}
