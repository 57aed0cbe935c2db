//! How large the calls of kernels are made, and what they are taken to cost.

use super::call::SCRATCH_BYTES;
use super::in_place::STAGING_BYTES;
use super::{MOST_TOKENS, TileRoom};
use crate::format::{STEP, STRIP};
use crate::simd::{LANES, LINE};

/// Workers are dealt whole units, so with this many each they are within a tenth of each other.
pub const UNITS_PER_WORKER: usize = 10;
/// Reading a weight from memory takes about as long as multiplying it by this many tokens.
const TOKENS_PER_READ: usize = 8;
/// Vector kernels read all of their tokens for each panel, so those must stay in cache.
const MOST_VECTOR_TOKENS: usize = 96;
/// The products of a call take at least and at most so many values. The most, with a block of the
/// tokens, fill the second-level cache of a core that runs two threads.
const OUTPUTS: [usize; 2] = [24 << 10, 96 << 10];
/// A call has no more strips, so that it ends soon.
const MOST_STRIPS: usize = 32;
/// Tokens are cut into runs that leave a call room for at least so many strips.
const LEAST_STRIPS: usize = 8;

/// The scratch that a worker needs to multiply a packed matrix, or one in place.
pub fn kernel_scratch_bytes(is_in_place: bool) -> usize {
    SCRATCH_BYTES + usize::from(is_in_place) * STAGING_BYTES
}

/// The time that a strip of `bytes` takes with this many tokens, in no particular unit.
pub fn strip_cost(bytes: usize, tokens: usize) -> usize {
    bytes * (TOKENS_PER_READ + tokens)
}

/// The strips of `strip_bytes` with which a task reads more weights than 16-bit activations.
pub fn worthwhile_strips(strip_bytes: usize, steps: usize, tokens: usize) -> usize {
    2 * tokens * steps * STEP / strip_bytes + 1
}

/// A worker's room for one call. All workers together get about half of a layer's scratch budget:
/// a tenth for each of two matrices' products, and three tenths for the tokens.
#[derive(Clone, Copy, Debug)]
pub struct CallRoom {
    outputs: usize,
    /// The bytes that the tokens may take.
    pub token_allowance: usize,
}

impl CallRoom {
    pub fn new(scratch_budget: usize, workers: usize) -> Self {
        let tenth = scratch_budget / 10 / workers;
        let outputs = (tenth / size_of::<f32>()).clamp(OUTPUTS[0], OUTPUTS[1]);
        Self {
            outputs: outputs / STRIP * STRIP,
            token_allowance: 3 * tenth,
        }
    }

    /// For the products of one matrix.
    pub fn bytes(self) -> usize {
        self.outputs * size_of::<f32>()
    }

    /// For up to `tokens` of up to `steps`, in tile order.
    pub fn tile_bytes(self, steps: usize, tokens: usize) -> usize {
        let band_bytes = TileRoom::band_bytes(steps, false);
        let wanted = tokens
            .min(self.most_tokens(Some(MOST_TOKENS)))
            .div_ceil(LANES)
            * band_bytes;
        wanted
            .min(self.token_allowance / LINE * LINE)
            .max(band_bytes)
    }

    /// The most tokens in a call on vectors, or on tiles with room for some `bands`.
    pub fn most_tokens(self, bands: Option<usize>) -> usize {
        match bands {
            Some(bands) => MOST_TOKENS
                .min(bands * LANES)
                .min(self.outputs / (LEAST_STRIPS * STRIP)),
            None => MOST_VECTOR_TOKENS,
        }
    }

    /// The most strips in a call with this many tokens.
    pub fn most_strips(self, tokens: usize) -> usize {
        MOST_STRIPS.min(self.strips_that_fit(tokens))
    }

    /// The same without regard to how long the call takes.
    pub fn strips_that_fit(self, tokens: usize) -> usize {
        self.outputs / (tokens * STRIP)
    }
}
