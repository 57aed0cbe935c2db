//! The order in which a call's tiles are multiplied.

use crate::format::STEP;
use crate::matmul::call::Call;
use crate::simd::LANES;
use std::ops::Range;

/// The most steps in a slab, where there are several blocks of tokens.
pub const MOST_DEPTH: usize = 32;
/// The tokens' share of a slab stays in the second-level cache while all strips pass. The next
/// share and the sums need room there too.
const TOKEN_SLAB_BYTES: usize = 448 << 10;

/// A call's tokens, cut into tiles of equal size. So that none reads past the tokens, the last may
/// overlap the one before.
#[derive(Clone, Copy)]
pub struct TokenTiles {
    pub tokens: usize,
    /// Tokens in each tile.
    pub rows: usize,
    count: usize,
}

/// The first tokens of one or two tiles that are multiplied together.
#[derive(Clone, Copy)]
pub struct TokenBlock {
    pub first: usize,
    pub second: Option<usize>,
}

impl TokenTiles {
    #[inline(always)]
    pub fn new(tokens: usize) -> Self {
        let count = tokens.div_ceil(LANES);
        Self {
            tokens,
            rows: tokens.div_ceil(count),
            count,
        }
    }

    #[inline(always)]
    pub fn blocks(self) -> usize {
        self.count.div_ceil(2)
    }

    /// A lone tile comes first. The two that may overlap are then in one block, where both read
    /// their sums before either writes them.
    #[inline(always)]
    pub fn block(self, index: usize) -> TokenBlock {
        let start = |tile: usize| (tile * self.rows).min(self.tokens - self.rows);
        match (2 * index).checked_sub(self.count % 2) {
            None => TokenBlock {
                first: 0,
                second: None,
            },
            Some(tile) => TokenBlock {
                first: start(tile),
                second: Some(start(tile + 1)),
            },
        }
    }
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
    pub tiles: TokenTiles,
    pub strips: usize,
    pub steps: Range<usize>,
    /// Steps in every slab but the deepest. It is even.
    pub depth: usize,
}

impl Order {
    /// Each activation has `value_bytes`.
    #[inline(always)]
    pub fn new(call: &Call, value_bytes: usize) -> Self {
        let tiles = TokenTiles::new(call.records.len());
        let steps = call.steps.len();
        let in_cache = TOKEN_SLAB_BYTES / (tiles.tokens * STEP * value_bytes);
        let layers = match tiles.blocks() {
            1 => 1,
            _ => steps.div_ceil(in_cache.min(MOST_DEPTH)),
        };
        Self {
            tiles,
            strips: call.strips(),
            steps: call.steps.clone(),
            depth: steps.div_ceil(layers).next_multiple_of(2),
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::matmul::MOST_TOKENS;

    #[test]
    fn tiles_cover_the_tokens_and_overlap_only_within_a_block() {
        for tokens in 1..=MOST_TOKENS {
            let tiles = TokenTiles::new(tokens);
            let mut covered = 0;
            for block in (0..tiles.blocks()).map(|index| tiles.block(index)) {
                assert_eq!(block.first, covered);
                let last = block.second.unwrap_or(block.first);
                assert!((block.first..=block.first + tiles.rows).contains(&last));
                covered = last + tiles.rows;
            }
            assert!(covered == tokens && tiles.rows <= LANES);
        }
    }
}
