//! The 4-bit floats of MXFP4 and NVFP4.

use super::{IntegerCode, nibbles};
use crate::simd::Simd;

/// A sign and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Twice that is an integer from -12 to 12.
pub struct E2m1;

impl IntegerCode for E2m1 {
    const BITS: usize = 4;
    const SIGNIFICANT_BITS: u32 = 2;
    const IS_FLOAT: bool = true;
    const SIGNED_SHIFT: i32 = 4;
    const UNSIGNED_SCALE: f32 = 2.0;
    const UNSIGNED_OFFSET: f32 = 12.0;
    const LARGEST_UNSIGNED: usize = 24;
    const USES_LOOKUPS: bool = true;

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, words: S::V, nibble: usize) -> S::V {
        const TWICE_PLUS_12: [i8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];
        s.lookup_nibbles(TWICE_PLUS_12, nibbles(s, words, nibble))
    }

    #[inline(always)]
    fn signed<S: Simd>(s: S, words: S::V, _: S::V, nibble: usize) -> S::V {
        const SIXTEENFOLD: [i8; 16] = [
            0, 8, 16, 24, 32, 48, 64, 96, 0, -8, -16, -24, -32, -48, -64, -96,
        ];
        s.lookup_nibbles(SIXTEENFOLD, nibbles(s, words, nibble))
    }
}
