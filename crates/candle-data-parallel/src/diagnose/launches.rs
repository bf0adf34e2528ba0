//! How fast threads can queue kernels. They share locks in the driver, which processes do not.

use candle_core::{DType, Device, Tensor};

use super::median_time;
use crate::devices;
use crate::error::Result;
use crate::group::DeviceGroup;

const LAUNCHES: usize = 500;

/// Small operations of candle's a second, each with its allocation and its free.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LaunchRates {
    /// On the primary's thread alone.
    pub one_thread: f64,
    /// On each thread, while all run.
    pub each_of_all: f64,
}

/// Times tiny operations on one thread, and on a thread for each device.
pub fn measure_launches(devices: &[Device]) -> Result<LaunchRates> {
    let group = DeviceGroup::new(devices::assign(devices.iter().cloned())?);
    let rate = |threads: usize| {
        let launch =
            |device: &Device| (0..LAUNCHES).try_fold(Tensor::zeros(1, DType::F32, device)?, |x, _| x + 1.0).map(drop);
        let jobs = || (0..threads).map(|rank| (rank, ())).collect();
        let run =
            || group.enter(|guard| guard.run(jobs(), |communicator, ()| Ok(launch(&communicator.device)?)).map(drop));
        median_time(&group.devices, run).map(|time| LAUNCHES as f64 / time.as_secs_f64())
    };
    Ok(LaunchRates { one_thread: rate(1)?, each_of_all: rate(group.devices.len())? })
}
