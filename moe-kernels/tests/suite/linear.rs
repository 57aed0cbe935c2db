//! Dense layers.

use crate::*;
use moe_kernels::testing::reference::wide;
use moe_kernels::testing::sample::{Draw, Sample};
use moe_kernels::testing::variants;
use proptest::prelude::*;

fn load(sample: &Sample, [outputs, inputs]: [usize; 2], options: Options) -> Linear {
    let config = LinearConfig::new(inputs, outputs).options(options);
    config
        .check(&AnyFormat::new(), sample.projection())
        .unwrap()
        .load()
        .unwrap()
}

fn run(linear: &Linear, input: &[f32]) -> Vec<f32> {
    let mut output = vec![f32::NAN; input.len() / linear.in_features() * linear.out_features()];
    linear
        .forward(&mut Workspace::new(), input, &mut output)
        .unwrap();
    output
}

fn expected(sample: &Sample, inputs: usize, input: &[f32]) -> Vec<f64> {
    input
        .chunks(inputs)
        .flat_map(|token| sample.dense.times(&wide(token)))
        .collect()
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn any_format_shape_and_options_stay_in_budget(
        variant in 0..variants().len(),
        outputs in 24..300usize,
        inputs in 24..700usize,
        tokens in prop_oneof![1..13usize, 13..220usize],
        isa in proptest::sample::select(Vec::from_iter(isas())),
        precision in proptest::sample::select(&[Precision::Accurate, Precision::Fast]),
        parts in 1..4usize,
        has_bias: bool,
    ) {
        let mut sample = (variants()[variant].make)(&mut Draw::new(1), [outputs, inputs]);
        if has_bias {
            sample.add_bias(&mut Rng(2), outputs);
        }
        let linear = load(&sample, [outputs, inputs], Options::new().isa(isa).precision(precision).parts(parts));
        let input = Rng(3).normals(tokens * inputs);
        let errors = Errors::of(&run(&linear, &input), &expected(&sample, inputs, &input), outputs);
        prop_assert_eq!(errors.within(precision).err(), None, "{}", variants()[variant].name);
    }
}

#[test]
fn the_smallest_shapes() {
    for name in [
        "bf16", "fp8", "int8", "k2", "awq", "mxfp4", "nvfp4", "mxfp8", "gptq8",
    ] {
        for shape in [[1, 1], [1, 70], [70, 1]] {
            let sample = (variant(name).make)(&mut Draw::new(1), shape);
            let ones = vec![1.0; 3 * shape[1]];
            let found = run(&load(&sample, shape, Options::new()), &ones);
            for (found, expected) in found.into_iter().zip(expected(&sample, shape[1], &ones)) {
                assert!(
                    (f64::from(found) - expected).abs() < 1e-3,
                    "{name} {shape:?}"
                );
            }
        }
    }
}

#[test]
fn the_same_bits_on_any_threads_and_parts() {
    for (name, tokens) in [("bf16", 1), ("k2", 9), ("gptq-v2-desc-act", 200)] {
        let sample = (variant(name).make)(&mut Draw::new(1), [1000, 200]);
        let input = Rng(1).normals(tokens * 200);
        let on = |threads, parts| {
            let options = Options::new()
                .threads(Threads::new(threads).unwrap())
                .parts(parts);
            run(&load(&sample, [1000, 200], options), &input)
        };
        assert!(on(1, 1) == on(3, 2) && on(1, 1) == on(17, 64), "{name}");
    }
}

#[test]
fn sizes_are_exact_and_a_long_batch_takes_bounded_scratch() {
    let sample = (variant("k2").make)(&mut Draw::new(1), [40, 64]);
    let checked = LinearConfig::new(64, 40)
        .check(&AnyFormat::new(), sample.projection())
        .unwrap();
    let weight_bytes = checked.weight_bytes();
    let most_scratch = checked.scratch_bytes(usize::MAX);
    let linear = checked.load().unwrap();
    assert_eq!(linear.weight_bytes(), weight_bytes);
    let mut workspace = Workspace::new();
    for tokens in [0, 1, 5000] {
        let input = Rng(1).normals(tokens * 64);
        let mut output = vec![bf16::NAN; tokens * 40];
        workspace.fill(0xff);
        linear.forward(&mut workspace, &input, &mut output).unwrap();
        let output = Vec::from_iter(output.into_iter().map(f32::from));
        assert_accurate(
            Errors::of(&output, &expected(&sample, 64, &input), 40),
            tokens,
        );
        assert_eq!(workspace.bytes(), linear.scratch_bytes(tokens));
    }
    assert_eq!(workspace.bytes(), most_scratch);
}

#[test]
fn layers_of_one_shape_share_a_cache_folder() {
    let cache = tempfile::tempdir().unwrap();
    let input = Rng(1).normals(64);
    for note in ["cache miss", "cache hit"] {
        for seed in [1, 2] {
            let sample = (variant("awq").make)(&mut Draw::new(seed), [40, 64]);
            let linear = load(&sample, [40, 64], Options::new().cache(cache.path()));
            assert!(linear.cache_notes()[0].starts_with(note));
            assert_eq!(
                run(&linear, &input),
                run(&load(&sample, [40, 64], Options::new()), &input)
            );
        }
    }
}

#[test]
fn the_reported_error_of_quantizing_is_the_true_one() {
    let sample = (variant("bf16").make)(&mut Draw::new(1), [40, 600]);
    let identity = Vec::from_iter((0..600 * 600).map(|at| f32::from(at % 601 == 0)));
    for quantize in [Quantize::Int4, Quantize::Int8] {
        let config = LinearConfig::new(600, 40).options(Options::new().isa(Isa::Portable));
        let linear = config
            .check(&AnyFormat::new().quantize(quantize), sample.projection())
            .unwrap()
            .load()
            .unwrap();
        let measured = Errors::of(
            &run(&linear, &identity),
            &expected(&sample, 600, &identity),
            40,
        )
        .whole;
        assert!(
            (linear.weight_error().unwrap() / measured - 1.0).abs() < 1e-3,
            "{quantize:?}"
        );
    }
}

#[test]
fn bad_shapes_are_named() {
    let values = [0f32; 12];
    let weight = Tensor::new(&values, &[3, 4]).unwrap().named("w");
    let check = |inputs, outputs, weight: Projection<'_>| {
        LinearConfig::new(inputs, outputs)
            .check(&AnyFormat::new(), weight)?
            .load()
    };
    assert_refused(
        check(3, 4, weight.clone().into()),
        &["w:", "[4, 3]", "[3, 4]"],
    );
    assert_refused(
        check(0, 3, weight.clone().into()),
        &["in_features", "found 0"],
    );
    assert_refused(
        check(4, 1 << 25, weight.clone().into()),
        &["out_features", "16777216"],
    );
    let bias = Tensor::new(&values[..4], &[4]).unwrap().named("b");
    assert_refused(
        check(4, 3, Projection::new(weight.clone()).bias(bias)),
        &["b:", "[3]", "[4]"],
    );
    let linear = check(4, 3, weight.into()).unwrap();
    let call = |inputs: usize, outputs: usize| {
        linear.forward(
            &mut Workspace::new(),
            &values[..inputs],
            &mut vec![0f32; outputs],
        )
    };
    assert_refused(call(5, 3), &["input", "multiple of 4", "5"]);
    assert_refused(call(8, 3), &["output", "2 tokens", "found 3"]);
}

#[test]
fn rows_that_are_alike_in_their_loud_columns_keep_the_budget_for_every_token() {
    let [outputs, inputs, tokens] = [64, 1024, 4096];
    let (mut weights, mut input) = (
        Rng(1).normals(outputs * inputs),
        Rng(2).normals(tokens * inputs),
    );
    let (of_rows, of_columns) = (Rng(3).normals(outputs), Rng(4).normals(inputs));
    for at in (0..weights.len()).step_by(8) {
        weights[at] = of_rows[at / inputs] * of_columns[at % inputs];
    }
    input.iter_mut().step_by(8).for_each(|value| *value *= 10.0);
    let weights = Vec::from_iter(weights.into_iter().map(bf16::from_f32));
    let dot = |(row, token): (&[bf16], &[f32])| {
        row.iter()
            .zip(token)
            .map(|(w, &x)| w.to_f64() * f64::from(x))
            .sum()
    };
    let pairs = input
        .chunks(inputs)
        .flat_map(|token| weights.chunks(inputs).map(move |row| (row, token)));
    let expected: Vec<f64> = pairs.map(dot).collect();
    for isa in isas() {
        let config = LinearConfig::new(inputs, outputs).options(Options::new().isa(isa));
        let weight = Tensor::new(&weights, &[outputs, inputs]).unwrap();
        let linear = config
            .check(&AnyFormat::new(), weight)
            .unwrap()
            .load()
            .unwrap();
        let mut output = vec![0f32; expected.len()];
        linear
            .forward(&mut Workspace::new(), &input, &mut output)
            .unwrap();
        let errors = Errors::of(&output, &expected, outputs);
        assert!(errors.worst <= 5e-3, "{isa}: {errors}");
    }
}
