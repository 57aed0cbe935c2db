//! Packed matrices alone: in borrowed memory, unpacked again, and mixed in experts.

use crate::*;
use moe_kernels::backend::Role;
use moe_kernels::internal::{KernelChoice, Matrix, MatrixPlan};
use moe_kernels::testing::sample::{Draw, Sample};
use moe_kernels::testing::{all_subjects, variants};

fn plan<'a>(backend: &dyn Backend, sample: &'a Sample, shape: [usize; 2]) -> MatrixPlan<'a> {
    let kernels = KernelChoice::new(Isa::Auto, Precision::Accurate).unwrap();
    MatrixPlan::new(backend, &sample.projection(), shape, &kernels).unwrap()
}

/// Packs into memory that outlives the sample, and that starts as garbage at an odd address.
fn packed(backend: &dyn Backend, sample: &Sample, shape: [usize; 2]) -> Matrix<'static> {
    let plan = plan(backend, sample, shape);
    let memory = Vec::leak(vec![0xa5; plan.bytes() + 1]);
    plan.pack_into(&Threads::default(), &mut memory[1..])
        .unwrap()
}

#[test]
fn every_variant_unpacks_to_the_checkpoints_bytes() {
    for subject in all_subjects().into_iter().chain(planes::subjects()) {
        for (variant, [rows, columns]) in subject
            .variants
            .iter()
            .flat_map(|it| [(it, [40, 168usize]), (it, [296, 512])])
        {
            let shape = [rows, columns.next_multiple_of(subject.input_multiple)];
            let sample = (variant.make)(
                &mut Draw {
                    every_code: true,
                    ..Draw::new(1)
                },
                shape,
            );
            let matrix = packed(subject.backend, &sample, shape);
            for (index, (suffix, tensor)) in sample.tensors.iter().enumerate() {
                let role = match *suffix {
                    _ if index == 0 => Role::Weight,
                    // These codes are packed as signed ones.
                    "qzeros" if variant.name == "gptq8-symmetric" => continue,
                    "qzeros" | "weight_zero_point" => Role::Zeros,
                    "g_idx" | "weight_g_idx" | "weight_scale_2" | "weight_global_scale" => continue,
                    _ => Role::Scales,
                };
                let mut bytes = vec![0; matrix.stored_bytes(role).unwrap()];
                matrix.unpack(role, &mut bytes).unwrap();
                assert!(bytes == tensor.bytes, "{} {shape:?} {suffix}", variant.name);
            }
        }
    }
}

#[test]
fn packed_bytes_do_not_depend_on_the_memory_or_the_instruction_set() {
    for variant in variants() {
        let sample = (variant.make)(&mut Draw::new(1), [40, 168]);
        let pack = |isa, fill| {
            let kernels = KernelChoice::new(isa, Precision::Accurate).unwrap();
            let plan =
                MatrixPlan::new(&AnyFormat::new(), &sample.projection(), [40, 168], &kernels)
                    .unwrap();
            let mut memory = vec![fill; plan.bytes()];
            plan.pack_into(&Threads::default(), &mut memory).unwrap();
            memory
        };
        let first = pack(Isa::Portable, 0);
        isas().for_each(|isa| assert!(pack(isa, 0xff) == first, "{} {isa}", variant.name));
    }
}

#[test]
fn memory_and_tensors_of_the_wrong_size_are_refused() {
    let sample = (variant("k2").make)(&mut Draw::new(1), [64, 64]);
    let plan = plan(&AnyFormat::new(), &sample, [64, 64]);
    let words = [
        "weight_packed",
        &format!("{} bytes", plan.bytes()),
        "found 100",
    ];
    assert_refused(plan.pack_into(&Threads::default(), &mut [0; 100]), &words);
    let matrix = packed(&AnyFormat::new(), &sample, [64, 64]);
    assert_refused(
        matrix.unpack(Role::Weight, &mut [0; 100]),
        &["2048 bytes", "100"],
    );
    assert_refused(matrix.unpack(Role::Zeros, &mut []), &["Zeros"]);
}

#[test]
fn small_groups_take_little_more_than_their_file() {
    let small = variants()
        .into_iter()
        .filter(|variant| variant.name.contains("-group-"));
    assert_eq!(small.clone().count(), 11);
    for variant in small {
        let fixture = Fixture::new(variant.name, [1, 1, 2048, 768]);
        let tensors = fixture.samples.experts[0]
            .iter()
            .flat_map(|sample| &sample.tensors);
        let file: usize = tensors.map(|(_, tensor)| tensor.bytes.len()).sum();
        let packed = fixture
            .checked(Options::new().parts(2))
            .unwrap()
            .weight_bytes();
        assert!(
            packed as f64 <= 1.15 * file as f64,
            "{}: {packed} for {file}",
            variant.name
        );
    }
}

#[test]
fn experts_from_matrices_of_mixed_formats() {
    let [experts, hidden, width] = [3, 168, 72];
    let shapes = [[width, hidden], [width, hidden], [hidden, width]];
    let mut rng = Rng(1);
    for first_variant in 0..variants().len() {
        let mut fixture = Fixture::new("f32", [experts, 2, hidden, width]);
        for index in 0..3 * experts {
            let (expert, place) = (index / 3, index % 3);
            let variant = variants()[(first_variant + index) % variants().len()];
            let sample = &mut fixture.samples.experts[expert][place];
            *sample = (variant.make)(&mut Draw::new(index as u64), shapes[place]);
            sample.add_bias(&mut rng, shapes[place][0]);
        }
        let loaded = fixture.load(Options::new().parts(1));
        for tokens in [1, 50] {
            let (ids, _) = rng.routing(tokens, experts, 2);
            assert_accurate(fixture.run(&loaded, &ids).1, (first_variant, tokens));
        }
    }
}
