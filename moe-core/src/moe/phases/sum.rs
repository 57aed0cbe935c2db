//! The phase that adds up each token's experts in one band, and writes the output.

use super::Phases;
use crate::base::Result;
use crate::format::STRIP;
use crate::simd::{Add, dispatch, narrow};
use crate::sys::{Claim, Crew, Segment, TaskPlan};
use std::ops::Range;

/// A unit is one token by at most this many strips, whose sums stay in the first-level cache.
const UNIT_STRIPS: usize = 32;
/// Fewer bytes are added sooner than another worker can join.
const BYTES_PER_WORKER: usize = 64 << 10;

impl Phases<'_> {
    /// # Safety
    /// Down must have ended for this band, and nothing else may run meanwhile.
    pub(super) unsafe fn sum(&self, crew: &mut Crew, band: &Range<usize>) -> Result<()> {
        let pending = self.tokens.pending;
        let per_token = band.len().div_ceil(UNIT_STRIPS);
        let segments = [Segment::of(pending.len() * per_token)];
        let workers = self.schedule.band_bytes(band) / BYTES_PER_WORKER;
        crew.run(
            TaskPlan::new(&segments, 1).on_at_most(workers),
            |own, claims| {
                let [results, _] = self.scratch.worker.of_worker(own).results;
                for unit in claims.flat_map(|Claim { task, .. }| task.units) {
                    let token = unit / per_token;
                    let first = band.start + unit % per_token * UNIT_STRIPS;
                    let strips = first..band.end.min(first + UNIT_STRIPS);
                    if pending[token] != 0 {
                        // SAFETY: no other unit has these strips of this token.
                        unsafe { self.sum_token(token, band, &strips, results.products) };
                    }
                }
            },
        )
    }

    /// # Safety
    /// Down must have ended for this band, and nothing else may reach this share of the output.
    unsafe fn sum_token(
        &self,
        token: usize,
        band: &Range<usize>,
        strips: &Range<usize>,
        room: &mut [f32],
    ) {
        let sum = &mut room[..strips.len() * STRIP];
        sum.fill(0.0);
        let places = self.schedule.outputs_of_token(token, band, strips);
        // SAFETY: nothing writes the experts' outputs once down has ended.
        let mut outputs = places
            .map(|bytes| unsafe { self.expert_outputs.read::<f32>(bytes) })
            .peekable();
        while let Some(values) = outputs.next() {
            let next = outputs.peek().unwrap_or(&values).as_ptr();
            dispatch(self.isa, Add { values, next, sum });
        }
        let hidden = self.set.layout.hidden;
        let edge =
            |strip: usize| (token * hidden + hidden.min(strip * STRIP)) * self.output_dtype.size();
        // SAFETY: the caller rules out any other access to these strips of this token.
        let out = unsafe { self.output.write(edge(strips.start)..edge(strips.end)) };
        narrow(self.isa, sum, self.output_dtype, out);
    }
}
