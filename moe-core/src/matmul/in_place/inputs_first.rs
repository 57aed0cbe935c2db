//! The product of some tokens with floats in place that are stored as `[K, N]`.
//!
//! ```text
//! for each window of 64 or 128 inputs:
//!     for each two strips:
//!         stage their four panels
//!         sums += kernel(the staged strips, the tokens' columns of the window)
//! ```
//!
//! Windows are the outer loop, since the strips of a call are one run of bytes in each stored row. The next
//! window's runs are prefetched meanwhile.
//!
//! Where the outputs of gate and up alternate, a line of memory has weights of both. Then the two strips are
//! gate's and up's of the same number, and one call gives both products.

use super::StoredColumns;
use super::columns::{LaterInputs, StageColumns};
use super::multiply::{AddWindow, Outputs, STAGED_STRIP_BYTES, SUM_BYTES, runs};
use crate::format::{STEP, STRIP};
use crate::matmul::call::{CheckedTokens, Operands, SCRATCH_BYTES};
use crate::matmul::kernels::prefetch::Ahead;
use crate::matmul::{Multiplier, Pieces};
use crate::simd::dispatch;
use std::iter::empty;
use std::ops::Range;

/// Up to so many tokens, memory is the limit, and short windows keep the prefetched rows in the caches.
const FEW_TOKENS: usize = 8;

impl Multiplier<'_> {
    /// Overwrites `out`, `[token][row]`, and for interleaved weights `of_up` likewise. `next` is the first
    /// weight that this thread is likely to read next.
    pub(in crate::matmul) fn multiply_inputs_first(
        self,
        columns: &StoredColumns,
        tokens: &CheckedTokens,
        strips: Range<usize>,
        next: *const u8,
        [out, of_up]: [&mut [f32]; 2],
        scratch: &mut [u8],
    ) {
        let form = &self.matrix.form;
        let (staged, scratch) = scratch.split_at_mut(STAGED_STRIP_BYTES);
        let (sums, scratch) = scratch.split_at_mut(SUM_BYTES);
        let sums: &mut [f32] = &mut bytemuck::cast_slice_mut(sums)[..tokens.count() * 2 * STRIP];
        // Windows set the order of the sums, so they follow the expert's tokens rather than this call's.
        let window_steps = if self.tokens <= FEW_TOKENS { 2 } else { 4 };
        let strips_at_once = if columns.is_interleaved { 1 } else { 2 };
        let pitch = strips.len() * STRIP;
        for steps in runs(form.layout.steps, window_steps) {
            let layout = &form.layout.with_steps(steps.len(), window_steps);
            let later = &mut LaterInputs {
                row: match steps.end < form.layout.steps {
                    true => columns.address_of(steps.end * STEP, strips.start),
                    false => next,
                },
                pitch: columns.pitch,
                row_bytes: strips.len() * columns.strip_bytes(),
                taken: 0,
            };
            // A kernel prefetches as it multiplies, which hides the wait, but only in two runs of bytes. So
            // each of its calls takes two of the window's last rows, and staging takes the others.
            let (inputs, calls) = (steps.len() * STEP, strips.len().div_ceil(strips_at_once));
            let of_kernel = (2 * calls).min(inputs);
            let mut of_kernel_from = later.row.wrapping_add((inputs - of_kernel) * columns.pitch);
            for strip in strips.clone().step_by(strips_at_once) {
                let stage = StageColumns {
                    columns,
                    strip,
                    steps: steps.clone(),
                    layout,
                    staged,
                    later,
                    prefetching_inputs: inputs - of_kernel,
                };
                dispatch(form.isa(), stage);
                let ahead = Ahead {
                    at: of_kernel_from,
                    gap: columns.pitch,
                    bytes: later.row_bytes,
                };
                of_kernel_from = of_kernel_from.wrapping_add(2 * columns.pitch);
                let staged_strips = if columns.is_interleaved || strip + 1 < strips.end {
                    2
                } else {
                    1
                };
                let sums = &mut sums[..tokens.count() * staged_strips * STRIP];
                let operands = Operands {
                    layout,
                    weights: &staged[..staged_strips * layout.strip_bytes()],
                    pieces: Pieces::WHOLE,
                    next: ahead.at,
                    ahead: Some(ahead),
                    first_step: steps.start,
                    out: sums,
                    later_pieces: &mut [],
                    scratch: &mut scratch[..SCRATCH_BYTES],
                };
                tokens.multiply(operands, form.factor, empty());
                for index in 0..staged_strips {
                    let values = match columns.is_interleaved && index == 1 {
                        true => &mut of_up[(strip - strips.start) * STRIP..],
                        false => &mut out[(strip - strips.start + index) * STRIP..],
                    };
                    let add = AddWindow {
                        sums: &sums[index * STRIP..],
                        sums_pitch: staged_strips * STRIP,
                        out: &mut Outputs { values, pitch },
                        factor: 1.0,
                        is_first: steps.start == 0,
                    };
                    dispatch(form.isa(), add);
                }
            }
        }
    }
}
