//! The phase that adds up each token's experts in one output chunk, and writes the output.

use super::Phases;
use crate::base::Result;
use crate::format::N_TILE;
use crate::simd::{add, narrow};
use crate::sys::{Claim, Segment, TaskPlan, Team};
use std::ops::Range;

/// A unit is one token by at most this many N tiles, whose sums stay in the first-level cache.
const UNIT_N_TILES: usize = 32;
/// Fewer bytes are added sooner than another worker can join.
const BYTES_PER_WORKER: usize = 64 << 10;

impl Phases<'_> {
    /// # Safety
    /// Down must have ended for this output chunk, and nothing else may run meanwhile.
    pub(super) unsafe fn sum(&self, team: &mut Team, output_chunk: &Range<usize>) -> Result<()> {
        let pending = self.tokens.pending;
        let per_token = output_chunk.len().div_ceil(UNIT_N_TILES);
        let segments = [Segment::of(pending.len() * per_token)];
        let workers = self.schedule.output_chunk_bytes(output_chunk) / BYTES_PER_WORKER;
        team.run(
            TaskPlan::new(&segments, 1).on_at_most(workers),
            |own, claims| {
                let [results, _] = self.scratch.worker.of_worker(own).results;
                for unit in claims.flat_map(|Claim { task, .. }| task.units) {
                    let token = unit / per_token;
                    let first = output_chunk.start + unit % per_token * UNIT_N_TILES;
                    let n_tiles = first..output_chunk.end.min(first + UNIT_N_TILES);
                    if pending[token] != 0 {
                        // SAFETY: no other unit has these N tiles of this token.
                        unsafe { self.sum_token(token, output_chunk, &n_tiles, results.products) };
                    }
                }
            },
        )
    }

    /// # Safety
    /// Down must have ended for this output chunk, and nothing else may reach this share of the output.
    unsafe fn sum_token(
        &self,
        token: usize,
        output_chunk: &Range<usize>,
        n_tiles: &Range<usize>,
        buffer: &mut [f32],
    ) {
        let sum = &mut buffer[..n_tiles.len() * N_TILE];
        sum.fill(0.0);
        let places = self.schedule.outputs_of_token(token, output_chunk, n_tiles);
        // SAFETY: nothing writes the experts' outputs once down has ended.
        let mut outputs = places
            .map(|bytes| unsafe { self.expert_outputs.read::<f32>(bytes) })
            .peekable();
        while let Some(values) = outputs.next() {
            let next = outputs.peek().unwrap_or(&values).as_ptr();
            add(self.isa, values, next, sum);
        }
        let hidden = self.set.layout.hidden;
        let edge = |n_tile: usize| {
            (token * hidden + hidden.min(n_tile * N_TILE)) * self.output_dtype.size()
        };
        // SAFETY: the caller rules out any other access to these N tiles of this token.
        let out = unsafe { self.output.write(edge(n_tiles.start)..edge(n_tiles.end)) };
        narrow(self.isa, sum, self.output_dtype, out);
    }
}
