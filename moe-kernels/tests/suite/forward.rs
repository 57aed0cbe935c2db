//! The driver: shapes, ids, numbers and repeatability.

use crate::*;
use moe_kernels::testing::sample::Owned;
use moe_kernels::testing::{reference, subjects, variants};

#[test]
fn all_tokens_on_one_expert_at_tile_edges() {
    for (subject, isa) in subjects()
        .iter()
        .flat_map(|subject| isas().map(move |isa| (subject, isa)))
    {
        let fixture = Fixture::new(subject.name, [2, 1, 96, 64]);
        let experts = fixture.load(Options::new().isa(isa));
        for tokens in [1, 2, 3, 4, 5, 7, 11, 17, 31, 32, 33, 65, 97, 200] {
            assert_accurate(
                fixture.run(&experts, &vec![1; tokens]).1,
                (subject.name, isa, tokens),
            );
        }
    }
}

#[test]
fn widths_that_no_tile_divides_in_any_number_of_parts() {
    let shapes = [
        (96, 33, 1),
        (96, 176, 2),
        (96, 704, 5),
        (2880, 40, 3),
        (96, 1408, 2),
        (96, 2560, 3),
        (96, 2560, 6),
        (96, 2560, 8),
        (33, 1, 4),
    ];
    for (variant, (hidden, width, parts)) in variants()
        .iter()
        .flat_map(|variant| shapes.map(|shape| (variant, shape)))
    {
        let fixture = Fixture::new(variant.name, [2, 2, hidden, width]);
        let experts = fixture.load(Options::new().parts(parts));
        for ids in [&[0, 1][..], &[1, 0].repeat(9)] {
            let errors = fixture.run(&experts, ids).1;
            assert!(
                errors.within(Precision::Accurate).is_ok(),
                "{} {hidden} {width}: {errors}",
                variant.name
            );
        }
    }
}

#[test]
fn every_activation_in_a_layer() {
    for (name, activation) in Activation::NAMED {
        assert_eq!(
            name.to_uppercase().parse::<Activation>().unwrap(),
            activation
        );
        let fixture = Fixture {
            activation,
            ..Fixture::new("f32", [2, 1, 64, 96])
        };
        for size in [1.0, 50.0] {
            let hidden: Vec<_> = Rng(1)
                .normals(4 * 64)
                .iter()
                .map(|value| value * size)
                .collect();
            assert_accurate(
                fixture
                    .run_on(&fixture.load(Options::new()), &hidden, &[0, 1, 1, 0])
                    .1,
                (name, size),
            );
        }
    }
    assert_refused(
        "not_swigluoai".parse::<Activation>(),
        &["not_swigluoai", "silu, clamped_swiglu, swigluoai"],
    );
    assert_refused(
        Config::new(1, 1, 1, 1)
            .activation(Activation::SwigluStep { limit: f32::NAN })
            .plan(),
        &["activation"],
    );
}

#[test]
fn extreme_tokens_stay_in_budget_and_nan_stays_in_its_token() {
    for (subject, isa) in subjects()
        .iter()
        .flat_map(|subject| isas().map(move |isa| (subject, isa)))
    {
        let fixture = Fixture::new(subject.name, [1, 1, 128, 64]);
        for (precision, tokens) in [
            (Precision::Accurate, 4),
            (Precision::Accurate, 40),
            (Precision::Fast, 40),
        ] {
            let experts = fixture.load(Options::new().isa(isa).precision(precision));
            let mut hidden = Rng(1).normals(tokens * 128);
            hidden
                .chunks_mut(128)
                .zip([1e12, 1e-12, 0.0])
                .for_each(|(token, size)| token.iter_mut().for_each(|value| *value *= size));
            let (clean, errors) = fixture.run_on(&experts, &hidden, &vec![0; tokens]);
            assert!(
                errors.worst < precision.budget().1,
                "{} {isa}: {errors}",
                subject.name
            );
            for poison in [f32::NAN, f32::INFINITY] {
                hidden[128 + 9] = poison;
                let poisoned = fixture.run_on(&experts, &hidden, &vec![0; tokens]).0;
                assert!(poisoned[128..256].iter().all(|value| !value.is_finite()));
                assert_eq!(
                    (&poisoned[..128], &poisoned[256..]),
                    (&clean[..128], &clean[256..])
                );
            }
        }
    }
}

#[test]
fn rows_too_uneven_for_i16_run_exactly() {
    let mut fixture = Fixture::new("f32", [1, 1, 64, 64]);
    let mut hidden = Rng(1).normals(20 * 64);
    hidden.chunks_mut(64).for_each(|token| token[3] *= 1e-6);
    let up = &mut fixture.samples.experts[0][1];
    up.dense
        .weights
        .chunks_mut(64)
        .for_each(|row| row[3] *= 1e6);
    up.tensors[0].1 = Owned::floats(Dtype::F32, &[64, 64], &mut up.dense.weights);
    assert_accurate(
        fixture
            .run_on(&fixture.load(Options::new()), &hidden, &[0; 20])
            .1,
        "a column a million times the rest",
    );
}

#[test]
fn ids_that_skip_repeat_or_are_out_of_range() {
    let fixture = Fixture::new("bf16", [4, 2, 64, 32]);
    let experts = fixture.load(Options::new());
    let (output, errors) = fixture.run(&experts, &[-1, 2, 3, 3, -1, -1]);
    assert_accurate(errors, "skips and repeats");
    assert_eq!(output[128..], [0.0; 64]);
    let call = |hidden: usize, ids: &[i32], weights: usize, out: usize| {
        experts.forward(
            &mut Workspace::new(),
            Batch::new(&vec![0f32; hidden], ids, &vec![0.0; weights]),
            &mut vec![0f32; out],
        )
    };
    for id in [4, i32::MAX, -2, i32::MIN] {
        assert_refused(
            call(64, &[0, id], 2, 64),
            &["expert ids", "-1 to 3", &id.to_string()],
        );
    }
    assert_refused(call(65, &[0, 0], 2, 65), &["hidden states", "64", "65"]);
    assert_refused(call(64, &[0], 2, 64), &["expert ids", "2 values", "1"]);
    assert_refused(call(64, &[0, 0], 3, 64), &["routing weights", "3"]);
    assert_refused(call(64, &[0, 0], 2, 0), &["output"]);
}

#[test]
fn an_expert_map_with_repeats_and_a_mask_in_every_format_and_through_the_cache() {
    let map = [Some(2), Some(0), Some(1), None, Some(2), Some(3)];
    let mask = [false, false, false, false, false, true];
    for variant in variants() {
        let mut fixture = Fixture::new(variant.name, [5, 3, 64, 64]);
        let cache = tempfile::tempdir().unwrap();
        let whole = fixture.checked(Options::new()).unwrap().weight_bytes();
        fixture.config = fixture.config.expert_map(map);
        let hidden = Rng(1).normals(128);
        let weights = [0.5; 6];
        let mut output = [0f32; 128];
        let expected =
            fixture
                .samples
                .expected(Activation::Silu, &hidden, &[2, 0, -1, 1, 2, -1], &weights);
        for note in ["cache miss", "cache hit"] {
            let experts = fixture.load(Options::new().cache(cache.path()));
            experts
                .forward(
                    &mut Workspace::new(),
                    Batch::new(&hidden, &[0, 1, 3, 2, 4, 5], &weights).mask(&mask),
                    &mut output,
                )
                .unwrap();
            assert_accurate(Errors::of(&output, &expected, 64), variant.name);
            assert!(
                experts.cache_notes()[0].starts_with(note)
                    && experts.weight_bytes() == whole / 5 * 4
            );
        }
    }
    assert_refused(
        Config::new(2, 1, 8, 8).expert_map([Some(2)]).plan(),
        &["expert map", "below 2"],
    );
}

#[test]
fn sizes_are_exact_and_scratch_is_bounded() {
    let fixture = Fixture::new("k2", [3, 2, 32, 32]);
    let checked = fixture.checked(Options::new()).unwrap();
    let weights = checked.weight_bytes();
    let scratch = [0, 1, 20_000].map(|tokens| checked.scratch_bytes(tokens));
    let (experts, mut workspace) = (checked.load().unwrap(), Workspace::new());
    assert_eq!(
        (experts.weight_bytes(), experts.scratch_bytes(usize::MAX)),
        (weights, scratch[2])
    );
    for (tokens, bytes) in [
        (0, scratch[0]),
        (1, scratch[1]),
        (20_000, scratch[2]),
        (1, scratch[2]),
    ] {
        let hidden = Rng(1).normals(tokens * 32);
        let (ids, weights) = Rng(2).routing(tokens, 3, 2);
        let mut output = vec![f32::NAN; hidden.len()];
        experts
            .forward(
                &mut workspace,
                Batch::new(&hidden, &ids, &weights),
                &mut output,
            )
            .unwrap();
        assert!(
            Errors::of(
                &output,
                &fixture
                    .samples
                    .expected(Activation::Silu, &hidden, &ids, &weights),
                32
            )
            .whole
                < 5e-3
        );
        assert_eq!(workspace.bytes(), bytes);
    }
    let many = Fixture {
        config: Config::new(300, 2, 32, 32),
        ..fixture
    };
    assert_eq!(
        many.checked(Options::new()).unwrap().scratch_bytes(20_000),
        scratch[2]
    );
}

#[test]
fn the_scratch_budget_bounds_the_chunks_and_a_band_may_be_narrower_than_the_output() {
    let fixture = Fixture::new("k2", [4, 3, 1120, 64]);
    let ids = Rng(1).routing(70, 4, 3).0;
    let with = |bytes: usize| {
        Options::new()
            .threads(Threads::new(2).unwrap())
            .scratch_budget(bytes)
    };
    let need =
        |bytes: usize, tokens: usize| fixture.checked(with(bytes)).unwrap().scratch_bytes(tokens);
    for bytes in [1, 200 << 10, 1 << 20, 8 << 20] {
        assert_accurate(fixture.run(&fixture.load(with(bytes)), &ids).1, bytes);
        // The two threads' own buffers have a least size.
        assert!(need(bytes, usize::MAX) < bytes + bytes / 2 + (1 << 20));
        assert!((1..300).all(|tokens| need(bytes, tokens) <= need(bytes, tokens + 1)));
    }
    assert!(need(1 << 30, usize::MAX) > 240 << 20);
    assert_refused(fixture.checked(with(0)), &["scratch budget", "0"]);
}

#[test]
fn deepseek_v3_needs_under_400_mib_of_scratch_and_little_more_than_its_checkpoint() {
    let zeros = vec![0u8; 7168 * 2048];
    let matrix = |rows: usize, columns: usize| {
        let codes = Tensor::from_bytes(
            &zeros[..rows * columns / 2],
            Dtype::U8,
            &[rows, columns / 2],
        )
        .unwrap();
        Projection::new(codes).scales(
            Tensor::from_bytes(
                &zeros[..rows * columns / 16],
                Dtype::BF16,
                &[rows, columns / 32],
            )
            .unwrap(),
        )
    };
    let mlp = Mlp::separate(matrix(2048, 7168), matrix(2048, 7168), matrix(7168, 2048));
    let weights = Weights::per_expert(|_| Ok(mlp.clone())).shared(mlp.clone(), 2048);
    let options = Options::new().threads(Threads::new(128).unwrap()).parts(2);
    let checked = Config::new(256, 8, 7168, 2048)
        .options(options)
        .plan()
        .unwrap()
        .check(&AnyFormat::new(), &weights)
        .unwrap();
    assert!(checked.scratch_bytes(usize::MAX) < 400 << 20);
    assert!((checked.weight_bytes() as f64) < 1.01 * checked.source_bytes() as f64);
}

#[test]
fn the_same_bits_on_any_threads() {
    for (name, parts, tokens) in [
        ("bf16", 1, 1),
        ("k2", 1, 2),
        ("fp8", 3, 9),
        ("gptq-v2-desc-act", 2, 150),
        ("int8", 1, 20),
        ("bf16", 1, 420),
    ] {
        let fixture = Fixture::new(name, [6, 3, 544, 400]);
        let ids = Rng(1).routing(tokens, 6, 3).0;
        let run = |threads| {
            fixture.run(
                &fixture.load(Options::new().threads(threads).parts(parts)),
                &ids,
            )
        };
        let (first, errors) = run(Threads::new(1).unwrap());
        assert_accurate(errors, name);
        [2, 3, 17, 60]
            .into_iter()
            .for_each(|count| assert_eq!(run(Threads::new(count).unwrap()).0, first));
        assert_eq!(
            rayon::ThreadPoolBuilder::new()
                .num_threads(5)
                .build()
                .unwrap()
                .install(|| run(Threads::rayon()).0),
            first
        );
    }
}

#[test]
fn hidden_states_and_outputs_in_16_bits() {
    fn check<T: Float + Into<f32>>(round: fn(f32) -> T) {
        let fixture = Fixture::new("f32", [2, 1, 75, 40]);
        let (experts, narrow): (_, Vec<T>) = (
            fixture.load(Options::new()),
            Rng(1).normals(150).into_iter().map(round).collect(),
        );
        let (mut exact, mut output) = ([0f32; 150], [round(0.0); 150]);
        let wide: Vec<f32> = narrow.iter().map(|&value| value.into()).collect();
        experts
            .forward(
                &mut Workspace::new(),
                Batch::new(&wide, &[0, 1], &[1.0; 2]),
                &mut exact,
            )
            .unwrap();
        experts
            .forward(
                &mut Workspace::new(),
                Batch::new(&narrow, &[0, 1], &[1.0; 2]),
                &mut output,
            )
            .unwrap();
        assert_eq!(
            output.map(Into::into),
            exact.map(|value| round(value).into())
        );
    }
    check(bf16::from_f32);
    check(f16::from_f32);
}

#[test]
fn strided_views_and_stated_orientations() {
    let (both, down) = (Rng(1).normals(2 * 6 * 20), Rng(2).normals(2 * 5 * 3));
    // Gate and up are [E, 2I, H] = [2, 6, 5], as every other value of rows that are 20 apart.
    let view = Tensor::strided(
        bytemuck::cast_slice(&both),
        Dtype::F32,
        &[2, 6, 5],
        &[120, 20, 2],
    )
    .unwrap()
    .named("gate_up");
    let transposed = Projection::new(Tensor::new(&down, &[2, 3, 5]).unwrap().named("down"));
    let plan = Config::new(2, 1, 5, 3).plan().unwrap();
    let load = |down| {
        plan.check(
            &AnyFormat::new(),
            &Weights::stacked(Mlp::interleaved(view.clone(), down)),
        )?
        .load()
    };
    assert_refused(
        load(transposed.clone()),
        &["down", "[5, 3] (outputs, inputs)", "[3, 5]"],
    );
    let experts = load(transposed.orientation(Orientation::InputsFirst)).unwrap();
    let hidden = Rng(3).normals(5);
    let mut output = [0f32; 5];
    experts
        .forward(
            &mut Workspace::new(),
            Batch::new(&hidden, &[1], &[1.0]),
            &mut output,
        )
        .unwrap();
    let dense = |pick: &dyn Fn(usize) -> f32| reference::Dense::new((0..15).map(pick).collect());
    let [gate, up] = [0, 20].map(|start| dense(&|at| both[120 + start + at / 5 * 40 + at % 5 * 2]));
    let expected = reference::expert(
        [&gate, &up, &dense(&|at| down[15 + at % 3 * 5 + at / 3])],
        Activation::Silu,
        &reference::wide(&hidden),
    );
    assert_accurate(Errors::of(&output, &expected, 5), "strided");
    assert_refused(
        Tensor::strided(&[0; 8], Dtype::F32, &[2, 2], &[usize::MAX, 1]),
        &["strides"],
    );
}

#[test]
fn every_released_name_still_parses() {
    for name in ["auto", "portable", "avx2", "avx-vnni", "avx512", "amx"] {
        assert_eq!(name.parse::<Isa>().unwrap().to_string(), name);
    }
    assert_eq!(
        ["accurate", "fast"].map(|name| name.parse().ok()),
        [Precision::Accurate, Precision::Fast].map(Some)
    );
    assert_eq!(
        ["int8", "int4"].map(|name| name.parse().ok()),
        [Quantize::Int8, Quantize::Int4].map(Some)
    );
    for name in [
        "silu",
        "clamped_swiglu",
        "swigluoai",
        "swiglustep",
        "gelu",
        "gelu_tanh",
        "relu2_no_mul",
        "situ",
    ] {
        name.parse::<Activation>().unwrap();
    }
}
