//! The micro-kernel that sums in f32. It is exact for any weights, and every format has it.

use super::prefetch::{code_lines, fetches_at, header_lines};
use super::stream::{MicroKernel, Pass};
use crate::format::{
    Cursor, Format, Group, STEP, WHOLE_BLOCK, group_columns, true_values, weights,
};
use crate::matmul::encoding::PRESCALE_EXPONENT;
use crate::simd::math::power_of_two;
use crate::simd::{Method, Simd, unroll_8};
use std::marker::PhantomData;

/// With `PRESCALED` the decoder's shift is undone once at the end, not on every weight.
pub struct F32Tile<F, const PRESCALED: bool>(PhantomData<F>);

impl<F: Format, const PRESCALED: bool> F32Tile<F, PRESCALED> {
    /// Fetches of codes for each eight columns.
    const CODE_FETCHES: usize = code_lines::<F>().div_ceil(4);
}

impl<S: Simd, F: Format, const PRESCALED: bool> MicroKernel<S> for F32Tile<F, PRESCALED> {
    const FETCHES: usize = header_lines::<F>() + 4 * Self::CODE_FETCHES;
    const TOKENS: usize = if PRESCALED {
        S::TUNING.tile_tokens(Method::F32Prescaled)
    } else if F::VALUE_SHIFT == 0 {
        S::TUNING.tile_tokens(Method::F32)
    } else {
        // A decoder is shifted for the sake of a faster kernel, which this one only backs up.
        S::TUNING.fallback_tokens
    };

    #[inline(always)]
    unsafe fn multiply<const TOKENS: usize, const PANELS: usize>(s: S, pass: &Pass) {
        let layout = &pass.layout.known_to::<F>();
        let values = pass.values::<TOKENS>();
        let mut prefetcher = pass.prefetcher;
        let mut cursor = Cursor::start(layout, pass.panel);
        let mut totals = [[s.zero(); PANELS]; TOKENS];
        // A *span* is the steps whose sums are scaled together, unless they hold several groups.
        let span_steps = if F::GROUP == WHOLE_BLOCK {
            layout.block_steps
        } else {
            1
        };
        let eights = group_columns::<F>() / 8;
        let mut first_step = 0;
        while first_step < layout.steps {
            let end_step = layout.steps.min(first_step + span_steps);
            for group_index in 0..STEP / group_columns::<F>() {
                let first_column = group_index * group_columns::<F>();
                let mut groups = [Group::scaled(s, s.zero()); PANELS];
                for panel in 0..PANELS {
                    // SAFETY: the cursor is at `first_step`, and the pass covers this panel.
                    let step = unsafe { cursor.step(layout, panel * pass.gap) };
                    groups[panel] = F::group(s, step, first_column);
                }
                let mut sums = [[s.zero(); PANELS]; TOKENS];
                for step_index in first_step..end_step {
                    if group_index == 0 {
                        prefetcher.jump_if_due();
                        prefetcher.fetch::<S, PANELS>(s, header_lines::<F>());
                    }
                    for eight in 0..eights {
                        unroll_8!(K => {
                            let column = first_column + 8 * eight + K;
                            prefetcher.fetch::<S, PANELS>(s, const { fetches_at(K, 8, Self::CODE_FETCHES) });
                            for panel in 0..PANELS {
                                // SAFETY: the cursor is at `step_index`, and the pass covers this panel.
                                let step = unsafe { cursor.step(layout, panel * pass.gap) };
                                let group = &groups[panel];
                                let factors = if const { F::HAS_MINIMUM } {
                                    weights::<S, F>(s, step, group, column)
                                } else if const { PRESCALED } {
                                    F::value(s, step, group, column)
                                } else {
                                    true_values::<S, F>(s, step, group, column)
                                };
                                let offset = 4 * (step_index * STEP + column);
                                for token in 0..TOKENS {
                                    // SAFETY: a checked record has an f32 for each column of each step.
                                    let value = unsafe { s.read_splat(values[token].add(offset)) };
                                    sums[token][panel] = s.mul_add(factors, value, sums[token][panel]);
                                }
                            }
                        });
                    }
                    let ends_step = first_column + group_columns::<F>() == STEP;
                    if ends_step {
                        cursor.advance(layout);
                    }
                }
                for panel in 0..PANELS {
                    // With a minimum, the sums are of whole weights already.
                    let scale = if F::HAS_MINIMUM {
                        s.splat(1.0)
                    } else {
                        groups[panel].scale
                    };
                    for token in 0..TOKENS {
                        totals[token][panel] =
                            s.mul_add(sums[token][panel], scale, totals[token][panel]);
                    }
                }
            }
            first_step = end_step;
        }
        let factor = if PRESCALED {
            power_of_two(-F::VALUE_SHIFT - PRESCALE_EXPONENT)
        } else {
            1.0
        };
        // SAFETY: the caller vouches that the pass covers these tokens and panels.
        unsafe { pass.finish(s, &totals, factor) };
    }
}
