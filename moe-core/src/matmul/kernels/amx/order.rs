//! The order in which a call's tiles are multiplied.

use crate::matmul::call::Call;
use crate::matmul::tile_order::TileOrder;
use std::ops::Range;

/// A slab's decoded weights, where there are several M pairs. They stay in the first-level
/// cache while all tokens stream past.
pub const SLAB_BYTES: usize = 32 << 10;

/// Some tokens that share their tiles.
#[derive(Clone, Copy)]
pub struct MTile {
    pub first_token: usize,
    /// The address of the M tile's first tile.
    pub tiles: *const u8,
}

/// One or two M tiles that are multiplied together.
#[derive(Clone, Copy)]
pub struct MPair {
    pub first: MTile,
    pub second: Option<MTile>,
}

/// Some K tiles of one N tile.
#[derive(Clone)]
pub struct Slab {
    pub n_tile: usize,
    pub k_tiles: Range<usize>,
}

/// Slabs go through every N tile before they go deeper. One M pair takes whole N tiles, and
/// keeps its sums in the tiles throughout.
#[derive(Clone)]
pub struct Order {
    pub tokens: TileOrder,
    pub m_pairs: usize,
    tiles: *const u8,
    pub n_tiles: usize,
    pub k_tiles: Range<usize>,
    /// K tiles in every slab but the deepest.
    pub slab_k_tiles: usize,
}

impl Order {
    /// `slab_k_tiles` K tiles fill [`SLAB_BYTES`].
    #[inline(always)]
    pub fn new(call: &Call, tokens: TileOrder, slab_k_tiles: usize) -> Self {
        let m_pairs = tokens.m_tiles.div_ceil(2);
        Self {
            tokens,
            m_pairs,
            tiles: call.tiles[tokens.tile_of(call.first_k_tile) * tokens.tile_bytes()..].as_ptr(),
            n_tiles: call.n_tiles(),
            k_tiles: call.k_tiles(),
            slab_k_tiles: if m_pairs == 1 {
                call.k_tiles().len()
            } else {
                slab_k_tiles
            },
        }
    }

    #[inline(always)]
    pub fn m_tile(&self, index: usize) -> MTile {
        MTile {
            first_token: self.tokens.first_token(index),
            tiles: self.tiles.wrapping_add(index * self.tokens.m_tile_bytes()),
        }
    }

    /// A lone M tile comes first. The two that may overlap are then in one M pair, where both read
    /// their sums before either writes them.
    #[inline(always)]
    pub fn m_pair(&self, index: usize) -> MPair {
        match (2 * index).checked_sub(self.tokens.m_tiles % 2) {
            None => MPair {
                first: self.m_tile(0),
                second: None,
            },
            Some(m_tile) => MPair {
                first: self.m_tile(m_tile),
                second: Some(self.m_tile(m_tile + 1)),
            },
        }
    }

    /// The slab at `index`. Past the last, it has no K tiles.
    #[inline(always)]
    pub fn slab(&self, index: usize) -> Slab {
        let first = self.k_tiles.start + index / self.n_tiles * self.slab_k_tiles;
        Slab {
            n_tile: index % self.n_tiles,
            k_tiles: first..self.k_tiles.end.min(first + self.slab_k_tiles).max(first),
        }
    }

    #[inline(always)]
    pub fn slabs(&self) -> usize {
        self.k_tiles.len().div_ceil(self.slab_k_tiles) * self.n_tiles
    }
}
