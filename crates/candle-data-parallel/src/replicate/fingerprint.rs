//! Notices changes to the weights from outside a trainer, which `Var::set` gives no sign of.
//!
//! Each step ends by recording a checksum of the model's variables, and the next one compares them
//! with it. Both happen on the primary, so the host never waits.

use candle_core::{DType, Tensor};
use layers::replay::mix;
use parking_lot::Mutex;
use runtime::{Route, Stream, copy_into, flat};

use super::{Parameters, Role};
use crate::error::Result;

/// It is empty until the first [`accept`](Self::accept).
#[derive(Default)]
pub(crate) struct Fingerprint(Mutex<Option<Checksums>>);

/// One `i64` each.
#[derive(Clone)]
struct Checksums {
    recorded: Tensor,
    /// The recorded checksum less the present one.
    difference: Tensor,
    /// A hash of every difference since the weights were last accepted, so one mismatch stays visible.
    mismatch: Tensor,
}

/// A checksum that is being recorded, one variable at a time and in any order.
pub(crate) struct Recording<'a> {
    parameters: &'a Parameters,
    total: Tensor,
    factor: i64,
}

impl Recording<'_> {
    pub fn add(&self, index: usize) -> Result<()> {
        let source = &self.parameters.list[index].source;
        let salt = mix(index as u64) as u32;
        Ok(Stream::main(source.device())?.checksum(&self.total, &flat(source)?, salt, self.factor)?)
    }

    fn add_all(&self, is_included: impl Fn(usize) -> bool) -> Result<()> {
        let floats =
            self.parameters.with_role(Role::Variable).filter(|(_, variable)| variable.source.dtype().is_float());
        floats.map(|(index, _)| index).filter(|&index| is_included(index)).try_for_each(|index| self.add(index))
    }
}

impl Fingerprint {
    fn checksums(&self, parameters: &Parameters) -> Result<Checksums> {
        let zero = || Tensor::zeros(1, DType::I64, &parameters.device);
        Ok(match &mut *self.0.lock() {
            Some(checksums) => checksums.clone(),
            empty => empty.insert(Checksums { recorded: zero()?, difference: zero()?, mismatch: zero()? }).clone(),
        })
    }

    /// Starts a new record with the variables for which `is_final` holds. The caller adds the others.
    pub fn record<'a>(&self, parameters: &'a Parameters, is_final: impl Fn(usize) -> bool) -> Result<Recording<'a>> {
        let recording = Recording { parameters, total: self.checksums(parameters)?.recorded, factor: 1 };
        Stream::main(&parameters.device)?.zero(&recording.total)?;
        recording.add_all(is_final).map(|()| recording)
    }

    /// An `i64` on the primary, which is 0 unless the variables differ from the record, or ever have.
    pub fn compare(&self, parameters: &Parameters) -> Result<Tensor> {
        let Checksums { recorded, difference, mismatch } = self.checksums(parameters)?;
        copy_into(&difference, &recorded, Route::Direct)?;
        Recording { parameters, total: difference.clone(), factor: -1 }.add_all(|_| true)?;
        Stream::main(&parameters.device)?.checksum(&mismatch, &difference, 0, 1)?;
        Ok(mismatch)
    }

    /// Whether the variables are as the crate last left them. It waits for the primary.
    pub fn matches(&self, parameters: &Parameters) -> Result<bool> {
        let has_record = self.0.lock().is_some();
        Ok(has_record && self.compare(parameters)?.to_vec1::<i64>()? == [0])
    }

    /// Takes the weights as they are. Every trainer and replica copies the `changed` variables, or all,
    /// before its next use; under DiLoCo that starts their round again.
    pub fn accept(&self, parameters: &Parameters, changed: Option<Vec<usize>>) -> Result<()> {
        let all = || parameters.with_role(Role::Variable).map(|(index, _)| index).collect();
        parameters.changed(changed.unwrap_or_else(all));
        Stream::main(&parameters.device)?.zero(&self.checksums(parameters)?.mismatch)?;
        self.record(parameters, |_| true).map(drop)
    }
}
