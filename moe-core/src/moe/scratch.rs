//! The sizes of a call's scratch. They depend on the size of the batch, but not on how it is routed
//! or how many experts there are.

use super::layout::LayerLayout;
use super::schedule::{self, TableLengths};
use crate::format::STRIP;
use crate::matmul::{Encoding, MOST_OUTPUTS, SCRATCH_BYTES, Staging};
use crate::simd::LINE;
use crate::sys::take;

/// Batches are cut into chunks whose buffers fit in this.
const CHUNK_BYTES: usize = 240 << 20;
const MOST_CHUNK_TOKENS: usize = 4096;
/// Tokens that are reordered for a matrix at a time.
pub(super) const REORDERED_TOKENS: usize = 24;

/// Bytes of each region, in their order. Each is a multiple of a cache line.
pub(super) struct Scratch {
    /// The most tokens in a chunk.
    pub chunk: usize,
    pub tables: TableLengths,
    /// A byte for each token: the set of encodings that it is wanted in.
    pub wanted: usize,
    /// The hidden states in each encoding.
    pub inputs: [usize; Encoding::ALL.len()],
    pub activations: usize,
    pub sums: usize,
    pub per_worker: usize,
    pub workers: usize,
}

impl Scratch {
    pub fn new(layout: &LayerLayout, tokens: usize, workers: usize) -> Self {
        let record_bytes = Encoding::ALL.map(|encoding| match layout.encodings & encoding.bit() {
            0 => 0,
            _ => encoding.record_bytes(layout.hidden_strips()),
        });
        let sum_bytes = layout.parts * layout.hidden_strips() * STRIP * size_of::<f32>();
        let input_bytes: usize = record_bytes.iter().sum();
        let token_bytes =
            TableLengths::token_bytes(layout) + input_bytes + layout.activation_bytes + sum_bytes;
        let chunk = tokens.min((CHUNK_BYTES / token_bytes).clamp(1, MOST_CHUNK_TOKENS));
        Self {
            chunk,
            tables: TableLengths::new(layout, chunk),
            wanted: chunk.next_multiple_of(LINE),
            inputs: record_bytes.map(|bytes| chunk * bytes),
            activations: chunk * layout.activation_bytes,
            sums: schedule::most_token_sums(chunk) * sum_bytes,
            per_worker: WorkerScratch::bytes(layout),
            workers,
        }
    }

    pub fn bytes(&self) -> usize {
        if self.chunk == 0 {
            return 0;
        }
        let inputs: usize = self.inputs.iter().sum();
        let common = self.tables.bytes() + self.wanted + inputs + self.activations + self.sums;
        common + self.workers * self.per_worker
    }
}

/// One worker's own scratch.
pub(super) struct WorkerScratch<'a> {
    /// What one call of a kernel gives for gate.
    pub gate_products: &'a mut [f32],
    /// The same for up, or for down.
    pub products: &'a mut [f32],
    pub multiplying: MultiplyScratch<'a>,
}

/// What a worker needs to get a product.
pub(super) struct MultiplyScratch<'a> {
    pub staging: Staging<'a>,
    /// Records of tokens that have been reordered for one matrix.
    pub reordered: &'a mut [u8],
    pub kernel: &'a mut [u8],
}

impl<'a> WorkerScratch<'a> {
    const PRODUCT_BYTES: usize = MOST_OUTPUTS * size_of::<f32>();

    fn reordered_bytes(layout: &LayerLayout) -> usize {
        match layout.reordered_steps {
            0 => 0,
            steps => REORDERED_TOKENS * Encoding::F32.record_bytes(steps),
        }
    }

    fn bytes(layout: &LayerLayout) -> usize {
        2 * Self::PRODUCT_BYTES
            + Staging::bytes(layout.most_steps)
            + Self::reordered_bytes(layout)
            + SCRATCH_BYTES
    }

    pub fn new(layout: &LayerLayout, mut bytes: &'a mut [u8]) -> Self {
        Self {
            gate_products: take(&mut bytes, Self::PRODUCT_BYTES),
            products: take(&mut bytes, Self::PRODUCT_BYTES),
            multiplying: MultiplyScratch {
                staging: Staging::new(take(&mut bytes, Staging::bytes(layout.most_steps))),
                reordered: take(&mut bytes, Self::reordered_bytes(layout)),
                kernel: bytes,
            },
        }
    }
}
