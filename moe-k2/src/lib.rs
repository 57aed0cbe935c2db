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

#[cfg(feature = "testing")]
#[doc(hidden)]
#[allow(missing_docs)]
pub mod samples;

moe_core::export_api!();

use moe_core::internal::{Codec, Integer, Quantizer, Simd, Source, View, bare_nibbles, nibbles};
use std::sync::LazyLock;

/// The backend for int4 stored as `value + 8`, low nibble first, in integers of any width. Scales are `[N, groups]`.
#[derive(Clone, Copy, Debug, Default)]
pub struct K2;

impl Backend for K2 {
    fn read<'a>(&self, view: &View<'_, 'a>) -> Result<Source<'a>> {
        view.require_symmetric()?;
        let codes = view.packed_codes(4)?;
        let (scales, group) = view.group_scales(view.transposed)?;
        Source::new(&CODEC, codes).scaled(scales, [1, group], view.group_index)
    }
}

/// What `--quantize int4` makes.
#[doc(hidden)]
pub fn quantizer() -> Quantizer {
    Quantizer::new(&CODEC, 32, 8)
}

static CODEC: LazyLock<Codec> =
    LazyLock::new(|| Codec::new::<Symmetric>("k2").bytes::<Symmetric>());

struct Symmetric;

impl Integer for Symmetric {
    const BITS: usize = 4;
    const FILL: i32 = 3;
    const OFFSET: f32 = 8.0;
    const PEAK: usize = 15;

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, words: S::V, half: usize) -> S::V {
        bare_nibbles(s, words, half)
    }

    #[inline(always)]
    fn signed<S: Simd>(s: S, words: S::V, _: S::V, half: usize) -> S::V {
        const EIGHTFOLD: [i8; 16] = [
            -64, -56, -48, -40, -32, -24, -16, -8, 0, 8, 16, 24, 32, 40, 48, 56,
        ];
        s.lookup_nibbles(EIGHTFOLD, nibbles(s, words, half))
    }
}
