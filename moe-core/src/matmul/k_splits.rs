//! Split-K: a product's columns are cut into *K splits*, so that several workers can share an N tile.

use std::ops::Range;

/// Some of the K splits of a product. Each is summed from zero, and their sums are added in order, so
/// the bits are the same whether one call takes all K splits or each has its own.
#[derive(Clone, Debug)]
pub struct KSplits {
    pub taken: Range<usize>,
    /// The K splits of the whole product. There are at most half as many as it has K tiles, or else 1.
    pub count: usize,
}

impl KSplits {
    /// All of K in one split.
    pub const WHOLE: Self = Self {
        taken: 0..1,
        count: 1,
    };

    /// The K tiles of all that are taken, in a matrix of `k_tiles`. K splits start at even K tiles.
    #[inline(always)]
    pub fn k_tiles(&self, k_tiles: usize) -> Range<usize> {
        let edge = |k_split: usize| match k_split {
            0 => 0,
            _ if k_split == self.count => k_tiles,
            _ => (k_tiles * k_split / self.count).next_multiple_of(2),
        };
        edge(self.taken.start)..edge(self.taken.end)
    }

    /// Each of those that are taken, alone.
    #[inline(always)]
    pub fn each(&self) -> impl Iterator<Item = Self> + use<> {
        let count = self.count;
        self.taken.clone().map(move |k_split| Self {
            taken: k_split..k_split + 1,
            count,
        })
    }
}
