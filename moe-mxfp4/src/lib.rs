//! Mixture-of-Experts layers with MXFP4 weights: E2M1 codes, and a power of two for each 32 of
//! them.
//!
//! ```
//! use moe_mxfp4::{Batch, Config, Mlp, Mxfp4, Projection, Tensor, Weights, Workspace};
//!
//! // Four experts, two a token, with H = I = 64. Every weight is 1/64.
//! let (codes, scales) = ([0x22u8; 4 * 64 * 32], [121u8; 4 * 64 * 2]);
//! let matrix = Projection::new(Tensor::new(&codes, &[4, 64, 32])?).scales(Tensor::new(&scales, &[4, 64, 2])?);
//! let weights = Weights::stacked(Mlp::separate(matrix.clone(), matrix.clone(), matrix));
//! let experts = Config::new(4, 2, 64, 64).plan()?.check(&Mxfp4, &weights)?.load()?;
//!
//! let mut output = [0f32; 64];
//! experts.forward(&mut Workspace::new(), Batch::new(&[1f32; 64], &[0, 3], &[0.5, 0.5]), &mut output)?;
//! assert!((output[0] - 0.731).abs() < 3e-3);
//! # Ok::<(), moe_mxfp4::Error>(())
//! ```

#[cfg(feature = "selftest")]
#[doc(hidden)]
#[allow(missing_docs)]
pub mod samples;

moe_core::export_api!();

use moe_core::backend::{CodeView, E2m1, Grouped, GroupedMatrix, KernelTable, Source, View};
use std::sync::LazyLock;

/// The backend for codes `[N, K/2]` or `[N, K/32, 16]`, low nibble first, with scales `[N, K/32]`
/// in `U8` or `F8_E8M0`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mxfp4;

const GROUP: usize = 32;

impl Backend for Mxfp4 {
    fn read<'a>(&self, view: &View<'_, 'a>) -> Result<Source<'a>> {
        let scales = view.required_scales()?;
        let [rows, columns] = view.shape;
        if let Some(group) = view.stated.group.filter(|&group| group != GROUP) {
            return Err(view.refuse("group size", GROUP, group));
        }
        if !scales.dtype().is_float() && !matches!(scales.dtype(), Dtype::U8 | Dtype::F8E8M0) {
            return Err(scales.unexpected("power-of-two scales in U8 or F8_E8M0"));
        }
        view.require_symmetric()?;
        // gpt-oss keeps each group in a dimension of its own, and the outputs first whatever its
        // BF16 form does.
        let blocks = Some(view.weight)
            .filter(|weight| weight.shape().len() == 3)
            .and_then(Tensor::join_last);
        let view = View {
            weight: blocks.as_ref().unwrap_or(view.weight),
            transposed: view.transposed && blocks.is_none(),
            ..*view
        };
        let scales = CodeView::plain(scales, [rows, columns.div_ceil(GROUP)], view.transposed)?;
        let codes = GroupedMatrix::new(view.packed_codes(4)?);
        Ok(Source::new(&TABLE, codes.scaled(scales, [1, GROUP], None)?))
    }
}

static TABLE: LazyLock<KernelTable> =
    LazyLock::new(|| KernelTable::of::<Grouped<E2m1>>("mxfp4").bytes().build());
