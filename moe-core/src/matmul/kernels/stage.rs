//! Turns some columns of 16 stored rows into a panel that the other kernels can read.
//!
//! ```text
//! for each span:                            256 columns of a block format, or 32 of floats
//!     words = transpose(the span of each row)
//!     for each K tile of the span:
//!         store(decode(words, K tile))        floats are a panel as soon as they are transposed
//! ```

use super::prefetch::Prefetcher;
use super::span::{
    QUAD_ORDER, READ_BYTES, SPAN_K_TILES, Span, SpanBuffer, SpanKTile, Stretch, each_k_tile,
    fetches_of, span_bytes,
};
use crate::format::{
    Format, InPlaceFormat, K_TILE, ROW_SCALE_BYTES, group_columns, scale_and_minimum,
};
use crate::simd::{
    Isa, LANES, LINE, Simd, Target, Tuning, dispatch, each_of_8, is_portable, unroll_2, unroll_4,
    unroll_8,
};

/// The stager of one format.
#[derive(Clone, Copy)]
pub struct Stager {
    pub span_k_tiles: usize,
    /// The size of a span of one row.
    pub span_bytes: usize,
    /// The bytes of a panel that a span fills.
    staged_bytes: usize,
    run: fn(Isa, &mut Stage),
}

/// The arguments for staging one panel.
pub struct Stage<'a> {
    pub rows: Stretch<'a>,
    /// The panel to fill. Its row scales are left as they are.
    pub panel: &'a mut [u8],
    /// Staging makes [`Stager::fetches`] with this prefetcher.
    pub prefetcher: &'a mut Prefetcher,
}

impl Stager {
    pub fn of_blocks<F: InPlaceFormat>() -> Self {
        Self {
            span_k_tiles: SPAN_K_TILES,
            span_bytes: span_bytes::<F>(),
            staged_bytes: SPAN_K_TILES * k_tile_lines::<F>() * LINE,
            run: |isa, stage| dispatch!(isa, |s| stage_blocks::<_, F>(s, stage)),
        }
    }

    /// The stager of a format whose K tiles are just their rows' words.
    pub fn of_words<F: Format>() -> Self {
        Self {
            span_k_tiles: 1,
            span_bytes: F::K_TILE_BYTES / LANES,
            staged_bytes: F::K_TILE_BYTES,
            run: |isa, stage| {
                let reads = stage.rows.k_tiles * F::K_TILE_BYTES / LANES / READ_BYTES;
                stage_words(isa, stage, reads)
            },
        }
    }

    /// The spans that hold so many `k_tiles`.
    #[inline]
    pub fn spans(&self, k_tiles: usize) -> usize {
        // Spans have a power of two of K tiles, which saves a division.
        (k_tiles + self.span_k_tiles - 1) >> self.span_k_tiles.trailing_zeros()
    }

    /// The bytes that it reads of each row for so many `k_tiles`. They may run on into whatever follows.
    #[inline]
    pub fn reach(&self, k_tiles: usize) -> usize {
        (self.spans(k_tiles) - 1) * self.span_bytes + self.span_bytes.next_multiple_of(READ_BYTES)
    }

    /// The fetches that it makes in each of two streams, for so many `k_tiles`. They can cover as many bytes
    /// as it reads.
    #[inline]
    pub fn fetches(&self, k_tiles: usize) -> usize {
        self.spans(k_tiles) * fetches_of(self.span_bytes)
    }

    /// Whether the rows are of floats rather than of blocks.
    #[inline]
    pub fn is_of_floats(&self) -> bool {
        self.span_k_tiles != SPAN_K_TILES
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
        assert!(
            rows.k_tiles > 0 && last_row.is_some_and(|row| row.len() >= self.reach(rows.k_tiles))
        );
    }

    #[inline]
    pub fn run(&self, isa: Isa, stage: &mut Stage) {
        self.check(&stage.rows);
        assert!(
            stage.panel.len()
                >= ROW_SCALE_BYTES + self.spans(stage.rows.k_tiles) * self.staged_bytes
        );
        (self.run)(isa, stage)
    }
}

/// Stages floats. Only [`Stager::run`] leads here, and has checked the arguments.
fn stage_words(isa: Isa, stage: &mut Stage, reads: usize) {
    dispatch!(isa, |s| {
        let Stretch { bytes, pitch, .. } = stage.rows;
        let mut prefetcher = *stage.prefetcher;
        let mut to = stage.panel[ROW_SCALE_BYTES..].as_mut_ptr();
        for read in 0..reads {
            prefetcher.fetch_lines(s, fetches_of(READ_BYTES));
            // SAFETY: a checked stage has these bytes in each row, and space for their lines.
            unsafe {
                s.transpose(bytes.as_ptr().add(read * READ_BYTES), pitch, 8, to);
                to = to.add(8 * LINE);
            }
        }
        *stage.prefetcher = prefetcher;
    })
}

/// Stages blocks. Only [`Stager::run`] leads here, and has checked the arguments.
#[inline(always)]
fn stage_blocks<S: Simd, F: InPlaceFormat>(s: S, stage: &mut Stage) {
    let Stretch {
        bytes,
        pitch,
        k_tiles,
    } = stage.rows;
    let mut prefetcher = *stage.prefetcher;
    let mut from = bytes.as_ptr();
    let mut to = stage.panel[ROW_SCALE_BYTES..].as_mut_ptr();
    let buffer = &mut SpanBuffer::new();
    for _ in 0..k_tiles.div_ceil(SPAN_K_TILES) {
        // SAFETY: a checked stretch has whole reads of this span in each row.
        let mut span = unsafe { Span::<S, F>::read(s, from, pitch, buffer, &mut prefetcher) };
        each_k_tile!(S, k_tile => {
            // SAFETY: the K tiles come in order, and a checked stage has space for each.
            unsafe { write_k_tile(s, &span.k_tile(s, k_tile, &mut prefetcher), to) };
            to = to.wrapping_add(k_tile_lines::<F>() * LINE);
        });
        from = from.wrapping_add(span_bytes::<F>());
    }
    *stage.prefetcher = prefetcher;
}

/// The lines of a decoded K tile.
const fn k_tile_lines<F: InPlaceFormat>() -> usize {
    2 * K_TILE / group_columns::<F::Packed>() + 8
}

/// Writes a K tile as a [`Decoded`](crate::format::Decoded) panel has it.
///
/// # Safety
/// `to` must have space for its [lines](k_tile_lines).
#[inline(always)]
unsafe fn write_k_tile<S: Simd, F: InPlaceFormat>(s: S, k_tile: &SpanKTile<S, F>, to: *mut u8) {
    // SAFETY: `to` has space for the lines of a decoded K tile.
    unsafe {
        unroll_2!(GROUP => {
            if const { GROUP < SpanKTile::<S, F>::GROUPS } {
                let [scale, minimum] = scale_and_minimum::<S, F::Packed>(s, &k_tile.group(s, GROUP));
                s.write(to.add(2 * GROUP * LINE), scale);
                s.write(to.add((2 * GROUP + 1) * LINE), minimum);
            }
        });
        let codes = to.add((k_tile_lines::<F>() - 8) * LINE);
        if is_portable(s) {
            return each_of_8!(s, quad => { s.write(codes.add(quad * LINE), k_tile.unsigned(s, quad)) });
        }
        // All loads come before the stores, which the compiler must assume to overlap them.
        unroll_2!(HALF => {
            let mut quads = [s.zero(); 4];
            unroll_4!(PLACE => {
                quads[PLACE] = k_tile.unsigned(s, QUAD_ORDER[4 * HALF + PLACE]);
            });
            for place in 0..4 {
                s.write(codes.add(QUAD_ORDER[4 * HALF + place] * LINE), quads[place]);
            }
        });
    }
}
