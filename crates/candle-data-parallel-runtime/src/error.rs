//! Errors and warnings.

/// The result of every call of this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An argument does not fit.
    #[error("{0}")]
    Invalid(String),
    /// The CUDA driver, NVRTC or NCCL refused a call.
    #[error("{device}: {message}")]
    Device {
        /// The device, as [`label`](crate::label) spells it.
        device: String,
        /// What was being done, and the driver's answer.
        message: String,
    },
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

/// Returns an [`Error::Invalid`], converted to the function's error type.
#[macro_export]
macro_rules! invalid {
    ($($text:tt)*) => { return Err($crate::Error::Invalid(format!($($text)*)).into()) };
}

/// Whether a device had no room. candle passes on the errors of the driver, cuBLAS and cuRAND only as text.
pub fn is_out_of_memory(error: &impl std::fmt::Display) -> bool {
    let message = error.to_string();
    ["OUT_OF_MEMORY", "ALLOC_FAILED", "ALLOCATION_FAILED"].iter().any(|code| message.contains(code))
}

/// Logs through `tracing`, or to standard error when nothing listens, so that no warning is lost.
pub fn warn(message: &str) {
    if tracing::dispatcher::get_default(|listener| listener.is::<tracing::subscriber::NoSubscriber>()) {
        use std::io::Write;
        // `eprintln!` would panic on a closed pipe.
        let _ = writeln!(std::io::stderr(), "candle-data-parallel: warning: {message}");
    } else {
        tracing::warn!(target: "candle_data_parallel", "{message}");
    }
}
