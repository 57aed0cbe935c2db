//! The sizes of a call's scratch. They depend on the size of the batch, but not on how it is routed
//! or how many experts there are.

use super::layout::LayerLayout;
use super::schedule::{self, TableLengths};
use crate::format::STRIP;
use crate::matmul::{
    Encoding, Estimate, MOST_OUTPUTS, MOST_TOKENS, Noise, SCRATCH_BYTES, Staging, Tier,
};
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
    /// A byte for each token, which says whether it needs a pass.
    pub pending: usize,
    /// An [`Estimate`] for each token, choice and part.
    pub estimates: usize,
    pub tables: TableLengths,
    /// A byte for each token: the set of encodings that it is wanted in.
    pub wanted: usize,
    /// For each tier, the hidden states in each encoding. The tiers take turns at one place.
    pub inputs: [[usize; Encoding::ALL.len()]; Tier::ALL.len()],
    pub activations: usize,
    pub sums: usize,
    pub per_worker: usize,
    pub workers: usize,
}

impl Scratch {
    pub fn new(layout: &LayerLayout, tokens: usize, workers: usize) -> Self {
        let record_bytes = layout.encodings.map(|set| {
            Encoding::ALL.map(|encoding| match set & encoding.bit() {
                0 => 0,
                _ => encoding.record_bytes(layout.hidden_strips()),
            })
        });
        let sum_bytes = layout.parts * layout.hidden_strips() * STRIP * size_of::<f32>();
        let estimate_bytes = layout.choices() * layout.parts * size_of::<Estimate>();
        let token_bytes = estimate_bytes
            + TableLengths::token_bytes(layout)
            + most_of_any_tier(&record_bytes)
            + layout.activation_bytes
            + sum_bytes;
        let chunk = tokens.min((CHUNK_BYTES / token_bytes).clamp(1, MOST_CHUNK_TOKENS));
        Self {
            chunk,
            pending: chunk.next_multiple_of(LINE),
            estimates: (chunk * estimate_bytes).next_multiple_of(LINE),
            tables: TableLengths::new(layout, chunk),
            wanted: chunk.next_multiple_of(LINE),
            inputs: record_bytes.map(|of_tier| of_tier.map(|bytes| chunk * bytes)),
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
        let lists = self.pending + self.estimates + self.tables.bytes() + self.wanted;
        let values = most_of_any_tier(&self.inputs) + self.activations + self.sums;
        lists + values + self.workers * self.per_worker
    }
}

fn most_of_any_tier(inputs: &[[usize; Encoding::ALL.len()]]) -> usize {
    let totals = inputs.iter().map(|of_tier| of_tier.iter().sum());
    totals.fold(0, usize::max)
}

/// One worker's own scratch.
pub(super) struct WorkerScratch<'a> {
    pub gate: Results<'a>,
    /// Down takes its turn at these.
    pub up: Results<'a>,
    pub multiplying: MultiplyScratch<'a>,
}

/// What one call of a kernel gives.
pub(super) struct Results<'a> {
    /// `[token][row]`.
    pub products: &'a mut [f32],
    /// For each token.
    pub noise: &'a mut [Noise],
}

impl<'a> Results<'a> {
    const PRODUCT_BYTES: usize = MOST_OUTPUTS * size_of::<f32>();
    const NOISE_BYTES: usize = MOST_TOKENS * size_of::<Noise>();

    fn take(bytes: &mut &'a mut [u8]) -> Self {
        Self {
            products: take(bytes, Self::PRODUCT_BYTES),
            noise: take(bytes, Self::NOISE_BYTES),
        }
    }
}

/// What a worker needs to get a product.
pub(super) struct MultiplyScratch<'a> {
    pub staging: Staging<'a>,
    /// Records of tokens that have been reordered for one matrix.
    pub reordered: &'a mut [u8],
    pub kernel: &'a mut [u8],
}

impl<'a> WorkerScratch<'a> {
    fn reordered_bytes(layout: &LayerLayout) -> usize {
        match layout.reordered_steps {
            0 => 0,
            steps => REORDERED_TOKENS * Encoding::most_record_bytes(steps),
        }
    }

    fn bytes(layout: &LayerLayout) -> usize {
        2 * (Results::PRODUCT_BYTES + Results::NOISE_BYTES)
            + Staging::bytes(layout.most_steps)
            + Self::reordered_bytes(layout)
            + SCRATCH_BYTES
    }

    pub fn new(layout: &LayerLayout, mut bytes: &'a mut [u8]) -> Self {
        Self {
            gate: Results::take(&mut bytes),
            up: Results::take(&mut bytes),
            multiplying: MultiplyScratch {
                staging: Staging::new(take(&mut bytes, Staging::bytes(layout.most_steps))),
                reordered: take(&mut bytes, Self::reordered_bytes(layout)),
                kernel: bytes,
            },
        }
    }
}
