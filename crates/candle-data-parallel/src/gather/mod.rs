//! The last step: joining the replicas' outputs on the primary.

mod containers;
mod joiner;
mod mean;
mod wrappers;

use std::sync::Arc;

use candle_core::{Device, Tensor};
use runtime::{MAX_DEVICES, bind};

pub use self::joiner::Joiner;
pub(crate) use self::joiner::{Joined, JoinedLeaves};
pub(crate) use self::mean::{CrossEntropies, Weigher, or_equal};
pub use self::wrappers::{Concat, Each, Keep, Mean, Sum, Weighted};
use crate::backward::{Join, ModelLeaves, ReplicaGraph};
use crate::error::{Result, contain, invalid};
use crate::group::{DeviceGroup, phase};
use crate::mode::Mode;
use crate::parallel_apply::Applied;
use crate::replicate::{Buffers, Merge, Parameters};
use crate::scatter::Batch;
use autograd::Serial;

/// An output of a parallel closure: a tree of tensors that can be joined.
///
/// It derives on structs, and a hand-written implementation passes each part to [`Joiner::field`].
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_data_parallel::{DataParallel, Gather, devices};
///
/// #[derive(Gather)]
/// struct Scores {
///     rows: Tensor,
///     #[gather(mean)]
///     mean: Tensor,
/// }
/// let dp = DataParallel::new((), devices::cpu(2), 0)?;
/// let x = Tensor::new(&[1f32, 1., 1., 5., 7.], &Device::Cpu)?;
/// let scores = dp.infer(&x, |_, x| Ok(Scores { mean: x.mean_all()?, rows: x }))?;
/// assert_eq!((scores.rows.dims(), scores.mean.to_scalar::<f32>()?), (&[5][..], 3.0));
/// # Ok::<(), candle_data_parallel::Error>(())
/// ```
///
/// A plain number is no output, because it is not clear how to join it.
///
/// ```compile_fail,E0277
/// candle_data_parallel::gather(vec![1.5f32, 2.5], &candle_core::Device::Cpu, 0);
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an output of a parallel call",
    note = "return tensors, wrap plain values in `Items(vec![..])`, or derive `Gather` on a struct"
)]
pub trait Gather: Send + Sized {
    /// What the caller gets.
    type Output;

    /// Calls `visit` on every tensor that [`join`](Self::join) will pass to the joiner.
    fn visit(&mut self, visit: &mut dyn FnMut(&mut Tensor));

    /// Joins the replicas' values, which are in order and at least one.
    fn join(parts: Vec<Self>, joiner: &mut Joiner<'_>) -> Result<Self::Output>;
}

/// Cuts an output loose from its graph.
pub(crate) fn detach(output: &mut impl Gather) {
    output.visit(&mut |tensor| *tensor = CrossEntropies::detach(tensor));
}

fn tensors_of(output: &mut impl Gather) -> Vec<Tensor> {
    let mut tensors = Vec::new();
    output.visit(&mut |tensor| tensors.push(tensor.clone()));
    tensors
}

/// Joins `outputs`, one for each replica, along `dim` on `device`. A `backward` from the result
/// runs on all replicas at once, and reaches the model's variables and the scattered inputs.
///
/// It does not know the rows, so it does not check them, and [`Mean`] is an error here.
pub fn gather<O: Gather>(outputs: Vec<O>, device: &Device, dim: usize) -> Result<O::Output> {
    if outputs.is_empty() || outputs.len() > MAX_DEVICES {
        invalid!("`outputs` has {} entries: pass one for each replica, from 1 to {MAX_DEVICES}", outputs.len());
    }
    let _context = bind(device);
    let work = || {
        let mut homes = Vec::new();
        let mut applied = Vec::new();
        for (rank, mut output) in outputs.into_iter().enumerate() {
            let tensors = tensors_of(&mut output);
            let home = tensors.iter().map(Tensor::device).max_by_key(|device| device.is_cuda()).unwrap_or(device);
            let _context = bind(home);
            let output = Traced::new(output, rank, home, Mode::Standalone, None)?;
            applied.push(Applied { output, collectives: Vec::new(), buffers: Buffers::default() });
            homes.push(home.clone());
        }
        gather_on(&Arc::new(DeviceGroup::new(homes)), applied, device, dim, None, Mode::Standalone)
    };
    Ok(contain(work)?.0)
}

/// A replica's output, and what it was computed from.
pub(crate) struct Traced<O>(O, ReplicaGraph);

impl<O: Gather> Traced<O> {
    /// It walks the output's graph, so the replicas do this in parallel. `started` is when the closure did.
    pub fn new(mut output: O, rank: usize, device: &Device, mode: Mode, started: Option<Serial>) -> Result<Self> {
        if !mode.tracks_gradients() {
            detach(&mut output);
        }
        ReplicaGraph::of(rank, device, tensors_of(&mut output), started).map(|graph| Self(output, graph))
    }
}

/// What a wrapper knows about the outputs of its call, and the public [`gather`] does not.
#[derive(Clone, Copy)]
pub(crate) struct Provenance<'a> {
    pub batch: &'a Batch,
    pub parameters: &'a Parameters,
    pub leaves: &'a Arc<ModelLeaves>,
}

/// What a trial shows of a call.
#[derive(Default)]
pub(crate) struct Record {
    pub leaves: JoinedLeaves,
    /// The model's buffers, with the values that the call would have given them.
    pub buffers: Vec<(Tensor, Tensor)>,
    pub has_half_precision: bool,
}

/// Joins the outputs on `device`, and merges the replicas' buffers into the model's, except in a trial.
pub(crate) fn gather_on<O: Gather>(
    group: &Arc<DeviceGroup>,
    applied: Vec<Applied<Traced<O>>>,
    device: &Device,
    dim: usize,
    provenance: Option<Provenance<'_>>,
    mode: Mode,
) -> Result<(O::Output, Record)> {
    let _phase = phase!(group, "gather");
    let batch = provenance.map(|provenance| provenance.batch);
    let mut outputs = Vec::new();
    let mut graphs = Vec::new();
    let mut all_buffers = Vec::new();
    for Applied { output: Traced(output, mut graph), collectives, buffers } in applied {
        graph.collectives = collectives;
        graphs.push(graph);
        outputs.push(output);
        all_buffers.push(buffers);
    }
    if let Some(stale) = graphs.iter().find_map(|graph| graph.stale.as_ref()) {
        group.warn_once("a stale tensor", || stale.message.clone());
    }
    let has_half_precision = graphs.iter().any(|graph| graph.has_half_precision);
    let join = Join::new(group, provenance.map(|provenance| provenance.leaves), graphs)?;
    // No backward will come to say so.
    provenance.filter(|_| join.is_empty() && mode == Mode::Train).inspect(|model| model.leaves.unreached.report());
    let mut joiner = Joiner::new(group, device, dim, batch, Some(join), mode);
    let output = O::join(outputs, &mut joiner)?;
    let merge = match provenance {
        Some(Provenance { parameters, .. }) => {
            Buffers::merge(parameters, &all_buffers.iter().collect::<Vec<_>>(), group.transport().route())?
        }
        None => Merge(Vec::new()),
    };
    match joiner.record {
        Some(leaves) => Ok((output, Record { leaves, buffers: merge.0, has_half_precision })),
        None => merge.apply().map(|()| (output, Record::default())),
    }
}
