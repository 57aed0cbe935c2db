//! What the entries of each codebook type mean. A weight is `scale · (2·sub_scale + 1) · unit · level`.

use crate::fields::{SEVEN_APART, SIGN_BIT, SIGN_BITS};
use crate::grids;
use crate::levels::Levels;
use crate::stored::{self, Stored};
use crate::words::Words;

/// Which signs a type stores.
#[derive(Clone, Copy, PartialEq)]
pub enum Signs {
    PerWeight,
    /// The last of eight makes the count of negative ones even.
    SevenInEight,
    /// One for each eight weights.
    PerEight,
    /// One for each 32.
    PerKTile,
}

/// A codebook, with the way in which one type uses it.
pub struct Book {
    pub grid: &'static [u32],
    /// Weights in an entry: 4 or 8.
    pub width: usize,
    /// By a weight's nibble in its entry, with its sign as the top bit.
    pub levels: Levels,
    pub unit: f32,
    pub signs: Signs,
    /// Weights that share a sub-scale: 16 or 32.
    pub group: usize,
}

impl Book {
    pub const fn index_bits(&self) -> usize {
        self.grid.len().ilog2() as usize
    }
}

/// A type whose weights are in a codebook.
pub trait HasBook: Stored {
    const BOOK: Book;
}

/// From the bits that `T` stores for the signs of eight weights, each weight's sign as the top bit of a
/// nibble. The nibbles are in the order of an entry's: the low ones have the first four weights.
#[inline(always)]
pub fn spread_signs<T: HasBook, A: Words>(a: A, stored: A::W) -> A::W {
    let sign_bits = a.constant(SIGN_BITS);
    match const { T::BOOK.signs } {
        Signs::PerWeight => {
            // Each nibble keeps its own bit, which then carries into the top one.
            let own_bits = a.and(a.repeat_byte(stored), a.constant(0x8844_2211));
            a.and(a.add(own_bits, a.constant(0x0044_6677)), sign_bits)
        }
        Signs::SevenInEight => {
            let seven = a.and(
                a.mul(stored, a.constant(SEVEN_APART << SIGN_BIT)),
                sign_bits,
            );
            // The top bit of this product is the lowest of their sum.
            let sums = a.mul(seven, a.constant(SIGN_BITS >> SIGN_BIT));
            a.or(seven, a.and(sums, a.constant(1 << 31)))
        }
        Signs::PerEight | Signs::PerKTile => a.mul(stored, sign_bits),
    }
}

impl HasBook for stored::IQ1_S {
    const BOOK: Book = Book {
        grid: &grids::IQ1_S,
        width: 8,
        // The sign is not the weight's. It moves -8, 0 and 8 up or down by one.
        levels: Levels([-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0]),
        unit: 1.0 / 8.0,
        signs: Signs::PerKTile,
        group: 32,
    };
}

impl HasBook for stored::IQ1_M {
    const BOOK: Book = Book {
        signs: Signs::PerEight,
        group: 16,
        ..stored::IQ1_S::BOOK
    };
}

impl HasBook for stored::IQ2_XXS {
    const BOOK: Book = Book {
        grid: &grids::IQ2_XXS,
        width: 8,
        levels: Levels::with_signs([8, 25, 43, 0, 0, 0, 0, 0]),
        unit: 1.0 / 8.0,
        signs: Signs::SevenInEight,
        group: 32,
    };
}

impl HasBook for stored::IQ2_XS {
    const BOOK: Book = Book {
        grid: &grids::IQ2_XS,
        group: 16,
        ..stored::IQ2_XXS::BOOK
    };
}

impl HasBook for stored::IQ2_S {
    const BOOK: Book = Book {
        grid: &grids::IQ2_S,
        signs: Signs::PerWeight,
        ..stored::IQ2_XS::BOOK
    };
}

impl HasBook for stored::IQ3_XXS {
    const BOOK: Book = Book {
        grid: &grids::IQ3_XXS,
        width: 4,
        // The levels are half of ggml's, with twice its unit. Sums of smaller bytes stay in 16 bits for longer.
        levels: Levels::with_signs([2, 6, 10, 14, 18, 22, 26, 31]),
        unit: 1.0 / 2.0,
        signs: Signs::SevenInEight,
        group: 32,
    };
}

impl HasBook for stored::IQ3_S {
    const BOOK: Book = Book {
        grid: &grids::IQ3_S,
        width: 4,
        levels: Levels::with_signs([1, 3, 5, 7, 9, 11, 13, 15]),
        unit: 1.0,
        signs: Signs::PerWeight,
        group: 32,
    };
}
