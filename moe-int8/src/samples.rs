//! Generated weights in each form that this backend reads.

use crate::{Dtype, Packing};
use moe_core::backend::QuantConfig;
use moe_core::compressed_tensors;
use moe_core::selftest::sample::{Draw, GroupedForm, Owned, Sample, Subject, Variant};

pub fn subject() -> Subject {
    Subject {
        name: "int8",
        backend: &crate::Int8,
        tables: [crate::TABLES.all(), crate::gptq::TABLES.all()].concat(),
        variants: VARIANTS,
        input_multiple: 1,
    }
}

const VARIANTS: &[Variant] = &[
    Variant {
        name: "int8-channel",
        config: compressed_tensors!(
            "int-quantized",
            r#""num_bits":8,"type":"int","strategy":"channel""#
        ),
        make: |draw, shape| CHANNEL.make(draw, shape),
    },
    Variant {
        name: "int8-packed",
        config: compressed_tensors!("pack-quantized", r#""num_bits":8,"group_size":64"#),
        make: |draw, shape| PACKED.make(draw, shape),
    },
    Variant {
        name: "int8-group-16",
        config: compressed_tensors!("pack-quantized", r#""num_bits":8,"group_size":16"#),
        make: |draw, shape| {
            GroupedForm {
                group: 16,
                ..PACKED
            }
            .make(draw, shape)
        },
    },
    Variant {
        name: "int8-group-8",
        config: compressed_tensors!("pack-quantized", r#""num_bits":8,"group_size":8"#),
        make: |draw, shape| GroupedForm { group: 8, ..PACKED }.make(draw, shape),
    },
    Variant {
        name: "gptq8-symmetric",
        config: r#"{"quant_method":"auto-round","bits":8,"group_size":128,"sym":true}"#,
        make: |draw, shape| gptq(draw, shape, Packing::GptqV1, 128, true),
    },
    Variant {
        name: "gptq8",
        config: r#"{"quant_method":"gptq","bits":8,"group_size":64,"sym":false}"#,
        make: |draw, shape| gptq(draw, shape, Packing::GptqV1, 64, false),
    },
    Variant {
        name: "gptq8-group-16",
        config: r#"{"quant_method":"auto-round","packing_format":"auto_round","bits":8,"group_size":16,"sym":false}"#,
        make: |draw, shape| gptq(draw, shape, Packing::GptqV2, 16, false),
    },
    Variant {
        name: "gptq8-group-8",
        config: r#"{"quant_method":"gptq","bits":8,"group_size":8,"sym":false}"#,
        make: |draw, shape| gptq(draw, shape, Packing::GptqV1, 8, false),
    },
];

const CHANNEL: GroupedForm = GroupedForm {
    bits: 8,
    tensors: [("weight", Dtype::I8), ("weight_scale", Dtype::BF16)],
    group: usize::MAX,
    spread: 40.0,
    encode: |value| (value as i8 as u8).into(),
    decode: |code| (code as i8).into(),
};

const PACKED: GroupedForm = GroupedForm {
    tensors: [("weight_packed", Dtype::I32), ("weight_scale", Dtype::F16)],
    group: 64,
    encode: |value| ((value + 128.5) as u8).into(),
    decode: |code| code as f32 - 128.0,
    ..CHANNEL
};

fn gptq(
    draw: &mut Draw,
    [rows, columns]: [usize; 2],
    packing: Packing,
    group: usize,
    is_symmetric: bool,
) -> Sample {
    let groups = columns.div_ceil(group);
    let codes = draw.codes(rows * columns, 8, |normal| {
        ((normal * 40.0 + 128.5) as u8).into()
    });
    let zeros = match is_symmetric {
        true => vec![128; rows * groups],
        false => draw.codes(rows * groups, 8, |normal| (normal * 10.0 + 128.0) as u32),
    };
    let (stored_scales, scales) = draw.scales(Dtype::F16, [rows, groups], 40.0, columns);
    let code = |row: usize, column: usize| codes[row * columns + column];
    let zero = |row: usize, group: usize| zeros[row * groups + group];
    let mut stored_zeros = Owned::packed(Dtype::I32, 8, [groups, rows], |at, row| zero(row, at));
    if packing == Packing::GptqV1 {
        for word in stored_zeros.bytes.as_chunks_mut().0 {
            *word = u32::from_le_bytes(*word)
                .wrapping_sub(0x0101_0101)
                .to_le_bytes();
        }
    }
    let tensors = vec![
        (
            "qweight",
            Owned::packed(Dtype::I32, 8, [rows, columns], code).transposed(),
        ),
        ("qzeros", stored_zeros),
        ("scales", stored_scales.transposed()),
    ];
    let stated = QuantConfig {
        packing,
        bits: Some(8),
        group: Some(group),
        zero_point: Some(!is_symmetric),
        ..QuantConfig::default()
    };
    Sample::new(tensors, stated, [rows, columns], |row, column| {
        let value = code(row, column) as f32 - zero(row, column / group) as f32;
        value * scales[row * groups + column / group]
    })
}
