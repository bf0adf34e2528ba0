//! Proves the engine on this machine's devices: links, transport, kernels, a training step, launches and scaling.

use std::process::ExitCode;

use anyhow::{Context, Result};
use candle_core::Device;
use candle_data_parallel::{Link, devices, diagnose};
use clap::Parser;
use common::cli;
use serde_json::{Value, json};

/// Checks that this machine's devices train correctly together, and how fast. A wrong result exits with 1.
#[derive(Parser)]
#[command(name = "doctor")]
struct Args {
    /// `auto`, `0,2`, `0-3`, `cuda:0,cuda:0` or `cpu,cpu`
    #[arg(long, default_value = "auto", value_name = "LIST")]
    devices: String,
    /// Prints one JSON object, and nothing else
    #[arg(long)]
    json: bool,
}

/// Collects the JSON, and meanwhile prints the text.
struct Report {
    json: Value,
    is_quiet: bool,
}

impl Report {
    fn say(&self, line: impl AsRef<str>) {
        if !self.is_quiet {
            println!("{}", line.as_ref());
        }
    }

    fn devices(&mut self, devices: &[Device]) -> Result<()> {
        self.say("devices");
        let mut entries = Vec::new();
        for (index, device) in devices.iter().enumerate() {
            let name = devices::name(device);
            let gib = |bytes: usize| bytes as f64 / f64::from(1 << 30);
            entries.push(if let Some(gpu) = diagnose::describe(device)? {
                self.say(format!("  {index} {name}  {}, {:.1} of {:.1} GiB free", gpu.product, gib(gpu.free_bytes), gib(gpu.total_bytes)));
                json!({"name": name, "product": gpu.product, "free_bytes": gpu.free_bytes, "total_bytes": gpu.total_bytes})
            } else {
                self.say(format!("  {index} {name}"));
                json!({"name": name})
            });
        }
        if devices[0].is_cpu() {
            self.say(if cfg!(feature = "cuda") {
                "  no GPU is in use; `nvidia-smi` lists the visible ones"
            } else {
                "  this build has no GPU support: add `--features cuda`"
            });
        }
        self.json["devices"] = entries.into();
        Ok(())
    }

    fn links(&mut self, devices: &[Device]) -> Result<bool> {
        let tests = diagnose::test_links(devices)?;
        let mut entries = Vec::new();
        self.say(if tests.is_empty() { "links: none to test" } else { "links" });
        for test in &tests {
            let route = match test.link {
                Link::Local => "same GPU",
                Link::Peer => "peer",
                Link::Corrupt => "host (the peer link corrupts data)",
                Link::Slow => "host (the peer link is slower)",
                _ => "host (no peer access)",
            };
            let bytes = if test.is_correct { "right" } else { "WRONG" };
            let speed = test.bytes_per_second / 1e9;
            self.say(format!("  {} -> {}  {bytes} bytes  {speed:>7.1} GB/s  {route}", test.from, test.to));
            entries.push(json!({"from": test.from, "to": test.to, "link": format!("{:?}", test.link), "correct": test.is_correct, "gb_per_second": speed}));
        }
        if tests.iter().any(|test| test.link == Link::Corrupt) {
            self.say(
                "  the engine avoids corrupt links; to use them, turn off PCIe ACS, or set the IOMMU to pass-through",
            );
        }
        self.json["links"] = entries.into();
        let (transport, reason) = diagnose::choose_transport(devices)?;
        self.say(format!("transport: {transport:?} ({reason})"));
        self.json["transport"] = json!({"name": format!("{transport:?}"), "reason": reason});
        Ok(tests.iter().all(|test| test.is_correct))
    }

    /// Checks one GPU of each kind.
    fn kernels(&mut self, devices: &[Device]) -> Result<bool> {
        let mut products = std::collections::BTreeSet::new();
        let mut entries = Vec::new();
        let mut is_correct = true;
        for device in devices {
            let Some(gpu) = diagnose::describe(device)?.filter(|gpu| products.insert(gpu.product.clone())) else {
                continue;
            };
            let checks = diagnose::check_kernels(device)?;
            let right = checks.iter().filter(|check| check.is_correct).count();
            self.say(format!("kernels on {}: {right} of {} families match the CPU", gpu.product, checks.len()));
            for check in checks {
                let name = format!("{:?}", check.kernels);
                if !check.is_correct {
                    let reason =
                        check.failure.clone().unwrap_or(format!("{:.1} times the error allowed", check.excess));
                    self.say(format!(
                        "  WRONG: {name} ({reason}); call `nn::Kernels::{name}.turn_off()` at the start of your program"
                    ));
                }
                is_correct &= check.is_correct;
                entries.push(json!({"product": gpu.product, "kernels": name, "correct": check.is_correct, "excess": check.excess, "failure": check.failure}));
            }
        }
        self.json["kernels"] = entries.into();
        Ok(is_correct)
    }

    fn launches(&mut self, devices: &[Device]) -> Result<()> {
        let rates = diagnose::measure_launches(devices)?;
        self.say(format!(
            "launches a second: {:.0} on one thread, and {:.0} on each of {} at once",
            rates.one_thread,
            rates.each_of_all,
            devices.len()
        ));
        self.json["launches_per_second"] = json!({"one_thread": rates.one_thread, "each_of_all": rates.each_of_all});
        Ok(())
    }

    fn training(&mut self, devices: &[Device]) -> Result<bool> {
        let check = diagnose::check_training(devices)?;
        let verdict = if check.is_correct { "right" } else { "WRONG" };
        self.say(format!(
            "training against one device: {verdict} (relative error {:.1e} in gradients, {:.1e} in weights)",
            check.gradient_error, check.weight_error
        ));
        self.json["training"] = json!({"correct": check.is_correct, "gradient_error": check.gradient_error, "weight_error": check.weight_error});
        Ok(check.is_correct)
    }

    fn scaling(&mut self, devices: &[Device]) -> Result<()> {
        let scaling = diagnose::measure_scaling(devices)?;
        let mut entries = Vec::new();
        self.say(format!(
            "scaling, on 4 layers of width {} with {} rows a device",
            scaling.width, scaling.rows_per_device
        ));
        for row in &scaling.rows {
            let ms = row.step.as_secs_f64() * 1e3;
            self.say(format!(
                "  {:>2} devices  {ms:>8.1} ms a step  {:>5.2} times the rows a second",
                row.devices, row.speed_up
            ));
            entries.push(json!({"devices": row.devices, "step_ms": ms, "speed_up": row.speed_up}));
        }
        if devices[0].is_cpu() {
            self.say("  one CPU replica already uses every core, so expect about 1");
        }
        self.json["scaling"] =
            json!({"width": scaling.width, "rows_per_device": scaling.rows_per_device, "rows": entries});
        Ok(())
    }

    fn examine(&mut self, list: &str) -> Result<bool> {
        let devices = devices::parse(list).context("--devices")?;
        self.devices(&devices)?;
        let is_correct = self.links(&devices)? & self.kernels(&devices)? & self.training(&devices)?;
        if is_correct {
            self.launches(&devices)?;
            self.scaling(&devices)?;
        }
        Ok(is_correct)
    }
}

fn main() -> ExitCode {
    let args = Args::parse();
    let mut report = Report { json: json!({}), is_quiet: args.json };
    let outcome = report.examine(&args.devices);
    report.json["ok"] = matches!(outcome, Ok(true)).into();
    match &outcome {
        Ok(true) => report.say("all results are right"),
        Ok(false) => report.say("a result is WRONG: do not train on these devices"),
        Err(error) => report.json["error"] = format!("{error:#}").into(),
    }
    if args.json {
        println!("{}", report.json);
    }
    cli::report(outcome.map(|is_correct| if is_correct { ExitCode::SUCCESS } else { ExitCode::FAILURE }))
}
