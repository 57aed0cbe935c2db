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
    /// In the block, this one included.
    pub steps_left: usize,
}

impl Cursor {
    /// The first step of `panel`.
    #[inline(always)]
    pub fn start(layout: &Layout, panel: *const u8) -> Self {
        Self::at_block(layout, panel.wrapping_add(GAINS_BYTES))
    }

    /// Where [`Self::advance`] leads to a step of `panel`.
    #[inline(always)]
    pub fn before(layout: &Layout, panel: *const u8, step: usize) -> Self {
        if step > 0 {
            return Self::new(layout, panel, step - 1);
        }
        Self {
            header: panel,
            codes: panel
                .wrapping_add(GAINS_BYTES)
                .wrapping_sub(layout.step_bytes),
            steps_left: 1,
        }
    }

    /// Any step of `panel`.
    #[inline(always)]
    pub fn new(layout: &Layout, panel: *const u8, step: usize) -> Self {
        if step == 0 {
            return Self::start(layout, panel);
        }
        let block = layout.block_at(step / layout.block_steps);
        let first = Self::at_block(layout, panel.wrapping_add(block.start));
        let index = step % layout.block_steps;
        Self {
            codes: first.codes.wrapping_add(index * layout.step_bytes),
            steps_left: layout.block_steps - index,
            ..first
        }
    }

    #[inline(always)]
    fn at_block(layout: &Layout, header: *const u8) -> Self {
        Self {
            header,
            codes: header.wrapping_add(layout.header_bytes),
            steps_left: layout.block_steps,
        }
    }

    /// Where the bytes start that the steps before this one have no need of.
    #[inline(always)]
    pub fn first_unread(&self, layout: &Layout) -> *const u8 {
        match self.steps_left == layout.block_steps {
            true => self.header,
            false => self.codes,
        }
    }

    /// Moves to the next step, and says whether that starts a block.
    #[inline(always)]
    pub fn advance(&mut self, layout: &Layout) -> bool {
        self.codes = self.codes.wrapping_add(layout.step_bytes);
        self.steps_left -= 1;
        let is_past_block = self.steps_left == 0;
        if is_past_block {
            *self = Self::at_block(layout, self.codes);
        } else {
            // The hint keeps this a branch, which is predicted, rather than several conditional
            // moves.
            std::hint::cold_path();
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
        // vouches for: every block has at least one step.
        unsafe {
            Step {
                block: slice::from_raw_parts(
                    self.header.add(offset),
                    layout.header_bytes.unchecked_add(layout.step_bytes),
                ),
                header_len: layout.header_bytes,
                codes: slice::from_raw_parts(self.codes.add(offset), layout.step_bytes),
                index: layout.block_steps - self.steps_left,
                variant: layout.variant,
            }
        }
    }

    /// Of the codes from this step on, the piece with this `index`, where each step has `per_step`.
    ///
    /// # Safety
    /// That of [`Self::step`], and the piece must lie within this step's block.
    #[inline(always)]
    pub unsafe fn piece<'a>(
        &self,
        layout: &Layout,
        offset: usize,
        per_step: usize,
        index: usize,
    ) -> Step<'a> {
        let bytes = layout.step_bytes / per_step;
        // SAFETY: the caller vouches for this step.
        let first = unsafe { self.step(layout, offset) };
        // SAFETY: a block's steps follow each other, and the caller keeps the piece within them.
        let codes = unsafe { slice::from_raw_parts(self.codes.add(offset + index * bytes), bytes) };
        Step {
            codes,
            index: first.index + index / per_step,
            ..first
        }
    }

    /// Moves past `steps`, which end at or before the end of the block.
    #[inline(always)]
    pub fn skip(&mut self, layout: &Layout, steps: usize) {
        self.codes = self.codes.wrapping_add((steps - 1) * layout.step_bytes);
        self.steps_left -= steps - 1;
        self.advance(layout);
    }
}
