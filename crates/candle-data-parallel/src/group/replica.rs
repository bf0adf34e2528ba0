//! What a closure can learn about the replica that runs it.

use std::cell::RefCell;
use std::ops::Range;

use candle_core::{Device, Tensor};

use super::Communicator;

/// The replica that is running the current closure.
#[derive(Clone, Debug)]
pub struct Replica {
    index: usize,
    count: usize,
    device: Device,
    rows: Range<usize>,
}

impl Replica {
    /// Its position in the device list.
    pub fn index(&self) -> usize {
        self.index
    }

    /// How many replicas got rows in this call.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The device on which to make new tensors.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its rows of the whole batch. Under [`parallel_apply`](crate::parallel_apply()), which does
    /// not know the rows, each shard counts as one.
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }
}

/// Inside a parallel closure, the replica that runs it; elsewhere `None`.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_data_parallel::{DataParallel, Items, devices, replica};
///
/// let dp = DataParallel::new((), devices::cpu(2), 0)?;
/// let x = Tensor::arange(0f32, 5., &Device::Cpu)?;
/// let rows = dp.infer(&x, |_, _| Ok(Items(vec![replica().unwrap().rows()])))?;
/// assert_eq!(rows, [0..3, 3..5]);
/// # Ok::<(), candle_data_parallel::Error>(())
/// ```
pub fn replica() -> Option<Replica> {
    with_running(|running| running.replica.clone())
}

/// What a layer that pools statistics over the batch can see of it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BatchScope {
    /// The members of the communicator hold the batch between them.
    Shared,
    /// Each replica trains on its own rows.
    Local,
    /// The batch runs in micro-batches, so no one ever holds all of it.
    MicroBatches,
}

pub(crate) struct Running {
    replica: Replica,
    pub communicator: Communicator,
    pub scope: BatchScope,
    /// How often this replica has met the others.
    pub met: usize,
    /// The results of those meetings that gradients flow through.
    pub meetings: Vec<Tensor>,
}

thread_local! {
    static RUNNING: RefCell<Option<Running>> = const { RefCell::new(None) };
}

pub(crate) fn with_running<T>(work: impl FnOnce(&mut Running) -> T) -> Option<T> {
    RUNNING.with_borrow_mut(|running| running.as_mut().map(work))
}

/// Runs a user's closure, and gives its output and its [`Running::meetings`].
pub(crate) fn run_as_replica<T>(
    communicator: &Communicator,
    rows: Range<usize>,
    scope: BatchScope,
    closure: impl FnOnce() -> candle_core::Result<T>,
) -> crate::Result<(T, Vec<Tensor>)> {
    let replica = Replica {
        index: communicator.rank,
        count: communicator.members.len(),
        device: communicator.device.clone(),
        rows,
    };
    RUNNING.set(Some(Running { replica, communicator: communicator.clone(), scope, met: 0, meetings: Vec::new() }));
    let output = crate::error::contain(|| Ok(closure()?));
    let meetings = RUNNING.take().map(|running| running.meetings);
    Ok((output?, meetings.unwrap_or_default()))
}
