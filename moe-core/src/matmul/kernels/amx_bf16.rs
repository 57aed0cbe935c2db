//! The AMX kernel on BF16 tiles. Weights are decoded a *slab* at a time: some steps of one strip.
//! While the tile unit multiplies one slab, vectors decode the next, with its scales folded in.

use super::prefetch::{Prefetcher, code_lines};
use crate::format::{Cursor, Format, Group, Layout, STRIP, kept_values, starts_group};
use crate::matmul::call::{Call, MOST_OUTPUTS, MOST_TOKENS, SCRATCH_BYTES};
use crate::matmul::encoding::Head;
use crate::simd::x86::{Amx, amx::AmxGuard};
use crate::simd::{LANES, LINE, Method, Simd, unroll_4};

/// Steps in a slab.
const DEPTH: usize = 16;
/// Tokens that are multiplied together, in two tiles.
const TOKEN_BLOCK: usize = Amx::TUNING.tile_tokens(Method::AmxBf16);
/// One step of 16 tokens or of 16 rows.
const TILE_BYTES: usize = LANES * LINE;
/// A slab's steps of 16 tokens or rows.
const BAND_BYTES: usize = DEPTH * TILE_BYTES;
/// A slab's steps of all tokens: their nearest bf16, or else their residuals.
const PLANE_BYTES: usize = MOST_TOKENS / LANES * BAND_BYTES;

// The scratch holds two slabs of decoded weights, the sums of every token, and two planes.
const SUMS_AT: usize = 4 * BAND_BYTES;
const PLANES_AT: usize = SUMS_AT + MOST_OUTPUTS * size_of::<f32>();
const _: () = assert!(PLANES_AT + 2 * PLANE_BYTES <= SCRATCH_BYTES);
const _: () = assert!(TOKEN_BLOCK == 2 * LANES && MOST_TOKENS.is_multiple_of(TOKEN_BLOCK));

/// Slabs go through every strip before they go deeper, so that activations are gathered once.
#[derive(Clone, Copy)]
struct Slab {
    /// Its place in that order.
    index: usize,
    strip: usize,
    first_step: usize,
    steps: usize,
}

impl Slab {
    /// Past the last slab come the starts of the call's `next` strips, with no steps to decode.
    #[inline(always)]
    fn new(call: &Call, index: usize) -> Self {
        let strips = call.strips();
        let strip = index % strips;
        let first_step = index / strips * DEPTH;
        match DEPTH.min(call.layout.steps.saturating_sub(first_step)) {
            0 => Self {
                index,
                strip: strips + strip,
                first_step: 0,
                steps: 0,
            },
            steps => Self {
                index,
                strip,
                first_step,
                steps,
            },
        }
    }

    /// The slab's first step in one of its two panels.
    #[inline(always)]
    fn cursor(self, call: &Call, panel: usize) -> Cursor {
        Cursor::new(
            call.layout,
            call.panel(2 * self.strip + panel),
            self.first_step,
        )
    }

    /// Where in the scratch that panel is decoded to. Slabs take turns at two places.
    #[inline(always)]
    fn band_at(self, panel: usize) -> usize {
        (self.index % 2 * 2 + panel) * BAND_BYTES
    }
}

/// The decoding of one panel of a slab, a step at a time.
struct Decoder {
    cursor: Cursor,
    to: *mut u8,
    steps_left: usize,
}

impl Decoder {
    #[inline(always)]
    fn new(call: &Call, scratch: *mut u8, slab: Slab, panel: usize) -> Self {
        Self {
            cursor: slab.cursor(call, panel),
            to: scratch.wrapping_add(slab.band_at(panel)),
            steps_left: slab.steps,
        }
    }

    /// Decodes the next step, if one is left and the weights need it.
    ///
    /// # Safety
    /// The decoder must be of a call that is checked for `F`, with that call's layout and scratch.
    #[inline(always)]
    unsafe fn step<F: Format>(&mut self, s: Amx, layout: &Layout) {
        if F::PLAIN_BF16 || self.steps_left == 0 {
            return;
        }
        // SAFETY: a slab with steps left lies within the call's weights.
        let step = unsafe { self.cursor.step(layout, 0) };
        let mut group = Group::scaled(s, s.zero());
        unroll_4!(EIGHT => {
            let first = 8 * EIGHT;
            // No group is kept from one step to the next, so each counts as the start of a block.
            if starts_group::<F>(true, first) {
                group = F::group(s, step, first);
            }
            let mut pairs = [s.zero(); 4];
            unroll_4!(PAIR => {
                let low = kept_values::<_, F>(s, step, &group, first + 2 * PAIR);
                let high = kept_values::<_, F>(s, step, &group, first + 2 * PAIR + 1);
                pairs[PAIR] = s.pack_bf16(group.weights::<F>(s, low), group.weights::<F>(s, high));
            });
            for pair in 0..4 {
                // SAFETY: the band has a tile of 16 lines for each of the slab's steps.
                unsafe { s.write(self.to.add((4 * EIGHT + pair) * LINE), pairs[pair]) };
            }
        });
        self.cursor.advance(layout);
        self.to = self.to.wrapping_add(TILE_BYTES);
        self.steps_left -= 1;
    }
}

/// # Safety
/// The CPU must have AMX, and the call must be checked for `F` and for bf16.
pub(in crate::matmul) unsafe fn run<F: Format>(call: &mut Call) {
    // SAFETY: the caller vouches for the CPU.
    let s = unsafe { Amx::assume() };
    s.enter(
        #[inline(always)]
        || {
            // SAFETY: the caller vouches for the call.
            unsafe { multiply::<F>(s, call) };
            write_sums(s, call);
        },
    )
}

/// Leaves the sums in the scratch, as `[token][row]`.
///
/// # Safety
/// The call must be checked for `F` and for bf16.
#[inline(always)]
unsafe fn multiply<F: Format>(s: Amx, call: &mut Call) {
    let layout = &call.layout.known_to::<F>();
    // Plain bf16 weights are exact, which leaves the budget room for rounded activations.
    let has_residuals = |record: &&[u8]| Head::of(record).has_residuals != 0;
    let planes = if !F::PLAIN_BF16 && call.records.iter().any(has_residuals) {
        2
    } else {
        1
    };
    let tiles = AmxGuard::configure(s, LINE as u16);
    let scratch = call.scratch.as_mut_ptr();
    for panel in 0..2 {
        let mut opening = Decoder::new(call, scratch, Slab::new(call, 0), panel);
        for _ in 0..DEPTH {
            // SAFETY: the decoder is of this call.
            unsafe { opening.step::<F>(s, layout) };
        }
    }
    for index in 0..layout.steps.div_ceil(DEPTH) * call.strips() {
        let slab = Slab::new(call, index);
        if slab.strip == 0 {
            gather(call, slab, planes);
        }
        // SAFETY: the slab has steps. It was decoded during the one before, and its tokens
        // gathered.
        unsafe { multiply_slab::<F>(s, &tiles, call, slab, planes) };
    }
}

/// Copies a slab's steps of each token into whole tiles. Rows past the last token keep stale
/// values, whose sums go unread.
#[inline(always)]
fn gather(call: &mut Call, slab: Slab, planes: usize) {
    for (token, record) in call.records.iter().enumerate() {
        for plane in 0..planes {
            let first_line = 1 + plane * call.layout.steps + slab.first_step;
            let from = record[first_line * LINE..].as_chunks::<LINE>().0;
            let to =
                PLANES_AT + plane * PLANE_BYTES + token / LANES * BAND_BYTES + token % LANES * LINE;
            for step in 0..slab.steps {
                call.scratch[to + step * TILE_BYTES..][..LINE].copy_from_slice(&from[step]);
            }
        }
    }
}

/// Adds a slab's products to the sums, and meanwhile decodes the next slab.
///
/// # Safety
/// The call must be checked for `F`, the slab must be one of its own, and `planes` at most 2.
#[inline(always)]
unsafe fn multiply_slab<F: Format>(
    s: Amx,
    tiles: &AmxGuard,
    call: &mut Call,
    slab: Slab,
    planes: usize,
) {
    let layout = &call.layout.known_to::<F>();
    let tokens = call.records.len();
    let token_blocks = tokens.div_ceil(TOKEN_BLOCK);
    let pitch = call.strips() * STRIP * size_of::<f32>();
    let scratch = call.scratch.as_mut_ptr();
    let mut weights = [std::ptr::null(); 2];
    for panel in 0..2 {
        weights[panel] = match F::PLAIN_BF16 {
            true => slab.cursor(call, panel).codes,
            false => scratch.wrapping_add(slab.band_at(panel)),
        };
    }
    let next = Slab::new(call, slab.index + 1);
    let mut decoders = [
        Decoder::new(call, scratch, next, 0),
        Decoder::new(call, scratch, next, 1),
    ];

    // Prefetching runs one slab ahead of whatever reads the weights: the tiles, or the decoders.
    let prefetched = if F::PLAIN_BF16 {
        next
    } else {
        Slab::new(call, slab.index + 2)
    };
    let fetches = code_lines::<F>() + 1;
    let mut prefetcher = Prefetcher::new(
        prefetched.cursor(call, 0).codes,
        layout.panel_bytes,
        slab.steps * layout.panel_bytes / layout.steps,
        token_blocks * slab.steps * fetches,
    );

    for token_block in 0..token_blocks {
        let first_token = token_block * TOKEN_BLOCK;
        let has_second_tile = tokens > first_token + LANES;
        // SAFETY: the sums have room for the call's tokens rounded up to whole blocks. Each tile of
        // weights is a step of the slab, and each of activations lies in a band of one of two
        // planes. The decoders are of this call.
        unsafe {
            let sums =
                scratch.add(SUMS_AT + first_token * pitch + slab.strip * STRIP * size_of::<f32>());
            if slab.first_step == 0 {
                tiles.zero_sums();
            } else {
                tiles.load_sums(sums, pitch);
            }
            for step in 0..slab.steps {
                tiles.load::<6>(weights[0].add(step * TILE_BYTES), LINE);
                tiles.load::<7>(weights[1].add(step * TILE_BYTES), LINE);
                for plane in 0..planes {
                    let band = PLANES_AT + plane * PLANE_BYTES + first_token / LANES * BAND_BYTES;
                    let values = scratch.add(band + step * TILE_BYTES);
                    tiles.load::<4>(values, LINE);
                    tiles.dot_bf16::<0, 4, 6>();
                    tiles.dot_bf16::<1, 4, 7>();
                    if has_second_tile {
                        tiles.load::<5>(values.add(BAND_BYTES), LINE);
                        tiles.dot_bf16::<2, 5, 6>();
                        tiles.dot_bf16::<3, 5, 7>();
                    }
                }
                for _ in 0..fetches {
                    prefetcher.fetch_far(s);
                }
                // The two panels are decoded beside the first two blocks of tokens, if there are
                // two.
                for panel in 0..2 {
                    if token_block == panel.min(token_blocks - 1) {
                        decoders[panel].step::<F>(s, layout);
                    }
                }
            }
            tiles.store_sums(sums, pitch);
        }
    }
}

/// Writes the sums times each token's scale to the output.
#[inline(always)]
fn write_sums(s: Amx, call: &mut Call) {
    let rows = call.strips() * STRIP;
    for (token, out) in call.out.chunks_exact_mut(rows).enumerate() {
        let scale = s.splat(Head::of(call.records[token]).scale);
        let sums = call.scratch[SUMS_AT + token * rows * size_of::<f32>()..]
            .as_chunks()
            .0;
        for (out, sums) in out.as_chunks_mut().0.iter_mut().zip(sums) {
            *out = s.to_floats(s.mul(s.load_bytes(sums), scale));
        }
    }
}
