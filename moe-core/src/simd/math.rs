//! Elementary functions on vectors, good to a few units in the last place. NaN gives NaN.

use super::Simd;
use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

/// Adding this to a float below 2^22 leaves the nearest integer in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// `2^exponent`, for the exponents of normal floats.
#[inline(always)]
pub const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

/// Evaluates a polynomial whose coefficients are given highest first.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(s: S, x: S::V, coefficients: [f32; N]) -> S::V {
    let mut sum = s.splat(coefficients[0]);
    for i in 1..N {
        sum = s.mul_add(sum, x, s.splat(coefficients[i]));
    }
    sum
}

/// `e^x`. It is zero below -87.7 and infinite above 88.4.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::V) -> S::V {
    // ln 2 in two parts; the first has so few bits that its product with n is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let x = s.max(s.splat(-127.0 * LN_2), s.min(s.splat(128.0 * LN_2), x));
    // e^x = 2^n · e^rest. The low bits of `rounded` are n + 127, the exponent field of 2^n.
    let rounded = s.mul_add(x, s.splat(LOG2_E), s.splat(ROUNDER + 127.0));
    let n = s.sub(rounded, s.splat(ROUNDER + 127.0));
    let rest = s.mul_add(n, s.splat(-LN_2_LOW), s.mul_add(n, s.splat(-LN_2_HIGH), x));
    let series = polynomial(
        s,
        rest,
        [
            1.0 / 720.0,
            1.0 / 120.0,
            1.0 / 24.0,
            1.0 / 6.0,
            0.5,
            1.0,
            1.0,
        ],
    );
    s.mul(series, s.shl(rounded, 23))
}

/// The logistic function.
#[inline(always)]
pub fn sigmoid<S: Simd>(s: S, x: S::V) -> S::V {
    let one = s.splat(1.0);
    s.div(one, s.add(one, exp(s, s.sub(s.zero(), x))))
}

/// The hyperbolic tangent.
#[inline(always)]
pub fn tanh<S: Simd>(s: S, x: S::V) -> S::V {
    // 2σ(2x) - 1 cancels near zero, where the Taylor series takes over.
    let far = s.mul_add(sigmoid(s, s.add(x, x)), s.splat(2.0), s.splat(-1.0));
    let near = s.mul(
        x,
        polynomial(s, s.mul(x, x), [-17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0]),
    );
    s.select_greater_i32(s.abs(x), s.splat(0.2), far, near)
}

/// The standard normal distribution function, by formula 7.1.26 of Abramowitz and Stegun (absolute
/// error 1e-7).
#[inline(always)]
pub fn normal_cdf<S: Simd>(s: S, x: S::V) -> S::V {
    let (one, z) = (s.splat(1.0), s.mul(s.abs(x), s.splat(FRAC_1_SQRT_2)));
    let t = s.div(one, s.mul_add(z, s.splat(0.327_591_1), one));
    let series = polynomial(
        s,
        t,
        [
            1.061_405_4,
            -1.453_152_1,
            1.421_413_8,
            -0.284_496_72,
            0.254_829_6,
            0.0,
        ],
    );
    let tail = s.mul(
        s.mul(series, s.splat(0.5)),
        exp(s, s.mul(z, s.sub(s.zero(), z))),
    );
    s.select_greater_i32(x, s.zero(), s.sub(one, tail), tail)
}

/// `ln(1 + e^x)`.
#[inline(always)]
pub fn softplus<S: Simd>(s: S, x: S::V) -> S::V {
    // ln(1 + y) = 2·atanh(y / (2 + y)), and that argument is at most 1/3.
    let y = exp(s, s.sub(s.zero(), s.abs(x)));
    let t = s.div(y, s.add(y, s.splat(2.0)));
    let series = polynomial(
        s,
        s.mul(t, t),
        [
            2.0 / 13.0,
            2.0 / 11.0,
            2.0 / 9.0,
            2.0 / 7.0,
            2.0 / 5.0,
            2.0 / 3.0,
            2.0,
        ],
    );
    s.mul_add(t, series, s.max(s.zero(), x))
}
