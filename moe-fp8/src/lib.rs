//! Mixture-of-Experts layers with FP8 (e4m3fn) weights, scaled by block, by channel or by tensor,
//! and with MXFP8.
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

#[cfg(feature = "selftest")]
#[doc(hidden)]
#[allow(missing_docs)]
pub mod samples;

moe_core::export_api!();

use moe_core::backend::{
    Code, CodeView, Grouped, GroupedMatrix, GroupedTables, KernelTable, PowersOfTwo, Simd, Source,
    View,
};
use std::sync::LazyLock;

/// The backend for e4m3fn weights, as `F8_E4M3` or as the same bytes in `U8`.
///
/// The scales' shape gives their granularity: one for each stated [block](Projection::block), one
/// for each output, or one in all. Gate and up may have one each when they are halves of one
/// tensor. Scales of one byte for each 32 inputs of each output are MXFP8's, and need no block.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fp8;

const MXFP8_BLOCK: [usize; 2] = [1, 32];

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
        let codes = CodeView::plain(view.weight, view.shape, view.transposed)?;
        let (scales, block) = scales_and_block(view)?;
        let is_mxfp8 = block == MXFP8_BLOCK && may_be_mxfp8(view, scales.tensor());
        let matrix = GroupedMatrix::new(codes).scaled(scales, block, None)?;
        Ok(match is_mxfp8 {
            true => Source::new(&MXFP8, matrix),
            false => TABLES.source(matrix),
        })
    }
}

/// A row of a single group has a scale by channel.
fn may_be_mxfp8(view: &View, scales: &Tensor) -> bool {
    scales.dtype().size() == 1 && view.shape[1] > MXFP8_BLOCK[1]
}

/// The scales, with the outputs and inputs that share each of them.
fn scales_and_block<'a>(view: &View<'_, 'a>) -> Result<(CodeView<'a>, [usize; 2])> {
    let scales = view.required_scales()?;
    let [rows, columns] = view.shape;
    let count = |block: [usize; 2]| [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
    let fit = |block| {
        Some((
            CodeView::plain(scales, count(block), view.transposed).ok()?,
            block,
        ))
    };
    let stated_group = view.stated.group.map(|group| [1, group.min(columns)]);
    let stated = view.stated.block.or(stated_group);
    if let Some(block) = stated.filter(|block| block.contains(&0)) {
        let found = format!("{block:?}");
        return Err(view.refuse("block", "at least one output and one input", found));
    }
    let as_mxfp8 = || fit(MXFP8_BLOCK).filter(|_| may_be_mxfp8(view, scales));
    if let Some(found) = stated.and_then(fit).or_else(as_mxfp8) {
        return Ok(found);
    }
    let by_channel = || fit([1, columns]);
    let Some(block) = stated else {
        let by_tensor = || fit([rows, columns]);
        let by_halves = || view.halves.then(|| fit([rows / 2, columns]))?;
        let expected = format!("1 or {rows} scales, as no block size is stated");
        return by_channel()
            .or_else(by_tensor)
            .or_else(by_halves)
            .ok_or_else(|| scales.unexpected(expected));
    };
    // Beside a stated block, scales of another shape are taken only where that leaves no doubt.
    let expected = format!("{:?} scales for blocks of {block:?}", count(block));
    by_channel().ok_or_else(|| scales.unexpected(expected))
}

static TABLES: LazyLock<GroupedTables> = LazyLock::new(|| GroupedTables {
    whole_k_tiles: KernelTable::of::<Grouped<E4m3>>("fp8").prescaled().build(),
    by_16: KernelTable::of::<Grouped<E4m3, 16>>("fp8")
        .prescaled()
        .build(),
    by_8: KernelTable::of::<Grouped<E4m3, 8>>("fp8").build(),
});

static MXFP8: LazyLock<KernelTable> = LazyLock::new(|| {
    KernelTable::of::<Grouped<E4m3, 32, PowersOfTwo>>("mxfp8")
        .prescaled()
        .build()
});

/// Moving a code's sign to bit 31 and the rest to bits 26 to 20 gives its value times 2^-120. For
/// the codes below 2^-6 that would be a subnormal f32, so the quick decoder drops them.
struct E4m3;

impl Code for E4m3 {
    const BITS: usize = 8;
    const SIGNIFICANT_BITS: u32 = 4;
    const VALUE_SHIFT: i32 = -120;
    const DROPPED_BELOW: f32 = 1.0 / 64.0;
    // The two NaN codes decode to 480.
    const LARGEST_VALUE: f32 = 448.0;
    // Times 2^120, any more would not be a finite f32.
    const LARGEST_I16_FACTOR: f32 = 255.0;

    #[inline(always)]
    fn value<S: Simd>(s: S, words: S::V, _: S::V, k: usize) -> S::V {
        const EXPONENT_BITS: u8 = 0x78;
        let words = s.keep_bytes_with(words, EXPONENT_BITS);
        // The code goes to the top of its 16 bits, where a shift that keeps the sign moves the rest
        // down.
        let at_top = if k % 2 == 1 { words } else { s.shl(words, 8) };
        let pair = s.shr_i16(at_top, 4);
        let in_place = if k >= 2 { pair } else { s.shl(pair, 16) };
        s.and(in_place, s.splat_bits(0x87f0_0000))
    }

    #[inline(always)]
    fn exact_value<S: Simd>(s: S, words: S::V, _: S::V, k: usize) -> S::V {
        let at_top = s.shl(words, 24 - 8 * k as u32);
        let magnitude = s.and(at_top, s.splat_bits(0x7f00_0000));
        // The exponents of f32 have a bias that is 120 larger.
        let normal = s.add_i32(s.shr(magnitude, 4), s.splat_bits(120 << 23));
        // The quick decoder gave a code below 8 a leading 1 that it lacks, and half its step. Both are undone here. Any
        // other code only grows by it, so the smaller is right.
        let tiny = s.mul_add(normal, s.splat(2.0), s.splat(-Self::DROPPED_BELOW));
        let size = s.min(normal, tiny);
        s.or(size, s.and(at_top, s.splat_bits(1 << 31)))
    }
}
