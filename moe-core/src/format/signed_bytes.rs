//! From a quad of signed bytes to what the f32 and i16 kernels multiply.
//!
//! Each byte is a value times `2^shift`. The more of a byte the values fill, the more bits their i16
//! can have.

use crate::simd::math::{ROUNDER, power_of_two};
use crate::simd::{Simd, ZERO_BYTE};

/// [`value`] gives bytes times 2 to this power.
pub const VALUE_SHIFT: i32 = 24;

/// The largest factor whose [`i16_factor`] fits an i16.
pub const fn largest_i16_factor(shift: i32) -> f32 {
    255.0 * power_of_two(shift)
}

/// The byte of `column` as f32.
#[inline(always)]
pub fn value<S: Simd>(s: S, quad: S::V, column: usize) -> S::V {
    // At the top of its lane a byte keeps its sign.
    let top = s.pick_bytes(quad, [ZERO_BYTE, ZERO_BYTE, ZERO_BYTE, (column % 4) as u8]);
    s.float_from_i32(top)
}

/// The integer nearest to each of `values · factor`, in both i16 of its lane.
#[inline(always)]
pub fn i16_twice<S: Simd>(s: S, values: S::V, factor: f32) -> S::V {
    let rounded = s.mul_add(values, s.splat(factor), s.splat(ROUNDER));
    s.pick_bytes(rounded, [0, 1, 0, 1])
}

/// Prepares a group's factor for [`i16_pair`].
#[inline(always)]
pub fn i16_factor<S: Simd>(s: S, factor: S::V, shift: i32) -> S::V {
    // `i16_pair` has values times 2^(8 + shift), and `scale_i16` divides by 2^15.
    i16_twice(s, factor, power_of_two(15 - 8 - shift))
}

/// A group's `minimum`, for adding to [`i16_pair`]. Signed bytes count from the `middle_code`, so this is that
/// code's weight.
#[inline(always)]
pub fn i16_minimum<S: Simd>(s: S, minimum: S::V, factor: S::V, middle_code: f32) -> S::V {
    i16_twice(s, s.mul_add(factor, s.splat(middle_code), minimum), 1.0)
}

/// The values of an even `column` and the next, times the factor.
#[inline(always)]
pub fn i16_pair<S: Simd>(s: S, quad: S::V, column: usize, factor: S::V) -> S::V {
    let first = (column % 4) as u8;
    // Each byte goes to the top of an i16.
    let pair = s.pick_bytes(quad, [ZERO_BYTE, first, ZERO_BYTE, first + 1]);
    s.scale_i16(pair, factor)
}
