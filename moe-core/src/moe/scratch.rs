//! The sizes of a call's scratch. They depend on the size of the batch, but not on how it is routed
//! or how many experts there are.

use super::layout::LayerLayout;
use super::schedule::{MOST_PIECES, TableLengths};
use crate::format::STRIP;
use crate::matmul::{
    CallRoom, Encoding, Estimate, MOST_TOKENS, Noise, ScratchSize, Staging, Tier, TileRoom,
    kernel_scratch_bytes,
};
use crate::simd::LINE;
use crate::sys::take;

/// Longer chunks would give no expert of any model more tokens than a job takes.
const MOST_CHUNK_TOKENS: usize = 16 << 10;
/// A band has at least so many strips, unless the hidden states have fewer.
const LEAST_BAND_STRIPS: usize = 16;
/// A phase that needs more for its shared strips has enough whole ones.
const MOST_SHARED_STRIP_BYTES: usize = 16 << 20;
/// Tokens that are encoded at a time for a matrix that cannot use the shared records: one that
/// reorders its inputs, and one that has fallen back to f32.
const REORDERED_TOKENS: usize = 32;
const FALLEN_BACK_TOKENS: usize = 8;
/// Bytes of one token's products with one strip.
pub(super) const STRIP_BYTES: usize = STRIP * size_of::<f32>();

/// Bytes of each region, in their order. Each is a multiple of a cache line.
pub(super) struct Scratch {
    /// The most tokens in a chunk.
    pub chunk: usize,
    /// A byte for each token, which says whether it needs a pass.
    pub pending: usize,
    /// An [`Estimate`] for each token, choice and part.
    pub estimates: usize,
    pub tables: TableLengths,
    /// For each token, the set of encodings that it is wanted in.
    pub wanted: usize,
    pub activations: usize,
    /// The products of strips that several tasks share.
    pub shared_strips: usize,
    /// The encoded hidden states until up has ended, and then a band of the experts' outputs.
    pub inputs_or_outputs: usize,
    pub worker: WorkerSizes,
    pub workers: usize,
}

impl Scratch {
    pub fn new(layout: &LayerLayout, tokens: usize, workers: usize) -> Self {
        let hidden_strips = layout.hidden_strips();
        let in_tier = |tier| record_bytes(layout, tier).iter().sum::<usize>();
        let input_bytes = Tier::ALL.map(in_tier).into_iter().fold(0, usize::max);
        let output_strip_bytes = layout.choices() * layout.parts * STRIP_BYTES;
        let in_band = |strips: usize| input_bytes.max(strips * output_strip_bytes);
        let least_band = in_band(hidden_strips.min(LEAST_BAND_STRIPS));
        let estimate_bytes = layout.choices() * layout.parts * size_of::<Estimate>();
        let token_bytes = estimate_bytes
            + TableLengths::token_bytes(layout)
            + layout.activation_bytes
            + least_band;
        let chunk = tokens.min((layout.scratch_budget / token_bytes).clamp(1, MOST_CHUNK_TOKENS));

        let mut scratch = Self {
            chunk,
            pending: chunk.next_multiple_of(LINE),
            estimates: (chunk * estimate_bytes).next_multiple_of(LINE),
            tables: TableLengths::new(layout, chunk),
            wanted: (chunk * size_of::<u16>()).next_multiple_of(LINE),
            activations: chunk * layout.activation_bytes,
            shared_strips: 0,
            inputs_or_outputs: chunk * least_band,
            worker: WorkerSizes::new(layout, chunk, workers),
            workers,
        };

        // What is left of the budget widens the band, and then holds shared strips. It counts the
        // padding too, or a shorter batch could need more than a longer one.
        let spare = layout.scratch_budget.saturating_sub(scratch.size().shared) / LINE * LINE;
        let widening = spare.min(chunk * (in_band(hidden_strips) - least_band));
        let all_products = (2 * layout.activation_bytes).max(hidden_strips * output_strip_bytes);
        let shared_strips = (chunk * all_products * MOST_PIECES).min(MOST_SHARED_STRIP_BYTES);
        scratch.inputs_or_outputs += widening;
        scratch.shared_strips = shared_strips.min(spare - widening);
        scratch
    }

    pub fn size(&self) -> ScratchSize {
        if self.chunk == 0 {
            return ScratchSize::default();
        }
        let lists = self.pending + self.estimates + self.tables.bytes() + self.wanted;
        ScratchSize {
            shared: lists + self.activations + self.shared_strips + self.inputs_or_outputs,
            per_worker: self.worker.bytes(),
            workers: self.workers,
        }
    }
}

/// The bytes of a token's record in each encoding, or 0 for those that no reader of a tier shares.
pub(super) fn record_bytes(layout: &LayerLayout, tier: Tier) -> [usize; Encoding::ALL.len()] {
    Encoding::ALL.map(
        |encoding| match layout.encodings[tier as usize] & encoding.bit() {
            0 => 0,
            _ => encoding.record_bytes(layout.hidden_strips()),
        },
    )
}

/// The sizes of one worker's own scratch.
#[derive(Clone, Copy)]
pub(super) struct WorkerSizes {
    pub room: CallRoom,
    pub tiles: usize,
    own_records: usize,
    staging: usize,
    kernel: usize,
}

impl WorkerSizes {
    const NOISE_BYTES: usize = MOST_TOKENS * size_of::<Noise>();

    fn new(layout: &LayerLayout, chunk: usize, workers: usize) -> Self {
        let room = CallRoom::new(layout.scratch_budget, workers);
        let record_bytes = Encoding::most_record_bytes(layout.reader_steps);
        let own_tokens = if layout.is_reordered {
            REORDERED_TOKENS
        } else {
            FALLEN_BACK_TOKENS
        };
        Self {
            room,
            tiles: if layout.has_tiles {
                room.tile_bytes(layout.most_steps, chunk)
            } else {
                0
            },
            own_records: own_tokens.min(chunk) * record_bytes,
            staging: Staging::bytes(layout.most_steps),
            kernel: kernel_scratch_bytes(layout.is_in_place),
        }
    }

    fn bytes(self) -> usize {
        2 * (self.room.bytes() + Self::NOISE_BYTES)
            + self.staging
            + self.own_records
            + self.tiles
            + self.kernel
    }

    pub fn of_worker(self, mut bytes: &mut [u8]) -> WorkerScratch<'_> {
        let mut results = || Results {
            products: take(&mut bytes, self.room.bytes()),
            noise: take(&mut bytes, Self::NOISE_BYTES),
        };
        WorkerScratch {
            results: [results(), results()],
            staging: Staging::new(take(&mut bytes, self.staging)),
            own_records: take(&mut bytes, self.own_records),
            tiles: TileRoom::new(take(&mut bytes, self.tiles)),
            kernel: bytes,
        }
    }
}

/// One worker's own scratch.
pub(super) struct WorkerScratch<'a> {
    /// For each matrix of a phase.
    pub results: [Results<'a>; 2],
    pub staging: Staging<'a>,
    /// For a matrix that cannot use the shared ones.
    pub own_records: &'a mut [u8],
    pub tiles: TileRoom<'a>,
    pub kernel: &'a mut [u8],
}

/// What a job's tokens give with some strips of one matrix.
pub(super) struct Results<'a> {
    /// `[token][row]`.
    pub products: &'a mut [f32],
    /// For each token.
    pub noise: &'a mut [Noise],
}
