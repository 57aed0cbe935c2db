//! Products of a few tokens with floats that lie in place, along each row.
//!
//! Floats have no scales to apply row by row, so they gain nothing from being transposed until there are
//! enough tokens to keep the multipliers busy.

use super::direct::{Direct, DirectKernel};
use super::prefetch::Prefetcher;
use super::stream::PassState;
use super::{PerTokenCount, with_token_count};
use crate::base::even_runs;
use crate::format::{FloatCode, STEP, STRIP};
use crate::matmul::encoding::Head;
use crate::simd::{LANES, LINE, Method, Simd, unroll_8};
use std::marker::PhantomData;

/// Each row reads all values of all tokens, and those of more crowd the first-level cache.
const MOST_TOKENS: usize = 6;

/// For tokens in f32.
pub fn kernel<S: Simd, C: FloatCode>() -> DirectKernel {
    const { assert!(8 * size_of::<C::Sixteen>() == LANES * C::BITS && align_of::<C::Sixteen>() == 1) };
    DirectKernel {
        entry: run::<S, C>,
        most_tokens: MOST_TOKENS,
    }
}

/// A tile has two rows that are half a panel apart. With more, memory is slower.
const ROW_GAP: usize = LANES / 2;

/// No more sums than the f32 kernel has.
const fn tile_tokens<S: Simd>() -> usize {
    let tokens = S::TUNING.tile_tokens(Method::F32) * S::TUNING.panels / 2;
    if tokens < MOST_TOKENS {
        tokens
    } else {
        MOST_TOKENS
    }
}

/// In a step of a row.
const fn lines<C: FloatCode>() -> usize {
    STEP * C::BITS / 8 / LINE
}

/// # Safety
/// That of a [`DirectKernel::entry`].
unsafe fn run<S: Simd, C: FloatCode>(call: &mut Direct) {
    let token_runs = even_runs(call.records.len(), tile_tokens::<S>());
    let tiles = ROW_GAP * token_runs.len();
    let prefetcher = &mut call
        .ahead
        .prefetcher(tiles * call.rows.steps * lines::<C>());
    for first_row in 0..ROW_GAP {
        for tokens in token_runs.clone() {
            let tile = Tile::<S, C> {
                // SAFETY: the caller vouches for the CPU.
                s: unsafe { S::assume() },
                call,
                first_row,
                first_token: tokens.start,
                prefetcher,
                code: PhantomData,
            };
            // SAFETY: the call is checked, and has these rows and tokens.
            unsafe { with_token_count(tokens.len(), tile) };
        }
    }
}

/// To run it, the call must be checked, and `first_row` in the first half of a panel.
struct Tile<'a, 'b, S, C> {
    s: S,
    call: &'a mut Direct<'b>,
    first_row: usize,
    first_token: usize,
    prefetcher: &'a mut Prefetcher,
    code: PhantomData<C>,
}

impl<S: Simd, C: FloatCode> PerTokenCount for Tile<'_, '_, S, C> {
    const MOST_TOKENS: usize = tile_tokens::<S>();

    #[inline(always)]
    unsafe fn run<const TOKENS: usize>(self) {
        self.s.enter(
            #[inline(always)]
            // SAFETY: the caller vouches for the tile.
            || unsafe { self.multiply::<TOKENS>() },
        )
    }
}

impl<S: Simd, C: FloatCode> Tile<'_, '_, S, C> {
    /// # Safety
    /// That of the type.
    #[inline(always)]
    unsafe fn multiply<const TOKENS: usize>(self) {
        let Self { s, call, .. } = self;
        let gap = ROW_GAP * call.rows.pitch;
        let records = &call.records[self.first_token..][..TOKENS];
        let values = PassState::<TOKENS>::values_of(records, call.values_at);
        // With few registers, the compiler must not know that both rows read the same values. It would keep
        // those for the second row, and spill the sums.
        let values = match S::TUNING.panels {
            1 => [values, std::hint::black_box(values)],
            _ => [values; 2],
        };
        let mut from = call.rows.bytes[self.first_row * call.rows.pitch..].as_ptr();
        let mut prefetcher = *self.prefetcher;
        let mut sums = [[s.zero(); 2]; TOKENS];
        for step in 0..call.rows.steps {
            prefetcher.fetch_lines(s, lines::<C>());
            for half in 0..2 {
                for row in 0..2 {
                    // SAFETY: each row of a checked stretch has this step, and its bytes need no alignment.
                    let weights = C::widen(s, unsafe { &*from.add(row * gap).cast() });
                    for token in 0..TOKENS {
                        // SAFETY: so has each token, in two lines.
                        let values =
                            unsafe { s.read(values[row][token].add((2 * step + half) * LINE)) };
                        sums[token][row] = s.mul_add(weights, values, sums[token][row]);
                    }
                }
                from = from.wrapping_add(size_of::<C::Sixteen>());
            }
        }
        *self.prefetcher = prefetcher;
        // A loop that the compiler did not unroll would keep the sums in memory, in the loop above too.
        unroll_8!(TOKEN => {
            if const { TOKEN < TOKENS } {
                let out = &mut call.sums[(self.first_token + TOKEN) * STRIP + self.first_row..];
                let scale = Head::of(records[TOKEN]).scale;
                out[0] += s.total(sums[TOKEN][0]) * scale;
                out[ROW_GAP] += s.total(sums[TOKEN][1]) * scale;
            }
        });
    }
}
