//! Scales the integer sums of the [int8 kernel](super::i8), and adds them up in f32.

use super::order::{MPair, MTile};
use crate::matmul::tile_order::TileOrder;
use crate::simd::x86::Amx;
use crate::simd::{LANES, LINE, Simd};

/// Sums and totals have a line for each panel of each token, and space for 16 tokens in each M tile.
pub const SUM_PITCH: usize = 2 * LINE;
pub const M_TILE_BYTES: usize = LANES * SUM_PITCH;
pub const SUMS_BYTES: usize = 2 * M_TILE_BYTES;

/// What every token's totals start from.
static ZEROS: [u8; SUM_PITCH] = [0; SUM_PITCH];

/// One or two products of an M pair.
#[derive(Clone, Copy)]
pub struct Round {
    pub m_pair: MPair,
    /// The index in each M tile of the first product's tile. The second has the next.
    pub tile: usize,
    pub has_two_products: bool,
    /// The weights' scales, for each panel.
    pub weight_scales: [<Amx as Simd>::V; 2],
    /// The N tile's output for the call's first token.
    pub out: *mut u8,
    pub starts_n_tile: bool,
    pub starts_slab: bool,
    pub ends_slab: bool,
}

/// Where a call keeps its sums and totals.
pub struct Totals {
    /// [`SUMS_BYTES`] for each product of a round.
    pub sums: *mut u8,
    /// [`SUMS_BYTES`] for an M pair's totals within a slab. From slab to slab they wait in the output, so that their
    /// bits do not depend on the size of slabs.
    pub between: *mut u8,
    pub out_pitch: usize,
    pub tokens: TileOrder,
}

impl Totals {
    /// # Safety
    /// The round's M tiles must have its tiles, and its output two lines for each of their tokens.
    #[inline(always)]
    pub unsafe fn add(&self, s: Amx, round: &Round) {
        for (place, m_tile) in [Some(round.m_pair.first), round.m_pair.second]
            .into_iter()
            .enumerate()
        {
            let Some(m_tile) = m_tile else { return };
            // SAFETY: the M tile has the tiles of the round, and the output has two lines for each of its tokens.
            unsafe {
                match round.has_two_products {
                    true => self.add_m_tile::<2>(s, round, place, m_tile),
                    false => self.add_m_tile::<1>(s, round, place, m_tile),
                }
            }
        }
    }

    /// # Safety
    /// `m_tile` must have this `place` in the round's M pair, and have the round's tiles. The output must have two
    /// lines for each of its tokens.
    #[inline(always)]
    unsafe fn add_m_tile<const PRODUCTS: usize>(
        &self,
        s: Amx,
        round: &Round,
        place: usize,
        m_tile: MTile,
    ) {
        let rows = self.tokens.rows;
        let tile_bytes = self.tokens.tile_bytes();
        // Tokens that are in both M tiles are left to the first.
        let overlap = round.m_pair.first.first_token + place * rows - m_tile.first_token;
        let sums = self.sums.wrapping_add(place * M_TILE_BYTES);
        let between = (self.between.wrapping_add(place * M_TILE_BYTES), SUM_PITCH);
        let out = (
            round.out.wrapping_add(m_tile.first_token * self.out_pitch),
            self.out_pitch,
        );
        let (from, from_pitch) = match (round.starts_n_tile, round.starts_slab) {
            (true, _) => (ZEROS.as_ptr().cast_mut(), 0),
            (false, true) => out,
            (false, false) => between,
        };
        let (to, to_pitch) = if round.ends_slab { out } else { between };
        // The scales are a tile's last line.
        let scales = m_tile
            .tiles
            .wrapping_add(round.tile * tile_bytes + rows * LINE);
        for token in overlap..rows {
            // SAFETY: the M tile has the tiles of the round. The output, the sums and the totals have two lines for
            // each of its tokens.
            unsafe {
                let mut token_scales = [s.zero(); PRODUCTS];
                for (product, scale) in token_scales.iter_mut().enumerate() {
                    *scale =
                        s.read_splat(scales.add(product * tile_bytes + token * size_of::<f32>()));
                }
                for panel in 0..2 {
                    let sums = sums.add(token * SUM_PITCH + panel * LINE);
                    let mut scaled = s.mul(s.float_from_i32(s.read(sums)), token_scales[0]);
                    if let Some(&scale) = token_scales.get(1) {
                        let second = s.float_from_i32(s.read(sums.add(SUMS_BYTES)));
                        scaled = s.mul_add(second, scale, scaled);
                    }
                    let before = s.read(from.add(token * from_pitch + panel * LINE));
                    let total = s.mul_add(scaled, round.weight_scales[panel], before);
                    s.write(to.add(token * to_pitch + panel * LINE), total);
                }
            }
        }
    }
}
