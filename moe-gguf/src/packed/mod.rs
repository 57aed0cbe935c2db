//! The packed formats. Each pairs a kind of codes, which fill the K tiles of a block, with a kind of
//! scales, which fill its header. Every method that decodes must be `#[inline(always)]`.

pub mod codebook;
pub mod codes;
pub mod scales;
pub mod wide;

use crate::fields::{Fields, Link};
use moe_core::backend::{Block, ByteFormat, Format, Group, KTile, Simd, signed_bytes};
use std::marker::PhantomData;

/// Codes that stand for small integers.
pub trait Codes: 'static {
    /// See [`Format::K_TILE_BYTES`].
    const K_TILE_BYTES: usize;
    /// [`Self::unsigned`] gives each integer plus this.
    const OFFSET: usize;
    /// See [`ByteFormat::LARGEST_UNSIGNED`].
    const LARGEST_UNSIGNED: usize;
    /// See [`ByteFormat::USES_LOOKUPS`].
    const USES_LOOKUPS: bool = false;
    /// [`Self::signed`] gives each integer times 2 to this power.
    const SIGNED_SHIFT: i32;
    /// See [`Format::IS_FLOAT`].
    const IS_FLOAT: bool = false;
    /// See [`Format::IS_SLOW_TO_DECODE`].
    const IS_SLOW_TO_DECODE: bool = false;

    fn unsigned<S: Simd>(s: S, k_tile: KTile, quad: usize) -> S::V;

    fn signed<S: Simd>(s: S, k_tile: KTile, quad: usize) -> S::V;

    /// Links the fields with the places of one row in a K tile.
    fn link(link: &mut impl Link, lane: usize, fields: &mut Fields);
}

/// What the groups of a block are multiplied by.
pub trait Scales: 'static {
    /// The columns in a block.
    const COLUMNS: usize;
    const HEADER_BYTES: usize;
    /// See [`Format::GROUP`].
    const GROUP: usize;
    /// With minimums, weights count from the lowest code rather than from [`Codes::OFFSET`].
    const HAS_MINIMUM: bool = false;

    /// See [`Format::group`].
    fn group<S: Simd>(s: S, k_tile: KTile, column: usize) -> Group<S>;

    /// Links the fields of a `k_tile` with the places of one row in the header.
    fn link(link: &mut impl Link, lane: usize, k_tile: usize, fields: &mut Fields);
}

/// Codes whose fields a kernel can take straight from a stored block.
pub trait CodesInPlace: Codes {
    /// What indices are looked up in.
    const CODEBOOK: &[u32] = &[];

    /// What [`Codes::unsigned`] would give for a `quad`, had these fields been packed. In a codebook type,
    /// `codes` is the quad's entry.
    fn unsigned_of<S: Simd>(s: S, codes: S::V, signs: S::V, quad: usize) -> S::V;
}

/// Scales that can also be read from stored rows in place.
pub trait ScalesInPlace: Scales {
    /// A block's fields as floats.
    #[inline(always)]
    fn of_block<S: Simd>(s: S, scale: S::V, minimum: S::V) -> Group<S> {
        Group {
            minimum: s.widen_low_f16(minimum),
            ..Group::scaled(s, s.widen_low_f16(scale))
        }
    }

    /// What [`Scales::group`] would give, from those floats and the group's own fields.
    #[inline(always)]
    fn of_group<S: Simd>(_: S, block: &Group<S>, _sub_scale: S::V, _sub_minimum: S::V) -> Group<S> {
        *block
    }
}

pub struct Packed<C, Z>(PhantomData<(C, Z)>);

impl<C: Codes, Z: Scales> Format for Packed<C, Z> {
    const BLOCK: Block = Block::Fixed {
        columns: Z::COLUMNS,
        header_bytes: Z::HEADER_BYTES,
    };
    const K_TILE_BYTES: usize = C::K_TILE_BYTES;
    const GROUP: usize = Z::GROUP;
    const HAS_MINIMUM: bool = Z::HAS_MINIMUM;
    const VALUE_SHIFT: i32 = match Z::HAS_MINIMUM {
        true => signed_bytes::VALUE_SHIFT,
        false => signed_bytes::VALUE_SHIFT + C::SIGNED_SHIFT,
    };
    const LARGEST_I16_FACTOR: f32 = signed_bytes::largest_i16_factor(C::SIGNED_SHIFT);
    // Where blocks are alike, all equal codes and minimums round one way, by about half a quantization step.
    const I16_BIAS: f32 = 0.5;
    const IS_FLOAT: bool = C::IS_FLOAT;
    const IS_SLOW_TO_DECODE: bool = C::IS_SLOW_TO_DECODE;

    #[inline(always)]
    fn value<S: Simd>(s: S, k_tile: KTile, _: &Group<S>, column: usize) -> S::V {
        let quad = match const { Z::HAS_MINIMUM } {
            true => C::unsigned(s, k_tile, column / 4),
            false => C::signed(s, k_tile, column / 4),
        };
        signed_bytes::value(s, quad, column)
    }

    #[inline(always)]
    fn group<S: Simd>(s: S, k_tile: KTile, column: usize) -> Group<S> {
        Z::group(s, k_tile, column)
    }

    #[inline(always)]
    fn i16_factor<S: Simd>(s: S, factor: S::V) -> S::V {
        signed_bytes::i16_factor(s, factor, C::SIGNED_SHIFT)
    }

    #[inline(always)]
    fn i16_minimum<S: Simd>(s: S, minimum: S::V, factor: S::V) -> S::V {
        signed_bytes::i16_minimum(s, minimum, factor, C::OFFSET as f32)
    }

    #[inline(always)]
    fn i16_pair<S: Simd>(s: S, k_tile: KTile, group: &Group<S>, column: usize) -> S::V {
        let pair = signed_bytes::i16_pair(s, C::signed(s, k_tile, column / 4), column, group.scale);
        match Z::HAS_MINIMUM {
            // The minimum may have wrapped, but the sum is a weight, which fits.
            true => s.add_i16(pair, group.minimum),
            false => pair,
        }
    }
}

impl<C: Codes, Z: Scales> ByteFormat for Packed<C, Z> {
    const LARGEST_UNSIGNED: usize = C::LARGEST_UNSIGNED;
    const USES_LOOKUPS: bool = C::USES_LOOKUPS;
    const SIGNED_SHIFT: i32 = C::SIGNED_SHIFT;

    #[inline(always)]
    fn unsigned_offset<S: Simd>(s: S, _: &Group<S>) -> S::V {
        match Z::HAS_MINIMUM {
            true => s.zero(),
            false => s.splat(C::OFFSET as f32),
        }
    }

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, k_tile: KTile, quad: usize) -> S::V {
        C::unsigned(s, k_tile, quad)
    }

    #[inline(always)]
    fn signed<S: Simd>(s: S, k_tile: KTile, _: &Group<S>, quad: usize) -> S::V {
        C::signed(s, k_tile, quad)
    }
}
