//! Reads 256 columns of 16 stored rows of blocks, and decodes them a step at a time.

use super::codebook::{look_up, permutes};
use super::prefetch::{Prefetcher, fetches_at};
use crate::format::{Block, Format, Group, InPlaceFormat, STEP, Transposed, group_columns};
use crate::simd::{LANES, LINE, Simd, Target, unroll_8};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

/// Steps in a span of any block format. No block has more.
pub const SPAN_STEPS: usize = 8;
/// Bytes of each row that [`Simd::transpose`] takes.
pub const READ_BYTES: usize = 32;
/// An order of a step's quads that keeps few words waiting. Quads that are four apart often share a word, and
/// neighbours share their signs.
pub const QUAD_ORDER: [usize; 8] = [0, 1, 4, 5, 2, 3, 6, 7];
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
    words: [MaybeUninit<S::V>; MOST_READS * 8],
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
    /// Of the codebook, for each step in turn. Those of later steps are still indices.
    entries: &'a mut [S::V],
    /// Those of the block of the latest step.
    block_scales: Group<S>,
    format: PhantomData<F>,
}

/// One step of a span. Each field is decoded when it is asked for, so that none waits in a register.
pub struct SpanStep<'a, S: Simd, F> {
    block: Transposed<'a, S>,
    block_scales: Group<S>,
    /// In the block.
    index: usize,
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

impl<'a, S: Simd, F: InPlaceFormat> Span<'a, S, F> {
    const WORDS: usize = span_bytes::<F>().div_ceil(4);
    const READS: usize = span_bytes::<F>().div_ceil(READ_BYTES);
    /// Transposing makes about half of a span's fetches, and decoding the rest, so that memory never idles.
    const FETCHES_PER_READ: usize = fetches_of(span_bytes::<F>()) / Self::READS / 2;
    const LATE_FETCHES: usize =
        fetches_of(span_bytes::<F>()) - Self::READS * Self::FETCHES_PER_READ;
    /// The steps by which look-ups run ahead of decoding. Single loads leave the vector units idle, so they are
    /// best mixed with other work.
    const LEAD: usize = if permutes::<S, F>() { SPAN_STEPS } else { 2 };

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
        let words = &mut room.words[..Self::WORDS];
        let (whole_reads, rest) = words.as_chunks_mut::<8>();
        for (read, words) in whole_reads.iter_mut().enumerate() {
            // SAFETY: the caller vouches for it.
            unsafe { Self::transpose(s, from.add(read * READ_BYTES), pitch, words, prefetcher) };
        }
        if !rest.is_empty() {
            // SAFETY: as above. On its own, the last read is spared the work for the words beyond the span.
            unsafe {
                Self::transpose(
                    s,
                    from.add(Self::WORDS / 8 * READ_BYTES),
                    pitch,
                    rest,
                    prefetcher,
                )
            };
        }
        let mut span = Self {
            // SAFETY: they have just been written.
            words: unsafe { words.assume_init_ref() },
            entries: &mut [],
            block_scales: Group::scaled(s, s.zero()),
            format: PhantomData,
        };
        if const { F::LOOKUPS > 0 } {
            span.entries = span.indices(s, &mut room.entries);
            // SAFETY: these are the first to be looked up.
            unsafe { span.look_up(s, 0..Self::LEAD) };
        }
        span
    }

    /// Fills up to eight `words`.
    ///
    /// # Safety
    /// That of [`Simd::transpose`].
    #[inline(always)]
    unsafe fn transpose(
        s: S,
        from: *const u8,
        pitch: usize,
        words: &mut [MaybeUninit<S::V>],
        prefetcher: &mut Prefetcher,
    ) {
        prefetcher.fetch_blocks(s, Self::FETCHES_PER_READ);
        // SAFETY: the caller vouches for it.
        unsafe { s.transpose(from, pitch, words.len(), words.as_mut_ptr().cast()) };
    }

    /// All indices are stored before any is read back, since a load from a fresh vector store is slow.
    #[inline(always)]
    fn indices(&self, s: S, room: &'a mut [MaybeUninit<S::V>]) -> &'a mut [S::V] {
        const { assert!(F::LOOKUPS == 0 || F::CODEBOOK.len().is_power_of_two()) };
        let room = &mut room[..SPAN_STEPS * F::LOOKUPS];
        let mask = s.splat_bits(F::CODEBOOK.len() as u32 - 1);
        each_step!(S, step => {
            let (block, first) = (self.block(step), step % block_steps::<F>() * F::LOOKUPS);
            unroll_8!(LOOKUP => {
                if const { LOOKUP < F::LOOKUPS } {
                    room[step * F::LOOKUPS + LOOKUP].write(s.and(F::index(s, block, first + LOOKUP), mask));
                }
            });
        });
        // SAFETY: each vector has just been written.
        unsafe { room.assume_init_mut() }
    }

    /// # Safety
    /// None of these `steps` may have been looked up before.
    #[inline(always)]
    unsafe fn look_up(&mut self, s: S, steps: Range<usize>) {
        let vectors = &mut self.entries[steps.start * F::LOOKUPS..steps.end * F::LOOKUPS];
        // SAFETY: they still have the indices, which have been masked.
        unsafe { look_up::<S, F>(s, vectors) }
    }

    #[inline(always)]
    fn block(&self, step: usize) -> Transposed<'a, S> {
        // The compiler must not know that each step has the same words. A word is better loaded anew than
        // kept in a register for a later step, which spills.
        let start = std::hint::black_box(self.words.as_ptr());
        Transposed {
            // SAFETY: it is the same slice.
            words: unsafe { std::slice::from_raw_parts(start, self.words.len()) },
            start: step / block_steps::<F>() * F::STORED_BYTES,
        }
    }

    /// # Safety
    /// The steps must be taken in order, each once.
    #[inline(always)]
    pub unsafe fn step(
        &mut self,
        s: S,
        step: usize,
        prefetcher: &mut Prefetcher,
    ) -> SpanStep<'_, S, F> {
        if const { F::LOOKUPS > 0 } && step + Self::LEAD < SPAN_STEPS {
            // SAFETY: the caller vouches that each step comes here once.
            unsafe { self.look_up(s, step + Self::LEAD..step + Self::LEAD + 1) };
        }
        prefetcher.fetch_blocks(s, fetches_at(step, SPAN_STEPS, Self::LATE_FETCHES));
        let (block, index) = (self.block(step), step % block_steps::<F>());
        if index == 0 {
            self.block_scales = F::block_scales(s, block);
        }
        SpanStep {
            block,
            block_scales: self.block_scales,
            index,
            entries: &self.entries[step * F::LOOKUPS..][..F::LOOKUPS],
            format: PhantomData,
        }
    }
}

impl<S: Simd, F: InPlaceFormat> SpanStep<'_, S, F> {
    pub const GROUPS: usize = STEP / group_columns::<F::Packed>();

    #[inline(always)]
    pub fn group(&self, s: S, group: usize) -> Group<S> {
        F::group(
            s,
            self.block,
            &self.block_scales,
            self.index * Self::GROUPS + group,
        )
    }

    #[inline(always)]
    pub fn unsigned(&self, s: S, quad: usize) -> S::V {
        let entry = match const { F::LOOKUPS } {
            0 => s.zero(),
            lookups => self.entries[quad * lookups / 8],
        };
        F::unsigned(s, self.block, 8 * self.index + quad, entry)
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
