//! Mixture-of-Experts layers with symmetric int4 weights, as Kimi-K2-Thinking and K2.5 ship them.
//!
//! ```
//! use moe_k2::{Batch, Config, K2, Mlp, Projection, Tensor, Weights, Workspace};
//!
//! // Four experts, two a token, with H = I = 64. Every weight is 1/64.
//! let (codes, scales) = ([0x99u8; 4 * 64 * 32], [1f32 / 64.0; 4 * 64 * 2]);
//! let matrix = Projection::new(Tensor::new(&codes, &[4, 64, 32])?).scales(Tensor::new(&scales, &[4, 64, 2])?);
//! let weights = Weights::stacked(Mlp::separate(matrix.clone(), matrix.clone(), matrix));
//! let experts = Config::new(4, 2, 64, 64).plan()?.check(&K2, &weights)?.load()?;
//!
//! let mut output = [0f32; 64];
//! experts.forward(&mut Workspace::new(), Batch::new(&[1f32; 64], &[0, 3], &[0.5, 0.5]), &mut output)?;
//! assert!((output[0] - 0.731).abs() < 3e-3);
//! # Ok::<(), moe_k2::Error>(())
//! ```

#[cfg(feature = "selftest")]
#[doc(hidden)]
#[allow(missing_docs)]
pub mod samples;

moe_core::export_api!();

use moe_core::backend::{
    Grouped, GroupedMatrix, GroupedTables, IntegerCode, KernelTable, QuantizeInto, Quantizer, Simd,
    Source, View, bare_nibbles, nibbles,
};
use std::sync::LazyLock;

/// The backend for int4 stored as `value + 8`, or as [`Packing::Signed`], low nibble first, in integers
/// of any width. Scales are `[N, groups]`.
#[derive(Clone, Copy, Debug, Default)]
pub struct K2;

impl Backend for K2 {
    fn read<'a>(&self, view: &View<'_, 'a>) -> Result<Source<'a>> {
        view.require_symmetric()?;
        let mut codes = GroupedMatrix::new(view.packed_codes(4)?);
        if view.stated.packing == Packing::Signed {
            // Flipping the top bit of a nibble in two's complement adds 8 to it.
            codes = codes.flipped(0x8888_8888);
        }
        let (scales, group) = view.group_scales(view.transposed)?;
        let matrix = codes.scaled(scales, [1, group], view.group_index)?;
        Ok(TABLES.source(matrix))
    }
}

/// What `--quantize int4` makes.
pub fn quantize_into() -> QuantizeInto {
    QuantizeInto {
        table: &TABLES.whole_k_tiles,
        quantizer: Quantizer {
            bits: 4,
            group: 32,
            offset: 8,
        },
    }
}

static TABLES: LazyLock<GroupedTables> = LazyLock::new(|| GroupedTables {
    whole_k_tiles: KernelTable::of::<Grouped<Symmetric>>("k2").bytes().build(),
    by_16: KernelTable::of::<Grouped<Symmetric, 16>>("k2")
        .bytes()
        .build(),
    by_8: KernelTable::of::<Grouped<Symmetric, 8>>("k2").build(),
});

struct Symmetric;

impl IntegerCode for Symmetric {
    const BITS: usize = 4;
    const SIGNED_SHIFT: i32 = 3;
    const UNSIGNED_OFFSET: f32 = 8.0;
    const LARGEST_UNSIGNED: usize = 15;

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, words: S::V, nibble: usize) -> S::V {
        bare_nibbles(s, words, nibble)
    }

    #[inline(always)]
    fn signed<S: Simd>(s: S, words: S::V, _: S::V, nibble: usize) -> S::V {
        const EIGHTFOLD: [i8; 16] = [
            -64, -56, -48, -40, -32, -24, -16, -8, 0, 8, 16, 24, 32, 40, 48, 56,
        ];
        s.lookup_nibbles(EIGHTFOLD, nibbles(s, words, nibble))
    }
}
