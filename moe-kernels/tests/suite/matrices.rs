//! Packed matrices alone: in borrowed memory, unpacked again, and assembled into experts.

use crate::*;
use moe_kernels::backend::Role;
use moe_kernels::internal::{
    Assembly, FloatSlice, FloatSliceMut, KernelChoice, MatrixPlan, PackedMatrix, Place,
};
use moe_kernels::testing::reference::wide;
use moe_kernels::testing::sample::{Draw, Sample};
use moe_kernels::testing::{all_subjects, variants};

fn plan<'a>(backend: &dyn Backend, sample: &'a Sample, shape: [usize; 2]) -> MatrixPlan<'a> {
    let mut kernels = KernelChoice::new(Isa::Auto, Precision::Accurate).unwrap();
    MatrixPlan::new(backend, &sample.projection(), shape, &mut kernels).unwrap()
}

/// Packs into memory that outlives the sample, and that starts as garbage at an odd address.
fn packed(backend: &dyn Backend, sample: &Sample, shape: [usize; 2]) -> PackedMatrix<'static> {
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
            let mut kernels = KernelChoice::new(isa, Precision::Accurate).unwrap();
            let plan = MatrixPlan::new(
                &AnyFormat::new(),
                &sample.projection(),
                [40, 168],
                &mut kernels,
            )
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
    assert_refused(matrix.rows(16..64), &["whole strips", "16..64"]);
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
fn experts_from_matrices_of_mixed_formats_in_any_order() {
    let [experts, hidden, width] = [3, 168, 72];
    let shapes = [[width, hidden], [width, hidden], [hidden, width]];
    let places = [Place::Gate, Place::Up, Place::Down];
    let mut rng = Rng(1);
    for first_variant in 0..variants().len() {
        let mut fixture = Fixture::new("f32", [experts, 2, hidden, width]);
        let mut matrices = Vec::new();
        for index in 0..3 * experts {
            let (expert, place) = (index / 3, index % 3);
            let variant = variants()[(first_variant + index) % variants().len()];
            let sample = &mut fixture.samples.experts[expert][place];
            *sample = (variant.make)(&mut Draw::new(index as u64), shapes[place]);
            sample.add_bias(&mut rng, shapes[place][0]);
            let matrix = packed(&AnyFormat::new(), sample, shapes[place]);
            matrices.insert(rng.below(index + 1), (expert, places[place], matrix));
        }
        let mut assembly = Assembly::new(&fixture.config.clone().plan().unwrap()).unwrap();
        for (expert, place, matrix) in matrices {
            assembly.insert(expert, place, matrix).unwrap();
        }
        let set = assembly.finish().unwrap();
        for tokens in [1, 50] {
            let states = rng.normals(tokens * hidden);
            let (ids, weights) = rng.routing(tokens, experts, 2);
            let mut output = vec![f32::NAN; states.len()];
            set.forward(
                &mut Workspace::new(),
                Batch::new(&states, &ids, &weights),
                FloatSliceMut::new(&mut output),
            )
            .unwrap();
            let expected = fixture
                .samples
                .expected(Activation::Silu, &states, &ids, &weights);
            assert_accurate(
                Errors::of(&output, &expected, hidden),
                (first_variant, tokens),
            );
        }
    }
}

#[test]
fn an_assembly_names_what_is_missing_doubled_or_misshapen() {
    let sample = (variant("bf16").make)(&mut Draw::new(1), [64, 64]);
    let matrix = packed(&AnyFormat::new(), &sample, [64, 64]);
    let with = |places: &[Place]| {
        let mut assembly = Assembly::new(&Config::new(1, 1, 64, 64).plan()?)?;
        places
            .iter()
            .try_for_each(|&place| assembly.insert(0, place, matrix.clone()))?;
        Ok::<_, Error>(assembly)
    };
    assert_refused(
        with(&[Place::Gate, Place::Up]).unwrap().finish(),
        &["Down of expert 0 is missing"],
    );
    assert_refused(
        with(&[Place::Down, Place::Up]).unwrap().finish(),
        &["expert 0", "a gate"],
    );
    assert_refused(
        with(&[Place::Up, Place::Up]),
        &["Up of expert 0", "a second"],
    );
    let mut empty = with(&[]).unwrap();
    assert_refused(empty.insert(1, Place::Up, matrix.clone()), &["0 to 0", "1"]);
    assert_refused(
        empty.insert(0, Place::Up, matrix.rows(0..32).unwrap()),
        &["[64, 64]", "[32, 64]"],
    );
}

#[test]
fn some_rows_of_a_matrix_multiply_and_unpack_alone() {
    let mut sample = (variant("int8").make)(&mut Draw::new(1), [72, 40]);
    sample.add_bias(&mut Rng(1), 72);
    let rest = packed(&AnyFormat::new(), &sample, [72, 40])
        .rows(32..72)
        .unwrap();
    let token = Rng(2).normals(40);
    let mut output = [0f32; 40];
    rest.multiply(
        &Threads::default(),
        &mut Workspace::new(),
        FloatSlice::new(&token),
        FloatSliceMut::new(&mut output),
    )
    .unwrap();
    assert_accurate(
        Errors::of(&output, &sample.dense.times(&wide(&token))[32..], 40),
        "rows",
    );
    let mut codes = [0; 72 * 40];
    rest.unpack(Role::Weight, &mut codes).unwrap();
    assert!(
        codes[..32 * 40] == [0; 32 * 40]
            && codes[32 * 40..] == sample.tensors[0].1.bytes[32 * 40..]
    );
}
