//! The product of some tokens with floats in place that are stored as `[K, N]`.
//!
//! The strips of a call are one run of bytes in each stored row, and memory is fastest with whole rows. So gate
//! and up go together, and `kernels::along_columns` sweeps through both. Where that kernel is not the fastest,
//! the weights are staged for the usual ones:
//!
//! ```text
//! for each window of 128 inputs:
//!     for each two strips:
//!         stage their four panels
//!         sums += kernel(the staged strips, the tokens' columns of the window)
//! ```
//!
//! Where the outputs of gate and up alternate, the two strips are gate's and up's of the same number.

use super::StoredColumns;
use super::columns::StageColumns;
use super::multiply::{AddWindow, Outputs, STAGED_STRIP_BYTES, STAGING_BYTES, SUM_BYTES, runs};
use crate::base::even_runs;
use crate::format::{STEP, STRIP};
use crate::matmul::call::{CheckedTokens, Operands, SCRATCH_BYTES};
use crate::matmul::kernels::along_columns::{ColumnKernel, GroupSums};
use crate::matmul::kernels::prefetch::{Ahead, LaterRuns};
use crate::matmul::{Multiplier, Pieces};
use crate::simd::{LANES, Routine, Simd, dispatch};
use std::iter::empty;
use std::ops::Range;

const WINDOW_STEPS: usize = 4;

/// Some strips of a matrix, or of gate and of up.
pub(in crate::matmul) struct ColumnProduct<'a> {
    pub columns: &'a StoredColumns<'a>,
    pub strips: Range<usize>,
    /// The first weight that this thread is likely to read next.
    pub next: *const u8,
    /// `[token][row]`.
    pub out: &'a mut [f32],
    /// Up's weights and products, if `columns` are gate's.
    pub up: Option<(&'a StoredColumns<'a>, &'a mut [f32])>,
}

impl Multiplier<'_> {
    /// Overwrites the product's outputs.
    pub(in crate::matmul) fn multiply_inputs_first(
        self,
        product: ColumnProduct,
        tokens: &CheckedTokens,
        scratch: &mut [u8],
    ) {
        // The two ways differ in the order of their sums, so the choice follows the expert's tokens.
        if let Some(kernel) = self.kernel.along_columns(self.tokens) {
            return self.in_sweeps(kernel, product, tokens, scratch);
        }
        let ColumnProduct {
            columns,
            strips,
            next,
            out,
            up,
        } = product;
        match up {
            Some((up, of_up)) if !columns.is_interleaved => {
                let start_of_up = up.address_of(0, strips.start);
                self.in_staged_windows(
                    columns,
                    tokens,
                    strips.clone(),
                    start_of_up,
                    [out, &mut []],
                    scratch,
                );
                self.in_staged_windows(up, tokens, strips, next, [of_up, &mut []], scratch);
            }
            up => {
                let outs = [out, up.map(|(_, of_up)| of_up).unwrap_or_default()];
                self.in_staged_windows(columns, tokens, strips, next, outs, scratch);
            }
        }
    }

    /// Each sweep takes as many strips as the scratch has room for the sums of.
    fn in_sweeps(
        self,
        kernel: ColumnKernel,
        product: ColumnProduct,
        tokens: &CheckedTokens,
        scratch: &mut [u8],
    ) {
        let ColumnProduct {
            columns,
            strips,
            next,
            out,
            up,
        } = product;
        let (up, of_up) = up.unzip();
        let both = [columns, up.unwrap_or(columns)];
        let matrices = &both[..1 + usize::from(up.is_some() && !columns.is_interleaved)];
        let mut outs = [out, of_up.unwrap_or_default()];
        let strip_sums = tokens.count() * (1 + usize::from(up.is_some()));
        let room: &mut [GroupSums] = bytemuck::cast_slice_mut(
            &mut scratch
                [..SCRATCH_BYTES + STAGING_BYTES / size_of::<GroupSums>() * size_of::<GroupSums>()],
        );
        for run in even_runs(strips.len(), room.len() / strip_sums) {
            let [first, end] =
                [run.start, run.end].map(|strip| (strips.start + strip) * columns.strip_bytes());
            let bytes = first..end.min(columns.row_bytes);
            let groups = bytes.len().div_ceil(STRIP * columns.element_bytes);
            let sums = &mut room[..run.len() * strip_sums];
            sums.fill([[0.0; LANES]; 2]);
            let next = if run.end < strips.len() {
                columns.address_of(0, strips.start + run.end)
            } else {
                next
            };
            // The last strip of interleaved weights may lack its second group, whose sums then stay zero.
            tokens.multiply_along_columns(
                matrices,
                bytes,
                next,
                &mut sums[..matrices.len() * groups * tokens.count()],
            );
            let arrange = Arrange {
                sums,
                tokens,
                factor: self.matrix.form.factor,
                splits_by_parity: kernel.splits_by_parity,
                is_interleaved: columns.is_interleaved,
                strips: run,
                all_strips: strips.len(),
                outs: &mut outs,
            };
            dispatch(self.matrix.form.isa(), arrange);
        }
    }

    /// Overwrites `out`, and for interleaved weights `of_up` too.
    fn in_staged_windows(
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
        let strips_at_once = if columns.is_interleaved { 1 } else { 2 };
        let pitch = strips.len() * STRIP;
        let run_bytes = strips.len() * columns.strip_bytes();
        for steps in runs(form.layout.steps, WINDOW_STEPS) {
            let layout = &form.layout.with_steps(steps.len(), WINDOW_STEPS);
            let next_window = match steps.end < form.layout.steps {
                true => columns.address_of(steps.end * STEP, strips.start),
                false => next,
            };
            let later = &mut LaterRuns::new(
                &[next_window],
                run_bytes,
                columns.pitch,
                WINDOW_STEPS * STEP,
                next,
            );
            // A kernel prefetches as it multiplies, which hides the wait, but only in two runs of bytes. So
            // each of its calls takes two of the window's last rows, and staging takes the others.
            let (inputs, calls) = (steps.len() * STEP, strips.len().div_ceil(strips_at_once));
            let of_kernel = (2 * calls).min(inputs);
            let mut of_kernel_from = next_window.wrapping_add((inputs - of_kernel) * columns.pitch);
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
                    bytes: run_bytes,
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

/// Puts the sums of a sweep in the order of their outputs.
struct Arrange<'a, 'b> {
    sums: &'a [GroupSums],
    tokens: &'a CheckedTokens<'a>,
    factor: f32,
    splits_by_parity: bool,
    is_interleaved: bool,
    /// Those of the sweep, among all that `outs` have for a token.
    strips: Range<usize>,
    all_strips: usize,
    /// The second is empty unless there is an up.
    outs: &'a mut [&'b mut [f32]; 2],
}

impl Routine for Arrange<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let (count, strips) = (self.tokens.count(), self.strips.len());
        let outs = self.outs.iter_mut().filter(|out| !out.is_empty());
        for (matrix, out) in outs.enumerate() {
            let out = out.as_chunks_mut::<STRIP>().0;
            for (token, scale) in self.tokens.scales().enumerate() {
                let factor = self.factor * scale;
                let out = &mut out[token * self.all_strips..][self.strips.clone()];
                for (strip, out) in out.iter_mut().enumerate() {
                    let group = if self.is_interleaved {
                        2 * strip
                    } else {
                        matrix * strips + strip
                    };
                    let first = self.sums[group * count + token];
                    let second =
                        self.sums[(group + usize::from(self.is_interleaved)) * count + token];
                    // Each of these loops becomes a few permutations. Gate has the even columns, and up the odd.
                    match (self.is_interleaved, self.splits_by_parity) {
                        (false, false) => {
                            scaled(out, factor, |row| first[row / LANES][row % LANES])
                        }
                        (false, true) => scaled(out, factor, |row| first[row % 2][row / 2]),
                        (true, true) => scaled(out, factor, |row| {
                            [&first, &second][row / LANES][matrix][row % LANES]
                        }),
                        (true, false) => scaled(out, factor, |row| {
                            [&first, &second][row / LANES].as_flattened()
                                [2 * (row % LANES) + matrix]
                        }),
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn scaled(out: &mut [f32; STRIP], factor: f32, sum_of: impl Fn(usize) -> f32) {
    for row in 0..STRIP {
        out[row] = factor * sum_of(row);
    }
}
