//! From a stored block to a packed one, or straight to what a kernel multiplies.

use crate::books::{HasBook, spread_signs};
use crate::fields::{EACH_BYTE, Fields, FromBlock, PanelReader, QUADS, ToBlock};
use crate::packed::{Codes, CodesInPlace, Packed, Scales, ScalesInPlace, wide};
use crate::stored::Stored;
use crate::words::{OneRow, Panel, Words};
use moe_core::backend::{BlockFormat, Group, InPlaceFormat, K_TILE, Simd, Transposed};
use std::marker::PhantomData;

/// A change of the fields that saves a decoder work. Every method must be `#[inline(always)]`.
pub trait Recoding: 'static {
    /// See [`BlockFormat::VARIANT`].
    const VARIANT: u8 = 0;

    #[inline(always)]
    fn minimum<A: Words>(_: A, minimum: A::W) -> A::W {
        minimum
    }

    #[inline(always)]
    fn sub_scale<A: Words>(_: A, sub_scale: A::W) -> A::W {
        sub_scale
    }

    #[inline(always)]
    fn codes<A: Words>(_: A, codes: A::W) -> A::W {
        codes
    }

    #[inline(always)]
    fn signs<A: Words>(_: A, signs: A::W) -> A::W {
        signs
    }

    /// Changes all fields of one row.
    #[inline(always)]
    fn apply(fields: &mut Fields) {
        fields.minimum = Self::minimum(OneRow, fields.minimum);
        fields.sub_scales = fields.sub_scales.map(|it| Self::sub_scale(OneRow, it));
        fields.quads = fields.quads.map(|it| Self::codes(OneRow, it));
        fields.signs = fields.signs.map(|it| Self::signs(OneRow, it));
    }
}

/// Packs the type `T` as the codes `C` and the scales `Z`, through the recoding `R`.
pub struct Repack<T, R, C, Z>(PhantomData<(T, R, C, Z)>);

impl<T: Stored, R: Recoding, C: Codes, Z: Scales> BlockFormat for Repack<T, R, C, Z> {
    type Packed = Packed<C, Z>;
    const VARIANT: u8 = R::VARIANT;
    const STORED_BYTES: usize = T::TYPE.block_bytes();

    fn pack(stored: &[u8], lane: usize, header: &mut [u8], k_tiles: &mut [u8]) {
        // With the lengths known, most bounds checks go.
        let stored = &mut FromBlock(&stored[..Self::STORED_BYTES]);
        let header = &mut ToBlock(&mut header[..Z::HEADER_BYTES]);
        for k_tile in 0..Z::COLUMNS / K_TILE {
            let codes = &mut ToBlock(&mut k_tiles[k_tile * C::K_TILE_BYTES..][..C::K_TILE_BYTES]);
            let fields = &mut Fields::default();
            T::link(stored, k_tile, fields);
            R::apply(fields);
            Z::link(header, lane, k_tile, fields);
            C::link(codes, lane, fields);
        }
    }
}

/// The fields that packing would store stay in registers, and go on to the same decoder.
impl<T: Stored, R: Recoding, C: CodesInPlace, Z: ScalesInPlace> InPlaceFormat
    for Repack<T, R, C, Z>
{
    const MIDDLE_CODE: u8 = C::OFFSET as u8;
    const CODEBOOK: &[u32] = C::CODEBOOK;
    const LOOKUPS: usize = T::LOOKUPS;

    #[inline(always)]
    fn index<S: Simd>(s: S, block: Transposed<S>, lookup: usize) -> S::V {
        let mut index = s.zero();
        T::index(&mut PanelReader(s, block), lookup, &mut index);
        index
    }

    #[inline(always)]
    fn block_scales<S: Simd>(s: S, block: Transposed<S>) -> Group<S> {
        let [mut scale, mut minimum] = [s.zero(); 2];
        T::scales(&mut PanelReader(s, block), &mut scale, &mut minimum);
        Z::of_block(s, scale, R::minimum(Panel(s), minimum))
    }

    #[inline(always)]
    fn group<S: Simd>(s: S, block: Transposed<S>, of_block: &Group<S>, group: usize) -> Group<S> {
        let [mut scale, mut minimum] = [s.zero(); 2];
        T::sub_scales(&mut PanelReader(s, block), group, &mut scale, &mut minimum);
        Z::of_group(s, of_block, R::sub_scale(Panel(s), scale), minimum)
    }

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, block: Transposed<S>, quad: usize, entry: S::V) -> S::V {
        let [mut codes, mut signs] = [entry, s.zero()];
        T::codes(&mut PanelReader(s, block), quad, &mut codes);
        T::signs(&mut PanelReader(s, block), quad / 2, &mut signs);
        C::unsigned_of(
            s,
            R::codes(Panel(s), codes),
            R::signs(Panel(s), signs),
            quad % QUADS,
        )
    }
}

pub struct Unchanged;

impl Recoding for Unchanged {}

/// Signed codes of a byte get an offset, as narrower ones have.
pub struct OffsetBytes;

impl Recoding for OffsetBytes {
    #[inline(always)]
    fn codes<A: Words>(a: A, codes: A::W) -> A::W {
        a.xor(codes, a.constant(0x80 * EACH_BYTE))
    }
}

/// A minimum that is to be subtracted changes its sign.
pub struct NegatedMinimum;

impl Recoding for NegatedMinimum {
    #[inline(always)]
    fn minimum<A: Words>(a: A, minimum: A::W) -> A::W {
        a.xor(minimum, a.constant(0x8000))
    }
}

/// Sub-scales of six bits lose their offset.
pub struct SignedSubScales;

impl Recoding for SignedSubScales {
    #[inline(always)]
    fn sub_scale<A: Words>(a: A, sub_scale: A::W) -> A::W {
        a.add(sub_scale, a.constant(-32i32 as u32))
    }
}

/// Every weight of a codebook type gets a sign of its own, in the place that the weight has in an entry.
pub struct SpreadSigns<T>(PhantomData<T>);

impl<T: HasBook> Recoding for SpreadSigns<T> {
    #[inline(always)]
    fn signs<A: Words>(a: A, signs: A::W) -> A::W {
        spread_signs::<T, A>(a, signs)
    }
}

/// Indices and signs become a nibble for each weight, and sub-scales become factors.
pub struct LookedUp<T>(PhantomData<T>);

impl<T: HasBook> LookedUp<T> {
    const QUADS_PER_ENTRY: usize = T::BOOK.width / 4;
}

impl<T: HasBook> Recoding for LookedUp<T> {
    const VARIANT: u8 = wide::variant_of(&T::BOOK);

    #[inline(always)]
    fn apply(fields: &mut Fields) {
        SpreadSigns::<T>::apply(fields);
        for quad in 0..QUADS {
            let entry = T::BOOK.grid[fields.indices[quad / Self::QUADS_PER_ENTRY] as usize];
            let ranks = entry >> (4 * (quad % Self::QUADS_PER_ENTRY));
            let signs = fields.signs[quad / 2] >> (4 * (quad % 2));
            fields.quads[quad] = (ranks | signs) & (15 * EACH_BYTE);
        }
        fields.sub_scales = fields.sub_scales.map(|it| 2 * it + 1);
    }
}
