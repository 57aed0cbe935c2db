//! Mixture-of-Experts layers with FP8 (e4m3fn) weights, scaled by block, by channel or by tensor.
//!
//! ```
//! use moe_fp8::{Batch, Config, Dtype, Fp8, Mlp, Projection, Tensor, Weights, Workspace};
//!
//! // Four experts, two a token, with H = I = 64. Every weight is 1/64.
//! let (codes, scales) = ([0x38u8; 4 * 64 * 64], [1f32 / 64.0; 4]);
//! let codes = Tensor::from_bytes(&codes, Dtype::F8E4M3, &[4, 64, 64])?;
//! let matrix = Projection::new(codes).scales(Tensor::new(&scales, &[4, 1, 1])?).block(128, 128);
//! let weights = Weights::stacked(Mlp::separate(matrix.clone(), matrix.clone(), matrix));
//! let experts = Config::new(4, 2, 64, 64).plan()?.check(&Fp8, &weights)?.load()?;
//!
//! let mut output = [0f32; 64];
//! experts.forward(&mut Workspace::new(), Batch::new(&[1f32; 64], &[0, 3], &[0.5, 0.5]), &mut output)?;
//! assert!((output[0] - 0.731).abs() < 3e-3);
//! # Ok::<(), moe_fp8::Error>(())
//! ```

#[cfg(feature = "testing")]
#[doc(hidden)]
#[allow(missing_docs)]
pub mod samples;

moe_core::export_api!();

use moe_core::internal::{Codec, Format, Grid, Simd, Source, View};
use std::sync::LazyLock;

/// The backend for e4m3fn weights, as `F8_E4M3` or as the same bytes in `U8`.
///
/// The scales' shape gives their granularity: one for each stated [block](Projection::block), one for each output,
/// or one in all. Gate and up may have one each when they are halves of one tensor.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fp8;

impl Backend for Fp8 {
    fn read<'a>(&self, view: &View<'_, 'a>) -> Result<Source<'a>> {
        match view.weight.dtype() {
            Dtype::F8E4M3 | Dtype::U8 => view.require_symmetric()?,
            Dtype::F8E5M2 => {
                return Err(Error::unsupported(format_args!(
                    "{}: FP8 e5m2 is not supported",
                    view.weight.name()
                )));
            }
            _ => return Err(view.weight.unexpected("F8_E4M3 weights")),
        }
        let codes = Grid::plain(view.weight, view.shape, view.transposed)?;
        let scales = view.required_scales()?;
        let ([rows, columns], stated) = (view.shape, view.stated);
        let grid = |block: [usize; 2]| {
            Grid::plain(
                scales,
                [rows.div_ceil(block[0]), columns.div_ceil(block[1])],
                view.transposed,
            )
        };
        let block = stated
            .block
            .or(stated.group.map(|group| [1, group.min(columns)]));
        if let Some(block) = block.filter(|block| block.contains(&0)) {
            return Err(view.refuse(
                "block",
                "at least one output and one input",
                format_args!("{block:?}"),
            ));
        }
        if scales.dtype().size() == 1
            && columns > 32
            && block.is_none_or(|block| block == [1, 32] || grid(block).is_err())
            && grid([1, 32]).is_ok()
        {
            return Err(Error::unsupported(format_args!(
                "{}: MXFP8 is not supported",
                scales.name()
            )));
        }
        let halves = (view.halves && block.is_none()).then_some([rows / 2, columns]);
        // Beside a stated block, scales of another shape are taken only where their own shape leaves no doubt.
        let candidates = block
            .into_iter()
            .chain([[1, columns]])
            .chain(block.is_none().then_some([rows, columns]))
            .chain(halves);
        match candidates
            .into_iter()
            .find_map(|block| Some((grid(block).ok()?, block)))
        {
            Some((scales, block)) => Source::new(&CODEC, codes).scaled(scales, block, None),
            None => Err(scales.unexpected(match block {
                Some([down, across]) => format!(
                    "{:?} scales for blocks of {:?}",
                    [rows.div_ceil(down), columns.div_ceil(across)],
                    [down, across]
                ),
                None => format!("1 or {rows} scales, as no block size is stated"),
            })),
        }
    }
}

static CODEC: LazyLock<Codec> = LazyLock::new(|| Codec::new::<E4m3>("fp8").lifted::<E4m3>());

/// Moving a code's sign to bit 31 and the rest to bits 26 to 20 gives its value times 2^-120, subnormals included.
struct E4m3;

impl Format for E4m3 {
    const BITS: usize = 8;
    const SHIFT: i32 = -120;
    // The two NaN codes decode to 480.
    const LARGEST: f32 = 448.0;
    const HEADROOM: f32 = 255.0;

    #[inline(always)]
    fn float<S: Simd>(s: S, words: S::V, _: S::V, k: usize) -> S::V {
        // One shift of halfwords serves two codes.
        let pair = s.shr_i16(if k % 2 == 1 { words } else { s.shl(words, 8) }, 4);
        s.and(
            if k >= 2 { pair } else { s.shl(pair, 16) },
            s.splat_bits(0x87f0_0000),
        )
    }
}
