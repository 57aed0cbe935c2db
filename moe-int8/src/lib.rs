//! Mixture-of-Experts layers with symmetric int8 weights, scaled by channel or by group.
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

#[cfg(feature = "testing")]
#[doc(hidden)]
#[allow(missing_docs)]
pub mod samples;

moe_core::export_api!();

use moe_core::internal::{Codec, Grid, Integer, Quantizer, Simd, Source, View};
use std::sync::LazyLock;

/// The backend for `I8` weights, or for [`Packing::CompressedTensors`] words. Scales are `[N, groups]`, or just one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Int8;

impl Backend for Int8 {
    fn read<'a>(&self, view: &View<'_, 'a>) -> Result<Source<'a>> {
        view.require_symmetric()?;
        let source = match (view.packed_codes(8)?, view.stated.packing) {
            (codes, Packing::CompressedTensors) => Source::new(&CODEC, codes).flipped(0x8080_8080),
            (codes, _) if view.weight.dtype() == Dtype::I8 => Source::new(&CODEC, codes),
            _ => return Err(view.weight.unexpected("I8 weights")),
        };
        let one = Some(view.required_scales()?)
            .filter(|scales| scales.dtype().is_float() && view.stated.group.is_none());
        if let Some(scale) = one.and_then(|scales| Grid::plain(scales, [1, 1], false).ok()) {
            return source.scaled(scale, view.shape, None);
        }
        let (scales, group) = view.group_scales(view.transposed)?;
        source.scaled(scales, [1, group], view.group_index)
    }
}

/// What `--quantize int8` makes.
#[doc(hidden)]
pub fn quantizer() -> Quantizer {
    Quantizer::new(&CODEC, 128, 0)
}

static CODEC: LazyLock<Codec> = LazyLock::new(|| {
    Codec::new::<Signed>("int8")
        .lifted::<Signed>()
        .bytes::<Signed>()
});

struct Signed;

impl Integer for Signed {
    const BITS: usize = 8;
    const FILL: i32 = 0;
    const OFFSET: f32 = 128.0;
    const PEAK: usize = 255;

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, words: S::V, _: usize) -> S::V {
        s.xor(words, s.splat_bits(0x8080_8080))
    }

    #[inline(always)]
    fn signed<S: Simd>(_: S, words: S::V, _: S::V, _: usize) -> S::V {
        words
    }
}
