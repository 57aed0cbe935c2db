//! The micro-kernel on the BF16 dot product, for weights that need no decoding.
//!
//! A cache line of a panel holds two columns of 16 rows, which is the operand that `vdpbf16ps` takes. So the loop is
//! one load for each line, and one broadcast and one product for each token.

use super::stream::{MicroKernel, Sweep, SweepState};
use crate::format::{K_TILE, ROW_SCALE_BYTES};
use crate::simd::{LINE, Method, Simd, unroll_4};

/// The calls of this kernel must be checked for a format with `PLAIN_BF16`.
pub struct Bf16Tile;

impl<S: Simd> MicroKernel<S> for Bf16Tile {
    const FETCHES: usize = K_TILE / 2;
    const TOKENS: usize = S::TUNING.tile_tokens(Method::Bf16);

    #[inline(always)]
    unsafe fn multiply<const TOKENS: usize, const PANELS: usize>(s: S, sweep: &Sweep) {
        let values = SweepState::<TOKENS>::values_of(sweep.encoded_tokens, sweep.values_at);
        let codes = sweep.panel.wrapping_add(ROW_SCALE_BYTES);
        let mut prefetcher = sweep.prefetcher;
        let mut sums = [[s.zero(); PANELS]; TOKENS];
        for eight in sweep.k_tiles.start * K_TILE / 8..sweep.k_tiles.end * K_TILE / 8 {
            prefetcher.jump_if_due();
            unroll_4!(INDEX => {
                let pair = 4 * eight + INDEX;
                prefetcher.fetch::<S, PANELS>(s, 1);
                for token in 0..TOKENS {
                    // SAFETY: a checked encoded token has four bytes for each pair of columns.
                    let value = unsafe { s.read_splat(values[token].add(4 * pair)) };
                    for panel in 0..PANELS {
                        // SAFETY: a panel of plain bf16 has no headers, and a line for each pair.
                        let weights = unsafe { s.read(codes.add(panel * sweep.gap + pair * LINE)) };
                        sums[token][panel] = s.dot_bf16(sums[token][panel], weights, value);
                    }
                }
            });
        }
        // SAFETY: the sweep covers `TOKENS` tokens and `PANELS` panels.
        unsafe { sweep.finish(s, &sums, 1.0) };
    }
}
