//! Lists of devices. The first is the *primary*: the model lives there, and outputs arrive there.
//!
//! ```
//! use candle_data_parallel::devices;
//!
//! assert_eq!(devices::parse("CPU, cpu")?.len(), 2);
//! assert!(!devices::all()?.is_empty());
//! # Ok::<(), candle_data_parallel::Error>(())
//! ```

use std::collections::HashMap;

use candle_core::Device;
pub use runtime::MAX_DEVICES;
use runtime::label;

use crate::error::{Result, invalid};

const MOST_CPU_REPLICAS: usize = 8;

/// Every visible GPU, as the same handles on every call. With no GPU, or without the `cuda`
/// feature, one CPU replica for each core, 8 at most.
pub fn all() -> Result<Vec<Device>> {
    match runtime::gpu_count()? {
        0 => Ok(cpu(cores().min(MOST_CPU_REPLICAS))),
        count => (0..count).map(|ordinal| Ok(runtime::handle(ordinal, 0)?)).collect(),
    }
}

/// `n` CPU replicas: the same engine, on threads. A wrapper takes [`MAX_DEVICES`] at most, and refuses
/// more. The list is cut off at 65,536 entries, so an absurd `n` gets that refusal too.
pub fn cpu(n: usize) -> Vec<Device> {
    vec![Device::Cpu; n.min(1 << 16)]
}

/// Reads `auto`, `0,2`, `0-3`, `cuda:0,cuda:2` or `cpu,cpu`, in any letter case and spacing.
pub fn parse(list: &str) -> Result<Vec<Device>> {
    const FORMS: &str = "write `auto`, `0,2`, `0-3`, `cuda:0,cuda:2` or `cpu,cpu`";
    let text = list.to_lowercase();
    if text.trim() == "auto" {
        return all();
    }
    let ordinal = |text: &str| {
        let text = text.trim();
        let number = text.strip_prefix("cuda").map_or(Some(text), |rest| rest.trim_start().strip_prefix(':'))?;
        number.trim().parse::<usize>().ok()
    };
    let mut entries: Vec<Option<usize>> = Vec::new();
    for entry in text.split(',').map(str::trim) {
        let (first, last) = entry.split_once('-').unwrap_or((entry, entry));
        match (ordinal(first), ordinal(last)) {
            _ if entry == "cpu" => entries.push(None),
            (Some(first), Some(last)) if first <= last => {
                entries.extend((first..=last).take(MAX_DEVICES + 1).map(Some))
            }
            _ => invalid!("cannot read `{entry}` in the device list `{list}`: {FORMS}"),
        }
        check_count(entries.len())?;
    }
    if entries.iter().any(Option::is_some) && entries.contains(&None) {
        invalid!("the device list `{list}` mixes the CPU and GPUs: name only GPUs, or only `cpu`");
    }
    entries.into_iter().map(|entry| entry.map_or(Ok(Device::Cpu), |ordinal| Ok(runtime::handle(ordinal, 0)?))).collect()
}

/// A device as [`parse`] spells it: `cpu` or `cuda:1`.
pub fn name(device: &Device) -> String {
    label(device)
}

pub(crate) fn cores() -> usize {
    candle_core::utils::get_num_threads()
}

fn check_count(count: usize) -> Result<()> {
    match count {
        0 => invalid!("`devices` is empty: pass at least one device, such as `devices::all()?`"),
        1..=MAX_DEVICES => Ok(()),
        _ => invalid!("`devices` names more than {MAX_DEVICES} devices, which is the limit: pass fewer"),
    }
}

/// Checks a list, and gives every replica after the first a handle of the crate's own.
pub(crate) fn assign(devices: impl IntoIterator<Item = Device>) -> Result<Vec<Device>> {
    let mut devices: Vec<Device> = devices.into_iter().take(MAX_DEVICES + 1).collect();
    check_count(devices.len())?;
    let primary = devices[0].clone();
    // The primary may be any handle of its GPU, the crate's first included.
    let mut taken: HashMap<usize, usize> = HashMap::new();
    for (index, device) in devices.iter_mut().enumerate() {
        if device.is_metal() {
            invalid!("`devices[{index}]` is {}, which is not supported: use CUDA GPUs or CPU replicas", label(device));
        }
        if device.is_cpu() != primary.is_cpu() {
            let first = label(&primary);
            let other = label(device);
            invalid!("`devices` mixes {first} and {other} (at index {index}): pass only GPUs, or only CPU replicas");
        }
        let Some(ordinal) = runtime::ordinal(device) else { continue };
        let nth = taken.entry(ordinal).or_default();
        if index > 0 {
            *nth += usize::from(runtime::handle(ordinal, *nth)?.same_device(&primary));
            *device = runtime::handle(ordinal, *nth)?;
        }
        *nth += 1;
    }
    Ok(devices)
}
