//! Turns 16 vectors with a lane for each row into 16 with a row each, and adds up the lanes of 16 vectors
//! in the same way.

use super::{LANES, Simd, unroll_4};

/// Exchanges lane `j` of vector `i` with lane `i` of vector `j`.
///
/// Exchanging the off-diagonal blocks of each size does that, in any order. Two sizes at a time
/// involve only four vectors, which fit the registers of every target.
#[inline(always)]
pub fn transpose<S: Simd>(s: S, tile: &mut [S::V; LANES]) {
    unroll_4!(GROUP => { exchange_among_four(s, tile, 4 * GROUP, 1) });
    unroll_4!(GROUP => { exchange_among_four(s, tile, GROUP, 4) });
}

/// The exchanges of size `distance` and twice that, among four vectors that are `distance` apart.
#[inline(always)]
fn exchange_among_four<S: Simd>(s: S, tile: &mut [S::V; LANES], first: usize, distance: usize) {
    exchange(s, tile, first, distance);
    exchange(s, tile, first + 2 * distance, distance);
    exchange(s, tile, first, 2 * distance);
    exchange(s, tile, first + distance, 2 * distance);
}

#[inline(always)]
fn exchange<S: Simd>(s: S, tile: &mut [S::V; LANES], first: usize, distance: usize) {
    [tile[first], tile[first + distance]] =
        exchanged(s, tile[first], tile[first + distance], distance);
}

/// Swaps each second run of `distance` lanes of `upper` with the run before it in `lower`.
#[inline(always)]
fn exchanged<S: Simd>(s: S, upper: S::V, lower: S::V, distance: usize) -> [S::V; 2] {
    const NUMBERS: [u32; LANES] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
    // The selections are constant, so the compiler joins each with its swap in one shuffle.
    let numbers = s.load_bytes(&bytemuck::cast(NUMBERS));
    let is_later = s.and(numbers, s.splat_bits(distance as u32));
    [
        s.select_greater_i32(is_later, s.zero(), s.swap(lower, distance), upper),
        s.select_greater_i32(is_later, s.zero(), lower, s.swap(upper, distance)),
    ]
}

/// Adds up `N` lanes at a time that are `distance` apart, and leaves the sum from vector `i` in the `i`th of
/// them. `N` is 2, 4 or 8.
///
/// Folding 16 vectors, first those that are far apart, gives the total of each in its own lane. The bits of
/// the totals do not depend on how many are folded at a time.
#[inline(always)]
pub fn fold<S: Simd, const N: usize>(s: S, mut vectors: [S::V; N], distance: usize) -> S::V {
    const { assert!(matches!(N, 2 | 4 | 8)) };
    unroll_4!(LEVEL => {
        let half = N >> (LEVEL + 1);
        unroll_4!(FIRST => {
            if const { FIRST < N >> (LEVEL + 1) } {
                let [a, b] = exchanged(s, vectors[FIRST], vectors[FIRST + half], half * distance);
                vectors[FIRST] = s.add(a, b);
            }
        });
    });
    vectors[0]
}
