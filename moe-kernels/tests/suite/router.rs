//! Top-k and grouped top-k.

use crate::*;
use moe_kernels::selftest::Buffer;
use moe_kernels::testing::{Routing, reference::wide};

const LOGITS: [f32; 8] = [3.0, -3.0, 1.0, 0.5, 0.0, 0.25, -1.0, 2.0];

fn route<T: Float>(rule: Rule, logits: &[T], pairs: usize) -> (Vec<i32>, Vec<f32>) {
    let (mut ids, mut weights) = (vec![-7; pairs], vec![f32::NAN; pairs]);
    rule.build()
        .unwrap()
        .route(logits, &mut ids, &mut weights)
        .unwrap();
    (ids, weights)
}

fn deepseek(bias: &[f32]) -> Rule {
    Rule::new(8, 2)
        .scoring(Scoring::Sigmoid)
        .groups(4, 2)
        .bias(bias)
        .renormalize(true)
        .scale(2.5)
}

#[test]
fn published_vectors_in_every_type() {
    let cases = [
        (Rule::new(8, 2), [0, 7], [0.581460, 0.213907]),
        (
            Rule::new(8, 2).renormalize(true),
            [0, 7],
            [0.731059, 0.268941],
        ),
        (Rule::new(8, 2).groups(4, 2), [0, 7], [0.581460, 0.213907]),
        (deepseek(&[0.0; 8]), [7, 2], [1.366123, 1.133877]),
        (
            deepseek(&[0.0, 0.0, 0.0, 0.0, 0.5, 0.0, 0.0, 0.0]),
            [4, 2],
            [1.015386, 1.484614],
        ),
        (deepseek(&[-2.0; 8]), [7, 2], [1.366123, 1.133877]),
    ];
    for (isa, (rule, ids, weights)) in isas().flat_map(|isa| cases.clone().map(|case| (isa, case)))
    {
        let found = route(rule.clone().isa(isa), &LOGITS, 2);
        assert!(
            found.0 == ids
                && found
                    .1
                    .iter()
                    .zip(weights)
                    .all(|(a, b)| (a - b).abs() < 2e-6),
            "{rule:?}: {found:?}"
        );
        assert_eq!(
            route(rule.clone().isa(isa), &LOGITS.map(bf16::from_f32), 2),
            found
        );
        assert_eq!(route(rule.isa(isa), &LOGITS.map(f16::from_f32), 2), found);
    }
}

#[test]
fn the_rules_of_phi_mistral_ernie_and_gemma() {
    let (near, even) = ([2.0, 1.9, 1.0, 0.98], [3f32, -9.0, 2.0, 2.0]);
    let sparse_mixer = Rule::new(4, 2).scoring(Scoring::SparseMixer);
    let one_group = Rule::new(4, 1).groups(2, 1);
    let both = Rule::new(4, 2).scoring(Scoring::Sigmoid).renormalize(true);
    let cases: [(_, _, &[i32], &[f32]); 7] = [
        (sparse_mixer.clone(), near, &[0, 1], &[1.0, 1.0]),
        // 1 / (1 + exp(-0.1)), and then no rival is near.
        (
            sparse_mixer.clone().jitter(0.05),
            near,
            &[0, 1],
            &[0.524979, 1.0],
        ),
        (sparse_mixer, even, &[0, 2], &[1.0, 0.5]),
        (one_group.clone(), [3.0, -9.0, 2.5, 2.5], &[0], &[0.451862]),
        (
            one_group.sum_best_two(true),
            [3.0, -9.0, 2.5, 2.5],
            &[2],
            &[0.274068],
        ),
        (
            both.clone().least_divisor(4.0),
            [0.0; 4],
            &[0, 1],
            &[0.125; 2],
        ),
        (
            both.expert_scales(&[2.0, -3.0, 1.0, 1.0]),
            [0.0; 4],
            &[0, 1],
            &[1.0, -1.5],
        ),
    ];
    for isa in isas() {
        for (rule, logits, ids, weights) in &cases {
            let found = route(rule.clone().isa(isa), logits, ids.len());
            let is_near = |(a, b): (&f32, &f32)| (a - b).abs() < 2e-6;
            assert!(
                found.0 == *ids && found.1.iter().zip(*weights).all(is_near),
                "{rule:?}: {found:?}"
            );
        }
    }
    assert_refused(Rule::new(4, 2).expert_scales(&[1.0]).build(), &["4", "1"]);
    assert_refused(Rule::new(4, 2).jitter(f32::NAN).build(), &["jitter"]);
}

pub fn matches_sorting(isa: Isa, tokens: usize) {
    let shapes = [
        (160, 8, 3, 6),
        (256, 8, 4, 8),
        (384, 1, 1, 8),
        (512, 1, 1, 10),
        (60, 1, 1, 4),
        (8, 8, 3, 2),
        (896, 32, 20, 40),
    ];
    let small = [1, 2, 4, 8, 15, 17].map(|experts| (experts, 1, 1, experts.min(3)));
    for (experts, groups, kept, top_k) in shapes.into_iter().chain(small) {
        for (scoring, biased) in [
            (Scoring::Softmax, false),
            (Scoring::Sigmoid, true),
            (Scoring::Sigmoid, false),
            (Scoring::SqrtSoftplus, true),
        ] {
            // The logits end at a guard page.
            let mut rng = Rng(experts as u64);
            let mut buffer = Buffer::new(4 * tokens * experts).unwrap();
            buffer.copy_from_slice(bytemuck::cast_slice(&rng.normals(tokens * experts)));
            let (logits, bias): (&[f32], _) = (
                bytemuck::cast_slice(&buffer),
                rng.normals(if biased { experts } else { 0 }),
            );
            let rule = Rule::new(experts, top_k)
                .scoring(scoring)
                .groups(groups, kept)
                .renormalize(biased)
                .scale(1.5)
                .isa(isa);
            let (ids, weights) = route(
                if biased { rule.bias(&bias) } else { rule },
                logits,
                tokens * top_k,
            );
            let sorting = Routing {
                top_k,
                scoring,
                bias,
                groups: [groups, kept],
                renormalize: biased,
                scale: 1.5,
            };
            let expected = logits
                .chunks(experts)
                .flat_map(|token| sorting.route(&wide(token), None));
            for ((&id, &weight), (expected_id, expected)) in ids.iter().zip(&weights).zip(expected)
            {
                assert!(
                    id as usize == expected_id && (f64::from(weight) / expected - 1.0).abs() < 1e-5,
                    "{experts} {scoring:?} {isa}"
                );
            }
        }
    }
}

#[test]
fn any_expert_count_on_every_instruction_set() {
    isas().for_each(|isa| matches_sorting(isa, 20));
}

#[test]
fn seventy_thousand_tokens() {
    let (ids, weights) = route(deepseek(&[0.0; 8]), &LOGITS.repeat(70_000), 140_000);
    assert!(ids == [7, 2].repeat(70_000) && weights == weights[..2].repeat(70_000));
}

#[test]
fn ties_underflow_and_nan() {
    for isa in isas() {
        assert_eq!(
            route(deepseek(&[0.0; 8]).isa(isa), &[-200f32; 8], 2),
            (vec![0, 1], vec![0.0; 2])
        );
        assert_eq!(
            route(Rule::new(256, 8).isa(isa), &[0.0f32, -0.0].repeat(128), 8).0,
            Vec::from_iter(0..8)
        );
        assert_eq!(
            route(
                Rule::new(3, 2).isa(isa),
                &[f32::NAN, f32::NEG_INFINITY, -5.0],
                2
            )
            .0,
            [2, 1]
        );
        let (ids, weights) = route(
            deepseek(&[0.0; 8]).isa(isa),
            &[[f32::NAN; 8], LOGITS].concat(),
            4,
        );
        assert!(ids == [0, 1, 7, 2] && (weights[2] - 1.366123).abs() < 1e-5);
        // The biases are equal in bf16, and the scores vanish beside them in f32.
        let rule = Rule::new(3, 2)
            .scoring(Scoring::Sigmoid)
            .bias(&[12.001, 12.003, 12.002])
            .renormalize(true)
            .isa(isa);
        let (ids, weights) = route(rule, &[-18.0, -18.0, -19.0].map(bf16::from_f32), 2);
        assert!(ids == [1, 2] && (weights[0] - 0.731059).abs() < 1e-5);
        // The scores saturate, but the logits differ.
        assert_eq!(
            route(
                Rule::new(2, 1).scoring(Scoring::Sigmoid).isa(isa),
                &[30f32, 40.0],
                1
            )
            .0,
            [1]
        );
    }
}

#[test]
fn impossible_rules_and_arguments() {
    assert_refused(
        Rule::new(10, 2).groups(4, 2).build(),
        &["divisor of 10", "4"],
    );
    assert_refused(Rule::new(8, 2).groups(0, 0).build(), &["groups"]);
    assert_refused(Rule::new(8, 2).groups(4, 5).build(), &["kept groups", "5"]);
    assert_refused(
        Rule::new(8, 5).groups(4, 2).build(),
        &["experts per token", "1 to 4"],
    );
    assert_refused(Rule::new(8, 2).bias(&[0.0; 7]).build(), &["8 values", "7"]);
    assert_refused(Rule::new(1, 1).bias(&[f32::NAN]).build(), &["bias", "NaN"]);
    let router = Rule::new(8, 2).build().unwrap();
    assert_refused(router.route(&LOGITS[1..], &mut [], &mut []), &["logits"]);
    assert_refused(router.route(&LOGITS, &mut [0], &mut [0.0; 2]), &["ids"]);
    assert_refused(
        router.weigh(&LOGITS, &[0, 8], &mut [0.0; 2]),
        &["0 to 7", "8"],
    );
}
