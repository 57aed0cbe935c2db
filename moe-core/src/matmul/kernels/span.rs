//! Reads 256 columns of 16 stored rows of blocks, and decodes them a step at a time.

use super::prefetch::{Prefetcher, fetches_at};
use crate::format::{
    Block, DecodedStep, Format, InPlaceFormat, STEP, Transposed, group_columns, scale_and_minimum,
};
use crate::simd::{LANES, LINE, Simd, Target, unroll_8};
use std::marker::PhantomData;
use std::mem::MaybeUninit;

/// Steps in a span of any block format. No block has more.
pub const SPAN_STEPS: usize = 8;
/// Bytes of each row that [`Simd::read_transposed`] takes.
pub const READ_BYTES: usize = 32;
/// Reads in the longest span, which has bytes for codes.
const MOST_READS: usize = 9;

/// The fetches in each of two streams that cover so many `bytes` of each of a panel's rows.
pub const fn fetches_of(bytes: usize) -> usize {
    (LANES * bytes).div_ceil(2 * LINE)
}

/// Some steps of a panel that lies in place. It is *checked* if each row has the
/// [reach](super::stage::Stager::reach) of their spans.
#[derive(Clone, Copy)]
pub struct Stretch<'a> {
    /// From the first step of the first row on.
    pub bytes: &'a [u8],
    pub pitch: usize,
    pub steps: usize,
}

/// Where a span is kept while it is decoded.
pub struct Room<S: Simd> {
    words: [MaybeUninit<[S::V; 8]>; MOST_READS],
    entries: [MaybeUninit<S::V>; SPAN_STEPS * 8],
}

impl<S: Simd> Room<S> {
    #[inline(always)]
    pub fn new() -> Self {
        Self {
            words: [const { MaybeUninit::uninit() }; _],
            entries: [const { MaybeUninit::uninit() }; _],
        }
    }
}

pub struct Span<'a, S: Simd, F> {
    /// Transposed.
    words: &'a [S::V],
    /// Of the codebook, for each step in turn.
    entries: &'a [S::V],
    format: PhantomData<F>,
}

/// The bytes of a span of one row.
pub const fn span_bytes<F: InPlaceFormat>() -> usize {
    SPAN_STEPS / block_steps::<F>() * F::STORED_BYTES
}

pub const fn block_steps<F: InPlaceFormat>() -> usize {
    match F::Packed::BLOCK {
        Block::Fixed { columns, .. } => columns / STEP,
        Block::PerMatrix { .. } => panic!("stored blocks have a fixed size"),
    }
}

/// The lines of a decoded step.
pub const fn step_lines<F: InPlaceFormat>() -> usize {
    2 * STEP / group_columns::<F::Packed>() + 8
}

impl<'a, S: Simd, F: InPlaceFormat> Span<'a, S, F> {
    const READS: usize = span_bytes::<F>().div_ceil(READ_BYTES);
    /// Transposing makes about a third of a span's fetches, and decoding the rest, so that memory never idles.
    const FETCHES_PER_READ: usize = (fetches_of(span_bytes::<F>()) / Self::READS).div_ceil(3);
    const LATE_FETCHES: usize =
        fetches_of(span_bytes::<F>()) - Self::READS * Self::FETCHES_PER_READ;

    /// # Safety
    /// Each of the 16 rows must have whole reads of a span at `from`.
    #[inline(always)]
    pub unsafe fn read(
        s: S,
        from: *const u8,
        pitch: usize,
        room: &'a mut Room<S>,
        prefetcher: &mut Prefetcher,
    ) -> Self {
        let words = &mut room.words[..Self::READS];
        for (read, words) in words.iter_mut().enumerate() {
            prefetcher.fetch_lines(s, Self::FETCHES_PER_READ);
            // SAFETY: the caller vouches for it.
            words.write(unsafe { s.read_transposed(from.add(read * READ_BYTES), pitch) });
        }
        let mut span = Self {
            // SAFETY: they have just been written.
            words: unsafe { words.assume_init_ref() }.as_flattened(),
            entries: &[],
            format: PhantomData,
        };
        if const { F::LOOKUPS > 0 } {
            span.entries = span.look_up(s, &mut room.entries);
        }
        span
    }

    /// All indices are stored before any is read back, since a load from a fresh vector store is slow.
    #[inline(always)]
    fn look_up(&self, s: S, room: &'a mut [MaybeUninit<S::V>]) -> &'a [S::V] {
        const { assert!(F::LOOKUPS == 0 || F::CODEBOOK.len().is_power_of_two()) };
        let room = &mut room[..SPAN_STEPS * F::LOOKUPS];
        let mask = s.splat_bits(F::CODEBOOK.len() as u32 - 1);
        each_step!(S, step => {
            let indices = F::indices(s, self.block(step), step % block_steps::<F>());
            for lookup in 0..F::LOOKUPS {
                room[step * F::LOOKUPS + lookup].write(s.and(indices[lookup], mask));
            }
        });
        // SAFETY: each vector has just been written, with 16 words that are within the codebook.
        unsafe {
            let words =
                std::slice::from_raw_parts_mut(room.as_mut_ptr().cast(), room.len() * LANES);
            replace_with_entries(words, F::CODEBOOK);
            room.assume_init_ref()
        }
    }

    #[inline(always)]
    fn block(&self, step: usize) -> Transposed<'_, S> {
        let start = std::hint::black_box(self.words.as_ptr());
        Transposed {
            words: self.words,
            // SAFETY: it is the same slice.
            fresh_words: unsafe { std::slice::from_raw_parts(start, self.words.len()) },
            start: step / block_steps::<F>() * F::STORED_BYTES,
        }
    }

    /// Writes a step as a [`Decoded`](crate::format::Decoded) panel has it.
    ///
    /// # Safety
    /// `to` must have room for its [lines](step_lines).
    #[inline(always)]
    pub unsafe fn write_step(&self, s: S, step: usize, to: *mut u8, prefetcher: &mut Prefetcher) {
        prefetcher.fetch_lines(s, fetches_at(step, SPAN_STEPS, Self::LATE_FETCHES));
        let entries = &self.entries[step * F::LOOKUPS..][..F::LOOKUPS];
        let DecodedStep { groups, quads } =
            F::decode(s, self.block(step), step % block_steps::<F>(), entries);
        let header_lines = step_lines::<F>() - 8;
        // SAFETY: the caller vouches for these lines.
        unsafe {
            for group in 0..header_lines / 2 {
                let [scale, minimum] = scale_and_minimum::<S, F::Packed>(s, &groups[group]);
                s.write(to.add(2 * group * LINE), scale);
                s.write(to.add((2 * group + 1) * LINE), minimum);
            }
            for quad in 0..8 {
                s.write(to.add((header_lines + quad) * LINE), quads[quad]);
            }
        }
    }
}

/// Runs a block for each step of a span. It is written out, so that all offsets are constants, except for
/// the portable decoders, which would only take long to compile.
macro_rules! each_step {
    ($simd:ty, $step:ident => $body:block) => {
        if const { matches!(<$simd>::TARGET, Target::Portable) } {
            for $step in 0..SPAN_STEPS $body
        } else {
            unroll_8!(STEP_INDEX => {
                let $step = STEP_INDEX;
                $body
            });
        }
    };
}
pub(super) use each_step;

/// Single loads beat the gather instructions of most CPUs, and out of line the compiler has none to use.
///
/// # Safety
/// Each word must be an index within `codebook`.
#[inline(never)]
unsafe fn replace_with_entries(words: &mut [u32], codebook: &[u32]) {
    for run in words.as_chunks_mut::<LANES>().0 {
        unroll_8!(PAIR => {
            let pair = &mut run.as_chunks_mut::<2>().0[PAIR];
            // Loads are the limit, so one serves two indices.
            let both: u64 = bytemuck::cast(*pair);
            for (word, index) in pair.iter_mut().zip([both as u32, (both >> 32) as u32]) {
                // SAFETY: the caller vouches for the index. Volatile stores stay single.
                unsafe { std::ptr::write_volatile(word, *codebook.get_unchecked(index as usize)) };
            }
        });
    }
}
