//! Software prefetching of the weights that a kernel reads next.
//!
//! A core has only so many misses in flight, so a burst of prefetches stalls it, and a pause leaves memory idle. Each
//! kernel therefore makes a fixed number of fetches for each K tile, with a stride that makes them cover the next
//! weights just as the present ones end.

use crate::format::{Block, Format, K_TILE};
use crate::simd::{LINE, Simd};
use std::ptr::without_provenance;

/// Lines of codes in a K tile.
pub(super) const fn code_lines<F: Format>() -> usize {
    F::K_TILE_BYTES.div_ceil(LINE)
}

/// Lines of header that go with a K tile, rounded up.
pub(super) const fn header_lines<F: Format>() -> usize {
    let bytes = match F::BLOCK {
        Block::Fixed {
            columns,
            header_bytes,
        } => header_bytes.div_ceil(columns / K_TILE),
        Block::PerMatrix {
            header_bytes_per_k_tile,
        } => header_bytes_per_k_tile,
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
    /// The length of each stream.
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

/// One prefetch this far beyond the others starts a page's translation early. Under a hypervisor that takes longer than
/// the others' lead lasts, and on Zen 5 the early prefetch makes one stream a quarter faster.
const PAGE_LEAD_BYTES: usize = 32 << 10;
const PAGE_BYTES: usize = 4 << 10;

#[inline(always)]
fn touch_page<S: Simd>(s: S, address: usize) {
    s.prefetch_far(without_provenance(address / PAGE_BYTES * PAGE_BYTES));
}

/// Walks through one or two equal runs of bytes in each stored row of `[K, N]`, in the order in which they are
/// read. After the last row it goes on in those that are likely to be read next.
#[derive(Clone, Copy)]
pub struct LaterRuns {
    run: *const u8,
    run_bytes: usize,
    /// The bytes that have been taken from the present run.
    taken: usize,
    /// From the present run to the next, and from that to the one after.
    gaps: [usize; 2],
    runs_left: usize,
    next: *const u8,
    /// From any byte to the one that comes about [`PAGE_LEAD_BYTES`] later.
    page_lead: usize,
    /// The lines since a page was last touched.
    untouched: usize,
}

impl LaterRuns {
    /// `starts` are those of the first row's runs.
    pub fn new(
        starts: &[*const u8],
        run_bytes: usize,
        pitch: usize,
        rows: usize,
        next: *const u8,
    ) -> Self {
        let gap = starts[starts.len() - 1]
            .addr()
            .wrapping_sub(starts[0].addr());
        let mut runs = Self {
            run: starts[0],
            run_bytes,
            taken: 0,
            gaps: if starts.len() == 1 {
                [pitch; 2]
            } else {
                [gap, pitch.wrapping_sub(gap)]
            },
            runs_left: rows * starts.len(),
            next,
            page_lead: PAGE_LEAD_BYTES.div_ceil(starts.len() * run_bytes) * pitch,
            untouched: 0,
        };
        // Runs without a gap between them are one.
        if runs.gaps == [run_bytes; 2] {
            (runs.run_bytes, runs.runs_left) = (run_bytes * runs.runs_left, 1);
        }
        runs
    }

    pub fn skip(&mut self, bytes: usize) {
        self.taken += bytes;
        while self.taken >= self.run_bytes {
            self.next_run();
        }
    }

    #[inline(always)]
    fn next_run(&mut self) {
        self.taken -= self.run_bytes;
        self.run = self.run.wrapping_add(self.gaps[0]);
        self.gaps = [self.gaps[1], self.gaps[0]];
        self.runs_left = self.runs_left.wrapping_sub(1);
        if self.runs_left == 0 {
            self.run = self.next;
        }
    }

    /// The first of so many lines to prefetch. At the end of a run, some are lines beyond it instead of the next
    /// run's first.
    #[inline(always)]
    pub fn take(&mut self, lines: usize) -> *const u8 {
        let first = self.run.wrapping_add(self.taken);
        self.taken += lines * LINE;
        while self.taken >= self.run_bytes {
            self.next_run();
        }
        first
    }

    /// Starts the translation of a [later page](PAGE_LEAD_BYTES). Call it before each `take` of so many `lines`.
    #[inline(always)]
    pub fn touch_page_ahead<S: Simd>(&mut self, s: S, lines: usize) {
        self.untouched += lines;
        if self.untouched * LINE >= PAGE_BYTES / 4 {
            self.untouched = 0;
            touch_page(s, self.run.addr().wrapping_add(self.taken + self.page_lead));
        }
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

    /// Takes that jump if it is due. It is called at least once a K tile.
    #[inline(always)]
    pub fn jump_if_due(&mut self) {
        if self.at >= self.end {
            // Conditional moves would cost every K tile nine instructions.
            std::hint::cold_path();
            self.at = self.then.wrapping_add(self.at - self.end);
            self.end = usize::MAX;
        }
    }

    /// Makes `count` fetches for each of a tile's `PANELS`. A lone panel's are shared between both
    /// streams, and are for bytes that are wanted much later.
    #[inline(always)]
    pub fn fetch<S: Simd, const PANELS: usize>(&mut self, s: S, count: usize) {
        // The fetches are whole lines apart, which needs no arithmetic. With a shorter stride, some are repeats.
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

    /// Makes `count` fetches in both streams, into the first-level cache.
    #[inline(always)]
    pub fn fetch_lines<S: Simd>(&mut self, s: S, count: usize) {
        self.fetch::<S, 2>(s, count);
    }

    /// Like [`Self::fetch_lines`], for rows in place. Where the target has [one
    /// stream](crate::simd::Tuning::block_streams), that goes through the bytes of both, so the second must start where
    /// the first ends.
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

    /// Starts the translation of a [later page](PAGE_LEAD_BYTES) of a single stream. Call it at least once for each
    /// page.
    #[inline(always)]
    pub fn touch_page_ahead<S: Simd>(&self, s: S) {
        touch_page(s, self.at.wrapping_add(PAGE_LEAD_BYTES));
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
