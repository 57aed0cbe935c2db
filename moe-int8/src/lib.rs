//! Mixture-of-Experts layers with int8 weights, scaled by channel or by group, and with 8-bit GPTQ.
//!
//! ```
//! use moe_int8::{Batch, Config, Int8, Mlp, Projection, Tensor, Weights, Workspace};
//!
//! // Four experts, two a token, with H = I = 64. Every weight is 1/64.
//! let (codes, scales) = ([100i8; 4 * 64 * 64], [0.01f32 / 64.0; 4 * 64]);
//! let matrix = Projection::new(Tensor::new(&codes, &[4, 64, 64])?).scales(Tensor::new(&scales, &[4, 64])?);
//! let weights = Weights::stacked(Mlp::separate(matrix.clone(), matrix.clone(), matrix));
//! let experts = Config::new(4, 2, 64, 64).plan()?.check(&Int8, &weights)?.load()?;
//!
//! let mut output = [0f32; 64];
//! experts.forward(&mut Workspace::new(), Batch::new(&[1f32; 64], &[0, 3], &[0.5, 0.5]), &mut output)?;
//! assert!((output[0] - 0.731).abs() < 3e-3);
//! # Ok::<(), moe_int8::Error>(())
//! ```

mod gptq;
#[cfg(feature = "selftest")]
#[doc(hidden)]
#[allow(missing_docs)]
pub mod samples;

moe_core::export_api!();

use moe_core::backend::{
    CodeView, Grouped, GroupedMatrix, GroupedTables, IntegerCode, KernelTable, QuantizeInto,
    Quantizer, Simd, Source, View,
};
use std::sync::LazyLock;

/// The backend for `I8` weights, or for [`Packing::CompressedTensors`] words. Scales are
/// `[N, groups]`, or just one. It also reads GPTQ's packings with 8 bits, which may have zero points.
#[derive(Clone, Copy, Debug, Default)]
pub struct Int8;

/// Flipping these turns bytes that are offset by 128 into signed ones, and back.
const TOP_BITS: u32 = 0x8080_8080;

impl Backend for Int8 {
    fn read<'a>(&self, view: &View<'_, 'a>) -> Result<Source<'a>> {
        if view.is_gptq() {
            return gptq::read(view);
        }
        view.require_symmetric()?;
        let codes = GroupedMatrix::new(view.packed_codes(8)?);
        let codes = match view.stated.packing {
            Packing::CompressedTensors => codes.flipped(TOP_BITS),
            _ if view.weight.dtype() == Dtype::I8 => codes,
            _ => return Err(view.weight.unexpected("I8 weights")),
        };
        let scales = view.required_scales()?;
        let may_be_one = scales.dtype().is_float() && view.stated.group.is_none();
        if may_be_one && let Ok(scale) = CodeView::plain(scales, [1, 1], false) {
            return Ok(TABLES.source(codes.scaled(scale, view.shape, None)?));
        }
        let (scales, group) = view.group_scales(view.transposed)?;
        Ok(TABLES.source(codes.scaled(scales, [1, group], view.group_index)?))
    }
}

/// What `--quantize int8` makes.
pub fn quantize_into() -> QuantizeInto {
    QuantizeInto {
        table: &TABLES.whole_k_tiles,
        quantizer: Quantizer {
            bits: 8,
            group: 128,
            offset: 0,
        },
    }
}

static TABLES: LazyLock<GroupedTables> = LazyLock::new(|| GroupedTables {
    whole_k_tiles: KernelTable::of::<Grouped<Signed>>("int8")
        .prescaled()
        .bytes()
        .build(),
    by_16: KernelTable::of::<Grouped<Signed, 16>>("int8")
        .prescaled()
        .build(),
    by_8: KernelTable::of::<Grouped<Signed, 8>>("int8").build(),
});

struct Signed;

impl IntegerCode for Signed {
    const BITS: usize = 8;
    const SIGNED_SHIFT: i32 = 0;
    const UNSIGNED_OFFSET: f32 = 128.0;
    const LARGEST_UNSIGNED: usize = 255;
    const AVOIDS_PAIRS: bool = true;

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, words: S::V, _: usize) -> S::V {
        s.xor(words, s.splat_bits(TOP_BITS))
    }

    #[inline(always)]
    fn signed<S: Simd>(_: S, words: S::V, _: S::V, _: usize) -> S::V {
        words
    }
}
