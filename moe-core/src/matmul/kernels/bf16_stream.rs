//! The micro-kernel on the BF16 dot product, for weights that need no decoding.

use super::stream::{MicroKernel, Pass, PassState};
use crate::format::{GAINS_BYTES, STEP};
use crate::simd::{LINE, Method, Simd, unroll_4};

/// Its calls must be checked for a format with `PLAIN_BF16`.
pub struct Bf16Tile;

impl<S: Simd> MicroKernel<S> for Bf16Tile {
    const FETCHES: usize = STEP / 2;
    const TOKENS: usize = S::TUNING.tile_tokens(Method::Bf16);

    #[inline(always)]
    unsafe fn multiply<const TOKENS: usize, const PANELS: usize>(s: S, pass: &Pass) {
        let values = PassState::<TOKENS>::values_of(pass.records, pass.values_at);
        let codes = pass.panel.wrapping_add(GAINS_BYTES);
        let mut prefetcher = pass.prefetcher;
        let mut sums = [[s.zero(); PANELS]; TOKENS];
        for eight in pass.steps.start * STEP / 8..pass.steps.end * STEP / 8 {
            prefetcher.jump_if_due();
            unroll_4!(INDEX => {
                let pair = 4 * eight + INDEX;
                prefetcher.fetch::<S, PANELS>(s, 1);
                for token in 0..TOKENS {
                    // SAFETY: a checked record has four bytes for each pair of columns.
                    let value = unsafe { s.read_splat(values[token].add(4 * pair)) };
                    for panel in 0..PANELS {
                        // SAFETY: a panel of plain bf16 has no headers, and a line for each pair.
                        let weights = unsafe { s.read(codes.add(panel * pass.gap + pair * LINE)) };
                        sums[token][panel] = s.dot_bf16(sums[token][panel], weights, value);
                    }
                }
            });
        }
        // SAFETY: the caller vouches that the pass covers these tokens and panels.
        unsafe { pass.finish(s, &sums, 1.0) };
    }
}
