//! The memory that a product takes from a workspace.

use super::{LEAST_BLOCK_TOKENS_IF_CACHED, ProductOptions};
use crate::matmul::{
    CallRoom, Encoding, MatrixForm, SCRATCH_BYTES, ScratchSize, Staging, TileRoom,
};
use crate::simd::LINE;
use crate::sys::{Segment, take};

/// A chunk's records take at most this, unless one token needs more.
const CHUNK_BYTES: usize = 32 << 20;
/// Longer chunks would save no barrier that matters.
const MOST_CHUNK_TOKENS: usize = 1536;

/// The sizes of a product's scratch.
pub struct Scratch {
    /// The most tokens in a chunk.
    pub chunk: usize,
    /// Room for a token in any encoding.
    pub record_bytes: usize,
    pub segment_bytes: usize,
    pub staging_bytes: usize,
    pub room: CallRoom,
    pub tile_bytes: usize,
    pub workers: usize,
}

/// One worker's own scratch.
pub struct WorkerScratch<'a> {
    pub staging: Staging<'a>,
    pub products: &'a mut [f32],
    pub tiles: TileRoom<'a>,
    pub kernel: &'a mut [u8],
}

impl Scratch {
    pub fn new(form: &MatrixForm, options: ProductOptions, tokens: usize, workers: usize) -> Self {
        let record_bytes = Encoding::most_record_bytes(form.layout.steps);
        let most_tokens = CHUNK_BYTES.min(options.scratch_budget) / record_bytes;
        let chunk = tokens.min(most_tokens.clamp(1, MOST_CHUNK_TOKENS));
        let segments = options.parts * chunk.div_ceil(LEAST_BLOCK_TOKENS_IF_CACHED);
        let room = CallRoom::new(options.scratch_budget, workers);
        Self {
            chunk,
            record_bytes,
            segment_bytes: segments * size_of::<Segment>(),
            staging_bytes: Staging::bytes(form.layout.steps),
            room,
            tile_bytes: match form.kernels.uses_tiles() {
                true => room.tile_bytes(form.layout.steps, chunk),
                false => 0,
            },
            workers,
        }
    }

    /// Of a byte for each token, which says whether it needs a pass.
    pub fn flag_bytes(&self) -> usize {
        self.chunk.next_multiple_of(LINE)
    }

    /// Of the list of the tokens in a pass.
    pub fn list_bytes(&self) -> usize {
        self.flag_bytes() * size_of::<u32>()
    }

    pub fn size(&self) -> ScratchSize {
        if self.chunk == 0 {
            return ScratchSize::default();
        }
        let lists =
            self.flag_bytes() + self.list_bytes() + self.segment_bytes.next_multiple_of(LINE);
        ScratchSize {
            shared: lists + self.chunk * self.record_bytes,
            per_worker: self.staging_bytes + self.room.bytes() + self.tile_bytes + SCRATCH_BYTES,
            workers: self.workers,
        }
    }

    pub fn of_worker<'a>(&self, mut bytes: &'a mut [u8]) -> WorkerScratch<'a> {
        WorkerScratch {
            staging: Staging::new(take(&mut bytes, self.staging_bytes)),
            products: take(&mut bytes, self.room.bytes()),
            tiles: TileRoom::new(take(&mut bytes, self.tile_bytes)),
            kernel: bytes,
        }
    }
}
