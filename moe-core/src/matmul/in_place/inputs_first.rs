//! The product of some tokens with floats in place that are stored as `[K, N]`.
//!
//! The N tiles of a call are one run of bytes in each stored row, and memory is fastest with whole rows. So gate
//! and up go together, and `kernels::along_columns` sweeps through both. Where that kernel is not the fastest,
//! the weights are staged for the usual ones:
//!
//! ```text
//! for each window of 128 inputs:
//!     for each two N tiles:
//!         stage their four panels
//!         sums += kernel(the staged N tiles, the tokens' columns of the window)
//! ```
//!
//! Where the outputs of gate and up alternate, the two N tiles are gate's and up's of the same number.

use super::StoredColumns;
use super::columns::StageColumns;
use super::multiply::{AddWindow, Outputs, STAGED_N_TILE_BYTES, STAGING_BYTES, SUM_BYTES, runs};
use crate::base::even_runs;
use crate::format::{K_TILE, N_TILE};
use crate::matmul::call::{CheckedTokens, Operands, SCRATCH_BYTES};
use crate::matmul::kernels::along_columns::{ColumnKernel, GroupSums};
use crate::matmul::kernels::prefetch::{Ahead, LaterRuns};
use crate::matmul::{KSplits, Multiplier};
use crate::simd::{Isa, LANES, Simd, dispatch};
use std::iter::empty;
use std::ops::Range;

const WINDOW_K_TILES: usize = 4;

/// Some N tiles of a matrix, or of gate and of up.
pub(in crate::matmul) struct ColumnProduct<'a> {
    pub columns: &'a StoredColumns<'a>,
    pub n_tiles: Range<usize>,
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
            n_tiles,
            next,
            out,
            up,
        } = product;
        match up {
            Some((up, of_up)) if !columns.is_interleaved => {
                let start_of_up = up.address_of(0, n_tiles.start);
                self.in_staged_windows(
                    columns,
                    tokens,
                    n_tiles.clone(),
                    start_of_up,
                    [out, &mut []],
                    scratch,
                );
                self.in_staged_windows(up, tokens, n_tiles, next, [of_up, &mut []], scratch);
            }
            up => {
                let outs = [out, up.map(|(_, of_up)| of_up).unwrap_or_default()];
                self.in_staged_windows(columns, tokens, n_tiles, next, outs, scratch);
            }
        }
    }

    /// Each sweep takes as many N tiles as the scratch can hold the sums of.
    fn in_sweeps(
        self,
        kernel: ColumnKernel,
        product: ColumnProduct,
        tokens: &CheckedTokens,
        scratch: &mut [u8],
    ) {
        let ColumnProduct {
            columns,
            n_tiles,
            next,
            out,
            up,
        } = product;
        let (up, of_up) = up.unzip();
        let both = [columns, up.unwrap_or(columns)];
        let matrices = &both[..1 + usize::from(up.is_some() && !columns.is_interleaved)];
        let mut outs = [out, of_up.unwrap_or_default()];
        let n_tile_sums = tokens.count() * (1 + usize::from(up.is_some()));
        let buffer: &mut [GroupSums] = bytemuck::cast_slice_mut(
            &mut scratch
                [..SCRATCH_BYTES + STAGING_BYTES / size_of::<GroupSums>() * size_of::<GroupSums>()],
        );
        for run in even_runs(n_tiles.len(), buffer.len() / n_tile_sums) {
            let [first, end] = [run.start, run.end]
                .map(|n_tile| (n_tiles.start + n_tile) * columns.n_tile_bytes());
            let bytes = first..end.min(columns.row_bytes);
            let groups = bytes.len().div_ceil(N_TILE * columns.element_bytes);
            let sums = &mut buffer[..run.len() * n_tile_sums];
            sums.fill([[0.0; LANES]; 2]);
            let next = if run.end < n_tiles.len() {
                columns.address_of(0, n_tiles.start + run.end)
            } else {
                next
            };
            // The last N tile of interleaved weights may lack its second group, whose sums then stay zero.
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
                n_tiles: run,
                all_n_tiles: n_tiles.len(),
                outs: &mut outs,
            };
            arrange.run(self.matrix.form.isa());
        }
    }

    /// Overwrites `out`, and for interleaved weights `of_up` too.
    fn in_staged_windows(
        self,
        columns: &StoredColumns,
        tokens: &CheckedTokens,
        n_tiles: Range<usize>,
        next: *const u8,
        [out, of_up]: [&mut [f32]; 2],
        scratch: &mut [u8],
    ) {
        let form = &self.matrix.form;
        let (staged, scratch) = scratch.split_at_mut(STAGED_N_TILE_BYTES);
        let (sums, scratch) = scratch.split_at_mut(SUM_BYTES);
        let sums: &mut [f32] = &mut bytemuck::cast_slice_mut(sums)[..tokens.count() * 2 * N_TILE];
        let n_tiles_at_once = if columns.is_interleaved { 1 } else { 2 };
        let pitch = n_tiles.len() * N_TILE;
        let run_bytes = n_tiles.len() * columns.n_tile_bytes();
        for k_tiles in runs(form.layout.k_tiles, WINDOW_K_TILES) {
            let layout = &form.layout.with_k_tiles(k_tiles.len(), WINDOW_K_TILES);
            let next_window = match k_tiles.end < form.layout.k_tiles {
                true => columns.address_of(k_tiles.end * K_TILE, n_tiles.start),
                false => next,
            };
            let later = &mut LaterRuns::new(
                &[next_window],
                run_bytes,
                columns.pitch,
                WINDOW_K_TILES * K_TILE,
                next,
            );
            // A kernel prefetches as it multiplies, which hides the wait, but only in two runs of bytes. So
            // each of its calls takes two of the window's last rows, and staging takes the others.
            let (inputs, calls) = (
                k_tiles.len() * K_TILE,
                n_tiles.len().div_ceil(n_tiles_at_once),
            );
            let of_kernel = (2 * calls).min(inputs);
            let mut of_kernel_from = next_window.wrapping_add((inputs - of_kernel) * columns.pitch);
            for n_tile in n_tiles.clone().step_by(n_tiles_at_once) {
                let stage = StageColumns {
                    columns,
                    n_tile,
                    k_tiles: k_tiles.clone(),
                    layout,
                    staged,
                    later,
                    prefetching_inputs: inputs - of_kernel,
                };
                stage.run(form.isa());
                let ahead = Ahead {
                    at: of_kernel_from,
                    gap: columns.pitch,
                    bytes: run_bytes,
                };
                of_kernel_from = of_kernel_from.wrapping_add(2 * columns.pitch);
                let staged_n_tiles = if columns.is_interleaved || n_tile + 1 < n_tiles.end {
                    2
                } else {
                    1
                };
                let sums = &mut sums[..tokens.count() * staged_n_tiles * N_TILE];
                let operands = Operands {
                    layout,
                    weights: &staged[..staged_n_tiles * layout.n_tile_bytes()],
                    k_splits: KSplits::WHOLE,
                    next: ahead.at,
                    ahead: Some(ahead),
                    first_k_tile: k_tiles.start,
                    out: sums,
                    later_k_splits: &mut [],
                    scratch: &mut scratch[..SCRATCH_BYTES],
                };
                tokens.multiply(operands, form.factor, empty());
                for index in 0..staged_n_tiles {
                    let values = match columns.is_interleaved && index == 1 {
                        true => &mut of_up[(n_tile - n_tiles.start) * N_TILE..],
                        false => &mut out[(n_tile - n_tiles.start + index) * N_TILE..],
                    };
                    let add = AddWindow {
                        sums: &sums[index * N_TILE..],
                        sums_pitch: staged_n_tiles * N_TILE,
                        out: &mut Outputs { values, pitch },
                        factor: 1.0,
                        is_first: k_tiles.start == 0,
                    };
                    add.run(form.isa());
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
    /// The sweep's N tiles, among all that `outs` have for a token.
    n_tiles: Range<usize>,
    all_n_tiles: usize,
    /// The second is empty unless there is an up.
    outs: &'a mut [&'b mut [f32]; 2],
}

impl Arrange<'_, '_> {
    fn run(self, isa: Isa) {
        dispatch!(isa, |_s| {
            let (count, n_tiles) = (self.tokens.count(), self.n_tiles.len());
            let outs = self.outs.iter_mut().filter(|out| !out.is_empty());
            for (matrix, out) in outs.enumerate() {
                let out = out.as_chunks_mut::<N_TILE>().0;
                for (token, scale) in self.tokens.scales().enumerate() {
                    let factor = self.factor * scale;
                    let out = &mut out[token * self.all_n_tiles..][self.n_tiles.clone()];
                    for (n_tile, out) in out.iter_mut().enumerate() {
                        let group = if self.is_interleaved {
                            2 * n_tile
                        } else {
                            matrix * n_tiles + n_tile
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
        })
    }
}

#[inline(always)]
fn scaled(out: &mut [f32; N_TILE], factor: f32, sum_of: impl Fn(usize) -> f32) {
    for row in 0..N_TILE {
        out[row] = factor * sum_of(row);
    }
}
