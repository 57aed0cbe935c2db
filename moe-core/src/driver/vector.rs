//! The vector work around the products: conversions, encoding, the activation and the weighted sum.

use crate::floats::Floats;
use crate::kernel::encode::Encoding;
use crate::simd::math::{normal_cdf, sigmoid, tanh};
use crate::simd::{LANES, Routine, Simd};
use crate::{Activation, Dtype};

/// Converts `from` to f32, and fills the rest of `to`, a whole number of vectors, with zeros.
#[inline(always)]
pub fn widen<S: Simd>(s: S, from: Floats, to: &mut [f32]) {
    if from.dtype == Dtype::F32 {
        let (head, tail) = bytemuck::cast_slice_mut(to).split_at_mut(from.bytes.len());
        head.copy_from_slice(from.bytes);
        return tail.fill(0);
    }
    let (whole, rest) = from.bytes.as_chunks();
    let mut last = [0; 2 * LANES];
    last[..rest.len()].copy_from_slice(rest);
    for (index, to) in to.as_chunks_mut().0.iter_mut().enumerate() {
        let halves = whole.get(index).unwrap_or(if index == whole.len() {
            &last
        } else {
            &[0; 2 * LANES]
        });
        *to = s.to_floats(if from.dtype == Dtype::BF16 {
            s.shl(s.widen_u16(halves), 16)
        } else {
            s.widen_f16(halves)
        });
    }
}

pub(super) struct Widen<'a>(pub Floats<'a>, pub &'a mut [f32]);

impl Routine for Widen<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        widen(s, self.0, self.1)
    }
}

/// Converts floats to a type, into bytes that may have room for fewer of them.
pub(super) struct Narrow<'a>(pub &'a [f32], pub Dtype, pub &'a mut [u8]);

impl Routine for Narrow<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        use half::slice::HalfFloatSliceExt;
        let Self(from, dtype, to) = self;
        let count = to.len() / dtype.size();
        match dtype {
            Dtype::F16 => {
                bytemuck::cast_slice_mut::<_, half::f16>(to).convert_from_f32_slice(&from[..count])
            }
            Dtype::BF16 => {
                for (from, to) in from.as_chunks().0.iter().zip(to.chunks_mut(2 * LANES)) {
                    // Rounding could carry a NaN's payload into its sign.
                    let value = s.load(from);
                    let rounded = s.select_greater_i32(
                        s.abs(value),
                        s.splat(f32::INFINITY),
                        s.splat(f32::NAN),
                        s.round_bf16(value),
                    );
                    let halves = s.narrow_u16(s.shr(rounded, 16));
                    match to.first_chunk_mut() {
                        Some(whole) => *whole = halves,
                        None => to.copy_from_slice(&halves[..to.len()]),
                    }
                }
            }
            _ => to.copy_from_slice(bytemuck::cast_slice(&from[..count])),
        }
    }
}

/// See [`Encoding::encode`].
pub(crate) struct Encode<'a> {
    pub encoding: Encoding,
    pub values: &'a mut [f32],
    pub split: bool,
    pub record: &'a mut [u8],
}

impl Routine for Encode<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        self.encoding
            .encode(s, self.values, self.split, self.record)
    }
}

/// One token's products with some rows of a matrix, and the bias of those rows.
#[derive(Clone, Copy)]
pub(super) struct Products<'a>(pub &'a [f32], pub Option<&'a [f32]>);

impl Products<'_> {
    /// `product · factor + bias` for the vector at `index`.
    #[inline(always)]
    fn at<S: Simd>(self, s: S, index: usize, factor: f32) -> S::V {
        let bias = if let Some(bias) = self.1 {
            s.load(&bias.as_chunks().0[index])
        } else {
            s.zero()
        };
        s.mul_add(s.load(&self.0.as_chunks().0[index]), s.splat(factor), bias)
    }
}

/// `sum += weight · (product + bias)`.
pub(super) struct Accumulate<'a> {
    pub products: Products<'a>,
    pub weight: f32,
    pub sum: &'a mut [f32],
}

impl Routine for Accumulate<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for (index, sum) in self.sum.as_chunks_mut().0.iter_mut().enumerate() {
            *sum = s.to_floats(s.mul_add(
                self.products.at(s, index, 1.0),
                s.splat(self.weight),
                s.load(sum),
            ));
        }
    }
}

/// Applies the activation to products that are first multiplied by `factor`.
pub(super) struct Activate<'a> {
    pub activation: Activation,
    pub gate: Products<'a>,
    pub up: Products<'a>,
    pub factor: f32,
    /// See `Config::clamp`.
    pub limit: f32,
    pub out: &'a mut [f32],
}

impl Routine for Activate<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for (index, out) in self.out.as_chunks_mut().0.iter_mut().enumerate() {
            let a = self.gate.at(s, index, self.factor);
            let u = self.up.at(s, index, self.factor);
            *out = s.to_floats(activate(
                s,
                self.activation,
                s.min(s.splat(self.limit), a),
                clamp(s, u, self.limit),
            ));
        }
    }
}

/// The operands of `min` and `max` are ordered so that NaN passes through.
#[inline(always)]
fn clamp<S: Simd>(s: S, value: S::V, limit: f32) -> S::V {
    s.max(s.splat(-limit), s.min(s.splat(limit), value))
}

#[inline(always)]
fn activate<S: Simd>(s: S, activation: Activation, a: S::V, u: S::V) -> S::V {
    // Minus infinity times a zero gate would be NaN, where the limit is zero.
    let a = s.max(s.splat(f32::MIN), a);
    match activation {
        Activation::Silu => s.mul(s.mul(a, sigmoid(s, a)), u),
        Activation::ClampedSwiglu { limit } => {
            let a = s.min(s.splat(limit), a);
            s.mul(s.mul(a, sigmoid(s, a)), clamp(s, u, limit))
        }
        Activation::SwigluOai { alpha, limit } => {
            let a = s.min(s.splat(limit), a);
            s.mul(
                s.mul(a, sigmoid(s, s.mul(a, s.splat(alpha)))),
                s.add(clamp(s, u, limit), s.splat(1.0)),
            )
        }
        Activation::SwigluStep { limit } => s.mul(
            s.min(s.splat(limit), s.mul(a, sigmoid(s, a))),
            clamp(s, u, limit),
        ),
        Activation::Gelu => s.mul(s.mul(a, normal_cdf(s, a)), u),
        Activation::GeluTanh => {
            // (1 + tanh z) / 2 = σ(2z), and 2·sqrt(2/π) is the constant below.
            const SLOPE: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
            let z = s.mul(
                a,
                s.mul_add(s.mul(a, a), s.splat(0.044_715 * SLOPE), s.splat(SLOPE)),
            );
            s.mul(s.mul(a, sigmoid(s, z)), u)
        }
        Activation::Relu2NoMul => {
            let positive = s.max(s.zero(), u);
            s.mul(positive, positive)
        }
        Activation::Situ { beta, linear_beta } => {
            let gate = s.mul(
                s.mul(tanh(s, s.mul(a, s.splat(1.0 / beta))), s.splat(beta)),
                sigmoid(s, a),
            );
            s.mul(
                gate,
                s.mul(
                    tanh(s, s.mul(u, s.splat(1.0 / linear_beta))),
                    s.splat(linear_beta),
                ),
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Isa, simd::dispatch, testing::reference};

    #[test]
    fn every_activation_matches_f64_on_every_instruction_set() {
        let ends = [f32::NEG_INFINITY, f32::INFINITY, f32::NAN];
        let gate: Vec<f32> = (-1998..=1998)
            .map(|i| i as f32 * 0.050_05)
            .chain(ends)
            .collect();
        for isa in Isa::all().filter(|isa| isa.resolve().is_ok()) {
            for (name, activation) in Activation::NAMED {
                for up in [
                    vec![1.5; gate.len()],
                    vec![-50.0; gate.len()],
                    gate.iter().map(|a| a * 0.7).rev().collect(),
                ] {
                    let mut out = vec![0.0; gate.len()];
                    let gate_products = Products(&gate, None);
                    let up_products = Products(&up, None);
                    dispatch(
                        isa,
                        Activate {
                            activation,
                            gate: gate_products,
                            up: up_products,
                            factor: 1.0,
                            limit: f32::INFINITY,
                            out: &mut out,
                        },
                    );
                    for ((&a, &u), &found) in gate
                        .iter()
                        .zip(&up)
                        .zip(&out)
                        .filter(|((_, u), _)| u.is_finite())
                    {
                        let found = f64::from(found);
                        let expected = reference::activate(activation, a.into(), u.into());
                        let close = (found - expected).abs()
                            <= 4e-6 * expected.abs() + 1e-6 * f64::from(u.abs() + 1.0);
                        let same = found == expected || found.is_nan() && expected.is_nan();
                        assert!(
                            close || same,
                            "{name} on {isa}: ({a}, {u}) gave {found}, not {expected}"
                        );
                    }
                }
            }
        }
    }
}
