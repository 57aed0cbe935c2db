//! The vector work around the products: the activation and the weighted sum.

use super::Activation;
use crate::simd::math::{normal_cdf, sigmoid, tanh};
use crate::simd::{Routine, Simd};

/// One token's products with some rows of a matrix, and the bias of those rows.
#[derive(Clone, Copy)]
pub(super) struct Products<'a> {
    pub values: &'a [f32],
    pub bias: Option<&'a [f32]>,
}

impl Products<'_> {
    /// `product · factor + bias` for the vector at `index`.
    #[inline(always)]
    fn at<S: Simd>(self, s: S, index: usize, factor: f32) -> S::V {
        let bias = match self.bias {
            Some(bias) => s.load(&bias.as_chunks().0[index]),
            None => s.zero(),
        };
        s.mul_add(
            s.load(&self.values.as_chunks().0[index]),
            s.splat(factor),
            bias,
        )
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
            let product = self.products.at(s, index, 1.0);
            *sum = s.to_floats(s.mul_add(product, s.splat(self.weight), s.load(sum)));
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
            let a = s.min(s.splat(self.limit), self.gate.at(s, index, self.factor));
            let u = clamp(s, self.up.at(s, index, self.factor), self.limit);
            *out = s.to_floats(activate(s, self.activation, a, u));
        }
    }
}

/// The operands of `min` and `max` are ordered so that NaN passes through.
#[inline(always)]
fn clamp<S: Simd>(s: S, value: S::V, limit: f32) -> S::V {
    s.max(s.splat(-limit), s.min(s.splat(limit), value))
}

#[inline(always)]
fn silu<S: Simd>(s: S, a: S::V) -> S::V {
    s.mul(a, sigmoid(s, a))
}

/// `limit · tanh(value / limit)`.
#[inline(always)]
fn soft_clamp<S: Simd>(s: S, value: S::V, limit: f32) -> S::V {
    s.mul(tanh(s, s.mul(value, s.splat(1.0 / limit))), s.splat(limit))
}

#[inline(always)]
fn activate<S: Simd>(s: S, activation: Activation, a: S::V, u: S::V) -> S::V {
    // Minus infinity times a zero gate would be NaN, where the limit is zero.
    let a = s.max(s.splat(f32::MIN), a);
    match activation {
        Activation::Silu => s.mul(silu(s, a), u),
        Activation::ClampedSwiglu { limit } => {
            let gate = silu(s, s.min(s.splat(limit), a));
            s.mul(gate, clamp(s, u, limit))
        }
        Activation::SwigluOai { alpha, limit } => {
            let a = s.min(s.splat(limit), a);
            let gate = s.mul(a, sigmoid(s, s.mul(a, s.splat(alpha))));
            s.mul(gate, s.add(clamp(s, u, limit), s.splat(1.0)))
        }
        Activation::SwigluStep { limit } => {
            let gate = s.min(s.splat(limit), silu(s, a));
            s.mul(gate, clamp(s, u, limit))
        }
        Activation::Gelu => s.mul(s.mul(a, normal_cdf(s, a)), u),
        Activation::GeluTanh => {
            // (1 + tanh z) / 2 = σ(2z), and 2·sqrt(2/π) is the constant below.
            const SLOPE: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
            let factor = s.mul_add(s.mul(a, a), s.splat(0.044_715 * SLOPE), s.splat(SLOPE));
            let gate = s.mul(a, sigmoid(s, s.mul(a, factor)));
            s.mul(gate, u)
        }
        Activation::Relu2NoMul => {
            let positive = s.max(s.zero(), u);
            s.mul(positive, positive)
        }
        Activation::Situ { beta, linear_beta } => {
            let gate = s.mul(soft_clamp(s, a, beta), sigmoid(s, a));
            s.mul(gate, soft_clamp(s, u, linear_beta))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::internal::selftest::reference;
    use crate::simd::{Isa, dispatch};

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
                    let gate_products = Products {
                        values: &gate,
                        bias: None,
                    };
                    let up_products = Products {
                        values: &up,
                        bias: None,
                    };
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
