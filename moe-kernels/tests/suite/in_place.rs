//! Layers on weights that they borrow. `every_cpu` has their kernels, and `budget` their hard inputs.

use crate::*;
use moe_kernels::host::{AnyLinear, FloatSlice, FloatSliceMut, Routed};
use moe_kernels::testing::ggml_subjects;
use moe_kernels::testing::reference::wide;
use moe_kernels::testing::sample::{Draw, Sample};

fn types() -> Vec<&'static str> {
    let of_ggml = ggml_subjects()
        .into_iter()
        .take(2)
        .flat_map(|subject| subject.variants);
    of_ggml
        .map(|variant| variant.name)
        .chain(["bf16", "f16", "f32"])
        .collect()
}

fn run(fixture: &Fixture, experts: &InPlaceExperts, ids: &[i32]) -> (Vec<f32>, Errors) {
    let width = fixture.samples.hidden;
    let hidden = Rng(6).normals(ids.len() / 2 * width);
    let weights = Vec::from_iter((0..ids.len()).map(|at| 0.3 + (at % 5) as f32 / 10.0));
    let mut output = vec![f32::NAN; hidden.len()];
    let batch = Batch::new(&hidden, ids, &weights);
    experts
        .forward(&mut Workspace::new(), batch, &mut output)
        .unwrap();
    let expected = fixture
        .samples
        .expected(fixture.activation, &hidden, ids, &weights);
    let errors = Errors::of(&output, &expected, width);
    (output, errors)
}

/// The three experts get 30, 23 and 3 tokens.
fn uneven_ids() -> Vec<i32> {
    let second = |token| match token {
        0..3 => 2,
        3..7 => -1,
        _ => 1,
    };
    (0..30).flat_map(|token| [0, second(token)]).collect()
}

#[test]
fn every_type_keeps_its_budget_in_one_pass_with_the_same_bits_on_any_threads() {
    assert_eq!(types().len(), 23);
    for name in types() {
        // The rows of gate and up take several windows, of which the last is not full.
        let fixture = Fixture::new(name, [3, 2, 1280, 256]);
        for (isa, precision) in
            isas().flat_map(|isa| [Precision::Accurate, Precision::Fast].map(|it| (isa, it)))
        {
            let case = format!("{name} {isa} {precision}");
            let options = Options::new().isa(isa).precision(precision);
            let on = |count| {
                fixture
                    .in_place(options.clone().threads(Threads::new(count).unwrap()))
                    .unwrap()
            };
            let [alone, together] = [on(1), on(3)];
            for ids in [&[2, 0], &uneven_ids()[..20], &uneven_ids()] {
                let (output, errors) = run(&fixture, &alone, ids);
                errors
                    .within(precision)
                    .unwrap_or_else(|why| panic!("{case}: {why}"));
                assert!(run(&fixture, &together, ids).0 == output, "{case}");
            }
            assert_eq!(alone.into_host().second_passes(), 0, "{case}");
        }
    }
}

#[cfg(unix)]
#[allow(unsafe_code)]
#[test]
fn no_weight_is_read_before_a_token_needs_it() {
    const PAGES: usize = 1 << 16;
    #[repr(align(65536))]
    struct OwnPages([u8; PAGES]);
    let fixture = Fixture::new("q4_k", [2, 2, 256, 256]);
    let stored = &fixture.samples.experts[0][0].tensors[0].1.bytes;
    let mut unreadable = Box::new(OwnPages([0; PAGES]));
    let start = unreadable.0.as_mut_ptr().cast();
    // SAFETY: these pages hold nothing else. A read of them ends the test, which is its failure.
    let protect = |access| assert_eq!(unsafe { libc::mprotect(start, PAGES, access) }, 0);
    protect(libc::PROT_NONE);
    let weights = Weights::per_expert(|expert| {
        let [gate, up, down] = fixture.samples.experts[0]
            .each_ref()
            .map(Sample::projection);
        let never =
            || Tensor::from_ggml(&unreadable.0[..stored.len()], GgmlType::Q4_K, &[256, 256]);
        Ok(match expert {
            0 => Mlp::separate(gate, up, down),
            _ => Mlp::separate(never()?, never()?, never()?),
        })
    });
    let plan = fixture.config.clone().plan().unwrap();
    let experts = plan.in_place(&AnyFormat::new(), &weights).unwrap();
    for tokens in [1, 20] {
        assert_accurate(run(&fixture, &experts, &[0, -1].repeat(tokens)).1, tokens);
    }
    protect(libc::PROT_READ | libc::PROT_WRITE);
}

#[test]
fn gate_and_up_may_be_halves_or_take_turns_and_have_a_bias() {
    let [hidden, width] = [96, 40];
    let mut fixture = Fixture::new("f32", [1, 2, hidden, width]);
    for (sample, rows) in fixture.samples.experts[0]
        .iter_mut()
        .zip([width, width, hidden])
    {
        sample.add_bias(&mut Rng(rows as u64), rows);
    }
    let [gate, up, down] = &fixture.samples.experts[0];
    for is_interleaved in [false, true] {
        let joined = |tensor: usize| {
            let [gate, up] = [gate, up].map(|it| &it.tensors[tensor].1.bytes);
            let run = if is_interleaved {
                gate.len() / width
            } else {
                gate.len()
            };
            Vec::from_iter(
                gate.chunks(run)
                    .zip(up.chunks(run))
                    .flat_map(|(a, b)| [a, b].concat()),
            )
        };
        let (bytes, bias) = (joined(0), joined(1));
        let both =
            Projection::new(Tensor::from_bytes(&bytes, Dtype::F32, &[2 * width, hidden]).unwrap())
                .bias(Tensor::from_bytes(&bias, gate.tensors[1].1.dtype, &[2 * width]).unwrap());
        let join = if is_interleaved {
            Mlp::interleaved
        } else {
            Mlp::halves
        };
        let weights = Weights::per_expert(|_| Ok(join(both.clone(), down.projection())));
        let plan = fixture.config.clone().plan().unwrap();
        let experts = plan.in_place(&AnyFormat::new(), &weights).unwrap();
        assert_accurate(run(&fixture, &experts, &[0, -1, -1, 0]).1, is_interleaved);
    }
}

#[test]
fn a_weight_that_is_not_finite_reaches_only_the_outputs_that_it_should() {
    for (isa, poison) in isas().flat_map(|isa| [f32::NAN, f32::INFINITY].map(|it| (isa, it))) {
        let mut values = Rng(1).normals(40 * 64);
        values[17 * 64 + 3] = poison;
        let config = LinearConfig::new(64, 40).options(Options::new().isa(isa));
        let linear = config
            .in_place(&AnyFormat::new(), Tensor::new(&values, &[40, 64]).unwrap())
            .unwrap();
        for tokens in [1, 20] {
            let mut output = vec![0f32; tokens * 40];
            linear
                .forward(&mut Workspace::new(), &vec![1f32; tokens * 64], &mut output)
                .unwrap();
            for (row, (found, weights)) in output.iter().zip(values.chunks(64)).enumerate() {
                let is_near = (found - weights.iter().sum::<f32>()).abs() < 0.1;
                assert!(
                    if row == 17 {
                        !found.is_finite()
                    } else {
                        is_near
                    },
                    "{isa} {tokens} {row}: {found}"
                );
            }
        }
    }
}

#[test]
fn a_matrix_may_have_a_single_row_or_column() {
    for (name, shape) in [
        ("f32", [1, 1]),
        ("bf16", [33, 1]),
        ("f16", [1, 70]),
        ("q8_0", [1, 32]),
        ("iq2_xxs", [1, 4096]),
    ] {
        let [outputs, inputs] = shape;
        let sample = (variant(name).make)(&mut Draw::new(1), shape);
        let linear = LinearConfig::new(inputs, outputs)
            .in_place(&AnyFormat::new(), sample.projection())
            .unwrap();
        for tokens in [1, 3, 40] {
            let input = Rng(1).normals(tokens * inputs);
            let mut output = vec![f32::NAN; tokens * outputs];
            linear
                .forward(&mut Workspace::new(), &input, &mut output)
                .unwrap();
            let expected = Vec::from_iter(
                input
                    .chunks(inputs)
                    .flat_map(|it| sample.dense.times(&wide(it))),
            );
            assert_accurate(Errors::of(&output, &expected, outputs), (name, tokens));
        }
    }
}

#[test]
fn each_token_may_have_its_outlier_in_another_span() {
    let [outputs, inputs] = [40, 1280];
    for name in ["q4_k", "q8_0", "bf16"] {
        let sample = (variant(name).make)(&mut Draw::new(1), [outputs, inputs]);
        // One token has none, and two share a span. A later token's may come first.
        let mut input = Rng(1).normals(5 * inputs);
        for (token, column) in [(0, 1100), (2, 7), (3, 600), (4, 700)] {
            input[token * inputs + column] = 3000.0;
        }
        let expected = Vec::from_iter(
            input
                .chunks(inputs)
                .flat_map(|it| sample.dense.times(&wide(it))),
        );
        for isa in isas() {
            // Unchecked, no second pass can make up for a lost outlier.
            let options = Options::new().isa(isa).guarantee(host::Guarantee::None);
            let linear = LinearConfig::new(inputs, outputs)
                .options(options)
                .in_place(&AnyFormat::new(), sample.projection())
                .unwrap();
            let mut output = vec![f32::NAN; expected.len()];
            linear
                .forward(&mut Workspace::new(), &input, &mut output)
                .unwrap();
            assert_accurate(Errors::of(&output, &expected, outputs), (name, isa));
        }
    }
}

#[test]
fn what_cannot_run_in_place_is_refused() {
    let refusal = Fixture::new("k2", [1, 1, 64, 64])
        .in_place(Options::new())
        .map(drop);
    assert_refused(
        refusal,
        &["weight_packed", "in place", "floats or ggml's blocks"],
    );
    let values = [0f32; 64 * 32];
    let config = LinearConfig::new(64, 32);
    let transposed = Projection::new(Tensor::new(&values, &[64, 32]).unwrap())
        .orientation(Orientation::InputsFirst);
    assert_refused(
        config.in_place(&AnyFormat::new(), transposed),
        &["in place", "side by side"],
    );
    let quantizing = AnyFormat::new().quantize(Quantize::Int8);
    assert_refused(
        config.in_place(&quantizing, Tensor::new(&values, &[32, 64]).unwrap()),
        &["in place"],
    );
}

const INPUTS: usize = 512;

fn matrices(samples: &[Sample]) -> Vec<AnyLinear<'_>> {
    let options = Options::new().threads(Threads::new(3).unwrap());
    let in_place = |sample| {
        let config = LinearConfig::new(INPUTS, outputs_of(sample)).options(options.clone());
        let layer = config.in_place(&AnyFormat::new(), sample.projection());
        layer.unwrap().into_host()
    };
    samples.iter().map(in_place).collect()
}

fn outputs_of(sample: &Sample) -> usize {
    sample.dense.weights.len() / INPUTS
}

fn samples(kinds: [(&str, usize); 3]) -> [Sample; 3] {
    let mut draw = Draw::new(1);
    kinds.map(|(name, outputs)| (variant(name).make)(&mut draw, [outputs, INPUTS]))
}

#[test]
fn matrices_of_any_types_and_sizes_share_an_input() {
    let samples = samples([("q4_k", 200), ("bf16", 7), ("q6_k", 64)]);
    let matrices = matrices(&samples);
    for tokens in [1, 5, 70] {
        let input = Rng(1).normals(tokens * INPUTS);
        let mut outputs = samples
            .each_ref()
            .map(|it| vec![f32::NAN; tokens * outputs_of(it)]);
        let products = matrices
            .iter()
            .zip(outputs.iter_mut().map(|it| FloatSliceMut::new(it)));
        AnyLinear::forward_each(
            &mut Workspace::new(),
            FloatSlice::new(&input),
            products.collect(),
        )
        .unwrap();
        for (sample, output) in samples.iter().zip(&outputs) {
            let expected = Vec::from_iter(
                input
                    .chunks(INPUTS)
                    .flat_map(|it| sample.dense.times(&wide(it))),
            );
            assert_accurate(Errors::of(output, &expected, outputs_of(sample)), tokens);
        }
    }
}

#[test]
fn each_id_picks_a_matrix_or_a_row_of_zeros() {
    let samples = samples([("q5_k", 40); 3]);
    let matrices = matrices(&samples);
    let multiply = |ids: &[i32]| {
        let input = Rng(1).normals(ids.len() / 2 * INPUTS);
        let mut output = vec![f32::NAN; ids.len() * 40];
        let routed = Routed {
            input: FloatSlice::new(&input),
            ids,
        };
        AnyLinear::forward_by_ids(
            &mut Workspace::new(),
            &matrices,
            routed,
            FloatSliceMut::new(&mut output),
        )?;
        Ok((input, output))
    };
    let ids = uneven_ids();
    let (input, output) = multiply(&ids).unwrap();
    for (pair, (&id, found)) in ids.iter().zip(output.chunks(40)).enumerate() {
        let token = wide(&input[pair / 2 * INPUTS..][..INPUTS]);
        match usize::try_from(id) {
            Ok(id) => assert_accurate(
                Errors::of(found, &samples[id].dense.times(&token), 40),
                pair,
            ),
            Err(_) => assert_eq!(found, [0.0; 40]),
        }
    }
    assert_refused(multiply(&[0, 3]), &["expert ids", "3"]);
}
