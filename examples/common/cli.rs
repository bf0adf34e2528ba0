//! The flags, progress bar and error handling of every example.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use candle_core::Device;
use candle_data_parallel::devices;
use indicatif::{ProgressBar, ProgressStyle};

#[derive(clap::Args, Clone)]
pub struct Common {
    /// `auto`, `0,2`, `0-3`, `cuda:0,cuda:2` or `cpu,cpu`
    #[arg(long, default_value = "auto", value_name = "LIST")]
    pub devices: String,
    /// Seeds the weights, the data, and random draws on GPUs
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub seed: u64,
}

impl Common {
    /// Parses the list, and prints it.
    pub fn devices(&self) -> Result<Vec<Device>> {
        let devices = devices::parse(&self.devices).context("--devices")?;
        println!("devices: {}", names(&devices));
        Ok(devices)
    }
}

pub fn names(devices: &[Device]) -> String {
    devices.iter().map(devices::name).collect::<Vec<_>>().join(",")
}

/// Parses a count that cannot be zero.
pub fn positive(text: &str) -> Result<usize, String> {
    text.parse().ok().filter(|&count| count > 0).ok_or_else(|| "it must be a whole number above 0".into())
}

/// Parses a size from 1 to `MOST`, which is far above real use and below where arithmetic on it overflows.
pub fn up_to<const MOST: usize>(text: &str) -> Result<usize, String> {
    positive(text).and_then(|size| if size <= MOST { Ok(size) } else { Err(format!("the limit is {MOST}")) })
}

/// Prints an error on one line, with its causes.
pub fn report(outcome: Result<ExitCode>) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

/// The exit code of a program that stopped for Ctrl-C.
pub const INTERRUPTED: u8 = 130;

/// Makes Ctrl-C raise the returned flag. A second one ends the process at once.
pub fn catch_ctrl_c() -> Result<&'static AtomicBool> {
    static PRESSED: AtomicBool = AtomicBool::new(false);
    ctrlc::set_handler(|| {
        if PRESSED.swap(true, Ordering::SeqCst) {
            std::process::exit(INTERRUPTED.into());
        }
    })?;
    Ok(&PRESSED)
}

/// A bar on a terminal, and a line for each fifth of the way in a log.
pub struct Progress {
    bar: ProgressBar,
    label: String,
    len: usize,
}

impl Progress {
    pub fn new(label: impl Into<String>, len: usize) -> Self {
        let label = label.into();
        let style = ProgressStyle::with_template("{prefix} {bar:30} {pos}/{len} {msg}");
        let bar = ProgressBar::new(len as u64).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Self { bar: bar.with_prefix(label.clone()), label, len }
    }

    /// `status` is asked for only now and then, because reading a loss waits for the GPU.
    pub fn show(&self, done: usize, status: impl FnOnce() -> Result<String>) -> Result<()> {
        self.bar.set_position(done as u64);
        if std::io::stderr().is_terminal() && done.is_multiple_of(self.len.div_ceil(50).max(1)) {
            self.bar.set_message(status()?);
        } else if !std::io::stderr().is_terminal() && done.is_multiple_of(self.len.div_ceil(5).max(1)) {
            eprintln!("{} {done}/{} {}", self.label, self.len, status()?);
        }
        Ok(())
    }

    pub fn println(&self, line: &str) {
        self.bar.suspend(|| println!("{line}"));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
