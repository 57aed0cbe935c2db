//! The outer loop of the kernels that decode weights in registers.
//!
//! ```text
//! for each panel, or pair of panels:
//!     for each K split:
//!         for each register tile of tokens:         a *sweep*
//!             out = micro-kernel(the panels, those tokens)
//! ```
//!
//! A few tokens are limited by memory, so nothing decoded is stored, and each sweep decodes the weights anew. The first
//! sweep leaves the panels in cache for the others, and all of them share the prefetching of the next panels.

use super::prefetch::Prefetcher;
use super::with_token_count;
use crate::base::even_runs;
use crate::format::{Cursor, Layout, N_TILE};
use crate::matmul::call::Call;
use crate::matmul::encoding::Head;
use crate::simd::{LANES, Simd, prefetch_bytes};
use std::ops::Range;

/// One sweep over one or two panels.
pub struct Sweep<'a> {
    pub(super) layout: &'a Layout,
    pub(super) panel: *const u8,
    pub(super) k_tiles: Range<usize>,
    /// Bytes from the first panel to the second, which is half of the call further on. Memory is
    /// faster in long streams that are far apart.
    pub(super) gap: usize,
    pub(super) prefetcher: Prefetcher,
    pub(super) encoded_tokens: &'a [&'a [u8]],
    /// See [`Call::values_at`].
    pub(super) values_at: usize,
    /// The first token's sums for the first panel.
    out: *mut f32,
    /// Values from one token's sums to the next's.
    out_pitch: usize,
}

impl Sweep<'_> {
    /// Writes `totals · factor ·` each token's scale.
    ///
    /// # Safety
    /// The sweep must cover this many tokens and panels.
    #[inline(always)]
    pub(super) unsafe fn finish<S: Simd, const TOKENS: usize, const PANELS: usize>(
        &self,
        s: S,
        totals: &[[S::V; PANELS]; TOKENS],
        factor: f32,
    ) {
        for token in 0..TOKENS {
            let scale = s.splat(Head::of(self.encoded_tokens[token]).scale);
            for panel in 0..PANELS {
                let value = s.mul(s.mul(totals[token][panel], s.splat(factor)), scale);
                let offset = token * self.out_pitch + panel * self.out_pitch / 2;
                // SAFETY: the output has 16 values for each token and panel that the sweep covers.
                unsafe { s.write(self.out.add(offset).cast(), value) };
            }
        }
    }
}

/// What a sweep keeps in registers.
pub(super) struct SweepState<const TOKENS: usize> {
    pub layout: Layout,
    pub gap: usize,
    pub cursor: Cursor,
    pub prefetcher: Prefetcher,
    pub values: [*const u8; TOKENS],
}

impl<const TOKENS: usize> SweepState<TOKENS> {
    #[inline(always)]
    pub fn new(sweep: &Sweep, layout: Layout, cursor: Cursor) -> Self {
        Self {
            layout,
            gap: sweep.gap,
            cursor,
            prefetcher: sweep.prefetcher,
            values: Self::values_of(sweep.encoded_tokens, sweep.values_at),
        }
    }

    /// The address of the byte `at` in each encoded token.
    #[inline(always)]
    pub fn values_of(encoded_tokens: &[&[u8]], at: usize) -> [*const u8; TOKENS] {
        let mut values = [std::ptr::null(); TOKENS];
        for token in 0..TOKENS {
            values[token] = encoded_tokens[token][at..].as_ptr();
        }
        values
    }
}

/// One kind of arithmetic on a tile of tokens and panels, on the target `S`.
pub trait MicroKernel<S: Simd> {
    /// Fetches in a K tile, for each panel.
    const FETCHES: usize;
    /// The most tokens in a tile.
    const TOKENS: usize;
    /// Panels in the tile of a lone token. With only one, its sums may wait on each other.
    const PANELS_OF_ONE_TOKEN: usize = 2;

    /// # Safety
    /// `sweep` must cover this many tokens and panels of a call that is checked for this kernel.
    unsafe fn multiply<const TOKENS: usize, const PANELS: usize>(s: S, sweep: &Sweep);
}

/// # Safety
/// The CPU must have `S`, and the call must be checked for the format and encoding of `K`.
pub(in crate::matmul) unsafe fn run<S: Simd, K: MicroKernel<S>>(call: &mut Call) {
    const { assert!(S::TUNING.panels <= K::PANELS_OF_ONE_TOKEN && K::PANELS_OF_ONE_TOKEN <= 2) };
    let panels = match call.encoded_tokens.len() {
        1 => K::PANELS_OF_ONE_TOKEN,
        _ => S::TUNING.panels,
    };
    each_sweep(call, K::TOKENS, panels, K::FETCHES, &|sweep| {
        // SAFETY: an entry runs only on a CPU that has `S`.
        let s = unsafe { S::assume() };
        // SAFETY: the sweep covers these tokens and `panels` panels of the checked call, and each branch takes so many.
        with_token_count!(s, TOKENS = sweep.encoded_tokens.len(), 1, K::TOKENS => unsafe {
            // The constants rule out the shapes that are never asked for.
            if const { S::TUNING.panels == 2 }
                || (const { TOKENS == 1 && K::PANELS_OF_ONE_TOKEN == 2 } && panels == 2) {
                K::multiply::<TOKENS, 2>(s, sweep)
            } else {
                K::multiply::<TOKENS, 1>(s, sweep)
            }
        })
    });
}

/// Calls `multiply` on each sweep of a call, for register tiles of `panels` by up to `tile_tokens`. This loop is not
/// generic, so that it is compiled once, and not for each format and target.
#[inline(never)]
fn each_sweep(
    call: &mut Call,
    tile_tokens: usize,
    panels: usize,
    fetches_per_k_tile: usize,
    multiply: &dyn Fn(&Sweep),
) {
    let layout = call.layout;
    let panel_bytes = layout.panel_bytes;
    let n_tiles = call.n_tiles();
    let token_runs = even_runs(call.encoded_tokens.len(), tile_tokens);
    let gap = n_tiles * panel_bytes;
    let out_pitch = n_tiles * N_TILE;
    let first_panels = 2 * n_tiles / panels;
    let read = layout.bytes_of(&call.k_tiles());
    let fetches = token_runs.len() * (call.k_tiles().len() * fetches_per_k_tile).max(1);
    let ahead = prefetch_bytes().min(read.len());
    let values = call.out.len();
    for first_panel in 0..first_panels {
        let panel = call.panel(first_panel);
        let next = call.read_after(first_panel, first_panels, read.start);
        // All sweeps over a panel share one prefetcher.
        let mut prefetcher = if let Some(mut ahead) = call.ahead {
            let share = ahead.bytes / first_panels;
            ahead.take(first_panel * share);
            // A lone panel moves on by half a stride.
            Prefetcher::new(ahead.at, ahead.gap, 2 * share / panels, fetches)
        } else if panels == 1 {
            // Memory is faster in two streams, so the next panel is fetched as two halves.
            Prefetcher::new(next, read.len() / 2, read.len(), fetches)
        } else if token_runs.len() == 1 {
            // A single sweep runs just behind its own prefetches.
            let at = panel.wrapping_add(read.start + ahead);
            Prefetcher::new(at, gap, read.len(), fetches)
                .jumping(panel.wrapping_add(read.end), next)
        } else {
            Prefetcher::new(next, gap, read.len(), fetches)
        };
        for (index, k_split) in call.k_splits.each().enumerate() {
            let k_tiles = k_split.k_tiles(layout.k_tiles);
            let out = match index.checked_sub(1) {
                None => call.out.as_mut_ptr(),
                Some(later) => call.later_k_splits[later * values..].as_mut_ptr(),
            };
            for tokens in token_runs.clone() {
                let sweep = &Sweep {
                    layout,
                    panel,
                    k_tiles: k_tiles.clone(),
                    gap,
                    prefetcher,
                    encoded_tokens: &call.encoded_tokens[tokens.clone()],
                    values_at: call.values_at,
                    out: out.wrapping_add(tokens.start * out_pitch + first_panel * LANES),
                    out_pitch,
                };
                multiply(sweep);
                prefetcher.skip(k_tiles.len() * fetches_per_k_tile, panels);
            }
        }
    }
}
