//! The codebook types with their entries looked up at load: a nibble for each weight.
//!
//! They share their kernels. A matrix's variant says which levels its nibbles stand for.

use super::codes::{Bits, look_up};
use super::scales::SignedBytes;
use super::{Codes, Scales};
use crate::books::{Book, HasBook};
use crate::fields::{Fields, Link};
use crate::stored::{IQ1_S, IQ2_XXS, IQ3_S, IQ3_XXS};
use moe_core::backend::{Group, KTile, Simd};

/// The largest level of any book. The others are doubled until they come near it.
const PEAK: usize = IQ2_XXS::BOOK.levels.peak();

struct Variant {
    unsigned: [i8; 16],
    signed: [i8; 16],
    unit: f32,
}

impl Variant {
    const fn of(book: &Book) -> Self {
        let shift = book.levels.shift_within(PEAK);
        Self {
            unsigned: book.levels.table(shift, PEAK),
            signed: book.levels.table(shift + WideNibbles::SIGNED_SHIFT, 0),
            unit: book.unit / (1 << shift) as f32,
        }
    }

    #[inline(always)]
    fn at(k_tile: KTile) -> &'static Self {
        &VARIANTS[usize::from(k_tile.variant) % VARIANTS.len()]
    }
}

/// A book for each set of levels.
const BOOKS: [Book; 4] = [IQ1_S::BOOK, IQ2_XXS::BOOK, IQ3_XXS::BOOK, IQ3_S::BOOK];
static VARIANTS: [Variant; 4] = [
    Variant::of(&BOOKS[0]),
    Variant::of(&BOOKS[1]),
    Variant::of(&BOOKS[2]),
    Variant::of(&BOOKS[3]),
];

/// The variant with the levels of `book`. No two sets have the same peak.
pub const fn variant_of(book: &Book) -> u8 {
    let mut index = 0;
    while BOOKS[index].levels.peak() != book.levels.peak() {
        index += 1;
    }
    index as u8
}

pub struct WideNibbles;

impl Codes for WideNibbles {
    const K_TILE_BYTES: usize = Bits::<4>::K_TILE_BYTES;
    const OFFSET: usize = PEAK;
    const LARGEST_UNSIGNED: usize = 2 * PEAK;
    const SIGNED_SHIFT: i32 = IQ2_XXS::BOOK.levels.shift_within(i8::MAX as usize);

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, k_tile: KTile, quad: usize) -> S::V {
        look_up(s, k_tile, quad, Variant::at(k_tile).unsigned)
    }

    #[inline(always)]
    fn signed<S: Simd>(s: S, k_tile: KTile, quad: usize) -> S::V {
        look_up(s, k_tile, quad, Variant::at(k_tile).signed)
    }

    #[inline(always)]
    fn link(link: &mut impl Link, lane: usize, fields: &mut Fields) {
        Bits::<4>::link(link, lane, fields);
    }
}

/// [`SignedBytes`], times the variant's unit.
pub struct WideScales<const GROUP: usize>;

impl<const GROUP: usize> Scales for WideScales<GROUP> {
    const COLUMNS: usize = SignedBytes::<GROUP>::COLUMNS;
    const HEADER_BYTES: usize = SignedBytes::<GROUP>::HEADER_BYTES;
    const GROUP: usize = GROUP;

    #[inline(always)]
    fn group<S: Simd>(s: S, k_tile: KTile, column: usize) -> Group<S> {
        let scale = SignedBytes::<GROUP>::group(s, k_tile, column).scale;
        Group::scaled(s, s.mul(scale, s.splat(Variant::at(k_tile).unit)))
    }

    #[inline(always)]
    fn link(link: &mut impl Link, lane: usize, k_tile: usize, fields: &mut Fields) {
        SignedBytes::<GROUP>::link(link, lane, k_tile, fields);
    }
}
