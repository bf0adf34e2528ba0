//! Where each device's time goes.

use std::fmt;
use std::ops::Range;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use runtime::{Stream, Timestamp, label};
use tracing::span::EnteredSpan;

use super::DeviceGroup;
use crate::error::{Result, contain, invalid};

/// Opens a `tracing` span for a phase of one rank, or of all, and times it under a profile.
macro_rules! phase {
    ($group:expr, $name:literal) => {
        $group.time($name, $group.ranks(), tracing::info_span!($name))
    };
    ($group:expr, $name:literal, $rank:expr) => {
        $group.time($name, $rank..$rank + 1, tracing::info_span!($name, replica = $rank))
    };
}
pub(crate) use phase;

struct Interval {
    rank: usize,
    name: &'static str,
    start: Timestamp,
    end: Timestamp,
}

#[derive(Default)]
pub(crate) struct Profiler(Mutex<Option<Vec<Interval>>>);

pub(crate) struct Phase<'a> {
    profiler: &'a Profiler,
    name: &'static str,
    starts: Vec<(usize, Stream, Timestamp)>,
    _span: EnteredSpan,
}

impl DeviceGroup {
    pub fn time(&self, name: &'static str, ranks: Range<usize>, span: tracing::Span) -> Phase<'_> {
        let start = |rank: usize| {
            let stream = Stream::main(&self.devices[rank]).ok()?;
            stream.timestamp().ok().map(|start| (rank, stream, start))
        };
        let is_on = self.profiler.0.lock().is_some();
        let starts = if is_on { ranks.filter_map(start).collect() } else { Vec::new() };
        Phase { profiler: &self.profiler, name, starts, _span: span.entered() }
    }

    pub fn profile<T>(&self, work: impl FnOnce() -> T) -> Result<(T, Profile)> {
        /// Ends the recording, even if `work` panics.
        struct Recording<'a>(&'a Profiler);
        impl Drop for Recording<'_> {
            fn drop(&mut self) {
                *self.0.0.lock() = None;
            }
        }
        runtime::synchronize(&self.devices)?;
        match &mut *self.profiler.0.lock() {
            Some(_) => invalid!("`profile` is already running on this wrapper: let it end first"),
            idle => *idle = Some(Vec::new()),
        }
        let _recording = Recording(&self.profiler);
        let started = Instant::now();
        let value = contain(|| Ok(work()))?;
        let intervals = self.profiler.0.lock().take().unwrap_or_default();
        runtime::synchronize(&self.devices)?;
        let mut profile =
            Profile { total: started.elapsed(), devices: self.devices.iter().map(label).collect(), phases: Vec::new() };
        for Interval { rank, name, start, end } in intervals {
            let known = profile.phases.iter().position(|(known, _)| *known == name);
            let index = known.unwrap_or_else(|| {
                profile.phases.push((name, vec![Duration::ZERO; self.devices.len()]));
                profile.phases.len() - 1
            });
            profile.phases[index].1[rank] += Duration::from_secs_f64(end.seconds_since(&start)?.max(0.0));
        }
        Ok((value, profile))
    }
}

impl Drop for Phase<'_> {
    fn drop(&mut self) {
        for (rank, stream, start) in self.starts.drain(..) {
            if let (Ok(end), Some(intervals)) = (stream.timestamp(), &mut *self.profiler.0.lock()) {
                intervals.push(Interval { rank, name: self.name, start, end });
            }
        }
    }
}

/// The time that each replica's device spent in each phase, from
/// [`DataParallel::profile`](crate::DataParallel::profile). `Display` prints it as a table.
///
/// On a GPU the times are the GPU's own, so they include waiting for other GPUs and for the host.
#[derive(Clone, Debug)]
pub struct Profile {
    total: Duration,
    devices: Vec<String>,
    phases: Vec<(&'static str, Vec<Duration>)>,
}

impl Profile {
    /// The wall time of the profiled work.
    pub fn total(&self) -> Duration {
        self.total
    }

    /// Each phase that ran, with its time on each replica.
    pub fn phases(&self) -> impl Iterator<Item = (&'static str, &[Duration])> {
        self.phases.iter().map(|(name, times)| (*name, times.as_slice()))
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<10}", "ms")?;
        self.phases.iter().try_for_each(|(name, _)| write!(f, "{name:>10}"))?;
        write!(f, "{:>10}", "other")?;
        for (rank, device) in self.devices.iter().enumerate() {
            write!(f, "\n{rank:<2} {device:<7}")?;
            let times = self.phases.iter().map(|(_, times)| times[rank]);
            let other = self.total.saturating_sub(times.clone().sum());
            times.chain([other]).try_for_each(|time| write!(f, "{:>10.2}", time.as_secs_f64() * 1e3))?;
        }
        Ok(())
    }
}
