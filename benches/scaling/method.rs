//! What every way to train has in common.

use anyhow::Result;
use candle_data_parallel::Profile;
use candle_nn::{AdamW, Optimizer, ParamsAdamW, VarMap};

pub const MAX_NORM: f64 = 1.0;

pub trait Method {
    fn run(&mut self, steps: usize) -> Result<()>;

    /// Waits for every device.
    fn synchronize(&mut self) -> Result<()>;

    fn profile(&mut self) -> Result<Option<Profile>> {
        Ok(None)
    }
}

pub fn adamw(vars: &VarMap) -> candle_core::Result<AdamW> {
    AdamW::new(vars.all_vars(), ParamsAdamW::default())
}
