//! Mixture-of-Experts layers with NVFP4 weights: E2M1 codes, an E4M3 scale for each 16 of them, and
//! a global scale for each projection.
//!
//! ```
//! use moe_nvfp4::{Batch, Config, Dtype, Mlp, Nvfp4, Projection, Tensor, Weights, Workspace};
//!
//! // Four experts, two a token, with H = I = 64. Every weight is 1/64.
//! let (codes, scales, global) = ([0x22u8; 4 * 64 * 32], [0x38u8; 4 * 64 * 4], [1f32 / 64.0; 4]);
//! let matrix = Projection::new(Tensor::new(&codes, &[4, 64, 32])?)
//!     .scales(Tensor::from_bytes(&scales, Dtype::F8E4M3, &[4, 64, 4])?)
//!     .global_scale(Tensor::new(&global, &[4])?);
//! let weights = Weights::stacked(Mlp::separate(matrix.clone(), matrix.clone(), matrix));
//! let experts = Config::new(4, 2, 64, 64).plan()?.check(&Nvfp4, &weights)?.load()?;
//!
//! let mut output = [0f32; 64];
//! experts.forward(&mut Workspace::new(), Batch::new(&[1f32; 64], &[0, 3], &[0.5, 0.5]), &mut output)?;
//! assert!((output[0] - 0.731).abs() < 3e-3);
//! # Ok::<(), moe_nvfp4::Error>(())
//! ```

#[cfg(feature = "selftest")]
#[doc(hidden)]
#[allow(missing_docs)]
pub mod samples;

moe_core::export_api!();

use moe_core::backend::{
    CodeView, E2m1, Grouped, GroupedMatrix, KTile, KernelTable, Role, Scales, Simd, Source, View,
};
use std::sync::LazyLock;

/// The backend for codes `[N, K/2]`, low nibble first, with scales `[N, K/16]` in `F8_E4M3` and a
/// [global scale](Projection::global_scale) or [divisor](Projection::global_divisor).
///
/// Gate and up may have a global scale each when they are halves of one tensor.
#[derive(Clone, Copy, Debug, Default)]
pub struct Nvfp4;

const GROUP: usize = 16;

impl Backend for Nvfp4 {
    fn read<'a>(&self, view: &View<'_, 'a>) -> Result<Source<'a>> {
        let [rows, columns] = view.shape;
        let scales = match view.scales {
            Some(scales) if scales.dtype() == Dtype::F8E4M3 => scales,
            Some(scales) => return Err(scales.unexpected("NVFP4's scales in F8_E4M3")),
            None => return Err(view.refuse("scales", "a tensor of scales", "none")),
        };
        if let Some(group) = view.stated.group.filter(|&group| group != GROUP) {
            return Err(view.refuse("group size", GROUP, group));
        }
        if let Some(index) = view.group_index {
            return Err(view.refuse("NVFP4", "groups in order", index.name()));
        }
        view.require_symmetric()?;
        let codes = GroupedMatrix::new(view.packed_codes(4)?);
        let scales = CodeView::plain(scales, [rows, columns.div_ceil(GROUP)], view.transposed)?;
        let matrix = codes.scaled_in_groups_of(GROUP, scales)?;
        let (role, factors) = global_factors(view)?;
        Ok(Source::new(&TABLE, matrix).times(role, factors))
    }
}

/// What the decoder's weights are to be multiplied by, with the role of the tensor that says so.
fn global_factors(view: &View) -> Result<(Role, Vec<f32>)> {
    const EXPECTED: &str = "one of weight_scale_2 and weight_global_scale";
    let (role, tensor) = match [Role::GLOBAL_SCALE, Role::GLOBAL_DIVISOR].map(|it| view.extra(it)) {
        [Some(scale), None] => (Role::GLOBAL_SCALE, scale),
        [None, Some(divisor)] => (Role::GLOBAL_DIVISOR, divisor),
        [None, None] => return Err(view.refuse("NVFP4's global scale", EXPECTED, "neither")),
        _ => return Err(view.refuse("NVFP4's global scale", EXPECTED, "both")),
    };
    let of_halves = tensor.shaped(&[2]).filter(|_| view.halves);
    let stored = of_halves.map_or_else(|| tensor.expect_shape(&[]), Ok)?;
    let factor = |value: f32| {
        let factor = match role {
            Role::GLOBAL_SCALE => E4m3::SHRUNK_BY * value,
            _ => E4m3::SHRUNK_BY / value,
        };
        let error = || Error::mismatch(tensor.name(), "a finite global scale", value);
        factor.is_finite().then_some(factor).ok_or_else(error)
    };
    let factors = stored.to_finite()?.into_iter().map(factor);
    Ok((role, factors.collect::<Result<_>>()?))
}

static TABLE: LazyLock<KernelTable> = LazyLock::new(|| {
    KernelTable::of::<Grouped<E2m1, GROUP, E4m3>>("nvfp4")
        .bytes()
        .build()
});

/// The scales of groups.
struct E4m3;

impl E4m3 {
    /// The scales are read as this many times smaller, which the global factor makes up for.
    const SHRUNK_BY: f32 = 256.0;
}

impl Scales for E4m3 {
    const BYTES: Option<usize> = Some(1);
    const SIGNIFICANT_BITS: u32 = 4;

    #[inline(always)]
    fn read<S: Simd>(s: S, k_tile: KTile, offset: usize) -> S::V {
        s.widen_e4m3(k_tile.header_bytes(offset))
    }
}
