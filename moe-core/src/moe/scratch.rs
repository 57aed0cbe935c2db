//! The sizes of a call's scratch. They depend on the size of the batch, but not on how it is routed
//! or how many experts there are.

use super::dense::DenseOptions;
use super::layout::LayerLayout;
use super::schedule::{MOST_K_SPLITS, TableLengths};
use crate::base::Dtype;
use crate::format::N_TILE;
use crate::matmul::{
    CallLimits, Encoding, Estimate, MOST_TOKENS, MatrixForm, Noise, ScratchSize, Staging, Tier,
    TileBuffer, kernel_scratch_bytes,
};
use crate::simd::LINE;
use crate::sys::take;

/// Longer chunks would give no expert of any model more tokens than a job takes.
const MOST_CHUNK_TOKENS: usize = 16 << 10;
/// In a dense call, a chunk's encoded tokens take at most this many bytes, unless one token needs more.
const DENSE_CHUNK_BYTES: usize = 32 << 20;
/// Longer dense chunks would save no barrier that matters. Tokens with ids are not held to this, since each
/// matrix gets only a few of them.
const DENSE_CHUNK_TOKENS: usize = 1536;
/// An output chunk has at least so many N tiles, unless the hidden states have fewer.
const LEAST_OUTPUT_CHUNK_N_TILES: usize = 16;
/// A phase that needs more for its shared N tiles has enough whole ones.
const MOST_SHARED_N_TILE_BYTES: usize = 16 << 20;
/// Tokens that are encoded at a time for a matrix that cannot use the shared encoded tokens: one that
/// reorders its inputs, and one that has fallen back to f32.
const REORDERED_TOKENS: usize = 32;
const FALLEN_BACK_TOKENS: usize = 8;
/// Bytes of one token's products with one N tile.
pub(super) const N_TILE_BYTES: usize = N_TILE * size_of::<f32>();

/// Bytes of each region. Each is a multiple of a cache line.
pub(super) struct Scratch {
    /// The most tokens in a chunk.
    pub chunk: usize,
    /// A token's outputs that are held to the error budget one by one: 1, or in a dense call its matrices.
    pub outputs_per_token: usize,
    /// A byte for each such output, which says whether it needs a pass.
    pub pending: usize,
    /// An [`Estimate`] for each token, choice and part.
    pub estimates: usize,
    pub tables: TableLengths,
    /// For each token, the set of encodings that it is wanted in.
    pub wanted: usize,
    pub activations: usize,
    /// The products of N tiles that several tasks share.
    pub shared_n_tiles: usize,
    /// The encoded hidden states until up has ended, and then an output chunk of the experts' outputs.
    pub inputs_or_outputs: usize,
    pub worker: WorkerSizes,
    pub workers: usize,
}

impl Scratch {
    pub fn of_experts(layout: &LayerLayout, tokens: usize, workers: usize) -> Self {
        let tables = |tokens: usize| TableLengths::new(tokens * layout.choices(), layout.parts);
        let hidden_n_tiles = layout.hidden_n_tiles();
        let in_tier = |tier| encoded_bytes(layout, tier).iter().sum::<usize>();
        let input_bytes = Tier::ALL.map(in_tier).into_iter().fold(0, usize::max);
        let output_n_tile_bytes = layout.choices() * layout.parts * N_TILE_BYTES;
        let in_output_chunk = |n_tiles: usize| input_bytes.max(n_tiles * output_n_tile_bytes);
        let least_output_chunk = in_output_chunk(hidden_n_tiles.min(LEAST_OUTPUT_CHUNK_N_TILES));
        let estimate_bytes = layout.choices() * layout.parts * size_of::<Estimate>();
        let token_bytes = estimate_bytes
            // With as many tokens as a line has bytes, no table is padded.
            + tables(LINE).bytes() / LINE
            + layout.activation_bytes
            + least_output_chunk;
        let chunk = tokens.min((layout.scratch_budget / token_bytes).clamp(1, MOST_CHUNK_TOKENS));

        let mut scratch = Self {
            chunk,
            outputs_per_token: 1,
            pending: chunk.next_multiple_of(LINE),
            estimates: (chunk * estimate_bytes).next_multiple_of(LINE),
            tables: tables(chunk),
            wanted: (chunk * size_of::<u16>()).next_multiple_of(LINE),
            activations: chunk * layout.activation_bytes,
            shared_n_tiles: 0,
            inputs_or_outputs: chunk * least_output_chunk,
            worker: WorkerSizes::of_experts(layout, chunk, workers),
            workers,
        };

        // What is left of the budget widens the output chunk, and then holds shared N tiles. It counts the
        // padding too, or a shorter batch could need more than a longer one.
        let spare = layout.scratch_budget.saturating_sub(scratch.size().shared) / LINE * LINE;
        let widening = spare.min(chunk * (in_output_chunk(hidden_n_tiles) - least_output_chunk));
        let all_products = (2 * layout.activation_bytes).max(hidden_n_tiles * output_n_tile_bytes);
        let shared_n_tiles = (chunk * all_products * MOST_K_SPLITS).min(MOST_SHARED_N_TILE_BYTES);
        scratch.inputs_or_outputs += widening;
        scratch.shared_n_tiles = shared_n_tiles.min(spare - widening);
        scratch
    }

    /// For a dense call in which each token goes through `per_token` of the matrices: those that its ids name if
    /// it `has_ids`, and otherwise all. The `forms` must have the same K tiles.
    pub fn of_dense<'a>(
        forms: impl ExactSizeIterator<Item = &'a MatrixForm>,
        (per_token, has_ids): (usize, bool),
        options: DenseOptions,
        tokens: usize,
    ) -> Self {
        let (matrices, workers) = (forms.len(), options.threads.count());
        let (mut k_tiles, mut encodings, mut has_tiles, mut is_in_place) = (0, 0u16, false, false);
        for form in forms {
            k_tiles = form.layout.k_tiles;
            encodings =
                (Tier::ALL.iter()).fold(encodings, |all, &it| all | form.kernels.encodings(it));
            has_tiles |= form.kernels.uses_tiles();
            is_in_place |= form.is_in_place;
        }
        // In one pass, each matrix reads one encoding.
        let token_bytes =
            matrices.min(encodings.count_ones() as usize) * Encoding::most_encoded_bytes(k_tiles);
        let most_tokens = (DENSE_CHUNK_BYTES.min(options.scratch_budget) / token_bytes).max(1);
        let chunk = match has_ids {
            true => tokens.min(most_tokens),
            false => tokens.min(most_tokens).min(DENSE_CHUNK_TOKENS),
        };
        let limits = CallLimits::new(options.scratch_budget, workers);
        Self {
            chunk,
            outputs_per_token: per_token,
            pending: (chunk * per_token).next_multiple_of(LINE),
            estimates: 0,
            tables: TableLengths::new(chunk * per_token, options.parts),
            wanted: (chunk * size_of::<u16>()).next_multiple_of(LINE),
            activations: 0,
            shared_n_tiles: 0,
            inputs_or_outputs: chunk * token_bytes,
            worker: WorkerSizes::new(
                limits,
                k_tiles,
                has_tiles.then_some(chunk * per_token),
                is_in_place,
            ),
            workers,
        }
    }

    pub fn size(&self) -> ScratchSize {
        if self.pending == 0 {
            return ScratchSize::default();
        }
        let lists = self.pending + self.estimates + self.tables.bytes() + self.wanted;
        ScratchSize {
            shared: lists + self.activations + self.shared_n_tiles + self.inputs_or_outputs,
            per_worker: self.worker.bytes(),
            workers: self.workers,
        }
    }
}

/// The size of a token in each encoding, or 0 for those that no gate or up of a tier shares.
pub(super) fn encoded_bytes(layout: &LayerLayout, tier: Tier) -> [usize; Encoding::ALL.len()] {
    Encoding::ALL.map(
        |encoding| match layout.encodings[tier as usize] & encoding.bit() {
            0 => 0,
            _ => encoding.encoded_bytes(layout.hidden_n_tiles()),
        },
    )
}

/// The sizes of one worker's own scratch.
#[derive(Clone, Copy)]
pub(super) struct WorkerSizes {
    pub limits: CallLimits,
    /// The matrices whose products it holds at once.
    matrices: usize,
    /// The most K tiles of any token that it holds.
    k_tiles: usize,
    tiles: usize,
    own_encoded: usize,
    kernel: usize,
}

impl WorkerSizes {
    const NOISE_BYTES: usize = MOST_TOKENS * size_of::<Noise>();

    /// The sizes for one matrix at a time. `tile_tokens` is the most tokens that a kernel on AMX may get, if there is
    /// one.
    fn new(
        limits: CallLimits,
        k_tiles: usize,
        tile_tokens: Option<usize>,
        is_in_place: bool,
    ) -> Self {
        Self {
            limits,
            matrices: 1,
            k_tiles,
            tiles: tile_tokens.map_or(0, |tokens| limits.tile_bytes(k_tiles, tokens)),
            own_encoded: 0,
            kernel: kernel_scratch_bytes(is_in_place),
        }
    }

    fn of_experts(layout: &LayerLayout, chunk: usize, workers: usize) -> Self {
        let limits = CallLimits::new(layout.scratch_budget, workers);
        let own_tokens = match layout.is_reordered {
            true => REORDERED_TOKENS,
            false => FALLEN_BACK_TOKENS,
        };
        Self {
            matrices: 2,
            own_encoded: own_tokens.min(chunk) * Encoding::most_encoded_bytes(layout.input_k_tiles),
            ..Self::new(
                limits,
                layout.most_k_tiles,
                layout.has_tiles.then_some(chunk),
                layout.is_in_place,
            )
        }
    }

    fn bytes(self) -> usize {
        self.matrices * (self.limits.bytes() + Self::NOISE_BYTES)
            + Staging::bytes(self.k_tiles)
            + self.own_encoded
            + self.tiles
            + self.kernel
    }

    /// The most tokens in a job that a worker can hold, in a pass of a tier on inputs of a type.
    pub fn most_job_tokens(self, tier: Tier, input: Dtype) -> usize {
        // A job's tokens would be packed anew for every call of a kernel if they did not all fit.
        let m_tile_bytes = TileBuffer::m_tile_bytes(self.k_tiles, input == Dtype::BF16);
        let uses_tiles = self.tiles > 0 && tier.is_first();
        self.limits
            .most_tokens(uses_tiles.then(|| self.tiles / m_tile_bytes))
    }

    pub fn of_worker(self, mut bytes: &mut [u8]) -> WorkerScratch<'_> {
        let results = |matrix: usize| match matrix < self.matrices {
            true => Results {
                products: take(&mut bytes, self.limits.bytes()),
                noise: take(&mut bytes, Self::NOISE_BYTES),
            },
            false => Results::default(),
        };
        WorkerScratch {
            results: std::array::from_fn(results),
            noise_of: None,
            staging: Staging::new(take(&mut bytes, Staging::bytes(self.k_tiles))),
            own_encoded: take(&mut bytes, self.own_encoded),
            tiles: TileBuffer::new(take(&mut bytes, self.tiles)),
            kernel: bytes,
        }
    }
}

/// One worker's own scratch.
pub(super) struct WorkerScratch<'a> {
    /// The results of each matrix of a phase.
    pub results: [Results<'a>; 2],
    /// The segment whose noise is in `results`, from an earlier task of the phase.
    pub noise_of: Option<usize>,
    pub staging: Staging<'a>,
    /// The encoded tokens of a matrix that cannot use the shared ones.
    pub own_encoded: &'a mut [u8],
    pub tiles: TileBuffer<'a>,
    pub kernel: &'a mut [u8],
}

/// What a job's tokens give with some N tiles of one matrix.
#[derive(Default)]
pub(super) struct Results<'a> {
    /// `[token][row]`.
    pub products: &'a mut [f32],
    /// The noise of each token.
    pub noise: &'a mut [Noise],
}
