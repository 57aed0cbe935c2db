//! The kinds of arithmetic that kernels do.

use crate::base::Precision;
use std::fmt;

/// The arithmetic of a kernel, named after the form of its activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// f32 products. Weights are decoded in registers.
    F32,
    /// Sums in f32, of activations that are scaled so that weights can keep their decoder's shift.
    F32Prescaled,
    /// Byte products, with each activation as two bytes.
    I8x2,
    /// i16 products. A block of weights is decoded once for all tokens.
    I16,
    /// The BF16 dot product, on weights as they are stored.
    Bf16,
    /// Byte products, with each activation as one byte.
    I8,
    /// The arithmetic of [`Self::I8`], with a slab of weights decoded once for all tokens.
    I8Slab,
    /// AMX tiles of BF16.
    AmxBf16,
    /// AMX tiles of bytes.
    AmxI8,
    /// The same for blocks in place, whose weights are rounded to bytes with one scale for 128 columns.
    AmxI8Rounded,
}

impl Method {
    /// Every method, with its name. Where the switches of two claim a token count, the later runs.
    pub const NAMED: [(&str, Self); 10] = [
        ("f32", Self::F32),
        ("f32-prescaled", Self::F32Prescaled),
        ("i8x2", Self::I8x2),
        ("i16", Self::I16),
        ("bf16", Self::Bf16),
        ("i8", Self::I8),
        ("i8-slab", Self::I8Slab),
        ("amx-bf16", Self::AmxBf16),
        ("amx-i8", Self::AmxI8),
        ("amx-i8-rounded", Self::AmxI8Rounded),
    ];

    /// Whether the method rounds no operand to under 14 bits.
    pub(crate) fn is_wide(self) -> bool {
        matches!(
            self,
            Self::F32 | Self::F32Prescaled | Self::I8x2 | Self::I16
        )
    }

    /// Whether the method decodes in registers, and so reads each panel from end to end.
    pub(crate) fn streams(self) -> bool {
        !matches!(self, Self::I16 | Self::I8Slab) && !self.uses_tiles()
    }

    /// Whether the method runs on AMX tiles.
    pub(crate) fn uses_tiles(self) -> bool {
        matches!(self, Self::AmxBf16 | Self::AmxI8 | Self::AmxI8Rounded)
    }

    /// Whether the error estimate covers the method. One that it does not runs only where no budget is kept.
    pub fn has_estimate(self) -> bool {
        self != Self::AmxI8Rounded
    }

    /// The tightest budget that this method keeps on ordinary inputs.
    pub fn precision(self) -> Precision {
        match self {
            Self::I8 | Self::I8Slab | Self::AmxI8 | Self::AmxI8Rounded => Precision::Fast,
            _ => Precision::Accurate,
        }
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMED[*self as usize].0)
    }
}
