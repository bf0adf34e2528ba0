//! The optimizer's state sharded over the devices, as in stage 1 of ZeRO (Rajbhandari and others, 2020).
//!
//! As soon as a bucket of gradients is full, and while backward goes on, each device sums its part,
//! proposes new weights for it, and sends those to the others, where they overwrite the gradients.
//! Clipping needs the whole norm first, so with it the proposals wait for the last bucket. They also wait on links slower than
//! NVLink, which the gradients then have to themselves: the weights travel during the next forward.
//!
//! The weights of a fully sharded model are in no bucket. Their gradients come summed, and the commit updates their parts.

mod landing;
mod layout;
mod pipeline;
mod whole;

use std::sync::Arc;

use candle_core::Tensor;
use parking_lot::Mutex;
use runtime::{Event, Route, Stream, copy_into};

use self::landing::Landing;
use self::layout::{BucketPart, Place};
use self::pipeline::Pipeline;
use super::{Reduction, Strategy};
use crate::collective::{self, Buckets, Collective, GradientOrder, Plan, Sizing};
use crate::error::Result;
use crate::group::{Communicator, GroupGuard};
use crate::train::commit::Proposal;
use crate::train::context::{Setup, StepContext};
use crate::train::shard::{Piece, Shard};
use crate::train::whole::FirstWeights;

pub(super) struct Zero1 {
    shards: Vec<Shard>,
    buckets: Arc<Buckets>,
    collective: Arc<dyn Collective>,
    /// Whether all proposals wait for the last bucket.
    holds_back: bool,
    /// By rank, then by bucket.
    parts: Vec<Vec<BucketPart>>,
    /// By rank.
    landings: Vec<Landing>,
    /// The point at which the model has the last step's weights, and no part's `exact` is read any more.
    model_landed: Mutex<Event>,
}

impl Zero1 {
    pub fn start(guard: &GroupGuard<'_>, setup: &Setup) -> Result<Arc<dyn Strategy>> {
        Self::lay_out(guard, setup, &vec![false; setup.trained.len()], None)
    }

    /// Frozen variables get buckets of their own, which never travel.
    fn lay_out(
        guard: &GroupGuard<'_>,
        setup: &Setup,
        is_frozen: &[bool],
        collective: Option<Arc<dyn Collective>>,
    ) -> Result<Arc<dyn Strategy>> {
        let devices = &guard.group.devices;
        let item = |(trained, variable): (usize, &Tensor)| {
            (variable.dtype(), if setup.sharded(trained).is_some() { 0 } else { variable.elem_count() })
        };
        let items: Vec<_> = setup.variables().enumerate().map(item).collect();
        let sizing = match guard.route {
            Route::Host => Sizing::SmallLate,
            Route::Direct if runtime::has_nvlink(devices)? => Sizing::Large,
            Route::Direct => Sizing::LargeEarly,
        };
        let buckets = Arc::new(Buckets::in_two_groups(&items, is_frozen, sizing));
        let owners = layout::owners_of_whole(setup, devices.len());
        let first_weights = FirstWeights::of(setup)?;
        let laid_out =
            guard.run_all(|communicator| layout::lay_out(setup, &buckets, &owners, &first_weights, communicator))?;
        let (shards, parts) = laid_out.into_iter().unzip();
        let holds_back = setup.max_norm.is_some() || devices[0].is_cuda() && sizing != Sizing::Large;
        let landing = |rank| Landing::new(setup, &buckets, rank, holds_back);
        let mut buffers = Vec::new();
        for bucket in &buckets.list {
            let buffer = (setup.compute_dtype.unwrap_or(bucket.dtype), bucket.part_len(devices.len()) * devices.len());
            buffers.extend(Some(buffer).filter(|buffer| !buffers.contains(buffer)));
        }
        Ok(Arc::new(Self {
            shards,
            collective: collective.unwrap_or_else(|| collective::open(devices, guard.group.transport(), &buffers)),
            holds_back,
            parts,
            landings: guard.group.ranks().map(landing).collect::<Result<_>>()?,
            model_landed: Mutex::default(),
            buckets,
        }))
    }

    /// The places of a rank's part of a bucket whose variables have a gradient.
    fn used_places(&self, plan: &Plan, rank: usize, bucket: usize) -> impl Iterator<Item = &Place> {
        self.parts[rank][bucket].places.iter().filter(|place| plan.used[place.trained])
    }
}

impl Strategy for Zero1 {
    fn shards(&self) -> &[Shard] {
        &self.shards
    }

    fn reduce(
        self: Arc<Self>,
        step: Arc<StepContext>,
        communicator: &Communicator,
        order: &GradientOrder,
        scale: f64,
    ) -> Result<Box<dyn Reduction>> {
        self.landings[communicator.rank].take_back_memory(&communicator.device)?;
        Ok(Box::new(Pipeline::new(self, step, communicator, order, scale)?))
    }

    fn commit(&self, step: &StepContext, rank: usize, proposal: &Proposal) -> Result<()> {
        let shard = &self.shards[rank];
        let setup = &*step.setup;
        let copy_of = |piece: &Piece| setup.publisher.as_ref()?.copy_of(rank, setup.trained[piece.trained].parameter);
        proposal.commit(shard, step, |piece| Ok(copy_of(piece)), |_| None)?;
        let landed = self.landings[rank].land(step, rank, shard, proposal)?;
        if rank == 0 {
            *self.model_landed.lock() = landed;
        }
        Ok(())
    }

    fn regrouped(
        &self,
        guard: &GroupGuard<'_>,
        setup: &Setup,
        is_frozen: &[bool],
    ) -> Result<Option<Arc<dyn Strategy>>> {
        // The state would pass through host memory, to save a little traffic for the small variables.
        if setup.publisher.is_some() {
            return Ok(None);
        }
        Self::lay_out(guard, setup, is_frozen, Some(self.collective.clone())).map(Some)
    }

    fn check(&self) -> Result<()> {
        self.collective.check()
    }

    /// The shards never take a damaged value, so they have the truth.
    fn repair(&self, setup: &Setup) -> Result<()> {
        self.collective.distrust_links();
        let mut is_model_damaged = false;
        for flag in &self.shards[0].mismatches[1..] {
            is_model_damaged |= flag.to_vec1::<f64>()? != [0.0];
        }
        for shard in &self.shards {
            let stream = Stream::main(&shard.device)?;
            shard.mismatches.iter().chain([&shard.report]).try_for_each(|flag| stream.zero(flag))?;
            for piece in shard.pieces.iter().filter(|piece| is_model_damaged && piece.is_master_copy) {
                let _context = runtime::bind(&shard.device);
                let target = piece.within(setup.variable(piece.trained))?;
                copy_into(&target, &piece.weights.to_dtype(target.dtype())?, Route::Host)?;
            }
        }
        let parameters = &setup.replication.parameters;
        parameters.changed(setup.trained_parameters());
        if is_model_damaged { setup.digests.record(parameters, setup.whole_parameters()) } else { Ok(()) }
    }
}
