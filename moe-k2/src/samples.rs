//! Generated weights in each form that this backend reads.

use crate::{Dtype, Packing};
use moe_core::compressed_tensors;
use moe_core::selftest::sample::{GroupedForm, Subject, Variant};

pub fn subject() -> Subject {
    Subject {
        name: "k2",
        backend: &crate::K2,
        tables: crate::TABLES.all(),
        variants: VARIANTS,
        input_multiple: 1,
    }
}

const VARIANTS: &[Variant] = &[
    Variant {
        name: "k2",
        config: compressed_tensors!(
            "pack-quantized",
            r#""num_bits":4,"type":"int","symmetric":true,"group_size":32"#
        ),
        make: |draw, shape| form(Dtype::I32, Dtype::BF16, 32).make(draw, shape),
    },
    Variant {
        name: "k2-bytes",
        config: compressed_tensors!("pack-quantized", r#""num_bits":4,"group_size":128"#),
        make: |draw, shape| form(Dtype::U8, Dtype::F32, 128).make(draw, shape),
    },
    Variant {
        name: "k2-group-16",
        config: compressed_tensors!("pack-quantized", r#""num_bits":4,"group_size":16"#),
        make: |draw, shape| form(Dtype::I32, Dtype::F16, 16).make(draw, shape),
    },
    Variant {
        name: "k2-group-8",
        config: compressed_tensors!("pack-quantized", r#""num_bits":4,"group_size":8"#),
        make: |draw, shape| form(Dtype::I32, Dtype::BF16, 8).make(draw, shape),
    },
    Variant {
        name: "w4afp8",
        config: r#"{"quant_method":"w4afp8"}"#,
        make: |draw, shape| {
            let mut sample = SIGNED.make(draw, shape);
            sample.stated.packing = Packing::Signed;
            sample
        },
    },
];

const SIGNED: GroupedForm = GroupedForm {
    bits: 4,
    tensors: [("weight", Dtype::I8), ("weight_scale_inv", Dtype::F32)],
    group: 128,
    spread: 3.0,
    encode: |value| (value.round().clamp(-8.0, 7.0) as i32).rem_euclid(16) as u32,
    decode: |code| code as f32 - if code < 8 { 0.0 } else { 16.0 },
};

fn form(container: Dtype, scales: Dtype, group: usize) -> GroupedForm {
    let tensors = [("weight_packed", container), ("weight_scale", scales)];
    GroupedForm {
        bits: 4,
        tensors,
        group,
        spread: 3.0,
        encode: |value| (value + 8.5).clamp(0.0, 15.0) as u32,
        decode: |code| code as f32 - 8.0,
    }
}
