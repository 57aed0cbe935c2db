//! Tokens in the order in which AMX tiles load them.
//!
//! ```text
//! tokens = M tile, M tile, ...    an M tile is up to 16 tokens, in all of their columns
//! M tile = tile, tile, ...        a tile is 64 bytes of each of those tokens
//! tile   = line, line, ...        one for each token, and for bytes one more with their scales
//! ```
//!
//! A token is in the jobs of several experts, each time beside other tokens. So it is encoded once, and a worker
//! *packs* the tokens of a job into this order once, for all of its calls in that job.

use super::encoding::{Encoding, Head};
use crate::format::K_TILE;
use crate::simd::{Isa, LANES, LINE, Simd, dispatch};

/// A worker's buffer for tokens in tile order.
pub struct TileBuffer<'a> {
    bytes: &'a mut [u8],
    /// The key and the order of the tokens that it holds.
    held: Option<(usize, TileOrder)>,
}

impl<'a> TileBuffer<'a> {
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self { bytes, held: None }
    }

    /// The bytes for an M tile of up to `k_tiles` in any encoding, or in those of hidden states that come
    /// as bf16.
    pub fn m_tile_bytes(k_tiles: usize, is_bf16: bool) -> usize {
        let of = |encoding| TileOrder::of(encoding, k_tiles, LANES, !is_bf16).bytes();
        of(Encoding::Bf16).max(of(Encoding::I8By64))
    }

    /// The most tokens of this order's form that it holds.
    pub(super) fn most_tokens(&self, order: TileOrder) -> usize {
        let m_tile = TileOrder::of(order.encoding, order.k_tiles, LANES, order.has_residuals);
        self.bytes.len() / m_tile.bytes() * LANES
    }

    /// Puts `encoded_tokens` in `order`, unless the last ones had the same `key`.
    pub(super) fn pack(
        &mut self,
        isa: Isa,
        order: TileOrder,
        encoded_tokens: &[&[u8]],
        key: Option<usize>,
    ) -> &[u8] {
        let to = &mut self.bytes[..order.bytes()];
        let wanted = key.map(|key| (key, order));
        if wanted.is_none() || self.held != wanted {
            pack_tokens(isa, order, encoded_tokens, to);
        }
        self.held = wanted;
        to
    }
}

/// Where some tokens lie in tile order. M tiles are of equal size, so the last may overlap the one
/// before.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct TileOrder {
    encoding: Encoding,
    k_tiles: usize,
    pub tokens: usize,
    /// Tokens in an M tile.
    pub rows: usize,
    pub m_tiles: usize,
    /// Whether the tiles of an M tile's bf16 are followed by those of their residuals.
    pub has_residuals: bool,
}

impl TileOrder {
    #[inline(always)]
    pub fn new(
        encoding: Encoding,
        k_tiles: usize,
        encoded_tokens: &[&[u8]],
        fits_bf16: bool,
    ) -> Self {
        let has_residuals = encoded_tokens
            .iter()
            .any(|encoded| Head::of(encoded).restores_residuals(fits_bf16));
        Self::of(encoding, k_tiles, encoded_tokens.len(), has_residuals)
    }

    #[inline(always)]
    pub fn of(encoding: Encoding, k_tiles: usize, tokens: usize, has_residuals: bool) -> Self {
        let m_tiles = tokens.div_ceil(LANES);
        Self {
            encoding,
            k_tiles,
            tokens,
            rows: tokens.div_ceil(m_tiles),
            m_tiles,
            has_residuals: has_residuals && encoding == Encoding::Bf16,
        }
    }

    #[inline(always)]
    pub fn first_token(&self, m_tile: usize) -> usize {
        (m_tile * self.rows).min(self.tokens - self.rows)
    }

    #[inline(always)]
    pub fn tile_bytes(&self) -> usize {
        (self.rows + usize::from(self.encoding == Encoding::I8By64)) * LINE
    }

    /// The index in an M tile of the tile that has a `k_tile`.
    #[inline(always)]
    #[cfg_attr(not(x86_kernels), allow(dead_code))]
    pub fn tile_of(&self, k_tile: usize) -> usize {
        match self.encoding {
            Encoding::I8By64 => k_tile / (LINE / K_TILE),
            _ => k_tile,
        }
    }

    #[inline(always)]
    fn tiles_per_m_tile(&self) -> usize {
        match self.encoding {
            Encoding::I8By64 => self.k_tiles.div_ceil(LINE / K_TILE),
            _ if self.has_residuals => 2 * self.k_tiles,
            _ => self.k_tiles,
        }
    }

    /// An odd count of pages spreads the same columns of all M tiles over the sets of the cache.
    #[inline(always)]
    pub fn m_tile_bytes(&self) -> usize {
        const PAGE: usize = 4096;
        ((self.tiles_per_m_tile() * self.tile_bytes()).div_ceil(PAGE) | 1) * PAGE
    }

    pub fn bytes(&self) -> usize {
        self.m_tiles * self.m_tile_bytes()
    }
}

fn pack_tokens(isa: Isa, order: TileOrder, encoded_tokens: &[&[u8]], to: &mut [u8]) {
    dispatch!(isa, |s| {
        for (m_tile, to) in to.chunks_exact_mut(order.m_tile_bytes()).enumerate() {
            let own = &encoded_tokens[order.first_token(m_tile)..][..order.rows];
            let next = &encoded_tokens[order.first_token(m_tile + 1)..][..order.rows];
            for (tile, to) in
                (0..order.tiles_per_m_tile()).zip(to.chunks_exact_mut(order.tile_bytes()))
            {
                // After an odd count of K tiles in bytes, half of the last line is never multiplied.
                let at = LINE + tile * LINE;
                let (lines, scales) = to.as_chunks_mut::<LINE>().0.split_at_mut(order.rows);
                for ((to, encoded), next) in lines.iter_mut().zip(own).zip(next) {
                    s.prefetch_far(next.as_ptr().wrapping_add(at));
                    *to = s.to_bytes(
                        s.load_bytes(encoded[at..].first_chunk().expect("a line of values")),
                    );
                }
                if let [scales] = scales {
                    for (to, encoded) in scales.as_chunks_mut().0.iter_mut().zip(own) {
                        let of_k_tiles = order
                            .encoding
                            .k_tile_scales(encoded, order.k_tiles)
                            .as_flattened();
                        *to = of_k_tiles[tile * LINE / K_TILE].to_ne_bytes();
                    }
                }
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::matmul::MOST_TOKENS;

    #[test]
    fn m_tiles_cover_the_tokens_and_only_the_last_overlaps() {
        for tokens in 1..=MOST_TOKENS {
            let order = TileOrder::of(Encoding::Bf16, 1, tokens, false);
            let last = order.m_tiles - 1;
            assert!((0..last).all(|m_tile| order.first_token(m_tile) == m_tile * order.rows));
            assert!(order.first_token(last) + order.rows == tokens && order.rows <= LANES);
            assert!(last * order.rows < order.first_token(last) + order.rows);
            assert!(order.first_token(last) <= last * order.rows);
        }
    }
}
