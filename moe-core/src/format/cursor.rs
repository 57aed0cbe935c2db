//! Walking the K tiles of a panel without dividing. This is where kernels' pointers become the slices
//! that safe decoders read.
#![allow(unsafe_code)]

use super::{KTile, Layout, ROW_SCALE_BYTES};
use std::slice;

/// A K tile of a panel. It may point anywhere until it is read.
#[derive(Clone, Copy)]
pub struct Cursor {
    header: *const u8,
    pub codes: *const u8,
    /// The K tiles that are left in the block, this one included.
    pub k_tiles_left: usize,
}

impl Cursor {
    /// The first K tile of `panel`.
    #[inline(always)]
    pub fn start(layout: &Layout, panel: *const u8) -> Self {
        Self::at_block(layout, panel.wrapping_add(ROW_SCALE_BYTES))
    }

    /// Where [`Self::advance`] leads to a K tile of `panel`.
    #[inline(always)]
    pub fn before(layout: &Layout, panel: *const u8, k_tile: usize) -> Self {
        if k_tile > 0 {
            return Self::new(layout, panel, k_tile - 1);
        }
        Self {
            header: panel,
            codes: panel
                .wrapping_add(ROW_SCALE_BYTES)
                .wrapping_sub(layout.k_tile_bytes),
            k_tiles_left: 1,
        }
    }

    /// A cursor at any K tile of `panel`.
    #[inline(always)]
    pub fn new(layout: &Layout, panel: *const u8, k_tile: usize) -> Self {
        if k_tile == 0 {
            return Self::start(layout, panel);
        }
        let block = layout.block_at(k_tile / layout.block_k_tiles);
        let first = Self::at_block(layout, panel.wrapping_add(block.start));
        let index = k_tile % layout.block_k_tiles;
        Self {
            codes: first.codes.wrapping_add(index * layout.k_tile_bytes),
            k_tiles_left: layout.block_k_tiles - index,
            ..first
        }
    }

    #[inline(always)]
    fn at_block(layout: &Layout, header: *const u8) -> Self {
        Self {
            header,
            codes: header.wrapping_add(layout.header_bytes),
            k_tiles_left: layout.block_k_tiles,
        }
    }

    /// Where the bytes start that the K tiles before this one have no need of.
    #[inline(always)]
    pub fn first_unread(&self, layout: &Layout) -> *const u8 {
        match self.k_tiles_left == layout.block_k_tiles {
            true => self.header,
            false => self.codes,
        }
    }

    /// Moves to the next K tile, and says whether that starts a block.
    #[inline(always)]
    pub fn advance(&mut self, layout: &Layout) -> bool {
        self.codes = self.codes.wrapping_add(layout.k_tile_bytes);
        self.k_tiles_left -= 1;
        let is_past_block = self.k_tiles_left == 0;
        if is_past_block {
            *self = Self::at_block(layout, self.codes);
        } else {
            // The hint keeps this a branch, which is predicted, rather than several conditional
            // moves.
            std::hint::cold_path();
        }
        is_past_block
    }

    /// This K tile, in the panel that lies `offset` bytes after the cursor's own.
    ///
    /// # Safety
    /// That panel must be readable for `'a`, must have this layout, and must have the K tile.
    #[inline(always)]
    pub unsafe fn k_tile<'a>(&self, layout: &Layout, offset: usize) -> KTile<'a> {
        // SAFETY: the panel is readable, and the cursor has followed its layout, so the header and the codes lie within
        // it. Every block has at least one K tile.
        unsafe {
            KTile {
                block: slice::from_raw_parts(
                    self.header.add(offset),
                    layout.header_bytes.unchecked_add(layout.k_tile_bytes),
                ),
                header_len: layout.header_bytes,
                codes: slice::from_raw_parts(self.codes.add(offset), layout.k_tile_bytes),
                index: layout.block_k_tiles - self.k_tiles_left,
                variant: layout.variant,
            }
        }
    }

    /// Cuts each K tile into `per_k_tile` slices, and gives the slice that is `index` slices on from the cursor.
    ///
    /// # Safety
    /// The panel at `offset` must be readable for `'a` and have this layout. The slice must lie within the cursor's
    /// block.
    #[inline(always)]
    pub unsafe fn slice<'a>(
        &self,
        layout: &Layout,
        offset: usize,
        per_k_tile: usize,
        index: usize,
    ) -> KTile<'a> {
        let bytes = layout.k_tile_bytes / per_k_tile;
        // SAFETY: the panel is readable, has this layout, and has the K tile at the cursor.
        let first = unsafe { self.k_tile(layout, offset) };
        // SAFETY: a block's K tiles follow each other, and the caller keeps the slice within them.
        let codes = unsafe { slice::from_raw_parts(self.codes.add(offset + index * bytes), bytes) };
        KTile {
            codes,
            index: first.index + index / per_k_tile,
            ..first
        }
    }

    /// Moves past `k_tiles`, which end at or before the end of the block.
    #[inline(always)]
    pub fn skip(&mut self, layout: &Layout, k_tiles: usize) {
        self.codes = self.codes.wrapping_add((k_tiles - 1) * layout.k_tile_bytes);
        self.k_tiles_left -= k_tiles - 1;
        self.advance(layout);
    }
}
