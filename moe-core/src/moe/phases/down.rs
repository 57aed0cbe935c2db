//! What becomes of the products of down: each token's are weighed, and kept for the sum.

use super::Phases;
use crate::format::STRIP;
use crate::moe::schedule::Work;
use crate::moe::vector::Products;
use crate::simd::{LANES, LINE, Routine, Simd, dispatch};
use std::ops::Range;

/// A larger band leaves the caches before it is summed, so its lines are written without being
/// fetched first.
const CACHED_BAND_BYTES: usize = 16 << 20;

impl Phases<'_> {
    /// Writes the weighted outputs of some strips, for each of a job's tokens.
    ///
    /// # Safety
    /// Down must be running, and nothing else may reach those outputs.
    pub(super) unsafe fn weigh(&self, work: &Work, strips: &Range<usize>, products: &[f32]) {
        let weigh = Weigh {
            phases: self,
            work,
            strips,
            products,
        };
        dispatch(self.isa, weigh)
    }
}

/// Only [`Phases::weigh`] makes one, and passes its duty on.
struct Weigh<'a> {
    phases: &'a Phases<'a>,
    work: &'a Work<'a>,
    strips: &'a Range<usize>,
    products: &'a [f32],
}

impl Routine for Weigh<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self {
            phases,
            work,
            strips,
            ..
        } = self;
        let schedule = &phases.schedule;
        let is_streamed = schedule.band_bytes(&work.strips) > CACHED_BAND_BYTES;
        let bias = phases.set.experts[work.job.expert][work.part]
            .down
            .bias(strips);
        let weighs_input = phases.weighs_input(work.job);
        let tokens = schedule
            .assignments(work.job)
            .iter()
            .zip(schedule.outputs_of_job(work, strips));
        for ((assignment, bytes), values) in
            tokens.zip(self.products.chunks_exact(strips.len() * STRIP))
        {
            let products = Products { values, bias };
            let weight = s.splat(if weighs_input { 1.0 } else { assignment.weight });
            // SAFETY: the task has these outputs.
            let out: &mut [[f32; LANES]] = unsafe { phases.expert_outputs.write(bytes) };
            assert!(out.as_ptr().addr().is_multiple_of(LINE));
            for (index, out) in out.iter_mut().enumerate() {
                let weighted = s.mul(products.at(s, index, 1.0), weight);
                if is_streamed {
                    // SAFETY: this is a whole line, which nothing reaches again before the fence.
                    unsafe { s.write_streaming(out.as_mut_ptr().cast(), weighted) };
                } else {
                    *out = s.to_floats(weighted);
                }
            }
        }
        if is_streamed {
            s.finish_streaming();
        }
    }
}
