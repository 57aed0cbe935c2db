//! From a stored block to a packed one and back, or straight to what a kernel multiplies.

use crate::books::{HasBook, RANKS, signed_ranks};
use crate::fields::{EACH_BYTE, Fields, PanelReader, QUADS, Reader, Writer};
use crate::packed::{Codes, CodesInPlace, Packed, Scales, ScalesInPlace, wide};
use crate::stored::Stored;
use crate::words::{OneRow, Panel, Words};
use moe_core::backend::{BlockFormat, DecodedStep, InPlaceFormat, STEP, Simd, Transposed};
use std::marker::PhantomData;

/// A change of the fields that saves a decoder work.
pub trait Recoding: 'static {
    /// See [`BlockFormat::VARIANT`].
    const VARIANT: u8 = 0;

    fn apply<A: Words>(a: A, fields: &mut Fields<A::W>);

    /// By default, a second time undoes the first.
    #[inline(always)]
    fn undo(fields: &mut Fields) {
        Self::apply(OneRow, fields);
    }
}

/// Packs the type `T` as the codes `C` and the scales `Z`, through the recoding `R`.
pub struct Repack<T, R, C, Z>(PhantomData<(T, R, C, Z)>);

impl<T: Stored, R: Recoding, C: Codes, Z: Scales> BlockFormat for Repack<T, R, C, Z> {
    type Packed = Packed<C, Z>;
    const VARIANT: u8 = R::VARIANT;
    const STORED_BYTES: usize = T::TYPE.block_bytes();

    fn pack(stored: &[u8], lane: usize, header: &mut [u8], steps: &mut [u8]) {
        // With the lengths known, most bounds checks go.
        let stored = &mut Reader(&stored[..Self::STORED_BYTES]);
        let header = &mut Writer(&mut header[..Z::HEADER_BYTES]);
        for step in 0..Z::COLUMNS / STEP {
            let codes = &mut Writer(&mut steps[step * C::STEP_BYTES..][..C::STEP_BYTES]);
            let fields = &mut Fields::new(0);
            T::link(stored, step, fields);
            R::apply(OneRow, fields);
            Z::link(header, lane, step, fields);
            C::link(codes, lane, fields);
        }
    }

    fn unpack(header: &[u8], steps: &[u8], lane: usize, stored: &mut [u8]) {
        for (step, codes) in steps.chunks_exact(C::STEP_BYTES).enumerate() {
            let fields = &mut Fields::new(0);
            Z::link(&mut Reader(header), lane, step, fields);
            C::link(&mut Reader(codes), lane, fields);
            R::undo(fields);
            T::link(&mut Writer(stored), step, fields);
        }
    }
}

/// The fields that packing would store stay in registers, and go on to the same decoder.
impl<T: Stored, R: Recoding, C: CodesInPlace, Z: ScalesInPlace> InPlaceFormat
    for Repack<T, R, C, Z>
{
    const MIDDLE_CODE: u8 = C::OFFSET as u8;
    const CODEBOOK: &[u32] = C::CODEBOOK;
    const LOOKUPS: usize = C::LOOKUPS;

    #[inline(always)]
    fn indices<S: Simd>(s: S, block: Transposed<S>, step: usize) -> [S::V; QUADS] {
        let fields = &mut Fields::new(s.zero());
        T::link(&mut PanelReader(s, block), step, fields);
        fields.indices
    }

    #[inline(always)]
    fn decode<S: Simd>(
        s: S,
        block: Transposed<S>,
        step: usize,
        entries: &[S::V],
    ) -> DecodedStep<S> {
        let fields = &mut Fields::new(s.zero());
        T::link(&mut PanelReader(s, block), step, fields);
        fields.indices[..C::LOOKUPS].copy_from_slice(entries);
        R::apply(Panel(s), fields);
        let first = Z::group_of(s, fields, 0);
        let second = match const { Z::GROUP < STEP } {
            true => Z::group_of(s, fields, 1),
            false => first,
        };
        DecodedStep {
            groups: [first, second],
            quads: C::unsigned_of(s, fields),
        }
    }
}

pub struct Unchanged;

impl Recoding for Unchanged {
    #[inline(always)]
    fn apply<A: Words>(_: A, _: &mut Fields<A::W>) {}
}

/// Signed codes of a byte get an offset, as narrower ones have.
pub struct OffsetBytes;

impl Recoding for OffsetBytes {
    #[inline(always)]
    fn apply<A: Words>(a: A, fields: &mut Fields<A::W>) {
        for quad in 0..QUADS {
            fields.quads[quad] = a.xor(fields.quads[quad], a.constant(0x80 * EACH_BYTE));
        }
    }
}

/// A minimum that is to be subtracted changes its sign.
pub struct NegatedMinimum;

impl Recoding for NegatedMinimum {
    #[inline(always)]
    fn apply<A: Words>(a: A, fields: &mut Fields<A::W>) {
        fields.minimum = a.xor(fields.minimum, a.constant(0x8000));
    }
}

/// Sub-scales of six bits lose their offset.
pub struct SignedSubScales;

impl Recoding for SignedSubScales {
    #[inline(always)]
    fn apply<A: Words>(a: A, fields: &mut Fields<A::W>) {
        for group in 0..2 {
            fields.sub_scales[group] = a.add(fields.sub_scales[group], a.constant(-32i32 as u32));
        }
    }

    fn undo(fields: &mut Fields) {
        fields.sub_scales = fields.sub_scales.map(|it| it.wrapping_add(32));
    }
}

/// Indices become their entries, every weight gets its sign, and sub-scales become factors.
pub struct LookedUp<T>(PhantomData<T>);

impl<T: HasBook> LookedUp<T> {
    const QUADS_PER_ENTRY: usize = T::BOOK.width / 4;
}

impl<T: HasBook> Recoding for LookedUp<T> {
    const VARIANT: u8 = wide::variant_of(&T::BOOK);

    #[inline(always)]
    fn apply<A: Words>(a: A, fields: &mut Fields<A::W>) {
        let entries = fields.indices.map(|index| a.look_up(T::BOOK.grid, index));
        fields.quads = signed_ranks::<T, A>(a, fields, &entries);
        for group in 0..2 {
            fields.sub_scales[group] = a.or(a.shl(fields.sub_scales[group], 1), a.constant(1));
        }
    }

    fn undo(fields: &mut Fields) {
        for (index, quads) in fields
            .indices
            .iter_mut()
            .zip(fields.quads.chunks(Self::QUADS_PER_ENTRY))
        {
            let ranks = quads.iter().rev().map(|quad| quad & RANKS);
            let entry = ranks.fold(0, |later, ranks| later << 4 | ranks);
            // No entry is in a book twice.
            let found = T::BOOK.grid.iter().position(|&known| known == entry);
            *index = found.unwrap_or(0) as u32;
        }
        fields.sub_scales = fields.sub_scales.map(|it| it / 2);
    }
}
