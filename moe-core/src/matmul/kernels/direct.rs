//! Products of a few tokens with a panel that lies in place, without staging it.
//!
//! Storing a staged panel and loading it again takes longer than a few tokens' products do. So here each quad
//! goes straight from its decoder to the micro-kernel. Floats have their own way, in `along_rows`.
//!
//! ```text
//! for each K tile:
//!     total[0] += decode(K tile) · token 0
//!     for each later token:                 if the registers can hold the decoded K tile
//!         total[token] += the decoded K tile · token
//! ```
//!
//! The loop over tokens is not unrolled, so their totals are in memory. A kernel for each count would keep
//! those in registers, but every format would take several times as long to compile.

use super::i8_stream::I8Tile;
use super::prefetch::Ahead;
use super::span::{
    QUAD_ORDER, SPAN_K_TILES, Span, SpanBuffer, SpanKTile, Stretch, block_k_tiles, fetches_of,
    span_bytes,
};
use crate::format::{BlockFormat, ByteFormat, Group, InPlaceFormat, N_TILE};
use crate::matmul::encoding::Head;
use crate::simd::{LANES, Simd, unroll_8};
use std::mem::MaybeUninit;

/// One call. It is *checked* if its stretch is, and each of its tokens has the same K tiles.
pub struct Direct<'a> {
    pub rows: Stretch<'a>,
    /// One for each token, in the kernel's encoding.
    pub encoded_tokens: &'a [&'a [u8]],
    /// Where in an encoded token the values of the stretch's first K tile start.
    pub values_at: usize,
    /// Half as many bytes in each stream as the stretch has.
    pub ahead: Ahead,
    /// The products are added to the first 16 of each token's sums, which are an N tile apart.
    pub sums: &'a mut [f32],
}

impl Direct<'_> {
    /// Adds the `totals` of a token's values with weights that were `times` too large.
    #[inline(always)]
    pub(super) fn add<S: Simd>(&mut self, s: S, token: usize, totals: S::V, times: f32) {
        let scale = s.splat(Head::of(self.encoded_tokens[token]).scale / times);
        let sums = &mut self.sums[token * N_TILE..].as_chunks_mut().0[0];
        *sums = s.to_floats(s.mul_add(totals, scale, s.load(sums)));
    }
}

/// A way to run such calls.
#[derive(Clone, Copy)]
pub struct DirectKernel {
    /// The CPU must have its target, and the call must be checked for its format and encoding.
    pub entry: unsafe fn(&mut Direct),
    /// Up to so many, it is faster than any kernel on staged panels.
    pub most_tokens: usize,
    /// Whether beyond those it is still faster than its own arithmetic on staged panels.
    pub takes_any_count: bool,
}

type Tile<F, const BYTES: usize> = I8Tile<<F as BlockFormat>::Packed, BYTES>;

/// With more, the tiles of a staged panel are as fast.
const MOST_TOKENS: usize = 12;

/// Whether the registers can hold a decoded K tile, of up to 12 vectors. AVX2 can hold 8.
const fn holds_a_k_tile<S: Simd>() -> bool {
    S::TUNING.panels == 2
}

/// A token after the first.
struct Later<S: Simd> {
    total: S::V,
    /// Where the values of the stretch's first K tile start.
    values: *const u8,
}

/// The direct kernel for stored blocks, with `BYTES` bytes for each activation.
pub fn of_blocks<S: Simd, F: InPlaceFormat, const BYTES: usize>() -> DirectKernel {
    DirectKernel {
        // SAFETY: an entry runs only on a CPU that has `S`, and on a checked call.
        entry: |call| unsafe {
            let s = S::assume();
            s.enter(
                #[inline(always)]
                || blocks::<S, F, BYTES>(s, call),
            )
        },
        most_tokens: if holds_a_k_tile::<S>() {
            MOST_TOKENS
        } else {
            1
        },
        takes_any_count: false,
    }
}

/// # Safety
/// The CPU must have `S`, and the call must be checked for this kernel.
#[inline(always)]
unsafe fn blocks<S: Simd, F: InPlaceFormat, const BYTES: usize>(s: S, call: &mut Direct) {
    let Stretch {
        bytes,
        pitch,
        k_tiles,
    } = call.rows;
    let mut prefetcher = call
        .ahead
        .in_strides(const { stride_of(span_bytes::<F>()) });
    let (encoded, later_tokens) = call
        .encoded_tokens
        .split_first()
        .expect("a call has a token");
    let mut later = [const { MaybeUninit::uninit() }; MOST_TOKENS - 1];
    let later = &mut later[..if holds_a_k_tile::<S>() {
        later_tokens.len()
    } else {
        0
    }];
    for (token, encoded) in later.iter_mut().zip(later_tokens) {
        let (total, values) = (s.zero(), encoded[call.values_at..].as_ptr());
        token.write(Later::<S> { total, values });
    }
    // SAFETY: each has just been written.
    let later = unsafe { later.assume_init_mut() };

    let (mut from, values) = (bytes.as_ptr(), encoded[call.values_at..].as_ptr());
    let buffer = &mut SpanBuffer::new();
    let mut total = s.zero();
    'spans: for first_k_tile in (0..k_tiles).step_by(SPAN_K_TILES) {
        // SAFETY: a checked stretch has whole reads of this span in each row.
        let mut span = unsafe { Span::<S, F>::read(s, from, pitch, buffer, &mut prefetcher) };
        unroll_8!(INDEX => {
            // Only a row of short blocks can end within a span.
            if const { block_k_tiles::<F>() < SPAN_K_TILES && INDEX != 0 } && first_k_tile + INDEX == k_tiles {
                break 'spans;
            }
            let offset = (first_k_tile + INDEX) * Tile::<F, BYTES>::TOKEN_K_TILE_BYTES;
            // SAFETY: the K tiles come in order, and each token has this one.
            unsafe {
                let k_tile = &span.k_tile(s, INDEX, &mut prefetcher);
                if const { holds_a_k_tile::<S>() } {
                    let k_tile = &HeldKTile::of(s, k_tile);
                    add_k_tile::<S, F, BYTES>(s, k_tile, values.add(offset), &mut total);
                    for token in &mut *later {
                        add_k_tile::<S, F, BYTES>(s, k_tile, token.values.add(offset), &mut token.total);
                    }
                } else {
                    add_k_tile::<S, F, BYTES>(s, k_tile, values.add(offset), &mut total);
                }
            }
        });
        from = from.wrapping_add(span_bytes::<F>());
    }
    call.add(s, 0, total, F::Packed::UNSIGNED_SCALE);
    for (index, token) in later.iter().enumerate() {
        call.add(s, 1 + index, token.total, F::Packed::UNSIGNED_SCALE);
    }
}

/// The codes and scales of a K tile. Every method must be `#[inline(always)]`.
trait Quads<S: Simd> {
    fn unsigned(&self, s: S, quad: usize) -> S::V;
    fn group(&self, s: S, group: usize) -> Group<S>;
}

impl<S: Simd, F: InPlaceFormat> Quads<S> for SpanKTile<'_, S, F> {
    #[inline(always)]
    fn unsigned(&self, s: S, quad: usize) -> S::V {
        SpanKTile::unsigned(self, s, quad)
    }

    #[inline(always)]
    fn group(&self, s: S, group: usize) -> Group<S> {
        SpanKTile::group(self, s, group)
    }
}

/// A K tile that has been decoded into registers.
struct HeldKTile<S: Simd> {
    quads: [S::V; 8],
    groups: [Group<S>; 2],
}

impl<S: Simd> HeldKTile<S> {
    #[inline(always)]
    fn of<F: InPlaceFormat>(s: S, k_tile: &SpanKTile<S, F>) -> Self {
        let mut held = Self {
            quads: [s.zero(); 8],
            groups: [k_tile.group(s, 0); 2],
        };
        if const { SpanKTile::<S, F>::GROUPS == 2 } {
            held.groups[1] = k_tile.group(s, 1);
        }
        unroll_8!(QUAD => {
            held.quads[QUAD] = k_tile.unsigned(s, QUAD);
        });
        held
    }
}

impl<S: Simd> Quads<S> for HeldKTile<S> {
    #[inline(always)]
    fn unsigned(&self, _: S, quad: usize) -> S::V {
        self.quads[quad]
    }

    #[inline(always)]
    fn group(&self, _: S, group: usize) -> Group<S> {
        self.groups[group]
    }
}

/// # Safety
/// A K tile of an encoded token must start at `values`.
#[inline(always)]
unsafe fn add_k_tile<S: Simd, F: InPlaceFormat, const BYTES: usize>(
    s: S,
    k_tile: &impl Quads<S>,
    values: *const u8,
    total: &mut S::V,
) {
    let quads = Tile::<F, BYTES>::QUADS;
    // The narrow sums and the wide one, for each group.
    let mut sums = [([s.zero(); BYTES], s.zero()); 2];
    unroll_8!(TURN => {
        let (group, quad) = (TURN / quads, if quads == 8 { QUAD_ORDER[TURN] } else { TURN });
        let values = values.wrapping_add(group * Tile::<F, BYTES>::GROUP_BYTES);
        let codes = k_tile.unsigned(s, quad);
        // SAFETY: a whole K tile of the token starts at `values`, and it has this group and quad.
        unsafe {
            let of_quad = values.add(4 * (quad % quads));
            let (narrow, wide) = &mut sums[group];
            Tile::<F, BYTES>::add_quad::<S, 1>(s, TURN % quads, codes, of_quad, (narrow, wide));
            if const { (TURN + 1).is_multiple_of(Tile::<F, BYTES>::QUADS) } {
                Tile::<F, BYTES>::add_scaled(s, &k_tile.group(s, group), *wide, values, total);
                // Otherwise the compiler decodes far ahead, and spills.
                *total = s.anchor(*total);
            }
        }
    });
}

/// What each fetch of a span of so many `bytes` moves on by, to keep pace with the reads.
const fn stride_of(bytes: usize) -> usize {
    (LANES / 2 * bytes).div_ceil(fetches_of(bytes))
}
