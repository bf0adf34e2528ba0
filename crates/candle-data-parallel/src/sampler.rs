//! Splits the indices of a data set.

use layers::replay::mix;

use crate::error::{Result, invalid};
use crate::split::even_part;

/// The indices of a data set, shuffled for each epoch and cut into shards that are always disjoint
/// and complete, and differ by one index at most. Every shard must use the same seed and epoch.
///
/// ```
/// use candle_data_parallel::Sampler;
///
/// let all = Sampler::new(10).shuffle(7);
/// let mut seen = Vec::new();
/// for island in 0..2 {
///     for device in 0..2 {
///         seen.extend(all.shard(island, 2)?.shard(device, 2)?.epoch(0));
///     }
/// }
/// seen.sort();
/// assert_eq!(seen, (0..10).collect::<Vec<_>>());
/// # Ok::<(), candle_data_parallel::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sampler {
    len: usize,
    seed: Option<u64>,
    /// This shard's positions in the epoch's order.
    start: usize,
    end: usize,
}

impl Sampler {
    /// The indices `0..len`, in order.
    pub fn new(len: usize) -> Self {
        Self { len, seed: None, start: 0, end: len }
    }

    /// Shuffles the whole data set anew in each epoch, before it is cut. The order for a seed and
    /// an epoch is the same on every machine and in every version of this crate.
    #[must_use]
    pub fn shuffle(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// The `index`th of `count` shards of this sampler, which may itself be a shard.
    pub fn shard(self, index: usize, count: usize) -> Result<Self> {
        if index >= count {
            invalid!(
                "`index` {index} is not below `count` {count}: shards are numbered from 0, and there is at least one"
            );
        }
        let part = even_part(self.end - self.start, index, count);
        Ok(Self { start: self.start + part.start, end: self.start + part.end, ..self })
    }

    /// The number of this shard's indices in an epoch.
    pub(crate) fn count(&self) -> usize {
        self.end - self.start
    }

    /// The most indices that an epoch may list or shuffle.
    pub const MAX_LEN: usize = u32::MAX as usize;

    /// This shard's indices in epoch `n`. Where [`try_epoch`](Self::try_epoch) fails, this warns and gives none.
    pub fn epoch(&self, n: usize) -> Vec<usize> {
        self.try_epoch(n)
            .inspect_err(|error| runtime::warn(&format!("the epoch is empty: {error}")))
            .unwrap_or_default()
    }

    /// As [`epoch`](Self::epoch), with an error past [`MAX_LEN`](Self::MAX_LEN), or if memory is short.
    /// Shuffling takes 8 bytes for each index of the whole data set.
    pub fn try_epoch(&self, n: usize) -> Result<Vec<usize>> {
        let listed = if self.seed.is_some() { 0..self.len } else { self.start..self.end };
        let mut order = Vec::new();
        if listed.len() > Self::MAX_LEN || order.try_reserve_exact(listed.len()).is_err() {
            invalid!(
                "the sampler's `len` asks for {} indices at once, and the limit is {} or the free memory: sample blocks of rows",
                listed.len(),
                Self::MAX_LEN
            );
        }
        order.extend(listed);
        let Some(seed) = self.seed else { return Ok(order) };
        // Not `rand`, whose shuffles may change between versions: a resumed run needs its old order.
        let stream = mix(mix(seed) ^ n as u64);
        for position in 0..self.end {
            let random = mix(stream.wrapping_add(mix(position as u64)));
            order.swap(position, position + ((u128::from(random) * (self.len - position) as u128) >> 64) as usize);
        }
        order.truncate(self.end);
        order.drain(..self.start);
        order.shrink_to_fit();
        Ok(order)
    }
}
