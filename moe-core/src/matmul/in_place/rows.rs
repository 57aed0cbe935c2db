//! Where the rows of a matrix lie, and how to read some without passing their end.

use crate::base::{Error, Result};
use crate::format::{DECODED_K_TILES, IndexMap, K_TILE, Layout};
use crate::matmul::kernels::prefetch::Prefetcher;
use crate::matmul::kernels::span::Stretch;
use crate::matmul::kernels::stage::{Stage, Stager};
use crate::simd::{Aligned, Isa, LANES};
use crate::tensor::Tensor;
use std::ops::Range;

/// The most bytes of a row that are staged at a time.
pub const WINDOW_BYTES: usize = 2048;
/// So many K tiles of any type fit in [`WINDOW_BYTES`].
pub const SHORT_WINDOW_K_TILES: usize = WINDOW_BYTES / (K_TILE * size_of::<f32>());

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
        let pitch = rows.stride * tensor.stride(0);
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

    /// The most K tiles that are staged at a time. They are whole spans.
    #[inline]
    pub fn window_k_tiles(&self) -> usize {
        // Only F32 is so wide that fewer fit.
        match self.offset_of(DECODED_K_TILES) > WINDOW_BYTES {
            true => SHORT_WINDOW_K_TILES,
            false => DECODED_K_TILES,
        }
    }

    /// Where in a row the span starts that `k_tile` is the first of.
    #[inline]
    fn offset_of(&self, k_tile: usize) -> usize {
        self.stager.spans(k_tile) * self.stager.span_bytes
    }

    /// Some `k_tiles` of a panel, from the start of a span on, if they can be read where they lie.
    #[inline]
    pub fn stretch(&self, panel: usize, k_tiles: &Range<usize>) -> Option<Stretch<'m>> {
        let first_byte = self.offset_of(k_tiles.start);
        let reach = self.stager.reach(k_tiles.len());
        let start = panel * LANES * self.pitch + first_byte;
        let is_within = (panel + 1) * LANES <= self.count
            && start + (LANES - 1) * self.pitch + reach <= self.bytes.len();
        // A row of blocks ends with a K tile, so what follows it lands in K tiles that nothing multiplies.
        let ends_in_k_tile = self.stager.span_k_tiles == 1 && first_byte + reach > self.row_bytes;
        (is_within && !ends_in_k_tile).then(|| Stretch {
            bytes: &self.bytes[start..],
            pitch: self.pitch,
            k_tiles: k_tiles.len(),
        })
    }

    /// Gives `read` at most a window of `k_tiles`. Rows and columns that the matrix lacks are zero there. The
    /// rest of the last span is arbitrary.
    #[inline]
    pub fn with_stretch(
        &self,
        panel: usize,
        k_tiles: &Range<usize>,
        mut read: impl FnMut(Stretch),
    ) {
        match self.stretch(panel, k_tiles) {
            Some(stretch) => read(stretch),
            None => self.with_padded_copy(panel, k_tiles, &mut read),
        }
    }

    #[cold]
    fn with_padded_copy(
        &self,
        panel: usize,
        k_tiles: &Range<usize>,
        read: &mut dyn FnMut(Stretch),
    ) {
        // The end of most matrices comes here, and clearing the larger buffer would slow small ones.
        const SHORT: usize = 576;
        let (first_byte, pitch) = (
            self.offset_of(k_tiles.start),
            self.stager.reach(k_tiles.len()),
        );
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
            k_tiles: k_tiles.len(),
        })
    }

    /// Writes the K tiles of [`Self::with_stretch`] as the first of the panel `to`.
    #[inline]
    pub fn stage(
        &self,
        isa: Isa,
        panel: usize,
        k_tiles: &Range<usize>,
        to: &mut [u8],
        prefetcher: &mut Prefetcher,
    ) {
        self.with_stretch(panel, k_tiles, |rows| {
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

    /// Calls `read` with each span's worth of a panel's `k_tiles`, staged, and with the first of its K tiles.
    /// They must start with a run of eight. `whole` is the layout of all K tiles.
    pub fn each_staged(
        &self,
        isa: Isa,
        whole: &Layout,
        panel: usize,
        k_tiles: Range<usize>,
        mut read: impl FnMut(usize, &Layout, &[u8]),
    ) {
        const K_TILES: usize = 8;
        let Aligned(buffer) = &mut Aligned([0; LANES * (K_TILES * K_TILE + 1) * size_of::<f32>()]);
        for first in k_tiles.clone().step_by(K_TILES) {
            let layout = whole.with_k_tiles(K_TILES.min(k_tiles.end - first), K_TILES);
            let staged = &mut buffer[..layout.panel_bytes];
            // This panel's share of the next one is fetched meanwhile.
            let share = LANES * self.pitch * K_TILES / whole.k_tiles;
            let next = self.address_of((panel + 1) * LANES);
            let next = next.wrapping_add(share * first / K_TILES);
            let fetches = self.stager.fetches(layout.k_tiles);
            let prefetcher = &mut Prefetcher::new(next, share / 2, share / 2, fetches);
            self.stage(
                isa,
                panel,
                &(first..first + layout.k_tiles),
                staged,
                prefetcher,
            );
            read(first, &layout, staged);
        }
    }
}
