//! Reads 256 columns of 16 stored rows of blocks, and decodes them a K tile at a time.

use super::codebook::{look_up, permutes};
use super::prefetch::{Prefetcher, fetches_at};
use crate::format::{Block, Format, Group, InPlaceFormat, K_TILE, Transposed, group_columns};
use crate::simd::{LANES, LINE, Simd, Target, unroll_8};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

/// K tiles in a span of any block format. No block has more.
pub const SPAN_K_TILES: usize = 8;
/// Bytes of each row that [`Simd::transpose`] takes.
pub const READ_BYTES: usize = 32;
/// An order of a K tile's quads that keeps few words waiting. Quads that are four apart often share a word, and
/// neighbours share their signs.
pub const QUAD_ORDER: [usize; 8] = [0, 1, 4, 5, 2, 3, 6, 7];
/// Reads in the longest span, which has bytes for codes.
const MOST_READS: usize = 9;

/// The fetches in each of two streams that cover so many `bytes` of each of a panel's rows.
pub const fn fetches_of(bytes: usize) -> usize {
    (LANES * bytes).div_ceil(2 * LINE)
}

/// Some K tiles of a panel that lies in place. It is *checked* if each row has the
/// [reach](super::stage::Stager::reach) of their spans.
#[derive(Clone, Copy)]
pub struct Stretch<'a> {
    /// From the first K tile of the first row on.
    pub bytes: &'a [u8],
    pub pitch: usize,
    pub k_tiles: usize,
}

/// Where a span is kept while it is decoded.
pub struct SpanBuffer<S: Simd> {
    words: [MaybeUninit<S::V>; MOST_READS * 8],
    entries: [MaybeUninit<S::V>; SPAN_K_TILES * 8],
}

impl<S: Simd> SpanBuffer<S> {
    #[inline(always)]
    pub fn new() -> Self {
        Self {
            words: [const { MaybeUninit::uninit() }; _],
            entries: [const { MaybeUninit::uninit() }; _],
        }
    }
}

pub struct Span<'a, S: Simd, F> {
    /// The transposed words of the span.
    words: &'a [S::V],
    /// The entries of the codebook, for each K tile in turn. Those of later K tiles are still indices.
    entries: &'a mut [S::V],
    /// The scales of the block that the latest K tile lies in.
    block_scales: Group<S>,
    format: PhantomData<F>,
}

/// One K tile of a span. Each field is decoded when it is asked for, so that none waits in a register.
pub struct SpanKTile<'a, S: Simd, F> {
    block: Transposed<'a, S>,
    block_scales: Group<S>,
    /// The K tile's index in its block.
    index: usize,
    entries: &'a [S::V],
    format: PhantomData<F>,
}

/// The bytes of a span of one row.
pub const fn span_bytes<F: InPlaceFormat>() -> usize {
    SPAN_K_TILES / block_k_tiles::<F>() * F::STORED_BYTES
}

pub const fn block_k_tiles<F: InPlaceFormat>() -> usize {
    match F::Packed::BLOCK {
        Block::Fixed { columns, .. } => columns / K_TILE,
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
    /// The K tiles by which look-ups run ahead of decoding. Single loads leave the vector units idle, so they are
    /// best mixed with other work.
    const LEAD: usize = if permutes::<S, F>() { SPAN_K_TILES } else { 2 };

    /// # Safety
    /// Each of the 16 rows must have whole reads of a span at `from`.
    #[inline(always)]
    pub unsafe fn read(
        s: S,
        from: *const u8,
        pitch: usize,
        buffer: &'a mut SpanBuffer<S>,
        prefetcher: &mut Prefetcher,
    ) -> Self {
        let words = &mut buffer.words[..Self::WORDS];
        let (whole_reads, rest) = words.as_chunks_mut::<8>();
        for (read, words) in whole_reads.iter_mut().enumerate() {
            // SAFETY: each of the 16 rows has this whole read.
            unsafe { Self::transpose(s, from.add(read * READ_BYTES), pitch, words, prefetcher) };
        }
        if !rest.is_empty() {
            // SAFETY: each of the 16 rows has this whole read. Apart from the loop, the last read is spared the work
            // for the words beyond the span.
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
            // SAFETY: the reads above have written all of these words.
            words: unsafe { words.assume_init_ref() },
            entries: &mut [],
            block_scales: Group::scaled(s, s.zero()),
            format: PhantomData,
        };
        if const { F::LOOKUPS > 0 } {
            span.entries = span.indices(s, &mut buffer.entries);
            // SAFETY: these are the first to be looked up.
            unsafe { span.look_up(s, 0..Self::LEAD) };
        }
        span
    }

    /// Fills up to eight `words`.
    ///
    /// # Safety
    /// Each of 16 rows, `pitch` bytes apart, must have 32 readable bytes at `from`.
    #[inline(always)]
    unsafe fn transpose(
        s: S,
        from: *const u8,
        pitch: usize,
        words: &mut [MaybeUninit<S::V>],
        prefetcher: &mut Prefetcher,
    ) {
        prefetcher.fetch_blocks(s, Self::FETCHES_PER_READ);
        // SAFETY: each of the 16 rows has 32 bytes at `from`, and `words` has a line for each word that is asked for.
        unsafe { s.transpose(from, pitch, words.len(), words.as_mut_ptr().cast()) };
    }

    /// All indices are stored before any is read back, since a load from a fresh vector store is slow.
    #[inline(always)]
    fn indices(&self, s: S, buffer: &'a mut [MaybeUninit<S::V>]) -> &'a mut [S::V] {
        const { assert!(F::LOOKUPS == 0 || F::CODEBOOK.len().is_power_of_two()) };
        let buffer = &mut buffer[..SPAN_K_TILES * F::LOOKUPS];
        let mask = s.splat_bits(F::CODEBOOK.len() as u32 - 1);
        each_k_tile!(S, k_tile => {
            let (block, first) = (self.block(k_tile), k_tile % block_k_tiles::<F>() * F::LOOKUPS);
            unroll_8!(LOOKUP => {
                if const { LOOKUP < F::LOOKUPS } {
                    buffer[k_tile * F::LOOKUPS + LOOKUP].write(s.and(F::index(s, block, first + LOOKUP), mask));
                }
            });
        });
        // SAFETY: each vector has just been written.
        unsafe { buffer.assume_init_mut() }
    }

    /// # Safety
    /// None of these `k_tiles` may have been looked up before.
    #[inline(always)]
    unsafe fn look_up(&mut self, s: S, k_tiles: Range<usize>) {
        let vectors = &mut self.entries[k_tiles.start * F::LOOKUPS..k_tiles.end * F::LOOKUPS];
        // SAFETY: these vectors still hold indices, which have been masked to the size of the codebook.
        unsafe { look_up::<S, F>(s, vectors) }
    }

    #[inline(always)]
    fn block(&self, k_tile: usize) -> Transposed<'a, S> {
        // The compiler must not know that each K tile has the same words. A word is better loaded anew than
        // kept in a register for a later K tile, which spills.
        let start = std::hint::black_box(self.words.as_ptr());
        Transposed {
            // SAFETY: the pointer and the length are those of `self.words`.
            words: unsafe { std::slice::from_raw_parts(start, self.words.len()) },
            start: k_tile / block_k_tiles::<F>() * F::STORED_BYTES,
        }
    }

    /// # Safety
    /// The K tiles must be taken in order, each once.
    #[inline(always)]
    pub unsafe fn k_tile(
        &mut self,
        s: S,
        k_tile: usize,
        prefetcher: &mut Prefetcher,
    ) -> SpanKTile<'_, S, F> {
        if const { F::LOOKUPS > 0 } && k_tile + Self::LEAD < SPAN_K_TILES {
            // SAFETY: each K tile comes here once, so this one has not been looked up.
            unsafe { self.look_up(s, k_tile + Self::LEAD..k_tile + Self::LEAD + 1) };
        }
        prefetcher.fetch_blocks(s, fetches_at(k_tile, SPAN_K_TILES, Self::LATE_FETCHES));
        let (block, index) = (self.block(k_tile), k_tile % block_k_tiles::<F>());
        if index == 0 {
            self.block_scales = F::block_scales(s, block);
        }
        SpanKTile {
            block,
            block_scales: self.block_scales,
            index,
            entries: &self.entries[k_tile * F::LOOKUPS..][..F::LOOKUPS],
            format: PhantomData,
        }
    }
}

impl<S: Simd, F: InPlaceFormat> SpanKTile<'_, S, F> {
    pub const GROUPS: usize = K_TILE / group_columns::<F::Packed>();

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

/// Runs a block for each K tile of a span. It is written out, so that all offsets are constants, except for
/// the portable decoders, which would only take long to compile.
macro_rules! each_k_tile {
    ($simd:ty, $k_tile:ident => $body:block) => {
        if const { matches!(<$simd>::TARGET, Target::Portable) } {
            for $k_tile in 0..SPAN_K_TILES $body
        } else {
            unroll_8!(K_TILE_INDEX => {
                let $k_tile = K_TILE_INDEX;
                $body
            });
        }
    };
}
pub(super) use each_k_tile;
