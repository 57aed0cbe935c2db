//! How large the calls of kernels are made, and what they are taken to cost.

use super::call::SCRATCH_BYTES;
use super::in_place::STAGING_BYTES;
use super::{MOST_TOKENS, TileBuffer};
use crate::format::{K_TILE, N_TILE};
use crate::simd::{LANES, LINE};

/// Workers are dealt whole units, so with this many each they are within a tenth of each other.
pub const UNITS_PER_WORKER: usize = 10;
/// Reading a weight from memory takes about as long as multiplying it by this many tokens.
const TOKENS_PER_READ: usize = 8;
/// Vector kernels read all of their tokens for each panel, so those must stay in cache.
const MOST_VECTOR_TOKENS: usize = 96;
/// The products of a call take at least and at most so many values. The most, with the call's tokens, fill the
/// second-level cache of a core that runs two threads.
const OUTPUTS: [usize; 2] = [24 << 10, 96 << 10];
/// A call has no more N tiles, so that it ends soon.
const MOST_N_TILES: usize = 32;
/// Tokens are cut into runs that let a call have at least so many N tiles.
const LEAST_N_TILES: usize = 8;

/// The scratch that a worker needs to multiply a packed matrix, or one in place.
pub fn kernel_scratch_bytes(is_in_place: bool) -> usize {
    SCRATCH_BYTES + usize::from(is_in_place) * STAGING_BYTES
}

/// The time that an N tile of `bytes` takes with this many tokens, in no particular unit.
pub fn n_tile_cost(bytes: usize, tokens: usize) -> usize {
    bytes * (TOKENS_PER_READ + tokens)
}

/// The N tiles of `n_tile_bytes` with which a task reads more weights than 16-bit activations.
pub fn worthwhile_n_tiles(n_tile_bytes: usize, k_tiles: usize, tokens: usize) -> usize {
    2 * tokens * k_tiles * K_TILE / n_tile_bytes + 1
}

/// The limits on one kernel call of a worker. All workers together get about half of a layer's scratch budget: a tenth
/// for each of two matrices' products, and three tenths for the tokens.
#[derive(Clone, Copy, Debug)]
pub struct CallLimits {
    outputs: usize,
    /// The bytes that the tokens may take.
    pub token_allowance: usize,
}

impl CallLimits {
    pub fn new(scratch_budget: usize, workers: usize) -> Self {
        let tenth = scratch_budget / 10 / workers;
        let outputs = (tenth / size_of::<f32>()).clamp(OUTPUTS[0], OUTPUTS[1]);
        Self {
            outputs: outputs / N_TILE * N_TILE,
            token_allowance: 3 * tenth,
        }
    }

    /// The bytes for the products of one matrix.
    pub fn bytes(self) -> usize {
        self.outputs * size_of::<f32>()
    }

    /// The bytes for up to `tokens` of up to `k_tiles`, in tile order.
    pub fn tile_bytes(self, k_tiles: usize, tokens: usize) -> usize {
        let m_tile_bytes = TileBuffer::m_tile_bytes(k_tiles, false);
        let wanted = tokens
            .min(self.most_tokens(Some(MOST_TOKENS)))
            .div_ceil(LANES)
            * m_tile_bytes;
        wanted
            .min(self.token_allowance / LINE * LINE)
            .max(m_tile_bytes)
    }

    /// The most tokens in a call on vectors, or on tiles with a buffer of some `m_tiles`.
    pub fn most_tokens(self, m_tiles: Option<usize>) -> usize {
        match m_tiles {
            Some(m_tiles) => MOST_TOKENS
                .min(m_tiles * LANES)
                .min(self.outputs / (LEAST_N_TILES * N_TILE)),
            None => MOST_VECTOR_TOKENS,
        }
    }

    /// The most N tiles in a call with this many tokens.
    pub fn most_n_tiles(self, tokens: usize) -> usize {
        MOST_N_TILES.min(self.n_tiles_that_fit(tokens))
    }

    /// The most N tiles whose products fit, however long such a call takes.
    pub fn n_tiles_that_fit(self, tokens: usize) -> usize {
        self.outputs / (tokens * N_TILE)
    }
}
