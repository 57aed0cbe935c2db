//! Where the rows of a matrix lie, and how to read some without passing their end.

use crate::base::{Error, Result};
use crate::format::{DECODED_STEPS, IndexMap, Layout, STEP};
use crate::matmul::kernels::prefetch::Prefetcher;
use crate::matmul::kernels::span::Stretch;
use crate::matmul::kernels::stage::{Stage, Stager};
use crate::simd::{Aligned, Isa, LANES};
use crate::tensor::Tensor;
use std::ops::Range;

/// The most bytes of a row that are staged at a time.
pub const WINDOW_BYTES: usize = 2048;
/// So many steps of any type fit those.
pub const SHORT_WINDOW_STEPS: usize = WINDOW_BYTES / (STEP * size_of::<f32>());

#[derive(Clone, Copy)]
pub struct StoredRows<'m> {
    /// From the start of the first row to the end of the last.
    pub bytes: &'m [u8],
    /// From one row to the next.
    pub pitch: usize,
    pub row_bytes: usize,
    pub count: usize,
    pub stager: &'static Stager,
}

impl<'m> StoredRows<'m> {
    /// Some `rows` of a tensor with two dimensions, of which the first runs over the outputs.
    pub fn new(tensor: &Tensor<'m>, rows: &IndexMap, stager: &'static Stager) -> Result<Self> {
        let refuse = |expected: &str, found: &str| {
            let what = format_args!("{}: to run in place", tensor.name());
            Error::mismatch(what, expected, found)
        };
        let bytes = tensor
            .in_memory()
            .ok_or_else(|| refuse("weights in memory", "a file that is not mapped"))?;
        let size = tensor.dtype().size();
        let elements = tensor.shape()[1];
        if elements > 1 && tensor.stride(1) != size {
            let expected = "the inputs of each output side by side";
            return Err(refuse(expected, "another orientation or stride"));
        }
        let count = rows.range().len();
        let pitch = rows.step * tensor.stride(0);
        let first = rows.get(0).expect("a matrix has a row") * tensor.stride(0);
        let row_bytes = elements * size;
        Ok(Self {
            bytes: &bytes[first..][..(count - 1) * pitch + row_bytes],
            pitch,
            row_bytes,
            count,
            stager,
        })
    }

    /// The address at which a row starts, or would if there were so many.
    #[inline]
    pub fn address_of(&self, row: usize) -> *const u8 {
        self.bytes.as_ptr().wrapping_add(row * self.pitch)
    }

    /// The most steps that are staged at a time. They are whole spans.
    #[inline]
    pub fn window_steps(&self) -> usize {
        // Only F32 is so wide that fewer fit.
        match self.offset_of(DECODED_STEPS) > WINDOW_BYTES {
            true => SHORT_WINDOW_STEPS,
            false => DECODED_STEPS,
        }
    }

    /// Where in a row the span starts that `step` is the first of.
    #[inline]
    fn offset_of(&self, step: usize) -> usize {
        self.stager.spans(step) * self.stager.span_bytes
    }

    /// Some `steps` of a panel, from the start of a span on, if they can be read where they lie.
    #[inline]
    pub fn stretch(&self, panel: usize, steps: &Range<usize>) -> Option<Stretch<'m>> {
        let first_byte = self.offset_of(steps.start);
        let reach = self.stager.reach(steps.len());
        let start = panel * LANES * self.pitch + first_byte;
        let is_within = (panel + 1) * LANES <= self.count
            && start + (LANES - 1) * self.pitch + reach <= self.bytes.len();
        // A row of blocks ends with a step, so what follows it lands in steps that nothing multiplies.
        let ends_in_step = self.stager.span_steps == 1 && first_byte + reach > self.row_bytes;
        (is_within && !ends_in_step).then(|| Stretch {
            bytes: &self.bytes[start..],
            pitch: self.pitch,
            steps: steps.len(),
        })
    }

    /// Gives `read` at most a window of `steps`. Rows and columns that the matrix lacks are zero there. The
    /// rest of the last span is arbitrary.
    #[inline]
    pub fn with_stretch(&self, panel: usize, steps: &Range<usize>, mut read: impl FnMut(Stretch)) {
        match self.stretch(panel, steps) {
            Some(stretch) => read(stretch),
            None => self.with_padded_copy(panel, steps, &mut read),
        }
    }

    #[cold]
    fn with_padded_copy(&self, panel: usize, steps: &Range<usize>, read: &mut dyn FnMut(Stretch)) {
        // The end of most matrices comes here, and clearing the larger buffer would slow small ones.
        const SHORT: usize = 576;
        let (first_byte, pitch) = (self.offset_of(steps.start), self.stager.reach(steps.len()));
        let (mut short, mut long);
        let copy: &mut [u8] = if pitch <= SHORT {
            short = [0; LANES * SHORT];
            &mut short
        } else {
            long = [0; LANES * WINDOW_BYTES];
            &mut long
        };
        let stored = pitch.min(self.row_bytes - first_byte);
        for (row, to) in (panel * LANES..self.count).zip(copy.chunks_mut(pitch).take(LANES)) {
            to[..stored].copy_from_slice(&self.bytes[row * self.pitch + first_byte..][..stored]);
        }
        read(Stretch {
            bytes: copy,
            pitch,
            steps: steps.len(),
        })
    }

    /// Writes the steps of [`Self::with_stretch`] as the first of the panel `to`.
    #[inline]
    pub fn stage(
        &self,
        isa: Isa,
        panel: usize,
        steps: &Range<usize>,
        to: &mut [u8],
        prefetcher: &mut Prefetcher,
    ) {
        self.with_stretch(panel, steps, |rows| {
            self.stager.run(
                isa,
                &mut Stage {
                    rows,
                    panel: to,
                    prefetcher,
                },
            )
        })
    }

    /// Calls `read` with each span's worth of a panel's `steps`, staged, and with the first of its steps.
    /// They must start with a run of eight. `whole` is the layout of all steps.
    pub fn each_staged(
        &self,
        isa: Isa,
        whole: &Layout,
        panel: usize,
        steps: Range<usize>,
        mut read: impl FnMut(usize, &Layout, &[u8]),
    ) {
        const STEPS: usize = 8;
        let Aligned(room) = &mut Aligned([0; LANES * (STEPS * STEP + 1) * size_of::<f32>()]);
        for first in steps.clone().step_by(STEPS) {
            let layout = whole.with_steps(STEPS.min(steps.end - first), STEPS);
            let staged = &mut room[..layout.panel_bytes];
            // This panel's share of the next one is fetched meanwhile.
            let share = LANES * self.pitch * STEPS / whole.steps;
            let next = self.address_of((panel + 1) * LANES);
            let next = next.wrapping_add(share * first / STEPS);
            let fetches = self.stager.fetches(layout.steps);
            let prefetcher = &mut Prefetcher::new(next, share / 2, share / 2, fetches);
            self.stage(
                isa,
                panel,
                &(first..first + layout.steps),
                staged,
                prefetcher,
            );
            read(first, &layout, staged);
        }
    }
}
