//! Generated weights in each form that this backend reads.

use crate::Dtype;
use moe_core::backend::QuantConfig;
use moe_core::selftest::sample::{Draw, Owned, Sample, Subject, Variant};

pub fn subject() -> Subject {
    Subject {
        name: "bf16",
        backend: &crate::Bf16,
        tables: vec![&crate::BF16.packed, &crate::F16.packed, &crate::F32.packed],
        variants: VARIANTS,
        input_multiple: 1,
    }
}

const VARIANTS: &[Variant] = &[
    Variant {
        name: "bf16",
        config: "null",
        make: |draw, shape| make(draw, shape, Dtype::BF16),
    },
    Variant {
        name: "f16",
        config: "null",
        make: |draw, shape| make(draw, shape, Dtype::F16),
    },
    Variant {
        name: "f32",
        config: "null",
        make: |draw, shape| make(draw, shape, Dtype::F32),
    },
];

fn make(draw: &mut Draw, shape: [usize; 2], dtype: Dtype) -> Sample {
    let size = (shape[1] as f32).sqrt().recip();
    let mut values: Vec<_> = (0..shape[0] * shape[1])
        .map(|_| draw.rng.normal() * size)
        .collect();
    let tensors = vec![("weight", Owned::floats(dtype, &shape, &mut values))];
    Sample::new(tensors, QuantConfig::default(), shape, |row, column| {
        values[row * shape[1] + column]
    })
}
