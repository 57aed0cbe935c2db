//! 8-bit GPTQ. Symmetric weights are int8. With other zero points, a value takes nine bits.

use moe_core::Result;
use moe_core::backend::{
    Along, Code, CodeView, Grouped, GroupedMatrix, GroupedTables, KernelTable, Simd, Source, View,
    ZERO_BYTE,
};
use std::sync::LazyLock;

pub fn read<'a>(view: &View<'_, 'a>) -> Result<Source<'a>> {
    view.require_integers(8)?;
    let codes = CodeView::new(view.weight, 8, Along::Columns, view.shape, true)?;
    let codes = GroupedMatrix::new(codes);
    let (scales, group) = view.group_scales(true)?;
    let (tables, codes) = match view.is_centred_gptq(8, scales.shape())? {
        true => (&crate::TABLES, codes.flipped(crate::TOP_BITS)),
        false => (&TABLES, view.with_gptq_zeros(codes, 8, scales.shape())?),
    };
    Ok(tables.source(codes.scaled(scales, [1, group], view.group_index)?))
}

pub static TABLES: LazyLock<GroupedTables> = LazyLock::new(|| GroupedTables {
    whole_k_tiles: KernelTable::of::<Grouped<Asymmetric>>("uint8").build(),
    by_16: KernelTable::of::<Grouped<Asymmetric, 16>>("uint8").build(),
    by_8: KernelTable::of::<Grouped<Asymmetric, 8>>("uint8").build(),
});

/// An unsigned byte, less its zero point.
struct Asymmetric;

impl Code for Asymmetric {
    const BITS: usize = 8;
    const ZERO_POINTS: bool = true;
    const IS_FLOAT: bool = false;
    // Equal codes in a group round alike, which acts as a bias where many weights have one code.
    const I16_BIAS: f32 = 1.0 / 8.0;

    #[inline(always)]
    fn value<S: Simd>(s: S, words: S::V, zero_point: S::V, k: usize) -> S::V {
        let code = s.pick_bytes(words, [k as u8, ZERO_BYTE, ZERO_BYTE, ZERO_BYTE]);
        s.float_from_i32(s.sub_i32(code, zero_point))
    }
}
