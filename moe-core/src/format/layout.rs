//! The frame of a packed matrix. It is the same on every instruction set.
//!
//! ```text
//! matrix = strip, strip, ...           a strip is 32 rows: two panels of 16
//! panel  = gains, block, block, ...    padded to a multiple of 64 bytes
//! gains  = 16 f32, one a row           what the i16 kernel multiplies the row by
//! block  = header, step, step, ...     some columns of all 16 rows
//! step   = the codes of 32 columns
//! ```
//!
//! The bytes of a header and of a step are the format's own.

use super::{Block, Format};
use crate::base::limits;
use crate::simd::{LANES, LINE};
use std::ops::Range;

/// Columns in a step. Rows are padded to whole steps.
pub const STEP: usize = 32;
/// Rows in a strip, the unit of work. Matrices are padded to whole strips.
pub const STRIP: usize = 2 * LANES;
/// Bytes before a panel's first block.
pub const GAINS_BYTES: usize = 4 * LANES;

/// Where everything is in a panel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub(crate) steps: usize,
    /// Steps in every block but the last, which may have fewer.
    pub(crate) block_steps: usize,
    pub(crate) header_bytes: usize,
    pub(crate) step_bytes: usize,
    /// See [`Step::variant`](super::Step::variant).
    pub(crate) variant: u8,
    pub(crate) panel_bytes: usize,
}

/// No product of a panel's size with a count of panels can overflow.
const MOST_PANEL_BYTES: usize = usize::MAX / limits::OUTPUTS;

impl Layout {
    /// A panel of `columns` in blocks of `block_columns`. Both are rounded up to whole steps.
    #[inline(always)]
    pub fn new(
        columns: usize,
        block_columns: usize,
        header_bytes: usize,
        step_bytes: usize,
    ) -> Self {
        let steps = columns.div_ceil(STEP);
        let block_steps = block_columns.div_ceil(STEP).min(steps).max(1);
        let blocks = steps.div_ceil(block_steps);
        // Kernels trust these sizes, and a backend chooses them in safe code.
        let bytes = (blocks.strict_mul(header_bytes))
            .strict_add(steps.strict_mul(step_bytes))
            .strict_add(GAINS_BYTES);
        assert!(bytes <= MOST_PANEL_BYTES, "a panel of {bytes} bytes");
        Self {
            steps,
            block_steps,
            header_bytes,
            step_bytes,
            variant: 0,
            panel_bytes: bytes.next_multiple_of(LINE),
        }
    }

    /// Sets what the decoder gets from [`Step::variant`](super::Step::variant).
    pub fn with_variant(self, variant: u8) -> Self {
        Self { variant, ..self }
    }

    /// This layout with the sizes that `F` fixes, which the compiler then knows too. `F` can read a
    /// layout only if this changes nothing.
    #[inline(always)]
    pub(crate) fn known_to<F: Format>(&self) -> Self {
        let mut layout = Self {
            step_bytes: F::STEP_BYTES,
            ..*self
        };
        if let Block::Fixed {
            columns,
            header_bytes,
        } = F::BLOCK
        {
            layout.block_steps = columns / STEP;
            layout.header_bytes = header_bytes;
        }
        if F::PLAIN_BF16 {
            layout.header_bytes = 0;
        }
        layout
    }

    /// A panel with only so many `steps`, and room for `most_steps`. Steps must all have the same bytes,
    /// so a block must be one step or have no header.
    #[inline]
    pub(crate) fn with_steps(&self, steps: usize, most_steps: usize) -> Self {
        debug_assert!(self.block_steps == 1 || self.header_bytes == 0);
        Self {
            steps,
            block_steps: if self.header_bytes == 0 { steps } else { 1 },
            panel_bytes: GAINS_BYTES + most_steps * (self.header_bytes + self.step_bytes),
            ..*self
        }
    }

    /// Columns in a panel, padding included.
    pub fn columns(&self) -> usize {
        self.steps * STEP
    }

    /// Bytes in a panel.
    pub fn panel_bytes(&self) -> usize {
        self.panel_bytes
    }

    pub(crate) fn strip_bytes(&self) -> usize {
        2 * self.panel_bytes
    }

    /// Blocks in a panel.
    pub fn blocks(&self) -> usize {
        self.steps.div_ceil(self.block_steps)
    }

    /// The steps of a block.
    #[inline(always)]
    pub fn steps_of(&self, block: usize) -> Range<usize> {
        block * self.block_steps..self.steps.min((block + 1) * self.block_steps)
    }

    /// The place in a panel of some steps, with the gains and the headers that lie among them.
    #[inline(always)]
    pub(crate) fn bytes_of(&self, steps: &Range<usize>) -> Range<usize> {
        let edge = |step: usize| match step {
            0 => 0,
            _ if step == self.steps => self.panel_bytes,
            _ => {
                let headers = step.div_ceil(self.block_steps);
                GAINS_BYTES + headers * self.header_bytes + step * self.step_bytes
            }
        };
        edge(steps.start)..edge(steps.end)
    }

    /// The place in a panel of a block: its header, then its steps.
    #[inline(always)]
    pub fn block_at(&self, block: usize) -> Range<usize> {
        let start = GAINS_BYTES + block * (self.header_bytes + self.block_steps * self.step_bytes);
        start..start + self.header_bytes + self.steps_of(block).len() * self.step_bytes
    }
}
