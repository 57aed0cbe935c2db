//! What a backend of a grouped format writes: the meaning of the codes in a line of 16 words. Every
//! method must be `#[inline(always)]`.

use crate::format::{signed_bytes, unshifted};
use crate::simd::Simd;
use crate::simd::math::{ROUNDER, power_of_two};

/// A kind of code. A weight is its code's value times its group's scale.
///
/// The constants that it shares with [`Format`](crate::format::Format) mean the same.
pub trait Code: 'static {
    /// Bits in a code: 4, 8, 16 or 32. Wider codes than 8 bits have no scales.
    const BITS: usize;
    /// The most bits from a value's highest set bit to its lowest, or a bound on that.
    const SIGNIFICANT_BITS: u32 = Self::BITS as u32;
    /// Whether each group has zero points.
    const ZERO_POINTS: bool = false;
    /// [`Self::value`] gives values times `2^VALUE_SHIFT`, where that is cheaper.
    const VALUE_SHIFT: i32 = 0;
    /// [`Self::value`] gives zero for values of smaller magnitude.
    const DROPPED_BELOW: f32 = 0.0;
    /// Codes of greater magnitude stand for NaN or infinity.
    const LARGEST_VALUE: f32 = f32::MAX;
    /// The largest factor that [`Self::i16_factor`] can take.
    const LARGEST_I16_FACTOR: f32 = f32::INFINITY;
    /// The mean error of [`Self::i16_pair`].
    const I16_BIAS: f32 = 0.0;
    /// Whether the codes are floats.
    const IS_FLOAT: bool = true;
    /// Whether the codes are bf16.
    const PLAIN_BF16: bool = false;

    /// Code `k` of each word, as f32. `zero_point` is an i32 for each row.
    fn value<S: Simd>(s: S, words: S::V, zero_point: S::V, k: usize) -> S::V;

    /// Like [`Self::value`], but without any shift, and with no value dropped.
    #[inline(always)]
    fn exact_value<S: Simd>(s: S, words: S::V, zero_point: S::V, k: usize) -> S::V {
        unshifted(s, Self::value(s, words, zero_point, k), Self::VALUE_SHIFT)
    }

    /// Prepares a group's factor for [`Self::i16_pair`].
    #[inline(always)]
    fn i16_factor<S: Simd>(s: S, factor: S::V) -> S::V {
        s.mul(factor, s.splat(power_of_two(-Self::VALUE_SHIFT)))
    }

    /// Code `k` of `words[0]` and the code after it, which is in `words[1]`, times the factor, as a
    /// pair of i16. The two words differ only for codes of 32 bits.
    #[inline(always)]
    fn i16_pair<S: Simd>(s: S, words: [S::V; 2], zero_point: S::V, k: usize, factor: S::V) -> S::V {
        let low = Self::value(s, words[0], zero_point, k);
        let high = Self::value(s, words[1], zero_point, (k + 1) % (32 / Self::BITS));
        let low = s.mul_add(low, factor, s.splat(ROUNDER));
        let high = s.mul_add(high, factor, s.splat(ROUNDER));
        s.merge_u16(low, s.shl(high, 16))
    }
}

/// A code that is a whole weight, with no scale. Its rows can be multiplied as they are stored.
pub trait FloatCode: Code {
    /// An array of the bytes of 16 codes.
    type Sixteen: bytemuck::Pod;

    /// 16 consecutive weights of a row, as f32.
    fn widen<S: Simd>(s: S, codes: &Self::Sixteen) -> S::V;
}

/// A kind of code whose values are small multiples of one unit. It is also a [`Code`].
///
/// A word holds one quad of 8-bit codes, or two of 4-bit ones, which `nibble` tells apart.
pub trait IntegerCode: 'static {
    /// Bits in a code: 4 or 8.
    const BITS: usize;
    /// See [`Code::SIGNIFICANT_BITS`].
    const SIGNIFICANT_BITS: u32 = Self::BITS as u32;
    /// See [`Code::IS_FLOAT`].
    const IS_FLOAT: bool = false;
    /// Whether each group has zero points. They then stand in for [`Self::UNSIGNED_OFFSET`].
    const ZERO_POINTS: bool = false;
    /// [`Self::signed`] gives values times `2^SIGNED_SHIFT`. The more of a byte they fill, the more
    /// bits their i16 can have.
    const SIGNED_SHIFT: i32;
    /// [`Self::unsigned`] gives `value · UNSIGNED_SCALE + UNSIGNED_OFFSET`.
    const UNSIGNED_SCALE: f32 = 1.0;
    /// What [`Self::unsigned`] gives for a value of zero.
    const UNSIGNED_OFFSET: f32;
    /// The largest byte that [`Self::unsigned`] gives.
    const LARGEST_UNSIGNED: usize;
    /// See [`ByteFormat::USES_LOOKUPS`](crate::backend::ByteFormat::USES_LOOKUPS).
    const USES_LOOKUPS: bool = false;
    /// See [`ByteFormat::AVOIDS_PAIRS`](crate::backend::ByteFormat::AVOIDS_PAIRS).
    const AVOIDS_PAIRS: bool = false;

    /// A quad of each word, as unsigned bytes.
    fn unsigned<S: Simd>(s: S, words: S::V, nibble: usize) -> S::V;

    /// The quad as signed bytes, with the zero point taken off.
    fn signed<S: Simd>(s: S, words: S::V, zero_point: S::V, nibble: usize) -> S::V;
}

impl<I: IntegerCode> Code for I {
    const BITS: usize = I::BITS;
    const SIGNIFICANT_BITS: u32 = I::SIGNIFICANT_BITS;
    const ZERO_POINTS: bool = I::ZERO_POINTS;
    const VALUE_SHIFT: i32 = signed_bytes::VALUE_SHIFT + I::SIGNED_SHIFT;
    const LARGEST_I16_FACTOR: f32 = signed_bytes::largest_i16_factor(I::SIGNED_SHIFT);
    // `scale_i16` rounds ties up, and values of fewer significant bits tie more often.
    const I16_BIAS: f32 = match I::SIGNIFICANT_BITS {
        ..=2 => 1.0 / 8.0,
        3..=4 => 1.0 / 16.0,
        _ => 1.0 / 64.0,
    };
    const IS_FLOAT: bool = I::IS_FLOAT;

    #[inline(always)]
    fn value<S: Simd>(s: S, words: S::V, zero_point: S::V, k: usize) -> S::V {
        signed_bytes::value(s, I::signed(s, words, zero_point, k / 4), k)
    }

    #[inline(always)]
    fn i16_factor<S: Simd>(s: S, factor: S::V) -> S::V {
        signed_bytes::i16_factor(s, factor, I::SIGNED_SHIFT)
    }

    #[inline(always)]
    fn i16_pair<S: Simd>(s: S, words: [S::V; 2], zero_point: S::V, k: usize, factor: S::V) -> S::V {
        signed_bytes::i16_pair(s, I::signed(s, words[0], zero_point, k / 4), k, factor)
    }
}

/// Brings the low (0) or the high (1) nibble of each byte to its low end. The rest is arbitrary.
#[inline(always)]
pub fn nibbles<S: Simd>(s: S, words: S::V, nibble: usize) -> S::V {
    if nibble == 0 { words } else { s.shr(words, 4) }
}

/// As [`nibbles`], with the rest of each byte zero.
#[inline(always)]
pub fn bare_nibbles<S: Simd>(s: S, words: S::V, nibble: usize) -> S::V {
    s.and(nibbles(s, words, nibble), s.splat_bits(0x0f0f_0f0f))
}
