//! What the entries of each codebook type mean. A weight is `scale · (2·sub_scale + 1) · unit · level`.

use crate::fields::{EACH_BYTE, Fields, QUADS, SIGN_BIT, each};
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
    PerStep,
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

    /// Entries in a step.
    pub const fn lookups(&self) -> usize {
        32 / self.width
    }
}

/// A type whose weights are in a codebook.
pub trait HasBook: Stored {
    const BOOK: Book;
}

/// The bits of a quad that come from an entry.
pub const RANKS: u32 = ((1 << SIGN_BIT) - 1) * EACH_BYTE;

/// A step's weights as nibbles for [`Book::levels`]: each has its rank from one of the step's `entries`,
/// and its sign.
#[inline(always)]
pub fn signed_ranks<T: HasBook, A: Words>(
    a: A,
    fields: &Fields<A::W>,
    entries: &[A::W; QUADS],
) -> [A::W; QUADS] {
    let mut quads = fields.quads;
    each!(eight in 4 => {
        let [mut low, mut high] = [quads[2 * eight], quads[2 * eight + 1]];
        match const { T::BOOK.signs } {
            Signs::PerWeight => {}
            Signs::SevenInEight => {
                // The top byte becomes the parity of all the others.
                let of_twos = a.xor(low, high);
                let of_fours = a.xor(of_twos, a.shl(of_twos, 16));
                let of_all = a.xor(of_fours, a.shl(of_fours, 8));
                high = a.or(high, a.and(of_all, a.constant(1 << (24 + SIGN_BIT))));
            }
            Signs::PerEight => [low, high] = [a.repeat_byte(low); 2],
            Signs::PerStep => [low, high] = [a.repeat_byte(fields.quads[0]); 2],
        }
        let ranks = if const { T::BOOK.width == 8 } {
            let entry = entries[eight];
            [a.and(entry, a.constant(RANKS)), a.and(a.shr(entry, 4), a.constant(RANKS))]
        } else {
            [entries[2 * eight], entries[2 * eight + 1]]
        };
        quads[2 * eight] = a.or(low, ranks[0]);
        quads[2 * eight + 1] = a.or(high, ranks[1]);
    });
    quads
}

impl HasBook for stored::IQ1_S {
    const BOOK: Book = Book {
        grid: &grids::IQ1_S,
        width: 8,
        // The sign is not the weight's. It moves -8, 0 and 8 up or down by one.
        levels: Levels([-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0]),
        unit: 1.0 / 8.0,
        signs: Signs::PerStep,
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
        // They are half of ggml's, with twice its unit. Sums of smaller bytes stay in 16 bits for longer.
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
