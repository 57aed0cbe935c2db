//! The sizes of a call's scratch. They depend on the batch, but not on how it is routed or how many experts there are.

use super::blueprint::Blueprint;
use super::schedule::Job;
use crate::kernel::encode::Encoding;
use crate::kernel::{MOST_PRODUCTS, SCRATCH_BYTES};
use crate::pack::layout::{STEP, STRIP};
use crate::simd::LINE;

/// Batches are cut into chunks whose buffers fit in this.
const BUDGET: usize = 240 << 20;
const MOST_CHUNK_TOKENS: usize = 4096;
/// Batches of up to this many tokens have too few columns of output to go round, so their experts are summed in
/// [`LANES_WHEN_FEW`] separate lanes.
const FEW_TOKENS: usize = 2;
const LANES_WHEN_FEW: usize = 4;
/// Tokens that are reordered for a matrix at a time.
pub(super) const REORDERED_TOKENS: usize = 24;
/// Floats in the output of one call of a kernel.
const PRODUCTS: usize = MOST_PRODUCTS * STRIP;

/// How many separate sums each part keeps for a chunk.
pub(super) fn lanes(tokens: usize) -> usize {
    if tokens <= FEW_TOKENS {
        LANES_WHEN_FEW
    } else {
        1
    }
}

/// Byte counts of the regions, in their order. Each is a multiple of a cache line.
pub(crate) struct Scratch {
    /// The most tokens in a chunk.
    pub chunk: usize,
    pub tables: [usize; 5],
    /// The hidden states in each encoding.
    pub inputs: [usize; Encoding::ALL.len()],
    pub activations: usize,
    pub sums: usize,
    /// For each worker.
    pub local: usize,
    pub workers: usize,
}

impl Scratch {
    pub fn new(blueprint: &Blueprint, tokens: usize, workers: usize) -> Self {
        let (config, parts) = (&blueprint.plan.config, blueprint.plan.parts);
        let steps = config.hidden.div_ceil(STEP);
        let experts = config.top_k + usize::from(blueprint.shared);
        let records = Encoding::ALL.map(|encoding| {
            if blueprint.encodings[encoding as usize] {
                encoding.record_bytes(steps)
            } else {
                0
            }
        });
        let sums = parts * steps * STEP * 4;
        // Room for each token's row in an expert to be a job of its own.
        let tables = [8, size_of::<Job>(), 4 * parts, 4 * parts].map(|bytes| experts * bytes);
        let token_bytes =
            records.iter().chain(&tables).sum::<usize>() + blueprint.activation_bytes + sums;
        let chunk = tokens.min((BUDGET / token_bytes).clamp(1, MOST_CHUNK_TOKENS));
        let [rows, jobs, starts, pending] = tables.map(|bytes| chunk * bytes);
        Self {
            chunk,
            tables: [rows, jobs, starts, pending + 4 * steps, chunk]
                .map(|bytes| bytes.next_multiple_of(LINE)),
            inputs: records.map(|bytes| chunk * bytes),
            activations: chunk * blueprint.activation_bytes,
            sums: chunk.max(chunk.min(FEW_TOKENS) * LANES_WHEN_FEW) * sums,
            local: Local::sizes(blueprint).iter().sum(),
            workers,
        }
    }

    pub fn bytes(&self) -> usize {
        let shared =
            self.tables.iter().chain(&self.inputs).sum::<usize>() + self.activations + self.sums;
        if self.chunk == 0 {
            0
        } else {
            shared + self.workers * self.local
        }
    }
}

/// Takes the first `len` bytes off `bytes`.
pub(super) fn take<'a, T: bytemuck::Pod>(bytes: &mut &'a mut [u8], len: usize) -> &'a mut [T] {
    bytemuck::cast_slice_mut(
        bytes
            .split_off_mut(..len)
            .expect("the scratch was sized for this"),
    )
}

/// One worker's own scratch.
pub(super) struct Local<'a> {
    pub products: [&'a mut [f32]; 2],
    /// Room for two tokens as f32.
    pub values: [&'a mut [f32]; 2],
    /// Records of tokens that have been reordered for one matrix.
    pub reordered: &'a mut [u8],
    pub kernel: &'a mut [u8],
}

impl<'a> Local<'a> {
    fn sizes(blueprint: &Blueprint) -> [usize; 6] {
        let values = blueprint.most_steps * STEP * 4;
        let reordered = match blueprint.reordered_steps {
            0 => 0,
            steps => REORDERED_TOKENS * Encoding::Floats.record_bytes(steps),
        };
        [
            4 * PRODUCTS,
            4 * PRODUCTS,
            values,
            values,
            reordered,
            SCRATCH_BYTES,
        ]
    }

    pub fn new(blueprint: &Blueprint, mut bytes: &'a mut [u8]) -> Self {
        let [gate, up, first, second, reordered, kernel] =
            Self::sizes(blueprint).map(|len| take::<u8>(&mut bytes, len));
        let floats = bytemuck::cast_slice_mut;
        Self {
            products: [gate, up].map(floats),
            values: [first, second].map(floats),
            reordered,
            kernel,
        }
    }
}
