//! Brings one replica each weight that its layers ask for, ahead of time where its last run shows what comes next.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use layers::sharding::placeholder;
use parking_lot::Mutex;
use runtime::{Event, Stream};

use super::publish::Published;
use crate::error::{Error, Result, contain, invalid};

/// What a replica's placeholders ask for their values.
pub(crate) struct Gatherer {
    rank: usize,
    device: Device,
    /// `None` between runs.
    run: Mutex<Option<Run>>,
}

struct Run {
    published: Arc<Published>,
    rank: usize,
    device: Device,
    /// The flag that a damaged copy raises.
    mismatch: Tensor,
    /// The last run's weights in order, and the place in that of the next one to fetch.
    expected: Vec<usize>,
    next: usize,
    /// The elements that may be ahead.
    window: usize,
    ahead: VecDeque<Fetch>,
    /// A weight that stays for its next use.
    retained: Option<Fetch>,
    gathered: Vec<usize>,
}

/// A weight on its way. Once this has dropped, the main stream may use the values, or free them.
struct Fetch {
    weight: usize,
    values: Tensor,
    arrived: Event,
}

impl Drop for Fetch {
    fn drop(&mut self) {
        // Only a GPU that has died refuses, and its next use reports that.
        drop(Stream::main(self.values.device()).and_then(|main| main.wait(&self.arrived)));
    }
}

impl Gatherer {
    pub fn new(rank: usize, device: &Device) -> Self {
        Self { rank, device: device.clone(), run: Mutex::default() }
    }

    /// The whole of a weight, for later work on the main stream.
    pub fn gather(&self, weight: usize) -> Result<Tensor> {
        let _context = runtime::bind(&self.device);
        let Some(run) = &mut *self.run.lock() else {
            invalid!("a layer with a sharded weight ran after its call had ended: run it inside the closure")
        };
        let values = run.take(weight)?;
        run.retain_if_it_pays(weight, &values);
        run.fetch_ahead().map(|()| values)
    }

    /// Runs a trainer's `work`, in which layers can gather. A damaged copy raises `mismatch`, on the gathering stream.
    pub fn during<T>(
        &self,
        published: &Arc<Published>,
        mismatch: &Tensor,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let order = &published.orders[self.rank];
        *self.run.lock() = Some(Run {
            published: published.clone(),
            rank: self.rank,
            device: self.device.clone(),
            mismatch: mismatch.clone(),
            expected: order.lock().clone(),
            next: 0,
            window: if self.device.is_cuda() { published.window() } else { 0 },
            ahead: VecDeque::new(),
            retained: None,
            gathered: Vec::new(),
        });
        let outcome = contain(work);
        let gathered = self.run.lock().take().map(|run| run.gathered).unwrap_or_default();
        let value = outcome.map_err(|error| {
            placeholder::explain(&error.to_string(), published.weights.values()).map_or(error, Error::Invalid)
        })?;
        if !gathered.is_empty() {
            *order.lock() = gathered;
        }
        Ok(value)
    }

    /// As [`during`](Self::during), for a call. When it returns, the host knows of any damaged copy.
    pub fn during_call<T>(&self, published: &Arc<Published>, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mismatch = Tensor::zeros(1, DType::F64, &self.device)?;
        let value = self.during(published, &mismatch, work)?;
        published.report(&self.device, &[&mismatch], true).map(|()| value)
    }
}

impl Published {
    /// Lets the host know if any of these `flags` is raised when the main stream gets here: at once if it `waits`.
    pub fn report(&self, device: &Device, flags: &[&Tensor], waits: bool) -> Result<()> {
        if !self.is_checked {
            return Ok(());
        }
        let main = Stream::main(device)?;
        main.wait(&Stream::gathering(device)?.record()?)?;
        flags.iter().try_for_each(|flag| main.report_mismatch(flag))?;
        if waits {
            main.record()?.sleep_until()?;
        }
        Ok(())
    }
}

impl Run {
    fn fetch(&mut self, weight: usize) -> Result<Fetch> {
        if let Some(retained) = self.retained.take_if(|retained| retained.weight == weight) {
            return Ok(retained);
        }
        let values = self.published.room_for(weight, &self.device)?;
        let queued = self.published.fill(&values, weight, self.rank, &self.mismatch);
        let fetch = Fetch { weight, values, arrived: Stream::gathering(&self.device)?.record()? };
        queued.map(|()| fetch)
    }

    fn take(&mut self, weight: usize) -> Result<Tensor> {
        self.gathered.push(weight);
        if let Some(place) = self.ahead.iter().position(|fetch| fetch.weight == weight) {
            let values = self.ahead[place].values.clone();
            self.ahead.drain(..=place);
            return Ok(values);
        }
        // This run has gone another way than the last. It may rejoin it here.
        let mut places = (self.next..self.expected.len()).chain(0..self.next);
        if let Some(place) = places.find(|&place| self.expected[place] == weight) {
            self.ahead.clear();
            self.next = place + 1;
        }
        Ok(self.fetch(weight)?.values.clone())
    }

    /// A weight beyond the window's size cannot arrive in time. One such stays if it comes again before any other does,
    /// as an embedding that is tied to the head.
    fn retain_if_it_pays(&mut self, weight: usize, values: &Tensor) {
        if self.window == 0 || values.elem_count() <= self.window || self.retained.is_some() {
            return;
        }
        let mut seen: HashSet<usize> = self.ahead.iter().map(|fetch| fetch.weight).collect();
        let is_ahead = !seen.insert(weight);
        if !is_ahead && self.expected[self.next..].iter().find(|&&other| !seen.insert(other)) == Some(&weight) {
            self.retained = Some(Fetch { weight, values: values.clone(), arrived: Event::default() });
        }
    }

    fn fetch_ahead(&mut self) -> Result<()> {
        while self.ahead.iter().map(|fetch| fetch.values.elem_count()).sum::<usize>() < self.window
            && let Some(&weight) = self.expected.get(self.next)
        {
            let fetch = self.fetch(weight)?;
            self.ahead.push_back(fetch);
            self.next += 1;
        }
        Ok(())
    }
}
