//! How far the rows of a matrix are multiples of one another.
//!
//! Errors in the inputs then move all outputs one way. That leaves the expected squared error as it is, but
//! makes it a single term, which strays much further from its mean than many would. So likeness widens an
//! estimate's margin, by the share of the error that falls on the steps where rows are alike.
//!
//! Each step is looked at alone, since loud inputs can make any one decide the error. Steps whose rows are
//! alike in unrelated ways still make a term each, as do those of a K-quant with large minimums.

use crate::simd::{LANES, Simd};

/// Each row is compared with the one so many lanes away, which is the cheapest to reach.
const PARTNER: usize = LANES / 2;
/// Trained rows are a little alike, and few pairs of any rows may seem so. The estimate's own slack covers
/// that much.
const USUAL: f64 = 1.0 / 16.0;

/// The products of a panel's rows with their partners, in one column.
#[inline(always)]
pub(super) fn add_overlaps<S: Simd>(s: S, sum: S::V, weights: S::V) -> S::V {
    s.mul_add(weights, s.swap(weights, PARTNER), sum)
}

/// The cosines between a panel's rows and their partners, given their [overlaps](add_overlaps) and squared
/// norms in a step. A row of zeros gives zero.
#[inline(always)]
pub(super) fn cosines<S: Simd>(s: S, overlaps: S::V, squares: S::V) -> S::V {
    let norms = s.sqrt(squares);
    let both = s.mul(norms, s.swap(norms, PARTNER));
    s.div(overlaps, s.max(both, s.splat(f32::MIN_POSITIVE)))
}

/// Sums over pairs of rows in one step, lane by lane.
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

    pub fn total(&self) -> Overlap {
        let sum = |lanes: &[f32; LANES]| lanes.iter().copied().map(f64::from).sum();
        Overlap {
            actual: sum(&self.actual),
            most: sum(&self.most),
        }
    }
}

/// The ratio of these is the mean squared cosine between partners, in one step.
#[derive(Clone, Copy, Default)]
pub(super) struct Overlap {
    /// The sum of the squared products of rows with their partners.
    actual: f64,
    /// What that would be if each were a multiple of its partner.
    most: f64,
}

impl Overlap {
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

    /// The mean squared cosine beyond the usual, in a step whose columns have these `squares`.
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

/// How alike a matrix's rows are.
#[derive(Clone, Debug, Default)]
pub struct Likeness {
    /// For each step, the root of its [excess](Overlap::excess). It is empty if all are zero.
    roots: Vec<f32>,
    /// From 0, if each step's rows are alike in a way of their own, to 1, if they are so in one way.
    coherence: f64,
}

impl Likeness {
    /// `across_steps` is the mean, over rows, of the sum of the products of their [`cosines`] in any two
    /// different steps.
    pub(super) fn new(excesses: &[f64], across_steps: f64) -> Self {
        let roots = excesses.iter().map(|excess| excess.sqrt());
        let sum: f64 = roots.clone().sum();
        if sum == 0.0 {
            return Self::default();
        }
        // That is what `across_steps` would be if each row had the same cosine in all steps.
        let most = sum * sum - excesses.iter().sum::<f64>();
        Self {
            roots: roots.map(|root| root as f32).collect(),
            coherence: (across_steps / most.max(f64::MIN_POSITIVE)).clamp(0.0, 1.0),
        }
    }

    /// The steps whose variances it needs: all of them, or none if no rows are alike.
    #[inline(always)]
    pub fn steps(&self) -> usize {
        self.roots.len()
    }

    #[inline(always)]
    pub fn terms(&self) -> Terms<'_> {
        Terms {
            likeness: self,
            variance: 0.0,
            together: 0.0,
            apart: 0.0,
        }
    }
}

/// Sums over the steps of one error. With `v` a step's variance and `L` its excess, they are those of `v`,
/// `v·√L` and `v²·L`.
pub struct Terms<'a> {
    likeness: &'a Likeness,
    variance: f64,
    together: f64,
    apart: f64,
}

impl Terms<'_> {
    /// `variance` may be in any unit that all steps share.
    #[inline(always)]
    pub fn add(&mut self, step: usize, variance: f64) {
        let alike = variance * f64::from(self.likeness.roots[step]);
        self.variance += variance;
        self.together += alike;
        self.apart += alike * alike;
    }

    /// One over the number of independent terms that likeness leaves the error: from 0 to 1.
    #[inline(always)]
    pub fn concentration(&self) -> f32 {
        if self.together == 0.0 {
            return 0.0;
        }
        let coherence = self.likeness.coherence;
        let squares = coherence * self.together.powi(2) + (1.0 - coherence) * self.apart;
        (squares / self.variance.powi(2)) as f32
    }
}
