//! The product of a lone token with a panel that lies in place.
//!
//! Storing a staged panel and loading it again takes longer than one token's products do. So here each step
//! goes straight from the stager to the micro-kernel. It passes through an array on the stack, which the
//! compiler keeps in registers.

use super::i8_block::{ForDecoded, for_decoded};
use super::i8_stream::I8Tile;
use super::prefetch::Prefetcher;
use super::span::{
    READ_BYTES, Room, SPAN_STEPS, Span, Stretch, block_steps, fetches_of, span_bytes,
};
use super::stream::PassState;
use crate::format::{Cursor, Decoded, Format, GAINS_BYTES, InPlaceFormat, Layout, STEP, weights};
use crate::simd::{LANES, LINE, Simd, unroll_8, unroll_16};
use std::marker::PhantomData;

/// One call. It is *checked* if its stretch is, and the token has the same steps.
pub struct Direct<'a> {
    pub rows: Stretch<'a>,
    /// The token's values in the kernel's encoding, from the stretch's first step on.
    pub values: &'a [u8],
    /// What the products with those are multiplied by.
    pub scale: f32,
    pub prefetcher: &'a mut Prefetcher,
}

/// The CPU must have the entry's target, and the call must be checked for its format and encoding.
pub type Entry = unsafe fn(&mut Direct) -> [f32; LANES];

/// The entry for stored blocks, with `BYTES` bytes for each activation.
pub fn of_blocks<S: Simd, F: InPlaceFormat, const BYTES: usize>() -> Entry {
    struct Pick<S, F>(PhantomData<(S, F)>);
    impl<S: Simd, F: InPlaceFormat> ForDecoded for Pick<S, F> {
        type Output = Entry;

        fn of<const GROUP: usize, const LARGEST: usize, const BYTES: usize>() -> Entry {
            |call| {
                // SAFETY: the caller of an entry vouches for the CPU and the call.
                unsafe {
                    let s = S::assume();
                    s.enter(
                        #[inline(always)]
                        || blocks::<S, F, GROUP, LARGEST, BYTES>(s, call),
                    )
                }
            }
        }
    }
    for_decoded::<S, F::Packed, BYTES, Pick<S, F>>()
}

/// # Safety
/// That of an [`Entry`], and `F` must decode to [`Decoded`] panels of this kind.
#[inline(always)]
unsafe fn blocks<
    S: Simd,
    F: InPlaceFormat,
    const GROUP: usize,
    const LARGEST: usize,
    const BYTES: usize,
>(
    s: S,
    call: &mut Direct,
) -> [f32; LANES] {
    let Stretch {
        bytes,
        pitch,
        steps,
    } = call.rows;
    let layout = Decoded::<GROUP, LARGEST>::layout();
    let mut prefetcher = call
        .prefetcher
        .with_stride(const { stride_of(span_bytes::<F>()) });
    let (mut from, mut values) = (bytes.as_ptr(), call.values.as_ptr());
    let room = &mut Room::new();
    let mut totals = [[s.zero()]];
    'spans: for first_step in (0..steps).step_by(SPAN_STEPS) {
        // SAFETY: a checked stretch has whole reads of this span in each row.
        let span = unsafe { Span::<S, F>::read(s, from, pitch, room, &mut prefetcher) };
        unroll_8!(INDEX => {
            // Only a row of short blocks can end within a span.
            if const { block_steps::<F>() < SPAN_STEPS && INDEX != 0 } && first_step + INDEX == steps {
                break 'spans;
            }
            let mut lines = [s.zero(); 12];
            // SAFETY: no step has more lines. They are a decoded panel's first step, without the gains that
            // the micro-kernel has no use for. The token has this step.
            unsafe {
                span.write_step(s, INDEX, lines.as_mut_ptr().cast(), &mut prefetcher);
                let state = PassState {
                    layout,
                    gap: 0,
                    cursor: Cursor::start(&layout, lines.as_ptr().cast::<u8>().wrapping_sub(GAINS_BYTES)),
                    prefetcher,
                    values: [values],
                };
                I8Tile::<Decoded<GROUP, LARGEST>, BYTES>::add_step(s, &state, INDEX, &mut totals);
            }
            // Otherwise the compiler decodes far ahead, and spills.
            totals[0][0] = s.anchor(totals[0][0]);
        });
        from = from.wrapping_add(span_bytes::<F>());
        values = values
            .wrapping_add(SPAN_STEPS * I8Tile::<Decoded<GROUP, LARGEST>, BYTES>::TOKEN_STEP_BYTES);
    }
    *call.prefetcher = prefetcher;
    s.to_floats(s.mul(totals[0][0], s.splat(call.scale)))
}

/// What each fetch of a span of so many `bytes` moves on by, to keep pace with the reads.
const fn stride_of(bytes: usize) -> usize {
    (LANES / 2 * bytes).div_ceil(fetches_of(bytes))
}

/// The entry for floats, whose steps are just their rows' words, and a token in f32.
pub fn of_words<S: Simd, F: Format>() -> Entry {
    |call| {
        // SAFETY: the caller of an entry vouches for the CPU and the call.
        unsafe {
            let s = S::assume();
            s.enter(
                #[inline(always)]
                || words::<S, F>(s, call),
            )
        }
    }
}

/// # Safety
/// That of an [`Entry`].
#[inline(always)]
unsafe fn words<S: Simd, F: Format>(s: S, call: &mut Direct) -> [f32; LANES] {
    let Stretch {
        bytes,
        pitch,
        steps,
    } = call.rows;
    let layout = &Layout::new(STEP, STEP, 0, F::STEP_BYTES);
    let reads = F::STEP_BYTES / LANES / READ_BYTES;
    let mut prefetcher = call.prefetcher.with_stride(LINE);
    let (mut from, mut values) = (bytes.as_ptr(), call.values.as_ptr());
    // Two sums do not wait on each other.
    let mut sums = [s.zero(); 2];
    for _ in 0..steps {
        let mut lines = [[s.zero(); 8]; 4];
        unroll_8!(READ => {
            if const { READ < F::STEP_BYTES / LANES / READ_BYTES } {
                prefetcher.fetch_lines(s, fetches_of(READ_BYTES));
                // SAFETY: a checked stretch has this read in each row, and the token has its columns. The
                // lines are a panel's first step, of which those that these columns need have been read.
                unsafe {
                    lines[READ % 4] = s.read_transposed(from.add(READ * READ_BYTES), pitch);
                    let panel = lines.as_ptr().cast::<u8>().wrapping_sub(GAINS_BYTES);
                    let step = Cursor::start(layout, panel).step(layout, 0);
                    unroll_16!(COLUMN => {
                        if COLUMN < STEP / reads {
                            let column = READ * STEP / reads + COLUMN;
                            let weights = weights::<S, F>(s, step, &F::group(s, step, column), column);
                            let value = s.read_splat(values.add(column * size_of::<f32>()));
                            sums[column % 2] = s.mul_add(weights, value, sums[column % 2]);
                        }
                    });
                }
            }
        });
        from = from.wrapping_add(reads * READ_BYTES);
        values = values.wrapping_add(2 * LINE);
    }
    *call.prefetcher = prefetcher;
    s.to_floats(s.mul(s.add(sums[0], sums[1]), s.splat(call.scale)))
}
