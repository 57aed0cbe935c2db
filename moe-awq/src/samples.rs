//! Generated weights in each form that this backend reads.

use crate::{Dtype, Packing};
use moe_core::backend::QuantConfig;
use moe_core::compressed_tensors;
use moe_core::selftest::sample::{Draw, Owned, Sample, Subject, Variant};

pub fn subject() -> Subject {
    Subject {
        name: "awq",
        backend: &crate::Awq,
        tables: crate::TABLES.all(),
        variants: VARIANTS,
        input_multiple: 1,
    }
}

const VARIANTS: &[Variant] = &[
    Variant {
        name: "awq-gemm",
        config: r#"{"quant_method":"awq","bits":4,"group_size":128,"version":"GEMM"}"#,
        make: |draw, shape| make(draw, shape, Packing::AwqGemm, 128, false),
    },
    Variant {
        name: "awq-gemv",
        config: r#"{"quant_method":"awq","bits":4,"group_size":64,"version":"gemv"}"#,
        make: |draw, shape| make(draw, shape, Packing::AwqGemv, 64, false),
    },
    Variant {
        name: "gptq-v1-row",
        config: r#"{"quant_method":"gptq","bits":4,"group_size":-1,"sym":false}"#,
        make: |draw, shape| make(draw, shape, Packing::GptqV1, usize::MAX, false),
    },
    Variant {
        name: "gptq-v2-desc-act",
        config: r#"{"quant_method":"gptq","bits":4,"group_size":32,"desc_act":true,"checkpoint_format":"gptq_v2"}"#,
        make: |draw, shape| make(draw, shape, Packing::GptqV2, 32, true),
    },
    Variant {
        name: "compressed-asymmetric",
        config: compressed_tensors!(
            "pack-quantized",
            r#""num_bits":4,"symmetric":false,"group_size":64,"actorder":"group""#
        ),
        make: |draw, shape| make(draw, shape, Packing::CompressedTensors, 64, true),
    },
    Variant {
        name: "awq-group-16",
        config: r#"{"quant_method":"awq","bits":4,"group_size":16}"#,
        make: |draw, shape| make(draw, shape, Packing::AwqGemm, 16, false),
    },
    Variant {
        name: "awq-group-8",
        config: r#"{"quant_method":"awq","bits":4,"group_size":8}"#,
        make: |draw, shape| make(draw, shape, Packing::AwqGemm, 8, false),
    },
    Variant {
        name: "gptq-group-16-desc-act",
        config: r#"{"quant_method":"gptq","bits":4,"group_size":16,"desc_act":true}"#,
        make: |draw, shape| make(draw, shape, Packing::GptqV1, 16, true),
    },
];

fn make(
    draw: &mut Draw,
    [rows, columns]: [usize; 2],
    packing: Packing,
    group: usize,
    scattered: bool,
) -> Sample {
    let groups = columns.div_ceil(group);
    let codes = draw.codes(rows * columns, 4, |normal| {
        (normal * 2.5 + 8.0).clamp(0.0, 15.0) as u32
    });
    let zeros = draw.codes(rows * groups, 4, |normal| (normal * 0.8 + 8.0) as u32);
    let (stored, scales) = draw.scales(Dtype::F16, [rows, groups], 2.5, columns);
    let mut group_of: Vec<_> = (0..columns).map(|column| column / group).collect();
    (1..if scattered { columns } else { 0 })
        .for_each(|at| group_of.swap(at, draw.rng.below(at + 1)));
    let (code, zero) = (
        |row, column| codes[row * columns + column],
        |row, group| zeros[row * groups + group],
    );
    let words =
        |shape, value: &dyn Fn(usize, usize) -> u32| Owned::packed(Dtype::I32, 4, shape, value);
    // The output in each nibble of the GEMM layout.
    let gemm = |slot: usize| (slot / 8 * 8 + [0, 2, 4, 6, 1, 3, 5, 7][slot % 8]).min(rows - 1);
    let index = Owned {
        shape: vec![columns],
        ..Owned::packed(Dtype::I32, 32, [1, columns], |_, column| {
            group_of[column] as u32
        })
    };
    let by_input = || words([rows, columns], &code);
    let by_output = || words([groups, rows], &|group, row| zero(row, group));
    let tensors = match packing {
        Packing::AwqGemm => vec![
            (
                "qweight",
                words([columns, rows.next_multiple_of(8)], &|column, slot| {
                    code(gemm(slot), column)
                }),
            ),
            (
                "qzeros",
                words([groups, rows.next_multiple_of(8)], &|group, slot| {
                    zero(gemm(slot), group)
                }),
            ),
            ("scales", stored.transposed()),
        ],
        Packing::AwqGemv => {
            let padded = [rows, groups.next_multiple_of(16)];
            let scale = |row: usize, group: usize| {
                crate::f16::from_f32(scales[row * groups + group])
                    .to_bits()
                    .into()
            };
            vec![
                ("qweight", by_input()),
                (
                    "qzeros",
                    words(padded, &|row, group| {
                        if group < groups { zero(row, group) } else { 0 }
                    }),
                ),
                (
                    "scales",
                    Owned::packed(Dtype::F16, 16, padded, |row, group| {
                        if group < groups { scale(row, group) } else { 0 }
                    }),
                ),
            ]
        }
        Packing::CompressedTensors => {
            vec![
                ("weight_packed", by_input()),
                ("weight_zero_point", by_output().transposed()),
                ("weight_scale", stored),
                ("weight_g_idx", index),
            ]
        }
        _ => vec![
            ("qweight", by_input().transposed()),
            ("qzeros", by_output()),
            ("scales", stored.transposed()),
            ("g_idx", index),
        ],
    };
    Sample::new(
        tensors,
        QuantConfig {
            packing,
            group: Some(group),
            ..QuantConfig::default()
        },
        [rows, columns],
        |row, column| {
            let group = group_of[column];
            // GPTQ v1 has taken 0x11111111 off each word of eight zero points.
            let of_word = (row / 8 * 8..=row).map(|row| zero(row, group) << (row % 8 * 4));
            let added = if packing == Packing::GptqV1 {
                0x1111_1111
            } else {
                0
            };
            let zero = of_word.sum::<u32>().wrapping_add(added) >> (row % 8 * 4) & 15;
            (code(row, column) as f32 - zero as f32) * scales[row * groups + group_of[column]]
        },
    )
}
