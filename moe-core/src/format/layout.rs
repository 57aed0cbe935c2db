//! The layout of a packed matrix. It is the same on every instruction set.
//!
//! ```text
//! matrix     = N tile, N tile, ...             an N tile is 32 rows: two panels of 16
//! panel      = row scales, block, block, ...   padded to a multiple of 64 bytes
//! row scales = 16 f32, one for each row        what the i16 kernel multiplies the row by
//! block      = header, K tile, K tile, ...     some columns of all 16 rows
//! K tile     = the codes of 32 columns
//! ```
//!
//! The bytes of a header and of a K tile are the format's own.

use super::{Block, Format};
use crate::base::limits;
use crate::simd::{LANES, LINE};
use std::ops::Range;

/// Columns in a K tile. Rows are padded to whole K tiles.
pub const K_TILE: usize = 32;
/// Rows in an N tile, the unit of work. Matrices are padded to whole N tiles.
pub const N_TILE: usize = 2 * LANES;
/// Bytes before a panel's first block.
pub const ROW_SCALE_BYTES: usize = 4 * LANES;

/// Where everything is in a panel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub(crate) k_tiles: usize,
    /// K tiles in every block but the last, which may have fewer.
    pub(crate) block_k_tiles: usize,
    pub(crate) header_bytes: usize,
    pub(crate) k_tile_bytes: usize,
    /// See [`KTile::variant`](super::KTile::variant).
    pub(crate) variant: u8,
    pub(crate) panel_bytes: usize,
}

/// No product of a panel's size with a count of panels can overflow.
const MOST_PANEL_BYTES: usize = usize::MAX / limits::OUTPUTS;

impl Layout {
    /// A panel of `columns` in blocks of `block_columns`. Both are rounded up to whole K tiles.
    #[inline(always)]
    pub fn new(
        columns: usize,
        block_columns: usize,
        header_bytes: usize,
        k_tile_bytes: usize,
    ) -> Self {
        let k_tiles = columns.div_ceil(K_TILE);
        let block_k_tiles = block_columns.div_ceil(K_TILE).min(k_tiles).max(1);
        let blocks = k_tiles.div_ceil(block_k_tiles);
        // Kernels trust these sizes, and a backend chooses them in safe code.
        let bytes = (blocks.strict_mul(header_bytes))
            .strict_add(k_tiles.strict_mul(k_tile_bytes))
            .strict_add(ROW_SCALE_BYTES);
        assert!(bytes <= MOST_PANEL_BYTES, "a panel of {bytes} bytes");
        Self {
            k_tiles,
            block_k_tiles,
            header_bytes,
            k_tile_bytes,
            variant: 0,
            panel_bytes: bytes.next_multiple_of(LINE),
        }
    }

    /// Sets what the decoder gets from [`KTile::variant`](super::KTile::variant).
    pub fn with_variant(self, variant: u8) -> Self {
        Self { variant, ..self }
    }

    /// This layout with the sizes that `F` fixes, which the compiler then knows too. `F` can read a
    /// layout only if this changes nothing.
    #[inline(always)]
    pub(crate) fn known_to<F: Format>(&self) -> Self {
        let mut layout = Self {
            k_tile_bytes: F::K_TILE_BYTES,
            ..*self
        };
        if let Block::Fixed {
            columns,
            header_bytes,
        } = F::BLOCK
        {
            layout.block_k_tiles = columns / K_TILE;
            layout.header_bytes = header_bytes;
        }
        if F::PLAIN_BF16 {
            layout.header_bytes = 0;
        }
        layout
    }

    /// A panel with only so many `k_tiles`, and space for `most_k_tiles`. K tiles must all have the same bytes, so a
    /// block must be one K tile or have no header.
    #[inline]
    pub(crate) fn with_k_tiles(&self, k_tiles: usize, most_k_tiles: usize) -> Self {
        debug_assert!(self.block_k_tiles == 1 || self.header_bytes == 0);
        Self {
            k_tiles,
            block_k_tiles: if self.header_bytes == 0 { k_tiles } else { 1 },
            panel_bytes: ROW_SCALE_BYTES + most_k_tiles * (self.header_bytes + self.k_tile_bytes),
            ..*self
        }
    }

    /// Columns in a panel, padding included.
    pub fn columns(&self) -> usize {
        self.k_tiles * K_TILE
    }

    /// Bytes in a panel.
    pub fn panel_bytes(&self) -> usize {
        self.panel_bytes
    }

    pub(crate) fn n_tile_bytes(&self) -> usize {
        2 * self.panel_bytes
    }

    /// Blocks in a panel.
    pub fn blocks(&self) -> usize {
        self.k_tiles.div_ceil(self.block_k_tiles)
    }

    /// The K tiles of a block.
    #[inline(always)]
    pub fn k_tiles_of(&self, block: usize) -> Range<usize> {
        block * self.block_k_tiles..self.k_tiles.min((block + 1) * self.block_k_tiles)
    }

    /// The place in a panel of some K tiles, with the row scales and the headers that lie among them.
    #[inline(always)]
    pub(crate) fn bytes_of(&self, k_tiles: &Range<usize>) -> Range<usize> {
        let edge = |k_tile: usize| match k_tile {
            0 => 0,
            _ if k_tile == self.k_tiles => self.panel_bytes,
            _ => {
                let headers = k_tile.div_ceil(self.block_k_tiles);
                ROW_SCALE_BYTES + headers * self.header_bytes + k_tile * self.k_tile_bytes
            }
        };
        edge(k_tiles.start)..edge(k_tiles.end)
    }

    /// The place in a panel of a block: its header, then its K tiles.
    #[inline(always)]
    pub fn block_at(&self, block: usize) -> Range<usize> {
        let start =
            ROW_SCALE_BYTES + block * (self.header_bytes + self.block_k_tiles * self.k_tile_bytes);
        start..start + self.header_bytes + self.k_tiles_of(block).len() * self.k_tile_bytes
    }
}
