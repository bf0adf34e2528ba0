//! The tensors of sharded weights in a checkpoint. They pass between the devices and the file a few elements at a time.

use std::collections::BTreeMap;

use candle_core::Tensor;
use layers::sharding::{ShardedWeight, chunks, placeholder, upload_chunk};

use super::context::Setup;
use super::shard::{Piece, fill_master};
use crate::checkpoint::{Entry, Reader};
use crate::error::Result;

/// Each of a weight's parts, with the element at which it starts.
fn parts_of(weight: &ShardedWeight, ranks: usize) -> impl Iterator<Item = (usize, Tensor)> {
    (0..ranks).filter_map(|rank| Some((weight.elements(rank).start, weight.part(rank)?.values.clone())))
}

/// The entry of the weight that `tensor` stands for, if it is a placeholder.
pub(super) fn weight_entry(setup: &Setup, tensor: &Tensor) -> Option<Entry> {
    let weight = placeholder::weight_of(tensor)?;
    let parts = parts_of(&weight, setup.weights.len()).map(|(_, part)| part).collect();
    Some(Entry { dtype: weight.dtype, shape: weight.shape.clone(), parts })
}

/// The entries that the tensors of these pieces make up. They come in the order of their ranks.
pub(super) fn state_entries<'a>(
    setup: &Setup,
    stored: impl Iterator<Item = (String, &'a Piece, &'a Tensor)>,
) -> BTreeMap<String, Entry> {
    let mut entries = BTreeMap::new();
    for (name, piece, values) in stored {
        let shape = setup.variable(piece.trained).shape().clone();
        entries
            .entry(name)
            .or_insert(Entry { dtype: values.dtype(), shape, parts: Vec::new() })
            .parts
            .push(values.clone());
    }
    entries
}

/// Calls `write` with each run of `part`, and the same elements of the file's `name`, in which the part begins at `start`.
fn stream_into(
    part: &Tensor,
    file: &Reader,
    name: &str,
    start: usize,
    write: impl Fn(&Tensor, Tensor) -> Result<()>,
) -> Result<()> {
    for chunk in chunks(part.elem_count()) {
        write(&part.narrow(0, chunk.start, chunk.len())?, file.run(name, start + chunk.start..start + chunk.end)?)?;
    }
    Ok(())
}

/// Fills one of a piece's tensors.
pub(super) fn restore_state(piece: &Piece, values: &Tensor, file: &Reader, name: &str) -> Result<()> {
    stream_into(values, file, name, piece.elements.start, |run, stored| Ok(upload_chunk(run, &stored)?))
}

/// Parts with more bits than the model keep those that round to the stored value.
pub(super) fn restore_weight(setup: &Setup, weight: &ShardedWeight, file: &Reader, name: &str) -> Result<()> {
    let write = |run: &Tensor, stored: Tensor| {
        if run.dtype() == stored.dtype() {
            return Ok(upload_chunk(run, &stored)?);
        }
        fill_master(run, &stored)?;
        Ok(runtime::synchronize(std::slice::from_ref(run.device()))?)
    };
    parts_of(weight, setup.weights.len()).try_for_each(|(start, part)| stream_into(&part, file, name, start, write))
}
