//! How a grouped format's decoder reads its scales.

use super::ScaleKind;
use crate::format::KTile;
use crate::simd::Simd;

/// Loads the 16 scales of a group, which are packed in the type that they are stored in.
///
/// A format that fixes that type implements this trait itself, and so has a block whose size the compiler knows.
pub trait Scales: 'static {
    /// Bytes in a scale, if that is the same in every matrix.
    const BYTES: Option<usize>;
    /// The most bits from a scale's highest set bit to its lowest.
    const SIGNIFICANT_BITS: u32;

    /// The scales at `offset` of the header, as f32. It must be `#[inline(always)]`.
    fn read<S: Simd>(s: S, k_tile: KTile, offset: usize) -> S::V;
}

/// Scales of the type that each matrix's layout records.
pub struct AnyScales;

impl Scales for AnyScales {
    const BYTES: Option<usize> = None;
    const SIGNIFICANT_BITS: u32 = f32::MANTISSA_DIGITS;

    #[inline(always)]
    fn read<S: Simd>(s: S, k_tile: KTile, offset: usize) -> S::V {
        // A match on an enum needs no check of its range, so its jump is worked out before a
        // kernel's loop.
        match ScaleKind::BY_VARIANT[usize::from(k_tile.variant % 8)] {
            ScaleKind::None | ScaleKind::E4m3 => s.splat(1.0),
            ScaleKind::Bf16 => s.widen_bf16(k_tile.header_bytes(offset)),
            ScaleKind::F16 => s.widen_f16(k_tile.header_bytes(offset)),
            ScaleKind::F32 => s.load_bytes(k_tile.header_bytes(offset)),
            ScaleKind::E8m0 => PowersOfTwo::read(s, k_tile, offset),
            ScaleKind::PerPanel => s.splat_bits(u32::from_le_bytes(*k_tile.header_bytes(offset))),
        }
    }
}

/// E8M0 scales, one for each row.
pub struct PowersOfTwo;

impl Scales for PowersOfTwo {
    const BYTES: Option<usize> = Some(1);
    const SIGNIFICANT_BITS: u32 = 1;

    #[inline(always)]
    fn read<S: Simd>(s: S, k_tile: KTile, offset: usize) -> S::V {
        Self::of(s, s.widen_u8(k_tile.header_bytes(offset)))
    }
}

impl PowersOfTwo {
    /// What the byte in each lane stands for.
    #[inline(always)]
    pub fn of<S: Simd>(s: S, bytes: S::V) -> S::V {
        // The byte is an f32's exponent field, except that 0 is the subnormal 2^-127.
        s.max_i32(s.shl(bytes, 23), s.splat_bits(1 << 22))
    }
}
