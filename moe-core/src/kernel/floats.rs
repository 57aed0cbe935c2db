//! Tiles that sum in f32. On [`Portable`](crate::simd::Portable) the first is every format's scalar reference.

use super::encode::LIFT;
use super::format::{Format, power_of_two};
use super::panel::{Header, unroll, values_of, words_of};
use super::stream::{Pass, Tile};
use crate::pack::layout::STEP;
use crate::simd::{LINE, Simd};
use std::marker::PhantomData;

/// f32 products. With `LIFTED` the decoder's shift is undone once at the end, not on every weight.
pub(super) struct Floats<F, const LIFTED: bool>(PhantomData<F>);

impl<F: Format, const LIFTED: bool> Tile for Floats<F, LIFTED> {
    const FETCHES: usize = F::BITS + (F::BITS <= 8) as usize;
    // The plain kernel of a quantized format runs only for wild matrices, so it keeps few shapes.
    const TOKENS: [usize; 2] = if LIFTED {
        [5, 8]
    } else if F::BITS > 8 {
        [6, 8]
    } else {
        [4, 4]
    };

    #[inline(always)]
    unsafe fn multiply<S: Simd, const TOKENS: usize, const PANELS: usize>(s: S, pass: &Pass) {
        let layout = pass.layout;
        let values = pass.values::<TOKENS>();
        let mut ahead = pass.ahead;
        let (mut totals, mut step) = ([[s.zero(); PANELS]; TOKENS], 0);
        // SAFETY: `codes` follows the layout through each panel, and `step` stays below the records' step count.
        unsafe {
            let mut codes = pass.panel.add(LINE);
            while step < layout.steps {
                let (header, mut zeros) = (codes, [s.zero(); PANELS]);
                for panel in 0..PANELS {
                    zeros[panel] = Header::read::<F>(s, layout, header.add(panel * pass.gap)).zeros;
                }
                codes = codes.add(layout.header);
                let mut sums = [[s.zero(); PANELS]; TOKENS];
                let end = layout.steps.min(step + layout.group_steps);
                for eight in step * 4..end * 4 {
                    if eight % 4 == 0 {
                        ahead.turn();
                        if F::BITS <= 8 {
                            ahead.fetch::<S, PANELS>(s);
                        }
                    }
                    unroll!(k in [0 1 2 3 4 5 6 7] {
                        if (k * F::BITS).is_multiple_of(32) {
                            ahead.fetch::<S, PANELS>(s);
                        }
                        for panel in 0..PANELS {
                            let codes = codes.add(panel * pass.gap);
                            let weights = match LIFTED {
                                true => F::float(s, words_of::<S, F>(s, codes, k), zeros[panel], k % (32 / F::BITS)),
                                false => values_of::<S, F>(s, codes, zeros[panel], k),
                            };
                            for token in 0..TOKENS {
                                let value = s.read_splat(values[token].add(4 * (8 * eight + k)));
                                sums[token][panel] = s.mul_add(weights, value, sums[token][panel]);
                            }
                        }
                    });
                    codes = codes.add(F::BITS * LINE / 4);
                }
                for panel in 0..PANELS {
                    let scales = Header::read::<F>(s, layout, header.add(panel * pass.gap)).scales;
                    for token in 0..TOKENS {
                        totals[token][panel] =
                            s.mul_add(sums[token][panel], scales, totals[token][panel]);
                    }
                }
                step = end;
            }
            pass.finish(
                s,
                &totals,
                if LIFTED {
                    power_of_two(-F::SHIFT - LIFT)
                } else {
                    1.0
                },
            );
        }
    }
}

/// The BF16 dot product, on weights that need no decoding.
pub(super) struct DotBf16;

impl Tile for DotBf16 {
    const FETCHES: usize = STEP / 2;
    const TOKENS: [usize; 2] = [10, 10];

    #[inline(always)]
    unsafe fn multiply<S: Simd, const TOKENS: usize, const PANELS: usize>(s: S, pass: &Pass) {
        let layout = pass.layout;
        let values = pass.values::<TOKENS>();
        let mut ahead = pass.ahead;
        let mut sums = [[s.zero(); PANELS]; TOKENS];
        // SAFETY: an unscaled bf16 panel has one line, and a record one word, for each pair of columns.
        unsafe {
            for four in 0..layout.steps * STEP / 8 {
                ahead.turn();
                unroll!(index in [0 1 2 3] {
                    let pair = 4 * four + index;
                    ahead.fetch::<S, PANELS>(s);
                    for token in 0..TOKENS {
                        let value = s.read_splat(values[token].add(4 * pair));
                        for panel in 0..PANELS {
                            let weights = s.read(pass.panel.add(panel * pass.gap + LINE + pair * LINE));
                            sums[token][panel] = s.dot_bf16(sums[token][panel], weights, value);
                        }
                    }
                });
            }
            pass.finish(s, &sums, 1.0);
        }
    }
}
