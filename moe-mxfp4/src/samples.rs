//! Generated weights in each form that this backend reads.

use crate::Dtype;
use moe_core::compressed_tensors;
use moe_core::internal::selftest::sample::{GroupedForm, Subject, Variant};

pub fn subject() -> Subject {
    Subject {
        name: "mxfp4",
        backend: &crate::Mxfp4,
        tables: vec![&crate::TABLE],
        variants: VARIANTS,
        input_multiple: 1,
    }
}

const VARIANTS: &[Variant] = &[
    Variant {
        name: "mxfp4-deepseek",
        config: r#"{"quant_method":"fp8","weight_block_size":[128,128]}"#,
        make: |draw, shape| {
            form([("weight", Dtype::I8), ("scale", Dtype::F8E8M0)]).make(draw, shape)
        },
    },
    Variant {
        name: "mxfp4-compressed",
        config: compressed_tensors!(
            "mxfp4-pack-quantized",
            r#""num_bits":4,"type":"float","group_size":32"#
        ),
        make: |draw, shape| {
            form([("weight_packed", Dtype::U8), ("weight_scale", Dtype::U8)]).make(draw, shape)
        },
    },
];

const SIZES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

fn form(tensors: [(&'static str, Dtype); 2]) -> GroupedForm {
    let encode = |value: f32| {
        SIZES[1..]
            .iter()
            .filter(|&&size| size <= value.abs() * 1.4 + 0.2)
            .count() as u32
            | u32::from(value < 0.0) << 3
    };
    let decode = |code: u32| SIZES[code as usize % 8] * if code < 8 { 1.0 } else { -1.0 };
    GroupedForm {
        bits: 4,
        tensors,
        group: 32,
        spread: 1.8,
        encode,
        decode,
    }
}
