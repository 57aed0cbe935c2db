//! The packed form of a matrix. It is the same on every instruction set.
//!
//! ```text
//! matrix = strip, strip, ...              a strip is 32 rows: two panels of 16
//! panel  = gains, group, group, ...       padded to a multiple of 64 bytes
//! gains  = 16 f32, one a row              see `survey`
//! group  = scales, zero points, step, ... the columns that share a scale
//! step   = `bits` lines of 64 bytes       32 columns
//! line   = 16 words of 4 bytes            one word a row, holding its next 32 / `bits` codes
//! ```
//!
//! Codes fill a word from its low end, except that 4-bit code `k` is in byte `k % 4`, nibble `k / 4`.

use crate::simd::{LANES, LINE};

/// Columns in a step. Rows are padded to whole steps.
pub const STEP: usize = 32;
/// Rows in a strip, the unit of work. Matrices are padded to whole strips.
pub const STRIP: usize = 2 * LANES;

/// How a group's scales are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scale {
    None,
    Bf16,
    F16,
    F32,
    E8m0,
    /// One f32 for all 16 rows.
    Shared,
}

impl Scale {
    pub fn bytes(self) -> usize {
        match self {
            Self::None => 0,
            Self::Shared => 4,
            Self::E8m0 => LANES,
            Self::Bf16 | Self::F16 => 2 * LANES,
            Self::F32 => 4 * LANES,
        }
    }
}

/// Where everything is in a panel.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub bits: usize,
    pub scale: Scale,
    pub zeros: bool,
    pub steps: usize,
    /// Steps in every group but the last, which may have fewer.
    pub group_steps: usize,
    /// Bytes of a group's scales and zero points.
    pub header: usize,
    pub panel_bytes: usize,
}

impl Layout {
    pub fn new(bits: usize, scale: Scale, zeros: bool, columns: usize, group: usize) -> Self {
        let steps = columns.div_ceil(STEP);
        let group_steps = group.div_ceil(STEP).min(steps).max(1);
        let header = scale.bytes() + if zeros { LANES } else { 0 };
        let bytes = LINE + steps.div_ceil(group_steps) * header + steps * bits * LINE;
        Self {
            bits,
            scale,
            zeros,
            steps,
            group_steps,
            header,
            panel_bytes: bytes.next_multiple_of(LINE),
        }
    }

    pub fn columns(&self) -> usize {
        self.steps * STEP
    }

    pub fn strip_bytes(&self) -> usize {
        2 * self.panel_bytes
    }

    pub fn groups(&self) -> usize {
        self.steps.div_ceil(self.group_steps)
    }

    /// The offset of a group's scales.
    #[inline(always)]
    pub fn header_at(&self, group: usize) -> usize {
        LINE + group * (self.header + self.group_steps * self.bits * LINE)
    }

    /// The offset of a step's codes, given the group that it is in.
    #[inline(always)]
    pub fn codes_at(&self, group: usize, step: usize) -> usize {
        LINE + (group + 1) * self.header + step * self.bits * LINE
    }
}

/// The bit of its word at which code `k` of that word starts.
#[inline(always)]
pub const fn bit_of(bits: usize, k: usize) -> u32 {
    (if bits == 4 {
        k % 4 * 8 + k / 4 * 4
    } else {
        k * bits
    }) as u32
}
