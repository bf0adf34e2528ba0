//! Checks that a machine's devices work together: what the `doctor` example prints.
//!
//! ```
//! use candle_data_parallel::{devices, diagnose};
//!
//! let devices = devices::cpu(2);
//! assert!(diagnose::test_links(&devices)?.iter().all(|link| link.is_correct));
//! assert!(diagnose::check_training(&devices)?.is_correct);
//! # Ok::<(), candle_data_parallel::Error>(())
//! ```

mod links;
mod training;

use std::time::{Duration, Instant};

use candle_core::Device;

pub use self::links::{CollectiveTimes, LinkTest, test_links, time_collectives};
pub use self::training::{Scaling, ScalingRow, TrainingCheck, check_training, measure_scaling};
use crate::error::Result;
use crate::{Transport, devices};

/// A GPU and its memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuInfo {
    /// The product's name.
    pub product: String,
    /// The memory that no process is using, in bytes.
    pub free_bytes: usize,
    /// All of its memory, in bytes.
    pub total_bytes: usize,
}

/// What the driver says of a device; `None` for the CPU.
pub fn describe(device: &Device) -> Result<Option<GpuInfo>> {
    Ok(runtime::describe(device)?.map(|(product, free_bytes, total_bytes)| GpuInfo {
        product,
        free_bytes,
        total_bytes,
    }))
}

/// The transport that a wrapper on these devices uses by default, and why.
pub fn choose_transport(devices: &[Device]) -> Result<(Transport, String)> {
    Transport::Auto.resolve(&devices::assign(devices.iter().cloned())?)
}

/// The median time of `work` until every device is done, after a run to warm up.
fn median_time(devices: &[Device], mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
    let mut timed = || {
        let start = Instant::now();
        work()?;
        runtime::synchronize(devices)?;
        Ok::<_, crate::Error>(start.elapsed())
    };
    timed()?;
    let mut times = [timed()?, timed()?, timed()?];
    times.sort();
    Ok(times[1])
}
