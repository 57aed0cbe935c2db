//! Where each of ggml's types keeps its fields. Numbers are offsets in a block, in bytes.
#![allow(non_camel_case_types)]

use crate::fields::{EACH_BYTE, Fields, Link, QUADS};
use moe_core::GgmlType;

/// The layout of one type's blocks. Groups, quads, look-ups and eights are counted from the start of a block.
///
/// Each field is linked alone, so that a kernel can read it just when it is needed.
pub trait Stored: 'static {
    const TYPE: GgmlType;
    /// The sub-scales in a K tile.
    const GROUPS: usize = 0;
    /// The indices of a codebook in a K tile.
    const LOOKUPS: usize = 0;

    /// The whole block's.
    fn scales<W>(link: &mut impl Link<W>, scale: &mut W, minimum: &mut W);

    #[inline(always)]
    fn sub_scales<W>(_: &mut impl Link<W>, _group: usize, _scale: &mut W, _minimum: &mut W) {}

    #[inline(always)]
    fn codes<W>(_: &mut impl Link<W>, _quad: usize, _codes: &mut W) {}

    #[inline(always)]
    fn index<W>(_: &mut impl Link<W>, _lookup: usize, _index: &mut W) {}

    /// The bits that the type stores for the signs of eight weights.
    #[inline(always)]
    fn signs<W>(_: &mut impl Link<W>, _eight: usize, _signs: &mut W) {}

    /// Links all fields of one row's `k_tile`.
    #[inline(always)]
    fn link(link: &mut impl Link, k_tile: usize, fields: &mut Fields) {
        Self::scales(link, &mut fields.scale, &mut fields.minimum);
        for group in 0..Self::GROUPS {
            let (scale, minimum) = (
                &mut fields.sub_scales[group],
                &mut fields.sub_minimums[group],
            );
            Self::sub_scales(link, k_tile * Self::GROUPS + group, scale, minimum);
        }
        for quad in 0..QUADS {
            Self::codes(link, k_tile * QUADS + quad, &mut fields.quads[quad]);
        }
        for lookup in 0..Self::LOOKUPS {
            Self::index(
                link,
                k_tile * Self::LOOKUPS + lookup,
                &mut fields.indices[lookup],
            );
        }
        for eight in 0..QUADS / 2 {
            Self::signs(link, k_tile * QUADS / 2 + eight, &mut fields.signs[eight]);
        }
    }
}

/// `BITS` bits of every code, from the byte `START` on. They lie in runs of `RUN` bytes: a run has one weight
/// in the low bits of each byte, then the weights that follow in its next bits, and so on.
struct Plane<const START: usize, const BITS: usize, const RUN: usize>;

impl<const START: usize, const BITS: usize, const RUN: usize> Plane<START, BITS, RUN> {
    /// Links them with the bits of a quad's `codes` from `at` on.
    #[inline(always)]
    fn link<W>(link: &mut impl Link<W>, quad: usize, codes: &mut W, at: u32) {
        let (weight, per_byte) = (4 * quad, 8 / BITS);
        let byte = START + weight / (per_byte * RUN) * RUN + weight % RUN;
        let shift = weight / RUN % per_byte * BITS;
        link.masked(byte, shift as u32, ((1 << BITS) - 1) * EACH_BYTE, codes, at);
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

/// Defines a type with its constants, and then its links.
macro_rules! stored {
    ($($name:ident $(, $constant:ident = $value:literal)* {$(
        $method:ident($link:ident $(, $place:ident)?; $($field:tt),*) $body:block
    )*})*) => {$(
        pub struct $name;

        impl Stored for $name {
            const TYPE: GgmlType = GgmlType::$name;
            $(const $constant: usize = $value;)*
            $(
                #[inline(always)]
                fn $method<W>($link: &mut impl Link<W>, $($place: usize,)? $($field: &mut W),*) $body
            )*
        }
    )*};
}

stored! {
    Q4_0 {
        scales(link; scale, _) { f16(link, 0, scale) }
        codes(link, quad; codes) { Plane::<2, 4, 16>::link(link, quad, codes, 0) }
    }
    Q4_1 {
        scales(link; scale, minimum) {
            f16(link, 0, scale);
            f16(link, 2, minimum);
        }
        codes(link, quad; codes) { Plane::<4, 4, 16>::link(link, quad, codes, 0) }
    }
    Q5_0 {
        scales(link; scale, _) { f16(link, 0, scale) }
        codes(link, quad; codes) {
            Plane::<6, 4, 16>::link(link, quad, codes, 0);
            link.spread(8 * 2 + 4 * quad, codes, 4);
        }
    }
    Q5_1 {
        scales(link; scale, minimum) { Q4_1::scales(link, scale, minimum) }
        codes(link, quad; codes) {
            Plane::<8, 4, 16>::link(link, quad, codes, 0);
            link.spread(8 * 4 + 4 * quad, codes, 4);
        }
    }
    Q8_0 {
        scales(link; scale, _) { f16(link, 0, scale) }
        codes(link, quad; codes) { Plane::<2, 8, 32>::link(link, quad, codes, 0) }
    }
    IQ4_NL {
        scales(link; scale, _) { f16(link, 0, scale) }
        codes(link, quad; codes) { Q4_0::codes(link, quad, codes) }
    }
    MXFP4 {
        scales(link; scale, _) { link.bits(0, 8, scale, 0) }
        codes(link, quad; codes) { Plane::<1, 4, 16>::link(link, quad, codes, 0) }
    }
    Q2_K, GROUPS = 2 {
        scales(link; scale, minimum) {
            f16(link, 80, scale);
            f16(link, 82, minimum);
        }
        sub_scales(link, group; scale, minimum) {
            link.masked(group, 0, 15, scale, 0);
            link.masked(group, 4, 15, minimum, 0);
        }
        codes(link, quad; codes) { Plane::<16, 2, 32>::link(link, quad, codes, 0) }
    }
    Q3_K, GROUPS = 2 {
        scales(link; scale, _) { f16(link, 108, scale) }
        sub_scales(link, group; scale, _) {
            element(link, [96 + group % 8, group / 8], 4, scale, 0);
            element(link, [104 + group % 4, group / 4], 2, scale, 4);
        }
        codes(link, quad; codes) {
            Plane::<0, 1, 32>::link(link, quad, codes, 2);
            Plane::<32, 2, 32>::link(link, quad, codes, 0);
        }
    }
    Q4_K, GROUPS = 1 {
        scales(link; scale, minimum) { Q4_1::scales(link, scale, minimum) }
        // The scales and minimums have six bits. Those of the last four groups have their top bits beside those of the
        // first four.
        sub_scales(link, group; scale, minimum) {
            if group < 4 {
                link.masked(4 + group, 0, 63, scale, 0);
                link.masked(8 + group, 0, 63, minimum, 0);
            } else {
                link.masked(8 + group, 0, 15, scale, 0);
                link.masked(group, 6, 3, scale, 4);
                link.masked(8 + group, 4, 15, minimum, 0);
                link.masked(4 + group, 6, 3, minimum, 4);
            }
        }
        codes(link, quad; codes) { Plane::<16, 4, 32>::link(link, quad, codes, 0) }
    }
    Q5_K, GROUPS = 1 {
        scales(link; scale, minimum) { Q4_1::scales(link, scale, minimum) }
        sub_scales(link, group; scale, minimum) { Q4_K::sub_scales(link, group, scale, minimum) }
        codes(link, quad; codes) {
            Plane::<16, 1, 32>::link(link, quad, codes, 4);
            Plane::<48, 4, 32>::link(link, quad, codes, 0);
        }
    }
    Q6_K, GROUPS = 2 {
        scales(link; scale, _) { f16(link, 208, scale) }
        sub_scales(link, group; scale, _) { element(link, [192, group], 8, scale, 0) }
        codes(link, quad; codes) {
            Plane::<0, 4, 64>::link(link, quad, codes, 0);
            Plane::<128, 2, 32>::link(link, quad, codes, 4);
        }
    }
    IQ4_XS, GROUPS = 1 {
        scales(link; scale, _) { f16(link, 0, scale) }
        sub_scales(link, group; scale, _) {
            element(link, [2, group], 2, scale, 4);
            element(link, [4, group], 4, scale, 0);
        }
        codes(link, quad; codes) { Plane::<8, 4, 16>::link(link, quad, codes, 0) }
    }
    // Each K tile has a u16 with the top bits of its indices, its sub-scale and its sign.
    IQ1_S, GROUPS = 1, LOOKUPS = 4 {
        scales(link; scale, _) { f16(link, 0, scale) }
        sub_scales(link, group; scale, _) { element(link, [34 + 2 * group, 4], 3, scale, 0) }
        index(link, eight; index) {
            element(link, [2, eight], 8, index, 0);
            element(link, [34 + 2 * (eight / 4), eight % 4], 3, index, 8);
        }
        signs(link, eight; sign) { element(link, [34 + 2 * (eight / 4), 15], 1, sign, 0) }
    }
    // Each of four u16 has four sub-scales, and then a nibble of the scale.
    IQ1_M, GROUPS = 2, LOOKUPS = 4 {
        scales(link; scale, _) {
            element(link, [48, 3], 4, scale, 0);
            element(link, [50, 3], 4, scale, 4);
            element(link, [52, 3], 4, scale, 8);
            element(link, [54, 3], 4, scale, 12);
        }
        sub_scales(link, group; scale, _) { element(link, [48 + 2 * (group / 4), group % 4], 3, scale, 0) }
        index(link, eight; index) {
            element(link, [0, eight], 8, index, 0);
            link.bits(8 * 32 + 4 * eight, 3, index, 8);
        }
        signs(link, eight; sign) { link.bits(8 * 32 + 4 * eight + 3, 1, sign, 0) }
    }
    // Each K tile has four indices, and then a word with their signs and its sub-scale.
    IQ2_XXS, GROUPS = 1, LOOKUPS = 4 {
        scales(link; scale, _) { f16(link, 0, scale) }
        sub_scales(link, group; scale, _) { element(link, [6 + 8 * group, 7], 4, scale, 0) }
        index(link, eight; index) { element(link, [2 + 8 * (eight / 4), eight % 4], 8, index, 0) }
        signs(link, eight; signs) { element(link, [6 + 8 * (eight / 4), eight % 4], 7, signs, 0) }
    }
    IQ2_XS, GROUPS = 2, LOOKUPS = 4 {
        scales(link; scale, _) { f16(link, 0, scale) }
        sub_scales(link, group; scale, _) { element(link, [66, group], 4, scale, 0) }
        index(link, eight; index) { link.bits(8 * 2 + 16 * eight, 9, index, 0) }
        signs(link, eight; signs) { link.bits(8 * 2 + 16 * eight + 9, 7, signs, 0) }
    }
    IQ2_S, GROUPS = 2, LOOKUPS = 4 {
        scales(link; scale, _) { f16(link, 0, scale) }
        sub_scales(link, group; scale, _) { element(link, [74, group], 4, scale, 0) }
        index(link, eight; index) {
            element(link, [2, eight], 8, index, 0);
            element(link, [66, eight], 2, index, 8);
        }
        signs(link, eight; signs) { element(link, [34, eight], 8, signs, 0) }
    }
    // Each K tile has a word of signs and a sub-scale, as in IQ2_XXS.
    IQ3_XXS, GROUPS = 1, LOOKUPS = 8 {
        scales(link; scale, _) { f16(link, 0, scale) }
        sub_scales(link, group; scale, _) { element(link, [66 + 4 * group, 7], 4, scale, 0) }
        index(link, quad; index) { element(link, [2, quad], 8, index, 0) }
        signs(link, eight; signs) { element(link, [66 + 4 * (eight / 4), eight % 4], 7, signs, 0) }
    }
    IQ3_S, GROUPS = 1, LOOKUPS = 8 {
        scales(link; scale, _) { f16(link, 0, scale) }
        sub_scales(link, group; scale, _) { element(link, [106, group], 4, scale, 0) }
        index(link, quad; index) {
            element(link, [2, quad], 8, index, 0);
            element(link, [66, quad], 1, index, 8);
        }
        signs(link, eight; signs) { element(link, [74, eight], 8, signs, 0) }
    }
}
