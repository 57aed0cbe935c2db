//! Generated weights in each form that this backend reads.

use crate::Dtype;
use moe_core::backend::QuantConfig;
use moe_core::compressed_tensors;
use moe_core::selftest::codes::e4m3;
use moe_core::selftest::sample::{Draw, Owned, Sample, Subject, Variant};

pub fn subject() -> Subject {
    Subject {
        name: "fp8",
        backend: &crate::Fp8,
        tables: [crate::TABLES.all(), vec![&crate::MXFP8]].concat(),
        variants: VARIANTS,
        input_multiple: 1,
    }
}

const VARIANTS: &[Variant] = &[
    Variant {
        name: "fp8-block",
        config: r#"{"quant_method":"fp8","weight_block_size":[128,128]}"#,
        make: |draw, shape| {
            make(
                draw,
                shape,
                Some([128, 128]),
                "weight_scale_inv",
                Dtype::F32,
            )
        },
    },
    Variant {
        name: "fp8-block-e8m0",
        config: r#"{"quant_method":"fp8","weight_block_size":[32,64]}"#,
        make: |draw, shape| make(draw, shape, Some([32, 64]), "scale", Dtype::F8E8M0),
    },
    Variant {
        name: "fp8-block-odd",
        config: compressed_tensors!(
            "float-quantized",
            r#""num_bits":8,"type":"float","block_structure":[24,48]"#
        ),
        make: |draw, shape| make(draw, shape, Some([24, 48]), "weight_scale", Dtype::F16),
    },
    Variant {
        name: "fp8-channel",
        config: compressed_tensors!(
            "float-quantized",
            r#""num_bits":8,"type":"float","strategy":"channel""#
        ),
        make: |draw, shape| make(draw, shape, None, "weight_scale_inv", Dtype::BF16),
    },
    Variant {
        name: "fp8-tensor",
        config: r#"{"quant_method":"fp8"}"#,
        make: |draw, shape| make(draw, shape, None, "weight_scale", Dtype::F32),
    },
    Variant {
        name: "fp8-group-16",
        config: r#"{"quant_method":"fp8","weight_block_size":[1,16]}"#,
        make: |draw, shape| make(draw, shape, Some([1, 16]), "weight_scale", Dtype::BF16),
    },
    Variant {
        name: "fp8-group-8",
        config: r#"{"quant_method":"fp8","weight_block_size":[1,8]}"#,
        make: |draw, shape| make(draw, shape, Some([1, 8]), "weight_scale", Dtype::BF16),
    },
    Variant {
        name: "mxfp8",
        config: r#"{"quant_method":"mxfp8","weight_block_size":[1,32]}"#,
        make: |draw, shape| make(draw, shape, Some([1, 32]), "weight_scale_inv", Dtype::U8),
    },
];

/// Without a block, F32 scales are by tensor and others by channel.
fn make(
    draw: &mut Draw,
    [rows, columns]: [usize; 2],
    stated: Option<[usize; 2]>,
    suffix: &'static str,
    dtype: Dtype,
) -> Sample {
    let block = stated.unwrap_or([if dtype == Dtype::F32 { rows } else { 1 }, columns]);
    let nearby = |normal: f32| {
        ((normal.abs() * 100.0).to_bits() >> 20).saturating_sub(120 * 8)
            | u32::from(normal < 0.0) << 7
    };
    let mut codes: Vec<_> = draw
        .codes(rows * columns, 8, nearby)
        .iter()
        .map(|&code| code - u32::from(code & 127 == 127))
        .collect();
    if draw.every_code {
        // Every other word is ordinary. Rows of all codes alone are too uneven for quick kernels.
        codes
            .chunks_mut(4)
            .step_by(2)
            .for_each(|word| word.fill(0x70));
    }
    let blocks = [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
    let (stored, scales) = draw.scales(dtype, blocks, 100.0, columns);
    let weight = Owned::packed(Dtype::F8E4M3, 8, [rows, columns], |row, column| {
        codes[row * columns + column]
    });
    let sample = Sample::new(
        vec![("weight", weight), (suffix, stored)],
        QuantConfig {
            block: stated,
            ..QuantConfig::default()
        },
        [rows, columns],
        |row, column| {
            e4m3(codes[row * columns + column])
                * scales[row / block[0] * blocks[1] + column / block[1]]
        },
    );
    let is_subnormal = |at: &usize| codes[*at] & 127 < 8;
    Sample {
        dropped: (0..codes.len()).filter(is_subnormal).collect(),
        ..sample
    }
}
