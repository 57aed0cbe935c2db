//! Products of some tokens with floats that lie in place, along each row.
//!
//! Floats have no scales to apply row by row, so they need not be transposed. Each pair of a row and a token
//! gets a vector of sums, whose lanes are added up once the row ends.
//!
//! ```text
//! for each tile of up to 6 tokens:          their values stay in the first-level cache
//!     for each 2 or 4 rows of the panel:
//!         for each vector of columns:
//!             sums[token][row] += weights[row] · values[token]
//!     out[token] += fold(sums[token] of all 16 rows)
//! ```

use super::direct::{Direct, DirectKernel};
use super::prefetch::Prefetcher;
use super::stream::SweepState;
use super::with_token_count;
use crate::base::even_runs;
use crate::format::{FloatCode, K_TILE};
use crate::simd::{LANES, LINE, Method, Simd, fold, unroll_8};
use std::marker::PhantomData;

/// One kind of arithmetic on a vector of a row's weights, and a line of a token's values.
pub trait Products: 'static {
    const METHOD: Method;
    /// The columns in a vector.
    const COLUMNS: usize;
    /// The bytes that a row has for those.
    const STORED_BYTES: usize;
    /// Whether [`Self::read_group`] gives the even columns and the odd ones, rather than the two halves.
    const SPLITS_BY_PARITY: bool;

    /// # Safety
    /// So many bytes must be readable at `from`.
    unsafe fn read<S: Simd>(s: S, from: *const u8) -> S::V;

    /// For weights that are stored as `[K, N]`: 32 outputs' weights for one word of a token's values.
    ///
    /// # Safety
    /// The weights of 32 outputs must be readable at `from`, and for a word of two inputs `pitch` further on too.
    unsafe fn read_group<S: Simd>(s: S, from: *const u8, pitch: usize) -> [S::V; 2];

    fn add<S: Simd>(s: S, sums: S::V, weights: S::V, values: S::V) -> S::V;
}

/// Weights that are widened to f32.
pub struct Widened<C>(PhantomData<C>);

impl<C: FloatCode> Products for Widened<C> {
    const METHOD: Method = Method::F32;
    const COLUMNS: usize = LANES;
    const STORED_BYTES: usize = size_of::<C::Sixteen>();
    const SPLITS_BY_PARITY: bool = C::PLAIN_BF16;

    #[inline(always)]
    unsafe fn read<S: Simd>(s: S, from: *const u8) -> S::V {
        const { assert!(8 * Self::STORED_BYTES == LANES * C::BITS && align_of::<C::Sixteen>() == 1) };
        // SAFETY: `STORED_BYTES` can be read at `from`, and they need no alignment.
        C::widen(s, unsafe { &*from.cast() })
    }

    #[inline(always)]
    unsafe fn read_group<S: Simd>(s: S, from: *const u8, _pitch: usize) -> [S::V; 2] {
        // SAFETY: 32 weights can be read at `from`, which in bf16 are a line.
        unsafe {
            if C::PLAIN_BF16 {
                let pairs = s.read(from);
                [s.shl(pairs, 16), s.and(pairs, s.splat_bits(0xffff_0000))]
            } else {
                [
                    Self::read(s, from),
                    Self::read(s, from.add(Self::STORED_BYTES)),
                ]
            }
        }
    }

    #[inline(always)]
    fn add<S: Simd>(s: S, sums: S::V, weights: S::V, values: S::V) -> S::V {
        s.mul_add(weights, values, sums)
    }
}

/// BF16 weights as they are stored, on the BF16 dot product.
pub struct Bf16Pairs;

impl Products for Bf16Pairs {
    const METHOD: Method = Method::Bf16;
    const COLUMNS: usize = 2 * LANES;
    const STORED_BYTES: usize = LINE;
    const SPLITS_BY_PARITY: bool = true;

    #[inline(always)]
    unsafe fn read<S: Simd>(s: S, from: *const u8) -> S::V {
        // SAFETY: a line can be read at `from`.
        unsafe { s.read(from) }
    }

    #[inline(always)]
    unsafe fn read_group<S: Simd>(s: S, from: *const u8, pitch: usize) -> [S::V; 2] {
        // SAFETY: a line can be read in each of the two rows.
        let (first, second) = unsafe { (s.read(from), s.read(from.add(pitch))) };
        [
            s.merge_u16(first, s.shl(second, 16)),
            s.merge_u16(s.shr(first, 16), second),
        ]
    }

    #[inline(always)]
    fn add<S: Simd>(s: S, sums: S::V, weights: S::V, values: S::V) -> S::V {
        s.dot_bf16(sums, weights, values)
    }
}

pub fn kernel<S: Simd, P: Products>() -> DirectKernel {
    DirectKernel {
        entry: run::<S, P>,
        most_tokens: match (P::METHOD, S::TUNING.panels) {
            (Method::Bf16, _) => 16,
            (_, 2) => 12,
            _ => 6,
        },
        // With 32 registers a tile has 24 products for 10 loads, and then staging never pays.
        takes_any_count: S::TUNING.panels == 2,
    }
}

/// With the most rows, their sums take three quarters of the registers.
const fn tile_tokens<S: Simd>() -> usize {
    3 * S::TUNING.panels
}

/// Each load of a token's values serves all rows of a tile. But memory is slower with four than with two.
const fn tile_rows<S: Simd>(tokens: usize) -> usize {
    if tokens > 4 { 2 * S::TUNING.panels } else { 2 }
}

/// The cache lines in a K tile of one row.
const fn lines<P: Products>() -> usize {
    K_TILE / P::COLUMNS * P::STORED_BYTES / LINE
}

/// # Safety
/// The CPU must have `S`, and the call must be checked for this kernel.
unsafe fn run<S: Simd, P: Products>(call: &mut Direct) {
    // SAFETY: an entry runs only on a CPU that has `S`.
    let s = unsafe { S::assume() };
    let token_runs = even_runs(call.encoded_tokens.len(), tile_tokens::<S>());
    // A fetch is for two lines.
    let fetches = token_runs.len() * LANES / 2 * call.rows.k_tiles * lines::<P>();
    let mut prefetcher = call.ahead.prefetcher(fetches);
    for tokens in token_runs {
        let (call, prefetcher) = (&mut *call, &mut prefetcher);
        // SAFETY: the call is checked, and has these tokens.
        with_token_count!(s, TOKENS = tokens.len(), 1, tile_tokens::<S>() => unsafe {
            if const { tile_rows::<S>(TOKENS) == 4 } {
                multiply::<S, P, TOKENS, 4, 4>(s, call, tokens.start, prefetcher)
            } else {
                multiply::<S, P, TOKENS, 2, 8>(s, call, tokens.start, prefetcher)
            }
        });
    }
}

/// Multiplies all rows of a panel, as `TILES` register tiles of `ROWS`, by `TOKENS` tokens from `first_token` on.
///
/// # Safety
/// The call must be checked, and have those tokens.
#[inline(always)]
unsafe fn multiply<
    S: Simd,
    P: Products,
    const TOKENS: usize,
    const ROWS: usize,
    const TILES: usize,
>(
    s: S,
    call: &mut Direct,
    first_token: usize,
    shared: &mut Prefetcher,
) {
    const { assert!(ROWS * TILES == LANES) };
    let pitch = call.rows.pitch;
    let encoded_tokens = &call.encoded_tokens[first_token..][..TOKENS];
    let values = SweepState::<TOKENS>::values_of(encoded_tokens, call.values_at);
    let mut values = [values; ROWS];
    if S::TUNING.panels == 1 {
        // With few registers, the compiler must not know that both rows read the same values. It would
        // keep those for the second row, and spill the sums.
        values[1] = std::hint::black_box(values[1]);
    }
    let mut prefetcher = *shared;
    let mut of_tiles = [[s.zero(); TILES]; TOKENS];
    // Where memory is fastest in one stream, a tile has neighbouring rows. Otherwise they are far apart, so
    // that each goes on in the next tile as a stream of its own.
    let has_one_stream = const { S::TUNING.block_streams == 1 };
    let (gap, tile_pitch) = if has_one_stream {
        (pitch, ROWS * pitch)
    } else {
        (TILES * pitch, pitch)
    };
    for tile in 0..TILES {
        let mut from = call.rows.bytes[tile * tile_pitch..].as_ptr();
        let mut sums = [[s.zero(); ROWS]; TOKENS];
        for k_tile in 0..call.rows.k_tiles {
            if has_one_stream && k_tile.is_multiple_of(32 / (ROWS * lines::<P>())) {
                prefetcher.touch_page_ahead(s);
            }
            prefetcher.fetch_blocks(s, ROWS / 2 * lines::<P>());
            for vector in 0..K_TILE / P::COLUMNS {
                let offset = (k_tile * (K_TILE / P::COLUMNS) + vector) * LINE;
                for row in 0..ROWS {
                    // SAFETY: each row of a checked stretch has this K tile.
                    let weights = unsafe { P::read(s, from.add(row * gap)) };
                    for token in 0..TOKENS {
                        // SAFETY: each checked token has this K tile, with a line for each vector.
                        let values = unsafe { s.read(values[row][token].add(offset)) };
                        sums[token][row] = P::add(s, sums[token][row], weights, values);
                    }
                }
                from = from.wrapping_add(P::STORED_BYTES);
            }
        }
        // A loop that the compiler did not unroll would keep the sums in memory, in the loop above too.
        unroll_8!(TOKEN => {
            if const { TOKEN < TOKENS } {
                of_tiles[TOKEN][tile] = fold(s, sums[TOKEN], TILES);
            }
        });
    }
    *shared = prefetcher;
    for token in 0..TOKENS {
        let mut totals = fold(s, of_tiles[token], 1);
        if has_one_stream {
            // The folds have put the tiles' first rows first, then their second ones, and so on.
            let lanes = s.to_floats(totals);
            totals = s.load(&std::array::from_fn(|row| {
                lanes[row % ROWS * TILES + row / ROWS]
            }));
        }
        call.add(s, first_token + token, totals, 1.0);
    }
}
