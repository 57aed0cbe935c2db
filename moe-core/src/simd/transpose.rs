//! Turns 16 vectors with a lane for each row into 16 with a row each.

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
    const NUMBERS: [u32; LANES] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
    // The selections are constant, so the compiler joins each with its swap in one shuffle.
    let numbers = s.load_bytes(&bytemuck::cast(NUMBERS));
    let is_later = s.and(numbers, s.splat_bits(distance as u32));
    let upper = tile[first];
    let lower = tile[first + distance];
    tile[first] = s.select_greater_i32(is_later, s.zero(), s.swap(lower, distance), upper);
    tile[first + distance] =
        s.select_greater_i32(is_later, s.zero(), lower, s.swap(upper, distance));
}
