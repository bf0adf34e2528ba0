//! The error type, and the checks and guards that make one.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

/// The result of every call of this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. It converts to and from [`candle_core::Error`], so `?` works both ways.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument, an input or an output does not fit. The text names it and the fix.
    #[error("{0}")]
    Invalid(String),
    /// One replica returned an error, panicked, or lost its device.
    #[error("replica {index} on {device} failed: {message}")]
    #[non_exhaustive]
    Replica {
        /// The replica's position in the device list.
        index: usize,
        /// Its device, as [`devices::parse`](crate::devices::parse) spells it.
        device: String,
        /// What went wrong there.
        message: String,
    },
    /// The CUDA driver or NCCL refused a call.
    #[error("{device}: {message}")]
    #[non_exhaustive]
    Device {
        /// The device, as [`devices::parse`](crate::devices::parse) spells it.
        device: String,
        /// What was being done, and the driver's answer.
        message: String,
    },
    /// The call would have had to wait for itself.
    #[error("{0}")]
    Busy(String),
    /// Something other than a trainer wrote to the model's variables while a trainer was live.
    #[error(
        "the model's weights were changed outside the trainer, and no step since then was applied; \
         call `reload()` on the trainer to go on from the new weights"
    )]
    WeightsChanged,
    /// A checkpoint could not be written, or was refused.
    #[error("checkpoint {}: {reason}", path.display())]
    #[non_exhaustive]
    Checkpoint {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// Code that the crate called panicked.
    #[error("panicked: {0}")]
    Panic(String),
    /// An error of candle's.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(inner) => inner,
            other => Self::Wrapped(Box::new(other)),
        }
    }
}

impl From<runtime::Error> for Error {
    fn from(error: runtime::Error) -> Self {
        match error {
            runtime::Error::Invalid(message) => Self::Invalid(message),
            runtime::Error::Device { device, message } => Self::Device { device, message },
            runtime::Error::Candle(error) => Self::Candle(error),
        }
    }
}

/// What follows [`OUT_OF_MEMORY`], unless a trainer knows better.
const MEMORY_ADVICE: &str = "for the activations, use a smaller batch, `Recompute`, the trainer's `micro_batches`, or \
                             `set_shares` to give it fewer rows, and for the weights and the optimizer's state, \
                             `DataParallel::fully_sharded` and `offload`";
const OUT_OF_MEMORY: &str = "; the device is out of memory: ";

impl Error {
    /// The same error, as a failure of one replica.
    pub(crate) fn on_replica(self, index: usize, device: String) -> Self {
        if matches!(self, Self::Replica { .. }) {
            return self;
        }
        let mut message = self.to_string();
        if self.is_out_of_memory() {
            message = message + OUT_OF_MEMORY + MEMORY_ADVICE;
        }
        Self::Replica { index, device, message }
    }

    pub(crate) fn is_out_of_memory(&self) -> bool {
        runtime::is_out_of_memory(self)
    }

    /// If a replica ran out of memory, the same error with the `advice` for that rank in place of the usual one.
    pub(crate) fn with_memory_advice(mut self, advice: impl FnOnce(usize) -> String) -> Self {
        if let Self::Replica { index, message, .. } = &mut self
            && let Some(cause) = message.strip_suffix(MEMORY_ADVICE)
        {
            *message = cause.to_string() + &advice(*index);
        }
        self
    }
}

/// Returns an [`Error::Invalid`].
macro_rules! invalid {
    ($($text:tt)*) => { return Err($crate::Error::Invalid(format!($($text)*)).into()) };
}
pub(crate) use invalid;

/// Turns a panic in `work` into an error.
pub(crate) fn contain<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| Err(Error::Panic(text_of(&*payload))))
}

/// Calls a user's closure, and names its `setting` if that panics.
pub(crate) fn asking<T>(setting: &str, closure: impl FnOnce() -> T) -> Result<T> {
    contain(|| Ok(closure())).map_err(|error| Error::Invalid(format!("the closure of `{setting}` {error}")))
}

fn text_of(payload: &(dyn Any + Send)) -> String {
    let text = payload.downcast_ref::<&str>().copied();
    text.or(payload.downcast_ref::<String>().map(String::as_str)).unwrap_or("no message").to_string()
}

pub(crate) fn check_rate(what: &str, value: f64) -> Result<()> {
    if !value.is_finite() || value < 0.0 {
        invalid!("{what} is {value}: it must be finite and not negative");
    }
    Ok(())
}

pub(crate) fn check_fraction(what: &str, value: f64) -> Result<()> {
    if !(0.0..1.0).contains(&value) {
        invalid!("{what} is {value}: it must be at least 0 and below 1");
    }
    Ok(())
}
