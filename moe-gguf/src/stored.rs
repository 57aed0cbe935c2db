//! Where each of ggml's types keeps its fields. Numbers are offsets in a block, in bytes.
#![allow(non_camel_case_types)]

use crate::fields::{EACH_BYTE, Fields, Link, QUADS, SIGN_BIT, each};
use moe_core::GgmlType;
use moe_core::backend::STEP;

/// The layout of one type's blocks.
pub trait Stored: 'static {
    const TYPE: GgmlType;

    /// Links the fields of the block's `step`.
    fn link<W>(link: &mut impl Link<W>, step: usize, fields: &mut Fields<W>);
}

/// Some bits of every code. They lie in runs of bytes: a run has one weight in the low bits of each
/// byte, then the weights that follow in its next bits, and so on.
struct Plane {
    start: usize,
    bits: usize,
    run: usize,
}

impl Plane {
    const fn new(start: usize, bits: usize, run: usize) -> Self {
        Self { start, bits, run }
    }

    /// Links them with the bits of the codes from `at` on.
    #[inline(always)]
    fn link<W>(self, link: &mut impl Link<W>, step: usize, fields: &mut Fields<W>, at: u32) {
        let Self { start, bits, run } = self;
        let per_byte = 8 / bits;
        let mask = ((1 << bits) - 1) * EACH_BYTE;
        each!(quad in QUADS => {
            let weight = step * STEP + 4 * quad;
            let byte = start + weight / (per_byte * run) * run + weight % run;
            let shift = weight / run % per_byte * bits;
            link.masked(byte, shift as u32, mask, &mut fields.quads[quad], at);
        });
    }
}

#[inline(always)]
fn f16<W>(link: &mut impl Link<W>, byte: usize, field: &mut W) {
    link.bits(8 * byte, 16, field, 0);
}

/// Links element `index` of an array from `start` on, whose elements have `bits` bits.
#[inline(always)]
fn element<W>(
    link: &mut impl Link<W>,
    [start, index]: [usize; 2],
    bits: u32,
    field: &mut W,
    at: u32,
) {
    link.bits(8 * start + index * bits as usize, bits, field, at);
}

/// A bit for each weight, in order.
#[inline(always)]
fn bit_of_each<W>(link: &mut impl Link<W>, start: usize, fields: &mut Fields<W>, at: u32) {
    each!(quad in QUADS => {
        link.spread(8 * start + 4 * quad, 4, &mut fields.quads[quad], at);
    });
}

/// The signs of the first seven weights of an `eight`.
#[inline(always)]
fn seven_signs<W>(link: &mut impl Link<W>, bit: usize, eight: usize, fields: &mut Fields<W>) {
    link.spread(bit, 4, &mut fields.quads[2 * eight], SIGN_BIT);
    link.spread(bit + 4, 3, &mut fields.quads[2 * eight + 1], SIGN_BIT);
}

/// A word with seven signs for each eight weights, and then a sub-scale.
#[inline(always)]
fn signs_and_sub_scale<W>(link: &mut impl Link<W>, byte: usize, fields: &mut Fields<W>) {
    each!(eight in 4 => {
        seven_signs(link, 8 * byte + 7 * eight, eight, fields);
    });
    link.bits(8 * byte + 28, 4, &mut fields.sub_scales[0], 0);
}

/// A nibble for each 16 weights.
#[inline(always)]
fn sub_scale_nibbles<W>(
    link: &mut impl Link<W>,
    start: usize,
    step: usize,
    fields: &mut Fields<W>,
) {
    each!(group in 2 => {
        element(
            link,
            [start, 2 * step + group],
            4,
            &mut fields.sub_scales[group],
            0,
        );
    });
}

/// The first 16 bytes of Q4_K and Q5_K. Sub-scales and sub-minimums have six bits. Those of the last
/// four steps have their top bits beside those of the first four.
#[inline(always)]
fn scales_and_minimums<W>(link: &mut impl Link<W>, step: usize, fields: &mut Fields<W>) {
    f16(link, 0, &mut fields.scale);
    f16(link, 2, &mut fields.minimum);
    let [sub_scale, sub_minimum] = [&mut fields.sub_scales[0], &mut fields.sub_minimums[0]];
    if step < 4 {
        link.masked(4 + step, 0, 63, sub_scale, 0);
        link.masked(8 + step, 0, 63, sub_minimum, 0);
    } else {
        link.masked(8 + step, 0, 15, sub_scale, 0);
        link.masked(step, 6, 3, sub_scale, 4);
        link.masked(8 + step, 4, 15, sub_minimum, 0);
        link.masked(4 + step, 6, 3, sub_minimum, 4);
    }
}

/// Defines a type with its links.
macro_rules! stored {
    ($($name:ident: |$link:ident, $step:ident, $fields:ident| $body:block)*) => {$(
        pub struct $name;

        impl Stored for $name {
            const TYPE: GgmlType = GgmlType::$name;

            #[inline(always)]
            fn link<W>($link: &mut impl Link<W>, $step: usize, $fields: &mut Fields<W>) $body
        }
    )*};
}

stored! {
    Q4_0: |link, step, fields| {
        f16(link, 0, &mut fields.scale);
        Plane::new(2, 4, 16).link(link, step, fields, 0);
    }
    Q4_1: |link, step, fields| {
        f16(link, 0, &mut fields.scale);
        f16(link, 2, &mut fields.minimum);
        Plane::new(4, 4, 16).link(link, step, fields, 0);
    }
    Q5_0: |link, step, fields| {
        f16(link, 0, &mut fields.scale);
        bit_of_each(link, 2, fields, 4);
        Plane::new(6, 4, 16).link(link, step, fields, 0);
    }
    Q5_1: |link, step, fields| {
        f16(link, 0, &mut fields.scale);
        f16(link, 2, &mut fields.minimum);
        bit_of_each(link, 4, fields, 4);
        Plane::new(8, 4, 16).link(link, step, fields, 0);
    }
    Q8_0: |link, step, fields| {
        f16(link, 0, &mut fields.scale);
        Plane::new(2, 8, 32).link(link, step, fields, 0);
    }
    IQ4_NL: |link, step, fields| {
        Q4_0::link(link, step, fields);
    }
    MXFP4: |link, step, fields| {
        link.bits(0, 8, &mut fields.scale, 0);
        Plane::new(1, 4, 16).link(link, step, fields, 0);
    }
    Q2_K: |link, step, fields| {
        each!(group in 2 => {
            link.masked(2 * step + group, 0, 15, &mut fields.sub_scales[group], 0);
            link.masked(2 * step + group, 4, 15, &mut fields.sub_minimums[group], 0);
        });
        Plane::new(16, 2, 32).link(link, step, fields, 0);
        f16(link, 80, &mut fields.scale);
        f16(link, 82, &mut fields.minimum);
    }
    Q3_K: |link, step, fields| {
        Plane::new(0, 1, 32).link(link, step, fields, 2);
        Plane::new(32, 2, 32).link(link, step, fields, 0);
        each!(group in 2 => {
            let index = 2 * step + group;
            let sub_scale = &mut fields.sub_scales[group];
            element(link, [96 + index % 8, index / 8], 4, sub_scale, 0);
            element(link, [104 + index % 4, index / 4], 2, sub_scale, 4);
        });
        f16(link, 108, &mut fields.scale);
    }
    Q4_K: |link, step, fields| {
        scales_and_minimums(link, step, fields);
        Plane::new(16, 4, 32).link(link, step, fields, 0);
    }
    Q5_K: |link, step, fields| {
        scales_and_minimums(link, step, fields);
        Plane::new(16, 1, 32).link(link, step, fields, 4);
        Plane::new(48, 4, 32).link(link, step, fields, 0);
    }
    Q6_K: |link, step, fields| {
        Plane::new(0, 4, 64).link(link, step, fields, 0);
        Plane::new(128, 2, 32).link(link, step, fields, 4);
        each!(group in 2 => {
            element(link, [192, 2 * step + group], 8, &mut fields.sub_scales[group], 0);
        });
        f16(link, 208, &mut fields.scale);
    }
    IQ4_XS: |link, step, fields| {
        f16(link, 0, &mut fields.scale);
        element(link, [2, step], 2, &mut fields.sub_scales[0], 4);
        element(link, [4, step], 4, &mut fields.sub_scales[0], 0);
        Plane::new(8, 4, 16).link(link, step, fields, 0);
    }
    IQ1_S: |link, step, fields| {
        f16(link, 0, &mut fields.scale);
        let shared = 34 + 2 * step;
        each!(eight in 4 => {
            element(link, [2, 4 * step + eight], 8, &mut fields.indices[eight], 0);
            element(link, [shared, eight], 3, &mut fields.indices[eight], 8);
        });
        element(link, [shared, 4], 3, &mut fields.sub_scales[0], 0);
        element(link, [shared, 15], 1, &mut fields.quads[0], SIGN_BIT);
    }
    IQ1_M: |link, step, fields| {
        each!(eight in 4 => {
            let index = 4 * step + eight;
            element(link, [0, index], 8, &mut fields.indices[eight], 0);
            link.bits(8 * 32 + 4 * index, 3, &mut fields.indices[eight], 8);
            link.bits(8 * 32 + 4 * index + 3, 1, &mut fields.quads[2 * eight], SIGN_BIT);
        });
        // Each of four u16 has four sub-scales, and then a nibble of the scale.
        each!(group in 2 => {
            let index = 2 * step + group;
            element(link, [48 + 2 * (index / 4), index % 4], 3, &mut fields.sub_scales[group], 0);
        });
        each!(nibble in 4 => {
            element(link, [48 + 2 * nibble, 3], 4, &mut fields.scale, 4 * nibble as u32);
        });
    }
    IQ2_XXS: |link, step, fields| {
        f16(link, 0, &mut fields.scale);
        each!(eight in 4 => {
            element(link, [2 + 8 * step, eight], 8, &mut fields.indices[eight], 0);
        });
        signs_and_sub_scale(link, 6 + 8 * step, fields);
    }
    IQ2_XS: |link, step, fields| {
        f16(link, 0, &mut fields.scale);
        each!(eight in 4 => {
            let bit = 8 * 2 + 16 * (4 * step + eight);
            link.bits(bit, 9, &mut fields.indices[eight], 0);
            seven_signs(link, bit + 9, eight, fields);
        });
        sub_scale_nibbles(link, 66, step, fields);
    }
    IQ2_S: |link, step, fields| {
        f16(link, 0, &mut fields.scale);
        each!(eight in 4 => {
            element(link, [2, 4 * step + eight], 8, &mut fields.indices[eight], 0);
            element(link, [66, 4 * step + eight], 2, &mut fields.indices[eight], 8);
        });
        bit_of_each(link, 34 + 4 * step, fields, SIGN_BIT);
        sub_scale_nibbles(link, 74, step, fields);
    }
    IQ3_XXS: |link, step, fields| {
        f16(link, 0, &mut fields.scale);
        each!(quad in QUADS => {
            element(link, [2, QUADS * step + quad], 8, &mut fields.indices[quad], 0);
        });
        signs_and_sub_scale(link, 66 + 4 * step, fields);
    }
    IQ3_S: |link, step, fields| {
        f16(link, 0, &mut fields.scale);
        each!(quad in QUADS => {
            element(link, [2, QUADS * step + quad], 8, &mut fields.indices[quad], 0);
            element(link, [66, QUADS * step + quad], 1, &mut fields.indices[quad], 8);
        });
        bit_of_each(link, 74 + 4 * step, fields, SIGN_BIT);
        element(link, [106, step], 4, &mut fields.sub_scales[0], 0);
    }
}
