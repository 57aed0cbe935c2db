//! Walking the steps of a panel without dividing. This is where kernels' pointers become the slices
//! that safe decoders read.
#![allow(unsafe_code)]

use super::{GAINS_BYTES, Layout, Step};
use std::slice;

/// A step of a panel. It may point anywhere until it is read.
#[derive(Clone, Copy)]
pub struct Cursor {
    header: *const u8,
    pub codes: *const u8,
    /// Of the step within its block.
    index: usize,
}

impl Cursor {
    /// The first step of `panel`.
    #[inline(always)]
    pub fn start(layout: &Layout, panel: *const u8) -> Self {
        Self::at_block(layout, panel.wrapping_add(GAINS_BYTES))
    }

    /// Any step of `panel`.
    #[inline(always)]
    pub fn new(layout: &Layout, panel: *const u8, step: usize) -> Self {
        let block = layout.block_at(step / layout.block_steps);
        let first = Self::at_block(layout, panel.wrapping_add(block.start));
        let index = step % layout.block_steps;
        Self {
            codes: first.codes.wrapping_add(index * layout.step_bytes),
            index,
            ..first
        }
    }

    #[inline(always)]
    fn at_block(layout: &Layout, header: *const u8) -> Self {
        Self {
            header,
            codes: header.wrapping_add(layout.header_bytes),
            index: 0,
        }
    }

    /// Moves to the next step, and says whether that starts a block.
    #[inline(always)]
    pub fn advance(&mut self, layout: &Layout) -> bool {
        self.codes = self.codes.wrapping_add(layout.step_bytes);
        self.index += 1;
        let is_past_block = self.index == layout.block_steps;
        if is_past_block {
            *self = Self::at_block(layout, self.codes);
        }
        is_past_block
    }

    /// This step, in the panel that lies `offset` bytes after the cursor's own.
    ///
    /// # Safety
    /// That panel must be readable for `'a`, must have this layout, and must have the step.
    #[inline(always)]
    pub unsafe fn step<'a>(&self, layout: &Layout, offset: usize) -> Step<'a> {
        // SAFETY: the cursor has followed the layout, so both lie within the panel that the caller
        // vouches for.
        unsafe {
            Step {
                header: slice::from_raw_parts(self.header.add(offset), layout.header_bytes),
                codes: slice::from_raw_parts(self.codes.add(offset), layout.step_bytes),
                index: self.index,
                variant: layout.variant,
            }
        }
    }
}
