//! Tokens in the order in which AMX tiles load them.
//!
//! ```text
//! tokens = band, band, ...        a band is up to 16 tokens, in all of their columns
//! band   = tile, tile, ...        a tile is 64 bytes of each of those tokens
//! tile   = line, line, ...        one for each token, and for bytes one more with their scales
//! ```
//!
//! A token is in the jobs of several experts, each time beside other tokens. So it is encoded once,
//! as a record, and a worker *lines up* the records of a job once, for all of its calls in that job.

use super::encoding::{Encoding, Head};
use crate::format::STEP;
use crate::simd::{Isa, LANES, LINE, Routine, Simd, dispatch};

/// A worker's room for tokens in tile order.
pub struct TileRoom<'a> {
    bytes: &'a mut [u8],
    /// The key and the order of the tokens that it holds.
    held: Option<(usize, TileOrder)>,
}

impl<'a> TileRoom<'a> {
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self { bytes, held: None }
    }

    /// The bytes for a band of up to `steps` in any encoding, or in those of hidden states that come
    /// as bf16.
    pub fn band_bytes(steps: usize, is_bf16: bool) -> usize {
        let of = |encoding| TileOrder::of(encoding, steps, LANES, !is_bf16).bytes();
        of(Encoding::Bf16).max(of(Encoding::I8By64))
    }

    /// The most tokens of this order's form that it holds.
    pub(super) fn most_tokens(&self, order: TileOrder) -> usize {
        let band = TileOrder::of(order.encoding, order.steps, LANES, order.has_residuals);
        self.bytes.len() / band.bytes() * LANES
    }

    /// Puts `records` in `order`, unless the last ones had the same `key`.
    pub(super) fn line_up(
        &mut self,
        isa: Isa,
        order: TileOrder,
        records: &[&[u8]],
        key: Option<usize>,
    ) -> &[u8] {
        let to = &mut self.bytes[..order.bytes()];
        let wanted = key.map(|key| (key, order));
        if wanted.is_none() || self.held != wanted {
            dispatch(isa, LineUp { order, records, to });
        }
        self.held = wanted;
        to
    }
}

/// Where some tokens lie in tile order. Bands are of equal size, so the last may overlap the one
/// before.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct TileOrder {
    encoding: Encoding,
    steps: usize,
    pub tokens: usize,
    /// Tokens in a band.
    pub rows: usize,
    pub bands: usize,
    /// Whether the tiles of a band's bf16 are followed by those of their residuals.
    pub has_residuals: bool,
}

impl TileOrder {
    #[inline(always)]
    pub fn new(encoding: Encoding, steps: usize, records: &[&[u8]], fits_bf16: bool) -> Self {
        let has_residuals = records
            .iter()
            .any(|record| Head::of(record).restores_residuals(fits_bf16));
        Self::of(encoding, steps, records.len(), has_residuals)
    }

    #[inline(always)]
    pub fn of(encoding: Encoding, steps: usize, tokens: usize, has_residuals: bool) -> Self {
        let bands = tokens.div_ceil(LANES);
        Self {
            encoding,
            steps,
            tokens,
            rows: tokens.div_ceil(bands),
            bands,
            has_residuals: has_residuals && encoding == Encoding::Bf16,
        }
    }

    #[inline(always)]
    pub fn first_token(&self, band: usize) -> usize {
        (band * self.rows).min(self.tokens - self.rows)
    }

    #[inline(always)]
    pub fn tile_bytes(&self) -> usize {
        (self.rows + usize::from(self.encoding == Encoding::I8By64)) * LINE
    }

    #[inline(always)]
    fn tiles_per_band(&self) -> usize {
        match self.encoding {
            Encoding::I8By64 => self.steps.div_ceil(LINE / STEP),
            _ if self.has_residuals => 2 * self.steps,
            _ => self.steps,
        }
    }

    /// An odd count of pages spreads the same columns of all bands over the sets of the cache.
    #[inline(always)]
    pub fn band_bytes(&self) -> usize {
        const PAGE: usize = 4096;
        ((self.tiles_per_band() * self.tile_bytes()).div_ceil(PAGE) | 1) * PAGE
    }

    pub fn bytes(&self) -> usize {
        self.bands * self.band_bytes()
    }
}

struct LineUp<'a> {
    order: TileOrder,
    records: &'a [&'a [u8]],
    to: &'a mut [u8],
}

impl Routine for LineUp<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { order, records, to } = self;
        for (band, to) in to.chunks_exact_mut(order.band_bytes()).enumerate() {
            let own = &records[order.first_token(band)..][..order.rows];
            let next = &records[order.first_token(band + 1)..][..order.rows];
            for (tile, to) in
                (0..order.tiles_per_band()).zip(to.chunks_exact_mut(order.tile_bytes()))
            {
                // After an odd count of steps in bytes, half of the last line is never multiplied.
                let at = LINE + tile * LINE;
                let (lines, scales) = to.as_chunks_mut::<LINE>().0.split_at_mut(order.rows);
                for ((to, record), next) in lines.iter_mut().zip(own).zip(next) {
                    s.prefetch_far(next.as_ptr().wrapping_add(at));
                    *to = s.to_bytes(
                        s.load_bytes(record[at..].first_chunk().expect("a line of values")),
                    );
                }
                if let [scales] = scales {
                    for (to, record) in scales.as_chunks_mut().0.iter_mut().zip(own) {
                        let of_steps = order
                            .encoding
                            .step_scales(record, order.steps)
                            .as_flattened();
                        *to = of_steps[tile * LINE / STEP].to_ne_bytes();
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::matmul::MOST_TOKENS;

    #[test]
    fn bands_cover_the_tokens_and_only_the_last_overlaps() {
        for tokens in 1..=MOST_TOKENS {
            let order = TileOrder::of(Encoding::Bf16, 1, tokens, false);
            let last = order.bands - 1;
            assert!((0..last).all(|band| order.first_token(band) == band * order.rows));
            assert!(order.first_token(last) + order.rows == tokens && order.rows <= LANES);
            assert!(last * order.rows < order.first_token(last) + order.rows);
            assert!(order.first_token(last) <= last * order.rows);
        }
    }
}
