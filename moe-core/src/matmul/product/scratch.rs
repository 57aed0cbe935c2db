//! The memory that a product takes from a workspace.

use super::ProductOptions;
use super::blocks::{Block, LEAST_BLOCK_PAIRS_IF_CACHED};
use crate::matmul::{
    CallRoom, Encoding, MatrixForm, ScratchSize, Staging, Tier, TileRoom, kernel_scratch_bytes,
};
use crate::simd::LINE;
use crate::sys::{Segment, take};

/// A chunk's records take at most this, unless one token needs more.
const CHUNK_BYTES: usize = 32 << 20;
/// Longer chunks would save no barrier that matters. Routed tokens are not held to this, since each of
/// their matrices gets only a few of them.
const MOST_CHUNK_TOKENS: usize = 1536;

/// The sizes of a product's scratch.
pub struct Scratch {
    /// The most tokens in a chunk.
    pub chunk: usize,
    /// The most pairs in one.
    pairs: usize,
    matrices: usize,
    /// Room for a token in all encodings that one pass may read.
    token_bytes: usize,
    staging_bytes: usize,
    kernel_bytes: usize,
    pub room: CallRoom,
    pub tile_bytes: usize,
    pub parts: usize,
    pub workers: usize,
}

/// What a pass takes of the scratch that all workers reach.
pub struct Tables<'a> {
    pub list: &'a mut [u32],
    pub ends: &'a mut [u32],
    pub blocks: (&'a mut [Block], &'a mut [Segment]),
    pub records: &'a mut [u8],
}

/// One worker's own scratch.
pub struct WorkerScratch<'a> {
    pub staging: Staging<'a>,
    pub products: &'a mut [f32],
    pub tiles: TileRoom<'a>,
    pub kernel: &'a mut [u8],
}

impl Scratch {
    /// `forms` must have the same steps.
    pub fn new<'a>(
        forms: impl ExactSizeIterator<Item = &'a MatrixForm>,
        pairs_per_token: usize,
        is_routed: bool,
        options: ProductOptions,
        tokens: usize,
        workers: usize,
    ) -> Self {
        let matrices = forms.len();
        let (mut steps, mut encodings) = (0, 0u16);
        let (mut uses_tiles, mut is_in_place) = (false, false);
        for form in forms {
            steps = form.layout.steps;
            encodings |= Tier::ALL
                .iter()
                .fold(0, |all, &it| all | form.kernels.encodings(it));
            uses_tiles |= form.kernels.uses_tiles();
            is_in_place |= form.is_in_place;
        }
        let kinds = matrices.min(encodings.count_ones() as usize);
        let token_bytes = kinds * Encoding::most_record_bytes(steps);
        let most_tokens = (CHUNK_BYTES.min(options.scratch_budget) / token_bytes).max(1);
        let chunk = match is_routed {
            true => tokens.min(most_tokens),
            false => tokens.min(most_tokens).min(MOST_CHUNK_TOKENS),
        };
        let room = CallRoom::new(options.scratch_budget, workers);
        let pairs = chunk * pairs_per_token;
        Self {
            chunk,
            pairs,
            matrices,
            token_bytes,
            staging_bytes: Staging::bytes(steps),
            kernel_bytes: kernel_scratch_bytes(is_in_place),
            room,
            tile_bytes: match uses_tiles {
                true => room.tile_bytes(steps, pairs),
                false => 0,
            },
            parts: options.parts,
            workers,
        }
    }

    /// Of a byte for each pair, which says whether it needs a pass.
    pub fn flag_bytes(&self) -> usize {
        self.pairs.next_multiple_of(LINE)
    }

    fn most_blocks(&self) -> usize {
        self.parts * (self.pairs / LEAST_BLOCK_PAIRS_IF_CACHED + self.matrices)
    }

    /// Those of each field of [`Tables`].
    fn table_bytes(&self) -> [usize; 5] {
        [
            self.pairs * size_of::<u32>(),
            self.matrices * size_of::<u32>(),
            self.most_blocks() * size_of::<Block>(),
            self.most_blocks() * size_of::<Segment>(),
            self.chunk * self.token_bytes,
        ]
    }

    pub fn size(&self) -> ScratchSize {
        if self.chunk == 0 {
            return ScratchSize::default();
        }
        let tables = self.table_bytes().map(|it| it.next_multiple_of(LINE));
        ScratchSize {
            shared: self.flag_bytes() + tables.iter().sum::<usize>(),
            per_worker: self.staging_bytes
                + self.room.bytes()
                + self.tile_bytes
                + self.kernel_bytes,
            workers: self.workers,
        }
    }

    /// `bytes` are those that follow the flags.
    pub fn tables<'a>(&self, mut bytes: &'a mut [u8]) -> Tables<'a> {
        let [list, ends, blocks, segments, records] = self
            .table_bytes()
            .map(|len| &mut take::<u8>(&mut bytes, len.next_multiple_of(LINE))[..len]);
        Tables {
            list: bytemuck::cast_slice_mut(list),
            ends: bytemuck::cast_slice_mut(ends),
            blocks: (
                bytemuck::cast_slice_mut(blocks),
                bytemuck::cast_slice_mut(segments),
            ),
            records,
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
