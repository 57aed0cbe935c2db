//! The activation on vectors, and what it does to the errors of gate and up.

use super::Activation;
use super::vector::Products;
use crate::matmul::{NTileErrors, Noise, RowStats, add_square};
use crate::simd::math::{normal_cdf, sigmoid, tanh};
use crate::simd::{Isa, LANES, Simd, dispatch};

/// Applies the activation to products that are first multiplied by `factor`.
pub(super) struct Activate<'a> {
    pub activation: Activation,
    pub gate: Products<'a>,
    pub up: Products<'a>,
    pub factor: f32,
    /// See `Config::clamp`.
    pub limit: f32,
    /// Whole N tiles.
    pub out: &'a mut [f32],
    /// Where the next token's go. It is only prefetched.
    pub next_out: *const f32,
    /// `None` if the products are exact.
    pub propagate: Option<Propagate<'a>>,
}

/// The inputs for carrying the errors of gate and up through the activation, and on through down.
pub(super) struct Propagate<'a> {
    pub gate_noise: Noise,
    pub gate_rows: RowStats<'a>,
    pub up_noise: Noise,
    pub up_rows: RowStats<'a>,
    /// Times `down_norm`, the norms of the columns of down that these activations meet.
    pub down_inputs: &'a [[f32; LANES]],
    pub down_norm: f32,
    pub out: &'a mut [NTileErrors],
}

impl Activate<'_> {
    pub fn run(self, isa: Isa) {
        dispatch!(isa, |s| {
            // The usual case gets a loop of its own, without the branches.
            let is_plain = self.gate.bias.is_none() && self.up.bias.is_none();
            if is_plain && self.activation == Activation::Silu && self.limit == f32::INFINITY {
                self.apply::<_, true>(s)
            } else {
                self.apply::<_, false>(s)
            }
        })
    }

    #[inline(always)]
    fn apply<S: Simd, const IS_USUAL: bool>(mut self, s: S) {
        if IS_USUAL {
            self.activation = Activation::Silu;
            self.gate.bias = None;
            self.up.bias = None;
        }
        let n_tiles = self.out.as_chunks_mut::<LANES>().0.as_chunks_mut::<2>().0;
        for (n_tile, out) in n_tiles.iter_mut().enumerate() {
            let mut squares = s.zero();
            for panel in 0..2 {
                let index = 2 * n_tile + panel;
                s.prefetch(self.next_out.wrapping_add(index * LANES).cast());
                let mut a = self.gate.at(s, index, self.factor);
                let mut u = self.up.at(s, index, self.factor);
                if !IS_USUAL {
                    a = s.min(s.splat(self.limit), a);
                    u = clamp(s, u, self.limit);
                }
                let activated = activate(s, self.activation, a, u);
                out[panel] = s.to_floats(activated.value);
                if let Some(errors) = &self.propagate {
                    squares = errors.add_squares(s, squares, index, &activated);
                }
            }
            if let Some(errors) = &mut self.propagate {
                errors.out[n_tile] = NTileErrors::new(s, squares);
            }
        }
    }
}

impl Propagate<'_> {
    /// Adds to `sum` the squared errors that the vector at `index` brings to the layer's output.
    #[inline(always)]
    fn add_squares<S: Simd>(&self, s: S, sum: S::V, index: usize, at: &Activated<S::V>) -> S::V {
        let reach = s.mul(s.load(&self.down_inputs[index]), s.splat(self.down_norm));
        let of_gate = self.gate_noise.deviations(s, &self.gate_rows, index);
        let of_up = self.up_noise.deviations(s, &self.up_rows, index);
        // The gate may be off too. Without that, a gate and an up that were both rounded to zero
        // would seem exact.
        let up_slope = s.add(at.up_slope, of_gate);
        let sum = add_square(s, sum, s.mul(of_up, reach), up_slope);
        add_square(s, sum, s.mul(of_gate, reach), at.gate_slope)
    }
}

/// The operands of `min` and `max` are ordered so that NaN passes through.
#[inline(always)]
fn clamp<S: Simd>(s: S, value: S::V, limit: f32) -> S::V {
    s.max(s.splat(-limit), s.min(s.splat(limit), value))
}

/// `limit · tanh(value / limit)`.
#[inline(always)]
fn soft_clamp<S: Simd>(s: S, value: S::V, limit: f32) -> S::V {
    if limit == f32::INFINITY {
        return value;
    }
    s.mul(tanh(s, s.mul(value, s.splat(1.0 / limit))), s.splat(limit))
}

/// An activation, and about how fast it changes with the gate value and with the up value. The
/// slopes leave out every clamp, which only makes them larger.
struct Activated<V> {
    value: V,
    gate_slope: V,
    up_slope: V,
}

/// `a · share`, with its slope, where `share` is the logistic function of something that changes
/// `steepness` times as fast as `a`.
#[inline(always)]
fn gated<S: Simd>(s: S, a: S::V, share: S::V, steepness: S::V) -> [S::V; 2] {
    let value = s.mul(a, share);
    let rest = s.sub(s.splat(1.0), share);
    [value, s.mul_add(s.mul(value, rest), steepness, share)]
}

#[inline(always)]
fn silu<S: Simd>(s: S, a: S::V) -> [S::V; 2] {
    gated(s, a, sigmoid(s, a), s.splat(1.0))
}

#[inline(always)]
fn gelu_tanh<S: Simd>(s: S, a: S::V) -> [S::V; 2] {
    // (1 + tanh z) / 2 = σ(2z), and 2·sqrt(2/π) is the constant below.
    const SLOPE: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    const CUBIC: f32 = 0.044_715 * SLOPE;
    let square = s.mul(a, a);
    let factor = s.mul_add(square, s.splat(CUBIC), s.splat(SLOPE));
    let steepness = s.mul_add(square, s.splat(3.0 * CUBIC), s.splat(SLOPE));
    gated(s, a, sigmoid(s, s.mul(a, factor)), steepness)
}

/// Minus infinity times a zero gate would be NaN, where the limit is zero.
#[inline(always)]
fn finite_below<S: Simd>(s: S, value: S::V) -> S::V {
    s.max(s.splat(f32::MIN), value)
}

/// A function of the up value alone, with its slope.
#[inline(always)]
fn ungated<S: Simd>(s: S, [value, up_slope]: [S::V; 2]) -> Activated<S::V> {
    Activated {
        value,
        gate_slope: s.zero(),
        up_slope,
    }
}

#[inline(always)]
fn activate<S: Simd>(s: S, activation: Activation, a: S::V, u: S::V) -> Activated<S::V> {
    let a = finite_below(s, a);
    let ([gate, slope], up) = match activation {
        Activation::Silu => (silu(s, a), u),
        Activation::ClampedSwiglu { limit } => {
            (silu(s, s.min(s.splat(limit), a)), clamp(s, u, limit))
        }
        Activation::SwigluOai { alpha, limit } => {
            let a = s.min(s.splat(limit), a);
            let share = sigmoid(s, s.mul(a, s.splat(alpha)));
            let up = s.add(clamp(s, u, limit), s.splat(1.0));
            (gated(s, a, share, s.splat(alpha)), up)
        }
        Activation::SwigluStep { limit } => {
            let [gate, slope] = silu(s, a);
            ([s.min(s.splat(limit), gate), slope], clamp(s, u, limit))
        }
        Activation::Gelu => {
            // The logit of the normal distribution is about this steep.
            let steepness = s.mul_add(s.abs(a), s.splat(0.75), s.splat(1.25));
            (gated(s, a, normal_cdf(s, a), steepness), u)
        }
        Activation::GeluTanh => (gelu_tanh(s, a), u),
        // Zero counts as a clamp.
        Activation::Relu => ([s.max(s.zero(), a), s.splat(1.0)], u),
        Activation::SiluNoMul => return ungated(s, silu(s, finite_below(s, u))),
        Activation::GeluTanhNoMul => return ungated(s, gelu_tanh(s, finite_below(s, u))),
        Activation::Relu2NoMul => {
            let positive = s.max(s.zero(), u);
            return ungated(s, [s.mul(positive, positive), s.add(positive, positive)]);
        }
        Activation::ReluNoMul => return ungated(s, [s.max(s.zero(), u), s.splat(1.0)]),
        Activation::Situ { beta, linear_beta } => {
            let gate = gated(s, soft_clamp(s, a, beta), sigmoid(s, a), s.splat(1.0));
            (gate, soft_clamp(s, u, linear_beta))
        }
    };
    Activated {
        value: s.mul(gate, up),
        gate_slope: s.mul(slope, up),
        up_slope: gate,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::selftest::reference;
    use crate::simd::Portable;

    #[test]
    fn slopes_are_those_of_the_f64_functions_and_no_less_under_a_clamp() {
        const DELTA: f64 = 1e-5;
        let s = Portable;
        for (name, activation) in Activation::NAMED {
            // The hard clamps are at 7 and 10.
            let gates = (-120..120).map(|at| f64::from(at) * 0.11);
            for (a, u) in gates.flat_map(|a| [1.5, 8.5, -12.0].map(|u| (a, u))) {
                let exact = |a, u| reference::activate(activation, a, u);
                let found = activate(s, activation, s.splat(a as f32), s.splat(u as f32));
                let value = exact(a, u);
                let slopes = [
                    (found.gate_slope, (exact(a + DELTA, u) - value) / DELTA),
                    (found.up_slope, (exact(a, u + DELTA) - value) / DELTA),
                ];
                for (found, expected) in slopes {
                    let found = f64::from(s.to_floats(found)[0].abs());
                    // Near a zero of the slope, the value itself is the measure.
                    let slack = 0.2 * (expected.abs() + value.abs()) + 1e-7;
                    let excess = found - expected.abs();
                    let is_clamped = match activation {
                        Activation::Situ { .. } | Activation::Relu | Activation::ReluNoMul => true,
                        Activation::ClampedSwiglu { limit }
                        | Activation::SwigluOai { limit, .. }
                        | Activation::SwigluStep { limit } => a.max(u.abs()) > f64::from(limit),
                        _ => false,
                    };
                    let holds = excess.abs() <= slack || is_clamped && excess > 0.0;
                    assert!(holds, "{name}({a}, {u}): {found} for {expected}");
                }
            }
        }
    }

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
                    let activate = Activate {
                        activation,
                        gate: gate_products,
                        up: up_products,
                        factor: 1.0,
                        limit: f32::INFINITY,
                        out: &mut out,
                        next_out: std::ptr::null(),
                        propagate: None,
                    };
                    activate.run(isa);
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
