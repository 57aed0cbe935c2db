//! A panel's contents as *lines*: vectors with the next 32 bits of each of its 16 rows, as a
//! row-major tensor has them.

use crate::base::Dtype;
use crate::simd::{LANES, Simd};

/// A source of lines. Its method must be `#[inline(always)]`.
pub trait Lines {
    fn next<S: Simd>(&mut self, s: S) -> S::V;
}

/// Lines of f32, written in a narrower type.
pub struct Narrowed<L> {
    pub values: L,
    /// What they are first multiplied by.
    pub factor: f32,
    /// F32, BF16 or E8M0. The last takes only powers of two.
    pub dtype: Dtype,
}

impl<L: Lines> Narrowed<L> {
    #[inline(always)]
    fn value<S: Simd>(&mut self, s: S) -> S::V {
        s.mul(self.values.next(s), s.splat(self.factor))
    }
}

impl<L: Lines> Lines for Narrowed<L> {
    #[inline(always)]
    fn next<S: Simd>(&mut self, s: S) -> S::V {
        match self.dtype {
            // `pack_bf16` could lose the least power of two, which is subnormal.
            Dtype::BF16 => {
                let low = s.round_bf16(self.value(s));
                let high = s.round_bf16(self.value(s));
                s.merge_u16(s.shr(low, 16), high)
            }
            Dtype::F8E8M0 => {
                let mut bytes = s.zero();
                for _ in 0..4 {
                    // Without the sign, the exponent field is the top byte.
                    bytes = s.or(s.shr(bytes, 8), s.shl(s.shr(self.value(s), 23), 24));
                }
                bytes
            }
            _ => self.value(s),
        }
    }
}

/// Columns of f32, and zeros after the last.
impl Lines for std::slice::Iter<'_, [f32; LANES]> {
    #[inline(always)]
    fn next<S: Simd>(&mut self, s: S) -> S::V {
        s.load(Iterator::next(self).unwrap_or(&[0.0; LANES]))
    }
}
