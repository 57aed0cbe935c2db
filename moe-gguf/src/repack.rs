//! From a stored block to a packed one, and back.

use crate::books::{HasBook, Signs};
use crate::fields::{EACH_BYTE, Fields, QUADS, Reader, SIGN_BIT, Writer};
use crate::packed::{Codes, Packed, Scales, wide};
use crate::stored::Stored;
use moe_core::backend::{BlockFormat, STEP};
use std::marker::PhantomData;

/// A change of the fields that saves a decoder work.
pub trait Recoding: 'static {
    /// See [`BlockFormat::VARIANT`].
    const VARIANT: u8 = 0;

    fn apply(fields: &mut Fields);

    /// By default, a second time undoes the first.
    #[inline(always)]
    fn undo(fields: &mut Fields) {
        Self::apply(fields);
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
            let fields = &mut Fields::default();
            T::link(stored, step, fields);
            R::apply(fields);
            Z::link(header, lane, step, fields);
            C::link(codes, lane, fields);
        }
    }

    fn unpack(header: &[u8], steps: &[u8], lane: usize, stored: &mut [u8]) {
        for (step, codes) in steps.chunks_exact(C::STEP_BYTES).enumerate() {
            let fields = &mut Fields::default();
            Z::link(&mut Reader(header), lane, step, fields);
            C::link(&mut Reader(codes), lane, fields);
            R::undo(fields);
            T::link(&mut Writer(stored), step, fields);
        }
    }
}

pub struct Unchanged;

impl Recoding for Unchanged {
    #[inline(always)]
    fn apply(_: &mut Fields) {}
}

/// Signed codes of a byte get an offset, as narrower ones have.
pub struct OffsetBytes;

impl Recoding for OffsetBytes {
    #[inline(always)]
    fn apply(fields: &mut Fields) {
        fields.quads = fields.quads.map(|quad| quad ^ (0x80 * EACH_BYTE));
    }
}

/// A minimum that is to be subtracted changes its sign.
pub struct NegatedMinimum;

impl Recoding for NegatedMinimum {
    #[inline(always)]
    fn apply(fields: &mut Fields) {
        fields.minimum ^= 0x8000;
    }
}

/// Sub-scales of six bits lose their offset.
pub struct SignedSubScales;

impl Recoding for SignedSubScales {
    #[inline(always)]
    fn apply(fields: &mut Fields) {
        fields.sub_scales = fields.sub_scales.map(|it| it.wrapping_sub(32));
    }

    fn undo(fields: &mut Fields) {
        fields.sub_scales = fields.sub_scales.map(|it| it.wrapping_add(32));
    }
}

/// Indices become their entries, every weight gets its sign, and sub-scales become factors.
pub struct LookedUp<T>(PhantomData<T>);

impl<T: HasBook> LookedUp<T> {
    const QUADS_PER_ENTRY: usize = T::BOOK.width / 4;
    /// The bits of a quad that come from an entry.
    const RANKS: u32 = ((1 << SIGN_BIT) - 1) * EACH_BYTE;

    #[inline(always)]
    fn complete_signs(quads: &mut [u32; QUADS]) {
        let of_step = quads[0];
        for eight in quads.as_chunks_mut::<2>().0 {
            match T::BOOK.signs {
                Signs::PerWeight => {}
                Signs::SevenInEight => {
                    let parity = (eight[0] ^ eight[1]).count_ones() % 2;
                    eight[1] |= parity << (24 + SIGN_BIT);
                }
                Signs::PerEight => *eight = [eight[0] * EACH_BYTE; 2],
                Signs::PerStep => *eight = [of_step * EACH_BYTE; 2],
            }
        }
    }
}

impl<T: HasBook> Recoding for LookedUp<T> {
    const VARIANT: u8 = wide::variant_of(&T::BOOK);

    #[inline(always)]
    fn apply(fields: &mut Fields) {
        Self::complete_signs(&mut fields.quads);
        for quad in 0..QUADS {
            let entry = T::BOOK.grid[fields.indices[quad / Self::QUADS_PER_ENTRY] as usize];
            fields.quads[quad] |= entry >> (4 * (quad % Self::QUADS_PER_ENTRY)) & Self::RANKS;
        }
        fields.sub_scales = fields.sub_scales.map(|it| 2 * it + 1);
    }

    fn undo(fields: &mut Fields) {
        for (index, quads) in fields
            .indices
            .iter_mut()
            .zip(fields.quads.chunks(Self::QUADS_PER_ENTRY))
        {
            let ranks = quads.iter().rev().map(|quad| quad & Self::RANKS);
            let entry = ranks.fold(0, |later, ranks| later << 4 | ranks);
            // No entry is in a book twice.
            let found = T::BOOK.grid.iter().position(|&known| known == entry);
            *index = found.unwrap_or(0) as u32;
        }
        fields.sub_scales = fields.sub_scales.map(|it| it / 2);
    }
}
