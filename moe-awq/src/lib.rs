//! Mixture-of-Experts layers with int4 weights and zero points: AutoAWQ, GPTQ and asymmetric
//! compressed-tensors.
//!
//! ```
//! use moe_awq::{Awq, Batch, Config, Mlp, Packing, Projection, Tensor, Weights, Workspace};
//!
//! // Four experts, two a token, with H = I = 64. Every weight is 1/64.
//! let (codes, zeros, scales) = ([0x3333_3333; 4 * 64 * 8], [0x2222_2222; 4 * 8], [1f32 / 64.0; 4 * 64]);
//! let matrix = Projection::new(Tensor::new::<i32>(&codes, &[4, 64, 8])?)
//!     .zeros(Tensor::new::<i32>(&zeros, &[4, 1, 8])?)
//!     .scales(Tensor::new(&scales, &[4, 1, 64])?)
//!     .packing(Packing::AwqGemm);
//! let weights = Weights::stacked(Mlp::separate(matrix.clone(), matrix.clone(), matrix));
//! let experts = Config::new(4, 2, 64, 64).plan()?.check(&Awq, &weights)?.load()?;
//!
//! let mut output = [0f32; 64];
//! experts.forward(&mut Workspace::new(), Batch::new(&[1f32; 64], &[0, 3], &[0.5, 0.5]), &mut output)?;
//! assert!((output[0] - 0.731).abs() < 3e-3);
//! # Ok::<(), moe_awq::Error>(())
//! ```

#[cfg(feature = "selftest")]
#[doc(hidden)]
#[allow(missing_docs)]
pub mod samples;

moe_core::export_api!();

use moe_core::backend::{
    Along, CodeView, Grouped, GroupedMatrix, GroupedTables, IntegerCode, KernelTable, Simd, Source,
    View, Zeros, bare_nibbles,
};
use std::sync::LazyLock;

/// The backend for int4 with a zero point for each group. The stated [`Packing`] gives the shapes
/// of the tensors.
#[derive(Clone, Copy, Debug, Default)]
pub struct Awq;

/// AutoAWQ's GEMM layout keeps output `i` of each eight in this nibble.
const GEMM: Along = Along::ShuffledRows([0, 4, 1, 5, 2, 6, 3, 7]);

impl Backend for Awq {
    fn read<'a>(&self, view: &View<'_, 'a>) -> Result<Source<'a>> {
        view.require_integers(4)?;
        let packing = view.stated.packing;
        let trimmed = if packing == Packing::AwqGemv {
            without_padding(view)
        } else {
            None
        };
        let mut view = *view;
        if let Some((scales, zeros)) = &trimmed {
            view.scales = Some(scales);
            view.zeros = Some(zeros);
        }
        // GEMM and GPTQ tensors have the inputs first of themselves.
        view.transposed |= view.is_gptq() || packing == Packing::AwqGemm;
        let along = if packing == Packing::AwqGemm {
            GEMM
        } else {
            Along::Columns
        };
        let codes = CodeView::new(view.weight, 4, along, view.shape, view.transposed)?;
        let (scales, group) = view.group_scales(view.transposed)?;
        let matrix = with_zeros(GroupedMatrix::new(codes), &view, scales.shape())?;
        Ok(TABLES.source(matrix.scaled(scales, [1, group], view.group_index)?))
    }
}

/// Gives `matrix` its zero points, of `shape`: outputs and groups.
fn with_zeros<'a>(
    matrix: GroupedMatrix<'a>,
    view: &View<'_, 'a>,
    shape: [usize; 2],
) -> Result<GroupedMatrix<'a>> {
    if view.is_gptq() {
        return view.with_gptq_zeros(matrix, 4, shape);
    }
    let zeros = view.required_zeros()?;
    let packed = |along| CodeView::new(zeros, 4, along, shape, view.transposed);
    let zeros = match view.stated.packing {
        Packing::AwqGemm => Zeros::Stored(packed(GEMM)?, 0),
        Packing::AwqGemv => Zeros::Stored(packed(Along::Columns)?, 0),
        // compressed-tensors once left them unpacked and signed.
        _ if zeros.dtype() == Dtype::I8 => {
            Zeros::Stored(CodeView::plain(zeros, shape, view.transposed)?, 8)
        }
        _ => Zeros::Stored(packed(Along::Rows)?, 0),
    };
    Ok(matrix.with_zeros(zeros))
}

/// The GEMV layout pads its groups to a multiple of 8, 16 or 32. Gives its scales and zero points
/// without that.
fn without_padding<'a>(view: &View<'_, 'a>) -> Option<(Tensor<'a>, Tensor<'a>)> {
    let groups = view.shape[1].div_ceil(view.stated.group?.max(1));
    let zeros = view.zeros?;
    let padded = *view.scales?.shape().get(1)?;
    [8, 16, 32]
        .iter()
        .find(|&&multiple| groups.next_multiple_of(multiple) == padded)?;
    Some((
        view.scales?.narrowed(1, groups)?,
        zeros.narrowed(1, groups.div_ceil(2 * zeros.dtype().size()))?,
    ))
}

static TABLES: LazyLock<GroupedTables> = LazyLock::new(|| GroupedTables {
    whole_k_tiles: KernelTable::of::<Grouped<Asymmetric>>("awq")
        .bytes()
        .build(),
    by_16: KernelTable::of::<Grouped<Asymmetric, 16>>("awq")
        .bytes()
        .build(),
    by_8: KernelTable::of::<Grouped<Asymmetric, 8>>("awq").build(),
});

struct Asymmetric;

impl IntegerCode for Asymmetric {
    const BITS: usize = 4;
    const ZERO_POINTS: bool = true;
    const SIGNED_SHIFT: i32 = 3;
    const UNSIGNED_OFFSET: f32 = 0.0;
    const LARGEST_UNSIGNED: usize = 15;

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, words: S::V, nibble: usize) -> S::V {
        bare_nibbles(s, words, nibble)
    }

    #[inline(always)]
    fn signed<S: Simd>(s: S, words: S::V, zero_point: S::V, nibble: usize) -> S::V {
        // Either nibble goes to bits 3 to 6, which makes it eight times as large.
        let shifted = if nibble == 0 {
            s.shl(words, 3)
        } else {
            s.shr(words, 1)
        };
        let eightfold = s.and(shifted, s.splat_bits(0x7878_7878));
        let in_each_byte = s.pick_bytes(s.shl(zero_point, 3), [0; 4]);
        s.sub_i8(eightfold, in_each_byte)
    }
}
