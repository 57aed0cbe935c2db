//! How large the calls of kernels are made, and what they are taken to cost.

use super::MOST_TOKENS;
use crate::format::{STEP, STRIP};

/// Workers are dealt whole units, so with this many each they are within a tenth of each other.
pub const UNITS_PER_WORKER: usize = 10;
/// Reading a weight from memory takes about as long as multiplying it by this many tokens.
const TOKENS_PER_READ: usize = 8;
/// Vector kernels read all of their tokens for each panel, so those must stay in cache.
const MOST_VECTOR_TOKENS: usize = 96;
/// The products of a call take at least and at most so many values. The most, with a block of the
/// tokens, fill the second-level cache of a core that runs two threads.
const OUTPUTS: [usize; 2] = [24 << 10, 112 << 10];
/// A call has no more strips, so that it ends soon.
const MOST_STRIPS: usize = 32;
/// Tokens are cut into runs that leave a call room for at least so many strips.
const LEAST_STRIPS: usize = 8;

/// The time that a strip of `bytes` takes with this many tokens, in no particular unit.
pub fn strip_cost(bytes: usize, tokens: usize) -> usize {
    bytes * (TOKENS_PER_READ + tokens)
}

/// The strips of `strip_bytes` with which a task reads more weights than 16-bit activations.
pub fn worthwhile_strips(strip_bytes: usize, steps: usize, tokens: usize) -> usize {
    2 * tokens * steps * STEP / strip_bytes + 1
}

/// A worker's room for the products of one call.
#[derive(Clone, Copy, Debug)]
pub struct CallRoom {
    outputs: usize,
}

impl CallRoom {
    /// The workers together get about a tenth of a layer's `scratch_budget`.
    pub fn new(scratch_budget: usize, workers: usize) -> Self {
        let outputs =
            (scratch_budget / 10 / workers / size_of::<f32>()).clamp(OUTPUTS[0], OUTPUTS[1]);
        Self {
            outputs: outputs / STRIP * STRIP,
        }
    }

    pub fn bytes(self) -> usize {
        self.outputs * size_of::<f32>()
    }

    /// The most tokens in a call, on tile kernels or on others.
    pub fn most_tokens(self, has_tiles: bool) -> usize {
        match has_tiles {
            true => MOST_TOKENS.min(self.outputs / (LEAST_STRIPS * STRIP)),
            false => MOST_VECTOR_TOKENS,
        }
    }

    /// The most strips in a call with this many tokens.
    pub fn most_strips(self, tokens: usize) -> usize {
        MOST_STRIPS.min(self.outputs / (tokens * STRIP))
    }
}
