//! The error that f32 itself makes where large terms cancel. No kernel can do better, so a search that combines
//! twists at random must know it.

use crate::hard::{self, Gains, Hard, Twist, forcing};
use crate::*;
use moe_kernels::testing::reference::{self, Dense};

/// The largest relative error of rounding to f32.
const UNIT_ROUNDOFF: f64 = f32::EPSILON as f64 / 2.0;

/// For each token, the L2 norm of the error that plain f32 may make. They follow from the operands alone, in f64.
pub struct Floors {
    /// Of the expert's output, before its routing weight.
    pub expert: Vec<f64>,
    /// Of up, as a dense layer.
    pub dense: Vec<f64>,
}

impl Floors {
    /// They excuse no error.
    pub fn zero(tokens: usize) -> Self {
        Self {
            expert: vec![0.0; tokens],
            dense: vec![0.0; tokens],
        }
    }

    pub fn of(fixture: &Fixture, tokens: &[f32]) -> Self {
        let [gate, up, down] = fixture.samples.dense(0);
        let activate = |gate, up| reference::activate(fixture.activation, gate, up);
        let of_token = |token: &[f32]| {
            let token = &reference::wide(token);
            let [gates, ups] = [gate, up].map(|it| it.times(token));
            let [gate_errors, up_errors] = [gate, up].map(|it| summing_errors(it, token));
            let of_unit = |unit: usize| {
                let (gate, up) = (gates[unit], ups[unit]);
                let exact = activate(gate, up);
                let by_gate = activate(gate + gate_errors[unit], up) - exact;
                let by_up = activate(gate, up + up_errors[unit]) - exact;
                (exact, by_gate.hypot(by_up))
            };
            let (units, unit_errors): (Vec<_>, Vec<_>) = (0..ups.len()).map(of_unit).unzip();
            let inherited = norm(term_norms(down, &unit_errors));
            let of_down = norm(summing_errors(down, &units));
            (inherited.hypot(of_down), norm(up_errors))
        };
        let (expert, dense) = tokens.chunks(fixture.samples.hidden).map(of_token).unzip();
        Self { expert, dense }
    }
}

pub fn norm(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().map(|it| it * it).sum::<f64>().sqrt()
}

/// For each output, the norm of the terms that it is the sum of.
fn term_norms(matrix: &Dense, input: &[f64]) -> Vec<f64> {
    let of_row = |row: &[f32]| norm(row.iter().zip(input).map(|(&w, x)| f64::from(w) * x));
    matrix.weights.chunks(input.len()).map(of_row).collect()
}

/// For each output, what adding its `K` terms one by one in f32 may lose.
///
/// With signs at random, a partial sum has on average half of the terms' squared norm. Rounding it errs by about 0.4
/// unit roundoffs, so the deviation of the whole is `0.3·√K` unit roundoffs of that norm. This allows twice as much.
fn summing_errors(matrix: &Dense, input: &[f64]) -> Vec<f64> {
    let share = 0.6 * (input.len() as f64).sqrt() * UNIT_ROUNDOFF;
    Vec::from_iter(term_norms(matrix, input).iter().map(|it| share * it))
}

#[test]
fn floors_excuse_nothing_that_matters_unless_terms_cancel() {
    let loud = Gains::Some(0.1, 1e4);
    for twists in [&[][..], &[Twist::Channels(loud), Twist::Units(loud)]] {
        let hard = Hard::new([1, 2048, 64], 1, twists);
        let fixture = hard.in_form(("f32", 0));
        let floors = Floors::of(&fixture, &hard.tokens);
        let (matrices, token) = (fixture.samples.dense(0), reference::wide(&hard.tokens));
        let output = reference::expert(matrices, fixture.activation, &token);
        assert!(floors.expert[0] < 1e-5 * norm(output));
        assert!(floors.dense[0] < 1e-5 * norm(matrices[1].times(&token)));
    }
}

#[test]
fn where_cancellation_defeats_f32_every_kernel_has_only_the_error_of_f32() {
    // The input's offset is half a million times its signal.
    let drowned = [Twist::Decades(-4), Twist::Offset(49.151226)];
    // The loud twins have the same codes in four bits, so the right output is next to nothing.
    let identical = [
        Twist::Units(Gains::Runs(0.6119948, 4296.1885)),
        Twist::Twins(53.657135),
    ];
    for (form, seed, twists) in [
        (("f32", 0), 0, drowned),
        (("mxfp4", 32), 3779383557044808599, identical),
    ] {
        let hard = Hard::new([7, 256, 128], seed, &twists);
        let fixture = hard.in_form(form);
        let floors = Floors::of(&fixture, &hard.tokens);
        for (placement, kernel) in hard::every_kernel_of(form) {
            hard::check_down_to(&floors, placement, &fixture, &hard.tokens, forcing(kernel))
                .unwrap();
        }
        let portable = (Options::new().isa(Isa::Portable), Precision::Accurate);
        hard::check(&fixture, &hard.tokens, portable).expect_err("f32 alone misses the budget");
    }
}
