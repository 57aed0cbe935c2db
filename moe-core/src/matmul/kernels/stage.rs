//! Turns some columns of 16 stored rows into a panel that the other kernels can read.
//!
//! ```text
//! for each span:                            256 columns of a block format, or 32 of floats
//!     words = transpose(the span of each row)
//!     for each step of the span:
//!         store(decode(words, step))        floats are a panel as soon as they are transposed
//! ```

use super::prefetch::Prefetcher;
use super::span::{
    QUAD_ORDER, READ_BYTES, Room, SPAN_STEPS, Span, SpanStep, Stretch, each_step, fetches_of,
    span_bytes,
};
use crate::format::{Format, GAINS_BYTES, InPlaceFormat, STEP, group_columns, scale_and_minimum};
use crate::simd::{
    Isa, LANES, LINE, Routine, Simd, Target, Tuning, dispatch, unroll_2, unroll_4, unroll_8,
};
use std::marker::PhantomData;

/// The stager of one format.
#[derive(Clone, Copy)]
pub struct Stager {
    pub span_steps: usize,
    /// Of a span of one row.
    pub span_bytes: usize,
    /// The bytes of a panel that a span fills.
    staged_bytes: usize,
    run: fn(Isa, &mut Stage),
}

/// One panel's work.
pub struct Stage<'a> {
    pub rows: Stretch<'a>,
    /// Its gains are left as they are.
    pub panel: &'a mut [u8],
    /// It makes [`Stager::fetches`].
    pub prefetcher: &'a mut Prefetcher,
}

impl Stager {
    pub fn of_blocks<F: InPlaceFormat>() -> Self {
        Self {
            span_steps: SPAN_STEPS,
            span_bytes: span_bytes::<F>(),
            staged_bytes: SPAN_STEPS * step_lines::<F>() * LINE,
            run: |isa, stage| dispatch(isa, Blocks::<F>(stage, PhantomData)),
        }
    }

    /// For a format whose steps are just their rows' words.
    pub fn of_words<F: Format>() -> Self {
        Self {
            span_steps: 1,
            span_bytes: F::STEP_BYTES / LANES,
            staged_bytes: F::STEP_BYTES,
            run: |isa, stage| {
                let reads = stage.rows.steps * F::STEP_BYTES / LANES / READ_BYTES;
                dispatch(isa, Words(stage, reads))
            },
        }
    }

    /// The spans that hold so many `steps`.
    #[inline]
    pub fn spans(&self, steps: usize) -> usize {
        // Spans have a power of two of steps, which saves a division.
        (steps + self.span_steps - 1) >> self.span_steps.trailing_zeros()
    }

    /// The bytes that it reads of each row for so many `steps`. They may run on into whatever follows.
    #[inline]
    pub fn reach(&self, steps: usize) -> usize {
        (self.spans(steps) - 1) * self.span_bytes + self.span_bytes.next_multiple_of(READ_BYTES)
    }

    /// The fetches that it makes in each of two streams, for so many `steps`. They can cover as many bytes
    /// as it reads.
    #[inline]
    pub fn fetches(&self, steps: usize) -> usize {
        self.spans(steps) * fetches_of(self.span_bytes)
    }

    /// Whether the rows are of floats rather than of blocks.
    #[inline]
    pub fn is_of_floats(&self) -> bool {
        self.span_steps != SPAN_STEPS
    }

    /// The streams in which its fetches go.
    #[inline]
    pub fn streams(&self, tuning: &Tuning) -> usize {
        if self.is_of_floats() {
            2
        } else {
            tuning.block_streams
        }
    }

    /// Makes a stretch checked.
    #[inline]
    pub fn check(&self, rows: &Stretch) {
        let last_row = rows.pitch.checked_mul(LANES - 1);
        let last_row = last_row.and_then(|start| rows.bytes.get(start..));
        assert!(rows.steps > 0 && last_row.is_some_and(|row| row.len() >= self.reach(rows.steps)));
    }

    #[inline]
    pub fn run(&self, isa: Isa, stage: &mut Stage) {
        self.check(&stage.rows);
        assert!(
            stage.panel.len() >= GAINS_BYTES + self.spans(stage.rows.steps) * self.staged_bytes
        );
        (self.run)(isa, stage)
    }
}

/// Only [`Stager::run`] leads to one, and has checked its stage.
struct Words<'a, 'b>(&'a mut Stage<'b>, usize);

impl Routine for Words<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self(stage, reads) = self;
        let Stretch { bytes, pitch, .. } = stage.rows;
        let mut prefetcher = *stage.prefetcher;
        let mut to = stage.panel[GAINS_BYTES..].as_mut_ptr();
        for read in 0..reads {
            prefetcher.fetch_lines(s, fetches_of(READ_BYTES));
            // SAFETY: a checked stage has these bytes in each row, and room for their lines.
            unsafe {
                s.transpose(bytes.as_ptr().add(read * READ_BYTES), pitch, 8, to);
                to = to.add(8 * LINE);
            }
        }
        *stage.prefetcher = prefetcher;
    }
}

/// As [`Words`].
struct Blocks<'a, 'b, F>(&'a mut Stage<'b>, PhantomData<F>);

impl<F: InPlaceFormat> Routine for Blocks<'_, '_, F> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self(stage, _) = self;
        let Stretch {
            bytes,
            pitch,
            steps,
        } = stage.rows;
        let mut prefetcher = *stage.prefetcher;
        let mut from = bytes.as_ptr();
        let mut to = stage.panel[GAINS_BYTES..].as_mut_ptr();
        let room = &mut Room::new();
        for _ in 0..steps.div_ceil(SPAN_STEPS) {
            // SAFETY: a checked stretch has whole reads of this span in each row.
            let mut span = unsafe { Span::<S, F>::read(s, from, pitch, room, &mut prefetcher) };
            each_step!(S, step => {
                // SAFETY: the steps come in order, and a checked stage has room for each.
                unsafe { write_step(s, &span.step(s, step, &mut prefetcher), to) };
                to = to.wrapping_add(step_lines::<F>() * LINE);
            });
            from = from.wrapping_add(span_bytes::<F>());
        }
        *stage.prefetcher = prefetcher;
    }
}

/// The lines of a decoded step.
const fn step_lines<F: InPlaceFormat>() -> usize {
    2 * STEP / group_columns::<F::Packed>() + 8
}

/// Writes a step as a [`Decoded`](crate::format::Decoded) panel has it.
///
/// # Safety
/// `to` must have room for its [lines](step_lines).
#[inline(always)]
unsafe fn write_step<S: Simd, F: InPlaceFormat>(s: S, step: &SpanStep<S, F>, to: *mut u8) {
    // SAFETY: the caller vouches for these lines.
    unsafe {
        unroll_2!(GROUP => {
            if const { GROUP < SpanStep::<S, F>::GROUPS } {
                let [scale, minimum] = scale_and_minimum::<S, F::Packed>(s, &step.group(s, GROUP));
                s.write(to.add(2 * GROUP * LINE), scale);
                s.write(to.add((2 * GROUP + 1) * LINE), minimum);
            }
        });
        let codes = to.add((step_lines::<F>() - 8) * LINE);
        // All loads come before the stores, which the compiler must assume to overlap them.
        unroll_2!(HALF => {
            let mut quads = [s.zero(); 4];
            unroll_4!(PLACE => {
                quads[PLACE] = step.unsigned(s, QUAD_ORDER[4 * HALF + PLACE]);
            });
            for place in 0..4 {
                s.write(codes.add(QUAD_ORDER[4 * HALF + place] * LINE), quads[place]);
            }
        });
    }
}
