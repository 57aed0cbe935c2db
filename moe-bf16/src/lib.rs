//! Mixture-of-Experts layers with BF16, F16 or F32 weights, which keep their width in memory.
//!
//! ```
//! use moe_bf16::{Batch, Bf16, Config, Mlp, Tensor, Weights, Workspace, bf16};
//!
//! let (e, k, h, i) = (8, 2, 64, 32); // experts, experts a token, hidden size, expert width
//! let gate_up = vec![bf16::from_f32(1.0 / 64.0); e * 2 * i * h];
//! let down = vec![bf16::from_f32(1.0 / 32.0); e * h * i];
//! let mlp = Mlp::halves(Tensor::new(&gate_up, &[e, 2 * i, h])?, Tensor::new(&down, &[e, h, i])?);
//! let experts = Config::new(e, k, h, i).plan()?.check(&Bf16, &Weights::stacked(mlp))?.load()?;
//!
//! let (hidden, mut output) = (vec![1f32; h], vec![0f32; h]);
//! experts.forward(&mut Workspace::new(), Batch::new(&hidden, &[3, 5], &[0.6, 0.4]), &mut output)?;
//! assert!((output[0] - 0.731).abs() < 3e-3); // silu(1) * 1
//! # Ok::<(), moe_bf16::Error>(())
//! ```

#[cfg(feature = "selftest")]
#[doc(hidden)]
#[allow(missing_docs)]
pub mod samples;

moe_core::export_api!();

use moe_core::backend::{
    Code, CodeView, FloatCode, Grouped, GroupedMatrix, KernelTable, Simd, Source, View,
};
use std::sync::LazyLock;

/// The backend for float weights `[N, K]` or `[K, N]`, without scales.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bf16;

impl Backend for Bf16 {
    fn read<'a>(&self, view: &View<'_, 'a>) -> Result<Source<'a>> {
        let tables = match view.weight.dtype() {
            Dtype::BF16 => &BF16,
            Dtype::F16 => &F16,
            Dtype::F32 => &F32,
            _ => return Err(view.weight.unexpected("BF16, F16 or F32 weights")),
        };
        view.require_weight_alone("float weights")?;
        let codes = CodeView::plain(view.weight, view.shape, view.transposed)?;
        Ok(Source::new(&tables.packed, GroupedMatrix::new(codes)).in_place(&tables.in_place))
    }
}

/// The kernels of one type.
struct Tables {
    packed: KernelTable,
    in_place: KernelTable,
}

impl Tables {
    fn of<C: FloatCode>(name: &'static str) -> Self {
        Self {
            packed: KernelTable::of::<Grouped<C>>(name).build(),
            in_place: KernelTable::of_floats_in_place::<C>(name),
        }
    }
}

static BF16: LazyLock<Tables> = LazyLock::new(|| Tables::of::<Brain>("bf16"));
static F16: LazyLock<Tables> = LazyLock::new(|| Tables::of::<Half>("f16"));
static F32: LazyLock<Tables> = LazyLock::new(|| Tables::of::<Single>("f32"));

/// A bf16 is the upper half of an f32.
struct Brain;

impl Code for Brain {
    const BITS: usize = 16;
    const PLAIN_BF16: bool = true;

    #[inline(always)]
    fn value<S: Simd>(s: S, words: S::V, _: S::V, k: usize) -> S::V {
        if k == 0 {
            s.shl(words, 16)
        } else {
            s.and(words, s.splat_bits(0xffff_0000))
        }
    }
}

impl FloatCode for Brain {
    type Sixteen = [u8; 32];

    #[inline(always)]
    fn widen<S: Simd>(s: S, codes: &Self::Sixteen) -> S::V {
        s.widen_bf16(codes)
    }
}

struct Half;

impl Code for Half {
    const BITS: usize = 16;

    #[inline(always)]
    fn value<S: Simd>(s: S, words: S::V, _: S::V, k: usize) -> S::V {
        s.widen_low_f16(if k == 0 { words } else { s.shr(words, 16) })
    }
}

impl FloatCode for Half {
    type Sixteen = [u8; 32];

    #[inline(always)]
    fn widen<S: Simd>(s: S, codes: &Self::Sixteen) -> S::V {
        s.widen_f16(codes)
    }
}

struct Single;

impl Code for Single {
    const BITS: usize = 32;

    #[inline(always)]
    fn value<S: Simd>(_: S, words: S::V, _: S::V, _: usize) -> S::V {
        words
    }
}

impl FloatCode for Single {
    type Sixteen = [u8; 64];

    #[inline(always)]
    fn widen<S: Simd>(s: S, codes: &Self::Sixteen) -> S::V {
        s.load_bytes(codes)
    }
}
