//! The formats whose checkpoints hold codes of one width in a tensor, and scales in another.
//!
//! They share one packed block, so a backend writes only what a code means: a [`Code`].
//!
//! ```text
//! block  = header, K tile, K tile, ...    a group of 32 or more columns, or 32 columns in smaller groups
//! header = scales, zero points        for each group of the block; see `ScaleKind`
//! K tile   = `bits` lines of 64 bytes
//! line   = 16 words of 4 bytes        one word a row, holding its next 32 / `bits` codes
//! ```
//!
//! Codes fill a word from its low end, except that 4-bit code `k` is in byte `k % 4`, nibble
//! `k / 4`.

mod code;
mod decode;
mod e2m1;
mod gather;
mod gptq;
mod lines;
mod matrix;
mod pack;
mod quantize;
mod scales;
mod storage;

pub use code::{Code, FloatCode, IntegerCode, bare_nibbles, nibbles};
pub use decode::Grouped;
pub use e2m1::E2m1;
pub use lines::Grouping;
pub use matrix::{GroupedMatrix, Zeros};
pub use quantize::{Loss, Quantizer};
pub use scales::{AnyScales, PowersOfTwo, Scales};

use crate::simd::LANES;

/// How a group's scales are packed. It is the layout's variant, so cache files record its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ScaleKind {
    None = 0,
    Bf16 = 1,
    F16 = 2,
    F32 = 3,
    /// A byte `b` for each row, which stands for 2^(b - 127).
    E8m0 = 4,
    /// One f32 for all 16 rows.
    PerPanel = 5,
    /// An E4M3 byte for each row. [`AnyScales`] does not read these.
    E4m3 = 6,
}

impl ScaleKind {
    /// Each kind at its number, with an entry for every value of three bits.
    const BY_VARIANT: [Self; 8] = [
        Self::None,
        Self::Bf16,
        Self::F16,
        Self::F32,
        Self::E8m0,
        Self::PerPanel,
        Self::None,
        Self::None,
    ];

    #[inline(always)]
    fn bytes(self) -> usize {
        match self {
            Self::None => 0,
            Self::PerPanel => 4,
            Self::E8m0 | Self::E4m3 => LANES,
            Self::Bf16 | Self::F16 => 2 * LANES,
            Self::F32 => 4 * LANES,
        }
    }
}

/// The bit of a packed word at which its code `k` starts.
#[inline(always)]
const fn bit_of(bits: usize, k: usize) -> u32 {
    match bits {
        4 => (k % 4 * 8 + k / 4 * 4) as u32,
        _ => (k * bits) as u32,
    }
}
