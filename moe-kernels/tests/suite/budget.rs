//! The error budget on hard inputs, and what keeping it costs and reports.

use crate::hard::{self, FORMS, Form, Gains, Hard, Twist, check, forcing, kernels_of, stored};
use crate::*;
use moe_kernels::backend::Method;
use moe_kernels::testing::sample::Draw;
use std::io::Write;

const PRECISIONS: [Precision; 2] = [Precision::Accurate, Precision::Fast];

fn rounds_here(test: &str) -> bool {
    let rounds = Isa::Auto.resolve().unwrap() != Isa::Portable;
    if !rounds {
        // The harness would swallow what `eprintln!` prints.
        let note = format!("SKIPPED {test}: the portable kernels round nothing\n");
        std::io::stderr().write_all(note.as_bytes()).unwrap();
    }
    rounds
}

/// Holds each kernel of `form` to its budget.
fn check_every_kernel(hard: &Hard, form: Form) {
    let fixture = hard.in_form(form);
    for (placement, kernel) in hard::every_kernel_of(form) {
        hard::check_placed(placement, &fixture, &hard.tokens, forcing(kernel)).unwrap();
    }
}

fn cases() -> u32 {
    std::env::var("MOE_CASES").map_or(24, |count| count.parse().unwrap())
}

#[test]
fn a_search_among_hard_inputs() {
    let forms = [&FORMS[..], &crate::ggml_blocks::SHORT_FORMS].concat();
    hard::search(&forms, cases(), [7, 256, 128]);
    hard::search(&forms, cases() / 8, [2, 2048, 64]);
}

#[test]
fn a_search_among_hard_inputs_in_long_blocks() {
    hard::search(&crate::ggml_blocks::LONG_FORMS, cases(), [7, 256, 256]);
}

#[test]
fn loud_channels_that_meet_small_weights_are_right_alone_and_in_any_batch() {
    for twist in [
        Twist::Channels(Gains::Some(0.2, 1000.0)),
        Twist::Channels(Gains::LogNormal(1.5)),
        Twist::Units(Gains::LogNormal(1.7)),
        Twist::Offset(10.0),
    ] {
        let hard = Hard::new([40, 256, 128], 1, &[twist]);
        for form in [("bf16", 0), ("fp8", 64), ("int8", 64), ("k2", 32)] {
            let fixture = hard.in_form(form);
            for (isa, precision) in isas().flat_map(|isa| PRECISIONS.map(|it| (isa, it))) {
                let options = Options::new().isa(isa).precision(precision).parts(2);
                for count in [1, 4, 40] {
                    check(
                        &fixture,
                        &hard.tokens[..count * 256],
                        (options.clone(), precision),
                    )
                    .unwrap_or_else(|why| panic!("{twist:?} {form:?} {isa} {count}: {why}"));
                }
            }
        }
    }
}

#[test]
fn errors_that_lean_one_way_count_in_full_where_the_weights_do_too() {
    let twists = [
        Twist::Aligned(5.0),
        Twist::Checkered(Gains::Some(0.36132488, 21679.586)),
    ];
    let hard = Hard::new([7, 256, 128], 3322151570398721413, &twists);
    check_every_kernel(&hard, ("k2", 32));
}

#[test]
fn an_activation_that_is_off_before_it_is_rounded_may_have_the_sum_of_both_errors() {
    // One unit makes two fifths of the sixth token's output.
    let twists = [
        Twist::Decades(-3),
        Twist::Units(Gains::Some(0.11855224, 74.733116)),
    ];
    let hard = Hard::new([7, 256, 128], 12808329492704263659, &twists);
    check_every_kernel(&hard, ("bf16", 0));
}

#[test]
fn a_gate_and_an_up_that_are_both_rounded_to_zero_do_not_pass_for_exact() {
    // The weights of the loud channels are zero in int8, and the other channels are zero in i16.
    let hard = Hard::new([7, 256, 128], 1, &[Twist::Channels(Gains::Some(0.5, 1e5))]);
    check_every_kernel(&hard, ("int8", 64));
}

#[test]
fn ties_that_round_up_count_in_full_against_an_offset() {
    let hard = Hard::new([3, 4096, 64], 1, &[Twist::Offset(8.0)]);
    for form in [("mxfp4", 32), ("k2", 32), ("int8", 64)] {
        check_every_kernel(&hard, form);
    }
}

#[test]
fn errors_that_all_units_share_count_in_full_where_down_adds_them_up() {
    let form = ("mxfp4", 32);
    for seed in 0..16 {
        let hard = Hard::new([3, 2048, 64], seed, &[Twist::Aligned(200.0)]);
        check_every_kernel(&hard, form);
    }
    // Here it is the inputs that all round one way.
    let twists = [
        Twist::Aligned(218.00078),
        Twist::Channels(Gains::Some(0.3860274, 4276.4863)),
    ];
    let hard = Hard::new([7, 256, 256], 5516316782932186930, &twists);
    check_every_kernel(&hard, crate::ggml_blocks::LONG_FORMS[0]);
}

#[test]
fn ordinary_inputs_take_one_pass_and_give_no_warning() {
    let usual = testing::subjects().into_iter().map(|it| it.name);
    // Types with minimums leave the estimate the least room.
    for name in usual.chain(["q4_k", "q5_k", "q2_k", "q4_1"]) {
        let fixture = Fixture::new(name, [4, 4, 512, 256]);
        for (isa, precision) in isas().flat_map(|isa| PRECISIONS.map(|it| (isa, it))) {
            let options = Options::new().isa(isa).precision(precision);
            let (passes, warned) = warnings::of(|| {
                let experts = fixture.load(options);
                // The second token is zero, and the third goes through no expert.
                let mut hidden = Rng(1).normals(24 * 512);
                hidden[512..1024].fill(0.0);
                let ids = Vec::from_iter((0..96).map(|at| if at / 4 == 2 { -1 } else { at % 4 }));
                for count in [1, 3, 24] {
                    fixture.run_on(&experts, &hidden[..count * 512], &ids[..count * 4]);
                }
                experts.as_host().second_passes()
            });
            assert_eq!((passes, warned), (0, vec![]), "{name} {isa} {precision}");
        }
    }
}

#[test]
fn rows_that_are_alike_in_another_way_in_each_step_take_one_pass_in_fast() {
    for name in ["q4_k", "q5_k"] {
        // Random sub-minimums give each group a mean that is larger than its spread.
        let mut draw = Draw {
            every_code: true,
            ..Draw::new(3)
        };
        // These are Qwen3-30B's sizes.
        let mut fixture = Fixture::new(name, [4, 4, 2048, 768]);
        for expert in &mut fixture.samples.experts {
            let shapes = [[768, 2048], [768, 2048], [2048, 768]];
            *expert = shapes.map(|shape| (variant(name).make)(&mut draw, shape));
        }
        let ids = Vec::from_iter((0..96).map(|at| at % 4));
        for isa in isas() {
            let experts = fixture.load(Options::new().isa(isa).precision(Precision::Fast));
            let (_, errors) = fixture.run(&experts, &ids);
            errors.within(Precision::Fast).unwrap();
            assert_eq!(experts.as_host().second_passes(), 0, "{name} {isa}");
        }
    }
}

#[test]
fn only_hard_tokens_run_again_with_the_same_bits_on_any_threads_and_that_is_reported_once() {
    if !rounds_here("the test of second passes") {
        return;
    }
    let hard = Hard::new(
        [96, 256, 128],
        1,
        &[Twist::Channels(Gains::Some(0.2, 1000.0))],
    );
    let fixture = hard.in_form(("f32", 0));
    // Every third token keeps its loud channels. The others' channels are all alike.
    let easy = Rng(2).normals(96 * 256);
    let pick = |at: usize| {
        if (at / 256).is_multiple_of(3) {
            hard.tokens[at]
        } else {
            easy[at]
        }
    };
    let mixed = Vec::from_iter((0..easy.len()).map(pick));
    let run = |hidden: &[f32], threads: usize| {
        let experts = fixture.load(
            Options::new()
                .threads(Threads::new(threads).unwrap())
                .parts(2),
        );
        let (output, errors) = fixture.run_on(&experts, hidden, &[0; 96]);
        assert_accurate(errors, threads);
        (output, experts.as_host().second_passes())
    };
    let ((output, passes), warned) = warnings::of(|| run(&mixed, 1));
    // The fixture makes each call twice.
    assert_eq!(passes, 2 * 32);
    assert!(
        warned.len() == 1
            && warned[0].contains("layer 0: 32 of 96 tokens fell back")
            && warned[0].contains("`fast`"),
        "{warned:?}"
    );
    assert_eq!(run(&mixed, 5).0, output);
    assert_eq!(run(&easy, 2).0[256..768], output[256..768]);
}

#[test]
fn weights_that_round_one_way_count_against_inputs_with_an_offset() {
    let equal_codes = [
        Twist::Channels(Gains::LogNormal(2.8196173)),
        Twist::Offset(82.213135),
    ];
    let ties = [
        Twist::Checkered(Gains::Runs(0.7806066, 80.1433)),
        Twist::Offset(96.24592),
    ];
    for (form, seed, twists) in [
        (("gptq8", 64), 2378879018690896020, equal_codes),
        (("nvfp4", 16), 2924848306781080360, ties),
    ] {
        let hard = Hard::new([7, 256, 128], seed, &twists);
        check_every_kernel(&hard, form);
    }
}

#[test]
fn loud_activations_that_meet_zero_weights_leave_no_trace_of_the_codes_offset() {
    let twists = [
        Twist::Units(Gains::Runs(0.20274946, 16321.406)),
        Twist::Twins(58.714123),
    ];
    let hard = Hard::new([7, 256, 128], 18354449546932337198, &twists);
    check_every_kernel(&hard, ("awq", 64));
}

#[test]
fn one_odd_row_leaves_only_its_own_panel_to_f32_and_only_many_are_reported() {
    if !rounds_here("the test of odd rows") {
        return;
    }
    let with_tiny = |rows: &[(usize, usize)]| {
        let mut hard = Hard::new([12, 256, 128], 1, &[]);
        for &(matrix, row) in rows {
            hard.weights[matrix][row * 256..][..256]
                .iter_mut()
                .for_each(|it| *it *= 1e-13);
        }
        hard
    };
    let hard = with_tiny(&[(1, 37), (0, 100)]);
    // Three of the eight panels of the first matrix are so many that all eight fall back.
    let many = with_tiny(&[(1, 37), (0, 100), (0, 0), (0, 16), (1, 127)]);
    // These two cannot hold such rows.
    for form in FORMS
        .into_iter()
        .filter(|form| !["f16", "nvfp4"].contains(&form.0))
    {
        let (fixture, of_many) = (hard.in_form(form), many.in_form(form));
        for kernel in kernels_of(form)
            .into_iter()
            .filter(|it| it.method() != Method::F32)
        {
            let (options, precision) = forcing(kernel);
            let name = format!("{form:?} {} {}", kernel.method(), kernel.target());
            let (_, warned) = warnings::of(|| fixture.load(options.clone()));
            assert!(warned.is_empty(), "{name}: {warned:?}");
            let (_, warned) = warnings::of(|| of_many.load(options.clone()));
            assert!(
                warned.len() == 1 && warned[0].contains("10 of 32 panels"),
                "{name}: {warned:?}"
            );
            let passes = check(&fixture, &hard.tokens, (options.clone(), precision)).unwrap();
            assert!(
                passes == 0 || !matches!(kernel.method(), Method::I16 | Method::I8x2),
                "{name}"
            );

            // The odd row itself is right, and the next panel has the bits of the usual kernel.
            let products = |weights: &[f32]| {
                let sample = stored(form, [128, 256], weights);
                let config = LinearConfig::new(256, 128).options(options.clone());
                let linear = config
                    .check(&AnyFormat::new(), sample.projection())
                    .unwrap();
                let mut output = vec![0f32; 128];
                let token = &hard.tokens[..256];
                linear
                    .load()
                    .unwrap()
                    .forward(&mut Workspace::new(), token, &mut output)
                    .unwrap();
                (output, sample.dense.times(&testing::reference::wide(token)))
            };
            let (found, expected) = products(&hard.weights[1]);
            let plain = products(&Hard::new([12, 256, 128], 1, &[]).weights[1]).0;
            assert!(
                (f64::from(found[37]) - expected[37]).abs() < 3e-15,
                "{name}"
            );
            assert!(
                expected[37].abs() > 2e-14 && found[48..] == plain[48..],
                "{name}"
            );
        }
    }
}

#[test]
fn one_huge_weight_in_each_matrix_costs_no_second_pass() {
    let mut hard = Hard::new([24, 1024, 512], 1, &[]);
    for (weights, inputs) in hard.weights.iter_mut().zip([1024f32, 1024.0, 512.0]) {
        weights[70_001] = 400.0 / inputs.sqrt();
    }
    for form in [("bf16", 0), ("fp8", 64), ("k2", 32)] {
        let fixture = hard.in_form(form);
        for isa in isas().filter(|isa| [Isa::Avx2, Isa::Portable].contains(isa)) {
            let options = (Options::new().isa(isa), Precision::Accurate);
            let passes = check(&fixture, &hard.tokens, options).unwrap();
            assert!(passes <= 2, "{form:?} {isa}: {passes}");
        }
    }
}

#[test]
fn huge_inputs_with_tiny_weights_stay_finite_and_so_do_the_reverse() {
    for decades in [36, -36] {
        let hard = Hard::new([7, 128, 64], 1, &[Twist::Decades(decades)]);
        for form in FORMS.into_iter().filter(|form| form.0 != "f16") {
            let fixture = hard.in_form(form);
            for kernel in kernels_of(form) {
                check(&fixture, &hard.tokens, forcing(kernel))
                    .unwrap_or_else(|why| panic!("{decades} {form:?} {}: {why}", kernel.method()));
            }
        }
    }
}

#[test]
fn fp8_with_one_scale_and_one_huge_weight_keeps_its_tiny_codes() {
    let mut hard = Hard::new([9, 128, 64], 1, &[]);
    // The huge weights meet a channel of zeros, so the tiny ones are all there is.
    hard.weights[..2]
        .iter_mut()
        .for_each(|weights| weights[5] = 3000.0 / 128f32.sqrt());
    hard.tokens.chunks_mut(128).for_each(|token| token[5] = 0.0);
    let mut fixture = hard.in_form(("fp8", 64));
    for (sample, weights) in fixture.samples.experts[0]
        .iter_mut()
        .zip(&hard.weights)
        .take(2)
    {
        *sample = stored(("fp8", 64 * 128), [1, 64 * 128], weights);
        sample.tensors[0].1.shape = vec![64, 128];
        sample.stated.group = None;
    }
    for kernel in kernels_of(("fp8", 64)) {
        check(&fixture, &hard.tokens, forcing(kernel)).unwrap();
    }
}

/// The CPU sets a flag whenever an operand is subnormal.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
#[test]
fn no_decoder_makes_a_subnormal_of_any_code() {
    const SUBNORMAL_OPERAND: u32 = 2;
    let take_flags = || {
        let (mut before, cleared) = (0u32, 0x1f80u32);
        // SAFETY: this reads the mode, and sets the default one with its flags clear.
        unsafe {
            std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut before, in(reg) &raw const cleared)
        };
        before
    };
    take_flags();
    std::hint::black_box(std::hint::black_box(1e-40f32) * 3.0);
    assert_ne!(take_flags() & SUBNORMAL_OPERAND, 0);
    let tokens = Rng(1).normals(3 * 256);
    for (name, group) in [
        ("fp8", 64),
        ("int8", 64),
        ("k2", 32),
        ("awq", 64),
        ("mxfp4", 32),
    ] {
        let mut draw = Draw::new(1);
        draw.every_code = true;
        let sample = (variant(name).make)(&mut draw, [32, 256]);
        for kernel in kernels_of((name, group)) {
            let options = forcing(kernel).0.threads(Threads::new(1).unwrap());
            take_flags();
            let config = LinearConfig::new(256, 32).options(options);
            let linear = config
                .check(&AnyFormat::new(), sample.projection())
                .unwrap()
                .load();
            linear
                .unwrap()
                .forward(&mut Workspace::new(), &tokens, &mut [0f32; 96])
                .unwrap();
            assert_eq!(
                take_flags() & SUBNORMAL_OPERAND,
                0,
                "{name} {}",
                kernel.method()
            );
        }
    }
}

#[test]
fn blocks_that_are_all_alike_round_alike() {
    // The weights pass the range of f16 scales, so each is at one end of it.
    let twists = [Twist::Aligned(225.07233), Twist::Decades(-12)];
    let hard = Hard::new([7, 256, 128], 3695284687224147304, &twists);
    for form in crate::ggml_blocks::SHORT_FORMS {
        let fixture = hard.in_form(form);
        for kernel in kernels_of(form) {
            check(&fixture, &hard.tokens, forcing(kernel)).unwrap();
        }
    }
}

#[test]
fn rows_that_are_multiples_of_one_another_err_together() {
    // Here they are so just in the columns of the loud channels.
    let twists = [
        Twist::Channels(Gains::Runs(0.23025914, 4601.549)),
        Twist::Offset(2.418414),
    ];
    for tokens in [7, 300] {
        let hard = Hard::new([tokens, 256, 128], 13490957644556770239, &twists);
        check_every_kernel(&hard, crate::ggml_blocks::SHORT_FORMS[0]);
    }

    let mut hard = Hard::new([600, 256, 64], 1, &[]);
    let gains = Rng(2).normals(64);
    for weights in &mut hard.weights[..2] {
        let first = weights[..256].to_vec();
        for (at, weight) in weights.iter_mut().enumerate() {
            *weight = first[at % 256] * gains[at / 256];
        }
    }
    for form in [
        ("q8_0", crate::ggml_blocks::IN_BLOCKS),
        ("k2", 32),
        ("f32", 0),
        ("bf16", 0),
    ] {
        check_every_kernel(&hard, form);
    }
}

#[test]
fn a_minimum_far_below_its_scale_keeps_its_bits() {
    // The loudest channels meet the lowest code, whose weight is the minimum alone.
    let twists = [
        Twist::Aligned(290.95218),
        Twist::Channels(Gains::LogNormal(2.7136397)),
    ];
    let hard = Hard::new([7, 256, 128], 440293334136810725, &twists);
    check_every_kernel(&hard, ("q4_1", crate::ggml_blocks::IN_BLOCKS));
}
