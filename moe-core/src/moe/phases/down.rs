//! What becomes of the products of down: each token's are weighed, and kept for the sum.

use super::Phases;
use super::gemm::Gemm;
use super::inputs::with_list;
use crate::format::N_TILE;
use crate::matmul::{Multiplier, Staging};
use crate::moe::schedule::JobPart;
use crate::moe::scratch::WorkerScratch;
use crate::moe::vector::Products;
use crate::simd::{LANES, LINE, Simd, dispatch};
use std::ops::Range;

/// A larger output chunk leaves the caches before it is summed, so its lines are written without being
/// fetched first.
const CACHED_OUTPUT_CHUNK_BYTES: usize = 16 << 20;

pub(super) struct Down<'a>(pub &'a Phases<'a>);

impl Gemm for Down<'_> {
    fn multiplier(&self, work: &JobPart, _: usize) -> Multiplier<'_> {
        let down = &self.0.set.experts[work.job.expert][work.part].down;
        down.multiplier(self.0.tokens.tier, work.job.expert_tokens)
    }

    unsafe fn with_encoded_tokens(
        &self,
        work: &JobPart,
        _: Multiplier,
        _: (&mut [u8], &mut Staging),
        mut visit: impl FnMut(usize, &[&[u8]]),
    ) {
        let bytes = self.0.schedule.encoded_tokens(work.job, work.part);
        // SAFETY: gate and up have ended, and nothing else writes the activations.
        let all: &[u8] = unsafe { self.0.activations.read(bytes) };
        with_list(
            all.chunks_exact(all.len() / work.job.tokens),
            |encoded_tokens| visit(0, encoded_tokens),
        );
    }

    unsafe fn epilogue(&self, work: &JobPart, n_tiles: &Range<usize>, scratch: &mut WorkerScratch) {
        let (phases, products) = (self.0, &*scratch.results[0].products);
        // SAFETY: only this epilogue has these N tiles of these assignments.
        unsafe { weigh(phases, work, n_tiles, products) }
    }
}

/// Writes the weighted outputs of some N tiles, for each of a job's tokens.
///
/// # Safety
/// Nothing else may reach those outputs meanwhile.
unsafe fn weigh(phases: &Phases, work: &JobPart, n_tiles: &Range<usize>, products: &[f32]) {
    dispatch!(phases.isa, |s| {
        let schedule = &phases.schedule;
        let is_streamed = schedule.output_chunk_bytes(&work.n_tiles) > CACHED_OUTPUT_CHUNK_BYTES;
        let bias = phases.set.experts[work.job.expert][work.part]
            .down
            .bias(n_tiles);
        let weighs_input = phases.weighs_input(work.job);
        let tokens = schedule
            .jobs
            .assignments_of(work.job)
            .iter()
            .zip(schedule.outputs_of_job(work, n_tiles));
        for ((assignment, bytes), values) in
            tokens.zip(products.chunks_exact(n_tiles.len() * N_TILE))
        {
            let products = Products { values, bias };
            let weight = s.splat(if weighs_input { 1.0 } else { assignment.weight });
            // SAFETY: nothing else reaches these N tiles of these assignments.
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
    })
}
