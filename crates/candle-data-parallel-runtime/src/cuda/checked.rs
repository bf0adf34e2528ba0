//! Peer copies that carry checksums, and the host's knowledge of those that failed.
//!
//! The sender works out digests of what it sends, and the receiver compares them with what arrived. They pass
//! through pinned host memory, and not over the link that is in doubt.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

use super::driver::Span;
use super::kernels::Digesting;
use super::pinned::Pinned;
use super::{Event, Gpu, Stream};
use crate::Result;
use crate::kernel::blocks_in;

static LOSSES: AtomicUsize = AtomicUsize::new(0);

/// Comparisons whose outcome the host has yet to read.
pub(super) struct Verdict {
    /// The first `f64` of each is not 0 after a mismatch.
    flags: Vec<Pinned>,
    known: Event,
    /// Where they were queued, if the copies' user relies on the host to stop it from going on with wrong values.
    awaited_on: Option<Queue>,
}

/// A thread and a stream. What the one queues on the other ends in that order.
type Queue = (ThreadId, usize);

/// One GPU's, oldest first.
pub(super) type Verdicts = Mutex<Vec<Verdict>>;

/// How many mismatches this process has found. After the first, no peer link is used.
pub fn losses() -> usize {
    LOSSES.load(Ordering::SeqCst)
}

impl Stream {
    pub fn with_checks_on(&self, checks: &Self) -> Self {
        let mut stream = self.clone();
        stream.checks = Some(checks.clone().into());
        stream
    }

    pub(super) fn copy_checked(&self, to: Span, from: Span, ready: Option<&Event>) -> Result<()> {
        let flag = self.gpu.pinned.lock().take(self.gpu, size_of::<u64>() * (1 + blocks_in(to.len())))?;
        // SAFETY: no stream is using the block, which is aligned for any number.
        unsafe { flag.pointer().cast::<f64>().write(0.0) };
        let digests = flag.address() + size_of::<f64>() as u64;
        let from = Span { element_bytes: to.element_bytes, ..from };
        let sender = from.gpu.sending_stream()?;
        ready.into_iter().try_for_each(|ready| sender.wait(ready).and(self.wait(ready)))?;
        // SAFETY: the block has the flag and a digest for each block of the span, and is never freed.
        unsafe { sender.digest_spans(&[(from, digests)], flag.address(), Digesting::Record)? };
        self.copy_from_peer(to, from)?;
        if let Some(checks) = &self.checks {
            checks.wait(&self.record(false)?)?;
        }
        let checks = self.checks.as_deref().unwrap_or(self);
        checks.wait(&sender.record(false)?)?;
        // SAFETY: as above.
        unsafe { checks.digest_spans(&[(to, digests)], flag.address(), Digesting::Compare)? };
        checks.await_verdict(flag)
    }

    /// Only a queue's last event is kept: GPUs may idle while the host asks about events, and a call has thousands.
    fn await_verdict(&self, flag: Pinned) -> Result<()> {
        let known = self.record(false)?;
        let awaited_on = Some((thread::current().id(), self.raw() as usize));
        let mut verdicts = self.gpu.verdicts.lock();
        match verdicts.iter_mut().find(|verdict| verdict.awaited_on == awaited_on) {
            Some(verdict) => {
                verdict.flags.push(flag);
                verdict.known = known;
            }
            None => verdicts.push(Verdict { flags: vec![flag], known, awaited_on }),
        }
        Ok(())
    }

    /// Tells the host, when this stream gets here, if the `f64` of `mismatch` is not 0.
    pub fn report_mismatch(&self, mismatch: &candle_core::Tensor) -> Result<()> {
        let from = self.local_span(mismatch)?;
        let flag = self.gpu.pinned.lock().take(self.gpu, from.bytes)?;
        self.write_pinned(flag.address(), from.address, from.bytes)?;
        self.gpu.verdicts.lock().push(Verdict { flags: vec![flag], known: self.record(false)?, awaited_on: None });
        Ok(())
    }
}

impl Gpu {
    /// Counts the mismatches among the copies to this GPU that have ended, after waiting for the awaited ones.
    pub fn read_verdicts(&self) -> Result<()> {
        // The lock is held throughout, so that another thread cannot pass while this one has taken its verdict.
        let mut verdicts = self.verdicts.lock();
        for verdict in std::mem::take(&mut *verdicts) {
            if verdict.awaited_on.is_some() {
                verdict.known.sleep_until()?;
            } else if !verdict.known.has_happened()? {
                verdicts.push(verdict);
                continue;
            }
            for flag in verdict.flags {
                // SAFETY: the stream has finished with the block, which is aligned for any number.
                if unsafe { flag.pointer().cast::<f64>().read() } != 0.0 {
                    LOSSES.fetch_add(1, Ordering::SeqCst);
                }
                self.pinned.lock().give_back_idle(flag);
            }
        }
        Ok(())
    }
}
