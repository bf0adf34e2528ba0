//! Keeps everyone off a tensor while a side stream is still filling it.
//!
//! No stream of candle's waits for such a tensor, so other work goes on. Each of candle's operations takes the lock
//! on its tensors' memory before it queues a kernel, so whoever does need the tensor waits there, on the host.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::mpsc;
use std::thread::JoinHandle;

use candle_core::{Storage, Tensor};
use parking_lot::RwLock;

use crate::kernel::lock_of;
use crate::{Error, Event, Result, bind};

/// A write lock that another thread can release.
struct Locked {
    lock: NonNull<RwLock<Storage>>,
    tensor: Tensor,
}

// SAFETY: the lock is `Sync`, lives as long as `tensor`, and does not record which thread took it.
unsafe impl Send for Locked {}

impl Drop for Locked {
    fn drop(&mut self) {
        // SAFETY: `lock_until` took this lock and forgot its guard, and `tensor` keeps it alive.
        unsafe { self.lock.as_ref().force_unlock_write() };
    }
}

/// A thread that releases locks, in the order in which they were taken.
pub struct Locks {
    queue: Option<mpsc::Sender<(Locked, Event)>>,
    thread: Option<JoinHandle<()>>,
}

impl Locks {
    /// Starts the thread.
    pub fn new() -> Result<Self> {
        let (queue, held) = mpsc::channel::<(Locked, Event)>();
        let release = move || {
            for (locked, event) in held {
                let _context = bind(locked.tensor.device());
                // A GPU that has died fills nothing more, and its next use reports that.
                let _ = event.sleep_until();
                drop(locked);
            }
        };
        let thread = std::thread::Builder::new().name("weight-locks".into()).spawn(release);
        let thread = thread.map_err(|error| Error::Invalid(format!("a thread could not be started: {error}")))?;
        Ok(Self { queue: Some(queue), thread: Some(thread) })
    }

    /// Locks the memory of `tensor` until `filled`, which has been recorded, has happened.
    pub fn lock_until(&self, tensor: &Tensor, filled: &Event) {
        let lock = lock_of(tensor);
        std::mem::forget(lock.write());
        let locked = Locked { lock: lock.into(), tensor: tensor.clone() };
        if let Some(queue) = &self.queue {
            // The thread ends only when the queue does.
            let _ = queue.send((locked, filled.clone()));
        }
    }
}

impl Drop for Locks {
    fn drop(&mut self) {
        self.queue = None;
        self.thread.take().map(JoinHandle::join);
    }
}
