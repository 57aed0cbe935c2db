//! The AMX kernel on int8 tiles, for formats whose groups are whole steps and have no minimum.
//!
//! Activations have a scale for each step, so each step is a product of its own, which vectors
//! scale while the tile unit works on the next. Weights are decoded a *slab* at a time: some steps
//! of a strip.

use super::prefetch::{Prefetcher, code_lines};
use crate::format::{ByteFormat, Cursor, Layout, STEP, STRIP};
use crate::matmul::call::{Call, MOST_TOKENS, SCRATCH_BYTES};
use crate::matmul::encoding::{Encoding, Head};
use crate::simd::math::power_of_two;
use crate::simd::x86::{Amx, amx::AmxGuard};
use crate::simd::{LANES, LINE, Method, Simd, unroll_8};

/// Steps in a slab.
const DEPTH: usize = 16;
/// Tokens that are multiplied together, in two tiles.
const TOKEN_BLOCK: usize = Amx::TUNING.tile_tokens(Method::AmxI8);
/// A token's step: its bytes, then its scale and sum.
const TOKEN_STEP_BYTES: usize = Encoding::I8.step_bytes();
const TOKEN_SLAB_BYTES: usize = DEPTH * TOKEN_STEP_BYTES;
/// A decoded step of a panel has a line for each quad, and then one of scales.
const SCALES_AT: usize = 8 * LINE;
const DECODED_BYTES: usize = SCALES_AT + LINE;
/// The four tiles of sums, as `[token][panel]`.
const SUMS_BYTES: usize = TOKEN_BLOCK * 2 * LINE;

// The scratch holds a slab of decoded weights, the sums of two steps, and a slab of activations.
const SUMS_AT: usize = DEPTH * 2 * DECODED_BYTES;
const VALUES_AT: usize = SUMS_AT + 2 * SUMS_BYTES;
const _: () = assert!(VALUES_AT + MOST_TOKENS * TOKEN_SLAB_BYTES <= SCRATCH_BYTES);
const _: () = assert!(TOKEN_BLOCK == 2 * LANES && MOST_TOKENS.is_multiple_of(TOKEN_BLOCK));

/// # Safety
/// The CPU must have AMX, and the call must be checked for `F` and for [`Encoding::I8`].
pub(in crate::matmul) unsafe fn run<F: ByteFormat>(call: &mut Call) {
    // SAFETY: the caller vouches for the CPU.
    let s = unsafe { Amx::assume() };
    s.enter(
        #[inline(always)]
        || {
            let tiles = AmxGuard::configure(s, STEP as u16);
            call.out.fill(0.0);
            for first_step in (0..call.layout.steps).step_by(DEPTH) {
                gather(call, first_step);
                for strip in 0..call.strips() {
                    // SAFETY: the caller vouches for the call, and the loops stay within it.
                    unsafe { multiply_slab::<F>(s, &tiles, call, strip, first_step) };
                }
            }
            scale_output(s, call, power_of_two(-F::SIGNED_SHIFT));
        },
    )
}

/// Copies a slab's steps of each token to the scratch, where they lie at one pitch.
#[inline(always)]
fn gather(call: &mut Call, first_step: usize) {
    let steps = DEPTH.min(call.layout.steps - first_step);
    for (token, record) in call.records.iter().enumerate() {
        let from = record[LINE..].as_chunks::<TOKEN_STEP_BYTES>().0;
        let to = call.scratch[VALUES_AT + token * TOKEN_SLAB_BYTES..]
            .as_chunks_mut()
            .0;
        to[..steps].copy_from_slice(&from[first_step..][..steps]);
    }
}

/// Adds a slab's products to the output.
///
/// # Safety
/// The call must be checked for `F`, and must have this strip and step.
#[inline(always)]
unsafe fn multiply_slab<F: ByteFormat>(
    s: Amx,
    tiles: &AmxGuard,
    call: &mut Call,
    strip: usize,
    first_step: usize,
) {
    let layout = &call.layout.known_to::<F>();
    let strips = call.strips();
    let steps = DEPTH.min(layout.steps - first_step);
    let tokens = call.records.len();
    let next = if strip + 1 < strips {
        Cursor::new(layout, call.panel(2 * strip + 2), first_step)
    } else if first_step + steps < layout.steps {
        Cursor::new(layout, call.panel(0), first_step + steps)
    } else {
        Cursor::start(layout, call.next)
    };
    let fetches = code_lines::<F>() + 1;
    let mut prefetcher = Prefetcher::new(
        next.codes,
        layout.panel_bytes,
        steps * layout.panel_bytes / layout.steps,
        tokens.div_ceil(TOKEN_BLOCK) * steps * fetches,
    );
    let mut cursor = Cursor::new(layout, call.panel(2 * strip), first_step);
    let scratch = call.scratch.as_mut_ptr();
    for first_token in (0..tokens).step_by(TOKEN_BLOCK) {
        let block = TokenBlock {
            scratch,
            values: scratch.wrapping_add(VALUES_AT + first_token * TOKEN_SLAB_BYTES),
            tokens: TOKEN_BLOCK.min(tokens - first_token),
            out: call
                .out
                .as_mut_ptr()
                .wrapping_add((first_token * strips + strip) * STRIP),
            out_pitch: strips * STRIP,
        };
        // A pipeline of three stages: decode a step, multiply the one before, scale the one before
        // that.
        for turn in 0..steps + 2 {
            // SAFETY: the block is of this call, each stage gets a step below `steps`, and the
            // cursor is at the step that it decodes.
            unsafe {
                if (1..=steps).contains(&turn) {
                    block.multiply(tiles, turn - 1);
                    for _ in 0..fetches {
                        prefetcher.fetch_far(s);
                    }
                }
                if first_token == 0 && turn < steps {
                    decode::<F>(s, layout, cursor, scratch.add(2 * turn * DECODED_BYTES));
                    cursor.advance(layout);
                }
                if turn >= 2 {
                    block.add_scaled(s, turn - 2);
                }
            }
        }
    }
}

/// Decodes a step of both panels of a strip.
///
/// # Safety
/// The cursor must be at a step of a strip's first panel, and `to` have room for two decoded steps.
#[inline(always)]
unsafe fn decode<F: ByteFormat>(s: Amx, layout: &Layout, cursor: Cursor, to: *mut u8) {
    for panel in 0..2 {
        // SAFETY: the strip's second panel follows its first, and the writes stay within one
        // decoded step.
        unsafe {
            let step = cursor.step(layout, panel * layout.panel_bytes);
            let to = to.add(panel * DECODED_BYTES);
            let group = F::group(s, step, 0);
            unroll_8!(QUAD => {
                s.write(to.add(QUAD * LINE), F::signed(s, step, &group, QUAD));
            });
            s.write(to.add(SCALES_AT), group.scale);
        }
    }
}

/// Up to 32 tokens against one slab.
struct TokenBlock {
    scratch: *mut u8,
    /// The first token's share of the slab.
    values: *const u8,
    tokens: usize,
    /// The first token's outputs for the slab's strip.
    out: *mut f32,
    out_pitch: usize,
}

impl TokenBlock {
    /// Steps take turns at two places, so that one is scaled while the next is multiplied.
    #[inline(always)]
    fn sums(&self, step: usize) -> *mut u8 {
        self.scratch.wrapping_add(SUMS_AT + step % 2 * SUMS_BYTES)
    }

    #[inline(always)]
    fn decoded(&self, step: usize, panel: usize) -> *const u8 {
        self.scratch
            .wrapping_add((2 * step + panel) * DECODED_BYTES)
    }

    /// # Safety
    /// The block must be of a checked call, and `step` below [`DEPTH`].
    #[inline(always)]
    unsafe fn multiply(&self, tiles: &AmxGuard, step: usize) {
        tiles.zero_sums();
        // SAFETY: the scratch has both decoded panels, whole blocks of tokens, and these sums.
        unsafe {
            let values = self.values.add(step * TOKEN_STEP_BYTES);
            tiles.load::<6>(self.decoded(step, 0), LINE);
            tiles.load::<7>(self.decoded(step, 1), LINE);
            tiles.load::<4>(values, TOKEN_SLAB_BYTES);
            tiles.dot_i8::<0, 4, 6>();
            tiles.dot_i8::<1, 4, 7>();
            if self.tokens > LANES {
                tiles.load::<5>(values.add(LANES * TOKEN_SLAB_BYTES), TOKEN_SLAB_BYTES);
                tiles.dot_i8::<2, 5, 6>();
                tiles.dot_i8::<3, 5, 7>();
            }
            tiles.store_sums(self.sums(step), 2 * LINE);
        }
    }

    /// Adds a step's sums, times the scales of its tokens and of its weights, to the output.
    ///
    /// # Safety
    /// The block must be of a checked call, and `step` below [`DEPTH`].
    #[inline(always)]
    unsafe fn add_scaled(&self, s: Amx, step: usize) {
        // SAFETY: the reads stay within the scratch as laid out above, and the output has a strip
        // for each of the block's tokens.
        unsafe {
            let weight_scales = [
                s.read(self.decoded(step, 0).add(SCALES_AT)),
                s.read(self.decoded(step, 1).add(SCALES_AT)),
            ];
            for token in 0..self.tokens {
                let bytes = self
                    .values
                    .add(token * TOKEN_SLAB_BYTES + step * TOKEN_STEP_BYTES);
                let token_scale = s.read_splat(bytes.add(STEP));
                for panel in 0..2 {
                    let sum = s.read(self.sums(step).add((2 * token + panel) * LINE));
                    let product = s.mul(s.float_from_i32(sum), token_scale);
                    let out = self
                        .out
                        .add(token * self.out_pitch + panel * LANES)
                        .cast::<u8>();
                    s.write(out, s.mul_add(product, weight_scales[panel], s.read(out)));
                }
            }
        }
    }
}

/// Multiplies the output by `factor` and by each token's scale.
#[inline(always)]
fn scale_output(s: Amx, call: &mut Call, factor: f32) {
    let rows = call.strips() * STRIP;
    for (out, record) in call.out.chunks_exact_mut(rows).zip(call.records) {
        let scale = s.splat(Head::of(record).scale);
        for out in out.as_chunks_mut().0 {
            *out = s.to_floats(s.mul(s.mul(s.load(out), s.splat(factor)), scale));
        }
    }
}
