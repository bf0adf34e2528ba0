//! The end of a step, and the only part of it that writes to weights or optimizer state.
//!
//! A failed step must change nothing, so the new weights wait in a [`Proposal`] until every replica
//! has succeeded. The commit allocates nothing on a GPU, so it cannot run out of memory halfway.

use candle_core::Tensor;
use runtime::kernel::Conversion;
use runtime::{Event, Stream, flat};

use super::context::{Setup, StepContext};
use super::shard::{Norms, Piece, Shard};
use super::whole::Replacement;
use crate::candle_internals::memory_of;
use crate::error::Result;
use crate::group::Communicator;

/// What a step is about to do to one shard.
#[derive(Default)]
pub(super) struct Proposal {
    /// The pieces that have a fused rule and a gradient, with that gradient.
    pub updates: Vec<(usize, Tensor)>,
    pub replacements: Vec<Replacement>,
    pub norms: Norms,
    /// The point at which the shard has its decision, and nothing reads its old state any more.
    pub decided: Event,
    /// The new weights that several ranks computed between them.
    pub arrivals: Vec<Arrival>,
    /// The points at which the other ranks have finished reading this one's memory.
    pub released: Vec<Event>,
    /// Memory that they may read until then.
    pub lent: Vec<Tensor>,
}

/// All the new weights of some trained variables.
pub(super) struct Arrival {
    pub variables: Vec<(usize, Tensor)>,
    pub arrived: Event,
    pub is_for_replica: bool,
    pub is_for_model: bool,
}

impl Setup {
    /// A replica's flat copy of a trained variable, unless it uses the model's own.
    pub fn copy_of(&self, rank: usize, trained: usize) -> Result<Option<Tensor>> {
        let parameter = self.trained[trained].parameter;
        let replica = &self.weights[rank];
        Ok(replica.is_copy[parameter].then(|| flat(&replica.tensors[parameter])).transpose()?)
    }

    pub fn digests_of(&self, trained: usize) -> Tensor {
        self.digests.of[self.trained[trained].parameter].clone()
    }
}

impl Shard {
    /// For a [`whole`](Shard::whole) shard: decides on its main stream, and runs the rules that are not fused. The
    /// arguments are those of [`decide`](Shard::decide).
    pub fn propose_whole(
        &self,
        step: &StepContext,
        communicator: &Communicator,
        gradients: Vec<(usize, Tensor)>,
        scale: f64,
        norm_is_local: bool,
    ) -> Result<Proposal> {
        let norms = self.decide(step, communicator, &Stream::main(&self.device)?, &gradients, scale, norm_is_local)?;
        let (others, updates): (Vec<_>, Vec<_>) =
            gradients.into_iter().partition(|(trained, _)| step.setup.needs_whole(*trained));
        let replacements = others.into_iter().map(|(trained, gradient)| self.replacement(step, trained, &gradient));
        Ok(Proposal { updates, replacements: replacements.collect::<Result<_>>()?, norms, ..Proposal::default() })
    }

    /// Applies the step to the pieces, on the main stream, if the decision says so. `mirror` gives a tensor that must
    /// follow a piece's weights, and `digests` those that must.
    pub fn commit(
        &self,
        step: &StepContext,
        proposal: &Proposal,
        mirror: impl Fn(&Piece) -> Result<Option<Tensor>>,
        digests: impl Fn(&Piece) -> Option<Tensor>,
    ) -> Result<()> {
        let stream = Stream::main(&self.device)?;
        stream.wait(&proposal.decided)?;
        // This repeats the arithmetic of any proposed weights in place, so the state needs no second copy.
        let mut updates = Vec::new();
        for (piece, gradient) in &proposal.updates {
            let piece = &self.pieces[*piece];
            let mut update = piece.update(gradient);
            update.mirror = mirror(piece)?;
            update.digests = digests(piece);
            updates.push((piece.trained, update));
        }
        self.update(step, &stream, updates)?;
        self.replace(step, &proposal.replacements, digests)?;
        let mut mirrored = Vec::new();
        for piece in proposal.replacements.iter().map(|replacement| &self.pieces[replacement.piece]) {
            mirrored.extend(mirror(piece)?.map(|mirror| Conversion::new(mirror, piece.weights.clone())));
        }
        stream.convert(&mirrored, None)?;
        if (0..step.setup.trained.len()).any(|trained| step.setup.needs_whole(trained)) {
            *self.last_decision.lock() = Some(stream.read_later(self.decision(step))?);
        }
        Ok(())
    }

    /// Commits a [`whole`](Shard::whole) shard and the replica of `rank`. If it `is_the_model`, its pieces are the
    /// model's own variables.
    pub fn commit_whole(&self, step: &StepContext, rank: usize, proposal: &Proposal, is_the_model: bool) -> Result<()> {
        let setup = &*step.setup;
        let mirror = |piece: &Piece| {
            Ok(setup.copy_of(rank, piece.trained)?.filter(|copy| memory_of(copy) != memory_of(&piece.weights)))
        };
        self.commit(step, proposal, mirror, |piece| is_the_model.then(|| setup.digests_of(piece.trained)))?;
        let stream = Stream::main(&self.device)?;
        if rank == 0 {
            setup.update_averages(&stream, self.decision(step))?;
        }
        Ok(proposal.released.iter().try_for_each(|event| stream.wait(event))?)
    }
}
