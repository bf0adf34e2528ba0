//! A sum over the replicas, in the middle of forward, that gradients flow through.

use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::{Tensor, TensorId};
use runtime::{Stream, empty, flat};

use super::hook::placeholder;
use super::node::node2;
use super::pass::running_communicator;
use crate::error::{Result, invalid};
use crate::group::{BatchScope, Communicator, with_running_for};

/// The sums of a small tensor and of a count over the replicas that run the current closure.
/// `layer` must be the same on all of them. `buffer` is one of the layer's, by which a thread that the closure
/// started finds its replica. Outside a closure, both come back as they are.
pub(crate) fn all_sum(own: &Tensor, count: usize, layer: &str, buffer: TensorId) -> Result<(Tensor, usize)> {
    static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
    let place = with_running_for(buffer, |running| {
        running.met += 1;
        (running.communicator.clone(), running.scope, running.met)
    });
    let (communicator, nth) = match place {
        Some((_, BatchScope::MicroBatches, _)) => invalid!(
            "`SyncBatchNorm` needs the whole batch at once, which `micro_batches` does not allow: \
             use one micro-batch, or a plain `BatchNorm`"
        ),
        Some((communicator, BatchScope::Shared, nth)) if communicator.members.len() > 1 => (communicator, nth),
        _ => return Ok((own.clone(), count)),
    };
    let offer = (layer.to_string(), count, NEXT_ID.fetch_add(1, Ordering::Relaxed), own.track_op());
    let offers = communicator.exchange(("a `SyncBatchNorm` layer", nth), offer)?;
    if let Some((other, ..)) = offers.iter().find(|(other, ..)| other != layer) {
        invalid!(
            "one replica is at the `SyncBatchNorm` layer `{layer}` and another at `{other}`: all must take the same branch"
        );
    }
    let id = offers[0].2;
    let members = communicator.members.clone();
    // If any replica's sum has a gradient, all must take part in its backward, whatever their own depends on.
    let is_tracked = offers.iter().any(|(.., is_tracked)| *is_tracked);
    let tracker = if is_tracked { placeholder(own.device())? } else { own.clone() };
    let total = node2([own, &tracker], (own.shape(), own.dtype(), own.device()), move |_, gradient| {
        let Some(communicator) = running_communicator() else {
            invalid!("`backward` through `SyncBatchNorm` needs every replica: call it on the gathered output")
        };
        let total = empty(gradient.shape(), gradient.dtype(), gradient.device())?;
        add_over(&communicator.among(members.clone()), "the backward of `SyncBatchNorm`", id, gradient, &total)?;
        Ok((Some(total), None))
    })?;
    add_over(&communicator, "the statistics of `SyncBatchNorm`", id, own, &total)?;
    if is_tracked {
        with_running_for(buffer, |running| running.meetings.push(total.clone()));
    }
    Ok((total, offers.iter().map(|(_, count, ..)| count).sum()))
}

/// Every member adds the same terms in the same order, so all get the same bits.
fn add_over(communicator: &Communicator, topic: &'static str, id: usize, own: &Tensor, total: &Tensor) -> Result<()> {
    let stream = Stream::main(&communicator.device)?;
    let members = communicator.members.len();
    let rows = empty((members, own.elem_count()), own.dtype(), &communicator.device)?;
    communicator.all_gather((topic, 2 * id), &stream, &flat(own)?, &rows)?;
    communicator.barrier((topic, 2 * id + 1), &stream)?.iter().try_for_each(|read| stream.wait(read))?;
    let terms = (0..members).map(|row| rows.get(row)).collect::<candle_core::Result<Vec<_>>>()?;
    Ok(stream.sum(&flat(total)?, &terms, 1.0, None).map(drop)?)
}
