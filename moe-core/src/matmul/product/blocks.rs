//! How a product is cut into tasks.

use crate::matmul::UNITS_PER_WORKER;
use crate::sys::{Segment, Task, TaskPlan};
use std::ops::Range;

/// The tasks of a chunk's second phase. A segment is a block of tokens in one part, and its units
/// are that part's strips. So a worker keeps its tokens in cache while the weights stream past.
pub struct Blocks {
    tokens: usize,
    count: usize,
    strips: usize,
    parts: usize,
}

impl Blocks {
    /// Blocks are as large as leaves enough units for `workers`.
    pub fn new(
        tokens: usize,
        block_tokens: Range<usize>,
        strips: usize,
        parts: usize,
        workers: usize,
    ) -> Self {
        let wanted = tokens * strips / (UNITS_PER_WORKER * workers);
        Self {
            tokens,
            count: tokens.div_ceil(wanted.max(block_tokens.start).min(block_tokens.end)),
            strips,
            parts,
        }
    }

    /// The most tokens in a block.
    pub fn block_tokens(&self) -> usize {
        self.tokens.div_ceil(self.count)
    }

    fn strips_before(&self, part: usize) -> usize {
        self.strips * part / self.parts
    }

    pub fn plan<'a>(
        &self,
        least_units: usize,
        most_units: usize,
        room: &'a mut [Segment],
    ) -> TaskPlan<'a> {
        let segments = &mut room[..self.parts * self.count];
        let mut end = 0;
        for (index, segment) in segments.iter_mut().enumerate() {
            let part = index / self.count;
            end += self.strips_before(part + 1) - self.strips_before(part);
            *segment = Segment {
                end,
                unit_cost: 1,
                least_units,
                most_units,
                part,
            };
        }
        TaskPlan::new(segments, self.parts)
    }

    pub fn tokens_of(&self, task: &Task) -> Range<usize> {
        let block = task.segment % self.count;
        self.tokens * block / self.count..self.tokens * (block + 1) / self.count
    }

    pub fn strips_of(&self, task: &Task) -> Range<usize> {
        let first = self.strips_before(task.segment / self.count);
        first + task.units.start..first + task.units.end
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use bytemuck::Zeroable;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::base::seeded(256))]

        #[test]
        fn tasks_cover_each_token_and_strip_once(
            tokens in 1..400usize,
            strips in 1..80usize,
            parts in 1..9usize,
            workers in 1..130usize,
        ) {
            let blocks = Blocks::new(tokens, 8..96, strips, parts, workers);
            let mut room = vec![Segment::zeroed(); parts * tokens.div_ceil(8)];
            let mut visits = vec![0; tokens * strips];
            for task in blocks.plan(2, 9, &mut room).undisturbed(workers, 2).iter().flatten() {
                prop_assert!((1..=blocks.block_tokens()).contains(&blocks.tokens_of(task).len()));
                for token in blocks.tokens_of(task) {
                    blocks.strips_of(task).for_each(|strip| visits[token * strips + strip] += 1);
                }
            }
            prop_assert!(blocks.block_tokens() <= 96 && visits.iter().all(|&count| count == 1));
        }
    }
}
