//! Products whose depth is cut into pieces, so that several workers can share a strip.

use std::ops::Range;

/// Some of the pieces of a product. Each is summed from zero, and their sums are added in order, so
/// the bits are the same whether one call takes all pieces or each has its own.
#[derive(Clone, Debug)]
pub struct Pieces {
    pub taken: Range<usize>,
    /// How many the whole depth has. It is at most half of its steps, or else 1.
    pub count: usize,
}

impl Pieces {
    /// The whole depth in one.
    pub const WHOLE: Self = Self {
        taken: 0..1,
        count: 1,
    };

    /// The steps of all that are taken, in a matrix of `steps`. Pieces start at even steps.
    #[inline(always)]
    pub fn steps(&self, steps: usize) -> Range<usize> {
        let edge = |piece: usize| match piece {
            0 => 0,
            _ if piece == self.count => steps,
            _ => (steps * piece / self.count).next_multiple_of(2),
        };
        edge(self.taken.start)..edge(self.taken.end)
    }

    /// Each of those that are taken, alone.
    #[inline(always)]
    pub fn each(&self) -> impl Iterator<Item = Self> + use<> {
        let count = self.count;
        self.taken.clone().map(move |piece| Self {
            taken: piece..piece + 1,
            count,
        })
    }
}
