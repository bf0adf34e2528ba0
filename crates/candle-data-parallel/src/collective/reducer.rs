//! One member's side of a reduction: it packs gradients into buckets as backward produces them, and
//! hands each full bucket to a [`Collective`].

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{DType, Tensor};
use runtime::{Event, Stream, empty, flat};

use super::{Buckets, Collective, Member, Offer, Plan, part};
use crate::candle_internals::memory_of;
use crate::error::{Result, invalid};
use crate::group::Communicator;

/// How buckets travel.
#[derive(Clone)]
pub struct Wire {
    pub collective: Arc<dyn Collective>,
    /// The type of their values on the way, if not their own.
    pub dtype: Option<DType>,
    /// Whether they are padded with zeros, so that all parts are equally long.
    pub is_padded: bool,
}

/// The terms whose sum is a member's part of a bucket. They are valid on `stream`, until the next arrive.
pub struct Arrived {
    pub bucket: usize,
    pub terms: Vec<Tensor>,
    pub stream: Stream,
}

pub struct Reducer {
    pub communicator: Communicator,
    pub plan: Plan,
    pub reducing: Stream,
    main: Stream,
    gathering: Stream,
    buckets: Arc<Buckets>,
    wire: Wire,
    buffers: Vec<Option<Tensor>>,
    inboxes: HashMap<DType, Tensor>,
    /// Whether this member announced a gradient for each item.
    is_announced: Vec<bool>,
    /// Whether it has put one.
    pub is_given: Vec<bool>,
    /// For each bucket, the number of segments that this member has yet to put.
    missing: Vec<usize>,
    /// How many buckets of the plan's order have been launched.
    launched: usize,
    /// A launched bucket that has not been handed out, and the point at which its terms have arrived.
    deferred: Option<(Arrived, Event)>,
}

impl Reducer {
    /// `items` are those that this member is going to [`put`](Self::put).
    pub fn new(
        communicator: Communicator,
        buckets: Arc<Buckets>,
        plan: Plan,
        items: &[usize],
        wire: Wire,
    ) -> Result<Self> {
        let mut is_announced = vec![false; buckets.places.len()];
        let mut missing = vec![0; buckets.list.len()];
        for &item in items {
            is_announced[item] = true;
            buckets.places[item].iter().for_each(|&(bucket, _)| missing[bucket] += 1);
        }
        let owners = communicator.members.len();
        let mut longest_part: HashMap<DType, usize> = HashMap::new();
        for bucket in plan.order.iter().map(|&index| &buckets.list[index]) {
            let len = longest_part.entry(wire.dtype.unwrap_or(bucket.dtype)).or_default();
            *len = bucket.part_len(owners).max(*len);
        }
        let mut inboxes = HashMap::new();
        for (dtype, len) in longest_part {
            let inbox = empty(len * (owners - 1), dtype, &communicator.device)?;
            communicator.keep_alive(inbox.clone());
            inboxes.insert(dtype, inbox);
        }
        Ok(Self {
            reducing: Stream::reducing(&communicator.device)?,
            main: Stream::main(&communicator.device)?,
            gathering: Stream::gathering(&communicator.device)?,
            buffers: vec![None; buckets.list.len()],
            is_given: vec![false; is_announced.len()],
            launched: 0,
            deferred: None,
            communicator,
            plan,
            buckets,
            wire,
            inboxes,
            is_announced,
            missing,
        })
    }

    fn padded(&self, len: usize) -> usize {
        if self.wire.is_padded { len.next_multiple_of(self.communicator.members.len()) } else { len }
    }

    /// This member's copy of a bucket, padding included.
    pub fn buffer(&mut self, index: usize) -> Result<Tensor> {
        if let Some(buffer) = &self.buffers[index] {
            return Ok(buffer.clone());
        }
        let bucket = &self.buckets.list[index];
        let buffer =
            empty(self.padded(bucket.len), self.wire.dtype.unwrap_or(bucket.dtype), &self.communicator.device)?;
        self.main.zero(&buffer.narrow(0, bucket.len, buffer.elem_count() - bucket.len)?)?;
        for segment in bucket.segments.iter().filter(|segment| !self.is_announced[segment.item]) {
            self.main.zero(&segment.within(&buffer)?)?;
        }
        Ok(self.buffers[index].insert(buffer).clone())
    }

    /// The part of a bucket that this member owns.
    pub fn own_part(&mut self, index: usize) -> Result<Tensor> {
        part(&self.buffer(index)?, self.communicator.position(), self.communicator.members.len())
    }

    /// Takes over an item's gradient, whose memory may be overwritten. `None` counts as zeros.
    pub fn put(&mut self, item: usize, gradient: Option<&Tensor>) -> Result<()> {
        let gradient = gradient.map(flat).transpose()?;
        self.is_given[item] = gradient.is_some();
        let buckets = self.buckets.clone();
        for &(index, segment) in &buckets.places[item] {
            let bucket = &buckets.list[index];
            let segment = &bucket.segments[segment];
            let values = gradient.as_ref().map(|all| all.narrow(0, segment.elements.start, segment.elements.len()));
            let fills_buffer = segment.elements.len() == self.padded(bucket.len);
            match values.transpose()? {
                Some(values) if fills_buffer && values.dtype() == self.wire.dtype.unwrap_or(bucket.dtype) => {
                    self.buffers[index] = Some(values)
                }
                values => {
                    let place = segment.within(&self.buffer(index)?)?;
                    values.map_or_else(|| self.main.zero(&place), |values| self.main.convert(&place, &values, None))?
                }
            }
            self.missing[index] -= 1;
        }
        Ok(())
    }

    /// The next bucket of the plan, if this member has filled it.
    fn full_bucket(&self) -> Option<usize> {
        self.plan.order.get(self.launched).copied().filter(|&index| self.missing[index] == 0)
    }

    /// Launches the next bucket if it is full, and hands out terms to sum.
    ///
    /// A bucket that `may_defer` is handed out only when the one after it is full, and on the main
    /// stream. Its terms have arrived by then, and no side stream competes with backward for the GPU.
    pub fn next(&mut self, may_defer: impl Fn(usize) -> bool) -> Result<Option<Arrived>> {
        let next_is_full = self.full_bucket().is_some();
        if let Some((arrived, event)) = self.deferred.take_if(|(arrived, _)| next_is_full || !may_defer(arrived.bucket))
        {
            self.main.wait(&event)?;
            return Ok(Some(Arrived { stream: self.main.clone(), ..arrived }));
        }
        let Some(bucket) = self.full_bucket() else { return Ok(None) };
        let arrived = Arrived { bucket, terms: self.reduce_scatter(bucket)?, stream: self.reducing.clone() };
        if may_defer(bucket) && self.full_bucket().is_none() {
            self.deferred = Some((arrived, self.reducing.record()?));
            return Ok(None);
        }
        Ok(Some(arrived))
    }

    /// Call after the last [`next`](Self::next), so that a bucket that never filled is not taken for unused.
    pub fn check_all_launched(&self) -> Result<()> {
        if self.launched < self.plan.order.len() {
            invalid!(
                "backward gave no gradient for a weight that it reached: check that each custom op's `bwd` returns one"
            );
        }
        Ok(())
    }

    /// The last bucket's sum, on either stream, comes before these copies, so they may reuse its inbox.
    fn reduce_scatter(&mut self, bucket: usize) -> Result<Vec<Tensor>> {
        self.launched += 1;
        let buffer = self.buffer(bucket)?;
        let inbox = &self.inboxes[&buffer.dtype()];
        let buffers = self.communicator.exchange(("a bucket of gradients", bucket), (buffer, self.main.record()?))?;
        let member = Member { communicator: &self.communicator, stream: &self.reducing, bucket };
        self.wire.collective.reduce_scatter(member, &buffers, inbox)
    }

    /// Sends the part that this member has finished on `stream` to the others, and gets theirs if that
    /// `is_wanted`. Gives the point at which both that and the work on `stream` are done.
    pub fn all_gather(&mut self, bucket: usize, stream: &Stream, is_wanted: bool) -> Result<Event> {
        let buffer = self.buffer(bucket)?;
        let finished = stream.record()?;
        let buffers =
            self.communicator.exchange(("a finished part of a bucket", bucket), (buffer, finished.clone()))?;
        let member = Member { communicator: &self.communicator, stream: &self.gathering, bucket };
        self.wire.collective.all_gather(member, &buffers, is_wanted)?;
        self.gathering.wait(&finished)?;
        Ok(self.gathering.record()?)
    }

    /// Offers `part`, finished on `stream`, to the first member, which lays all members' parts into the tensor
    /// that `whole` gives. That may be on any device. The first member gets the point at which it is full.
    pub fn gather(
        &self,
        bucket: usize,
        part: &Tensor,
        stream: &Stream,
        whole: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Option<Event>> {
        let topic = ("a part of a bucket for the primary", bucket);
        self.communicator.post(topic, (part.clone(), stream.record()?));
        if self.communicator.position() > 0 {
            return Ok(None);
        }
        let whole = whole()?;
        let parts: Vec<Offer> = self.communicator.collect(topic)?;
        let gathering = Stream::gathering(whole.device())?;
        let is_in_place = memory_of(part) == memory_of(&whole);
        self.wire.collective.gather(&gathering, &whole, &parts, &mut (usize::from(is_in_place)..parts.len()))?;
        Ok(Some(gathering.record()?))
    }

    /// The points at which the members have finished with each other's memory.
    pub fn finish(&self) -> Result<Vec<Event>> {
        self.gathering.wait(&self.reducing.record()?)?;
        self.communicator.barrier(("the end of the reduction", 0), &self.gathering)
    }
}
