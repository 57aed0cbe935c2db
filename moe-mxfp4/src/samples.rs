//! Generated weights in each form that this backend reads.

use crate::Dtype;
use moe_core::compressed_tensors;
use moe_core::selftest::codes::{e2m1, e2m1_near};
use moe_core::selftest::sample::{GroupedForm, Subject, Variant};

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
    Variant {
        name: "mxfp4-quark",
        config: r#"{"quant_method":"quark","global_quant_config":{"weight":{"dtype":"fp4","group_size":32,"scale_format":"e8m0"}}}"#,
        make: |draw, shape| {
            form([("weight", Dtype::U8), ("weight_scale", Dtype::U8)]).make(draw, shape)
        },
    },
];

fn form(tensors: [(&'static str, Dtype); 2]) -> GroupedForm {
    GroupedForm {
        bits: 4,
        tensors,
        group: 32,
        spread: 1.8,
        encode: e2m1_near,
        decode: e2m1,
    }
}
