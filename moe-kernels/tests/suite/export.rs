//! An expert's weights, written out for a host's GPUs. The Python package tests kt-kernel's forms.

use crate::*;
use moe_kernels::internal::ExportForm;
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

/// The four tensors of each rank. They start at whole lines, where stores may pass the caches.
fn exported(experts: &Experts, form: ExportForm, ranks: usize) -> Result<Vec<[Vec<u8>; 4]>> {
    let export = experts.set().export(0, form, ranks)?;
    let buffers = || {
        export
            .bytes()
            .map(|bytes| internal::Buffer::new(bytes).unwrap())
    };
    let mut all = Vec::from_iter((0..ranks).map(|_| buffers()));
    let tensors = all.iter_mut().map(|it| it.each_mut().map(|it| &mut it[..]));
    export.write(&mut Vec::from_iter(tensors))?;
    Ok(Vec::from_iter(
        all.iter().map(|it| it.each_ref().map(|it| it.to_vec())),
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
    let [readers, _, down, _] = exported(&experts, ExportForm::Floats(Dtype::F32), 1)
        .unwrap()
        .remove(0);
    let bytes = [readers, down].concat();
    let found = Vec::from_iter(bytes.chunks(4).map(bytemuck::pod_read_unaligned::<f32>));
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
        for (rank, found) in exported(&experts, form, 3).unwrap().iter().enumerate() {
            let share = |bytes: &[u8]| bytes.chunks(bytes.len() / 3).nth(rank).unwrap().to_vec();
            for tensor in 0..2 {
                let readers = [gate, up].map(|it| share(&it[tensor].1.bytes)).concat();
                let bytes = &down[tensor].1.bytes;
                let columns = Vec::from_iter(bytes.chunks(bytes.len() / hidden).flat_map(share));
                assert!(
                    found[tensor] == readers && found[2 + tensor] == columns,
                    "{isa}"
                );
            }
        }
    }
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
        &["one rank"],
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
    let export = experts.set().export(0, STORED, 1).unwrap();
    assert_refused(
        export.write(&mut [Default::default()]),
        &["bytes of the tensors"],
    );
}
