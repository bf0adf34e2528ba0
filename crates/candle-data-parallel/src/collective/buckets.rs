//! Groups tensors into buckets, the units in which gradients travel, and orders them.
//! An *item* is the index of a tensor.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Tensor};

use crate::error::Result;
use crate::group::Communicator;

/// A bucket closes at this size, unless its [`Sizing`] says otherwise. A tensor at least as large has one to itself, and is not copied.
const BUCKET_BYTES: usize = 24 << 20;

const LARGEST_BYTES: usize = 4 * BUCKET_BYTES;
const SMALLEST_BYTES: usize = BUCKET_BYTES / 4;

/// Padded parts are whole multiples of this many elements, which keeps NCCL and vector loads on their fast paths.
const PART_UNIT: usize = 128;

/// How the sizes of buckets vary over a backward.
#[derive(Clone, Copy, PartialEq)]
pub enum Sizing {
    Even,
    /// Smaller towards the end, whose travel nothing hides. For a route that is busy throughout, and so must start early.
    SmallLate,
    /// The same, but large in the first half, whose travel has time to hide, since each bucket costs launches.
    LargeEarly,
    /// Large but for the last, for links on which the launches cost more than the travel.
    Large,
    /// Nothing overlaps the last gradients, so a large one among them is cut: one piece is summed while the next travels.
    CutTail,
}

impl Sizing {
    /// The bytes at which a bucket closes, while `ahead` of `all` have yet to come.
    fn limit(self, ahead: usize, all: usize) -> usize {
        match self {
            Self::Large if ahead > BUCKET_BYTES => LARGEST_BYTES,
            Self::LargeEarly if ahead > all / 2 => LARGEST_BYTES,
            Self::SmallLate | Self::LargeEarly if all > 2 * BUCKET_BYTES => ahead.clamp(SMALLEST_BYTES, BUCKET_BYTES),
            _ => BUCKET_BYTES,
        }
    }
}

/// A run of one tensor's elements in a bucket.
#[derive(Clone)]
pub struct Segment {
    pub item: usize,
    pub elements: Range<usize>,
    /// Where it starts in the bucket.
    pub at: usize,
}

pub struct Bucket {
    pub dtype: DType,
    pub len: usize,
    pub segments: Vec<Segment>,
}

pub struct Buckets {
    pub list: Vec<Bucket>,
    /// For each item, its buckets and its segment in each.
    pub places: Vec<Vec<(usize, usize)>>,
}

/// What one replica's backward is going to produce.
#[derive(Clone, Default)]
pub struct GradientOrder {
    /// The items that get a gradient, in the order in which they get it.
    pub items: Vec<usize>,
    /// If it waits for other replicas at collectives of the closure's: after how many items each of those comes.
    pub collectives: Option<Vec<usize>>,
}

/// What the replicas have agreed to exchange.
#[derive(Clone)]
pub struct Plan {
    /// Whether any replica has a gradient for each item.
    pub used: Arc<[bool]>,
    /// The buckets with a used item, in the order in which all replicas launch them.
    pub order: Arc<[usize]>,
    /// Whether a replica may wait for the others at a bucket while its backward is under way.
    pub overlaps: bool,
}

impl GradientOrder {
    /// Whether a replica may wait for the others at a gradient, in the middle of these backwards. Doing so while another
    /// waits at a closure's collective would be a deadlock.
    pub fn allow_waits(all: &[Arc<Self>]) -> bool {
        let waiting: Vec<_> = all.iter().filter(|order| order.collectives.is_some()).collect();
        waiting.windows(2).all(|pair| pair[0].items == pair[1].items && pair[0].collectives == pair[1].collectives)
    }
}

impl Segment {
    /// Its place in a tensor that holds its bucket.
    pub fn within(&self, bucket: &Tensor) -> Result<Tensor> {
        Ok(bucket.narrow(0, self.at, self.elements.len())?)
    }
}

impl Bucket {
    /// The length of each part, if they are padded to be equal. No part is ever longer.
    pub fn part_len(&self, owners: usize) -> usize {
        self.len.div_ceil(owners).next_multiple_of(PART_UNIT)
    }
}

impl Buckets {
    /// `items` are the types and sizes of tensors, roughly in the order of forward.
    pub fn new(items: &[(DType, usize)], sizing: Sizing) -> Self {
        let mut buckets = Self { list: Vec::new(), places: vec![Vec::new(); items.len()] };
        buckets.fill(items, sizing);
        buckets
    }

    /// As [`new`](Self::new), but the items that are `apart` share no bucket with the others.
    pub fn in_two_groups(items: &[(DType, usize)], apart: &[bool], sizing: Sizing) -> Self {
        let group = |wanted: bool| -> Vec<_> {
            items
                .iter()
                .zip(apart)
                .map(|(&(dtype, len), &apart)| (dtype, if apart == wanted { len } else { 0 }))
                .collect()
        };
        let mut buckets = Self::new(&group(false), sizing);
        buckets.fill(&group(true), sizing);
        buckets
    }

    fn fill(&mut self, items: &[(DType, usize)], sizing: Sizing) {
        let mut open: HashMap<DType, usize> = HashMap::new();
        let total: usize = items.iter().map(|&(dtype, len)| len * dtype.size_in_bytes()).sum();
        let mut ahead = total;
        // An embedding may be a third of the bytes, and is none of backward's time. So sizes follow the shared buckets.
        let all_bytes = items.iter().map(|&(dtype, len)| len * dtype.size_in_bytes());
        let shared: usize = all_bytes.filter(|&bytes| bytes < BUCKET_BYTES).sum();
        let mut shared_ahead = shared;
        for (item, &(dtype, len)) in items.iter().enumerate().rev().filter(|(_, (_, len))| *len > 0) {
            let bytes = len * dtype.size_in_bytes();
            ahead -= bytes;
            if bytes >= BUCKET_BYTES {
                let pieces =
                    if sizing == Sizing::CutTail && ahead < total / 5 { bytes.div_ceil(BUCKET_BYTES) } else { 1 };
                let piece = len.div_ceil(pieces);
                for start in (0..len).step_by(piece) {
                    let bucket = self.start(dtype);
                    self.add(bucket, item, start..len.min(start + piece));
                }
                continue;
            }
            let bucket = *open.entry(dtype).or_insert_with(|| self.start(dtype));
            self.add(bucket, item, 0..len);
            shared_ahead -= bytes;
            if self.list[bucket].len * dtype.size_in_bytes() >= sizing.limit(shared_ahead, shared) {
                open.remove(&dtype);
            }
        }
    }

    /// The number of elements of an item.
    pub fn len_of(&self, item: usize) -> usize {
        self.places[item].last().map_or(0, |&(bucket, segment)| self.list[bucket].segments[segment].elements.end)
    }

    fn start(&mut self, dtype: DType) -> usize {
        self.list.push(Bucket { dtype, len: 0, segments: Vec::new() });
        self.list.len() - 1
    }

    fn add(&mut self, index: usize, item: usize, elements: Range<usize>) {
        let bucket = &mut self.list[index];
        self.places[item].push((index, bucket.segments.len()));
        let at = bucket.len;
        bucket.len += elements.len();
        bucket.segments.push(Segment { item, elements, at });
    }

    /// The position in `items` of each bucket's last one, and whether each item is among them.
    fn full_at(&self, items: impl IntoIterator<Item = usize>) -> (Vec<Option<usize>>, Vec<bool>) {
        let mut full_at = vec![None; self.list.len()];
        let mut used = vec![false; self.places.len()];
        for (position, item) in items.into_iter().enumerate() {
            if !std::mem::replace(&mut used[item], true) {
                self.places[item].iter().for_each(|&(bucket, _)| full_at[bucket] = Some(position));
            }
        }
        (full_at, used)
    }

    /// Reorders items, from the order in which they are put to the one in which their sums arrive.
    pub fn sort_by_arrival(&self, items: &mut [usize]) {
        let (full_at, _) = self.full_at(items.iter().copied());
        items.sort_by_key(|&item| self.places[item].last().map(|&(bucket, _)| full_at[bucket]));
    }

    /// Meets the other members, whose branches may have used other items in another order.
    pub fn agree(&self, communicator: &Communicator, own: &GradientOrder) -> Result<Plan> {
        let all = communicator.exchange(("the start of backward", 0), Arc::new(own.clone()))?;
        let (full_at, used) = self.full_at(all.iter().flat_map(|order| &order.items).copied());
        let mut order: Vec<usize> = (0..self.list.len()).filter(|&bucket| full_at[bucket].is_some()).collect();
        order.sort_by_key(|&bucket| full_at[bucket]);
        Ok(Plan { used: used.into(), order: order.into(), overlaps: GradientOrder::allow_waits(&all) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FULL: usize = BUCKET_BYTES / 4;

    fn layout(lens: &[usize], sizing: Sizing) -> Vec<Vec<(usize, Range<usize>, usize)>> {
        let buckets = Buckets::new(&lens.iter().map(|&len| (DType::F32, len)).collect::<Vec<_>>(), sizing);
        let describe = |segment: &Segment| (segment.item, segment.elements.clone(), segment.at);
        buckets.list.iter().map(|bucket| bucket.segments.iter().map(describe).collect()).collect()
    }

    #[test]
    fn small_tensors_share_a_bucket_from_the_last_on_and_a_large_one_is_alone() {
        let expected = [vec![(4, 0..3, 0), (1, 0..FULL - 1, 3)], vec![(2, 0..FULL, 0)], vec![(0, 0..5, 0)]];
        assert_eq!(layout(&[5, FULL - 1, FULL, 0, 3], Sizing::Even), expected);
    }

    #[test]
    fn only_a_large_tensor_at_the_start_of_forward_is_cut() {
        let expected = [[(1, 0..2 * FULL, 0)], [(0, 0..FULL, 0)], [(0, FULL..2 * FULL, 0)]];
        assert_eq!(layout(&[2 * FULL, 2 * FULL], Sizing::CutTail), expected);
    }

    #[test]
    fn sizes_vary_over_backward_whatever_the_embedding() {
        let counts = |lens: &[usize], sizing| layout(lens, sizing).iter().map(Vec::len).collect::<Vec<_>>();
        let layers = [FULL / 4; 32];
        assert_eq!(counts(&layers, Sizing::SmallLate), [4, 4, 4, 4, 4, 4, 4, 2, 1, 1]);
        assert_eq!(counts(&layers, Sizing::LargeEarly), [16, 4, 4, 4, 2, 1, 1]);
        assert_eq!(counts(&layers, Sizing::Large), [16, 12, 4]);
        assert_eq!(counts(&[&[10 * FULL], &layers[..]].concat(), Sizing::LargeEarly), [16, 4, 4, 4, 2, 1, 1, 1]);
        assert_eq!(counts(&layers[..4], Sizing::SmallLate), [4]);
    }

    #[test]
    fn a_sum_arrives_with_the_last_item_of_its_bucket() {
        let buckets = Buckets::new(&[(DType::F32, 1), (DType::F64, 1), (DType::F32, 1)], Sizing::Even);
        let mut items = [2, 1, 0];
        buckets.sort_by_arrival(&mut items);
        assert_eq!(items, [1, 2, 0]);
    }
}
