//! Generated weights in each form that this backend reads.

use crate::Dtype;
use moe_core::backend::QuantConfig;
use moe_core::compressed_tensors;
use moe_core::selftest::codes::{e2m1, e2m1_near, e4m3};
use moe_core::selftest::sample::{Draw, Owned, Sample, Subject, Variant};

pub fn subject() -> Subject {
    Subject {
        name: "nvfp4",
        backend: &crate::Nvfp4,
        tables: vec![&crate::TABLE],
        variants: VARIANTS,
        input_multiple: 1,
    }
}

const VARIANTS: &[Variant] = &[
    Variant {
        name: "nvfp4-modelopt",
        config: r#"{"quant_method":"modelopt","quant_algo":"NVFP4","group_size":16}"#,
        make: |draw, shape| make(draw, shape, false),
    },
    Variant {
        name: "nvfp4-compressed",
        config: compressed_tensors!(
            "nvfp4-pack-quantized",
            r#""num_bits":4,"type":"float","strategy":"tensor_group","group_size":16"#
        ),
        make: |draw, shape| make(draw, shape, true),
    },
];

/// The standard deviation of the codes' values.
const SPREAD: f32 = 1.8;

fn make(draw: &mut Draw, [rows, columns]: [usize; 2], divides: bool) -> Sample {
    let groups = columns.div_ceil(16);
    let codes = draw.codes(rows * columns, 4, |normal| e2m1_near(normal * SPREAD));
    // The scales span one and a half octaves, in a place that differs between projections.
    let least = 0x58 + draw.rng.below(0x18);
    let scales: Vec<u32> = (0..rows * groups)
        .map(|_| (least + draw.rng.below(12)) as u32)
        .collect();
    let typical = e4m3(least as u32 + 6) * SPREAD * (columns as f32).sqrt();
    let (names, stored, global) = match divides {
        true => (
            ["weight_packed", "weight_global_scale"],
            typical,
            1.0 / f64::from(typical),
        ),
        false => (
            ["weight", "weight_scale_2"],
            1.0 / typical,
            f64::from(1.0 / typical),
        ),
    };
    let code = |row: usize, column: usize| codes[row * columns + column];
    let scale = |row: usize, group: usize| scales[row * groups + group];
    let shape: &[usize] = if divides { &[1] } else { &[] };
    let tensors = vec![
        (names[0], Owned::packed(Dtype::U8, 4, [rows, columns], code)),
        (
            "weight_scale",
            Owned::packed(Dtype::F8E4M3, 8, [rows, groups], scale),
        ),
        (names[1], Owned::floats(Dtype::F32, shape, &mut [stored])),
    ];
    let weight = |row: usize, column: usize| {
        let local = e2m1(code(row, column)) * e4m3(scale(row, column / 16));
        (f64::from(local) * global) as f32
    };
    Sample::new(tensors, QuantConfig::default(), [rows, columns], weight)
}
