//! How much a kernel rounds one token's product with one matrix.

use super::Profile;
use crate::matmul::KernelTable;
use crate::matmul::encoding::{Encoding, Head};
use crate::simd::math::power_of_two;
use crate::simd::{LANES, LINE, Method, Routine, Simd};
use bytemuck::{Pod, Zeroable};

/// Rounding to a step of 1 errs uniformly, with this standard deviation: 1 / √12.
const OF_A_STEP: f32 = 0.288_675_14;
/// Both a weight and its group's factor are rounded to make an i16, which gives √2 times as much.
pub(super) const OF_I16_WEIGHTS: f32 = OF_A_STEP * std::f32::consts::SQRT_2;
/// A group's minimum may be rounded apart. Its error is then the same in up to 32 weights, so at worst
/// it has 16 times the variance of the other two together: √17 times as much in all.
const OF_I16_MINIMUMS: f32 = 4.13;
/// The relative error of rounding to bf16, as the root mean square over an octave of values.
const OF_BF16: f32 = 1.66e-3;
/// Rounding methods rescale or flush, so terms that are far smaller than a token's peak can
/// underflow. This share of the peak counts as lost.
const UNDERFLOW: f32 = power_of_two(-32);
/// So does this much of any token that is not zero.
const LEAST_NOISE: f32 = power_of_two(-100);
/// Byte kernels add an offset to the codes, and take its product off again in f32. That rounds by
/// this much of the token's peak, even where the weights are zero.
const OF_OFFSETS: f32 = power_of_two(-20);
/// This is added to whatever is squared. Subnormal squares would be slow, and lost ones wrong.
pub const LEAST_SQUARED: f32 = power_of_two(-60);

/// Some rows of a [`Profile`].
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub(super) norms: &'a [[f32; LANES]],
    pub(super) i16_errors: &'a [[f32; LANES]],
    pub(super) dropped: &'a [[f32; LANES]],
}

/// The standard deviation of an output's error is the sum of these, each times what it names.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Noise {
    pub(super) per_row_norm: f32,
    pub(super) per_i16_error: f32,
    pub(super) per_dropped: f32,
    /// See [`Head::shrinkage`].
    pub(super) per_output: f32,
    /// See [`Terms::concentration`](super::likeness::Terms::concentration).
    pub(super) concentration: f32,
    /// The part of `per_row_norm` that comes from rounding the token's values to bf16.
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

    /// This noise in a product whose inputs have shrunk with those of an `earlier` one, and have errors
    /// that are as concentrated.
    pub fn after(self, earlier: Self) -> Self {
        Self {
            per_output: self.per_output + earlier.per_output,
            concentration: self.concentration.max(earlier.concentration),
            ..self
        }
    }

    /// The deviations of the vector at `index` of `rows`, short of any shrinkage.
    #[inline(always)]
    pub fn deviations<S: Simd>(&self, s: S, rows: &Rows, index: usize) -> S::V {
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

/// Works out the [`Noise`] of each record, for any method but [`Method::F32`].
pub struct MeasureNoise<'a> {
    pub method: Method,
    pub encoding: Encoding,
    pub table: &'a KernelTable,
    pub steps: usize,
    pub profile: &'a Profile,
    pub records: &'a [&'a [u8]],
    pub out: &'a mut [Noise],
}

impl Routine for MeasureNoise<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for (index, record) in self.records.iter().enumerate() {
            self.out[index] = self.of(s, record);
        }
    }
}

impl MeasureNoise<'_> {
    #[inline(always)]
    fn of<S: Simd>(&self, s: S, record: &[u8]) -> Noise {
        let head = Head::of(record);
        if head.peak == 0.0 {
            return Noise::default();
        }
        let (mut of_bf16_inputs, mut is_restored) = (0.0, false);
        let rounding = match self.method {
            Method::F32 | Method::F32Prescaled => 0.0,
            Method::I16 => head.scale * OF_A_STEP * self.profile.all_steps,
            Method::I8 | Method::I8Slab | Method::I8x2 | Method::AmxI8 => {
                let scales = self.encoding.step_scales(record, self.steps);
                let steps = self.profile.steps.as_chunks().0;
                head.scale * OF_A_STEP * weighted_norm(s, scales, 1.0, steps)
            }
            Method::Bf16 | Method::AmxBf16 => {
                is_restored =
                    self.method.uses_tiles() && head.restores_residuals(self.table.fits_bf16);
                let [of_inputs, of_weights] = self.of_bf16(s, &head, record, is_restored);
                of_bf16_inputs = head.peak * of_inputs;
                head.peak * (of_inputs * of_inputs + of_weights * of_weights).sqrt()
            }
        };
        // A bias is the same in every weight, so it meets the sum of the values, in every row alike.
        let of_bias = head.i16_sum * self.table.i16_bias / OF_I16_WEIGHTS;
        let drift = if is_restored { 0.0 } else { head.drift };
        let of_peak = match self.method {
            Method::I8 | Method::I8Slab | Method::I8x2 => OF_OFFSETS,
            _ => UNDERFLOW,
        };
        let of_weights = match self.table.has_minimum {
            true => OF_I16_MINIMUMS * head.i16_norm,
            false => head.i16_norm,
        };
        let of_drift = drift * self.profile.lean * self.profile.weight_of_drift;
        // The errors' mean meets a row's mean, and the rest of them meets the rest of the row. The second
        // product has either sign whatever the first is, so their variances add.
        let of_activations = rounding.hypot(of_drift);
        Noise {
            per_row_norm: of_activations + head.peak * of_peak + LEAST_NOISE,
            per_i16_error: of_weights + of_bias * self.profile.weight_of_shared_errors,
            // However the dropped weights lie, none meets more than the peak.
            per_dropped: head.peak,
            per_output: head.shrinkage,
            concentration: self.concentration(s, &head, record),
            of_bf16_inputs,
        }
    }

    /// Tells the matrix's likeness how the rounding of the activations is spread over the steps.
    #[inline(always)]
    fn concentration<S: Simd>(&self, s: S, head: &Head, record: &[u8]) -> f32 {
        let profile = self.profile;
        let scales = self.encoding.step_scales(record, self.steps).as_flattened();
        let mut terms = profile.likeness.terms();
        for step in 0..profile.likeness.steps() {
            let deviation = match self.encoding {
                Encoding::Bf16 => {
                    let values = &record[LINE..].as_chunks().0[2 * step..][..2];
                    let columns = &profile.columns.as_chunks().0[2 * step..][..2];
                    weighted_bf16_norm(s, values, 1.0 / head.peak.max(f32::MIN_POSITIVE), columns)
                }
                // Only bytes have a scale for each step.
                _ => profile.steps[step] * scales.get(step).unwrap_or(&1.0),
            };
            terms.add(step, f64::from(deviation).powi(2));
        }
        terms.concentration()
    }

    /// In bf16 an error follows its own value, so each column counts apart. Gives the deviations from the
    /// token's rounding and from the weights', over the token's peak.
    #[inline(always)]
    fn of_bf16<S: Simd>(&self, s: S, head: &Head, record: &[u8], is_restored: bool) -> [f32; 2] {
        let columns = self.profile.columns.as_chunks().0;
        let (nearest, rest) = record[LINE..].as_chunks().0.split_at(columns.len());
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

/// [`weighted_norm`] of bf16 values, a step at a time.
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
