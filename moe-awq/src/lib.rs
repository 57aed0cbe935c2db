//! Mixture-of-Experts layers with int4 weights and zero points: AutoAWQ, GPTQ and asymmetric compressed-tensors.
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

#[cfg(feature = "testing")]
#[doc(hidden)]
#[allow(missing_docs)]
pub mod samples;

moe_core::export_api!();

use moe_core::internal::{Along, Codec, Grid, Integer, Simd, Source, View, Zeros, bare_nibbles};
use std::sync::LazyLock;

/// The backend for int4 with a zero point for each group. The stated [`Packing`] gives the shapes of the tensors.
#[derive(Clone, Copy, Debug, Default)]
pub struct Awq;

/// AutoAWQ's GEMM layout keeps output `i` of each eight in this nibble.
const GEMM: Along = Along::ShuffledRows([0, 4, 1, 5, 2, 6, 3, 7]);

impl Backend for Awq {
    fn read<'a>(&self, view: &View<'_, 'a>) -> Result<Source<'a>> {
        view.require_integers(4)?;
        let (packing, [rows, _]) = (view.stated.packing, view.shape);
        let gptq = matches!(packing, Packing::GptqV1 | Packing::GptqV2);
        // GEMM and GPTQ tensors have the inputs first of themselves.
        let transposed = gptq || packing == Packing::AwqGemm || view.transposed;
        let codes = Grid::new(
            view.weight,
            4,
            if packing == Packing::AwqGemm {
                GEMM
            } else {
                Along::Columns
            },
            view.shape,
            transposed,
        )?;
        let trimmed = if packing == Packing::AwqGemv {
            without_padding(view)
        } else {
            None
        };
        let (scales, zeros) = trimmed
            .as_ref()
            .map_or((view.scales, view.zeros), |(scales, zeros)| {
                (Some(scales), Some(zeros))
            });
        let (scales, group) = View { scales, ..*view }.group_scales(transposed)?;
        let shape = [rows, view.shape[1].div_ceil(group)];
        let zeros = match zeros {
            None if gptq && view.stated.zero_point == Some(false) => Zeros::Fixed(8),
            None => return Err(view.refuse("zero points", "a tensor of them", "none")),
            Some(zeros) if !zeros.dtype().is_integer() => {
                return Err(zeros.unexpected("zero points in integers"));
            }
            Some(zeros) => match packing {
                Packing::AwqGemm => Zeros::Stored(Grid::new(zeros, 4, GEMM, shape, transposed)?, 0),
                Packing::AwqGemv => {
                    Zeros::Stored(Grid::new(zeros, 4, Along::Columns, shape, transposed)?, 0)
                }
                // compressed-tensors once left them unpacked and signed.
                _ if !gptq && zeros.dtype() == Dtype::I8 => {
                    Zeros::Stored(Grid::plain(zeros, shape, transposed)?, 8)
                }
                _ => Zeros::Stored(
                    Grid::new(zeros, 4, Along::Rows, shape, transposed)?,
                    (packing == Packing::GptqV1).into(),
                ),
            },
        };
        Source::new(&CODEC, codes)
            .with_zeros(zeros)
            .scaled(scales, [1, group], view.group_index)
    }
}

/// The GEMV layout pads its groups to a multiple of 8, 16 or 32. Gives its scales and zero points without that.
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

static CODEC: LazyLock<Codec> =
    LazyLock::new(|| Codec::new::<Asymmetric>("awq").bytes::<Asymmetric>());

struct Asymmetric;

impl Integer for Asymmetric {
    const BITS: usize = 4;
    const ZEROS: bool = true;
    const FILL: i32 = 3;
    const OFFSET: f32 = 0.0;
    const PEAK: usize = 15;

    #[inline(always)]
    fn unsigned<S: Simd>(s: S, words: S::V, half: usize) -> S::V {
        bare_nibbles(s, words, half)
    }

    #[inline(always)]
    fn signed<S: Simd>(s: S, words: S::V, zeros: S::V, half: usize) -> S::V {
        let eightfold = s.and(
            if half == 0 {
                s.shl(words, 3)
            } else {
                s.shr(words, 1)
            },
            s.splat_bits(0x7878_7878),
        );
        s.sub_i8(eightfold, s.pick(s.shl(zeros, 3), [0; 4]))
    }
}
