//! The kernel for many tokens: decode a block of weights to i16 once, then multiply it by all of them.
//!
//! Scales are folded into the words, so the inner loop is the same for every format and holds nothing but products.

use super::Call;
use super::encode::{Head, WORD_RUN};
use super::format::Format;
use super::panel::{Ahead, Header, Walk, unroll, words_of};
use super::stream::{even_runs, with_count};
use crate::pack::layout::{Layout, STEP, STRIP};
use crate::simd::{LANES, LINE, Simd};

/// Some steps of one or two panels, decoded: for each pair of columns, a line for each panel.
pub(super) struct Block<'a> {
    words: *mut u8,
    /// The first panel.
    panel: *const u8,
    /// Bytes to the second, as in `stream`.
    gap: usize,
    layout: &'a Layout,
    first: usize,
    steps: usize,
    out: *mut f32,
    out_pitch: usize,
}

/// The part of the kernel that no format changes. Implementing it here compiles it once for each target.
pub(super) trait Words: Simd {
    /// # Safety
    /// `block` must be decoded, and must lie within a checked call that has these records.
    unsafe fn multiply(self, block: &Block, records: &[&[u8]], ahead: Ahead);
}

macro_rules! words_for {
    ($($target:ident),*) => {$(
        impl Words for crate::simd::x86::$target {
            unsafe fn multiply(self, block: &Block, records: &[&[u8]], mut ahead: Ahead) {
                const SHAPE: (usize, usize) = shape::<crate::simd::x86::$target>();
                for run in even_runs(records.len(), SHAPE.0) {
                    macro_rules! pass {
                        ($count:literal) => {
                            self.enter(
                                #[inline(always)]
                                // SAFETY: the caller's duty.
                                || unsafe { tile::<_, $count, { SHAPE.1 }>(self, block, records, run.start, &mut ahead) },
                            )
                        };
                    }
                    with_count!(run.len(), SHAPE.0, pass);
                }
            }
        }
    )*};
}
words_for!(Avx2, AvxVnni, Avx512, Avx512Vnni);

/// Tokens and panels in a tile: 12 of 16 registers, or 20 of 32.
const fn shape<S: Simd>() -> (usize, usize) {
    if S::REGISTERS >= 32 { (10, 2) } else { (6, 1) }
}

/// # Safety
/// That of a kernel's entry: see [`super::Kernel`].
pub(super) unsafe fn run<S: Words, F: Format>(call: &mut Call) {
    // SAFETY: the caller's duty.
    let s = unsafe { S::assume() };
    let (tokens, panels) = shape::<S>();
    let layout = call.layout;
    let out_pitch = call.strips() * STRIP;
    // 16 KiB of words, half of the first-level cache.
    let depth = WORD_RUN / STEP / panels;
    let block_bytes = depth * layout.panel_bytes / layout.steps;
    let passes = call.records.len().div_ceil(tokens);
    let rounds = 2 * call.strips() / panels;
    let gap = call.strips() * layout.panel_bytes;
    for index in 0..rounds {
        let panel = call.panel(index);
        for first in (0..layout.steps).step_by(depth) {
            let steps = depth.min(layout.steps - first);
            let (next, bytes) = match layout.steps - first - steps {
                0 => (
                    call.panel_after(index, rounds),
                    block_bytes.min(layout.panel_bytes),
                ),
                left => (
                    Walk::new(layout, panel, first + steps).codes,
                    block_bytes * left.min(depth) / depth,
                ),
            };
            let fetches = (1 + passes) * panels * steps * STEP / 8;
            // A single panel's next block is fetched as two halves.
            let (apart, bytes) = if panels == 2 {
                (gap, bytes)
            } else {
                (bytes / 2, bytes / 2)
            };
            let ahead = Ahead::new(next, apart, bytes, fetches);
            let out = call.out.as_mut_ptr().wrapping_add(index * LANES);
            let block = &Block {
                words: call.scratch.as_mut_ptr(),
                panel,
                gap,
                layout,
                first,
                steps,
                out,
                out_pitch,
            };
            // SAFETY: the block lies within the call, whose sizes the caller has checked.
            unsafe {
                let ahead = s.enter(
                    #[inline(always)]
                    || {
                        if const { shape::<S>().1 == 1 } {
                            decode::<S, F, 1>(s, block, ahead)
                        } else {
                            decode::<S, F, 2>(s, block, ahead)
                        }
                    },
                );
                s.multiply(block, call.records, ahead);
            }
        }
    }
}

#[inline(always)]
unsafe fn decode<S: Simd, F: Format, const PANELS: usize>(
    s: S,
    block: &Block,
    mut ahead: Ahead,
) -> Ahead {
    let layout = &{ *block.layout };
    for panel in 0..PANELS {
        // SAFETY: the walk stays within the block's steps, and the scratch holds a line for each pair and panel.
        unsafe {
            let start = block.panel.add(panel * block.gap);
            let mut walk = Walk::new(layout, start, block.first);
            let mut to = block.words.add(panel * LINE);
            let (mut fresh, mut factor, mut zeros) = (true, s.zero(), s.zero());
            for _ in 0..block.steps {
                if fresh {
                    let header = Header::read::<F>(s, layout, walk.header);
                    (factor, zeros) = (
                        F::word_factor(s, s.mul(header.scales, s.read(start))),
                        header.zeros,
                    );
                }
                for eight in 0..4 {
                    let codes = walk.codes.add(eight * F::BITS * LINE / 4);
                    // All loads come before the stores, which the compiler must assume to overlap them.
                    let mut pairs = [s.zero(); 4];
                    unroll!(pair in [0 1 2 3] {
                        let words = [words_of::<S, F>(s, codes, 2 * pair), words_of::<S, F>(s, codes, 2 * pair + 1)];
                        pairs[pair] = F::words(s, words, zeros, 2 * pair % (32 / F::BITS), factor);
                    });
                    for pair in 0..4 {
                        s.write(to, pairs[pair]);
                        to = to.wrapping_add(PANELS * LINE);
                    }
                    ahead.fetch_far(s);
                }
                fresh = walk.advance::<F>(layout);
            }
        }
    }
    ahead
}

#[inline(always)]
unsafe fn tile<S: Simd, const TOKENS: usize, const PANELS: usize>(
    s: S,
    block: &Block,
    records: &[&[u8]],
    first_token: usize,
    cursor: &mut Ahead,
) {
    let records = &records[first_token..][..TOKENS];
    let mut values = [std::ptr::null(); TOKENS];
    for token in 0..TOKENS {
        values[token] = records[token][LINE + 2 * STEP * block.first..].as_ptr();
    }
    let (mut sums, mut ahead) = ([[s.zero(); PANELS]; TOKENS], *cursor);
    // SAFETY: the block has a line for each pair and panel, each record a word for each pair, and `out` these tokens.
    unsafe {
        for four in 0..block.steps * STEP / 8 {
            unroll!(index in [0 1 2 3] {
                let pair = 4 * four + index;
                if index.is_multiple_of(4 / PANELS) {
                    ahead.fetch_far(s);
                }
                for token in 0..TOKENS {
                    let value = s.read_splat(values[token].add(4 * pair));
                    for panel in 0..PANELS {
                        let weights = s.read(block.words.add((pair * PANELS + panel) * LINE));
                        sums[token][panel] = s.dot_words(sums[token][panel], weights, value);
                    }
                }
            });
        }
        for panel in 0..PANELS {
            let inverse = s.div(s.splat(1.0), s.read(block.panel.add(panel * block.gap)));
            for token in 0..TOKENS {
                let out = block
                    .out
                    .add((first_token + token) * block.out_pitch + panel * block.out_pitch / 2)
                    .cast::<u8>();
                let before = if block.first == 0 {
                    s.zero()
                } else {
                    s.read(out)
                };
                let sum = s.mul(s.float_from_i32(sums[token][panel]), inverse);
                s.write(
                    out,
                    s.mul_add(sum, s.splat(Head::of(records[token]).scale), before),
                );
            }
        }
    }
    *cursor = ahead;
}
