//! The function of a layer in plain f64. It shares no code with the kernels.

use crate::base::Precision;
use crate::moe::Activation;

/// A row-major matrix `[outputs, inputs]`, and its bias if that is not empty.
#[derive(Clone, Default)]
pub struct Dense {
    pub weights: Vec<f32>,
    pub bias: Vec<f32>,
}

impl Dense {
    pub fn new(weights: Vec<f32>) -> Self {
        Self {
            weights,
            bias: Vec::new(),
        }
    }

    pub fn times(&self, input: &[f64]) -> Vec<f64> {
        let dot = |row: &[f32]| {
            row.iter()
                .zip(input)
                .map(|(&weight, value)| f64::from(weight) * value)
                .sum::<f64>()
        };
        let bias = |row: usize| f64::from(*self.bias.get(row).unwrap_or(&0.0));
        self.weights
            .chunks(input.len())
            .enumerate()
            .map(|(index, row)| dot(row) + bias(index))
            .collect()
    }
}

/// One expert, given gate, up and down.
pub fn expert([gate, up, down]: [&Dense; 3], activation: Activation, input: &[f64]) -> Vec<f64> {
    down.times(
        &gate
            .times(input)
            .into_iter()
            .zip(up.times(input))
            .map(|(a, u)| activate(activation, a, u))
            .collect::<Vec<_>>(),
    )
}

/// Routed experts. `run` takes an id and a token.
pub fn mixture(
    hidden: &[f32],
    width: usize,
    ids: &[i32],
    weights: &[f32],
    run: impl Fn(usize, &[f64]) -> Vec<f64>,
) -> Vec<f64> {
    let top_k = ids.len() / (hidden.len() / width).max(1);
    let mut output = vec![0.0; hidden.len()];
    for (pair, (&id, &weight)) in ids
        .iter()
        .zip(weights)
        .enumerate()
        .filter(|(_, (id, _))| **id >= 0)
    {
        let start = pair / top_k * width;
        let result = run(id as usize, &wide(&hidden[start..start + width]));
        output[start..]
            .iter_mut()
            .zip(result)
            .for_each(|(sum, value)| *sum += f64::from(weight) * value);
    }
    output
}

pub fn wide(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// By the series `Φ(x) = 1/2 + φ(x)·(x + x³/3 + x⁵/15 + ...)`.
fn normal_cdf(x: f64) -> f64 {
    let x = x.clamp(-8.0, 8.0);
    let terms = (0..200).scan(x, |term, n| {
        Some(std::mem::replace(
            term,
            *term * x * x / f64::from(2 * n + 3),
        ))
    });
    if x == -8.0 {
        0.0
    } else {
        0.5 + terms.sum::<f64>() * (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt()
    }
}

pub fn activate(activation: Activation, a: f64, u: f64) -> f64 {
    let a = a.clamp(-1e100, f64::INFINITY);
    let below = |value: f64, limit: f32| value.clamp(f64::NEG_INFINITY, limit.into());
    let within = |limit: f32| u.clamp((-limit).into(), limit.into());
    let soft = |value: f64, limit: f32| f64::from(limit) * (value / f64::from(limit)).tanh();
    match activation {
        Activation::Silu => a * sigmoid(a) * u,
        Activation::ClampedSwiglu { limit } => {
            below(a, limit) * sigmoid(below(a, limit)) * within(limit)
        }
        Activation::SwigluOai { alpha, limit } => {
            below(a, limit) * sigmoid(f64::from(alpha) * below(a, limit)) * (within(limit) + 1.0)
        }
        Activation::SwigluStep { limit } => below(a * sigmoid(a), limit) * within(limit),
        Activation::Gelu => a * normal_cdf(a) * u,
        Activation::GeluTanh => {
            a / 2.0
                * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (a + 0.044715 * a.powi(3))).tanh())
                * u
        }
        Activation::Relu2NoMul => u.clamp(0.0, f64::INFINITY).powi(2),
        Activation::ReluNoMul => u.clamp(0.0, f64::INFINITY),
        Activation::Relu => a.clamp(0.0, f64::INFINITY) * u,
        Activation::SiluNoMul => activate(Activation::Silu, u, 1.0),
        Activation::GeluTanhNoMul => activate(Activation::GeluTanh, u, 1.0),
        Activation::Situ { beta, linear_beta } if linear_beta.is_infinite() => {
            soft(a, beta) * sigmoid(a) * u
        }
        Activation::Situ { beta, linear_beta } => soft(a, beta) * sigmoid(a) * soft(u, linear_beta),
    }
}

/// Relative L2 errors of a whole output and of its worst token. NaN counts as infinite.
#[derive(Clone, Copy, Debug)]
pub struct Errors {
    pub whole: f64,
    pub worst: f64,
}

impl Errors {
    pub fn of(found: &[f32], expected: &[f64], width: usize) -> Self {
        assert_eq!(found.len(), expected.len());
        let ratio = |found: &[f32], expected: &[f64]| {
            let gap: f64 = found
                .iter()
                .zip(expected)
                .map(|(&found, expected)| (f64::from(found) - expected).powi(2))
                .sum();
            let ratio = if gap == 0.0 {
                0.0
            } else {
                (gap / expected.iter().map(|value| value * value).sum::<f64>()).sqrt()
            };
            if ratio.is_nan() { f64::INFINITY } else { ratio }
        };
        let tokens = found.chunks(width).zip(expected.chunks(width));
        Self {
            whole: ratio(found, expected),
            worst: tokens
                .map(|(found, expected)| ratio(found, expected))
                .fold(0.0, f64::max),
        }
    }

    pub fn within(self, precision: Precision) -> Result<Self, String> {
        let (whole, worst) = precision.budget();
        if self.whole <= whole && self.worst <= worst {
            Ok(self)
        } else {
            Err(format!("{self} is over the {precision} budget"))
        }
    }
}

impl std::fmt::Display for Errors {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "error {:.1e}, worst token {:.1e}",
            self.whole, self.worst
        )
    }
}
