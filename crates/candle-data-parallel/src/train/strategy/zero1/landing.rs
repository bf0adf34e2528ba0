//! Writes the gathered weights into one rank's replica, and on the primary into the model.
//!
//! Weights that are still far off when backward ends land *late*: on a side stream, with each variable locked until
//! it is whole. The next forward then starts as soon as its first layer is there, and not its last.

use std::collections::HashSet;

use candle_core::{Device, Tensor};
use parking_lot::Mutex;
use runtime::kernel::Conversion;
use runtime::{Event, Locks, Stream, flat};

use crate::collective::Buckets;
use crate::error::Result;
use crate::train::average::update_averages;
use crate::train::commit::{Arrival, Proposal};
use crate::train::context::{Setup, StepContext};
use crate::train::shard::Shard;

pub(super) struct Landing {
    /// Whether the replica's weights land late. Under `compute_dtype`, the model's full-precision ones always do.
    is_replica_late: bool,
    /// `None` if nothing lands late here.
    locks: Option<Locks>,
    /// The last step's buckets, which a late landing and the other ranks may still be reading, and the events
    /// after which they can be freed.
    lent: Mutex<(Vec<Tensor>, Vec<Event>)>,
}

impl Landing {
    pub fn new(setup: &Setup, buckets: &Buckets, rank: usize, holds_back: bool) -> Result<Self> {
        let is_gpu = setup.weights[rank].device.is_cuda();
        // A late landing costs the host its lead over the GPU. That pays only if the decision holds back several buckets.
        let is_held_back = holds_back || (0..setup.trained.len()).any(|trained| setup.needs_whole(trained));
        let is_replica_late = is_gpu && is_held_back && buckets.list.len() > 1;
        let is_model_late = is_gpu && rank == 0 && setup.compute_dtype.is_some();
        let locks = (is_replica_late || is_model_late).then(Locks::new).transpose()?;
        Ok(Self { is_replica_late, locks, lent: Mutex::default() })
    }

    /// Orders the main stream after the last step's collectives, and frees their memory.
    pub fn take_back_memory(&self, device: &Device) -> Result<()> {
        let (tensors, released) = std::mem::take(&mut *self.lent.lock());
        let main = Stream::main(device)?;
        released.iter().try_for_each(|event| main.wait(event))?;
        drop(tensors);
        Ok(())
    }

    /// Gives the point at which everything has landed.
    pub fn land(&self, step: &StepContext, rank: usize, shard: &Shard, proposal: &Proposal) -> Result<Event> {
        let setup = &*step.setup;
        let main = Stream::main(&shard.device)?;
        let side = Stream::landing(&shard.device)?;
        let is_late = |arrival: &Arrival| self.locks.is_some() && (self.is_replica_late || !arrival.is_for_replica);
        let (late, early): (Vec<&Arrival>, Vec<&Arrival>) =
            proposal.arrivals.iter().partition(|arrival| is_late(arrival));
        // One launch takes all but the last, which is the only one that may still be on its way.
        let (others, last) = early.split_at(early.len().saturating_sub(1));
        write(step, rank, shard, &main, others)?;
        write(step, rank, shard, &main, last)?;

        let stream = if late.is_empty() { &main } else { &side };
        stream.wait(&main.record()?)?;
        let mut released = proposal.released.clone();
        let mut to_lock = Vec::new();
        for arrival in late.iter().copied() {
            write(step, rank, shard, stream, &[arrival])?;
            if arrival.is_for_replica {
                let written = stream.record()?;
                for (trained, _) in &arrival.variables {
                    // The averages read the model's variables after the last arrival.
                    let model = (rank == 0 && setup.averages.is_empty()).then(|| setup.variable(*trained).clone());
                    let filled = setup.copy_of(rank, *trained)?.or(model);
                    to_lock.extend(filled.map(|tensor| (tensor, written.clone())));
                }
                released.push(written);
            }
        }
        if rank == 0 {
            update_averages(setup, stream, shard.decision(step))?;
        }
        let landed = stream.record()?;
        if rank == 0 && !late.is_empty() {
            let locked: HashSet<_> = to_lock.iter().map(|(tensor, _)| tensor.id()).collect();
            let whole = setup.whole_parameters().map(|parameter| &setup.replication.parameters.list[parameter].source);
            let rest = whole.chain(setup.averaged()).filter(|variable| !locked.contains(&variable.id()));
            to_lock.extend(rest.map(|variable| (variable.clone(), landed.clone())));
        }
        if let Some(locks) = &self.locks {
            to_lock.iter().for_each(|(tensor, filled)| locks.lock_until(tensor, filled));
        }
        *self.lent.lock() = (proposal.lent.clone(), released);
        if !self.is_replica_late {
            self.take_back_memory(&shard.device)?;
        }
        Ok(landed)
    }
}

/// Writes the weights of `arrivals` on `stream`, if the decision says so.
fn write(step: &StepContext, rank: usize, shard: &Shard, stream: &Stream, arrivals: &[&Arrival]) -> Result<()> {
    let setup = &*step.setup;
    let mut conversions = Vec::new();
    for Arrival { variables, is_for_replica, is_for_model, .. } in arrivals {
        for (trained, values) in variables {
            let copy = setup.copy_of(rank, *trained)?.filter(|_| *is_for_replica);
            conversions.extend(copy.map(|copy| Conversion::new(copy, values.clone())));
            if *is_for_model {
                let digests = Some(setup.digests_of(*trained));
                conversions.push(Conversion {
                    target: flat(setup.variable(*trained))?,
                    source: values.clone(),
                    digests,
                });
            }
        }
    }
    // They arrive on one stream, in order.
    arrivals.last().map(|last| stream.wait(&last.arrived)).transpose()?;
    Ok(stream.convert(&conversions, Some(shard.decision(step)))?)
}
