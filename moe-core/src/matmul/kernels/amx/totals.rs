//! Scales the integer sums of the [int8 kernel](super::i8), and adds them up in f32.

use super::order::{Band, Block};
use crate::matmul::tile_order::TileOrder;
use crate::simd::x86::Amx;
use crate::simd::{LANES, LINE, Simd};

/// Sums and totals have a line for each panel of each token, and room for 16 tokens in each band.
pub const SUM_PITCH: usize = 2 * LINE;
pub const BAND_BYTES: usize = LANES * SUM_PITCH;
pub const SUMS_BYTES: usize = 2 * BAND_BYTES;

/// What every token's totals start from.
static ZEROS: [u8; SUM_PITCH] = [0; SUM_PITCH];

/// One or two products of a block.
#[derive(Clone, Copy)]
pub struct Round {
    pub block: Block,
    /// The index in each band of the first product's tile. The second has the next.
    pub tile: usize,
    pub has_two_products: bool,
    /// For each panel.
    pub weight_scales: [<Amx as Simd>::V; 2],
    /// The strip's output for the call's first token.
    pub out: *mut u8,
    pub starts_strip: bool,
    pub starts_slab: bool,
    pub ends_slab: bool,
}

/// Where a call keeps its sums and totals.
pub struct Totals {
    /// [`SUMS_BYTES`] for each product of a round.
    pub sums: *mut u8,
    /// [`SUMS_BYTES`] for a block's totals within a slab. From slab to slab they wait in the output,
    /// so that their bits do not depend on the depth of slabs.
    pub between: *mut u8,
    pub out_pitch: usize,
    pub tokens: TileOrder,
}

impl Totals {
    /// # Safety
    /// The round's bands must have its tiles, and its output two lines for each of their tokens.
    #[inline(always)]
    pub unsafe fn add(&self, s: Amx, round: &Round) {
        for (place, band) in [Some(round.block.first), round.block.second]
            .into_iter()
            .enumerate()
        {
            let Some(band) = band else { return };
            // SAFETY: the caller vouches for the round.
            unsafe {
                match round.has_two_products {
                    true => self.add_band::<2>(s, round, place, band),
                    false => self.add_band::<1>(s, round, place, band),
                }
            }
        }
    }

    /// # Safety
    /// That of [`Self::add`], for the `band` that has this `place` in the round's block.
    #[inline(always)]
    unsafe fn add_band<const PRODUCTS: usize>(
        &self,
        s: Amx,
        round: &Round,
        place: usize,
        band: Band,
    ) {
        let rows = self.tokens.rows;
        let tile_bytes = self.tokens.tile_bytes();
        // Tokens that are in both bands are left to the first.
        let overlap = round.block.first.first_token + place * rows - band.first_token;
        let sums = self.sums.wrapping_add(place * BAND_BYTES);
        let between = (self.between.wrapping_add(place * BAND_BYTES), SUM_PITCH);
        let out = (
            round.out.wrapping_add(band.first_token * self.out_pitch),
            self.out_pitch,
        );
        let (from, from_pitch) = match (round.starts_strip, round.starts_slab) {
            (true, _) => (ZEROS.as_ptr().cast_mut(), 0),
            (false, true) => out,
            (false, false) => between,
        };
        let (to, to_pitch) = if round.ends_slab { out } else { between };
        // The scales are a tile's last line.
        let scales = band
            .tiles
            .wrapping_add(round.tile * tile_bytes + rows * LINE);
        for token in overlap..rows {
            // SAFETY: the caller vouches for the tiles and the output. The sums and the totals have
            // room for every token of a band.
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
