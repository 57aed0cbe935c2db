//! The tile that multiplies integer codes by one or two planes of bytes, and scales once a step.

use super::encode::UPPER_PLANE_PEAK;
use super::format::Integer;
use super::panel::{Header, unroll};
use super::stream::{Pass, Tile};
use crate::pack::layout::STEP;
use crate::simd::{LINE, Simd};
use std::marker::PhantomData;

pub(super) struct Bytes<I, const PLANES: usize>(PhantomData<I>);

impl<I: Integer, const PLANES: usize> Bytes<I, PLANES> {
    /// Whether `quads` of products can be summed in 16 bits.
    const fn fits(quads: usize) -> bool {
        2 * quads * I::PEAK * if PLANES == 1 { 127 } else { UPPER_PLANE_PEAK } <= i16::MAX as usize
    }
}

impl<I: Integer, const PLANES: usize> Tile for Bytes<I, PLANES> {
    const FETCHES: usize = I::BITS + 1;
    const TOKENS: [usize; 2] = if PLANES == 1 { [4, 6] } else { [2, 5] };

    #[inline(always)]
    unsafe fn multiply<S: Simd, const TOKENS: usize, const PANELS: usize>(s: S, pass: &Pass) {
        assert!(
            S::WIDE_DOT || Self::fits(4),
            "the kernel tables keep codes this wide from 16-bit sums"
        );
        // Quads of columns between widenings to 32 bits.
        let span = if S::WIDE_DOT || Self::fits(8) { 8 } else { 4 };
        let layout = pass.layout;
        let values = pass.values::<TOKENS>();
        let mut ahead = pass.ahead;
        let (mut totals, mut left) = ([[s.zero(); PANELS]; TOKENS], 0);
        let (mut codes, mut header) = (pass.panel.wrapping_add(LINE), pass.panel);
        // SAFETY: `codes` and `header` follow the layout through each panel, and `at` through each record.
        unsafe {
            for step in 0..layout.steps {
                if left == 0 {
                    (header, codes, left) = (codes, codes.add(layout.header), layout.group_steps);
                }
                let at = step * (PLANES * STEP + 8);
                let mut sums = [[[s.zero(); PLANES]; PANELS]; TOKENS];
                let mut wide = [[s.zero(); PANELS]; TOKENS];
                ahead.turn();
                ahead.fetch::<S, PANELS>(s);
                unroll!(quad in [0 1 2 3 4 5 6 7] {
                    let (line, half) = (quad * I::BITS / 8, quad % (8 / I::BITS));
                    if half == 0 {
                        ahead.fetch::<S, PANELS>(s);
                    }
                    for panel in 0..PANELS {
                        let weights = I::unsigned(s, s.read(codes.add(panel * pass.gap + line * LINE)), half);
                        for token in 0..TOKENS {
                            for plane in 0..PLANES {
                                let value = s.read_splat(values[token].add(at + plane * STEP + 4 * quad));
                                let sum = &mut sums[token][panel][plane];
                                *sum = match quad % span {
                                    0 => s.first_dot_bytes(weights, value),
                                    _ => s.dot_bytes(*sum, weights, value),
                                };
                                if quad % span == span - 1 {
                                    let whole = s.finish_dot_bytes(*sum, 7 * (PLANES - 1 - plane) as u32);
                                    wide[token][panel] = s.add_i32(wide[token][panel], whole);
                                }
                            }
                        }
                    }
                });
                for panel in 0..PANELS {
                    let group = Header::read::<I>(s, layout, header.add(panel * pass.gap));
                    let zeros = s.float_from_i32(s.sub_i32(s.zero(), group.zeros));
                    let offsets = if I::ZEROS { zeros } else { s.splat(-I::OFFSET) };
                    for token in 0..TOKENS {
                        let tail = values[token].add(at + PLANES * STEP);
                        let offsets = s.mul(offsets, s.read_splat(tail.add(4)));
                        let sum = s.mul_add(
                            s.float_from_i32(wide[token][panel]),
                            s.read_splat(tail),
                            offsets,
                        );
                        totals[token][panel] = s.mul_add(sum, group.scales, totals[token][panel]);
                    }
                }
                (codes, left) = (codes.add(I::BITS * LINE), left - 1);
            }
            pass.finish(s, &totals, 1.0 / I::UNIT);
        }
    }
}
