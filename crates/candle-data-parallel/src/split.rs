//! Which rows go to which replica.

use std::ops::Range;

/// Consecutive rows on one replica.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Part {
    pub rank: usize,
    pub rows: Range<usize>,
}

/// The parts of a batch, in the order of their rows. None is empty.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Split(pub Vec<Part>);

/// The `index`th of `count` ranges that cover `0..len` and differ by one at most, the larger first.
pub(crate) fn even_part(len: usize, index: usize, count: usize) -> Range<usize> {
    let start = |index: usize| index * (len / count) + index.min(len % count);
    start(index)..start(index + 1)
}

impl Split {
    /// In proportion to `shares`, by largest remainder; then each shard in up to `pieces` parts.
    pub fn new(rows: usize, shares: &[f64], pieces: usize) -> Self {
        let total: f64 = shares.iter().sum();
        let quotas: Vec<f64> = shares.iter().map(|share| rows as f64 * share / total).collect();
        let mut counts: Vec<usize> = quotas.iter().map(|&quota| quota as usize).collect();
        // Rounded, so that remainders which are equal on paper go to the earlier replica.
        let remainder = |rank: usize| (quotas[rank].fract() * 1e9).round() as u64;
        let mut by_remainder: Vec<usize> = (0..shares.len()).filter(|&rank| shares[rank] > 0.0).collect();
        by_remainder.sort_by_key(|&rank| std::cmp::Reverse(remainder(rank)));
        let left_over = rows.saturating_sub(counts.iter().sum());
        by_remainder.iter().cycle().take(left_over).for_each(|&rank| counts[rank] += 1);

        let mut parts = Vec::new();
        let mut start = 0;
        for (rank, count) in counts.into_iter().enumerate() {
            for piece in 0..pieces.min(count) {
                let rows = even_part(count, piece, pieces);
                parts.push(Part { rank, rows: start + rows.start..start + rows.end });
            }
            start += count;
        }
        Self(parts)
    }

    pub fn rows(&self) -> usize {
        self.0.last().map_or(0, |part| part.rows.end)
    }

    pub fn sizes(&self) -> Vec<usize> {
        self.0.iter().map(|part| part.rows.len()).collect()
    }

    /// The replicas that have rows.
    pub fn ranks(&self) -> Vec<usize> {
        let mut ranks: Vec<usize> = self.0.iter().map(|part| part.rank).collect();
        ranks.dedup();
        ranks
    }
}
