//! The packed format of each type, and its kernels.

use crate::books::HasBook;
use crate::packed::Packed;
use crate::packed::codebook::Codebook;
use crate::packed::codes::{Bits, Nibbles, NonLinear, TwiceE2m1};
use crate::packed::scales::{HalvedPowers, Halves, SignedBytes, WithMinimums};
use crate::packed::wide::{WideNibbles, WideScales};
use crate::repack::{
    LookedUp, NegatedMinimum, OffsetBytes, Repack, SignedSubScales, SpreadSigns, Unchanged,
};
use crate::stored;
use moe_core::backend::{KernelTable, Source, View};
use moe_core::{GgmlType, Result};
use std::sync::LazyLock;

/// The kernels of one type.
pub struct Tables {
    pub packed: LazyLock<KernelTable>,
    pub in_place: LazyLock<KernelTable>,
}

/// For each type: the name of its table, its recoding, and its codes and scales.
macro_rules! formats {
    ($($type:ident $name:literal: $recoding:ty, $codes:ty, $scales:ty;)*) => {
        $(static $type: Tables = Tables {
            packed: LazyLock::new(|| {
                KernelTable::of::<Packed<$codes, $scales>>($name).bytes().byte_slabs().build()
            }),
            in_place: LazyLock::new(|| {
                KernelTable::in_place::<Repack<stored::$type, $recoding, $codes, $scales>>($name)
            }),
        };)*

        /// The tables of a type at its own width. Plain floats have none here.
        pub fn tables(ggml_type: GgmlType) -> Option<&'static Tables> {
            match ggml_type {
                $(GgmlType::$type => Some(&$type),)*
                _ => None,
            }
        }

        fn at_own_width<'a>(view: &View<'_, 'a>, ggml_type: GgmlType) -> Result<Source<'a>> {
            Ok(match ggml_type {
                $(GgmlType::$type => {
                    let stored = view.blocks::<Repack<stored::$type, $recoding, $codes, $scales>>()?;
                    Source::new(&$type.packed, stored)
                })*
                _ => return Err(view.weight.unexpected("a quantized type that has kernels")),
            })
        }
    };
}

formats! {
    Q4_0 "q4_0": Unchanged, Bits<4>, Halves<false>;
    Q4_1 "q4_1": Unchanged, Bits<4>, Halves<true>;
    Q5_0 "q5_0": Unchanged, Bits<5>, Halves<false>;
    Q5_1 "q5_1": Unchanged, Bits<5>, Halves<true>;
    Q8_0 "q8_0": OffsetBytes, Bits<8>, Halves<false>;
    IQ4_NL "iq4_nl": Unchanged, Nibbles<NonLinear>, Halves<false>;
    MXFP4 "mxfp4-gguf": Unchanged, Nibbles<TwiceE2m1>, HalvedPowers;
    Q2_K "q2_k": NegatedMinimum, Bits<2>, WithMinimums<16>;
    Q3_K "q3_k": SignedSubScales, Bits<3>, SignedBytes<16>;
    Q4_K "q4_k": NegatedMinimum, Bits<4>, WithMinimums<32>;
    Q5_K "q5_k": NegatedMinimum, Bits<5>, WithMinimums<32>;
    Q6_K "q6_k": Unchanged, Bits<6>, SignedBytes<16>;
    IQ4_XS "iq4_xs": SignedSubScales, Nibbles<NonLinear>, SignedBytes<32>;
    IQ1_S "iq1_s": SpreadSigns<stored::IQ1_S>, Codebook<stored::IQ1_S>, Codebook<stored::IQ1_S>;
    IQ1_M "iq1_m": SpreadSigns<stored::IQ1_M>, Codebook<stored::IQ1_M>, Codebook<stored::IQ1_M>;
    IQ2_XXS "iq2_xxs": SpreadSigns<stored::IQ2_XXS>, Codebook<stored::IQ2_XXS>, Codebook<stored::IQ2_XXS>;
    IQ2_XS "iq2_xs": SpreadSigns<stored::IQ2_XS>, Codebook<stored::IQ2_XS>, Codebook<stored::IQ2_XS>;
    IQ2_S "iq2_s": SpreadSigns<stored::IQ2_S>, Codebook<stored::IQ2_S>, Codebook<stored::IQ2_S>;
    IQ3_XXS "iq3_xxs": SpreadSigns<stored::IQ3_XXS>, Codebook<stored::IQ3_XXS>, Codebook<stored::IQ3_XXS>;
    IQ3_S "iq3_s": SpreadSigns<stored::IQ3_S>, Codebook<stored::IQ3_S>, Codebook<stored::IQ3_S>;
}

/// For widened codebook types, in groups of 16 and of 32.
pub static WIDE: LazyLock<[KernelTable; 2]> =
    LazyLock::new(|| [wide_table::<16>(), wide_table::<32>()]);

fn wide_table<const GROUP: usize>() -> KernelTable {
    KernelTable::of::<Packed<WideNibbles, WideScales<GROUP>>>("iq-wide")
        .bytes()
        .byte_slabs()
        .build()
}

fn widened<'a, T: HasBook, const GROUP: usize>(view: &View<'_, 'a>) -> Result<Source<'a>> {
    const { assert!(GROUP == T::BOOK.group) };
    let stored = view.blocks::<Repack<T, LookedUp<T>, WideNibbles, WideScales<GROUP>>>()?;
    Ok(Source::new(&WIDE[GROUP / 32], stored))
}

/// The blocks of a quantized type, with their kernels.
pub fn source<'a>(
    view: &View<'_, 'a>,
    ggml_type: GgmlType,
    widens_codebooks: bool,
) -> Result<Source<'a>> {
    let source = match (ggml_type, widens_codebooks) {
        (GgmlType::IQ1_S, true) => widened::<stored::IQ1_S, 32>(view),
        (GgmlType::IQ1_M, true) => widened::<stored::IQ1_M, 16>(view),
        (GgmlType::IQ2_XXS, true) => widened::<stored::IQ2_XXS, 32>(view),
        (GgmlType::IQ2_XS, true) => widened::<stored::IQ2_XS, 16>(view),
        (GgmlType::IQ2_S, true) => widened::<stored::IQ2_S, 16>(view),
        (GgmlType::IQ3_XXS, true) => widened::<stored::IQ3_XXS, 32>(view),
        (GgmlType::IQ3_S, true) => widened::<stored::IQ3_S, 32>(view),
        _ => at_own_width(view, ggml_type),
    }?;
    // Widening is a way to pack, so it has no bearing on weights in place.
    let tables = tables(ggml_type).expect("a type that has a source has tables");
    Ok(source.in_place(&tables.in_place))
}
