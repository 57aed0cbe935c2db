//! The kernel for many tokens: decode a slab of weights to i16 once, then multiply it by all of
//! them.
//!
//! Scales are folded into the i16, so the inner loop is the same for every format, and holds
//! nothing but products. A few tokens do not repay the way through memory, and where a format's
//! decoder is short they decode in registers instead, to the same bits.

use super::prefetch::Prefetcher;
use super::slabs::{Slab, Slabs};
use super::stream::SweepState;
use super::with_token_count;
use crate::base::even_runs;
use crate::format::{Cursor, Format, Group, K_TILE, KTile, WHOLE_BLOCK, starts_group};
use crate::matmul::call::{Call, SCRATCH_BYTES};
use crate::matmul::encoding::{Head, I16_RUN};
use crate::simd::{LINE, Method, Simd, Target, TargetVisitor, unroll_4, unroll_16, visit_targets};
use std::ops::RangeInclusive;
use std::sync::LazyLock;

/// A slab has a line for each pair of its columns and each of its panels: half of the first-level
/// cache.
const SLAB_BYTES: usize = I16_RUN / 2 * LINE;
const _: () = assert!(SLAB_BYTES <= SCRATCH_BYTES);

/// The token counts that may decode in registers. Their sums leave enough registers for the decoder.
const DIRECT_TOKENS: RangeInclusive<usize> = 2..=5;

/// Whether a format's codes are integer bytes, which take just a shuffle and a multiplication for
/// each pair.
pub(in crate::matmul) const fn has_short_decoder<F: Format>() -> bool {
    !F::IS_FLOAT && F::K_TILE_BYTES == 8 * LINE && F::HAS_EQUAL_QUARTERS && F::GROUP == WHOLE_BLOCK
}

/// Decoding in registers pays only with narrow vectors, where f32 spends more on loading activations.
const fn decodes_in_registers<S: Simd, F: Format>() -> bool {
    S::TUNING.panels == 1 && has_short_decoder::<F>()
}

/// Panels in a slab. Decoding in registers takes one, and is fastest in deep slabs. The way through
/// memory must then do likewise, to give the same bits.
const fn slab_panels<S: Simd, F: Format>() -> usize {
    match decodes_in_registers::<S, F>() {
        true => 1,
        false => S::TUNING.i16_panels,
    }
}

/// The most tokens in a tile of so many panels.
const fn tile_tokens<S: Simd>(panels: usize) -> usize {
    S::TUNING.tile_tokens(Method::I16) * S::TUNING.panels / panels
}

// A decoded slab is `[pair of columns][panel]`, a line each.
impl Slab<'_> {
    /// Where the slab's values of each token start.
    #[inline(always)]
    fn values<const TOKENS: usize>(&self, encoded_tokens: &[&[u8]]) -> [*const u8; TOKENS] {
        SweepState::values_of(
            encoded_tokens,
            self.values_at + 2 * K_TILE * self.first_k_tile,
        )
    }

    /// Scales the `sums` of some tokens, and adds them to what the slabs before have left.
    ///
    /// # Safety
    /// The slab must be valid and have these panels. `encoded_tokens` must be those of its call, from
    /// `first_token` on.
    #[inline(always)]
    unsafe fn add_sums<S: Simd, const TOKENS: usize, const PANELS: usize>(
        &self,
        s: S,
        sums: &[[S::V; PANELS]; TOKENS],
        encoded_tokens: &[&[u8]],
        first_token: usize,
    ) {
        let mut inverse_row_scales = [s.zero(); PANELS];
        for panel in 0..PANELS {
            // SAFETY: each of the slab's panels starts with its row scales.
            let row_scales = unsafe { s.read(self.panel.add(panel * self.gap)) };
            inverse_row_scales[panel] = s.div(s.splat(1.0), row_scales);
        }
        // A loop that the compiler did not unroll would keep the sums in memory, in the caller's loop
        // too.
        unroll_16!(TOKEN => {
            if const { TOKEN < TOKENS } {
                let scale = s.splat(Head::of(encoded_tokens[TOKEN]).scale);
                for panel in 0..PANELS {
                    let sum = s.mul(s.float_from_i32(sums[TOKEN][panel]), inverse_row_scales[panel]);
                    // SAFETY: the slab is valid and has this panel, and its call has this token.
                    unsafe { self.add(s, first_token + TOKEN, panel, sum, scale) };
                }
            }
        });
    }
}

/// The group at `column` of a K tile, as [`Format::i16_pair`] takes it.
#[inline(always)]
fn i16_group<S: Simd, F: Format>(s: S, k_tile: KTile, column: usize, row_scales: S::V) -> Group<S> {
    let mut group = F::group(s, k_tile, column);
    let factor = s.mul(group.scale, row_scales);
    group.scale = F::i16_factor(s, factor);
    group.minimum = F::i16_minimum(s, s.mul(group.minimum, row_scales), factor);
    group
}

/// # Safety
/// The CPU must have `S`, and the call must be checked for `F` and for i16.
pub(in crate::matmul) unsafe fn run<S: Simd, F: Format>(call: &mut Call) {
    // SAFETY: an entry runs only on a CPU that has `S`.
    let s = unsafe { S::assume() };
    let panels = slab_panels::<S, F>();
    let multiply = compiled_for(S::TARGET, panels);
    let encoded_tokens = call.encoded_tokens;
    let sweeps = encoded_tokens.len().div_ceil(tile_tokens::<S>(panels));
    let is_direct = decodes_in_registers::<S, F>() && DIRECT_TOKENS.contains(&encoded_tokens.len());
    // For each eight columns, decoding fetches once for each panel, and a sweep once for each that it
    // keeps in registers.
    let fetches_of_sweeps = if is_direct {
        0
    } else {
        sweeps * S::TUNING.panels
    };
    let slabs = Slabs {
        panels,
        slab_k_tiles: I16_RUN / K_TILE / panels,
        fetches_per_k_tile: (panels + fetches_of_sweeps) * K_TILE / 8,
    };
    slabs.each(call, &|slab, prefetcher| {
        if const { decodes_in_registers::<S, F>() } && is_direct {
            // SAFETY: the slab is of the checked call and has one panel, and these are the call's tokens.
            return unsafe { multiply_in_registers::<S, F>(s, slab, encoded_tokens, prefetcher) };
        }
        let prefetcher = s.enter(
            #[inline(always)]
            // SAFETY: the slab is of the checked call, and has no more K tiles than fit in `SLAB_BYTES`.
            || unsafe { decode::<S, F>(s, slab, prefetcher) },
        );
        // SAFETY: the function is for `S`, and the valid slab has just been decoded.
        unsafe { multiply(slab, encoded_tokens, prefetcher) };
    });
}

/// # Safety
/// The slab must be valid for `F`, and have [`slab_panels`].
#[inline(always)]
unsafe fn decode<S: Simd, F: Format>(s: S, slab: &Slab, mut prefetcher: Prefetcher) -> Prefetcher {
    let layout = &slab.layout.known_to::<F>();
    let panels = slab_panels::<S, F>();
    for panel in 0..panels {
        let start = slab.panel.wrapping_add(panel * slab.gap);
        // SAFETY: a panel starts with its row scales.
        let row_scales = unsafe { s.read(start) };
        let mut cursor = Cursor::new(layout, start, slab.first_k_tile);
        let mut to = slab.decoded.wrapping_add(panel * LINE);
        let mut group = Group::scaled(s, s.zero());
        let mut starts_block = true;
        for _ in 0..slab.k_tiles {
            // SAFETY: the cursor stays within the slab's K tiles.
            let k_tile = unsafe { cursor.k_tile(layout, 0) };
            unroll_4!(EIGHT => {
                let column = 8 * EIGHT;
                if starts_group::<F>(starts_block, column) {
                    group = i16_group::<S, F>(s, k_tile, column, row_scales);
                }
                // All loads come before the stores, which the compiler must assume to overlap them.
                let mut pairs = [s.zero(); 4];
                unroll_4!(PAIR => {
                    pairs[PAIR] = F::i16_pair(s, k_tile, &group, column + 2 * PAIR);
                });
                // An iterator over the array would be compiled to a loop through memory.
                for pair in 0..4 {
                    // SAFETY: a valid slab has space for a line for each pair and panel.
                    unsafe { s.write(to, pairs[pair]) };
                    to = to.wrapping_add(panels * LINE);
                }
                prefetcher.fetch_far(s);
            });
            starts_block = cursor.advance(layout);
        }
    }
    prefetcher
}

/// The type of [`multiply`].
type Multiply = unsafe fn(&Slab, &[&[u8]], Prefetcher);

/// [`multiply`] for a target and a slab's panels. Going through this table compiles it once, not
/// once for each format.
fn compiled_for(target: Target, panels: usize) -> Multiply {
    #[derive(Default)]
    struct Table([[Option<Multiply>; 2]; Target::NAMED.len()]);

    impl TargetVisitor for Table {
        fn visit<S: Simd>(&mut self) {
            let [of_one, of_two] = &mut self.0[S::TARGET as usize];
            if const { tile_tokens::<S>(1) > 0 && S::TUNING.panels == 1 } {
                *of_one = Some(multiply::<S, 1>);
            }
            if const { tile_tokens::<S>(2) > 0 && S::TUNING.i16_panels == 2 } {
                *of_two = Some(multiply::<S, 2>);
            }
        }
    }

    static TABLE: LazyLock<Table> = LazyLock::new(|| {
        let mut table = Table::default();
        visit_targets(&mut table);
        table
    });
    TABLE.0[target as usize][panels - 1].expect("the target has this i16 kernel")
}

/// # Safety
/// The CPU must have `S`. The slab must be valid with `PANELS`, decoded, and of the call that has
/// `encoded_tokens`.
unsafe fn multiply<S: Simd, const PANELS: usize>(
    slab: &Slab,
    encoded_tokens: &[&[u8]],
    mut prefetcher: Prefetcher,
) {
    // SAFETY: an entry runs only on a CPU that has `S`.
    let s = unsafe { S::assume() };
    for tokens in even_runs(encoded_tokens.len(), tile_tokens::<S>(PANELS)) {
        let prefetcher = &mut prefetcher;
        // SAFETY: the slab is valid and decoded, and these tokens are the call's.
        with_token_count!(s, TOKENS = tokens.len(), 1, tile_tokens::<S>(PANELS) => unsafe {
            register_tile::<S, PANELS, TOKENS>(s, slab, encoded_tokens, tokens.start, prefetcher)
        });
    }
}

/// Multiplies a decoded slab by `TOKENS` of its call's tokens, from `first_token` on.
///
/// # Safety
/// The slab must be valid with `PANELS` and decoded, and `encoded_tokens` must be its call's.
#[inline(always)]
unsafe fn register_tile<S: Simd, const PANELS: usize, const TOKENS: usize>(
    s: S,
    slab: &Slab,
    encoded_tokens: &[&[u8]],
    first_token: usize,
    shared: &mut Prefetcher,
) {
    let encoded_tokens = &encoded_tokens[first_token..][..TOKENS];
    let values = slab.values::<TOKENS>(encoded_tokens);
    let mut sums = [[s.zero(); PANELS]; TOKENS];
    let mut prefetcher = *shared;
    for eight in 0..slab.k_tiles * K_TILE / 8 {
        let lines = slab.decoded.wrapping_add(4 * eight * PANELS * LINE);
        unroll_4!(PAIR => {
            if PAIR.is_multiple_of(4 / S::TUNING.panels) {
                prefetcher.fetch_far(s);
            }
            for token in 0..TOKENS {
                // SAFETY: a checked encoded token has four bytes for each pair of columns.
                let value = unsafe { s.read_splat(values[token].add(4 * (4 * eight + PAIR))) };
                for panel in 0..PANELS {
                    let sum = &mut sums[token][panel];
                    // SAFETY: the slab has a line for each pair and panel.
                    *sum = unsafe {
                        match panel < S::TUNING.panels {
                            true => s.dot_i16(*sum, s.read(lines.add((PAIR * PANELS + panel) * LINE)), value),
                            false => s.dot_i16_at::<{ (PAIR * 2 + 1) * LINE }>(*sum, lines, value),
                        }
                    };
                }
            }
        });
    }
    *shared = prefetcher;
    // SAFETY: the slab is valid, and the call has these tokens.
    unsafe { slab.add_sums(s, &sums, encoded_tokens, first_token) };
}

/// # Safety
/// The slab must be valid for `F` and of one panel, and `encoded_tokens` must be its call's.
unsafe fn multiply_in_registers<S: Simd, F: Format>(
    s: S,
    slab: &Slab,
    encoded_tokens: &[&[u8]],
    prefetcher: Prefetcher,
) {
    // SAFETY: the slab is valid and of one panel, and its call has `TOKENS` tokens.
    with_token_count!(s, TOKENS = encoded_tokens.len(), *DIRECT_TOKENS.start(), *DIRECT_TOKENS.end() => unsafe {
        decoding_tile::<S, F, TOKENS>(s, slab, encoded_tokens, prefetcher)
    })
}

/// Multiplies a slab by all tokens, and decodes each pair of columns just before its products.
///
/// # Safety
/// The slab must be valid for `F` and of one panel, and its call must have these `TOKENS` tokens.
#[inline(always)]
unsafe fn decoding_tile<S: Simd, F: Format, const TOKENS: usize>(
    s: S,
    slab: &Slab,
    encoded_tokens: &[&[u8]],
    mut prefetcher: Prefetcher,
) {
    let layout = &slab.layout.known_to::<F>();
    let values = slab.values::<TOKENS>(encoded_tokens);
    let mut cursor = Cursor::new(layout, slab.panel, slab.first_k_tile);
    let mut sums = [[s.zero(); 1]; TOKENS];
    let mut done = 0;
    while done < slab.k_tiles {
        let k_tiles = cursor.k_tiles_left.min(slab.k_tiles - done);
        // SAFETY: a panel starts with its row scales, and the cursor is within the slab's K tiles.
        let group =
            unsafe { i16_group::<S, F>(s, cursor.k_tile(layout, 0), 0, s.read(slab.panel)) };
        for eight in 0..k_tiles * K_TILE / 8 {
            // SAFETY: these K tiles lie within the cursor's block.
            let k_tile = unsafe { cursor.slice(layout, 0, 4, eight) };
            prefetcher.fetch_far(s);
            unroll_4!(PAIR => {
                let weights = F::i16_pair(s, k_tile, &group, 2 * PAIR);
                let offset = 2 * (done * K_TILE + 8 * eight + 2 * PAIR);
                for token in 0..TOKENS {
                    // SAFETY: a checked encoded token has two bytes for each column.
                    let value = unsafe { s.read_splat(values[token].add(offset)) };
                    sums[token][0] = s.anchor(s.dot_i16(sums[token][0], weights, value));
                }
            });
        }
        cursor.skip(layout, k_tiles);
        done += k_tiles;
    }
    // SAFETY: the slab is valid, and the call has these tokens.
    unsafe { slab.add_sums(s, &sums, encoded_tokens, 0) };
}
