//! Packed matrices alone, and mixed in experts.

use crate::*;
use moe_kernels::backend::{KernelChoice, MatrixPlan};
use moe_kernels::testing::sample::Draw;
use moe_kernels::testing::variants;

#[test]
fn packed_bytes_do_not_depend_on_the_memory_or_the_instruction_set() {
    for variant in variants() {
        let sample = (variant.make)(&mut Draw::new(1), [40, 168]);
        let pack = |isa, fill| {
            let kernels = KernelChoice::new(isa, Precision::Accurate).unwrap();
            let plan =
                MatrixPlan::new(&AnyFormat::new(), &sample.projection(), [40, 168], &kernels)
                    .unwrap();
            plan.packed_bytes(&Threads::default(), fill)
                .unwrap()
                .to_vec()
        };
        let first = pack(Isa::Portable, 0);
        isas().for_each(|isa| assert!(pack(isa, 0xff) == first, "{} {isa}", variant.name));
    }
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
