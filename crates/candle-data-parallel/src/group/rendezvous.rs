//! Where the replicas of one run hand each other values.
//!
//! No wait here can last for ever: it ends with an error when a replica fails, when the awaited
//! one has finished, or when every replica is waiting for something else.

use std::any::Any;
use std::collections::HashMap;
use std::sync::PoisonError;

// The standard library's, or the model checker's.
use super::sync::{Condvar, Mutex, MutexGuard};
use crate::error::{Result, invalid};

/// What a value is about, and which of its kind it is.
pub type Topic = (&'static str, usize);

#[derive(Clone, PartialEq)]
enum Status {
    Running,
    Waiting(Topic, Vec<usize>),
    Finished,
}

#[derive(Default)]
struct State {
    posts: HashMap<(Topic, usize), Box<dyn Any + Send>>,
    kept: Vec<Box<dyn Any + Send>>,
    status: Vec<Status>,
    has_failure: bool,
    /// Replicas whose wait ended because another one failed.
    interrupted: Vec<usize>,
}

pub struct Rendezvous {
    state: Mutex<State>,
    changed: Condvar,
}

impl State {
    fn missing(&self, topic: Topic, from: &[usize]) -> Option<usize> {
        from.iter().copied().find(|&rank| !self.posts.contains_key(&(topic, rank)))
    }

    fn can_go_on(&self, rank: usize) -> bool {
        match &self.status[rank] {
            Status::Running => true,
            Status::Waiting(topic, from) => self.missing(*topic, from).is_none(),
            Status::Finished => false,
        }
    }
}

impl Rendezvous {
    /// A rendezvous for `devices` replicas, of which `ranks` take part.
    pub fn new(devices: usize, ranks: &[usize]) -> Self {
        let status = (0..devices).map(|rank| if ranks.contains(&rank) { Status::Running } else { Status::Finished });
        Self { state: Mutex::new(State { status: status.collect(), ..State::default() }), changed: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn post(&self, topic: Topic, rank: usize, value: impl Any + Send) {
        let mut state = self.lock();
        state.posts.insert((topic, rank), Box::new(value));
        let completes = |status: &Status| matches!(status, Status::Waiting(awaited, from) if *awaited == topic && state.missing(topic, from).is_none());
        if state.status.iter().any(completes) {
            self.changed.notify_all();
        }
    }

    /// Waits until each of `from` has posted on `topic`, and gives their values in that order.
    pub fn collect<T: Any + Clone>(&self, topic: Topic, rank: usize, from: &[usize]) -> Result<Vec<T>> {
        let mut state = self.lock();
        state.status[rank] = Status::Waiting(topic, from.to_vec());
        let absent = loop {
            let Some(absent) = state.missing(topic, from) else { break None };
            let is_stuck = !(0..state.status.len()).any(|other| state.can_go_on(other));
            if state.has_failure || state.status[absent] == Status::Finished || is_stuck {
                break Some(absent);
            }
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        };
        state.status[rank] = Status::Running;
        match absent {
            Some(_) if state.has_failure => {
                state.interrupted.push(rank);
                invalid!("stopped, because another replica failed")
            }
            Some(absent) => invalid!(
                "replica {absent} never reached {}: every replica must run the same collectives and `SyncBatchNorm` layers in the same order",
                topic.0
            ),
            None => {}
        }
        match from.iter().map(|&rank| state.posts[&(topic, rank)].downcast_ref::<T>().cloned()).collect() {
            Some(values) => Ok(values),
            None => invalid!("the replicas disagree about {}", topic.0),
        }
    }

    /// Keeps a value alive with the rendezvous, which outlasts all queued work of the run.
    pub fn keep(&self, value: impl Any + Send) {
        self.lock().kept.push(Box::new(value));
    }

    /// Records that `rank` will post nothing more.
    pub fn leave(&self, rank: usize, failed: bool) {
        let mut state = self.lock();
        state.status[rank] = Status::Finished;
        state.has_failure |= failed;
        if state.status.iter().any(|status| matches!(status, Status::Waiting(..))) {
            self.changed.notify_all();
        }
    }

    /// Whether the replica's error only follows from another's.
    pub fn was_interrupted(&self, rank: usize) -> bool {
        self.lock().interrupted.contains(&rank)
    }

    /// The replicas that neither have finished nor wait for another.
    pub fn running(&self) -> Vec<usize> {
        let state = self.lock();
        (0..state.status.len()).filter(|&rank| state.status[rank] == Status::Running).collect()
    }
}
