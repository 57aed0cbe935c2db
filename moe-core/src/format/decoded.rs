//! A panel of any [`ByteFormat`] with its codes as plain bytes and its scales as f32. Kernels make such
//! panels in the first-level cache, so the products that read them are compiled once for all formats.
//!
//! ```text
//! block  = header, K tile
//! header = for each group, a line of scales and a line of minimums
//! K tile   = a line of unsigned bytes for each quad
//! ```
//!
//! A weight is `byte · scale + minimum`, so the minimum of a format without one takes its codes' offset off.

use super::{Block, ByteFormat, Format, Group, K_TILE, KTile, Layout, signed_bytes};
use crate::simd::math::power_of_two;
use crate::simd::{LINE, Simd};

/// The most K tiles in a decoded panel. So many take about two thirds of the first-level cache.
pub const DECODED_K_TILES: usize = 32;

/// The decoder for the byte kernels. No byte is above `LARGEST`.
pub struct Decoded<const GROUP: usize, const LARGEST: usize>;

impl<const GROUP: usize, const LARGEST: usize> Decoded<GROUP, LARGEST> {
    #[inline(always)]
    pub fn layout() -> Layout {
        decoded_layout(GROUP, DECODED_K_TILES * K_TILE)
    }
}

const fn header_bytes(group: usize) -> usize {
    K_TILE / group * 2 * LINE
}

/// The layout of so many `columns`, in groups of 16 or 32.
#[inline(always)]
pub fn decoded_layout(group: usize, columns: usize) -> Layout {
    Layout::new(columns, K_TILE, header_bytes(group), 8 * LINE)
}

/// The two lines of a header for one of `F`'s groups.
#[inline(always)]
pub fn scale_and_minimum<S: Simd, F: ByteFormat>(s: S, group: &Group<S>) -> [S::V; 2] {
    let scale = s.mul(group.scale, s.splat(1.0 / F::UNSIGNED_SCALE));
    let offsets = F::unsigned_offset(s, group);
    match F::HAS_MINIMUM {
        true => [scale, group.minimum],
        false => [scale, s.mul(scale, s.mul(offsets, s.splat(-1.0)))],
    }
}

impl<const GROUP: usize, const LARGEST: usize> Format for Decoded<GROUP, LARGEST> {
    const BLOCK: Block = Block::Fixed {
        columns: K_TILE,
        header_bytes: header_bytes(GROUP),
    };
    const K_TILE_BYTES: usize = 8 * LINE;
    const GROUP: usize = GROUP;
    const HAS_MINIMUM: bool = true;

    #[inline(always)]
    fn value<S: Simd>(s: S, k_tile: KTile, _: &Group<S>, column: usize) -> S::V {
        let moved = s.shr(k_tile.line(s, column / 4), 8 * (column % 4) as u32);
        s.float_from_i32(s.and(moved, s.splat_bits(0xff)))
    }

    #[inline(always)]
    fn group<S: Simd>(s: S, k_tile: KTile, column: usize) -> Group<S> {
        let start = column / GROUP * 2 * LINE;
        Group {
            minimum: s.load_bytes(k_tile.header_bytes(start + LINE)),
            ..Group::scaled(s, s.load_bytes(k_tile.header_bytes(start)))
        }
    }
}

impl<const GROUP: usize, const LARGEST: usize> ByteFormat for Decoded<GROUP, LARGEST> {
    const LARGEST_UNSIGNED: usize = LARGEST;

    #[inline(always)]
    fn unsigned_offset<S: Simd>(s: S, _: &Group<S>) -> S::V {
        s.zero()
    }

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, k_tile: KTile, quad: usize) -> S::V {
        k_tile.line(s, quad)
    }

    #[inline(always)]
    fn signed<S: Simd>(s: S, k_tile: KTile, _: &Group<S>, quad: usize) -> S::V {
        k_tile.line(s, quad)
    }
}

/// The middle code of a format with minimums, once it has been moved up.
const MIDDLE_BYTE: f32 = 128.0;

/// The decoder of the same bytes for all other kernels, which need signed bytes around zero. The
/// layout's variant is the middle code, and `HAS_MINIMUM` is that of the format that was decoded.
///
/// Values are moved up until they fill a byte, and scales down by as much, which gives an i16 the most bits.
pub struct Centred<const GROUP: usize, const HAS_MINIMUM: bool>;

impl<const GROUP: usize, const HAS_MINIMUM: bool> Centred<GROUP, HAS_MINIMUM> {
    /// The most doublings that keep the middle code within 128.
    #[inline(always)]
    fn shift(k_tile: KTile) -> u32 {
        k_tile
            .variant
            .wrapping_sub(1)
            .leading_zeros()
            .wrapping_sub(1)
            % 8
    }

    #[inline(always)]
    fn middle(k_tile: KTile) -> u32 {
        u32::from(k_tile.variant) << Self::shift(k_tile)
    }

    #[inline(always)]
    fn signed<S: Simd>(s: S, k_tile: KTile, column: usize) -> S::V {
        let moved = s.shl(k_tile.line(s, column / 4), Self::shift(k_tile));
        s.sub_i8(moved, s.splat_bits(Self::middle(k_tile) * 0x0101_0101))
    }
}

impl<const GROUP: usize, const HAS_MINIMUM: bool> Format for Centred<GROUP, HAS_MINIMUM> {
    const BLOCK: Block = Decoded::<GROUP, 0>::BLOCK;
    const K_TILE_BYTES: usize = Decoded::<GROUP, 0>::K_TILE_BYTES;
    const GROUP: usize = GROUP;
    const HAS_MINIMUM: bool = HAS_MINIMUM;
    const VALUE_SHIFT: i32 = signed_bytes::VALUE_SHIFT;
    const LARGEST_I16_FACTOR: f32 = signed_bytes::largest_i16_factor(0);

    #[inline(always)]
    fn value<S: Simd>(s: S, k_tile: KTile, _: &Group<S>, column: usize) -> S::V {
        let centred = signed_bytes::value(s, Self::signed(s, k_tile, column), column);
        match HAS_MINIMUM {
            // Moving the minimum to the middle code instead would round away one that is far below its scale.
            true => s.add(
                centred,
                s.splat(MIDDLE_BYTE * power_of_two(Self::VALUE_SHIFT)),
            ),
            false => centred,
        }
    }

    #[inline(always)]
    fn group<S: Simd>(s: S, k_tile: KTile, column: usize) -> Group<S> {
        let Group { scale, minimum, .. } = Decoded::<GROUP, 0>::group(s, k_tile, column);
        let unit = power_of_two(-(Self::shift(k_tile) as i32));
        let mut group = Group::scaled(s, s.mul(scale, s.splat(unit)));
        if HAS_MINIMUM {
            group.minimum = minimum;
        }
        group
    }

    #[inline(always)]
    fn i16_factor<S: Simd>(s: S, factor: S::V) -> S::V {
        signed_bytes::i16_factor(s, factor, 0)
    }

    #[inline(always)]
    fn i16_minimum<S: Simd>(s: S, minimum: S::V, factor: S::V) -> S::V {
        signed_bytes::i16_minimum(s, minimum, factor, MIDDLE_BYTE)
    }

    #[inline(always)]
    fn i16_pair<S: Simd>(s: S, k_tile: KTile, group: &Group<S>, column: usize) -> S::V {
        let pair = signed_bytes::i16_pair(s, Self::signed(s, k_tile, column), column, group.scale);
        match HAS_MINIMUM {
            // The minimum may have wrapped, but the sum is a weight, which fits.
            true => s.add_i16(pair, group.minimum),
            false => pair,
        }
    }
}
