//! How much a kernel's rounding changes one token's product with one matrix.
//!
//! In the symbols of `docs/accuracy.md`, the error of output `i` has the standard deviation
//!
//! ```text
//! σ[i] = Nr · r[i] + Nq · q[i] + P · z[i]
//!
//! Nr = √(ρ² + (E · m · Am)²) + u · P          from rounding the token, and any weights to bf16
//! Nq = κ · ‖x‖ + |Σ x| · (√6 / b) · As        from rounding the weights to i16
//! ```
//!
//! Lower-case vectors, `m`, `Am` and `As` belong to the matrix, and are in its [`WeightStats`]. The token's peak `P`
//! and the sum `E` of its rounding errors are in its [`Head`]. `ρ` and `u` follow from the method, and `κ` and `b` from
//! the format.

use super::WeightStats;
use crate::matmul::KernelTable;
use crate::matmul::encoding::{Encoding, Head};
use crate::simd::math::power_of_two;
use crate::simd::{Isa, LANES, LINE, Method, Simd, dispatch};
use bytemuck::{Pod, Zeroable};

/// `1 / √12`: the deviation of the uniform error from rounding to whole numbers.
const UNIT_ROUNDING: f32 = 0.288_675_14;
/// `1 / √6`: both a weight and its group's factor are rounded to make an i16, which gives √2 times as much.
pub(super) const OF_I16_WEIGHTS: f32 = UNIT_ROUNDING * std::f32::consts::SQRT_2;
/// `κ = √17` for a format with minimums, where others have 1. A minimum may be rounded apart. Its error is then the
/// same in up to 32 weights, so at worst it has 16 times the variance of the other two errors together.
const OF_I16_MINIMUMS: f32 = 4.13;
/// The relative error of rounding to bf16, as the root mean square over an octave of values.
const OF_BF16: f32 = 1.66e-3;
/// `u` for most methods. They rescale or flush, so terms that are this much smaller than the peak can underflow.
const UNDERFLOW: f32 = power_of_two(-32);
/// `u` for the byte kernels. They add an offset to the codes and take its product off again in f32, which rounds even
/// where the weights are zero.
const OF_OFFSETS: f32 = power_of_two(-20);
/// The least `Nr` of a token that is not zero.
const LEAST_NOISE: f32 = power_of_two(-100);
/// This is added to whatever is squared. Subnormal squares would be slow, and lost ones wrong.
pub const LEAST_SQUARED: f32 = power_of_two(-60);

/// Some rows of a [`WeightStats`].
#[derive(Clone, Copy)]
pub struct RowStats<'a> {
    pub(super) norms: &'a [[f32; LANES]],
    pub(super) i16_errors: &'a [[f32; LANES]],
    pub(super) dropped: &'a [[f32; LANES]],
}

/// The factors of `σ` that belong to one token.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Noise {
    /// `Nr`.
    pub(super) per_row_norm: f32,
    /// `Nq`.
    pub(super) per_i16_error: f32,
    /// `P`: however the dropped weights lie, none meets more than the token's peak.
    pub(super) per_dropped: f32,
    /// `μ`: the share of the output itself that is in error. See [`Head::magnitude_error`].
    pub(super) per_output: f32,
    /// What [correlated rows](super::correlation::Terms::concentration) add to `1/n`.
    pub(super) concentration: f32,
    /// The part of `ρ` that comes from rounding the token's values to bf16.
    pub(super) of_bf16_inputs: f32,
}

impl Noise {
    /// The noise in products that have been multiplied by `factor`.
    #[inline(always)]
    pub fn times(self, factor: f32) -> Self {
        Self {
            per_row_norm: self.per_row_norm * factor.abs(),
            per_i16_error: self.per_i16_error * factor.abs(),
            per_dropped: self.per_dropped * factor.abs(),
            ..self
        }
    }

    /// This noise in a product whose inputs came from an `earlier` one. It inherits that one's `μ` and concentration.
    pub fn after(self, earlier: Self) -> Self {
        Self {
            per_output: self.per_output + earlier.per_output,
            concentration: self.concentration.max(earlier.concentration),
            ..self
        }
    }

    /// `σ` for the 16 rows at `index` of `rows`.
    #[inline(always)]
    pub fn deviations<S: Simd>(&self, s: S, rows: &RowStats, index: usize) -> S::V {
        let mut sum = s.mul(s.load(&rows.norms[index]), s.splat(self.per_row_norm));
        // Most methods have no use for these, and they need not come from memory then.
        if self.per_i16_error != 0.0 {
            let errors = s.load(&rows.i16_errors[index]);
            sum = s.mul_add(errors, s.splat(self.per_i16_error), sum);
        }
        if let Some(dropped) = rows.dropped.get(index) {
            sum = s.mul_add(s.load(dropped), s.splat(self.per_dropped), sum);
        }
        sum
    }
}

/// Works out the [`Noise`] of each encoded token, for any method but [`Method::F32`].
pub struct MeasureNoise<'a> {
    pub method: Method,
    pub encoding: Encoding,
    pub table: &'a KernelTable,
    pub k_tiles: usize,
    pub stats: &'a WeightStats,
    pub encoded_tokens: &'a [&'a [u8]],
    pub out: &'a mut [Noise],
}

impl MeasureNoise<'_> {
    pub fn run(self, isa: Isa) {
        dispatch!(isa, |s| {
            for (index, encoded) in self.encoded_tokens.iter().enumerate() {
                self.out[index] = self.of(s, encoded);
            }
        })
    }

    #[inline(always)]
    fn of<S: Simd>(&self, s: S, encoded: &[u8]) -> Noise {
        let head = Head::of(encoded);
        if head.peak == 0.0 {
            return Noise::default();
        }
        let stats = self.stats;
        // Where AMX multiplies a second time by the residuals, the token's rounding has no effect.
        let is_restored =
            self.method == Method::AmxBf16 && head.restores_residuals(self.table.fits_bf16);
        let [rho, of_bf16_inputs] = self.rounding(s, &head, encoded, is_restored);

        // `E · m · Am`: the mean of the token's errors meets the mean of each row. The rest of the errors, `ρ`, meets
        // the rest of the row. That product has either sign whatever the first is, so the two add as variances.
        let error_sum = if is_restored { 0.0 } else { head.error_sum };
        let of_means = error_sum * stats.relative_mean * stats.mean_amplification;
        let u = match self.method {
            Method::I8 | Method::I8Slab | Method::I8x2 => OF_OFFSETS,
            _ => UNDERFLOW,
        };

        let kappa = if self.table.has_minimum {
            OF_I16_MINIMUMS
        } else {
            1.0
        };
        // `|Σ x| · √6 / b`: ties round up, so all weights have the same bias, which meets the sum of the values.
        let of_ties = head.i16_sum * self.table.i16_bias / OF_I16_WEIGHTS;
        Noise {
            per_row_norm: rho.hypot(of_means) + head.peak * u + LEAST_NOISE,
            per_i16_error: kappa * head.i16_norm + of_ties * stats.shared_amplification,
            per_dropped: head.peak,
            per_output: head.magnitude_error,
            concentration: self.concentration(s, &head, encoded),
            of_bf16_inputs,
        }
    }

    /// `ρ`, the deviation from independent rounding errors in a row of norm 1, and its part from a token in bf16.
    #[inline(always)]
    fn rounding<S: Simd>(&self, s: S, head: &Head, encoded: &[u8], is_restored: bool) -> [f32; 2] {
        match self.method {
            Method::F32 | Method::F32Prescaled => [0.0; 2],
            // `d · ‖t‖ / √12`, with one quantization step `d` for the whole token.
            Method::I16 => [head.scale * UNIT_ROUNDING * self.stats.all_k_tiles, 0.0],
            // `‖d · t‖ / √12`, with a step for each K tile.
            Method::I8 | Method::I8Slab | Method::I8x2 | Method::AmxI8 => {
                let d = self.encoding.k_tile_scales(encoded, self.k_tiles);
                let t = self.stats.k_tiles.as_chunks().0;
                [
                    head.scale * UNIT_ROUNDING * weighted_norm(s, d, 1.0, t),
                    0.0,
                ]
            }
            Method::AmxI8Rounded => unreachable!("it is never chosen where errors are estimated"),
            // `√(‖e · c‖² + (1.66e-3 · ‖x · c‖)²)`, with the token's actual errors `e`.
            Method::Bf16 | Method::AmxBf16 => {
                let [of_inputs, of_weights] = self.of_bf16(s, head, encoded, is_restored);
                let both = (of_inputs * of_inputs + of_weights * of_weights).sqrt();
                [head.peak * both, head.peak * of_inputs]
            }
        }
    }

    /// What correlated rows add to `1/n`, given how the token's rounding errors are spread over the K tiles.
    #[inline(always)]
    fn concentration<S: Simd>(&self, s: S, head: &Head, encoded: &[u8]) -> f32 {
        let stats = self.stats;
        let scales = self
            .encoding
            .k_tile_scales(encoded, self.k_tiles)
            .as_flattened();
        let mut terms = stats.correlation.terms();
        for k_tile in 0..stats.correlation.k_tiles() {
            let deviation = match self.encoding {
                Encoding::Bf16 => {
                    let values = &encoded[LINE..].as_chunks().0[2 * k_tile..][..2];
                    let columns = &stats.columns.as_chunks().0[2 * k_tile..][..2];
                    weighted_bf16_norm(s, values, 1.0 / head.peak.max(f32::MIN_POSITIVE), columns)
                }
                // Only bytes have a scale for each K tile.
                _ => stats.k_tiles[k_tile] * scales.get(k_tile).unwrap_or(&1.0),
            };
            terms.add(k_tile, f64::from(deviation).powi(2));
        }
        terms.concentration()
    }

    /// In bf16 an error follows its own value, so each column counts apart. Gives the deviations from the
    /// token's rounding and from the weights', over the token's peak.
    #[inline(always)]
    fn of_bf16<S: Simd>(&self, s: S, head: &Head, encoded: &[u8], is_restored: bool) -> [f32; 2] {
        let columns = self.stats.columns.as_chunks().0;
        let (nearest, rest) = encoded[LINE..].as_chunks().0.split_at(columns.len());
        let unit = 1.0 / head.peak.max(f32::MIN_POSITIVE);
        let mut of_activations = 0.0;
        if head.is_rounded != 0 && !is_restored {
            of_activations = weighted_bf16_norm(s, &rest[..columns.len()], unit, columns);
        }
        let mut of_weights = 0.0;
        if !self.table.fits_bf16 {
            of_weights = OF_BF16 * weighted_bf16_norm(s, nearest, unit, columns);
        }
        [of_activations, of_weights]
    }
}

/// `sum + (a·b)²`.
#[inline(always)]
pub fn add_square<S: Simd>(s: S, sum: S::V, a: S::V, b: S::V) -> S::V {
    let size = s.mul_add(a, b, s.splat(LEAST_SQUARED));
    s.mul_add(size, size, sum)
}

/// The L2 norm of `values · factor · weights`.
#[inline(always)]
pub fn weighted_norm<S: Simd>(
    s: S,
    values: &[[f32; LANES]],
    factor: f32,
    weights: &[[f32; LANES]],
) -> f32 {
    let mut sum = s.zero();
    for (values, weights) in values.iter().zip(weights) {
        let weights = s.mul(s.load(weights), s.splat(factor));
        sum = add_square(s, sum, s.load(values), weights);
    }
    s.total(sum).sqrt()
}

/// [`weighted_norm`] of bf16 values, a K tile at a time.
#[inline(always)]
fn weighted_bf16_norm<S: Simd>(
    s: S,
    values: &[[u8; 2 * LANES]],
    factor: f32,
    weights: &[[f32; LANES]],
) -> f32 {
    // Two sums do not wait on each other.
    let mut sums = [s.zero(); 2];
    let weights = weights.as_chunks::<2>().0;
    for (values, weights) in values.as_chunks::<2>().0.iter().zip(weights) {
        for half in 0..2 {
            let values = s.mul(s.widen_bf16(&values[half]), s.splat(factor));
            sums[half] = add_square(s, sums[half], values, s.load(&weights[half]));
        }
    }
    s.total(s.add(sums[0], sums[1])).sqrt()
}
