//! The headers of blocks. Each field is an array with an element for each of the 16 rows.

use super::{Scales, ScalesInPlace};
use crate::fields::{Fields, Link};
use moe_core::backend::{Group, K_TILE, KTile, LANES, PowersOfTwo, Simd};

/// Columns and K tiles in a block that has sub-scales.
pub const LONG_BLOCK: usize = 256;
const LONG_K_TILES: usize = LONG_BLOCK / K_TILE;
/// Bytes of an f16 for each row.
pub const F16_BYTES: usize = 2 * LANES;

/// The f16 that come first in a header, by their order there.
#[inline(always)]
pub fn f16s<S: Simd>(s: S, k_tile: KTile, order: usize) -> S::V {
    s.widen_f16(k_tile.header_bytes(order * F16_BYTES))
}

/// A block's scale or minimum, times the integer that a group has for it.
#[inline(always)]
fn times<S: Simd>(s: S, of_block: S::V, of_group: S::V) -> S::V {
    s.mul(of_block, s.float_from_i32(of_group))
}

#[inline(always)]
pub fn link_f16(link: &mut impl Link, lane: usize, order: usize, field: &mut u32) {
    link.bits(8 * (order * F16_BYTES + 2 * lane), 16, field, 0);
}

/// The place of a K tile in a long block. The remainder changes nothing, but spares bounds checks.
#[inline(always)]
pub fn index_of(k_tile: KTile) -> usize {
    k_tile.index % LONG_K_TILES
}

/// An f16 scale for each K tile, and perhaps an f16 minimum.
pub struct Halves<const HAS_MINIMUM: bool>;

impl<const HAS_MINIMUM: bool> Scales for Halves<HAS_MINIMUM> {
    const COLUMNS: usize = K_TILE;
    const HEADER_BYTES: usize = (1 + HAS_MINIMUM as usize) * F16_BYTES;
    const GROUP: usize = K_TILE;
    const HAS_MINIMUM: bool = HAS_MINIMUM;

    #[inline(always)]
    fn group<S: Simd>(s: S, k_tile: KTile, _: usize) -> Group<S> {
        let mut group = Group::scaled(s, f16s(s, k_tile, 0));
        if HAS_MINIMUM {
            group.minimum = f16s(s, k_tile, 1);
        }
        group
    }

    #[inline(always)]
    fn link(link: &mut impl Link, lane: usize, _: usize, fields: &mut Fields) {
        link_f16(link, lane, 0, &mut fields.scale);
        if HAS_MINIMUM {
            link_f16(link, lane, 1, &mut fields.minimum);
        }
    }
}

impl<const HAS_MINIMUM: bool> ScalesInPlace for Halves<HAS_MINIMUM> {}

/// An E8M0 scale for each K tile, of codes that are twice their values.
pub struct HalvedPowers;

impl HalvedPowers {
    #[inline(always)]
    fn of_exponents<S: Simd>(s: S, exponents: S::V) -> Group<S> {
        Group::scaled(s, s.mul(PowersOfTwo::of(s, exponents), s.splat(0.5)))
    }
}

impl Scales for HalvedPowers {
    const COLUMNS: usize = K_TILE;
    const HEADER_BYTES: usize = LANES;
    const GROUP: usize = K_TILE;

    #[inline(always)]
    fn group<S: Simd>(s: S, k_tile: KTile, _: usize) -> Group<S> {
        Self::of_exponents(s, s.widen_u8(k_tile.header_bytes(0)))
    }

    #[inline(always)]
    fn link(link: &mut impl Link, lane: usize, _: usize, fields: &mut Fields) {
        link.bits(8 * lane, 8, &mut fields.scale, 0);
    }
}

impl ScalesInPlace for HalvedPowers {
    #[inline(always)]
    fn of_block<S: Simd>(s: S, scale: S::V, _: S::V) -> Group<S> {
        Self::of_exponents(s, scale)
    }
}

/// An f16 scale, then a signed byte for each group that multiplies it.
pub struct SignedBytes<const GROUP: usize>;

impl<const GROUP: usize> SignedBytes<GROUP> {
    const PER_K_TILE: usize = K_TILE / GROUP;

    #[inline(always)]
    fn place(k_tile: usize, group: usize) -> usize {
        F16_BYTES + (k_tile * Self::PER_K_TILE + group) * LANES
    }
}

impl<const GROUP: usize> Scales for SignedBytes<GROUP> {
    const COLUMNS: usize = LONG_BLOCK;
    const HEADER_BYTES: usize = F16_BYTES + LONG_BLOCK / GROUP * LANES;
    const GROUP: usize = GROUP;

    #[inline(always)]
    fn group<S: Simd>(s: S, k_tile: KTile, column: usize) -> Group<S> {
        let sub_scales =
            s.widen_i8(k_tile.header_bytes(Self::place(index_of(k_tile), column / GROUP)));
        Group::scaled(s, times(s, f16s(s, k_tile, 0), sub_scales))
    }

    #[inline(always)]
    fn link(link: &mut impl Link, lane: usize, k_tile: usize, fields: &mut Fields) {
        link_f16(link, lane, 0, &mut fields.scale);
        for group in 0..Self::PER_K_TILE {
            link.bits(
                8 * (Self::place(k_tile, group) + lane),
                8,
                &mut fields.sub_scales[group],
                0,
            );
        }
    }
}

impl<const GROUP: usize> ScalesInPlace for SignedBytes<GROUP> {
    #[inline(always)]
    fn of_group<S: Simd>(s: S, block: &Group<S>, sub_scale: S::V, _: S::V) -> Group<S> {
        // Only the lowest byte would be packed, and its top bit is the sign.
        let sub_scale = s.shr_i32(s.shl(sub_scale, 24), 24);
        Group::scaled(s, times(s, block.scale, sub_scale))
    }
}

/// An f16 scale and an f16 minimum, then two bytes for each K tile. With groups of 32 they multiply the
/// scale and the minimum. With groups of 16, each has a nibble for both.
pub struct WithMinimums<const GROUP: usize>;

impl<const GROUP: usize> WithMinimums<GROUP> {
    #[inline(always)]
    fn place(k_tile: usize, byte: usize) -> usize {
        2 * F16_BYTES + (2 * k_tile + byte) * LANES
    }

    #[inline(always)]
    fn bytes<S: Simd>(s: S, k_tile: KTile, byte: usize) -> S::V {
        s.widen_u8(k_tile.header_bytes(Self::place(index_of(k_tile), byte)))
    }
}

impl<const GROUP: usize> Scales for WithMinimums<GROUP> {
    const COLUMNS: usize = LONG_BLOCK;
    const HEADER_BYTES: usize = 2 * F16_BYTES + 2 * LONG_K_TILES * LANES;
    const GROUP: usize = GROUP;
    const HAS_MINIMUM: bool = true;

    #[inline(always)]
    fn group<S: Simd>(s: S, k_tile: KTile, column: usize) -> Group<S> {
        let (sub_scales, sub_minimums) = if GROUP == K_TILE {
            (Self::bytes(s, k_tile, 0), Self::bytes(s, k_tile, 1))
        } else {
            let both = Self::bytes(s, k_tile, column / GROUP);
            (s.and(both, s.splat_bits(15)), s.shr(both, 4))
        };
        Group {
            minimum: times(s, f16s(s, k_tile, 1), sub_minimums),
            ..Group::scaled(s, times(s, f16s(s, k_tile, 0), sub_scales))
        }
    }

    #[inline(always)]
    fn link(link: &mut impl Link, lane: usize, k_tile: usize, fields: &mut Fields) {
        link_f16(link, lane, 0, &mut fields.scale);
        link_f16(link, lane, 1, &mut fields.minimum);
        let bit = |byte: usize| 8 * (Self::place(k_tile, byte) + lane);
        if GROUP == K_TILE {
            link.bits(bit(0), 8, &mut fields.sub_scales[0], 0);
            link.bits(bit(1), 8, &mut fields.sub_minimums[0], 0);
            return;
        }
        for group in 0..2 {
            link.bits(bit(group), 4, &mut fields.sub_scales[group], 0);
            link.bits(bit(group) + 4, 4, &mut fields.sub_minimums[group], 0);
        }
    }
}

impl<const GROUP: usize> ScalesInPlace for WithMinimums<GROUP> {
    #[inline(always)]
    fn of_group<S: Simd>(s: S, block: &Group<S>, sub_scale: S::V, sub_minimum: S::V) -> Group<S> {
        Group {
            minimum: times(s, block.minimum, sub_minimum),
            ..Group::scaled(s, times(s, block.scale, sub_scale))
        }
    }
}
