//! Speed-up against the number of devices: one panel for each workload.

use std::fmt::Write;

use anyhow::{Result, ensure};

use crate::{Report, Row};

const LINES: [(&str, &str); 5] =
    [("trainer", "#0072b2"), ("ddp", "#d55e00"), ("call", "#009e73"), ("drop-in", "#cc79a7"), ("torch-dp", "#666666")];
const PANEL: f64 = 280.0;
const SIDE: f64 = 220.0;

pub fn svg(reports: &[Report]) -> Result<String> {
    ensure!(!reports.is_empty(), "there is nothing to plot");
    let mut workloads: Vec<&str> = reports.iter().map(|report| report.workload.as_str()).collect();
    workloads.sort_unstable();
    workloads.dedup();
    let most = reports.iter().map(|report| report.devices).max().unwrap_or(1) as f64;
    let is_drawn = |row: &&Row| LINES.iter().any(|(method, _)| row.method == *method);
    let top = reports
        .iter()
        .flat_map(|report| &report.methods)
        .filter(is_drawn)
        .filter_map(|row| row.speed_up)
        .fold(most, f64::max)
        .ceil();
    let width = PANEL * workloads.len() as f64 + 20.0;

    let mut svg = String::new();
    writeln!(
        svg,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="330" font-family="sans-serif" font-size="12">"#
    )?;
    writeln!(svg, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
    writeln!(
        svg,
        r#"<text x="20" y="18">Speed-up over plain candle on one device, against the number of devices ({})</text>"#,
        reports[0].timing
    )?;
    for (panel, workload) in workloads.iter().enumerate() {
        let left = 45.0 + PANEL * panel as f64;
        let x = |devices: f64| left + SIDE * devices / most;
        let y = |speed_up: f64| 50.0 + SIDE * (1.0 - speed_up / top);
        writeln!(svg, r#"<text x="{left}" y="42" font-weight="bold">{workload}</text>"#)?;
        for tick in (0..=top as usize).step_by(2) {
            writeln!(
                svg,
                r##"<path d="M{left} {0:.1}h{SIDE}" stroke="#e4e4e4"/><text x="{1}" y="{0:.1}" dy="4">{tick}</text>"##,
                y(tick as f64),
                left - 18.0
            )?;
        }
        writeln!(
            svg,
            r##"<path d="M{left} {:.1}L{:.1} {:.1}" stroke="#aaaaaa" stroke-dasharray="4"/>"##,
            y(0.0),
            x(most),
            y(most)
        )?;
        let mut runs: Vec<&Report> = reports.iter().filter(|report| report.workload == *workload).collect();
        runs.sort_by_key(|report| report.devices);
        for run in &runs {
            writeln!(
                svg,
                r#"<text x="{:.1}" y="286" text-anchor="middle">{}</text>"#,
                x(run.devices as f64),
                run.devices
            )?;
        }
        for (method, colour) in LINES {
            let point = |run: &&Report| {
                Some((x(run.devices as f64), y(run.methods.iter().find(|row| row.method == method)?.speed_up?)))
            };
            let mut points = String::new();
            for (x, y) in runs.iter().filter_map(point) {
                write!(points, "{x:.1},{y:.1} ")?;
                writeln!(svg, r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}"/>"#)?;
            }
            writeln!(svg, r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>"#)?;
        }
    }
    for (index, (method, colour)) in LINES.iter().enumerate() {
        writeln!(svg, r#"<text x="{}" y="315" fill="{colour}" font-weight="bold">{method}</text>"#, 45 + 75 * index)?;
    }
    Ok(svg + "</svg>\n")
}
