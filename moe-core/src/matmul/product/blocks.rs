//! How a product is cut into tasks.

use crate::matmul::{UNITS_PER_WORKER, strip_cost, worthwhile_strips};
use crate::sys::{Segment, Task, TaskPlan};
use bytemuck::{Pod, Zeroable};
use std::ops::Range;

/// Each block of pairs reads its whole matrix. One of up to this size, such as a router's, stays
/// in cache, so its blocks may be smaller.
const CACHED_BYTES: usize = 4 << 20;
pub const LEAST_BLOCK_PAIRS_IF_CACHED: usize = 8;
const LEAST_BLOCK_PAIRS: usize = 64;

/// One matrix's share of a pass.
#[derive(Clone)]
pub struct Share {
    pub matrix: usize,
    /// Places in the pass's list of pairs.
    pub places: Range<usize>,
    /// The most pairs that a worker has room for.
    pub most_pairs: usize,
    pub strips: usize,
    pub strip_bytes: usize,
    pub steps: usize,
}

/// Some pairs of one matrix, by the strips of one part.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    pub matrix: usize,
    first_place: usize,
    pairs: usize,
    first_strip: usize,
}

impl Block {
    pub fn places(&self) -> Range<usize> {
        self.first_place..self.first_place + self.pairs
    }

    pub fn strips_of(&self, task: &Task) -> Range<usize> {
        self.first_strip + task.units.start..self.first_strip + task.units.end
    }
}

/// The tasks of a chunk's second phase. A segment is a block, and its units are strips. So a worker keeps
/// its tokens in cache while the weights stream past.
pub struct Blocks<'a> {
    /// One for each segment.
    pub blocks: &'a [Block],
    pub plan: TaskPlan<'a>,
}

impl<'a> Blocks<'a> {
    /// Blocks are as large as leaves enough units for `workers`. `most_strips` gives those that a worker
    /// has room for with so many pairs.
    pub fn new(
        shares: impl Iterator<Item = Share> + Clone,
        parts: usize,
        workers: usize,
        most_strips: impl Fn(usize) -> usize,
        (blocks, segments): (&'a mut [Block], &'a mut [Segment]),
    ) -> Self {
        let units = shares.clone().map(|it| it.places.len() * it.strips);
        let wanted = units.sum::<usize>() / (UNITS_PER_WORKER * workers);
        let (mut count, mut end) = (0, 0);
        for part in 0..parts {
            for share in shares.clone() {
                let least = match share.strips * share.strip_bytes {
                    ..=CACHED_BYTES => LEAST_BLOCK_PAIRS_IF_CACHED,
                    _ => LEAST_BLOCK_PAIRS,
                };
                let pairs = share.places.len();
                let of_share = pairs.div_ceil(wanted.max(least).min(share.most_pairs));
                let longest = pairs.div_ceil(of_share);
                let [first_strip, end_strip] = [part, part + 1].map(|it| share.strips * it / parts);
                for block in 0..of_share {
                    let [first, last] = [block, block + 1].map(|it| pairs * it / of_share);
                    blocks[count] = Block {
                        matrix: share.matrix,
                        first_place: share.places.start + first,
                        pairs: last - first,
                        first_strip,
                    };
                    end += end_strip - first_strip;
                    segments[count] = Segment {
                        end,
                        unit_cost: strip_cost(share.strip_bytes, longest),
                        least_units: worthwhile_strips(share.strip_bytes, share.steps, longest),
                        most_units: most_strips(longest),
                        part,
                    };
                    count += 1;
                }
            }
        }
        Self {
            blocks: &blocks[..count],
            plan: TaskPlan::new(&segments[..count], parts),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::vec;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::base::seeded(256))]

        #[test]
        fn tasks_cover_each_pair_and_strip_once(
            sizes in vec((1..400usize, 1..80usize), 1..4),
            parts in 1..9usize,
            workers in 1..130usize,
        ) {
            let mut all_pairs = 0;
            let shares = Vec::from_iter(sizes.iter().enumerate().map(|(matrix, &(pairs, strips))| {
                all_pairs += pairs;
                let places = all_pairs - pairs..all_pairs;
                Share { matrix, places, most_pairs: 96, strips, strip_bytes: 100_000, steps: 64 }
            }));
            let count = parts * (all_pairs / LEAST_BLOCK_PAIRS_IF_CACHED + sizes.len());
            let room = (&mut vec![Block::zeroed(); count][..], &mut vec![Segment::zeroed(); count][..]);
            let blocks = Blocks::new(shares.iter().cloned(), parts, workers, |_| 9, room);
            let mut visits = Vec::from_iter(shares.iter().flat_map(|it| vec![vec![0; it.strips]; it.places.len()]));
            for task in blocks.plan.undisturbed(workers, 2).iter().flatten() {
                let block = blocks.blocks[task.segment];
                prop_assert!((1..=96).contains(&block.places().len()) && task.units.len() <= 9);
                for place in block.places() {
                    prop_assert!(shares[block.matrix].places.contains(&place));
                    block.strips_of(task).for_each(|strip| visits[place][strip] += 1);
                }
            }
            prop_assert!(visits.iter().flatten().all(|&count| count == 1));
        }
    }
}
