//! Arithmetic on fields that is written once, for one row as it is packed and for 16 in a kernel.

use moe_core::backend::Simd;

/// Operations on words of 32 bits. Every method must be `#[inline(always)]`.
pub trait Words: Copy {
    type W: Copy;

    fn constant(self, bits: u32) -> Self::W;
    fn and(self, a: Self::W, b: Self::W) -> Self::W;
    fn or(self, a: Self::W, b: Self::W) -> Self::W;
    fn xor(self, a: Self::W, b: Self::W) -> Self::W;
    /// Wraps.
    fn add(self, a: Self::W, b: Self::W) -> Self::W;
    /// Wraps.
    fn mul(self, a: Self::W, b: Self::W) -> Self::W;
    /// The lowest byte, in all four.
    fn repeat_byte(self, word: Self::W) -> Self::W;
}

#[derive(Clone, Copy)]
pub struct OneRow;

impl Words for OneRow {
    type W = u32;

    #[inline(always)]
    fn constant(self, bits: u32) -> u32 {
        bits
    }

    #[inline(always)]
    fn and(self, a: u32, b: u32) -> u32 {
        a & b
    }

    #[inline(always)]
    fn or(self, a: u32, b: u32) -> u32 {
        a | b
    }

    #[inline(always)]
    fn xor(self, a: u32, b: u32) -> u32 {
        a ^ b
    }

    #[inline(always)]
    fn add(self, a: u32, b: u32) -> u32 {
        a.wrapping_add(b)
    }

    #[inline(always)]
    fn mul(self, a: u32, b: u32) -> u32 {
        a.wrapping_mul(b)
    }

    #[inline(always)]
    fn repeat_byte(self, word: u32) -> u32 {
        u32::from_le_bytes([word as u8; 4])
    }
}

/// The 16 rows of a panel.
#[derive(Clone, Copy)]
pub struct Panel<S>(pub S);

impl<S: Simd> Words for Panel<S> {
    type W = S::V;

    #[inline(always)]
    fn constant(self, bits: u32) -> S::V {
        self.0.splat_bits(bits)
    }

    #[inline(always)]
    fn and(self, a: S::V, b: S::V) -> S::V {
        self.0.and(a, b)
    }

    #[inline(always)]
    fn or(self, a: S::V, b: S::V) -> S::V {
        self.0.or(a, b)
    }

    #[inline(always)]
    fn xor(self, a: S::V, b: S::V) -> S::V {
        self.0.xor(a, b)
    }

    #[inline(always)]
    fn add(self, a: S::V, b: S::V) -> S::V {
        self.0.add_i32(a, b)
    }

    #[inline(always)]
    fn mul(self, a: S::V, b: S::V) -> S::V {
        self.0.mul_i32(a, b)
    }

    #[inline(always)]
    fn repeat_byte(self, word: S::V) -> S::V {
        self.0.pick_bytes(word, [0; 4])
    }
}
