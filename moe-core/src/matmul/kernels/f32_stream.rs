//! The micro-kernel that sums in f32. It is exact for any weights, and every format has it.

use super::prefetch::{code_lines, fetches_at, header_lines};
use super::stream::{MicroKernel, Pass, PassState};
use crate::format::{
    Cursor, Format, Group, STEP, Step, WHOLE_BLOCK, group_columns, has_long_decoder, weights,
};
use crate::matmul::encoding::PRESCALE_EXPONENT;
use crate::simd::math::power_of_two;
use crate::simd::{Method, Simd, unroll_2, unroll_8};
use std::marker::PhantomData;
use std::mem::MaybeUninit;

/// With `PRESCALED` the decoder's shift is undone once at the end, not on every weight.
pub struct F32Tile<F, const PRESCALED: bool>(PhantomData<F>);

impl<F: Format, const PRESCALED: bool> F32Tile<F, PRESCALED> {
    /// Fetches of codes for each eight columns.
    const CODE_FETCHES: usize = code_lines::<F>().div_ceil(4);
    /// The pieces in which the decoder gets a step.
    const PIECES: usize = if F::HAS_EQUAL_QUARTERS && F::GROUP >= STEP {
        4
    } else {
        1
    };

    /// The unscaled sums of the group that starts at `first_column` of a step, and covers `steps`.
    ///
    /// # Safety
    /// The cursor must be at `first_step` of the pass's panels, and its block must have the steps.
    #[inline(always)]
    unsafe fn group_sums<S: Simd, const TOKENS: usize, const PANELS: usize>(
        s: S,
        pass: &mut PassState<TOKENS>,
        first_step: usize,
        steps: usize,
        first_column: usize,
    ) -> [[S::V; PANELS]; TOKENS] {
        let mut groups = [Group::scaled(s, s.zero()); PANELS];
        for panel in 0..PANELS {
            // SAFETY: the caller vouches for the step, in each panel.
            let step = unsafe { pass.cursor.step(&pass.layout, panel * pass.gap) };
            groups[panel] = F::group(s, step, first_column);
        }
        let mut sums = [[s.zero(); PANELS]; TOKENS];
        for piece in 0..steps * Self::PIECES {
            if first_column == 0 && piece % Self::PIECES == 0 {
                pass.prefetcher.jump_if_due();
                pass.prefetcher.fetch::<S, PANELS>(s, header_lines::<F>());
            }
            if const { has_long_decoder::<F>() } {
                pass.prefetcher
                    .fetch::<S, PANELS>(s, group_columns::<F>() / 8 * Self::CODE_FETCHES);
                for panel in 0..PANELS {
                    // SAFETY: the cursor's block has this step, in each panel.
                    let step =
                        unsafe { pass.cursor.piece(&pass.layout, panel * pass.gap, 1, piece) };
                    let decoded = &mut [const { MaybeUninit::uninit() }; STEP];
                    let decoded =
                        Self::decode_apart(s, step, &groups[panel], first_column, decoded);
                    for (column, &factors) in (first_column..).zip(decoded) {
                        let offset = 4 * ((first_step + piece) * STEP + column);
                        for token in 0..TOKENS {
                            // SAFETY: a checked record has an f32 for each column of each step.
                            let value = unsafe { s.read_splat(pass.values[token].add(offset)) };
                            sums[token][panel] = s.mul_add(factors, value, sums[token][panel]);
                        }
                    }
                }
                continue;
            }
            for eight in 0..group_columns::<F>() / 8 / Self::PIECES {
                unroll_8!(K => {
                    let column = first_column + 8 * eight + K;
                    let offset = 4 * (first_step * STEP + piece * (STEP / Self::PIECES) + column);
                    pass.prefetcher.fetch::<S, PANELS>(s, const { fetches_at(K, 8, Self::CODE_FETCHES) });
                    // With a long decoder in it, the compiler would not unroll a loop.
                    unroll_2!(PANEL => {
                        if const { PANEL < PANELS } {
                            // SAFETY: the caller vouches for the steps, in each panel.
                            let step = unsafe { pass.cursor.piece(&pass.layout, PANEL * pass.gap, Self::PIECES, piece) };
                            let factors = Self::factors(s, step, &groups[PANEL], column);
                            for token in 0..TOKENS {
                                // SAFETY: a checked record has an f32 for each column of each step.
                                let value = unsafe { s.read_splat(pass.values[token].add(offset)) };
                                let sum = &mut sums[token][PANEL];
                                *sum = s.anchor(s.mul_add(factors, value, *sum));
                            }
                        }
                    });
                });
            }
        }
        sums
    }

    /// The [factors](Self::factors) of a group's columns in one step, from a function of its own. A long decoder
    /// takes far longer to compile than the products do, so all counts of tokens share this one copy. The formats
    /// that have one run on bytes wherever they can, and come here only as a fallback.
    #[inline(always)]
    fn decode_apart<'d, S: Simd>(
        s: S,
        step: Step,
        group: &Group<S>,
        first_column: usize,
        to: &'d mut [MaybeUninit<S::V>; STEP],
    ) -> &'d [S::V] {
        let to = &mut to[..group_columns::<F>()];
        s.enter(
            #[inline(always)]
            || {
                for (eight, to) in to.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                    let first = (first_column / 8 + eight) % (STEP / 8) * 8;
                    unroll_8!(K => { to[K].write(Self::factors(s, step, group, first + K)); });
                }
            },
        );
        // SAFETY: a group is whole eights of columns, and each has just been written.
        unsafe { to.assume_init_ref() }
    }

    /// What the sums of a panel's group are multiplied by. With a minimum, they are of whole weights
    /// already.
    ///
    /// # Safety
    /// The cursor must be at a step of the pass's panels, of which `panel` must be one.
    #[inline(always)]
    unsafe fn scale<S: Simd, const TOKENS: usize>(
        s: S,
        pass: &PassState<TOKENS>,
        panel: usize,
        first_column: usize,
    ) -> S::V {
        if F::HAS_MINIMUM {
            return s.splat(1.0);
        }
        // SAFETY: the caller vouches for the step.
        let step = unsafe { pass.cursor.step(&pass.layout, panel * pass.gap) };
        F::group(s, step, first_column).scale
    }

    /// What a column's activations are multiplied by.
    #[inline(always)]
    fn factors<S: Simd>(s: S, step: Step, group: &Group<S>, column: usize) -> S::V {
        if const { F::HAS_MINIMUM } {
            weights::<S, F>(s, step, group, column)
        } else if const { PRESCALED } {
            F::value(s, step, group, column)
        } else {
            F::exact_value(s, step, group, column)
        }
    }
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
        let mut first_step = pass.steps.start;
        let cursor = Cursor::new(layout, pass.panel, first_step);
        let mut state = PassState::<TOKENS>::new(pass, *layout, cursor);
        let mut totals = [[s.zero(); PANELS]; TOKENS];
        while first_step < pass.steps.end {
            let steps = match F::GROUP {
                WHOLE_BLOCK => state.cursor.steps_left.min(pass.steps.end - first_step),
                _ => 1,
            };
            for group_index in 0..STEP / group_columns::<F>() {
                let first_column = group_index * group_columns::<F>();
                // A scale that is read late takes no register during the products. But a decoder may
                // branch, and the compiler moves a short group's products past that, out of order.
                let is_read_early = const { F::GROUP < STEP && S::TUNING.panels == 2 };
                let mut scales = [s.zero(); PANELS];
                if is_read_early {
                    for panel in 0..PANELS {
                        // SAFETY: the cursor is at `first_step`, and the pass covers this panel.
                        scales[panel] = unsafe { Self::scale(s, &state, panel, first_column) };
                    }
                }
                // SAFETY: the cursor is at `first_step`, and its block and the records have these
                // steps.
                let sums = unsafe {
                    Self::group_sums::<S, TOKENS, PANELS>(
                        s,
                        &mut state,
                        first_step,
                        steps,
                        first_column,
                    )
                };
                for panel in 0..PANELS {
                    let scale = match is_read_early {
                        true => scales[panel],
                        // SAFETY: the cursor is still there.
                        false => unsafe { Self::scale(s, &state, panel, first_column) },
                    };
                    for token in 0..TOKENS {
                        totals[token][panel] =
                            s.mul_add(sums[token][panel], scale, totals[token][panel]);
                    }
                }
            }
            state.cursor.skip(layout, steps);
            first_step += steps;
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
