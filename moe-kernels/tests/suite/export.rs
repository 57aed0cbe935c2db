//! An expert's weights, written out for a host's GPUs. The Python package tests kt-kernel's forms.

use crate::*;
use moe_kernels::host::{ExportForm, FloatSliceMut, Share};
use moe_kernels::testing::all_subjects;
use moe_kernels::testing::sample::Variant;

const STORED: ExportForm = ExportForm::Stored {
    scales: Some(Dtype::F32),
};

fn loaded(backend: &dyn Backend, samples: &SampleExperts, width: usize, isa: Isa) -> Experts {
    let options = Options::new().isa(isa).parts(2);
    let plan = Config::new(1, 1, samples.hidden, width)
        .options(options)
        .plan()
        .unwrap();
    let checked = plan.check(backend, &samples.weights(Activation::Silu));
    checked.unwrap().load().unwrap()
}

/// The codes and the scales of gate, up and down, for each of some equal shares of the width. They start at whole
/// lines, where stores may pass the caches.
fn exported(experts: &Experts, form: ExportForm, shares: usize) -> Result<Vec<[Vec<u8>; 2]>> {
    let export = experts.as_host().export(0, form)?;
    let len = experts.as_host().width() / shares;
    let mut all = Vec::new();
    for index in 0..3 * shares {
        let (projection, width) = (index % 3, index / 3 * len..(index / 3 + 1) * len);
        let buffers = export
            .bytes(projection, &width)?
            .map(|bytes| selftest::Buffer::new(bytes).unwrap());
        all.push((projection, width, buffers));
    }
    let shares = all.iter_mut().map(|(projection, width, buffers)| Share {
        projection: *projection,
        width: width.clone(),
        tensors: buffers.each_mut().map(|it| &mut it[..]),
    });
    export.write(shares.collect())?;
    Ok(Vec::from_iter(
        all.iter().map(|it| it.2.each_ref().map(|it| it.to_vec())),
    ))
}

fn assert_floats_are_the_weights(
    backend: &dyn Backend,
    variant: &Variant,
    [hidden, width]: [usize; 2],
    isa: Isa,
) {
    let samples = SampleExperts::new(variant, 3, 1, hidden, width);
    let experts = loaded(backend, &samples, width, isa);
    let mut found = vec![f32::NAN; 3 * hidden * width];
    let output = FloatSliceMut::new(&mut found);
    experts.as_host().decode(0, 0..3, output).unwrap();
    let expected = samples.dense(0).map(|dense| &dense.weights[..]).concat();
    assert_eq!(found.len(), expected.len());
    let peak = expected.iter().fold(0f32, |peak, it| peak.max(it.abs()));
    let is_close = |(found, expected): (&f32, &f32)| (found - expected).abs() <= 1e-6 * peak;
    assert!(
        found.iter().zip(&expected).all(is_close),
        "{} on {isa}",
        variant.name
    );
}

#[test]
fn every_variant_decodes_to_its_weights() {
    for subject in all_subjects() {
        let shape = [552usize, 168].map(|size| size.next_multiple_of(subject.input_multiple));
        for variant in subject.variants {
            assert_floats_are_the_weights(subject.backend, variant, shape, Isa::Auto);
        }
    }
}

#[test]
fn codes_scales_and_floats_on_every_cpu() {
    let [hidden, width] = [160, 96];
    let samples = SampleExperts::new(variant("k2"), 1, 1, hidden, width);
    let [gate, up, down] = samples.experts[0].each_ref().map(|it| &it.tensors);
    for isa in isas() {
        assert_floats_are_the_weights(&AnyFormat::new(), variant("fp8-block"), [40, 72], isa);
        let form = ExportForm::Stored {
            scales: Some(Dtype::BF16),
        };
        let experts = loaded(&AnyFormat::new(), &samples, width, isa);
        for shares in [1, 3] {
            for (index, found) in exported(&experts, form, shares)
                .unwrap()
                .chunks(3)
                .enumerate()
            {
                let share = |bytes: &[u8]| {
                    bytes
                        .chunks(bytes.len() / shares)
                        .nth(index)
                        .unwrap()
                        .to_vec()
                };
                for tensor in 0..2 {
                    let bytes = &down[tensor].1.bytes;
                    let columns =
                        Vec::from_iter(bytes.chunks(bytes.len() / hidden).flat_map(share));
                    let expected = [
                        share(&gate[tensor].1.bytes),
                        share(&up[tensor].1.bytes),
                        columns,
                    ];
                    assert!(found.iter().map(|it| &it[tensor]).eq(&expected), "{isa}");
                }
            }
        }
    }
}

#[test]
fn shares_may_cut_a_panel() {
    let [hidden, width] = [64, 96];
    let samples = SampleExperts::new(variant("bf16"), 1, 1, hidden, width);
    let experts = loaded(&AnyFormat::new(), &samples, width, Isa::Auto);
    let found = exported(&experts, ExportForm::Stored { scales: None }, 4).unwrap();
    let [gate, _, down] = samples.experts[0]
        .each_ref()
        .map(|it| &it.tensors[0].1.bytes);
    assert!(found.iter().step_by(3).flat_map(|it| &it[0]).eq(gate));
    let last_columns = down.chunks(2 * width).flat_map(|row| &row[2 * 72..]);
    assert!(last_columns.eq(&found[11][0]));
}

#[test]
fn what_codes_and_scales_cannot_say_is_refused() {
    let of = |name: &str, has_bias: bool| {
        let mut samples = SampleExperts::new(variant(name), 1, 1, 128, 128);
        if has_bias {
            samples.experts[0][2].add_bias(&mut Rng(1), 128);
        }
        loaded(&AnyFormat::new(), &samples, 128, Isa::Auto)
    };
    assert_refused(exported(&of("k2", true), STORED, 1), &["biases"]);
    assert_refused(
        exported(
            &of("gptq8-symmetric", false),
            ExportForm::Floats(Dtype::F32),
            2,
        ),
        &["only whole"],
    );
    assert_refused(
        exported(&of("fp8-block-odd", false), STORED, 1),
        &["irregular blocks"],
    );
    assert_refused(
        exported(&of("bf16", false), STORED, 1),
        &["scales are none"],
    );
    let experts = of("k2", false);
    let export = experts.as_host().export(0, STORED).unwrap();
    assert_refused(export.bytes(3, &(0..128)), &["projection 3"]);
    assert_refused(export.bytes(2, &(0..16)), &["blocks of 32"]);
    let (projection, width, tensors) = (0, 0..128, Default::default());
    assert_refused(
        export.write(vec![Share {
            projection,
            width,
            tensors,
        }]),
        &["bytes of the tensors"],
    );
}
