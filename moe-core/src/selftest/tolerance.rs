//! How far a kernel's product may lie from the reference, given what its method rounds.
//!
//! Rounding to a step `d` errs uniformly, with a variance of `d² / 12`, and the errors of different
//! columns are independent. That gives each output a standard deviation. None may be off by more
//! than [`MOST_DEVIATIONS`] of them, and their root mean square may not pass one.
//!
//! The steps are stated here anew, so that a kernel that starts to round more is caught.

use super::reference::Dense;
use crate::simd::Method;

const MOST_DEVIATIONS: f64 = 6.0;
/// The steps of bf16 and f32, as a share of the value, at most.
const BF16_STEP: f64 = 1.0 / (1 << 7) as f64;
const F32_STEP: f64 = 1.0 / (1 << 23) as f64;
/// The value of the channels that are to be taken out as outliers, and so multiplied exactly.
pub const OUTLIER: f32 = 300.0;

/// What a kernel rounds.
#[derive(Clone, Copy)]
pub struct Rounding {
    pub method: Method,
    /// Whether the scale of bytes must hold the sum of each pair.
    pub is_in_pairs: bool,
    /// Whether groups have a minimum, which i16 may round apart.
    pub has_minimum: bool,
}

/// The largest magnitude and the L2 norm of a row or a token.
#[derive(Clone, Copy)]
struct Size {
    peak: f64,
    /// The largest magnitude of a value, or of the sum of an even one and the next.
    peak_of_pairs: f64,
    /// The L2 norm of the sums of groups: of 16 or of 32, whichever gives more.
    norm_of_groups: f64,
    norm: f64,
}

impl Size {
    fn of(values: &[f32]) -> Self {
        let rounded = values.iter().filter(|value| value.abs() != OUTLIER);
        let sizes = rounded.map(|value| f64::from(value.abs()));
        let peak = sizes.clone().fold(0.0, f64::max);
        let size_of_sum = |run: &[f32]| {
            let rounded = run.iter().filter(|value| value.abs() != OUTLIER);
            f64::from(rounded.sum::<f32>().abs())
        };
        let of_groups = |group| values.chunks(group).map(size_of_sum).fold(0.0, f64::hypot);
        Self {
            peak,
            norm_of_groups: of_groups(16).max(of_groups(32)),
            peak_of_pairs: values.chunks(2).map(size_of_sum).fold(peak, f64::max),
            norm: sizes.map(|size| size * size).sum::<f64>().sqrt(),
        }
    }

    /// The step of i16 that are limited by their norm, and whose peak can be `largest`.
    fn i16_step(self, largest: f64) -> f64 {
        f64::max(self.norm / 46_000.0, self.peak / largest)
    }
}

struct Output {
    value: f64,
    /// The share of `value` that a quick decoder leaves out, and the same where it meets outliers.
    dropped: f64,
    dropped_by_outliers: f64,
    /// What a relative error in each term is multiplied by: the L2 norm of the terms, and some of
    /// their sum too, since equal weights round alike.
    spread: f64,
}

impl Output {
    fn value_by(&self, method: Method) -> f64 {
        match method {
            Method::F32 => self.value,
            // These methods take no outliers apart.
            Method::F32Prescaled | Method::Bf16 | Method::AmxBf16 => {
                self.value - self.dropped - self.dropped_by_outliers
            }
            _ => self.value - self.dropped,
        }
    }
}

/// The products of some tokens with a matrix.
pub struct Expected {
    columns: usize,
    rows: Vec<Size>,
    tokens: Vec<Size>,
    /// `[token][row]`.
    outputs: Vec<Output>,
}

impl Expected {
    /// Multiplies in f64. For `dropped`, see [`Sample`](super::sample::Sample).
    pub fn new(matrix: &Dense, dropped: &[usize], columns: usize, tokens: &[f32]) -> Self {
        let mut outputs = Vec::new();
        for token in tokens.chunks(columns) {
            for row in matrix.weights.chunks(columns) {
                let terms = row
                    .iter()
                    .zip(token)
                    .map(|(&weight, &value)| f64::from(weight) * f64::from(value));
                let (value, squares) = terms.fold((0.0, 0.0), |(sum, squares), term| {
                    (sum + term, squares + term * term)
                });
                outputs.push(Output {
                    value,
                    dropped: 0.0,
                    dropped_by_outliers: 0.0,
                    spread: f64::sqrt(squares + value * value / 4.0),
                });
            }
            let first_row = outputs.len() - matrix.weights.len() / columns;
            for &at in dropped {
                let term = f64::from(matrix.weights[at]) * f64::from(token[at % columns]);
                let output = &mut outputs[first_row + at / columns];
                match token[at % columns].abs() == OUTLIER {
                    true => output.dropped_by_outliers += term,
                    false => output.dropped += term,
                }
            }
        }
        Self {
            columns,
            rows: matrix.weights.chunks(columns).map(Size::of).collect(),
            tokens: tokens.chunks(columns).map(Size::of).collect(),
            outputs,
        }
    }

    fn deviation(&self, rounding: Rounding, row: Size, token: Size, spread: f64) -> f64 {
        // Each of the additions rounds a partial sum, which is about twice the spread at most.
        let of_sums = 2.0 * spread * F32_STEP * (self.columns as f64).sqrt();
        let peak = match rounding.is_in_pairs {
            true => token.peak_of_pairs,
            false => token.peak,
        };
        let (of_weights, of_activations) = match rounding.method {
            Method::F32 | Method::F32Prescaled => (0.0, 0.0),
            Method::Bf16 => (0.0, spread * BF16_STEP),
            Method::AmxBf16 => (spread * BF16_STEP, spread * BF16_STEP),
            Method::I8 | Method::I8Slab | Method::AmxI8 => (0.0, row.norm * peak / 127.0),
            Method::AmxI8Rounded => {
                // The step follows from the largest weight that a row's scales allow, which it need not have. Equal
                // codes round alike, so a group's errors add up where its values have one sign.
                let step = 1.5 * row.peak / 127.0;
                (
                    step * token.norm.hypot(token.norm_of_groups),
                    row.norm * peak / 127.0,
                )
            }
            Method::I8x2 => (0.0, row.norm * peak / (84.0 * 128.0)),
            Method::I16 => {
                // A 4-bit code fills only half of an i16, and a row need not have the largest code.
                let step = row.i16_step(8192.0);
                // A group's factor is rounded too, by half a step at the peak.
                let of_factors = spread * step / row.peak.max(f64::MIN_POSITIVE);
                // All weights of a group have the same error in their minimum.
                let of_minimums = if rounding.has_minimum {
                    step * token.norm_of_groups
                } else {
                    0.0
                };
                (
                    f64::hypot(step * token.norm, of_factors).hypot(of_minimums),
                    row.norm * token.i16_step(32_000.0),
                )
            }
        };
        let steps = [of_sums, of_weights, of_activations];
        (steps.iter().map(|step| step * step).sum::<f64>() / 12.0).sqrt()
    }

    /// Checks the outputs of some tokens, from `first_token` on.
    pub fn check(
        &self,
        rounding: Rounding,
        first_token: usize,
        found: &[f32],
    ) -> Result<(), String> {
        let mut squares = 0.0;
        for (index, &found) in (first_token * self.rows.len()..).zip(found) {
            let token = index / self.rows.len();
            let row = index % self.rows.len();
            let value = self.outputs[index].value_by(rounding.method);
            let spread = self.outputs[index].spread;
            let deviation = self.deviation(rounding, self.rows[row], self.tokens[token], spread);
            let deviations = (f64::from(found) - value).abs() / deviation.max(f64::MIN_POSITIVE);
            if deviations > MOST_DEVIATIONS || found.is_nan() {
                return Err(format!(
                    "token {token}, row {row}: expected {value:e} ± {deviation:.1e}, found {found:e}"
                ));
            }
            squares += deviations * deviations;
        }
        let typical = (squares / found.len() as f64).sqrt();
        // The root mean square of few errors is uncertain itself.
        if typical > 1.0 + MOST_DEVIATIONS / (2.0 * found.len() as f64).sqrt() {
            return Err(format!(
                "the errors are {typical:.2} times what rounding explains"
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::selftest::Rng;

    #[test]
    fn a_coarser_method_or_one_wrong_output_is_caught() {
        let mut rng = Rng(1);
        let matrix = Dense::new(rng.normals(40 * 512));
        let tokens = rng.normals(8 * 512);
        let expected = Expected::new(&matrix, &[], 512, &tokens);
        let products = |round: fn(f32) -> f32| -> Vec<f32> {
            let rounded: Vec<f64> = tokens.iter().map(|&value| round(value).into()).collect();
            rounded
                .chunks(512)
                .flat_map(|token| matrix.times(token))
                .map(|value| value as f32)
                .collect()
        };
        let plain = |method| Rounding {
            method,
            is_in_pairs: false,
            has_minimum: false,
        };
        let in_bf16 = products(|value| half::bf16::from_f32(value).into());
        assert_eq!(expected.check(plain(Method::Bf16), 0, &in_bf16), Ok(()));
        for method in [Method::F32, Method::I16, Method::I8x2] {
            assert!(expected.check(plain(method), 0, &in_bf16).is_err());
        }
        let mut exact = products(|value| value);
        assert_eq!(expected.check(plain(Method::F32), 0, &exact), Ok(()));
        exact[77] += 1e-3;
        assert!(expected.check(plain(Method::F32), 0, &exact).is_err());
    }
}
