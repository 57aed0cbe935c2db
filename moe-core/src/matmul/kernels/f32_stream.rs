//! The micro-kernel that sums in f32. It is exact for any weights, and every format has it.
//!
//! ```text
//! for each group of columns:
//!     sums = 0
//!     for each column of the group:
//!         codes = decode(column)                    a vector with a lane for each of 16 rows
//!         sums[token] += codes · broadcast(x[token][column])
//!     totals[token] += sums[token] · the group's scales
//! ```
//!
//! Scaling the sums instead of the codes saves a multiplication for each column.

use super::prefetch::{code_lines, fetches_at, header_lines};
use super::stream::{MicroKernel, Sweep, SweepState};
use crate::format::{
    Cursor, Format, Group, K_TILE, KTile, WHOLE_BLOCK, group_columns, has_long_decoder, weights,
};
use crate::matmul::encoding::PRESCALE_EXPONENT;
use crate::simd::math::power_of_two;
use crate::simd::{LINE, Method, Simd, Target, each_of_8, unroll_2, unroll_8};
use std::marker::PhantomData;
use std::mem::MaybeUninit;

/// With `PRESCALED` the decoder's shift is undone once at the end, not on every weight.
pub struct F32Tile<F, const PRESCALED: bool>(PhantomData<F>);

impl<F: Format, const PRESCALED: bool> F32Tile<F, PRESCALED> {
    /// Fetches of codes for each eight columns.
    const CODE_FETCHES: usize = code_lines::<F>().div_ceil(4);

    /// Whether the kernel for `S` [decodes apart](Self::decode_apart). In plain Rust, every decoder is long.
    const fn decodes_apart<S: Simd>() -> bool {
        has_long_decoder::<F>()
            || matches!(S::TARGET, Target::Portable) && F::K_TILE_BYTES <= 8 * LINE
    }

    /// The unscaled sums of the group that starts at `first_column` of a K tile, and covers `k_tiles`.
    ///
    /// # Safety
    /// The cursor must be at `first_k_tile` of the sweep's panels, and its block must have the K tiles.
    #[inline(always)]
    unsafe fn group_sums<S: Simd, const TOKENS: usize, const PANELS: usize>(
        s: S,
        sweep: &mut SweepState<TOKENS>,
        first_k_tile: usize,
        k_tiles: usize,
        first_column: usize,
    ) -> [[S::V; PANELS]; TOKENS] {
        // The slices in which the decoder gets a K tile.
        let slices = const {
            let has_quarters = F::HAS_EQUAL_QUARTERS && F::GROUP >= K_TILE;
            if has_quarters && !Self::decodes_apart::<S>() {
                4
            } else {
                1
            }
        };
        let mut groups = [Group::scaled(s, s.zero()); PANELS];
        for panel in 0..PANELS {
            // SAFETY: the cursor is at a K tile, and the sweep covers this panel.
            let k_tile = unsafe { sweep.cursor.k_tile(&sweep.layout, panel * sweep.gap) };
            groups[panel] = F::group(s, k_tile, first_column);
        }
        let mut sums = [[s.zero(); PANELS]; TOKENS];
        for slice in 0..k_tiles * slices {
            if first_column == 0 && slice % slices == 0 {
                sweep.prefetcher.jump_if_due();
                sweep.prefetcher.fetch::<S, PANELS>(s, header_lines::<F>());
            }
            if const { Self::decodes_apart::<S>() } {
                sweep
                    .prefetcher
                    .fetch::<S, PANELS>(s, group_columns::<F>() / 8 * Self::CODE_FETCHES);
                for panel in 0..PANELS {
                    // SAFETY: the cursor's block has this K tile, in each panel.
                    let k_tile = unsafe {
                        sweep
                            .cursor
                            .slice(&sweep.layout, panel * sweep.gap, 1, slice)
                    };
                    let decoded = &mut [const { MaybeUninit::uninit() }; K_TILE];
                    let decoded =
                        Self::decode_apart(s, k_tile, &groups[panel], first_column, decoded);
                    for (eight, factors) in decoded.as_chunks::<8>().0.iter().enumerate() {
                        let first = (first_k_tile + slice) * K_TILE + first_column + 8 * eight;
                        each_of_8!(s, k => {
                            for token in 0..TOKENS {
                                // SAFETY: a checked encoded token has an f32 for each column of each K tile.
                                let value = unsafe { s.read_splat(sweep.values[token].add(4 * (first + k))) };
                                let sum = &mut sums[token][panel];
                                *sum = s.anchor(s.mul_add(factors[k], value, *sum));
                            }
                        });
                    }
                }
                continue;
            }
            for eight in 0..group_columns::<F>() / 8 / slices {
                unroll_8!(K => {
                    let column = first_column + 8 * eight + K;
                    let offset = 4 * (first_k_tile * K_TILE + slice * (K_TILE / slices) + column);
                    sweep.prefetcher.fetch::<S, PANELS>(s, const { fetches_at(K, 8, Self::CODE_FETCHES) });
                    // With a long decoder in it, the compiler would not unroll a loop.
                    unroll_2!(PANEL => {
                        if const { PANEL < PANELS } {
                            // SAFETY: the cursor's block has these K tiles, and the sweep covers this panel.
                            let k_tile = unsafe { sweep.cursor.slice(&sweep.layout, PANEL * sweep.gap, slices, slice) };
                            let factors = Self::factors(s, k_tile, &groups[PANEL], column);
                            for token in 0..TOKENS {
                                // SAFETY: a checked encoded token has an f32 for each column of each K tile.
                                let value = unsafe { s.read_splat(sweep.values[token].add(offset)) };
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

    /// The [factors](Self::factors) of a group's columns in one K tile, from a function of its own. A long decoder
    /// takes far longer to compile than the products do, so all counts of tokens share this one copy. On x86, the
    /// formats that have one run on bytes wherever they can, and come here only as a fallback.
    #[inline(always)]
    fn decode_apart<'d, S: Simd>(
        s: S,
        k_tile: KTile,
        group: &Group<S>,
        first_column: usize,
        to: &'d mut [MaybeUninit<S::V>; K_TILE],
    ) -> &'d [S::V] {
        let to = &mut to[..group_columns::<F>()];
        s.enter(
            #[inline(always)]
            || {
                for (eight, to) in to.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                    let first = (first_column / 8 + eight) % (K_TILE / 8) * 8;
                    unroll_8!(K => { to[K].write(Self::factors(s, k_tile, group, first + K)); });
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
    /// The cursor must be at a K tile of the sweep's panels, of which `panel` must be one.
    #[inline(always)]
    unsafe fn scale<S: Simd, const TOKENS: usize>(
        s: S,
        sweep: &SweepState<TOKENS>,
        panel: usize,
        first_column: usize,
    ) -> S::V {
        if F::HAS_MINIMUM {
            return s.splat(1.0);
        }
        // SAFETY: the cursor is at a K tile, and the sweep covers this panel.
        let k_tile = unsafe { sweep.cursor.k_tile(&sweep.layout, panel * sweep.gap) };
        F::group(s, k_tile, first_column).scale
    }

    /// What a column's activations are multiplied by.
    #[inline(always)]
    fn factors<S: Simd>(s: S, k_tile: KTile, group: &Group<S>, column: usize) -> S::V {
        if const { F::HAS_MINIMUM } {
            weights::<S, F>(s, k_tile, group, column)
        } else if const { PRESCALED } {
            F::value(s, k_tile, group, column)
        } else {
            F::exact_value(s, k_tile, group, column)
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
    unsafe fn multiply<const TOKENS: usize, const PANELS: usize>(s: S, sweep: &Sweep) {
        let layout = &sweep.layout.known_to::<F>();
        let mut first_k_tile = sweep.k_tiles.start;
        let cursor = Cursor::new(layout, sweep.panel, first_k_tile);
        let mut state = SweepState::<TOKENS>::new(sweep, *layout, cursor);
        let mut totals = [[s.zero(); PANELS]; TOKENS];
        while first_k_tile < sweep.k_tiles.end {
            let k_tiles = match F::GROUP {
                WHOLE_BLOCK => state
                    .cursor
                    .k_tiles_left
                    .min(sweep.k_tiles.end - first_k_tile),
                _ => 1,
            };
            for group_index in 0..K_TILE / group_columns::<F>() {
                let first_column = group_index * group_columns::<F>();
                // A scale that is read late takes no register during the products. But a decoder may
                // branch, and the compiler moves a short group's products past that, out of order.
                let is_read_early = const { F::GROUP < K_TILE && S::TUNING.panels == 2 };
                let mut scales = [s.zero(); PANELS];
                if is_read_early {
                    for panel in 0..PANELS {
                        // SAFETY: the cursor is at `first_k_tile`, and the sweep covers this panel.
                        scales[panel] = unsafe { Self::scale(s, &state, panel, first_column) };
                    }
                }
                // SAFETY: the cursor is at `first_k_tile`, and its block and the encoded tokens have these
                // K tiles.
                let sums = unsafe {
                    Self::group_sums::<S, TOKENS, PANELS>(
                        s,
                        &mut state,
                        first_k_tile,
                        k_tiles,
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
            state.cursor.skip(layout, k_tiles);
            first_k_tile += k_tiles;
        }
        let factor = if PRESCALED {
            power_of_two(-F::VALUE_SHIFT - PRESCALE_EXPONENT)
        } else {
            1.0
        };
        // SAFETY: the sweep covers `TOKENS` tokens and `PANELS` panels.
        unsafe { sweep.finish(s, &totals, factor) };
    }
}
