//! Weak scaling of every method on one workload. `docs/performance.md` has the method and the figures.

mod bert;
mod collectives;
mod ddp;
mod method;
mod methods;
mod on_candle;
mod plot;
mod torch_dp;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_data_parallel::{Transport, devices, nn};
use clap::{Parser, ValueEnum};
use common::cli::{self, positive};
use common::simulator;
use serde::{Deserialize, Serialize};

use crate::method::Method;
use crate::methods::{Kind, Setup};
use crate::workload::{Name, Variation, Workload};

#[derive(Clone, Copy, ValueEnum)]
enum Route {
    Peer,
    Host,
    Nccl,
}

/// Times training steps, with the methods interleaved, and prints each one's median.
#[derive(Parser)]
struct Args {
    #[arg(long, value_enum, default_value = "mlp")]
    workload: Name,
    #[command(flatten)]
    variation: Variation,
    /// Kernels to turn off, such as `norm,softmax`, or `all`
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    without: Vec<String>,
    #[arg(long, default_value = "auto")]
    devices: String,
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = "single,torch-dp,ddp,drop-in,call,trainer,trainer-one"
    )]
    methods: Vec<Kind>,
    /// The transport of this crate's methods; `peer` is the default of a build without the `nccl` feature
    #[arg(long, value_enum, default_value = "peer")]
    transport: Route,
    /// Rows for each device, in proportion
    #[arg(long, value_delimiter = ',')]
    shares: Vec<f64>,
    /// Timings of each method
    #[arg(long, default_value_t = 5, value_parser = positive)]
    samples: usize,
    /// Steps in a timing; `diloco` always takes a whole round
    #[arg(long, default_value_t = 4, value_parser = positive)]
    steps: usize,
    /// Prints where the time of this crate's methods goes, in wall time
    #[arg(long)]
    profile: bool,
    #[arg(long)]
    json: bool,
    /// Runs nothing: prints an SVG plot of the `--json` lines in this file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Serialize, Deserialize)]
struct Report {
    workload: String,
    devices: usize,
    /// `measured`, or `modelled` on the simulator.
    timing: String,
    /// The simulator's settings.
    settings: Vec<String>,
    transport: String,
    baselines_use_nccl: bool,
    methods: Vec<Row>,
    /// The trainer's step on one device over its step on all.
    efficiency: Option<f64>,
}

#[derive(Serialize, Deserialize)]
struct Row {
    method: String,
    median_ms: f64,
    min_ms: f64,
    max_ms: f64,
    rows_per_second: f64,
    tokens_per_second: Option<f64>,
    speed_up: Option<f64>,
    /// From the simulator: the most that any GPU held, the host's waits in a step that starts idle, and a step's
    /// driver calls for each GPU.
    peak_mib: Option<f64>,
    host_waits: Option<f64>,
    driver_calls: Option<f64>,
}

struct Entry {
    kind: Kind,
    method: Box<dyn Method>,
    peak: Option<f64>,
    waits: Option<f64>,
    calls: Option<f64>,
    times: Vec<f64>,
}

fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_string()).unwrap_or_default()
}

/// Builds a method and warms it up, and reads the simulator's counters on the way.
fn prepare(kind: Kind, setup: &Setup) -> Result<Entry> {
    let gpus: std::collections::BTreeSet<usize> =
        setup.devices.iter().filter_map(|device| devices::name(device).strip_prefix("cuda:")?.parse().ok()).collect();
    let read = |name| gpus.iter().filter_map(|&gpu| simulator::counter(name, gpu)).collect::<Vec<_>>();
    let others = read("memory");
    let mut method = kind.build(setup)?;
    method.run(2)?;
    method.synchronize()?;
    read("peak_memory");
    let calls_before = simulator::counter("calls", 0);
    let waits_before = read("host_waits");
    method.run(1)?;
    let waits = read("host_waits").iter().zip(&waits_before).map(|(after, before)| after - before).reduce(|a, b| a + b);
    method.synchronize()?;
    let calls = simulator::counter("calls", 0).zip(calls_before).filter(|_| !gpus.is_empty());
    let calls = calls.map(|(after, before)| (after - before) / kind.devices(setup).len() as f64);
    let peak = read("peak_memory")
        .iter()
        .zip(&others)
        .map(|(peak, others)| (peak - others) / f64::from(1 << 20))
        .reduce(f64::max);
    Ok(Entry { kind, method, peak, waits, calls, times: Vec::new() })
}

fn measure(args: &Args) -> Result<Report> {
    let devices = devices::parse(&args.devices)?;
    let dilation = simulator::dilation().filter(|_| devices[0].is_cuda());
    ensure!(
        devices[0].is_cpu() || dilation.is_some() || !simulator::is_present(),
        "on the simulator, set GPUSIM_TIMING=20 (80 for lstm)"
    );
    for name in &args.without {
        let is_named = |kernels: &&nn::Kernels| name == "all" || format!("{kernels:?}").eq_ignore_ascii_case(name);
        let named: Vec<_> = nn::Kernels::ALL.iter().filter(is_named).collect();
        ensure!(!named.is_empty(), "--without has `{name}`, which is none of {:?}", nn::Kernels::ALL);
        named.into_iter().for_each(|kernels| kernels.turn_off());
    }
    let transport = match args.transport {
        Route::Peer => Transport::Peer,
        Route::Host => Transport::Host,
        Route::Nccl => Transport::Nccl,
    };
    let setup = Setup {
        workload: Workload::new(args.workload, devices[0].is_cuda(), &args.variation),
        devices,
        transport,
        shares: args.shares.clone(),
    };
    let mut entries = args.methods.iter().map(|&kind| prepare(kind, &setup)).collect::<Result<Vec<_>>>()?;
    for _ in 0..args.samples {
        for entry in &mut entries {
            let steps = entry.kind.steps_in_a_timing(args.steps);
            let start = Instant::now();
            entry.method.run(steps)?;
            entry.method.synchronize()?;
            entry.times.push(start.elapsed().as_secs_f64() * 1e3 / steps as f64 / dilation.unwrap_or(1.0));
        }
    }
    let mut methods = Vec::new();
    for Entry { kind, mut method, peak, waits, calls, mut times } in entries {
        if let Some(profile) = args.profile.then(|| method.profile()).transpose()?.flatten() {
            eprintln!("{}, one step:\n{profile}", name_of(kind));
        }
        times.sort_by(f64::total_cmp);
        let median_ms = (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2.0;
        let rows_per_second = (kind.devices(&setup).len() * setup.workload.rows) as f64 * 1e3 / median_ms;
        let min_ms = times[0];
        let max_ms = times[times.len() - 1];
        methods.push(Row {
            method: name_of(kind),
            median_ms,
            min_ms,
            max_ms,
            rows_per_second,
            tokens_per_second: setup.workload.tokens_in_a_row().map(|tokens| tokens as f64 * rows_per_second),
            speed_up: None,
            peak_mib: peak,
            host_waits: waits,
            driver_calls: calls,
        });
    }
    let find = |kind| methods.iter().find(|row| row.method == name_of(kind));
    let efficiency = find(Kind::TrainerOne).zip(find(Kind::Trainer)).map(|(one, all)| one.median_ms / all.median_ms);
    let single = find(Kind::Single).map(|row| row.rows_per_second);
    methods.iter_mut().for_each(|row| row.speed_up = single.map(|single| row.rows_per_second / single));
    let mut settings: Vec<_> = std::env::vars()
        .filter(|(name, _)| name.starts_with("GPUSIM_") && dilation.is_some())
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    settings.sort();
    Ok(Report {
        workload: name_of(args.workload),
        devices: setup.devices.len(),
        timing: if dilation.is_some() { "modelled" } else { "measured" }.into(),
        settings,
        transport: name_of(args.transport),
        baselines_use_nccl: collectives::has_nccl(&setup.devices),
        methods,
        efficiency,
    })
}

fn print(report: &Report) {
    let optional = |value: Option<f64>, digits: usize| value.map_or("-".into(), |value| format!("{value:.digits$}"));
    println!("{} on {} devices, {} {}", report.workload, report.devices, report.timing, report.settings.join(" "));
    println!(
        "{:<15}{:>10}{:>20}{:>10}{:>11}{:>10}{:>10}{:>7}{:>7}",
        "method", "ms a step", "range", "rows/s", "tokens/s", "speed-up", "peak MiB", "waits", "calls"
    );
    for row in &report.methods {
        let range = format!("{:.1} to {:.1}", row.min_ms, row.max_ms);
        let speed_up = optional(row.speed_up, 2);
        let peak = optional(row.peak_mib, 0);
        let waits = optional(row.host_waits, 0);
        let calls = optional(row.driver_calls, 0);
        let tokens = optional(row.tokens_per_second, 0);
        println!(
            "{:<15}{:>10.2}{range:>20}{:>10.0}{tokens:>11}{speed_up:>10}{peak:>10}{waits:>7}{calls:>7}",
            row.method, row.median_ms, row.rows_per_second
        );
    }
    report.efficiency.iter().for_each(|efficiency| println!("the trainer's efficiency: {:.0}%", efficiency * 100.0));
    if !report.baselines_use_nccl {
        println!("ddp and torch-dp use plain copies here; on distinct GPUs, `--features nccl` gives them NCCL");
    }
}

fn run(args: &Args) -> Result<ExitCode> {
    match &args.plot {
        Some(path) => print!(
            "{}",
            plot::svg(
                &std::fs::read_to_string(path)?.lines().map(serde_json::from_str).collect::<Result<Vec<_>, _>>()?
            )?
        ),
        None if args.json => println!("{}", serde_json::to_string(&measure(args)?)?),
        None => print(&measure(args)?),
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    // A method idles while the others are timed, and would lose the memory that a real loop keeps.
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, -1);
    cli::report(run(&Args::parse()))
}
