//! The product of some tokens with some strips that stay in place.
//!
//! ```text
//! for each strip:
//!     for each window of 512 columns:
//!         stage both panels of the window
//!         sums += kernel(the staged strip, the tokens' columns of the window)
//! ```
//!
//! A window reads a short stretch of each of 32 rows, which no hardware prefetcher follows. But the rows of
//! a strip are one run of bytes. So the next strip is prefetched in the order of its addresses, a share
//! during each window.
//!
//! A lone token needs no windows, as `kernels::direct` stages nothing.

use super::StoredRows;
use super::rows::WINDOW_STEPS;
use crate::format::{DECODED_STEPS, GAINS_BYTES, Layout, STEP, STRIP};
use crate::matmul::call::{CheckedTokens, MOST_TOKENS, Operands, SCRATCH_BYTES};
use crate::matmul::kernels::i8_block;
use crate::matmul::kernels::prefetch::{Ahead, Prefetcher};
use crate::matmul::kernels::span::SPAN_STEPS;
use crate::matmul::{Multiplier, Pieces};
use crate::simd::{LANES, LINE, Method, Routine, Simd, dispatch};
use std::ops::Range;

/// A staged strip of F32, which is the widest type.
const STAGED_STRIP_BYTES: usize =
    2 * (GAINS_BYTES + WINDOW_STEPS * STEP * LANES * size_of::<f32>());
/// Prefetching is at least a strip ahead, and this far.
const LEAST_LEAD_BYTES: usize = 16 << 10;
const SUM_BYTES: usize = MOST_TOKENS * STRIP * size_of::<f32>();
/// The scratch that such a product needs beyond a kernel's own.
pub const STAGING_BYTES: usize = STAGED_STRIP_BYTES + SUM_BYTES;

impl Multiplier<'_> {
    /// Overwrites `out`, `[token][row]`. `next` is the first row that this thread is likely to read next.
    pub(in crate::matmul) fn multiply_in_place(
        self,
        rows: &StoredRows,
        tokens: &CheckedTokens,
        strips: Range<usize>,
        next: *const u8,
        out: &mut [f32],
        scratch: &mut [u8],
    ) {
        let (staged, scratch) = scratch.split_at_mut(STAGED_STRIP_BYTES);
        let (sums, scratch) = scratch.split_at_mut(SUM_BYTES);
        let mut product = Product {
            multiplier: self,
            rows,
            tokens,
            staged,
            sums: &mut bytemuck::cast_slice_mut(sums)[..tokens.count() * STRIP],
            scratch: &mut scratch[..SCRATCH_BYTES],
        };
        let goes_direct = self.is_for_lone_token && tokens.can_go_direct();
        // A single row may have a pitch of zero.
        let strip_bytes = STRIP * rows.pitch.max(1);
        let lead = LEAST_LEAD_BYTES.div_ceil(strip_bytes);
        for strip in strips.clone() {
            let next = match (strip + lead).checked_sub(strips.end) {
                None => rows.address_of((strip + lead) * STRIP),
                Some(beyond) => next.wrapping_add(beyond * strip_bytes),
            };
            let out = &mut out[(strip - strips.start) * STRIP..];
            match goes_direct
                && self
                    .odd_panels_in(2 * strip..2 * strip + 2)
                    .next()
                    .is_none()
            {
                true => product.of_lone_token(strip, next, &mut out[..STRIP]),
                false => product.in_windows(strip, next, out, strips.len() * STRIP),
            }
        }
    }
}

/// What the strips of one product share.
struct Product<'a> {
    multiplier: Multiplier<'a>,
    rows: &'a StoredRows<'a>,
    tokens: &'a CheckedTokens<'a>,
    staged: &'a mut [u8],
    /// Each token's, for one window.
    sums: &'a mut [f32],
    /// The kernel's own.
    scratch: &'a mut [u8],
}

impl Product<'_> {
    /// `pitch` is from one token's outputs to the next one's. The strip at `next` is prefetched.
    fn in_windows(&mut self, strip: usize, next: *const u8, out: &mut [f32], pitch: usize) {
        let Self {
            multiplier,
            rows,
            tokens,
            ..
        } = *self;
        let form = &multiplier.matrix.form;
        let all_steps = form.layout.steps;
        // Each panel of the next strip is a stream.
        let gap = LANES * rows.pitch;
        let mut ahead = Ahead {
            at: next,
            gap,
            bytes: gap,
        };
        let odd_panels = multiplier.odd_panels_in(2 * strip..2 * strip + 2);
        for steps in windows(all_steps) {
            let bytes = (gap * steps.len()).div_ceil(all_steps);
            let of_kernel = self.share_of_kernel(bytes, steps.len());
            let prefetcher = &mut ahead
                .take(bytes - of_kernel)
                .prefetcher(2 * rows.stager.fetches(steps.len()));
            let layout = &self.stage(strip, &steps, prefetcher);
            let operands = self.operands(layout, steps.start, ahead.take(of_kernel));
            tokens.multiply(operands, form.factor, odd_panels.clone());
            let add = AddWindow {
                sums: self.sums,
                out,
                pitch,
                is_first: steps.start == 0,
            };
            dispatch(form.isa(), add);
        }
    }

    /// Gives the layout of the staged strip.
    #[inline]
    fn stage(&mut self, strip: usize, steps: &Range<usize>, prefetcher: &mut Prefetcher) -> Layout {
        let matrix = self.multiplier.matrix;
        let whole = &matrix.form.layout;
        // The products of bytes have the distance between panels compiled in.
        let panel_steps = match whole.header_bytes {
            0 => WINDOW_STEPS,
            _ => DECODED_STEPS,
        };
        let layout = whole.with_steps(steps.len(), panel_steps);
        let (first, second) = self.staged.split_at_mut(layout.panel_bytes);
        for (panel, to) in [(2 * strip, first), (2 * strip + 1, second)] {
            self.rows
                .stage(matrix.form.isa(), panel, steps, to, prefetcher);
            if self.multiplier.method() == Method::I16 {
                to[..GAINS_BYTES].copy_from_slice(bytemuck::bytes_of(&matrix.gains(panel)));
            }
        }
        layout
    }

    /// Those of the staged strip.
    #[inline]
    fn operands<'a>(
        &'a mut self,
        layout: &'a Layout,
        first_step: usize,
        ahead: Ahead,
    ) -> Operands<'a> {
        Operands {
            layout,
            weights: &self.staged[..layout.strip_bytes()],
            pieces: Pieces::WHOLE,
            next: ahead.at,
            ahead: Some(ahead),
            first_step,
            out: self.sums,
            later_pieces: &mut [],
            scratch: self.scratch,
        }
    }

    /// Of the `bytes` that each stream is fetched during a window, those that the kernel fetches. Staging
    /// takes about as long as the products of two tokens, and fetches whatever the kernel cannot.
    #[inline]
    fn share_of_kernel(&self, bytes: usize, steps: usize) -> usize {
        let (method, tokens) = (self.multiplier.method(), self.tokens.count());
        let fetches_per_step = match method {
            // Its prefetching follows packed strips.
            Method::AmxBf16 => 0,
            Method::I8 | Method::I8Slab | Method::I8x2 => i8_block::FETCHES,
            _ => 8,
        };
        let tile_tokens = self
            .multiplier
            .kernel
            .kernel()
            .target
            .tuning()
            .tile_tokens(method);
        let most = tokens.div_ceil(tile_tokens) * steps * fetches_per_step * LINE;
        most.min(bytes * tokens / (tokens + 2))
    }

    fn of_lone_token(&mut self, strip: usize, next: *const u8, out: &mut [f32]) {
        let Self {
            multiplier,
            rows,
            tokens,
            ..
        } = *self;
        let form = &multiplier.matrix.form;
        // With less of a lead, a panel's last rows would be fetched just as they are wanted.
        let second = next.wrapping_add(LANES * rows.pitch);
        out[..LANES].copy_from_slice(&self.of_panel(2 * strip, next));
        out[LANES..].copy_from_slice(&self.of_panel(2 * strip + 1, second));

        // The encoding has left the outliers out. The few spans that have any are staged after all.
        let mut end = 0;
        for step in tokens.steps_of_outliers() {
            if step >= end {
                let first = step - step % SPAN_STEPS;
                end = form.layout.steps.min(first + SPAN_STEPS);
                let nothing = Ahead {
                    at: next,
                    gap: 0,
                    bytes: 0,
                };
                let layout = &self.stage(strip, &(first..end), &mut nothing.prefetcher(1));
                tokens.add_outliers(Operands {
                    out,
                    ..self.operands(layout, first, nothing)
                });
            }
        }
        if form.factor != 1.0 {
            out.iter_mut().for_each(|sum| *sum *= form.factor);
        }
    }

    /// The products of a lone token. The panel at `next` is prefetched as two halves.
    #[inline]
    fn of_panel(&self, panel: usize, next: *const u8) -> [f32; LANES] {
        let Self {
            multiplier,
            rows,
            tokens,
            ..
        } = *self;
        let all_steps = multiplier.matrix.form.layout.steps;
        let half = LANES / 2 * rows.pitch;
        let prefetcher = &mut Prefetcher::new(next, half, half, rows.stager.fetches(all_steps));
        if let Some(stretch) = rows.stretch(panel, &(0..all_steps)) {
            return tokens.multiply_directly(stretch, 0, prefetcher);
        }
        let mut sums = [0.0; LANES];
        for steps in windows(all_steps) {
            rows.with_stretch(panel, &steps, |stretch| {
                let more = tokens.multiply_directly(stretch, steps.start, prefetcher);
                sums.iter_mut()
                    .zip(more)
                    .for_each(|(sum, more)| *sum += more);
            });
        }
        sums
    }
}

#[inline]
fn windows(steps: usize) -> impl Iterator<Item = Range<usize>> {
    (0..steps)
        .step_by(WINDOW_STEPS)
        .map(move |first| first..steps.min(first + WINDOW_STEPS))
}

/// Adds each token's sums for a strip to those of the windows before.
struct AddWindow<'a> {
    sums: &'a [f32],
    out: &'a mut [f32],
    pitch: usize,
    is_first: bool,
}

impl Routine for AddWindow<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for (token, sums) in self.sums.as_chunks::<STRIP>().0.iter().enumerate() {
            let out = self.out[token * self.pitch..][..STRIP].as_chunks_mut().0;
            for (sums, out) in sums.as_chunks::<LANES>().0.iter().zip(out) {
                let before = if self.is_first { s.zero() } else { s.load(out) };
                *out = s.to_floats(s.add(before, s.load(sums)));
            }
        }
    }
}
