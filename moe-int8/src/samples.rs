//! Generated weights in each form that this backend reads.

use crate::Dtype;
use moe_core::compressed_tensors;
use moe_core::internal::selftest::sample::{GroupedForm, Subject, Variant};

pub fn subject() -> Subject {
    Subject {
        name: "int8",
        backend: &crate::Int8,
        tables: crate::TABLES.all(),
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
