//! How kernels decode a format's blocks.
//!
//! A decoder is safe code on vectors of 16 lanes, one lane for each row of a panel. Every method
//! must be `#[inline(always)]`. Kernels call it with `column % 8` constant, so tests on that cost
//! nothing.

use super::K_TILE;
use crate::simd::math::{ROUNDER, power_of_two};
use crate::simd::{LINE, Simd};

/// As a [`Format::GROUP`], says that all columns of a block share their scale.
pub const WHOLE_BLOCK: usize = usize::MAX;

/// The shape of a format's blocks.
#[derive(Clone, Copy, Debug)]
pub enum Block {
    /// A block that has the same size in every matrix.
    Fixed {
        /// A multiple of 32, up to 256.
        columns: usize,
        /// Bytes for all 16 rows.
        header_bytes: usize,
    },
    /// Set by each matrix's [`Layout`](super::Layout), as where a checkpoint chooses its group
    /// size.
    PerMatrix {
        /// About how many bytes of header go with a K tile. It only paces prefetching.
        header_bytes_per_k_tile: usize,
    },
}

/// One K tile of a panel: the codes of 32 columns of 16 rows, with the header of their block.
#[derive(Clone, Copy)]
pub struct KTile<'a> {
    /// The header of the block, and then its first K tile. The compiler knows the K tile's length, so
    /// it drops the bounds checks of reads at the header's start. Their branches would reorder a
    /// kernel.
    pub(super) block: &'a [u8],
    /// Bytes in the header of the block.
    pub header_len: usize,
    /// [`Format::K_TILE_BYTES`] of codes.
    pub codes: &'a [u8],
    /// How many K tiles of the block come before this one.
    pub index: usize,
    /// A number that the format's storage has chosen for the whole matrix, such as a type of
    /// scales.
    pub variant: u8,
}

impl KTile<'_> {
    /// The 64 bytes of codes with this index.
    #[inline(always)]
    pub fn line<S: Simd>(&self, s: S, index: usize) -> S::V {
        s.load_bytes(&self.codes.as_chunks::<LINE>().0[index])
    }

    /// The `N` bytes of the header from `offset` on.
    #[inline(always)]
    pub fn header_bytes<const N: usize>(&self, offset: usize) -> &[u8; N] {
        debug_assert!(offset + N <= self.header_len);
        self.block[offset..]
            .first_chunk()
            .expect("a header holds what its decoder reads")
    }
}

/// What a group of columns shares, for each row. A weight is `value · scale + minimum`.
#[derive(Clone, Copy)]
pub struct Group<S: Simd> {
    /// The scale of each row, as f32.
    pub scale: S::V,
    /// As f32. Kernels read it only if [`Format::HAS_MINIMUM`].
    pub minimum: S::V,
    /// Anything that the format's other methods want worked out once, such as zero points.
    pub zero_point: S::V,
}

impl<S: Simd> Group<S> {
    /// A group with just a scale.
    #[inline(always)]
    pub fn scaled(s: S, scale: S::V) -> Self {
        Self {
            scale,
            minimum: s.zero(),
            zero_point: s.zero(),
        }
    }

    /// The weights that unshifted `values` stand for. Nothing is fused, so they are the same on
    /// every instruction set.
    #[inline(always)]
    pub(crate) fn weights<F: Format>(&self, s: S, values: S::V) -> S::V {
        let scaled = s.mul(values, self.scale);
        if F::HAS_MINIMUM {
            s.add(scaled, self.minimum)
        } else {
            scaled
        }
    }
}

/// The packed blocks of one format. With [`Self::value`] alone it runs on every instruction set;
/// all else makes it faster.
///
/// So that every instruction set packs the same bytes, a decoder must not round in `mul_add`, which
/// is fused on only some of them. Nor may it make a subnormal f32 of a normal weight: Intel's cores
/// take over a hundred cycles to multiply one.
pub trait Format: 'static {
    /// The columns and the header of a block.
    const BLOCK: Block;
    /// Bytes of codes in a K tile, for all 16 rows.
    const K_TILE_BYTES: usize;
    /// Columns that share what [`Self::group`] gives: 8, 16, 32 or [`WHOLE_BLOCK`].
    const GROUP: usize = WHOLE_BLOCK;
    /// Whether each eight columns have a quarter of a K tile's bytes, all arranged alike. A kernel
    /// may then give [`Self::value`] just that quarter, with a column below 8, which makes its loop
    /// shorter.
    const HAS_EQUAL_QUARTERS: bool = false;
    /// Whether groups have a minimum.
    const HAS_MINIMUM: bool = false;
    /// [`Self::value`] gives values times `2^VALUE_SHIFT`, where that is cheaper.
    const VALUE_SHIFT: i32 = 0;
    /// [`Self::value`] gives zero for values of smaller magnitude, where that is cheaper. The error
    /// budget allows for them, and [`Self::exact_value`] must give them.
    const DROPPED_BELOW: f32 = 0.0;
    /// Values of greater magnitude stand for NaN or infinity, and are refused.
    const LARGEST_VALUE: f32 = f32::MAX;
    /// The largest factor that [`Self::i16_factor`] can take.
    const LARGEST_I16_FACTOR: f32 = f32::INFINITY;
    /// The mean error of [`Self::i16_pair`], where it does not round ties to even.
    const I16_BIAS: f32 = 0.0;
    /// Whether decoding costs more than the products of several tokens, so that it is best done once.
    const IS_SLOW_TO_DECODE: bool = false;
    /// Whether the codes are floats, which may be quantized further as they load.
    const IS_FLOAT: bool = false;
    /// Whether blocks have no header, and each line holds two columns as bf16. BF16 instructions
    /// then read them as they are.
    const PLAIN_BF16: bool = false;
    /// Whether every weight is a bf16, so that BF16 tiles round none.
    const FITS_BF16: bool = Self::PLAIN_BF16;

    /// The values in one of the K tile's 32 columns, as f32. Without [`Self::group`], they are the
    /// weights.
    fn value<S: Simd>(s: S, k_tile: KTile, group: &Group<S>, column: usize) -> S::V;

    /// Like [`Self::value`], but without any shift, and with no value dropped.
    #[inline(always)]
    fn exact_value<S: Simd>(s: S, k_tile: KTile, group: &Group<S>, column: usize) -> S::V {
        kept_values::<S, Self>(s, k_tile, group, column)
    }

    /// The group that `column` of the K tile is in. Kernels then scale sums rather than weights.
    #[inline(always)]
    fn group<S: Simd>(s: S, _k_tile: KTile, _column: usize) -> Group<S> {
        Group::scaled(s, s.splat(1.0))
    }

    /// Prepares for [`Self::i16_pair`] the factor that turns a group's values into i16.
    #[inline(always)]
    fn i16_factor<S: Simd>(s: S, factor: S::V) -> S::V {
        s.mul(factor, s.splat(power_of_two(-Self::VALUE_SHIFT)))
    }

    /// Prepares for it a group's `minimum`, which is in the units of the i16. `factor` is the argument
    /// of [`Self::i16_factor`].
    #[inline(always)]
    fn i16_minimum<S: Simd>(_s: S, minimum: S::V, _factor: S::V) -> S::V {
        minimum
    }

    /// An even `column` and the next as a pair of i16. `group` has the results of
    /// [`Self::i16_factor`] and [`Self::i16_minimum`].
    #[inline(always)]
    fn i16_pair<S: Simd>(s: S, k_tile: KTile, group: &Group<S>, column: usize) -> S::V {
        let low = rounded::<S, Self>(s, Self::value(s, k_tile, group, column), group);
        let high = rounded::<S, Self>(s, Self::value(s, k_tile, group, column + 1), group);
        s.merge_u16(low, s.shl(high, 16))
    }
}

/// The integer nearest to a scaled value, in the low 16 bits.
#[inline(always)]
fn rounded<S: Simd, F: Format + ?Sized>(s: S, value: S::V, group: &Group<S>) -> S::V {
    let rounder = s.splat(ROUNDER);
    if F::HAS_MINIMUM {
        s.add(s.mul_add(value, group.scale, group.minimum), rounder)
    } else {
        s.mul_add(value, group.scale, rounder)
    }
}

/// A format whose values are small multiples of one unit, so that they can be multiplied as bytes.
///
/// A *quad* is four columns, which fill a lane. A K tile has eight.
pub trait ByteFormat: Format {
    /// [`Self::unsigned`] gives `value · UNSIGNED_SCALE + offset`.
    const UNSIGNED_SCALE: f32 = 1.0;
    /// The largest byte that [`Self::unsigned`] gives. It decides how long sums can stay in 16
    /// bits.
    const LARGEST_UNSIGNED: usize;
    /// [`Self::signed`] gives values times `2^SIGNED_SHIFT`.
    const SIGNED_SHIFT: i32 = 0;
    /// Whether [`Self::unsigned`] looks codes up in a table, so that targets with faster look-ups get kernels too.
    const USES_LOOKUPS: bool = false;
    /// Without VNNI, codes above 129 need activations that are limited in pairs, and so rounded a quarter more
    /// coarsely. A format that is faster on its other kernels there sets this, and gets no byte kernel there.
    const AVOIDS_PAIRS: bool = false;

    /// Each row's offset in [`Self::unsigned`], as f32. With [minimums](Format::HAS_MINIMUM) there
    /// must be none.
    fn unsigned_offset<S: Simd>(s: S, group: &Group<S>) -> S::V;

    /// A quad as unsigned bytes.
    fn unsigned<S: Simd>(s: S, k_tile: KTile, quad: usize) -> S::V;

    /// A quad as signed bytes.
    fn signed<S: Simd>(s: S, k_tile: KTile, group: &Group<S>, quad: usize) -> S::V;
}

/// What [`Format::value`] gives, without its shift.
#[inline(always)]
pub fn kept_values<S: Simd, F: Format + ?Sized>(
    s: S,
    k_tile: KTile,
    group: &Group<S>,
    column: usize,
) -> S::V {
    unshifted(s, F::value(s, k_tile, group, column), F::VALUE_SHIFT)
}

/// `values / 2^shift`.
#[inline(always)]
pub fn unshifted<S: Simd>(s: S, values: S::V, shift: i32) -> S::V {
    match shift {
        0 => values,
        _ => s.mul(values, s.splat(power_of_two(-shift))),
    }
}

/// The exact weights of a column.
#[inline(always)]
pub fn weights<S: Simd, F: Format>(s: S, k_tile: KTile, group: &Group<S>, column: usize) -> S::V {
    group.weights::<F>(s, F::exact_value(s, k_tile, group, column))
}

/// Whether a format has blocks of its own, in which each eight columns may be arranged differently.
pub const fn has_long_decoder<F: Format>() -> bool {
    matches!(F::BLOCK, Block::Fixed { .. }) && !F::HAS_EQUAL_QUARTERS
}

/// The columns of a K tile that share a group.
pub const fn group_columns<F: Format>() -> usize {
    if F::GROUP < K_TILE { F::GROUP } else { K_TILE }
}

/// Whether a group starts at `column` of a K tile, given whether that K tile starts a block.
#[inline(always)]
pub fn starts_group<F: Format>(starts_block: bool, column: usize) -> bool {
    let k_tile_may_start_one = starts_block || F::GROUP != WHOLE_BLOCK;
    k_tile_may_start_one && column.is_multiple_of(group_columns::<F>())
}
