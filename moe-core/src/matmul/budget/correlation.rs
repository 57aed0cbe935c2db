//! How far the rows of a matrix are multiples of one another.
//!
//! Errors in the inputs then move all outputs one way. That leaves the expected squared error `V` as it is, but makes
//! it a single term, which strays much further from its mean than many would. So correlation widens the margin, by the
//! share of the error that falls on the K tiles where rows are correlated.
//!
//! Each K tile is looked at alone, since large inputs can make any one decide the error. K tiles whose rows are
//! correlated in unrelated ways still make a term each, as do those of a K-quant with large minimums.

use crate::simd::{LANES, Simd};

/// Each row is compared with the one so many lanes away, which is the cheapest to reach.
const PARTNER: usize = LANES / 2;
/// Trained rows are a little correlated, and few pairs of any rows may seem so. The estimate's own slack covers that
/// much.
const USUAL: f64 = 1.0 / 16.0;

/// The products of a panel's rows with their partners, in one column.
#[inline(always)]
pub(super) fn add_overlaps<S: Simd>(s: S, sum: S::V, weights: S::V) -> S::V {
    s.mul_add(weights, s.swap(weights, PARTNER), sum)
}

/// The cosines between a panel's rows and their partners, given their [overlaps](add_overlaps) and squared
/// norms in a K tile. A row of zeros gives zero.
#[inline(always)]
pub(super) fn cosines<S: Simd>(s: S, overlaps: S::V, squares: S::V) -> S::V {
    let norms = s.sqrt(squares);
    let both = s.mul(norms, s.swap(norms, PARTNER));
    s.div(overlaps, s.max(both, s.splat(f32::MIN_POSITIVE)))
}

/// Sums over pairs of rows in one K tile, lane by lane.
#[derive(Clone, Copy, Default)]
pub(super) struct PairSums {
    actual: [f32; LANES],
    most: [f32; LANES],
}

impl PairSums {
    /// Adds a panel, given its rows' [overlaps](add_overlaps) and squared norms in the K tile.
    #[inline(always)]
    pub fn add<S: Simd>(&mut self, s: S, overlaps: S::V, squares: S::V) {
        self.actual = s.to_floats(s.mul_add(overlaps, overlaps, s.load(&self.actual)));
        self.most = s.to_floats(add_overlaps(s, s.load(&self.most), squares));
    }

    pub fn total(&self) -> Overlap {
        let sum = |lanes: &[f32; LANES]| lanes.iter().copied().map(f64::from).sum();
        Overlap {
            actual: sum(&self.actual),
            most: sum(&self.most),
        }
    }
}

/// The ratio of these is the mean squared cosine between partners, in one K tile.
#[derive(Clone, Copy, Default)]
pub(super) struct Overlap {
    /// The sum of the squared products of rows with their partners.
    actual: f64,
    /// What that would be if each were a multiple of its partner.
    most: f64,
}

impl Overlap {
    /// These sums as they would be if the squares of all weights were so many `times` as large.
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

    /// The mean squared cosine beyond the usual, in a K tile whose columns have these `squares`.
    pub fn excess(self, squares: &[f64]) -> f64 {
        if self.most == 0.0 {
            return 0.0;
        }
        // Unrelated rows have this much, and more the fewer columns count.
        let total: f64 = squares.iter().sum();
        let by_chance: f64 = squares.iter().map(|it| (it / total).powi(2)).sum();
        (self.actual / self.most - by_chance - USUAL).max(0.0)
    }
}

/// The correlation between a matrix's rows, in each K tile.
#[derive(Clone, Debug, Default)]
pub struct RowCorrelation {
    /// `√L` for each K tile, where `L` is its [excess](Overlap::excess). Empty if all are zero.
    roots: Vec<f32>,
    /// `h`: 0 if each K tile's rows are correlated in a way of their own, and 1 if they are so in one way.
    coherence: f64,
}

impl RowCorrelation {
    /// `across_k_tiles` is the mean, over rows, of the sum of the products of their [`cosines`] in any two
    /// different K tiles.
    pub(super) fn new(excesses: &[f64], across_k_tiles: f64) -> Self {
        let roots = excesses.iter().map(|excess| excess.sqrt());
        let sum: f64 = roots.clone().sum();
        if sum == 0.0 {
            return Self::default();
        }
        // That is what `across_k_tiles` would be if each row had the same cosine in all K tiles.
        let most = sum * sum - excesses.iter().sum::<f64>();
        Self {
            roots: roots.map(|root| root as f32).collect(),
            coherence: (across_k_tiles / most.max(f64::MIN_POSITIVE)).clamp(0.0, 1.0),
        }
    }

    /// The K tiles whose variances [`Terms`] needs: all of them, or none if no rows are correlated.
    #[inline(always)]
    pub fn k_tiles(&self) -> usize {
        self.roots.len()
    }

    #[inline(always)]
    pub fn terms(&self) -> Terms<'_> {
        Terms {
            correlation: self,
            variance: 0.0,
            together: 0.0,
            apart: 0.0,
        }
    }
}

/// Sums over the K tiles of one error. With `v` a K tile's variance and `L` its excess, they are those of `v`,
/// `v·√L` and `v²·L`.
pub struct Terms<'a> {
    correlation: &'a RowCorrelation,
    variance: f64,
    together: f64,
    apart: f64,
}

impl Terms<'_> {
    /// `variance` may be in any unit that all K tiles share.
    #[inline(always)]
    pub fn add(&mut self, k_tile: usize, variance: f64) {
        let alike = variance * f64::from(self.correlation.roots[k_tile]);
        self.variance += variance;
        self.together += alike;
        self.apart += alike * alike;
    }

    /// `h · (Σ v·√L)² + (1 − h) · Σ v²·L`, with `Σ v = 1`: what correlation adds to `1/n`.
    #[inline(always)]
    pub fn concentration(&self) -> f32 {
        if self.together == 0.0 {
            return 0.0;
        }
        let coherence = self.correlation.coherence;
        let squares = coherence * self.together.powi(2) + (1.0 - coherence) * self.apart;
        (squares / self.variance.powi(2)) as f32
    }
}
