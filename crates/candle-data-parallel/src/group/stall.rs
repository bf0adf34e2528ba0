//! Warns about replicas that run for too long.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use candle_core::Device;
use parking_lot::{Condvar, Mutex, MutexGuard};
use runtime::{label, warn};
use tracing::Dispatch;

use super::rendezvous::Rendezvous;

pub(super) const DEFAULT_LIMIT: Duration = Duration::from_secs(30);

struct Run {
    rendezvous: Arc<Rendezvous>,
    listener: Dispatch,
    started: Instant,
}

struct State {
    limit: Duration,
    /// A lone device gets a thread only if the user asks for warnings.
    is_wanted: bool,
    run: Option<Run>,
    thread: Option<JoinHandle<()>>,
    is_over: bool,
}

struct Shared {
    names: Vec<String>,
    state: Mutex<State>,
    changed: Condvar,
}

pub(crate) struct StallWatch(Arc<Shared>);

/// Ends the watch of one run when dropped.
pub(super) struct Watching<'a>(&'a Shared);

impl StallWatch {
    pub(super) fn new(devices: &[Device]) -> Self {
        let state =
            State { limit: DEFAULT_LIMIT, is_wanted: devices.len() > 1, run: None, thread: None, is_over: false };
        Self(Arc::new(Shared {
            names: devices.iter().map(label).collect(),
            state: Mutex::new(state),
            changed: Condvar::new(),
        }))
    }

    pub(super) fn limit(&self) -> Duration {
        self.0.state.lock().limit
    }

    pub fn set_limit(&self, limit: Duration) {
        let mut state = self.0.state.lock();
        (state.limit, state.is_wanted) = (limit, true);
        self.0.changed.notify_all();
    }

    pub(super) fn begin(&self, rendezvous: &Arc<Rendezvous>, listener: &Dispatch) -> Watching<'_> {
        let mut state = self.0.state.lock();
        if state.is_wanted && state.thread.is_none() {
            let shared = self.0.clone();
            // Without the thread, only the warning is lost.
            state.thread = std::thread::Builder::new().name("replica-watch".into()).spawn(move || shared.watch()).ok();
        }
        state.run = Some(Run { rendezvous: rendezvous.clone(), listener: listener.clone(), started: Instant::now() });
        Watching(&self.0)
    }
}

impl Shared {
    /// Polls, so that a call never pays for waking this thread.
    fn watch(&self) {
        let mut state = self.state.lock();
        while !state.is_over {
            let limit = state.limit;
            if let Some(run) = state.run.take_if(|run| run.started.elapsed() > limit) {
                let Run { rendezvous, listener, started } = run;
                let stalled = rendezvous.running();
                // The caller must be the last to hold the rendezvous, whose tensors belong to its stream.
                drop(rendezvous);
                MutexGuard::unlocked(&mut state, || self.report(&stalled, started.elapsed(), &listener));
                continue;
            }
            self.changed.wait_for(&mut state, (limit / 4).clamp(Duration::from_millis(1), Duration::from_secs(1)));
        }
    }

    fn report(&self, stalled: &[usize], elapsed: Duration, listener: &Dispatch) {
        for &rank in stalled {
            let message = format!(
                "replica {rank} on {} has been running for {elapsed:.1?} and may have stalled; `set_stall_warning` sets this time",
                self.names[rank]
            );
            tracing::dispatcher::with_default(listener, || warn(&message));
        }
    }
}

impl Drop for Watching<'_> {
    fn drop(&mut self) {
        self.0.state.lock().run = None;
    }
}

impl Drop for StallWatch {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.is_over = true;
        let thread = state.thread.take();
        drop(state);
        self.0.changed.notify_all();
        drop(thread.map(JoinHandle::join));
    }
}
