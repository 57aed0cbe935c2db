//! The micro-kernel that multiplies codes as bytes, and scales its sums after each group or step.

use super::prefetch::{code_lines, header_lines};
use super::stream::{MicroKernel, Pass, PassState};
use crate::format::{Block, ByteFormat, Cursor, Group, STEP, group_columns};
use crate::matmul::encoding::{Encoding, GROUP_TAIL_BYTES, UPPER_BYTE_PEAK, UPPER_BYTE_SHIFT};
use crate::simd::{Method, Simd, unroll_8};
use std::marker::PhantomData;

/// Each activation is `BYTES` bytes: 1 or 2.
pub struct I8Tile<F, const BYTES: usize>(PhantomData<F>);

impl<F: ByteFormat, const BYTES: usize> I8Tile<F, BYTES> {
    pub const METHOD: Method = if BYTES == 1 { Method::I8 } else { Method::I8x2 };
    pub(in crate::matmul) const ENCODING: Encoding = Encoding::bytes(BYTES, Self::COLUMNS);
    /// Columns whose sums are scaled together. Groups of 8 have no encoding.
    const COLUMNS: usize = group_columns::<F>();
    const QUADS: usize = Self::COLUMNS / 4;
    const GROUPS: usize = STEP / Self::COLUMNS;
    /// Lines of a panel that go with a step.
    const LINES: usize = header_lines::<F>() + code_lines::<F>();

    /// How many quads `S` can sum before it must widen to 32 bits. It is 0 if even one may
    /// overflow.
    pub const fn quads_per_widening<S: Simd>() -> usize {
        let largest_activation = if BYTES == 1 { 127 } else { UPPER_BYTE_PEAK };
        // Each i16 takes two of a quad's four products.
        let per_quad = 2 * F::LARGEST_UNSIGNED * largest_activation;
        let mut quads = Self::QUADS;
        while !S::WIDE_DOT && quads * per_quad > i16::MAX as usize {
            quads /= 2;
        }
        quads
    }

    /// The integer sums of one group, whose activations start at `offset` of each token's `values`.
    ///
    /// # Safety
    /// The cursor must be at a step of the pass's panels, and the records must have its group
    /// there.
    #[inline(always)]
    unsafe fn group_sums<S: Simd, const TOKENS: usize, const PANELS: usize>(
        s: S,
        pass: &PassState<TOKENS>,
        group: usize,
        offset: usize,
    ) -> [[S::V; PANELS]; TOKENS] {
        let span = const { Self::quads_per_widening::<S>() };
        let mut narrow = [[[s.zero(); BYTES]; PANELS]; TOKENS];
        let mut wide = [[s.zero(); PANELS]; TOKENS];
        unroll_8!(QUAD => {
            if const { QUAD < Self::QUADS } {
                for panel in 0..PANELS {
                    // SAFETY: the caller vouches for the step, in each panel.
                    let step = unsafe { pass.cursor.step(&pass.layout, panel * pass.gap) };
                    let codes = F::unsigned(s, step, group * Self::QUADS + QUAD);
                    for token in 0..TOKENS {
                        for byte in 0..BYTES {
                            let at = offset + byte * Self::COLUMNS + 4 * QUAD;
                            // SAFETY: the group has `BYTES` runs of a byte for each of its columns.
                            let quad = unsafe { s.read_splat(pass.values[token].add(at)) };
                            let sum = &mut narrow[token][panel][byte];
                            *sum = match QUAD % span {
                                0 => s.first_dot_bytes(codes, quad),
                                _ => s.dot_bytes(*sum, codes, quad),
                            };
                            if QUAD % span == span - 1 {
                                // The upper bytes come first.
                                let shift = UPPER_BYTE_SHIFT * (BYTES - 1 - byte) as u32;
                                let widened = s.finish_dot_bytes(*sum, shift);
                                wide[token][panel] = s.add_i32(wide[token][panel], widened);
                            }
                        }
                    }
                }
            }
        });
        wide
    }

    /// Adds the scaled sums of one of a step's groups to `totals`.
    ///
    /// # Safety
    /// The cursor must be at `step_index` of the pass's panels, and the records must be checked.
    #[inline(always)]
    unsafe fn add_group<S: Simd, const TOKENS: usize, const PANELS: usize>(
        s: S,
        pass: &PassState<TOKENS>,
        step_index: usize,
        group_index: usize,
        totals: &mut [[S::V; PANELS]; TOKENS],
    ) {
        let group_bytes = BYTES * Self::COLUMNS + GROUP_TAIL_BYTES;
        let offset = (step_index * Self::GROUPS + group_index) * group_bytes;
        // A decoder may branch here. After the products, that would take the sums out of their
        // registers.
        let mut groups = [Group::scaled(s, s.zero()); PANELS];
        for panel in 0..PANELS {
            // SAFETY: the caller vouches for the step, in each panel.
            let step = unsafe { pass.cursor.step(&pass.layout, panel * pass.gap) };
            groups[panel] = F::group(s, step, group_index * Self::COLUMNS);
        }
        // SAFETY: the caller vouches for the step, and checked records have all groups of all steps.
        let sums = unsafe { Self::group_sums::<S, TOKENS, PANELS>(s, pass, group_index, offset) };
        for panel in 0..PANELS {
            let group = groups[panel];
            let offsets = F::unsigned_offset(s, &group);
            for token in 0..TOKENS {
                let tail = pass.values[token].wrapping_add(offset + BYTES * Self::COLUMNS);
                // SAFETY: the group's bytes are followed by these two f32.
                let (scale, activation_sum) =
                    unsafe { (s.read_splat(tail), s.read_splat(tail.add(4))) };
                // Every code was too large by its offset, so take off that times the activations.
                let excess = s.mul(offsets, activation_sum);
                let product = s.mul_sub(s.float_from_i32(sums[token][panel]), scale, excess);
                let total = &mut totals[token][panel];
                *total = s.mul_add(product, group.scale, *total);
                // On AVX2 this makes the compiler spill fewer sums, except beside a table of floats.
                if const { BYTES == 2 && !S::WIDE_DOT && !F::IS_FLOAT } {
                    *total = s.anchor(*total);
                }
                if F::HAS_MINIMUM {
                    let minimum = s.mul(group.minimum, s.splat(F::UNSIGNED_SCALE));
                    *total = s.mul_add(minimum, activation_sum, *total);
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
        _ => 2,
    };

    #[inline(always)]
    unsafe fn multiply<const TOKENS: usize, const PANELS: usize>(s: S, pass: &Pass) {
        let layout = pass.layout.known_to::<F>();
        let cursor = Cursor::before(&layout, pass.panel, pass.steps.start);
        let mut state = PassState::new(pass, layout, cursor);
        let mut totals = [[s.zero(); PANELS]; TOKENS];
        for step_index in pass.steps.clone() {
            // At the end of the loop, this would come between the products and their scaling.
            state.cursor.advance(&layout);
            state.prefetcher.jump_if_due();
            state.prefetcher.fetch::<S, PANELS>(s, Self::LINES);
            // A loop keeps the totals in memory, so two groups are written out. Where the decoder
            // branches on the layout, that would spill even more.
            // SAFETY: the cursor is at `step_index`, which the pass covers, and it has these groups.
            unsafe {
                if const { Self::GROUPS == 2 && matches!(F::BLOCK, Block::Fixed { .. }) } {
                    Self::add_group(s, &state, step_index, 0, &mut totals);
                    Self::add_group(s, &state, step_index, 1, &mut totals);
                } else {
                    for group in 0..Self::GROUPS {
                        Self::add_group(s, &state, step_index, group, &mut totals);
                    }
                }
            }
        }
        // SAFETY: the caller vouches that the pass covers these tokens and panels.
        unsafe { pass.finish(s, &totals, 1.0 / F::UNSIGNED_SCALE) };
    }
}
