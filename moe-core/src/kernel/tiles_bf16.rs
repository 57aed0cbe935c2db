//! The AMX kernel on BF16 tiles. Scales are folded into the weights while the tile unit works on the block before.

use super::encode::Head;
use super::format::Format;
use super::panel::{Ahead, Header, Walk, unroll, values_of};
use super::{Call, MOST_PRODUCTS, MOST_TOKENS, SCRATCH_BYTES};
use crate::pack::layout::{Layout, STRIP};
use crate::simd::x86::{Amx, amx::Tiles};
use crate::simd::{LANES, LINE, Simd};

/// Steps in a block.
const DEPTH: usize = 16;
/// Bytes of a tile: one step of 16 tokens or of 16 rows.
const TILE: usize = LANES * LINE;
/// Bytes of a block of 16 tokens or rows.
const BAND: usize = DEPTH * TILE;
const PLANE: usize = MOST_TOKENS / LANES * BAND;

// The scratch holds two blocks of decoded weights, the sums of every token, and two planes of activations.
const SUMS_AT: usize = 4 * BAND;
const VALUES_AT: usize = SUMS_AT + MOST_PRODUCTS * STRIP * 4;
const _: () =
    assert!(VALUES_AT + 2 * PLANE <= SCRATCH_BYTES && MOST_TOKENS.is_multiple_of(2 * LANES));

/// The decoding of one panel's share of a block, a step at a time.
struct Decoder {
    walk: Walk,
    to: *mut u8,
    left: usize,
}

impl Decoder {
    /// Blocks go through every strip before they go deeper, so activations are gathered once. Past the last block
    /// there is nothing to decode, and the walk serves only to prefetch.
    #[inline(always)]
    fn new(call: &Call, scratch: *mut u8, block: usize, panel: usize) -> Self {
        let (layout, strips) = (call.layout, call.strips());
        let first = block / strips * DEPTH;
        let left = DEPTH.min(layout.steps.saturating_sub(first));
        let (strip, first) = if left > 0 {
            (block % strips, first)
        } else {
            (strips + block % strips, 0)
        };
        let walk = Walk::new(layout, call.panel(2 * strip + panel), first);
        Self {
            walk,
            to: scratch.wrapping_add((block % 2 * 2 + panel) * BAND),
            left,
        }
    }

    /// # Safety
    /// The walk must have `left` steps before it, and `to` room for them.
    #[inline(always)]
    unsafe fn step<F: Format>(&mut self, s: Amx, layout: &Layout) {
        if F::PLAIN_BF16 || self.left == 0 {
            return;
        }
        // SAFETY: the caller's duty.
        unsafe {
            let header = Header::read::<F>(s, layout, self.walk.header);
            for eight in 0..4 {
                let codes = self.walk.codes.add(eight * F::BITS * LINE / 4);
                let mut pairs = [s.zero(); 4];
                unroll!(pair in [0 1 2 3] {
                    let low = s.mul(values_of::<_, F>(s, codes, header.zeros, 2 * pair), header.scales);
                    let high = s.mul(values_of::<_, F>(s, codes, header.zeros, 2 * pair + 1), header.scales);
                    pairs[pair] = s.pack_bf16(low, high);
                });
                for pair in 0..4 {
                    s.write(self.to.add((4 * eight + pair) * LINE), pairs[pair]);
                }
            }
        }
        self.walk.advance::<F>(layout);
        (self.to, self.left) = (self.to.wrapping_add(TILE), self.left - 1);
    }
}

/// # Safety
/// That of a kernel's entry: see [`super::Kernel`].
pub(super) unsafe fn run<F: Format>(call: &mut Call) {
    // SAFETY: the caller's duty.
    unsafe {
        let s = Amx::assume();
        s.enter(
            #[inline(always)]
            || multiply::<F>(s, call),
        )
    }
}

/// Copies some steps of each token into whole tiles. Rows past the last token keep stale values, whose sums go unread.
#[inline(always)]
fn gather(call: &mut Call, first: usize, steps: usize, planes: usize) {
    for (token, record) in call.records.iter().enumerate() {
        for plane in 0..planes {
            let from = record[LINE * (1 + plane * call.layout.steps + first)..]
                .as_chunks::<LINE>()
                .0;
            let to = VALUES_AT + plane * PLANE + token / LANES * BAND + token % LANES * LINE;
            for step in 0..steps {
                call.scratch[to + step * TILE..][..LINE].copy_from_slice(&from[step]);
            }
        }
    }
}

#[inline(always)]
unsafe fn multiply<F: Format>(s: Amx, call: &mut Call) {
    let layout = &{ *call.layout };
    let strips = call.strips();
    let tokens = call.records.len();
    let planes = 1 + usize::from(
        !F::PLAIN_BF16
            && call
                .records
                .iter()
                .any(|record| Head::of(record).split != 0),
    );
    let blocks = layout.steps.div_ceil(DEPTH) * strips;
    let rounds = tokens.div_ceil(2 * LANES);
    let (tiles, pitch) = (Tiles::configure(s, 64), strips * STRIP * 4);
    // SAFETY: decoders stay within their panels and bands, and every tile within the scratch as laid out above or,
    // for plain bf16, within a step of the weights.
    unsafe {
        for panel in 0..2 {
            let scratch = call.scratch.as_mut_ptr();
            let mut opening = Decoder::new(call, scratch, 0, panel);
            for _ in 0..DEPTH {
                opening.step::<F>(s, layout);
            }
        }
        for block in 0..blocks {
            let (strip, first) = (block % strips, block / strips * DEPTH);
            let steps = DEPTH.min(layout.steps - first);
            if strip == 0 {
                gather(call, first, steps, planes);
            }
            let scratch = call.scratch.as_mut_ptr();
            let [left, right] = [
                Decoder::new(call, scratch, block, 0),
                Decoder::new(call, scratch, block, 1),
            ];
            let weights = if F::PLAIN_BF16 {
                [left.walk.codes, right.walk.codes]
            } else {
                [left.to.cast_const(), right.to]
            };
            let mut next = [
                Decoder::new(call, scratch, block + 1, 0),
                Decoder::new(call, scratch, block + 1, 1),
            ];
            let far = Decoder::new(call, scratch, block + if F::PLAIN_BF16 { 1 } else { 2 }, 0)
                .walk
                .codes;
            let bytes = steps * layout.panel_bytes / layout.steps;
            let fetches = F::BITS + 1;
            let mut ahead = Ahead::new(far, layout.panel_bytes, bytes, rounds * steps * fetches);
            for round in 0..rounds {
                let sums = scratch.add(SUMS_AT + 2 * LANES * round * pitch + strip * STRIP * 4);
                let both = tokens > (2 * round + 1) * LANES;
                if first == 0 {
                    tiles.zero_sums();
                } else {
                    tiles.load_sums(sums, pitch);
                }
                for step in 0..steps {
                    tiles.load::<6>(weights[0].add(step * TILE), LINE);
                    tiles.load::<7>(weights[1].add(step * TILE), LINE);
                    for plane in 0..planes {
                        let values =
                            scratch.add(VALUES_AT + plane * PLANE + 2 * round * BAND + step * TILE);
                        tiles.load::<4>(values, LINE);
                        tiles.dot_bf16::<0, 4, 6>();
                        tiles.dot_bf16::<1, 4, 7>();
                        if both {
                            tiles.load::<5>(values.add(BAND), LINE);
                            tiles.dot_bf16::<2, 5, 6>();
                            tiles.dot_bf16::<3, 5, 7>();
                        }
                    }
                    for _ in 0..fetches {
                        ahead.fetch_far(s);
                    }
                    for panel in 0..2 {
                        if round == panel.min(rounds - 1) {
                            next[panel].step::<F>(s, layout);
                        }
                    }
                }
                tiles.store_sums(sums, pitch);
            }
        }
    }
    for (token, out) in call.out.chunks_exact_mut(pitch / 4).enumerate() {
        let scale = s.splat(Head::of(call.records[token]).scale);
        let sums = call.scratch[SUMS_AT + token * pitch..].as_chunks().0;
        for (out, sums) in out.as_chunks_mut().0.iter_mut().zip(sums) {
            *out = s.to_floats(s.mul(s.load_bytes(sums), scale));
        }
    }
}
