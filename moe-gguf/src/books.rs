//! What the entries of each codebook type mean. A weight is `scale · (2·sub_scale + 1) · unit · level`.

use crate::grids;
use crate::levels::Levels;
use crate::stored::{self, Stored};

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
