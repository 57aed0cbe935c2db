//! Asking for the weights that come next, a little at a time, so that memory never idles.

use crate::format::{Block, Format, STEP};
use crate::simd::{LINE, Simd};
use std::ptr::without_provenance;

/// Lines of codes in a step.
pub(super) const fn code_lines<F: Format>() -> usize {
    F::STEP_BYTES.div_ceil(LINE)
}

/// Lines of header that go with a step, rounded up.
pub(super) const fn header_lines<F: Format>() -> usize {
    let bytes = match F::BLOCK {
        Block::Fixed {
            columns,
            header_bytes,
        } => header_bytes.div_ceil(columns / STEP),
        Block::PerMatrix {
            header_bytes_per_step,
        } => header_bytes_per_step,
    };
    bytes.div_ceil(LINE)
}

/// How many of `fetches` fall to place `index`, when they are spread over `places`, early ones
/// first.
pub(super) const fn fetches_at(index: usize, places: usize, fetches: usize) -> usize {
    ((index + 1) * fetches).div_ceil(places) - (index * fetches).div_ceil(places)
}

/// Two streams of bytes that will be wanted after a call.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub at: *const u8,
    /// From the first stream to the second.
    pub gap: usize,
    /// In each stream.
    pub bytes: usize,
}

impl Ahead {
    /// Takes the first `bytes` off both streams.
    #[inline(always)]
    pub fn take(&mut self, bytes: usize) -> Self {
        let first = Self {
            bytes: bytes.min(self.bytes),
            ..*self
        };
        self.at = self.at.wrapping_add(first.bytes);
        self.bytes -= first.bytes;
        first
    }

    /// Covers both streams in so many `fetches` of each.
    #[inline(always)]
    pub fn prefetcher(self, fetches: usize) -> Prefetcher {
        Prefetcher::new(self.at, self.gap, self.bytes, fetches)
    }

    /// Moves on by `stride` with each fetch, which saves a division where that is known.
    #[inline(always)]
    pub fn in_strides(self, stride: usize) -> Prefetcher {
        Prefetcher::new(self.at, self.gap, stride, 1)
    }
}

/// Prefetches two streams of bytes. Its addresses need not be valid.
#[derive(Clone, Copy)]
pub struct Prefetcher {
    at: usize,
    stride: usize,
    /// From the first stream to the second.
    gap: usize,
    /// On reaching `end`, the stream goes on at `then`.
    end: usize,
    then: usize,
}

impl Prefetcher {
    /// Covers `bytes` from `at` in `fetches` fetches, as far as that skips no line.
    #[inline(always)]
    pub fn new(at: *const u8, gap: usize, bytes: usize, fetches: usize) -> Self {
        Self {
            at: at.addr(),
            stride: bytes.div_ceil(fetches).min(LINE),
            gap,
            end: usize::MAX,
            then: 0,
        }
    }

    /// Makes the stream go on at `then` once it has reached `end`.
    #[inline(always)]
    pub fn jumping(self, end: *const u8, then: *const u8) -> Self {
        Self {
            end: end.addr(),
            then: then.addr(),
            ..self
        }
    }

    /// Takes that jump if it is due. It is called at least once a step.
    #[inline(always)]
    pub fn jump_if_due(&mut self) {
        if self.at >= self.end {
            // Conditional moves would cost every step nine instructions.
            std::hint::cold_path();
            self.at = self.then.wrapping_add(self.at - self.end);
            self.end = usize::MAX;
        }
    }

    /// Makes `count` fetches for each of a tile's `PANELS`. A lone panel's are shared between both
    /// streams, and are for bytes that are wanted much later.
    #[inline(always)]
    pub fn fetch<S: Simd, const PANELS: usize>(&mut self, s: S, count: usize) {
        // They are whole lines apart, which needs no arithmetic. With a shorter stride, some are
        // repeats.
        for line in 0..(count * PANELS).div_ceil(2) {
            for stream in 0..2 {
                let address =
                    without_provenance(self.at.wrapping_add(stream * self.gap + line * LINE));
                match PANELS {
                    1 => s.prefetch_far(address),
                    _ => s.prefetch(address),
                }
            }
        }
        self.skip(count, PANELS);
    }

    /// Moves on as [`Self::fetch`] would.
    #[inline(always)]
    pub fn skip(&mut self, count: usize, panels: usize) {
        let stride = if panels == 1 {
            self.stride.div_ceil(2)
        } else {
            self.stride
        };
        self.at = self.at.wrapping_add(count * stride);
    }

    /// So many fetches in both streams, into the first-level cache.
    #[inline(always)]
    pub fn fetch_lines<S: Simd>(&mut self, s: S, count: usize) {
        self.fetch::<S, 2>(s, count);
    }

    /// The same for stored blocks. Where those have [one stream](crate::simd::Tuning::block_streams), it goes
    /// through the bytes of both, so the second must start where the first ends.
    #[inline(always)]
    pub fn fetch_blocks<S: Simd>(&mut self, s: S, count: usize) {
        if S::TUNING.block_streams == 2 {
            self.fetch_lines(s, count);
        } else {
            for line in 0..2 * count {
                s.prefetch(without_provenance(self.at.wrapping_add(line * LINE)));
            }
            self.skip(2 * count, 2);
        }
        // The compiler would work out each multiple of the stride before a loop, and keep those on the stack.
        self.at = s.anchor_address(self.at);
    }

    /// [`Self::fetch_far`], `count` times.
    #[inline(always)]
    pub fn fetch_far_lines<S: Simd>(&mut self, s: S, count: usize) {
        for _ in 0..count {
            self.fetch_far(s);
        }
    }

    /// One fetch in both streams, of bytes that would crowd the first-level cache until they are
    /// wanted.
    #[inline(always)]
    pub fn fetch_far<S: Simd>(&mut self, s: S) {
        s.prefetch_far(without_provenance(self.at));
        s.prefetch_far(without_provenance(self.at.wrapping_add(self.gap)));
        self.at = self.at.wrapping_add(self.stride);
    }
}
