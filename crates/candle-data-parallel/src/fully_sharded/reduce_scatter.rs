//! Sums each gradient of a sharded weight onto the owners of its parts, while backward goes on.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use candle_core::{DType, Tensor};
use layers::sharding::ShardedWeight;
use parking_lot::Mutex;
use runtime::{Event, Outbox, Route, Stream, empty};

use super::publish::Published;
use crate::collective::{GradientOrder, Offer};
use crate::error::Result;
use crate::group::Communicator;

const ORDER: &str = "the order of a backward's sharded gradients";
const GRADIENT: &str = "a sharded weight's gradient";
const SUMMED: &str = "the sum of a sharded weight's gradient";

/// One rank's idle outboxes, by the length of the gradients that they have room for. They last as long as their trainer,
/// since pinning memory is slow.
#[derive(Default)]
pub(crate) struct Outboxes(Mutex<HashMap<usize, Vec<Outbox>>>);

/// The memory of one rank's side of one sum. The run holds it even if it fails, until it is known to be idle.
#[derive(Default)]
struct InUse {
    /// The type of this rank's gradient, if it has one, and by rank, each owner's part of that.
    offers: Option<(DType, Vec<Option<Offer>>)>,
    tensors: Vec<Tensor>,
}

/// A sum that the main stream has not waited for.
struct UnderWay {
    number: usize,
    len: usize,
    memory: Arc<Mutex<InUse>>,
    outbox: Outbox,
}

/// One rank's side of one step. An *item* is the index of a gradient.
pub(crate) struct ReduceScatter<'a> {
    communicator: &'a Communicator,
    published: &'a Published,
    outboxes: &'a Outboxes,
    /// By item, for those that are sharded.
    weights: Vec<Option<&'a ShardedWeight>>,
    /// The flag that a damaged copy raises, on the reducing stream.
    mismatch: &'a Tensor,
    window: usize,
    rounds: usize,
    /// The items that any rank has in this round, in the order in which all sum them.
    order: VecDeque<usize>,
    /// This rank's items of this round that backward has yet to give.
    awaited: HashSet<usize>,
    /// While so many are left or more, a closure's collective may still come, and this rank must wait at no gradient.
    held_from: usize,
    /// The gradients that have come, and wait for their turn.
    ready: HashMap<usize, Tensor>,
    launched: usize,
    under_way: VecDeque<UnderWay>,
}

/// Each item comes when the last rank that has it is expected to get there.
fn merged(orders: &[Vec<usize>]) -> VecDeque<usize> {
    let mut due: BTreeMap<usize, f64> = BTreeMap::new();
    for order in orders {
        for (place, &item) in order.iter().enumerate() {
            let due = due.entry(item).or_default();
            *due = due.max((place + 1) as f64 / order.len() as f64);
        }
    }
    let mut items: Vec<usize> = due.keys().copied().collect();
    items.sort_by(|one, other| due[one].total_cmp(&due[other]));
    items.into()
}

impl<'a> ReduceScatter<'a> {
    pub fn new(
        communicator: &'a Communicator,
        published: &'a Published,
        outboxes: &'a Outboxes,
        weights: Vec<Option<&'a ShardedWeight>>,
        mismatch: &'a Tensor,
    ) -> Self {
        Self {
            communicator,
            published,
            outboxes,
            weights,
            mismatch,
            window: published.window(),
            rounds: 0,
            order: VecDeque::new(),
            awaited: HashSet::new(),
            held_from: usize::MAX,
            ready: HashMap::new(),
            launched: 0,
            under_way: VecDeque::new(),
        }
    }

    pub fn is_sharded(&self, item: usize) -> bool {
        self.weights[item].is_some()
    }

    /// Meets the other ranks before a backward, even if this one has no rows. Their branches may have used other weights.
    pub fn begin_round(&mut self, own: &GradientOrder) -> Result<()> {
        let all = self.communicator.exchange((ORDER, self.rounds), Arc::new(own.clone()))?;
        self.rounds += 1;
        let sharded =
            |items: &[usize]| -> Vec<usize> { items.iter().copied().filter(|&item| self.is_sharded(item)).collect() };
        let orders: Vec<_> = all.iter().map(|order| sharded(&order.items)).collect();
        let order = merged(&orders);
        // If all go through gradients and collectives in one order, none waits at one while another waits at the other.
        let are_in_step =
            GradientOrder::allow_waits(&all) && orders.iter().all(|theirs| theirs.is_empty() || order == *theirs);
        let last_collective = own.collectives.as_ref().and_then(|places| places.last()).filter(|_| !are_in_step);
        let held_from = last_collective.map_or(usize::MAX, |&place| sharded(&own.items[place..]).len());
        self.awaited = sharded(&own.items).into_iter().collect();
        self.held_from = held_from;
        self.order = order;
        Ok(())
    }

    /// Takes over an item's flat gradient. In time, its part here is added to `sums`.
    pub fn put(&mut self, item: usize, gradient: Option<Tensor>, sums: &mut [Option<Tensor>]) -> Result<()> {
        self.awaited.remove(&item);
        self.ready.extend(gradient.map(|gradient| (item, gradient)));
        if self.awaited.len() < self.held_from { self.advance(sums) } else { Ok(()) }
    }

    /// Afterwards, the main stream may use the `sums`.
    pub fn end_round(&mut self, sums: &mut [Option<Tensor>]) -> Result<()> {
        self.advance(sums)?;
        self.release_beyond(0, 0)
    }

    fn advance(&mut self, sums: &mut [Option<Tensor>]) -> Result<()> {
        while let Some(item) = self.order.pop_front_if(|item| !self.awaited.contains(item)) {
            let gradient = self.ready.remove(&item);
            if let Some(weight) = self.weights[item] {
                self.launch(weight, gradient, &mut sums[item])?;
            }
            self.release_beyond(1, self.window)?;
        }
        Ok(())
    }

    fn launch(&mut self, weight: &ShardedWeight, gradient: Option<Tensor>, sum: &mut Option<Tensor>) -> Result<()> {
        let communicator = self.communicator;
        let number = self.launched;
        self.launched += 1;
        let len = weight.shape.elem_count();
        let memory =
            Arc::new(Mutex::new(InUse { offers: None, tensors: gradient.iter().chain(&*sum).cloned().collect() }));
        communicator.keep_alive(memory.clone());
        let outbox = self.outboxes.0.lock().entry(len).or_default().pop().unwrap_or_default();
        self.under_way.push_back(UnderWay { number, len, memory: memory.clone(), outbox });
        memory.lock().offers = gradient.map(|gradient| self.offer(weight, &gradient)).transpose()?;

        let all = communicator.exchange((GRADIENT, number), memory.clone())?;
        let for_this_rank = |theirs: &Arc<Mutex<InUse>>| {
            let theirs = theirs.lock();
            let (dtype, offers) = theirs.offers.as_ref()?;
            Some((*dtype, offers[communicator.rank].clone()?))
        };
        let offers: Vec<_> = all.iter().map(for_this_rank).collect();
        if offers.iter().any(Option::is_some) {
            *sum = Some(self.add_up(weight, offers, sum.take(), &memory)?);
        }
        communicator.post((SUMMED, number), Stream::reducing(&communicator.device)?.record()?);
        Ok(())
    }

    /// By rank: each owner's part of `gradient`, unless that is empty.
    fn offer(&mut self, weight: &ShardedWeight, gradient: &Tensor) -> Result<(DType, Vec<Option<Offer>>)> {
        let Communicator { rank, device, members, .. } = self.communicator;
        let main = Stream::main(device)?;
        let ready = main.record()?;
        let part = |owner: usize| gradient.narrow(0, weight.elements(owner).start, weight.elements(owner).len());
        let has_part = |owner: &usize| !weight.elements(*owner).is_empty();
        let mut offers = vec![None; members.len()];
        for owner in (0..members.len()).filter(has_part) {
            offers[owner] = Some(Offer::Plain(part(owner)?, ready.clone()));
        }
        // An owner's `n`th fetch is from the `n`th rank after it, which offers that part as its `n`th.
        let readers: Vec<usize> = (0..*rank).rev().chain((rank + 1..members.len()).rev()).filter(has_part).collect();
        if let Some(UnderWay { outbox, .. }) =
            self.under_way.back_mut().filter(|_| device.is_cuda() && !readers.is_empty())
        {
            let route = self.published.route;
            // A download has a stream of its own, and need not wait for what this rank is still fetching.
            let stream = if route == Route::Host { main } else { Stream::reducing(device)? };
            stream.wait(&ready)?;
            let parts = readers.iter().map(|&reader| part(reader)).collect::<candle_core::Result<Vec<_>>>()?;
            for (reader, parcel) in readers.into_iter().zip(outbox.send(&stream, &parts, route, self.mismatch)?) {
                offers[reader] = Some(Offer::Packed(parcel));
            }
        }
        Ok((gradient.dtype(), offers))
    }

    /// The sum of the ranks' `offers`, in their order, and of an `earlier` one, which stays as it is.
    fn add_up(
        &self,
        weight: &ShardedWeight,
        offers: Vec<Option<(DType, Offer)>>,
        earlier: Option<Tensor>,
        memory: &Mutex<InUse>,
    ) -> Result<Tensor> {
        let Communicator { rank, device, .. } = self.communicator;
        let len = weight.elements(*rank).len();
        let sum = empty(len, weight.held_as, device)?;
        let mut terms = vec![None; offers.len()];
        let mut parcels = Vec::new();
        for other in self.communicator.ring() {
            terms[other] = match &offers[other] {
                None => None,
                Some((_, Offer::Plain(term, _))) => Some(term.clone()),
                Some((dtype, Offer::Packed(parcel))) => {
                    let inbox = empty(len, *dtype, device)?;
                    parcels.push((inbox.clone(), parcel.clone()));
                    Some(inbox)
                }
            };
        }
        let terms: Vec<Tensor> = terms.into_iter().flatten().collect();
        memory.lock().tensors.extend(terms.iter().chain([&sum]).cloned());
        let stream = Stream::reducing(device)?;
        stream.wait(&Stream::main(device)?.record()?)?;
        if !parcels.is_empty() {
            stream.fetch(&parcels, self.mismatch)?;
        }
        stream.sum(&sum, &terms, 1.0)?;
        earlier.map(|earlier| stream.sum(&sum, &[sum.clone(), earlier], 1.0)).transpose()?;
        Ok(sum)
    }

    /// Frees the oldest sums' memory, until at most `count` are left, or at most so many `elements`.
    fn release_beyond(&mut self, count: usize, elements: usize) -> Result<()> {
        let main = Stream::main(&self.communicator.device)?;
        while self.under_way.len() > count && self.under_way.iter().map(|one| one.len).sum::<usize>() > elements {
            let summed: Vec<Event> = self.communicator.collect((SUMMED, self.under_way[0].number))?;
            summed.iter().try_for_each(|event| main.wait(event))?;
            if let Some(UnderWay { len, memory, outbox, .. }) = self.under_way.pop_front() {
                *memory.lock() = InUse::default();
                self.outboxes.0.lock().entry(len).or_default().push(outbox);
            }
        }
        Ok(())
    }
}

impl Drop for ReduceScatter<'_> {
    /// After a failure, the devices are waited for before any outbox is used again.
    fn drop(&mut self) {
        let mut idle = self.outboxes.0.lock();
        self.under_way.drain(..).for_each(|one| idle.entry(one.len).or_default().push(one.outbox));
    }
}

#[cfg(test)]
mod tests {
    use super::merged;

    #[test]
    fn a_branchs_weight_is_summed_near_its_own_turn() {
        assert_eq!(merged(&[vec![4, 2, 9], vec![], vec![4, 2, 9]]), [4, 2, 9]);
        assert_eq!(merged(&[vec![9, 5, 1], vec![9, 7, 1]]), [9, 5, 7, 1]);
    }
}
