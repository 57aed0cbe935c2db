//! Rounds given weights to some of ggml's types, for the search among hard inputs. Between them they have
//! each kind of arithmetic: minimums, activations in pairs, levels, sub-scales and groups of 16.

use crate::hard::Form;
use crate::*;
use moe_kernels::testing::sample::Sample;

/// As the group of a [`Form`], says that its format is a type of ggml.
pub const IN_BLOCKS: usize = usize::MAX;
pub const SHORT_FORMS: [Form; 3] = [
    ("q4_1", IN_BLOCKS),
    ("q8_0", IN_BLOCKS),
    ("iq4_nl", IN_BLOCKS),
];
pub const LONG_FORMS: [Form; 2] = [("q2_k", IN_BLOCKS), ("q6_k", IN_BLOCKS)];

pub fn stored(ggml_type: GgmlType, shape: [usize; 2], weights: &[f32]) -> Sample {
    let block = match ggml_type {
        GgmlType::Q4_1 => q4_1,
        GgmlType::Q8_0 => q8_0,
        GgmlType::IQ4_NL => iq4_nl,
        GgmlType::Q2_K => q2_k,
        GgmlType::Q6_K => q6_k,
        _ => unreachable!(),
    };
    // Scales are f16.
    let weights = Vec::from_iter(weights.iter().map(|it| it.clamp(-3e4, 3e4)));
    let bytes = Vec::from_iter(weights.chunks(ggml_type.block_weights()).flat_map(block));
    testing::ggml_sample(ggml_type, bytes, shape)
}

fn peak(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |peak, it| it.abs().max(peak))
}

fn least(values: &[f32]) -> f32 {
    values.iter().copied().fold(f32::MAX, f32::min)
}

fn half(value: f32) -> [u8; 2] {
    f16::from_f32(value).to_le_bytes()
}

/// `value / unit`, rounded into a range. It is 0 if both are.
fn units(value: f32, unit: f32, [low, high]: [f32; 2]) -> i32 {
    (value / unit).round().clamp(low, high) as i32
}

/// `bits` bits of each code, in runs of `run` bytes.
fn plane(codes: &[i32], bits: usize, run: usize) -> Vec<u8> {
    let mut bytes = vec![0; codes.len() * bits / 8];
    for (k, code) in codes.iter().enumerate() {
        let bit = k / run * bits;
        bytes[bit / 8 * run + k % run] |= ((code & ((1 << bits) - 1)) as u8) << (bit % 8);
    }
    bytes
}

fn q4_1(weights: &[f32]) -> Vec<u8> {
    let minimum = least(weights);
    let above = Vec::from_iter(weights.iter().map(|it| it - minimum));
    let scale = peak(&above) / 15.0;
    let codes = Vec::from_iter(above.iter().map(|&it| units(it, scale, [0.0, 15.0])));
    [&half(scale)[..], &half(minimum), &plane(&codes, 4, 16)].concat()
}

fn q8_0(weights: &[f32]) -> Vec<u8> {
    let scale = peak(weights) / 127.0;
    let codes = weights
        .iter()
        .map(|&it| units(it, scale, [-127.0, 127.0]) as u8);
    half(scale).into_iter().chain(codes).collect()
}

fn iq4_nl(weights: &[f32]) -> Vec<u8> {
    const LEVELS: [i32; 16] = [
        -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
    ];
    let scale = peak(weights) / 113.0;
    let nearest = |&weight: &f32| {
        let wanted = units(weight, scale, [-127.0, 113.0]);
        (0..16)
            .min_by_key(|&code| (LEVELS[code as usize] - wanted).abs())
            .unwrap()
    };
    [
        &half(scale)[..],
        &plane(&Vec::from_iter(weights.iter().map(nearest)), 4, 16),
    ]
    .concat()
}

fn q2_k(weights: &[f32]) -> Vec<u8> {
    let depth = |group: &[f32]| -least(group).min(0.0);
    let step =
        |group: &[f32]| peak(&Vec::from_iter(group.iter().map(|it| it + depth(group)))) / 3.0;
    let scale = peak(&Vec::from_iter(weights.chunks(16).map(step))) / 15.0;
    let minimum = depth(weights) / 15.0;
    let (mut nibbles, mut codes) = (Vec::new(), Vec::new());
    for group in weights.chunks(16) {
        let sub_scale = units(step(group), scale, [0.0, 15.0]);
        let sub_minimum = units(depth(group), minimum, [0.0, 15.0]);
        nibbles.push((sub_scale + 16 * sub_minimum) as u8);
        let code = |it: &f32| {
            units(
                it + minimum * sub_minimum as f32,
                scale * sub_scale as f32,
                [0.0, 3.0],
            )
        };
        codes.extend(group.iter().map(code));
    }
    [
        &nibbles[..],
        &plane(&codes, 2, 32),
        &half(scale),
        &half(minimum),
    ]
    .concat()
}

fn q6_k(weights: &[f32]) -> Vec<u8> {
    let scale = peak(weights) / 31.0 / 127.0;
    let (mut sub_scales, mut codes) = (Vec::new(), Vec::new());
    for group in weights.chunks(16) {
        let sub_scale = units(peak(group) / 31.0, scale, [1.0, 127.0]);
        sub_scales.push(sub_scale as u8);
        codes.extend(
            group
                .iter()
                .map(|&it| 32 + units(it, scale * sub_scale as f32, [-32.0, 31.0])),
        );
    }
    let high = Vec::from_iter(codes.iter().map(|code| code >> 4));
    [
        &plane(&codes, 4, 64)[..],
        &plane(&high, 2, 32),
        &sub_scales,
        &half(scale),
    ]
    .concat()
}
