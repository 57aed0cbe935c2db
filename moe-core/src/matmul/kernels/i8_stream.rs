//! The micro-kernel that multiplies codes as bytes.
//!
//! ```text
//! for each group of 16 or 32 columns:
//!     for each quad of the group:                   4 columns: one 32-bit lane for each of 16 rows
//!         sums[token] += dot(decode(quad), broadcast(the token's 4 bytes))
//!     totals[token] += (sums[token] · token's scale − offset · token's sum) · the group's scales
//! ```
//!
//! x86 multiplies unsigned bytes by signed ones. So the codes are decoded with an offset, which is taken off once for
//! each group. Without VNNI, `vpmaddubsw` adds two products into an i16, which can saturate. Sums then stay in 16 bits
//! only for as many quads as the format's largest code allows, and are widened after those.

use super::prefetch::{code_lines, header_lines};
use super::stream::{MicroKernel, Sweep, SweepState};
use crate::format::{Block, ByteFormat, Cursor, Group, K_TILE, group_columns, has_long_decoder};
use crate::matmul::encoding::{
    Encoding, GROUP_TAIL_BYTES, LARGEST_PAIR, UPPER_BYTE_PEAK, UPPER_BYTE_SHIFT,
};
use crate::simd::{Method, Simd, unroll_2, unroll_8};
use std::marker::PhantomData;

/// Each activation is `BYTES` bytes: 1 or 2.
pub struct I8Tile<F, const BYTES: usize>(PhantomData<F>);

impl<F: ByteFormat, const BYTES: usize> I8Tile<F, BYTES> {
    pub const METHOD: Method = if BYTES == 1 { Method::I8 } else { Method::I8x2 };
    /// Columns whose sums are scaled together. Groups of 8 have no encoding.
    const COLUMNS: usize = group_columns::<F>();
    pub const QUADS: usize = Self::COLUMNS / 4;
    const GROUPS: usize = K_TILE / Self::COLUMNS;
    /// The size of a group in an encoded token.
    pub const GROUP_BYTES: usize = BYTES * Self::COLUMNS + GROUP_TAIL_BYTES;
    pub const TOKEN_K_TILE_BYTES: usize = Self::GROUPS * Self::GROUP_BYTES;
    /// Lines of a panel that go with a K tile.
    const LINES: usize = header_lines::<F>() + code_lines::<F>();

    /// Whether even one quad could overflow on `S`, unless the activations are limited in pairs.
    pub const fn needs_pairs<S: Simd>() -> bool {
        Self::quads_that_fit::<S>(false) == 0
    }

    /// Two kinds of format take pairs wherever that saves widening: short groups, which round finely
    /// enough, and those with minimums, whose decoders leave no registers for wide sums.
    const fn is_in_pairs<S: Simd>() -> bool {
        let saves_widening = Self::quads_that_fit::<S>(true) > Self::quads_that_fit::<S>(false);
        Self::needs_pairs::<S>()
            || (saves_widening && BYTES == 1 && (Self::GROUPS == 2 || F::HAS_MINIMUM))
    }

    pub(in crate::matmul) const fn encoding<S: Simd>() -> Encoding {
        Encoding::bytes(BYTES, Self::COLUMNS, Self::is_in_pairs::<S>())
    }

    /// How many quads `S` sums before it widens to 32 bits.
    pub const fn quads_per_widening<S: Simd>() -> usize {
        Self::quads_that_fit::<S>(Self::is_in_pairs::<S>())
    }

    const fn quads_that_fit<S: Simd>(in_pairs: bool) -> usize {
        // Each i16 takes two of a quad's four products.
        let largest_pair = match (in_pairs, BYTES) {
            (true, _) => LARGEST_PAIR,
            (false, 1) => 2 * 127,
            (false, _) => 2 * UPPER_BYTE_PEAK,
        };
        let mut quads = Self::QUADS;
        while !S::WIDE_DOT && quads * largest_pair * F::LARGEST_UNSIGNED > i16::MAX as usize {
            quads /= 2;
        }
        quads
    }

    /// Adds the products of a quad of `codes` to one token's sums: the narrow ones of each byte, and now and then those
    /// to the wide one. `turn` quads of the group have come before it.
    ///
    /// # Safety
    /// `values` must be the place of a quad in an encoded token.
    #[inline(always)]
    pub(super) unsafe fn add_quad<S: Simd, const TOKENS: usize>(
        s: S,
        turn: usize,
        codes: S::V,
        values: *const u8,
        (narrow, wide): (&mut [S::V; BYTES], &mut S::V),
    ) {
        let span = const { Self::quads_per_widening::<S>() };
        for byte in 0..BYTES {
            // SAFETY: the group has `BYTES` runs of a byte for each of its columns.
            let activations = unsafe { s.read_splat(values.add(byte * Self::COLUMNS)) };
            // The upper bytes come first.
            let shift = UPPER_BYTE_SHIFT * (BYTES - 1 - byte) as u32;
            if span == 1 && turn > 0 {
                *wide = s.dot_bytes_widened(*wide, codes, activations, shift);
                continue;
            }
            narrow[byte] = match turn % span {
                0 => s.first_dot_bytes(codes, activations),
                _ => s.dot_bytes(narrow[byte], codes, activations),
            };
            // Otherwise the compiler decodes far ahead, and spills.
            if const { has_long_decoder::<F>() && (S::WIDE_DOT || TOKENS == 1 && F::HAS_MINIMUM) } {
                narrow[byte] = s.anchor(narrow[byte]);
            }
            if turn % span == span - 1 {
                *wide = s.add_i32(*wide, s.finish_dot_bytes(narrow[byte], shift));
                // Otherwise the compiler puts all widening off, and spills.
                if span < Self::QUADS && const { has_long_decoder::<F>() } {
                    *wide = s.anchor(*wide);
                }
            }
        }
    }

    /// The integer sums of one group, whose activations start at `offset` of each token's `values`.
    ///
    /// # Safety
    /// The cursor must be at a K tile of the sweep's panels, and the encoded tokens must have its group
    /// there.
    #[inline(always)]
    unsafe fn group_sums<S: Simd, const TOKENS: usize, const PANELS: usize>(
        s: S,
        sweep: &SweepState<TOKENS>,
        group: usize,
        offset: usize,
    ) -> [[S::V; PANELS]; TOKENS] {
        let mut narrow = [[[s.zero(); BYTES]; PANELS]; TOKENS];
        let mut wide = [[s.zero(); PANELS]; TOKENS];
        unroll_8!(QUAD => {
            if const { QUAD < Self::QUADS } {
                // With a long decoder in it, the compiler would not unroll a loop.
                unroll_2!(PANEL => {
                    if const { PANEL < PANELS } {
                        // SAFETY: the cursor is at a K tile, and the sweep covers this panel.
                        let k_tile = unsafe { sweep.cursor.k_tile(&sweep.layout, PANEL * sweep.gap) };
                        let codes = F::unsigned(s, k_tile, group * Self::QUADS + QUAD);
                        for token in 0..TOKENS {
                            let values = sweep.values[token].wrapping_add(offset + 4 * QUAD);
                            let sums = (&mut narrow[token][PANEL], &mut wide[token][PANEL]);
                            // SAFETY: each token has the group at `offset`, and this is one of its quads.
                            unsafe { Self::add_quad::<S, TOKENS>(s, QUAD, codes, values, sums) };
                        }
                    }
                });
            }
        });
        wide
    }

    /// # Safety
    /// The cursor must be at a K tile of the sweep's panels, of which `panel` must be one.
    #[inline(always)]
    unsafe fn group<S: Simd, const TOKENS: usize>(
        s: S,
        sweep: &SweepState<TOKENS>,
        panel: usize,
        index: usize,
    ) -> Group<S> {
        // SAFETY: the cursor is at a K tile, and the sweep covers this panel.
        let k_tile = unsafe { sweep.cursor.k_tile(&sweep.layout, panel * sweep.gap) };
        F::group(s, k_tile, index * Self::COLUMNS)
    }

    /// Scales one token's integer `sum` for a group, and adds it to `total`.
    ///
    /// # Safety
    /// The token's values for that group must start at `values`.
    #[inline(always)]
    pub(super) unsafe fn add_scaled<S: Simd>(
        s: S,
        group: &Group<S>,
        sum: S::V,
        values: *const u8,
        total: &mut S::V,
    ) {
        let tail = values.wrapping_add(BYTES * Self::COLUMNS);
        // SAFETY: the group's bytes are followed by these two f32.
        let (scale, activation_sum) = unsafe { (s.read_splat(tail), s.read_splat(tail.add(4))) };
        let sum = s.float_from_i32(sum);
        if F::HAS_MINIMUM {
            // In this order, only the last multiplication waits for the sums.
            let minimum = s.mul(group.minimum, s.splat(F::UNSIGNED_SCALE));
            *total = s.mul_add(minimum, activation_sum, *total);
            *total = s.mul_add(sum, s.mul(group.scale, scale), *total);
        } else {
            // Every code was too large by its offset, so take off that times the activations.
            let excess = s.mul(F::unsigned_offset(s, group), activation_sum);
            *total = s.mul_add(s.mul_sub(sum, scale, excess), group.scale, *total);
        }
        // On AVX2 this makes the compiler spill fewer sums, except beside a table of floats.
        if const { BYTES == 2 && !S::WIDE_DOT && !F::IS_FLOAT } {
            *total = s.anchor(*total);
        }
    }

    /// Adds the scaled sums of one of a K tile's groups to `totals`.
    ///
    /// # Safety
    /// The cursor must be at `k_tile_index` of the sweep's panels, and the encoded tokens must be checked.
    #[inline(always)]
    unsafe fn add_group<S: Simd, const TOKENS: usize, const PANELS: usize>(
        s: S,
        sweep: &SweepState<TOKENS>,
        k_tile_index: usize,
        group_index: usize,
        totals: &mut [[S::V; PANELS]; TOKENS],
    ) {
        let offset = (k_tile_index * Self::GROUPS + group_index) * Self::GROUP_BYTES;
        // Scales that are read late take no registers during the products. But a decoder may branch,
        // and after the products that would take the sums out of their registers.
        let is_read_early = const { !has_long_decoder::<F>() };
        let mut groups = [Group::scaled(s, s.zero()); PANELS];
        for panel in 0..PANELS {
            if is_read_early {
                // SAFETY: the cursor is at a K tile, and the sweep covers this panel.
                groups[panel] = unsafe { Self::group(s, sweep, panel, group_index) };
            }
        }
        // SAFETY: the cursor is at `k_tile_index`, and a checked token has all groups of all K tiles.
        let sums = unsafe { Self::group_sums::<S, TOKENS, PANELS>(s, sweep, group_index, offset) };
        for panel in 0..PANELS {
            let group = match is_read_early {
                true => groups[panel],
                // SAFETY: the cursor is at a K tile, and the sweep covers this panel.
                false => unsafe { Self::group(s, sweep, panel, group_index) },
            };
            for token in 0..TOKENS {
                let values = sweep.values[token].wrapping_add(offset);
                // SAFETY: checked encoded tokens have all groups of all K tiles.
                unsafe {
                    Self::add_scaled(
                        s,
                        &group,
                        sums[token][panel],
                        values,
                        &mut totals[token][panel],
                    )
                };
            }
        }
    }

    /// [`Self::add_group`] for each group of a K tile.
    ///
    /// # Safety
    /// The cursor must be at `k_tile_index` of the sweep's panels, and the tokens must be checked.
    #[inline(always)]
    pub(super) unsafe fn add_k_tile<S: Simd, const TOKENS: usize, const PANELS: usize>(
        s: S,
        sweep: &SweepState<TOKENS>,
        k_tile_index: usize,
        totals: &mut [[S::V; PANELS]; TOKENS],
    ) {
        // A loop keeps the totals in memory, so two groups are written out. Where the decoder
        // branches on the layout, that would spill even more.
        // SAFETY: the cursor is at the K tile, which has these groups.
        unsafe {
            if const { Self::GROUPS == 2 && matches!(F::BLOCK, Block::Fixed { .. }) } {
                Self::add_group(s, sweep, k_tile_index, 0, totals);
                Self::add_group(s, sweep, k_tile_index, 1, totals);
            } else {
                for group in 0..Self::GROUPS {
                    Self::add_group(s, sweep, k_tile_index, group, totals);
                }
            }
        }
    }
}

impl<S: Simd, F: ByteFormat, const BYTES: usize> MicroKernel<S> for I8Tile<F, BYTES> {
    const FETCHES: usize = Self::LINES;
    const TOKENS: usize = S::TUNING.tile_tokens(Self::METHOD);
    // The sums of short groups are done before they can wait long, and with few registers those of
    // a second panel would spill.
    const PANELS_OF_ONE_TOKEN: usize = match (BYTES, Self::GROUPS) {
        (2, 2) => S::TUNING.panels,
        // A decoder that looks codes up would also make them spill.
        _ if F::IS_SLOW_TO_DECODE => S::TUNING.panels,
        _ => 2,
    };

    #[inline(always)]
    unsafe fn multiply<const TOKENS: usize, const PANELS: usize>(s: S, sweep: &Sweep) {
        let layout = sweep.layout.known_to::<F>();
        let cursor = Cursor::before(&layout, sweep.panel, sweep.k_tiles.start);
        let mut state = SweepState::new(sweep, layout, cursor);
        let mut totals = [[s.zero(); PANELS]; TOKENS];
        for k_tile_index in sweep.k_tiles.clone() {
            // At the end of the loop, this would come between the products and their scaling.
            state.cursor.advance(&layout);
            state.prefetcher.jump_if_due();
            state.prefetcher.fetch::<S, PANELS>(s, Self::LINES);
            // SAFETY: the cursor is at `k_tile_index`, which the sweep covers.
            unsafe { Self::add_k_tile(s, &state, k_tile_index, &mut totals) };
        }
        // SAFETY: the sweep covers `TOKENS` tokens and `PANELS` panels.
        unsafe { sweep.finish(s, &totals, 1.0 / F::UNSIGNED_SCALE) };
    }
}
