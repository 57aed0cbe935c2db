//! Generated weights in each type: random bytes, with scales that give them a trained model's size.

mod formulas;

use crate::backend::Gguf;
use crate::tables;
use formulas::Weight;
use moe_core::backend::QuantConfig;
use moe_core::selftest::sample::{Draw, Owned, Sample, Subject, Variant};
use moe_core::{Dtype, GgmlType, f16};

/// The types with long blocks, those with short ones, and the codebook types when widened.
pub fn subjects() -> [Subject; 3] {
    static OWN_WIDTH: Gguf = Gguf::new();
    static WIDENING: Gguf = Gguf::new().widen_codebooks(true);
    let with_blocks_of = |name, weights: usize, variants| {
        let types = GgmlType::all().filter(|it| it.block_weights() == weights);
        Subject {
            name,
            backend: &OWN_WIDTH,
            tables: types
                .filter_map(|it| Some(&*tables::tables(it)?.packed))
                .collect(),
            variants,
            input_multiple: weights,
        }
    };
    let widened = Subject {
        name: "gguf-wide",
        backend: &WIDENING,
        tables: tables::WIDE.iter().collect(),
        variants: WIDENED,
        input_multiple: 256,
    };
    [
        with_blocks_of("gguf", 256, LONG),
        with_blocks_of("gguf-32", 32, SHORT),
        widened,
    ]
}

macro_rules! variants {
    ($($name:literal $type:ident),*) => {
        &[$(Variant { name: $name, config: "null", make: |draw, shape| make(draw, shape, GgmlType::$type) },)*]
    };
}

const LONG: &[Variant] = variants!(
    "q4_k" Q4_K, "q2_k" Q2_K, "q3_k" Q3_K, "q5_k" Q5_K, "q6_k" Q6_K, "iq4_xs" IQ4_XS, "iq1_s" IQ1_S,
    "iq1_m" IQ1_M, "iq2_xxs" IQ2_XXS, "iq2_xs" IQ2_XS, "iq2_s" IQ2_S, "iq3_xxs" IQ3_XXS, "iq3_s" IQ3_S
);
const SHORT: &[Variant] = variants!(
    "q4_0" Q4_0, "q4_1" Q4_1, "q5_0" Q5_0, "q5_1" Q5_1, "q8_0" Q8_0, "iq4_nl" IQ4_NL, "mxfp4-gguf" MXFP4
);
const WIDENED: &[Variant] = variants!(
    "iq1_s-wide" IQ1_S, "iq1_m-wide" IQ1_M, "iq2_xxs-wide" IQ2_XXS, "iq2_xs-wide" IQ2_XS,
    "iq2_s-wide" IQ2_S, "iq3_xxs-wide" IQ3_XXS, "iq3_s-wide" IQ3_S
);

/// The weights of some whole blocks.
pub fn weights(ggml_type: GgmlType, blocks: &[u8]) -> Vec<f32> {
    let mut weights = Vec::new();
    for block in blocks.chunks_exact(ggml_type.block_bytes()) {
        weights
            .extend((0..ggml_type.block_weights()).map(|k| Weight { block, k }.value(ggml_type)));
    }
    weights
}

/// Gives a block about this scale. Any minimum becomes that which puts the middle code near zero.
pub fn set_scale(ggml_type: GgmlType, block: &mut [u8], scale: f32) {
    let mut set = |at: usize, factor: f32| {
        block[at..][..2].copy_from_slice(&f16::from_f32(scale * factor).to_le_bytes());
    };
    match ggml_type {
        GgmlType::Q4_1 => set(2, -7.5),
        GgmlType::Q5_1 => set(2, -15.5),
        GgmlType::Q2_K => set(82, 1.5),
        GgmlType::Q4_K => set(2, 7.5),
        GgmlType::Q5_K => set(2, 15.5),
        _ => {}
    }
    match ggml_type {
        GgmlType::Q2_K => set(80, 1.0),
        GgmlType::Q3_K => set(108, 1.0),
        GgmlType::Q6_K => set(208, 1.0),
        GgmlType::MXFP4 => block[0] = (scale.abs().log2().round() + 127.0) as u8,
        GgmlType::IQ1_M => {
            for nibble in 0..4 {
                let byte = &mut block[49 + 2 * nibble];
                *byte = *byte & 15 | ((f16::from_f32(scale).to_bits() >> (4 * nibble)) as u8) << 4;
            }
        }
        _ => set(0, 1.0),
    }
}

/// Gives each sub-minimum the upper bits of its sub-scale, so that groups lie around zero as trained ones do.
/// Otherwise their means are larger than their spread.
fn centre_groups(ggml_type: GgmlType, block: &mut [u8]) {
    match ggml_type {
        GgmlType::Q2_K => {
            for both in &mut block[..16] {
                // The sub-scale is the low nibble. The sub-minimum above it keeps only its lowest bit.
                *both = *both << 4 & 0xe0 | *both & 0x1f;
            }
        }
        GgmlType::Q4_K | GgmlType::Q5_K => {
            for group in 0..4 {
                // Each sub-minimum keeps only its two lowest bits. Bytes 4 to 7 have the sub-scales of the
                // first four groups, and on top the two highest bits of the last four's. Bytes 8 to 11 have
                // the same of the sub-minimums.
                block[8 + group] = block[4 + group] & !3 | block[8 + group] & 3;
                // The last four groups' other bits are nibbles, with the sub-minimum's above the sub-scale's.
                block[12 + group] = block[12 + group] << 4 & 0xc0 | block[12 + group] & 0x3f;
            }
        }
        _ => {}
    }
}

/// `count` random blocks, whose weights have about this standard deviation.
fn blocks(draw: &mut Draw, ggml_type: GgmlType, count: usize, size: f32) -> Vec<u8> {
    // The spread of the codes and sub-scales is taken from so many weights.
    const MEASURED: usize = 1024;
    let Draw { rng, every_code } = draw;
    let mut with_scale = |count: usize, scale: f32| {
        let mut bytes = vec![0; count * ggml_type.block_bytes()];
        bytes.fill_with(|| rng.bits() as u8);
        for block in bytes.chunks_exact_mut(ggml_type.block_bytes()) {
            let sign = if rng.below(2) == 0 { 1.0 } else { -1.0 };
            set_scale(ggml_type, block, sign * scale * (0.6 + 0.8 * rng.unit()));
            if !*every_code {
                centre_groups(ggml_type, block);
            }
        }
        bytes
    };
    let trial = weights(
        ggml_type,
        &with_scale(MEASURED / ggml_type.block_weights(), 1.0),
    );
    let spread = (trial.iter().map(|it| it * it).sum::<f32>() / MEASURED as f32).sqrt();
    with_scale(count, size / spread)
}

fn make(draw: &mut Draw, [rows, columns]: [usize; 2], ggml_type: GgmlType) -> Sample {
    let count = rows * columns / ggml_type.block_weights();
    let bytes = blocks(draw, ggml_type, count, 1.0 / (columns as f32).sqrt());
    sample(ggml_type, bytes, [rows, columns])
}

/// The projection of this shape that has these blocks.
pub fn sample(ggml_type: GgmlType, bytes: Vec<u8>, [rows, columns]: [usize; 2]) -> Sample {
    let values = weights(ggml_type, &bytes);
    let tensor = Owned {
        dtype: Dtype::U8,
        shape: vec![rows, bytes.len() / rows],
        bytes,
    };
    let weight = |row: usize, column: usize| values[row * columns + column];
    Sample {
        ggml_type: Some(ggml_type),
        ..Sample::new(
            vec![("weight", tensor)],
            QuantConfig::default(),
            [rows, columns],
            weight,
        )
    }
}
