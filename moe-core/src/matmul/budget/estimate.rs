//! The error that is to be expected in one token's output, and whether that is within a budget.

use super::noise::{LEAST_SQUARED, add_square};
use super::{Noise, WeightStats};
use crate::simd::{LANES, Simd};
use bytemuck::{Pod, Zeroable};

/// A sum of squared normal errors passes its margin with a chance below `e^-RARITY`, by the bound
/// of Laurent and Massart. The true chance is below 1 in 500, as for three standard deviations.
const RARITY: f64 = 4.5;
/// An output can be far larger than independent terms would make it, if they all point one way.
/// Their errors may then do so too, so it counts as at most this many times as large.
const MOST_COHERENCE: f64 = 2.0;

/// What the errors of one N tile of activations add to the squared error of the output: a bf16 for
/// each four. They are kept by N tile, so that their sum is the same however tasks are cut.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct NTileErrors([u8; LANES]);

impl NTileErrors {
    /// From the sums of the squared errors in each lane of the N tile's two panels.
    #[inline(always)]
    pub fn new<S: Simd>(s: S, squares: S::V) -> Self {
        let by_fours = s.add(squares, s.swap(squares, LANES / 2));
        let narrow = s.narrow_u16(s.shr(by_fours, 16));
        Self(*narrow.first_chunk().expect("half of the lanes"))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        let fours: [u16; LANES / 2] = bytemuck::cast(self.0);
        let mut sum = 0.0;
        for four in fours {
            sum += f32::from_bits(u32::from(four) << 16);
        }
        sum
    }

    /// The errors of two N tiles, from the one at `2 · pair` on. Past the last they are zero.
    #[inline(always)]
    fn load<S: Simd>(s: S, n_tiles: &[Self], pair: usize) -> S::V {
        let both = match n_tiles[2 * pair..] {
            [first, second, ..] => [first, second],
            _ => [n_tiles[2 * pair], Self::zeroed()],
        };
        s.widen_bf16(&bytemuck::cast(both))
    }
}

/// The squared L2 error of an output, as a sum of independent terms. All zeros is no error.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Estimate {
    /// `V`: the sum of the terms' variances.
    variance: f64,
    /// The sum of the squares of those variances, and any [cross terms](Self::with_bf16_rounding). Over `V²` it is
    /// `1/n` for independent terms.
    squared_variances: f64,
    /// What [uneven rows](WeightStats::concentration) and correlated ones add to `1/n`.
    concentration: f64,
    /// The squared norm that the output would have if its own terms were independent.
    signal: f64,
    /// The part of the variance that comes from rounding a last matrix's inputs to bf16.
    of_bf16_inputs: f64,
}

impl Estimate {
    /// The error of the product with a last matrix, where `signal` is as for [`Self::signal`].
    pub fn of_product(stats: &WeightStats, noise: Noise, signal: f64) -> Self {
        let term = |factor: f32, rows: &[f32]| {
            let row = rows.first().copied().unwrap_or(0.0);
            (f64::from(factor) * f64::from(row)).powi(2)
        };
        // The error in magnitude, `μ`, is the same share of all terms, so it grows with them.
        let magnitude_error = MOST_COHERENCE * f64::from(noise.per_output);
        Self {
            variance: term(noise.per_row_norm, &stats.row_norms)
                + term(noise.per_i16_error, &stats.row_i16_errors)
                + term(noise.per_dropped, &stats.row_dropped)
                + magnitude_error.powi(2) * signal,
            squared_variances: 0.0,
            concentration: stats.concentration + f64::from(noise.concentration),
            signal,
            of_bf16_inputs: term(noise.of_bf16_inputs, &stats.row_norms),
        }
    }

    /// The error that a last matrix's inputs have come with.
    #[inline(always)]
    pub fn of_n_tiles<S: Simd>(s: S, stats: &WeightStats, n_tiles: &[NTileErrors]) -> Self {
        let pairs = n_tiles.len().div_ceil(2);
        let mut sum = s.zero();
        for pair in 0..pairs {
            sum = s.add(sum, NTileErrors::load(s, n_tiles, pair));
        }
        let variance = s.total(sum);
        // As shares of their sum, the terms can be squared once more.
        let unit = s.splat(1.0 / variance);
        let mut shares = s.zero();
        for pair in 0..pairs {
            shares = add_square(s, shares, NTileErrors::load(s, n_tiles, pair), unit);
        }
        // An N tile of the inputs is a K tile of the matrix.
        let mut terms = stats.correlation.terms();
        for (k_tile, n_tile) in n_tiles.iter().take(stats.correlation.k_tiles()).enumerate() {
            terms.add(k_tile, n_tile.sum().into());
        }
        Self {
            variance: variance.into(),
            concentration: stats.concentration + f64::from(terms.concentration()),
            squared_variances: f64::from(s.total(shares)) * f64::from(variance).powi(2),
            ..Self::default()
        }
    }

    /// Widens the margin of an error [from these `n_tiles`](Self::of_n_tiles), for `inputs` that are then rounded to bf16.
    ///
    /// An input with a random error `δ` of variance `v` and a known rounding error `e` has the squared error
    /// `δ² + 2·e·δ + e²`. The cross term has a mean of zero, but scatters as if `v²` were larger by `2·e²·v`. A large
    /// input has both a large `e` and a large `v`, so that is often most of the scatter.
    #[inline(always)]
    pub fn with_bf16_rounding<S: Simd>(
        mut self,
        s: S,
        stats: &WeightStats,
        n_tiles: &[NTileErrors],
        inputs: &[[f32; LANES]],
    ) -> Self {
        let (norm, unit) = (s.splat(stats.norm()), s.splat(1.0 / self.variance as f32));
        let (inputs, columns) = (inputs.as_chunks::<2>().0, stats.inputs().as_chunks::<2>().0);
        let mut sum = s.zero();
        for ((&n_tile, inputs), columns) in n_tiles.iter().zip(inputs).zip(columns) {
            let mut squares = s.zero();
            for panel in 0..2 {
                let input = s.load(&inputs[panel]);
                let rounded = s.shl(s.shr(s.round_bf16(input), 16), 16);
                let reach = s.mul(s.load(&columns[panel]), norm);
                squares = add_square(s, squares, s.sub(input, rounded), reach);
            }
            // Lanes that are half a vector apart share a variance, so two copies of the N tile's line up with them.
            let shares = s.mul(NTileErrors::load(s, &[n_tile; 2], 0), unit);
            sum = s.mul_add(squares, shares, sum);
        }
        self.squared_variances += 2.0 * f64::from(s.total(sum)) * self.variance;
        self
    }

    /// The error of `weight` times the output.
    pub fn times(self, weight: f32) -> Self {
        let square = f64::from(weight).powi(2);
        Self {
            variance: self.variance * square,
            squared_variances: self.squared_variances * square * square,
            concentration: self.concentration,
            signal: self.signal * square,
            of_bf16_inputs: self.of_bf16_inputs * square,
        }
    }

    /// The error of the sum of two outputs.
    pub fn plus(self, other: &Self) -> Self {
        Self {
            variance: self.variance + other.variance,
            squared_variances: self.squared_variances + other.squared_variances,
            concentration: self.concentration.max(other.concentration),
            signal: self.signal + other.signal,
            of_bf16_inputs: self.of_bf16_inputs + other.of_bf16_inputs,
        }
    }

    /// Whether the error is no more than the floors that were put under its terms.
    pub(super) fn is_nothing(&self) -> bool {
        self.variance <= f64::from(LEAST_SQUARED).powi(2) * f64::from(1 << 30)
    }

    /// The factor by which the squared error may exceed its mean. It nears 1 as terms get many.
    fn margin(&self) -> f64 {
        margin((self.squared_variances / self.variance.powi(2) + self.concentration).min(1.0))
    }

    /// Whether an output with this sum of `squares` keeps a relative `budget`. NaN does not.
    pub(super) fn is_within(&self, budget: f64, squares: f64) -> bool {
        let size = squares.min(MOST_COHERENCE.powi(2) * self.signal);
        // Many independent terms cannot fall short of their expected size. So whatever share of the output has
        // cancelled lay in very few, whether or not loading saw correlated rows. Bf16 has too little in reserve to
        // overlook that, and that share of its error counts as a single term.
        let cancelled = (1.0 - squares / self.signal).max(0.0);
        let unseen = self.of_bf16_inputs * cancelled * (margin(1.0) - 1.0);
        self.variance == 0.0 || self.variance * self.margin() + unseen <= budget.powi(2) * size
    }
}

/// `1 + 2·√(4.5/n) + 9/n`, where `per_term` is `1/n`.
fn margin(per_term: f64) -> f64 {
    1.0 + 2.0 * (RARITY * per_term).sqrt() + 2.0 * RARITY * per_term
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::selftest::Rng;

    #[test]
    fn normal_errors_seldom_pass_the_margin_and_often_come_near_it() {
        let mut rng = Rng(1);
        for terms in [1, 3, 20, 300] {
            let mut n_tiles = vec![NTileErrors::zeroed(); terms];
            n_tiles
                .iter_mut()
                .for_each(|n_tile| n_tile.0[..2].copy_from_slice(&half::bf16::ONE.to_le_bytes()));
            let estimate =
                Estimate::of_n_tiles(crate::simd::Portable, &WeightStats::default(), &n_tiles);
            let limit = estimate.variance * estimate.margin();
            let draw = |_| (0..terms).map(|_| f64::from(rng.normal()).powi(2)).sum();
            let draws: Vec<f64> = (0..10_000).map(draw).collect();
            let above = |limit: f64| draws.iter().filter(|&&draw| draw > limit).count();
            assert!(above(limit) < 20 && above(limit / 2.0) > 20, "{terms}");
        }
    }

    #[test]
    fn the_margin_covers_a_random_error_and_a_rounding_error_in_the_same_input() {
        let (s, mut rng) = (crate::simd::Portable, Rng(1));
        let stats = WeightStats {
            row_norms: vec![3.0],
            columns: vec![1.0 / 3.0; 4 * LANES],
            ..WeightStats::default()
        };
        let (rounding, deviation) = (0.003, 0.0015);
        for place in 0..4 * LANES {
            let mut inputs = [[0.0; LANES]; 4];
            inputs.as_flattened_mut()[place] = 1.0 + rounding;
            let mut squares = [[0.0; LANES]; 2];
            squares[place / (2 * LANES)][place % LANES] = deviation * deviation;
            let n_tiles = squares.map(|it| NTileErrors::new(s, s.load(&it)));
            let mut estimate = Estimate::of_n_tiles(s, &stats, &n_tiles)
                .with_bf16_rounding(s, &stats, &n_tiles, &inputs);
            estimate.variance += f64::from(rounding * rounding);
            let limit = estimate.variance * estimate.margin();
            let draw = |_| f64::from(rounding + deviation * rng.normal()).powi(2);
            let draws: Vec<f64> = (0..10_000).map(draw).collect();
            let above = |limit: f64| draws.iter().filter(|&&draw| draw > limit).count();
            assert!(above(limit) < 20 && above(limit / 2.0) > 20, "{place}");
        }
    }
}
