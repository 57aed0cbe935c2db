//! What a backend writes: a decoder for the 16 words of one line. Every method must be `#[inline(always)]`.

use crate::simd::math::ROUNDER;
use crate::simd::{Simd, ZERO_BYTE as Z};

/// A kind of code. A weight is its code's value times its group's scale.
pub trait Format: 'static {
    /// Bits in a code: 4, 8, 16 or 32. Wider codes than 8 bits have no scales.
    const BITS: usize;
    /// Whether each group has zero points.
    const ZEROS: bool = false;
    /// [`Self::float`] gives values times `2^SHIFT`, where that is cheaper.
    const SHIFT: i32 = 0;
    /// Codes of greater magnitude stand for NaN or infinity.
    const LARGEST: f32 = f32::MAX;
    /// The largest product of a scale and a row's gain that [`Self::word_factor`] can take.
    const HEADROOM: f32 = f32::INFINITY;
    /// Whether the codes are bf16, which BF16 instructions read as they are.
    const PLAIN_BF16: bool = false;

    /// Code `k` of each word, as f32. `zeros` holds each row's zero point as an i32.
    fn float<S: Simd>(s: S, words: S::V, zeros: S::V, k: usize) -> S::V;

    /// Prepares a group's factor for [`Self::words`].
    #[inline(always)]
    fn word_factor<S: Simd>(s: S, factor: S::V) -> S::V {
        s.mul(factor, s.splat(power_of_two(-Self::SHIFT)))
    }

    /// Codes `k` and `k + 1`, which are in `words[0]` and `words[1]`, times the factor, as a pair of i16.
    #[inline(always)]
    fn words<S: Simd>(s: S, words: [S::V; 2], zeros: S::V, k: usize, factor: S::V) -> S::V {
        let low = s.mul_add(Self::float(s, words[0], zeros, k), factor, s.splat(ROUNDER));
        let high = s.mul_add(
            Self::float(s, words[1], zeros, (k + 1) % (32 / Self::BITS)),
            factor,
            s.splat(ROUNDER),
        );
        s.merge_halves(low, s.shl(high, 16))
    }
}

/// A kind of code whose values are small multiples of one unit. It is also a [`Format`].
pub trait Integer: 'static {
    /// Bits in a code: 4 or 8.
    const BITS: usize;
    /// Whether each group has zero points. They then stand in for [`Self::OFFSET`].
    const ZEROS: bool = false;
    /// [`Self::signed`] gives values times `2^FILL`, to use most of a byte.
    const FILL: i32;
    /// [`Self::unsigned`] gives `value · UNIT + OFFSET`.
    const UNIT: f32 = 1.0;
    /// See [`Self::UNIT`].
    const OFFSET: f32;
    /// The largest byte that [`Self::unsigned`] gives.
    const PEAK: usize;

    /// Codes `4·half..4·half + 4` of each word, as unsigned bytes.
    fn unsigned<S: Simd>(s: S, words: S::V, half: usize) -> S::V;

    /// The same codes as signed bytes, with the zero point taken off.
    fn signed<S: Simd>(s: S, words: S::V, zeros: S::V, half: usize) -> S::V;
}

impl<I: Integer> Format for I {
    const BITS: usize = I::BITS;
    const ZEROS: bool = I::ZEROS;
    const SHIFT: i32 = 24 + I::FILL;
    const HEADROOM: f32 = 255.0 * power_of_two(I::FILL);

    #[inline(always)]
    fn float<S: Simd>(s: S, words: S::V, zeros: S::V, k: usize) -> S::V {
        s.float_from_i32(s.pick(I::signed(s, words, zeros, k / 4), [Z, Z, Z, (k % 4) as u8]))
    }

    #[inline(always)]
    fn word_factor<S: Simd>(s: S, factor: S::V) -> S::V {
        s.pick(
            s.mul_add(factor, s.splat(power_of_two(7 - I::FILL)), s.splat(ROUNDER)),
            [0, 1, 0, 1],
        )
    }

    #[inline(always)]
    fn words<S: Simd>(s: S, words: [S::V; 2], zeros: S::V, k: usize, factor: S::V) -> S::V {
        let byte = (k % 4) as u8;
        s.scale_i16(
            s.pick(I::signed(s, words[0], zeros, k / 4), [Z, byte, Z, byte + 1]),
            factor,
        )
    }
}

/// Brings nibble `half` of each byte to its low end. The other nibble is left arbitrary.
#[inline(always)]
pub fn nibbles<S: Simd>(s: S, words: S::V, half: usize) -> S::V {
    if half == 0 { words } else { s.shr(words, 4) }
}

/// Nibble `half` of each byte, alone.
#[inline(always)]
pub fn bare_nibbles<S: Simd>(s: S, words: S::V, half: usize) -> S::V {
    s.and(nibbles(s, words, half), s.splat_bits(0x0f0f_0f0f))
}

/// `2^exponent`, for exponents of normal floats.
#[inline(always)]
pub const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}
