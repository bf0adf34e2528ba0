//! The end of a step, and the only part of it that writes to weights or optimizer state.
//!
//! A failed step must change nothing, so the new weights wait in a [`Proposal`] until every replica
//! has succeeded. The commit allocates nothing on a GPU, so it cannot run out of memory halfway.

use std::collections::HashSet;

use candle_core::Tensor;
use runtime::{Event, Stream, flat};

use super::context::StepContext;
use super::shard::{Gradients, Shard};
use crate::candle_internals::memory_of;
use crate::error::Result;

/// What a step is about to do on one rank.
#[derive(Default)]
pub(super) struct Proposal {
    pub changes: Vec<Change>,
    /// The point at which the shard has its decision.
    pub decided: Event,
    /// The points at which the other ranks have finished reading this one's memory.
    pub released: Vec<Event>,
}

/// What happens to one trained variable.
pub(super) struct Change {
    pub trained: usize,
    /// The shard's piece of the variable, if it has one, with that piece's gradient.
    pub update: Option<(usize, Tensor)>,
    /// All the new weights, if several ranks computed them, and the point at which they are here.
    pub gathered: Option<(Tensor, Event)>,
}

impl Proposal {
    /// For a shard of whole variables, which decided on its main stream.
    pub fn whole(gradients: Gradients, released: Vec<Event>) -> Self {
        let change = |(trained, gradient): (usize, Option<Tensor>)| {
            Some(Change { trained, update: Some((trained, gradient?)), gathered: None })
        };
        Self { changes: gradients.into_iter().enumerate().filter_map(change).collect(), released, ..Self::default() }
    }

    /// Applies the step, if the decision says so, to the shard and the replica of `rank`, and to the model if
    /// this rank `updates_model`.
    pub fn commit(&self, step: &StepContext, rank: usize, shard: &Shard, updates_model: bool) -> Result<()> {
        let setup = &*step.setup;
        let replica = &setup.weights[rank];
        let stream = Stream::main(&shard.device)?;
        stream.wait(&self.decided)?;
        let fingerprint = updates_model.then(|| {
            let changing: HashSet<usize> =
                self.changes.iter().map(|change| setup.trained[change.trained].parameter).collect();
            setup.replication.fingerprint.record(&setup.replication.parameters, |index| !changing.contains(&index))
        });
        let fingerprint = fingerprint.transpose()?;
        for Change { trained, update, gathered } in &self.changes {
            let parameter = setup.trained[*trained].parameter;
            let copy = replica.is_copy[parameter].then(|| flat(&replica.tensors[parameter])).transpose()?;
            // Where all of the variable's new weights are on this rank.
            let mut newest = None;
            if let Some((values, arrived)) = gathered {
                stream.wait(arrived)?;
                newest = if updates_model { Some(flat(setup.variable(*trained))?) } else { copy.clone() };
                newest.iter().try_for_each(|target| stream.convert(target, values, Some(shard.decision(step))))?;
            }
            if let Some((piece, gradient)) = update {
                // This repeats the proposal's arithmetic in place, so the state needs no second copy.
                let piece = &shard.pieces[*piece];
                shard.update(step, &stream, piece, gradient, None)?;
                newest.get_or_insert_with(|| piece.weights.clone());
            }
            if let Some((copy, newest)) = copy.zip(newest).filter(|(copy, newest)| memory_of(copy) != memory_of(newest))
            {
                stream.convert(&copy, &newest, None)?;
            }
            fingerprint.iter().try_for_each(|fingerprint| fingerprint.add(parameter))?;
        }
        Ok(self.released.iter().try_for_each(|event| stream.wait(event))?)
    }
}
