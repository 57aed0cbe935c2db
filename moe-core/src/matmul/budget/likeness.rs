//! How far the rows of a matrix are multiples of one another, within one step of its columns.
//!
//! Errors in the inputs then move all outputs one way. They make a single term, which strays much
//! further from its mean than many would. Loud inputs can make any one step decide the error, so each is
//! looked at alone.

use crate::simd::{LANES, Simd};

/// Each row is compared with the one so many lanes away, which is the cheapest to reach.
const PARTNER: usize = LANES / 2;
/// Trained rows are a little alike, and few pairs of any rows may seem so. The estimate's own slack covers
/// that much.
const USUAL: f64 = 1.0 / 16.0;
/// The margin of a single term, which [`Estimate`](super::Estimate) would give it.
const ONE_TERM: f64 = 14.0;

/// The products of a panel's rows with their partners, in one column.
#[inline(always)]
pub(super) fn add_overlaps<S: Simd>(s: S, sum: S::V, weights: S::V) -> S::V {
    s.mul_add(weights, s.swap(weights, PARTNER), sum)
}

/// Sums over pairs of rows, lane by lane.
#[derive(Clone, Copy, Default)]
pub(super) struct PairSums {
    actual: [f32; LANES],
    most: [f32; LANES],
}

impl PairSums {
    /// Adds a panel, given its rows' [overlaps](add_overlaps) and squared norms in the step.
    #[inline(always)]
    pub fn add<S: Simd>(&mut self, s: S, overlaps: S::V, squares: S::V) {
        self.actual = s.to_floats(s.mul_add(overlaps, overlaps, s.load(&self.actual)));
        self.most = s.to_floats(add_overlaps(s, s.load(&self.most), squares));
    }

    pub fn total(&self) -> Likeness {
        let sum = |lanes: &[f32; LANES]| lanes.iter().copied().map(f64::from).sum();
        Likeness {
            actual: sum(&self.actual),
            most: sum(&self.most),
        }
    }
}

/// The ratio of these is the mean squared cosine between partners.
#[derive(Clone, Copy, Default)]
pub(super) struct Likeness {
    /// The sum of the squared products of rows with their partners.
    actual: f64,
    /// What that would be if each were a multiple of its partner.
    most: f64,
}

impl Likeness {
    /// The same if the squares of all weights were so many `times` as large.
    pub fn scaled(self, times: f64) -> Self {
        Self {
            actual: self.actual * times * times,
            most: self.most * times * times,
        }
    }

    pub fn add(&mut self, other: Self) {
        self.actual += other.actual;
        self.most += other.most;
    }

    /// How many times its variance an error counts in this step, whose columns have these `squares`.
    pub fn factor(self, squares: &[f64]) -> f64 {
        if self.most == 0.0 {
            return 1.0;
        }
        // Unrelated rows have this much, and more the fewer columns count.
        let total: f64 = squares.iter().sum();
        let by_chance: f64 = squares.iter().map(|it| (it / total).powi(2)).sum();
        let beyond = (self.actual / self.most - by_chance - USUAL).max(0.0);
        1.0 + (ONE_TERM - 1.0) * beyond
    }
}
