//! A checkpoint that is being written while training goes on.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use runtime::warn;

use super::stored::Snapshot;
use crate::error::{Error, Result, contain};

/// How a write went: nothing while it runs, and then its outcome until someone takes that.
#[derive(Default)]
pub(super) struct Outcome {
    state: Mutex<Option<Result<()>>>,
    ended: Condvar,
}

impl Outcome {
    /// Waits for the write. Only the first to ask gets its error.
    pub fn take(&self) -> Result<()> {
        let mut state = self.state.lock();
        self.ended.wait_while(&mut state, |state| state.is_none());
        state.replace(Ok(())).unwrap_or(Ok(()))
    }
}

/// A save that runs in the background. It goes on if this is dropped: the trainer's next save or load then waits
/// for it and reports its error, and dropping the trainer waits for it too.
pub struct Saving(Arc<Outcome>);

impl Saving {
    pub(super) fn start(snapshot: Snapshot, path: PathBuf) -> Result<(Self, Underway)> {
        let outcome = Arc::new(Outcome::default());
        let shared = outcome.clone();
        let file = path.clone();
        let write = move || {
            let written = contain(|| snapshot.write(&file));
            *shared.state.lock() = Some(written);
            shared.ended.notify_all();
        };
        let thread = std::thread::Builder::new().name("checkpoint".into()).spawn(write);
        thread.map_err(|error| Error::Checkpoint {
            path,
            reason: format!("no thread could be started to write it ({error})"),
        })?;
        Ok((Self(outcome.clone()), Underway(outcome)))
    }

    pub(super) fn finished() -> Self {
        Self(Arc::new(Outcome { state: Mutex::new(Some(Ok(()))), ended: Condvar::new() }))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.0.state.lock().is_some()
    }

    /// Waits until the file is on disk.
    pub fn wait(self) -> Result<()> {
        self.0.take()
    }
}

impl std::fmt::Debug for Saving {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Saving").field("is_finished", &self.is_finished()).finish()
    }
}

/// The outcome of a save, unless an `earlier` one failed. That error then also says what this one has `done`.
pub(super) fn after_earlier<T>(earlier: Result<()>, outcome: Result<T>, done: &str) -> Result<T> {
    let (path, reason) = match earlier {
        Ok(()) => return outcome,
        Err(Error::Checkpoint { path, reason }) => (path, reason),
        Err(other) => return Err(other),
    };
    let this = outcome.map_or_else(|error| format!("failed too: {error}"), |_| done.into());
    Err(Error::Checkpoint {
        path,
        reason: format!("{reason}. That was an earlier save in the background, and this one {this}"),
    })
}

/// The trainer's own handle on its last save.
pub(super) struct Underway(pub Arc<Outcome>);

impl Drop for Underway {
    fn drop(&mut self) {
        if let Err(error) = self.0.take() {
            warn(&error.to_string());
        }
    }
}
