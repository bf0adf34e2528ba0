//! Makes each device's parts ready for the others to read.
//!
//! A part is written again only after every reader has finished: a step's decision follows every rank's reads, and any
//! other run whose copies carry checksums ends with a wait for them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use layers::sharding::Part;
use parking_lot::Mutex;
use runtime::kernel::Conversion;
use runtime::{Event, Link, Outbox, Parcel, Route, Stream, empty, flat};

use super::ShardedWeights;
use crate::error::Result;
use crate::group::{Communicator, GroupGuard, phase};

/// At most about this fraction of a model is on its way to a device at once, as weights, and as much as gradients.
const SHARE_UNDER_WAY: usize = 16;

/// How a trainer uses the weights.
#[derive(Clone, Copy)]
pub(crate) struct Training {
    pub compute_dtype: Option<DType>,
    pub offloads: bool,
}

/// What a trainer, or a wrapper's calls, keep between runs.
pub(crate) struct Publisher {
    weights: Arc<ShardedWeights>,
    devices: Vec<Device>,
    /// `None` for a wrapper's calls, which keep no copies, and read the parts themselves.
    training: Option<Training>,
    /// By rank.
    staging: Vec<Mutex<Staging>>,
    /// By rank: the weights that its last run gathered, in order.
    orders: Arc<[Mutex<Vec<usize>>]>,
}

/// What one rank keeps for the others to read.
#[derive(Default)]
struct Staging {
    /// Of the parts that travel in another type than they are held in, or from host memory.
    copies: HashMap<usize, Part>,
    /// The copies that have their part's values.
    current: HashSet<usize>,
    /// For the checksums of what peers read from this GPU.
    outbox: Outbox,
}

/// One device's part of one weight.
struct Offered {
    values: Tensor,
    ready: Event,
    is_offloaded: bool,
    parcel: Option<Parcel>,
}

/// Every part, for the length of one run.
pub(crate) struct Published {
    pub(super) weights: Arc<ShardedWeights>,
    pub(super) route: Route,
    /// Whether copies cross peer links, and so carry checksums.
    pub(super) is_checked: bool,
    pub(super) orders: Arc<[Mutex<Vec<usize>>]>,
    /// By rank. An empty part is missing.
    parts: Vec<HashMap<usize, Offered>>,
}

/// Without any peer link, a part that is in host memory crosses its owner's link once, and not once for each reader.
fn route_of(guard: &GroupGuard<'_>) -> Result<Route> {
    let [primary, others @ ..] = &guard.group.devices[..] else { return Ok(Route::Direct) };
    if primary.is_cpu() || others.is_empty() {
        return Ok(Route::Direct);
    }
    for other in others.iter().filter(|_| guard.route == Route::Direct) {
        if matches!(runtime::link(primary, other)?, Link::Peer | Link::Local) {
            return Ok(Route::Direct);
        }
    }
    Ok(Route::Host)
}

impl Publisher {
    /// `None` for a model that is not sharded.
    pub fn of(weights: &Arc<ShardedWeights>, devices: &[Device], training: Option<Training>) -> Option<Self> {
        // Until a run has shown the order, that of building stands for forward's, and the opposite for backward's.
        let backward = weights.keys().rev().filter(|_| training.is_some());
        let order: Vec<usize> = weights.keys().chain(backward).copied().collect();
        (!weights.is_empty()).then(|| Self {
            weights: weights.clone(),
            devices: devices.to_vec(),
            training,
            staging: devices.iter().map(|_| Mutex::default()).collect(),
            orders: devices.iter().map(|_| Mutex::new(order.clone())).collect(),
        })
    }

    /// The copy of a part that whoever writes the part must write too.
    pub fn copy_of(&self, rank: usize, weight: usize) -> Option<Tensor> {
        self.staging[rank].lock().copies.get(&weight).map(|copy| copy.values.clone())
    }

    /// Records that something else has written the weights for which `has_changed` holds.
    pub fn forget(&self, has_changed: impl Fn(usize) -> bool) {
        self.staging.iter().for_each(|staging| staging.lock().current.retain(|&weight| !has_changed(weight)));
    }

    /// Reads the parts that are still in their files, and moves those that `offload` wants elsewhere. Each weight has a
    /// run of its own, so that a file is read in order, and a slow disk does not look like a stall.
    fn place(&self, guard: &GroupGuard<'_>) -> Result<()> {
        let offloads = self.training.is_some_and(|training| training.offloads);
        for weight in self.weights.values().filter(|weight| !weight.is_placed(offloads)) {
            guard.run_all(|Communicator { rank, device, .. }| Ok(weight.place(*rank, device, offloads)?))?;
        }
        Ok(())
    }

    pub fn publish(&self, guard: &GroupGuard<'_>) -> Result<Arc<Published>> {
        self.place(guard)?;
        let route = route_of(guard)?;
        let is_checked = route == Route::Direct && self.devices.len() > 1 && self.devices[0].is_cuda();
        let group = guard.group;
        let parts = guard.run_all(|communicator| {
            let _phase = phase!(group, "weights", communicator.rank);
            self.offer(communicator, route, is_checked)
        })?;
        Ok(Arc::new(Published { weights: self.weights.clone(), route, is_checked, orders: self.orders.clone(), parts }))
    }

    /// Brings one rank's copies up to date, and gives its parts.
    fn refresh(
        &self,
        staging: &mut Staging,
        communicator: &Communicator,
        route: Route,
    ) -> Result<Vec<(usize, Arc<Part>)>> {
        let Communicator { rank, device, .. } = communicator;
        let mut parts = Vec::new();
        let mut conversions = Vec::new();
        for (&index, weight) in self.weights.iter() {
            let Some(part) = weight.part(*rank) else { continue };
            parts.push((index, part.clone()));
            let Some(training) = self.training else { continue };
            let dtype = weight.travels_as(training.compute_dtype.unwrap_or(weight.dtype));
            let offloads = part.is_offloaded || route == Route::Host;
            if (dtype, offloads) == (weight.held_as, part.is_offloaded) {
                continue;
            }
            if staging.copies.get(&index).is_none_or(|copy| offloads && !copy.is_offloaded) {
                staging.current.remove(&index);
                staging.copies.insert(index, Part::new(part.values.elem_count(), dtype, device, offloads)?);
            }
        }
        for (index, part) in parts.iter().filter(|(index, _)| !staging.current.contains(index)) {
            let copy = staging.copies.get(index);
            conversions.extend(copy.map(|copy| Conversion::new(copy.values.clone(), part.values.clone())));
        }
        Stream::main(device)?.convert(&conversions, None)?;
        staging.current = staging.copies.keys().copied().collect();
        Ok(parts)
    }

    fn offer(&self, communicator: &Communicator, route: Route, is_checked: bool) -> Result<HashMap<usize, Offered>> {
        let staging = &mut *self.staging[communicator.rank].lock();
        let parts = self.refresh(staging, communicator, route)?;
        let main = Stream::main(&communicator.device)?;
        let ready = main.record()?;
        let mut offers = HashMap::new();
        for (index, part) in &parts {
            let part = staging.copies.get(index).unwrap_or(part);
            let Part { values, is_offloaded, .. } = part;
            let parcel = part.parcel(&ready)?;
            offers.insert(
                *index,
                Offered { values: values.clone(), ready: ready.clone(), is_offloaded: *is_offloaded, parcel },
            );
        }
        let on_gpu: Vec<_> = offers.values_mut().filter(|offered| is_checked && !offered.is_offloaded).collect();
        if !on_gpu.is_empty() {
            let values: Vec<_> = on_gpu.iter().map(|offered| offered.values.clone()).collect();
            let parcels = staging.outbox.send(&main, &values, route, &empty(1, DType::F64, &communicator.device)?)?;
            on_gpu.into_iter().zip(parcels).for_each(|(offered, parcel)| offered.parcel = Some(parcel));
        }
        Ok(offers)
    }
}

impl Drop for Publisher {
    /// Any GPU may still be reading any copy.
    fn drop(&mut self) {
        // This fails only on a GPU that has died, and that reads nothing more.
        drop(runtime::synchronize(&self.devices));
        for (staging, device) in self.staging.drain(..).zip(&self.devices) {
            let _context = runtime::bind(device);
            drop(staging);
        }
    }
}

impl Published {
    /// The elements that may be on their way at once, beyond one weight's.
    pub(super) fn window(&self) -> usize {
        self.weights.values().map(|weight| weight.shape.elem_count()).sum::<usize>() / SHARE_UNDER_WAY
    }

    /// Room on `device` for the whole of a weight.
    pub(super) fn room_for(&self, weight: usize, device: &Device) -> Result<Tensor> {
        Ok(empty(&self.weights[&weight].shape, self.parts[0][&weight].values.dtype(), device)?)
    }

    /// Fills that room on the gathering stream of the rank `reader`. A damaged copy raises `mismatch`.
    pub(super) fn fill(&self, room: &Tensor, weight: usize, reader: usize, mismatch: &Tensor) -> Result<()> {
        let stream = Stream::gathering(room.device())?;
        // The room exists from the main stream's present end on, which also keeps the copies from running far ahead.
        let allocated = Stream::main(room.device())?.record()?;
        stream.wait(&allocated)?;
        let whole = flat(room)?;
        let mut parcels = Vec::new();
        // Each reader starts at another owner, so that no two share an owner's link.
        for owner in (reader..self.parts.len()).chain(0..reader) {
            let Some(Offered { values, ready, is_offloaded, parcel }) = self.parts[owner].get(&weight) else {
                continue;
            };
            let target = whole.narrow(0, self.weights[&weight].elements(owner).start, values.elem_count())?;
            match parcel.clone().filter(|_| *is_offloaded || owner != reader) {
                Some(parcel) => parcels.push((target, parcel)),
                None => stream.copy(&target, values, ready, self.route)?,
            }
        }
        if !parcels.is_empty() {
            stream.fetch_side_by_side(&parcels, &allocated, mismatch)?;
        }
        Ok(())
    }
}
