//! The order in which a call's tiles are multiplied.

use crate::matmul::call::Call;
use crate::matmul::tile_order::TileOrder;
use std::ops::Range;

/// A slab's decoded weights, where there are several blocks of tokens. They stay in the first-level
/// cache while all tokens stream past.
pub const SLAB_BYTES: usize = 32 << 10;

/// Some tokens that share their tiles.
#[derive(Clone, Copy)]
pub struct Band {
    pub first_token: usize,
    /// Its first tile.
    pub tiles: *const u8,
}

/// One or two bands that are multiplied together.
#[derive(Clone, Copy)]
pub struct Block {
    pub first: Band,
    pub second: Option<Band>,
}

/// Some steps of one strip.
#[derive(Clone)]
pub struct Slab {
    pub strip: usize,
    pub steps: Range<usize>,
}

/// Slabs go through every strip before they go deeper. One block of tokens takes whole strips, and
/// keeps its sums in the tiles throughout.
#[derive(Clone)]
pub struct Order {
    pub tokens: TileOrder,
    pub blocks: usize,
    tiles: *const u8,
    pub strips: usize,
    pub steps: Range<usize>,
    /// Steps in every slab but the deepest.
    pub depth: usize,
}

impl Order {
    /// `depth` steps fill [`SLAB_BYTES`].
    #[inline(always)]
    pub fn new(call: &Call, tokens: TileOrder, depth: usize) -> Self {
        let blocks = tokens.bands.div_ceil(2);
        Self {
            tokens,
            blocks,
            // Only BF16 tiles, which have one step each, start after a record's first step.
            tiles: call.tiles[call.first_step * tokens.tile_bytes()..].as_ptr(),
            strips: call.strips(),
            steps: call.steps(),
            depth: if blocks == 1 {
                call.steps().len()
            } else {
                depth
            },
        }
    }

    #[inline(always)]
    pub fn band(&self, index: usize) -> Band {
        Band {
            first_token: self.tokens.first_token(index),
            tiles: self.tiles.wrapping_add(index * self.tokens.band_bytes()),
        }
    }

    /// A lone band comes first. The two that may overlap are then in one block, where both read
    /// their sums before either writes them.
    #[inline(always)]
    pub fn block(&self, index: usize) -> Block {
        match (2 * index).checked_sub(self.tokens.bands % 2) {
            None => Block {
                first: self.band(0),
                second: None,
            },
            Some(band) => Block {
                first: self.band(band),
                second: Some(self.band(band + 1)),
            },
        }
    }

    /// The slab at `index`. Past the last, it has no steps.
    #[inline(always)]
    pub fn slab(&self, index: usize) -> Slab {
        let first = self.steps.start + index / self.strips * self.depth;
        Slab {
            strip: index % self.strips,
            steps: first..self.steps.end.min(first + self.depth).max(first),
        }
    }

    #[inline(always)]
    pub fn slabs(&self) -> usize {
        self.steps.len().div_ceil(self.depth) * self.strips
    }
}
