//! The decoder of the grouped block, for any kind of code.

use super::{AnyScales, Code, IntegerCode, Scales};
use crate::format::{Block, ByteFormat, Format, Group, K_TILE, KTile, WHOLE_BLOCK};
use crate::simd::{LANES, LINE, Simd};
use std::marker::PhantomData;

/// The format with codes of kind `C`: in groups of 8 or 16, or by default in groups of whole K tiles.
/// `Z` reads its scales.
pub struct Grouped<C, const GROUP: usize = WHOLE_BLOCK, Z = AnyScales>(PhantomData<(C, Z)>);

impl<C: Code, const GROUP: usize, Z: Scales> Grouped<C, GROUP, Z> {
    const CODES_PER_WORD: usize = 32 / C::BITS;
    const GROUPS_PER_BLOCK: usize = K_TILE.div_ceil(GROUP);
    const HAS_SCALES: bool = C::BITS <= 8;

    /// The size of the header of a block whose scales have `scale_bytes` each.
    const fn header_bytes(scale_bytes: usize) -> usize {
        Self::GROUPS_PER_BLOCK * LANES * (scale_bytes + C::ZERO_POINTS as usize)
    }

    /// The words that hold `column`.
    #[inline(always)]
    fn words<S: Simd>(s: S, k_tile: KTile, column: usize) -> S::V {
        k_tile.line(s, column / Self::CODES_PER_WORD)
    }
}

impl<C: Code, const GROUP: usize, Z: Scales> Format for Grouped<C, GROUP, Z> {
    const BLOCK: Block = match Z::BYTES {
        Some(bytes) if GROUP <= K_TILE => Block::Fixed {
            columns: K_TILE,
            header_bytes: Self::header_bytes(bytes),
        },
        // Scales of 16 bits are the usual ones.
        _ => Block::PerMatrix {
            header_bytes_per_k_tile: Self::header_bytes(2 * Self::HAS_SCALES as usize),
        },
    };
    const K_TILE_BYTES: usize = C::BITS * LINE;
    const GROUP: usize = GROUP;
    // The quarters of plain floats are equal too, but those have no header to fetch, and are faster by whole K tiles.
    const HAS_EQUAL_QUARTERS: bool = Self::HAS_SCALES;
    const VALUE_SHIFT: i32 = C::VALUE_SHIFT;
    const DROPPED_BELOW: f32 = C::DROPPED_BELOW;
    const LARGEST_VALUE: f32 = C::LARGEST_VALUE;
    const LARGEST_I16_FACTOR: f32 = C::LARGEST_I16_FACTOR;
    const I16_BIAS: f32 = C::I16_BIAS;
    const IS_FLOAT: bool = C::IS_FLOAT;
    const PLAIN_BF16: bool = C::PLAIN_BF16;
    // A product has at most the bits of both factors, and a bf16 has eight.
    const FITS_BF16: bool = C::PLAIN_BF16 || C::SIGNIFICANT_BITS + Z::SIGNIFICANT_BITS <= 8;

    #[inline(always)]
    fn value<S: Simd>(s: S, k_tile: KTile, group: &Group<S>, column: usize) -> S::V {
        let words = Self::words(s, k_tile, column);
        C::value(s, words, group.zero_point, column % Self::CODES_PER_WORD)
    }

    #[inline(always)]
    fn exact_value<S: Simd>(s: S, k_tile: KTile, group: &Group<S>, column: usize) -> S::V {
        let words = Self::words(s, k_tile, column);
        C::exact_value(s, words, group.zero_point, column % Self::CODES_PER_WORD)
    }

    #[inline(always)]
    fn group<S: Simd>(s: S, k_tile: KTile, column: usize) -> Group<S> {
        if !Self::HAS_SCALES {
            return Group::scaled(s, s.splat(1.0));
        }
        let group_bytes = k_tile.header_len / Self::GROUPS_PER_BLOCK;
        let start = column / GROUP * group_bytes;
        let mut group = Group::scaled(s, Z::read(s, k_tile, start));
        if C::ZERO_POINTS {
            group.zero_point = s.widen_u8(k_tile.header_bytes(start + group_bytes - LANES));
        }
        group
    }

    #[inline(always)]
    fn i16_factor<S: Simd>(s: S, factor: S::V) -> S::V {
        C::i16_factor(s, factor)
    }

    #[inline(always)]
    fn i16_pair<S: Simd>(s: S, k_tile: KTile, group: &Group<S>, column: usize) -> S::V {
        let words = [
            Self::words(s, k_tile, column),
            Self::words(s, k_tile, column + 1),
        ];
        let k = column % Self::CODES_PER_WORD;
        C::i16_pair(s, words, group.zero_point, k, group.scale)
    }
}

impl<C: IntegerCode, const GROUP: usize, Z: Scales> ByteFormat for Grouped<C, GROUP, Z> {
    const UNSIGNED_SCALE: f32 = C::UNSIGNED_SCALE;
    const LARGEST_UNSIGNED: usize = C::LARGEST_UNSIGNED;
    const USES_LOOKUPS: bool = C::USES_LOOKUPS;
    const AVOIDS_PAIRS: bool = C::AVOIDS_PAIRS;
    const SIGNED_SHIFT: i32 = C::SIGNED_SHIFT;

    #[inline(always)]
    fn unsigned_offset<S: Simd>(s: S, group: &Group<S>) -> S::V {
        if C::ZERO_POINTS {
            s.float_from_i32(group.zero_point)
        } else {
            s.splat(C::UNSIGNED_OFFSET)
        }
    }

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, k_tile: KTile, quad: usize) -> S::V {
        let nibble = quad % (8 / C::BITS);
        C::unsigned(s, Self::words(s, k_tile, 4 * quad), nibble)
    }

    #[inline(always)]
    fn signed<S: Simd>(s: S, k_tile: KTile, group: &Group<S>, quad: usize) -> S::V {
        let nibble = quad % (8 / C::BITS);
        C::signed(
            s,
            Self::words(s, k_tile, 4 * quad),
            group.zero_point,
            nibble,
        )
    }
}
