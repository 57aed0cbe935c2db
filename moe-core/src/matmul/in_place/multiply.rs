//! The product of some tokens with some N tiles that stay in place.
//!
//! ```text
//! for each N tile:
//!     for each window of 512 or 1024 columns:
//!         stage both panels of the window
//!         sums += kernel(the staged N tile, the tokens' columns of the window)
//! ```
//!
//! A window reads a short stretch of each of 32 rows, which no hardware prefetcher follows. But the rows of
//! an N tile are one run of bytes. So later rows are prefetched in the order of their addresses, a share
//! during each window.
//!
//! The fewest tokens need no windows, as `kernels::direct` stages nothing.

use super::StoredRows;
use super::rows::{SHORT_WINDOW_K_TILES, WINDOW_BYTES};
use crate::format::{DECODED_K_TILES, Layout, N_TILE, ROW_SCALE_BYTES};
use crate::matmul::call::{CheckedTokens, MOST_TOKENS, Operands, SCRATCH_BYTES};
use crate::matmul::kernels::i8_slab;
use crate::matmul::kernels::prefetch::{Ahead, Prefetcher};
use crate::matmul::kernels::span::SPAN_K_TILES;
use crate::matmul::{KSplits, Multiplier};
use crate::simd::{Isa, LANES, LINE, Method, Simd, dispatch};
use std::iter::successors;
use std::ops::Range;

/// Floats fill it. Decoded blocks take less.
pub(super) const STAGED_N_TILE_BYTES: usize = 2 * (ROW_SCALE_BYTES + LANES * WINDOW_BYTES);
/// Each stream of prefetches is at least this far ahead.
const LEAST_LEAD_BYTES: usize = 8 << 10;
/// The most tokens in a tile of `kernels::along_rows`.
const TILE_TOKENS: usize = 6;
/// Several tiles take so many K tiles at a time, for a tile's values to stay in the first-level cache.
const DIRECT_K_TILES: usize = 32;
/// Weights with their inputs first are multiplied two N tiles at a time.
pub(super) const SUM_BYTES: usize = 2 * MOST_TOKENS * N_TILE * size_of::<f32>();
/// The scratch that such a product needs beyond a kernel's own.
pub const STAGING_BYTES: usize = STAGED_N_TILE_BYTES + SUM_BYTES;

impl Multiplier<'_> {
    /// Overwrites `out`, `[token][row]`. `next` is the first row that this thread is likely to read next.
    pub(in crate::matmul) fn multiply_in_place(
        self,
        rows: &StoredRows,
        tokens: &CheckedTokens,
        n_tiles: Range<usize>,
        next: *const u8,
        out: &mut [f32],
        scratch: &mut [u8],
    ) {
        let (staged, scratch) = scratch.split_at_mut(STAGED_N_TILE_BYTES);
        let (sums, scratch) = scratch.split_at_mut(SUM_BYTES);
        let mut product = Product {
            multiplier: self,
            rows,
            tokens,
            staged,
            sums: &mut bytemuck::cast_slice_mut(sums)[..tokens.count() * N_TILE],
            scratch: &mut scratch[..SCRATCH_BYTES],
        };
        // A single row may have a pitch of zero.
        let panel_bytes = LANES * rows.pitch.max(1);
        let tuning = self.kernel.kernel().target.tuning();
        let streams = match self.goes_direct {
            true => tuning.block_streams,
            false => rows.stager.streams(tuning),
        };
        // One tile of tokens reads floats once and in the order of their addresses, so prefetching can stay
        // just ahead of it, where the first-level cache keeps the lines.
        let is_one_tile =
            self.goes_direct && rows.stager.is_of_floats() && tokens.count() <= TILE_TOKENS;
        let short_lead = (is_one_tile && streams == 1).then_some(
            (if tokens.count() > 4 { 4 } else { 2 }) * rows.pitch + LEAST_LEAD_BYTES / 2,
        );
        // The lead is in panels. It covers those that are staged or prefetched together, and is otherwise kept
        // short, so that the lines are still in the first-level cache when they are read.
        let together = if self.goes_direct { streams } else { 2 };
        let lead = together * (streams * LEAST_LEAD_BYTES).div_ceil(together * panel_bytes);
        let address_of = |panel: usize| match panel.checked_sub(2 * n_tiles.end) {
            None => rows.address_of(panel * LANES),
            Some(beyond) => next.wrapping_add(beyond * panel_bytes),
        };
        let mut windows = None;
        for n_tile in n_tiles.clone() {
            let later = LaterRows {
                panels: [2 * n_tile, 2 * n_tile + 1].map(|panel| match short_lead {
                    Some(bytes) => address_of(panel).wrapping_add(bytes),
                    None => address_of(panel + lead),
                }),
                panel_bytes,
                streams,
                taken: 0,
            };
            let out = Outputs {
                values: &mut out[(n_tile - n_tiles.start) * N_TILE..],
                pitch: n_tiles.len() * N_TILE,
            };
            if self.goes_direct
                && self
                    .odd_panels_in(2 * n_tile..2 * n_tile + 2)
                    .next()
                    .is_none()
            {
                product.directly(n_tile, later, out);
            } else {
                let windows = windows.get_or_insert_with(|| product.windows(panel_bytes));
                product.in_windows(n_tile, later, windows, out);
            }
        }
    }
}

/// The two panels that are prefetched during an N tile.
struct LaterRows {
    panels: [*const u8; 2],
    panel_bytes: usize,
    /// The number of prefetch streams: 1 or 2.
    streams: usize,
    /// Half of the bytes that have been handed out.
    taken: usize,
}

impl LaterRows {
    /// The next two runs of so many `bytes`: one in each panel, or else one right after the other.
    #[inline]
    fn take(&mut self, bytes: usize) -> Ahead {
        let (taken, [first, second]) = (self.taken, self.panels);
        let bytes = bytes.min(self.panel_bytes - taken);
        self.taken += bytes;
        let (at, gap) = match (self.streams, (2 * taken).checked_sub(self.panel_bytes)) {
            (2, _) => (first.wrapping_add(taken), self.panel_bytes),
            (_, None) => (first.wrapping_add(2 * taken), bytes),
            (_, Some(beyond)) => (second.wrapping_add(beyond), bytes),
        };
        Ahead { at, gap, bytes }
    }
}

/// Each token's outputs for an N tile.
pub(super) struct Outputs<'a> {
    pub values: &'a mut [f32],
    /// From one token's to the next one's.
    pub pitch: usize,
}

impl Outputs<'_> {
    #[inline(always)]
    fn of(&mut self, token: usize) -> &mut [f32] {
        &mut self.values[token * self.pitch..][..N_TILE]
    }
}

/// How long windows are, and who prefetches what in them.
struct Windows {
    k_tiles: usize,
    /// The bytes of each stream, for each K tile.
    of_stager: usize,
    of_kernel: usize,
    /// What each of the stager's fetches moves on by.
    stride: usize,
}

/// What the N tiles of one product share.
struct Product<'a> {
    multiplier: Multiplier<'a>,
    rows: &'a StoredRows<'a>,
    tokens: &'a CheckedTokens<'a>,
    staged: &'a mut [u8],
    /// Each token's, for one N tile.
    sums: &'a mut [f32],
    /// The kernel's own scratch.
    scratch: &'a mut [u8],
}

impl Product<'_> {
    fn in_windows(
        &mut self,
        n_tile: usize,
        mut later: LaterRows,
        windows: &Windows,
        mut out: Outputs,
    ) {
        let Self {
            multiplier, tokens, ..
        } = *self;
        let form = &multiplier.matrix.form;
        let odd_panels = multiplier.odd_panels_in(2 * n_tile..2 * n_tile + 2);
        for k_tiles in runs(form.layout.k_tiles, windows.k_tiles) {
            let of_stager = later.take(windows.of_stager * k_tiles.len());
            let of_kernel = later.take(windows.of_kernel * k_tiles.len());
            let layout = &self.stage(n_tile, &k_tiles, &mut of_stager.in_strides(windows.stride));
            let operands = self.operands(layout, k_tiles.start, of_kernel);
            tokens.multiply(operands, form.factor, odd_panels.clone());
            let add = AddWindow {
                sums: self.sums,
                sums_pitch: N_TILE,
                out: &mut out,
                factor: 1.0,
                is_first: k_tiles.start == 0,
            };
            add.run(form.isa());
        }
    }

    /// Gives the layout of the staged N tile.
    #[inline]
    fn stage(
        &mut self,
        n_tile: usize,
        k_tiles: &Range<usize>,
        prefetcher: &mut Prefetcher,
    ) -> Layout {
        let matrix = self.multiplier.matrix;
        let whole = &matrix.form.layout;
        // The products of bytes have the distance between panels compiled in.
        let panel_k_tiles = match whole.header_bytes {
            0 => self.rows.window_k_tiles(),
            _ => DECODED_K_TILES,
        };
        let layout = whole.with_k_tiles(k_tiles.len(), panel_k_tiles);
        let (first, second) = self.staged.split_at_mut(layout.panel_bytes);
        for (panel, to) in [(2 * n_tile, first), (2 * n_tile + 1, second)] {
            self.rows
                .stage(matrix.form.isa(), panel, k_tiles, to, prefetcher);
            if self.multiplier.method() == Method::I16 {
                to[..ROW_SCALE_BYTES]
                    .copy_from_slice(bytemuck::bytes_of(&matrix.row_scales(panel)));
            }
        }
        layout
    }

    /// The operands for a product with the staged N tile.
    #[inline]
    fn operands<'a>(
        &'a mut self,
        layout: &'a Layout,
        first_k_tile: usize,
        ahead: Ahead,
    ) -> Operands<'a> {
        Operands {
            layout,
            weights: &self.staged[..layout.n_tile_bytes()],
            k_splits: KSplits::WHOLE,
            next: ahead.at,
            ahead: Some(ahead),
            first_k_tile,
            out: self.sums,
            later_k_splits: &mut [],
            scratch: self.scratch,
        }
    }

    /// `bytes` are to be prefetched in each stream during an N tile.
    fn windows(&self, bytes: usize) -> Windows {
        let (kernel, tokens) = (self.multiplier.kernel.kernel(), self.tokens.count());
        let tuning = kernel.target.tuning();
        // Long windows have the least overhead. But the sweeps of bytes are so short that they would wait
        // for two panels that do not fit the first-level cache. The choice sets the order of the sums, so it
        // must not depend on the count of tokens itself.
        let k_tiles = match kernel.method {
            Method::I8 | Method::I8x2 if tuning.panels == 2 => SHORT_WINDOW_K_TILES,
            _ => self.rows.window_k_tiles(),
        };
        let fetches_per_sweep = match kernel.method {
            // Floats need no decoding, so their tiles leave no time for it.
            Method::AmxBf16 if self.rows.stager.is_of_floats() => 0,
            Method::I8 | Method::I8Slab | Method::I8x2 => i8_slab::FETCHES,
            _ => 8,
        };
        let sweeps = tokens.div_ceil(tuning.tile_tokens(kernel.method));
        let bytes = bytes.div_ceil(self.multiplier.matrix.form.layout.k_tiles);
        // Staging takes about as long as the products of four tokens. But fetching holds its own loads up, so
        // beside many tokens it fetches only what the kernel cannot.
        let fair_share = match tokens {
            // Tiles take the products of about 24 tokens in that time.
            _ if kernel.method.uses_tiles() => bytes * tokens / (tokens + 24),
            ..=12 => bytes * tokens / (tokens + 4),
            _ => bytes,
        };
        let of_kernel = (sweeps * fetches_per_sweep * LINE).min(fair_share);
        let of_stager = bytes - of_kernel;
        Windows {
            k_tiles,
            of_stager,
            of_kernel,
            stride: (of_stager * k_tiles).div_ceil(2 * self.rows.stager.fetches(k_tiles)),
        }
    }

    fn directly(&mut self, n_tile: usize, mut later: LaterRows, mut out: Outputs) {
        let Self { rows, tokens, .. } = *self;
        let form = &self.multiplier.matrix.form;
        let all_k_tiles = form.layout.k_tiles;
        self.sums.fill(0.0);
        let share = later.panel_bytes / 2;
        for half in 0..2 {
            let panel = 2 * n_tile + half;
            let sums = &mut self.sums[half * LANES..];
            let is_cut = rows.stager.is_of_floats() && self.multiplier.tokens > TILE_TOKENS;
            let length = match rows.stretch(panel, &(0..all_k_tiles)) {
                None => SHORT_WINDOW_K_TILES,
                Some(_) if is_cut => all_k_tiles.div_ceil(all_k_tiles.div_ceil(DIRECT_K_TILES)),
                Some(_) => all_k_tiles,
            };
            for k_tiles in runs(all_k_tiles, length) {
                let ahead = later.take(share * k_tiles.len() / all_k_tiles);
                rows.with_stretch(panel, &k_tiles, |stretch| {
                    tokens.multiply_directly(stretch, k_tiles.start, ahead, sums)
                });
            }
        }

        // The encoding has left the outliers out. The few spans that have any are staged after all.
        let mut end = 0;
        while let Some(k_tile) = tokens.k_tile_with_outlier(end) {
            let (first, nothing) = (k_tile - k_tile % SPAN_K_TILES, later.take(0));
            end = all_k_tiles.min(first + SPAN_K_TILES);
            let layout = &self.stage(n_tile, &(first..end), &mut nothing.in_strides(0));
            tokens.add_outliers(self.operands(layout, first, nothing));
        }
        let add = AddWindow {
            sums: self.sums,
            sums_pitch: N_TILE,
            out: &mut out,
            factor: form.factor,
            is_first: true,
        };
        add.run(form.isa());
    }
}

/// All `k_tiles`, so many at a time.
#[inline]
pub(super) fn runs(k_tiles: usize, length: usize) -> impl Iterator<Item = Range<usize>> {
    let first = 0..k_tiles.min(length);
    successors(Some(first), move |run| {
        (run.end < k_tiles).then(|| run.end..k_tiles.min(run.end + length))
    })
}

/// Adds each token's sums for an N tile, times `factor`, to those of the windows before.
pub(super) struct AddWindow<'a, 'b> {
    pub sums: &'a [f32],
    /// From one token's sums to the next one's.
    pub sums_pitch: usize,
    pub out: &'a mut Outputs<'b>,
    pub factor: f32,
    pub is_first: bool,
}

impl AddWindow<'_, '_> {
    pub fn run(self, isa: Isa) {
        dispatch!(isa, |s| {
            for (token, sums) in self.sums.chunks(self.sums_pitch).enumerate() {
                let out = self.out.of(token).as_chunks_mut().0;
                for (sums, out) in sums.as_chunks::<LANES>().0.iter().zip(out) {
                    let before = if self.is_first { s.zero() } else { s.load(out) };
                    *out = s.to_floats(s.mul_add(s.load(sums), s.splat(self.factor), before));
                }
            }
        })
    }
}
