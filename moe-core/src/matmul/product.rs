//! One packed matrix times any number of tokens, on all threads.
//!
//! A batch is cut into chunks. Each is encoded in one phase, and multiplied in the next, where a
//! task is a block of tokens by a run of strips. The kernel follows from the chunk alone, so the
//! bits are the same on any number of threads. Tokens that fail their review go round again.
#![allow(unsafe_code)]

use super::{
    CallRoom, DEFAULT_SCRATCH_BUDGET, Encoding, Estimate, MOST_TOKENS, MatrixForm, Multiplier,
    PackedMatrix, Pieces, Review, SCRATCH_BYTES, ScratchSize, Staging, StripProduct,
    TOKENS_PER_ENCODING_TASK, Tier, TileRoom, UNITS_PER_WORKER, Workspace, worthwhile_strips,
};
use crate::base::{Dtype, Error, FloatSlice, FloatSliceMut, Result, even_runs};
use crate::format::STRIP;
use crate::simd::{LINE, narrow};
use crate::sys::{Claim, Crew, DisjointBytes, Segment, Task, TaskPlan, Threads, take};
use std::ops::Range;

/// A chunk's records take at most this, unless one token needs more.
const CHUNK_BYTES: usize = 32 << 20;
/// Longer chunks would save no barrier that matters.
const MOST_CHUNK_TOKENS: usize = 1536;
/// Each block of tokens reads the whole matrix. One of up to this size, such as a router's, stays
/// in cache, so its blocks may be smaller.
const CACHED_BYTES: usize = 4 << 20;
const LEAST_BLOCK_TOKENS_IF_CACHED: usize = 8;
const LEAST_BLOCK_TOKENS: usize = 64;

/// How a layer's options bear on its products.
#[derive(Clone, Copy)]
pub(crate) struct ProductOptions {
    /// Equal runs of rows lie on this many different NUMA nodes.
    pub parts: usize,
    pub scratch_budget: usize,
}

/// The sizes of a product's scratch.
struct Scratch {
    /// The most tokens in a chunk.
    chunk: usize,
    /// Room for a token in any encoding.
    record_bytes: usize,
    segment_bytes: usize,
    staging_bytes: usize,
    room: CallRoom,
    tile_bytes: usize,
    workers: usize,
}

/// One worker's own scratch.
struct WorkerScratch<'a> {
    staging: Staging<'a>,
    products: &'a mut [f32],
    tiles: TileRoom<'a>,
    kernel: &'a mut [u8],
}

impl Scratch {
    fn new(form: &MatrixForm, options: ProductOptions, tokens: usize, workers: usize) -> Self {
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
    fn flag_bytes(&self) -> usize {
        self.chunk.next_multiple_of(LINE)
    }

    /// Of the list of the tokens in a pass.
    fn list_bytes(&self) -> usize {
        self.flag_bytes() * size_of::<u32>()
    }

    fn size(&self) -> ScratchSize {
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

    fn of_worker<'a>(&self, mut bytes: &'a mut [u8]) -> WorkerScratch<'a> {
        WorkerScratch {
            staging: Staging::new(take(&mut bytes, self.staging_bytes)),
            products: take(&mut bytes, self.room.bytes()),
            tiles: TileRoom::new(take(&mut bytes, self.tile_bytes)),
            kernel: bytes,
        }
    }
}

impl MatrixForm {
    /// The scratch that a product with `tokens` needs on this many threads.
    pub(crate) fn scratch_size(
        &self,
        options: ProductOptions,
        tokens: usize,
        workers: usize,
    ) -> ScratchSize {
        Scratch::new(self, options, tokens, workers).size()
    }
}

/// The tasks of a chunk's second phase. A segment is a block of tokens in one part, and its units
/// are that part's strips. So a worker keeps its tokens in cache while the weights stream past.
struct Blocks {
    tokens: usize,
    count: usize,
    strips: usize,
    parts: usize,
}

impl Blocks {
    /// Blocks are as large as leaves enough units for `workers`.
    fn new(
        tokens: usize,
        block_tokens: Range<usize>,
        strips: usize,
        parts: usize,
        workers: usize,
    ) -> Self {
        let wanted = tokens * strips / (UNITS_PER_WORKER * workers);
        Self {
            tokens,
            count: tokens.div_ceil(wanted.max(block_tokens.start).min(block_tokens.end)),
            strips,
            parts,
        }
    }

    /// The most tokens in a block.
    fn block_tokens(&self) -> usize {
        self.tokens.div_ceil(self.count)
    }

    fn strips_before(&self, part: usize) -> usize {
        self.strips * part / self.parts
    }

    fn plan<'a>(
        &self,
        least_units: usize,
        most_units: usize,
        room: &'a mut [Segment],
    ) -> TaskPlan<'a> {
        let segments = &mut room[..self.parts * self.count];
        let mut end = 0;
        for (index, segment) in segments.iter_mut().enumerate() {
            let part = index / self.count;
            end += self.strips_before(part + 1) - self.strips_before(part);
            *segment = Segment {
                end,
                unit_cost: 1,
                least_units,
                most_units,
                part,
            };
        }
        TaskPlan::new(segments, self.parts)
    }

    fn tokens_of(&self, task: &Task) -> Range<usize> {
        let block = task.segment % self.count;
        self.tokens * block / self.count..self.tokens * (block + 1) / self.count
    }

    fn strips_of(&self, task: &Task) -> Range<usize> {
        let first = self.strips_before(task.segment / self.count);
        first + task.units.start..first + task.units.end
    }
}

impl PackedMatrix<'_> {
    /// Overwrites `output`, `[T, outputs]`, with `input`, `[T, inputs]`, times the matrix, plus any
    /// bias.
    pub fn multiply(
        &self,
        threads: &Threads,
        workspace: &mut Workspace,
        input: FloatSlice,
        output: FloatSliceMut,
    ) -> Result<()> {
        let options = ProductOptions {
            parts: 1,
            scratch_budget: DEFAULT_SCRATCH_BUDGET,
        };
        self.multiply_with(options, threads, workspace, input, output)
    }

    pub(crate) fn multiply_with(
        &self,
        options: ProductOptions,
        threads: &Threads,
        workspace: &mut Workspace,
        input: FloatSlice,
        mut output: FloatSliceMut,
    ) -> Result<()> {
        let [outputs, inputs] = self.shape();
        let tokens = input.count() / inputs;
        if input.count() != tokens * inputs {
            let expected = format!("a multiple of {inputs} values");
            return Err(Error::mismatch("input", expected, input.count()));
        }
        if Some(output.count()) != tokens.checked_mul(outputs) {
            let expected = format!("{outputs} values for each of {tokens} tokens");
            return Err(Error::mismatch("output", expected, output.count()));
        }
        let scratch = Scratch::new(&self.form, options, tokens, threads.count());
        let (mut memory, mut crew) = workspace.lend(threads, scratch.size())?;
        let flags = take::<u8>(&mut memory, scratch.flag_bytes());
        let tiers = Tier::ladder(self.form.kernels.has_narrow_kernels());
        for tokens in even_runs(tokens, scratch.chunk.max(1)) {
            let mut chunk = Chunk {
                matrix: self,
                parts: options.parts,
                scratch: &scratch,
                memory,
                input: input.slice(tokens.start * inputs..tokens.end * inputs),
                output: output.slice(tokens.start * outputs..tokens.end * outputs),
            };
            self.second_passes.until_done(
                format_args!("dense layer of {outputs} by {inputs}"),
                tiers,
                &mut flags[..tokens.len()],
                |tier, pending| chunk.pass(&mut crew, tier, pending),
            )?;
        }
        Ok(())
    }
}

/// Some tokens of a call, and all that a pass over them needs.
struct Chunk<'a> {
    matrix: &'a PackedMatrix<'a>,
    parts: usize,
    scratch: &'a Scratch,
    memory: &'a mut [u8],
    input: FloatSlice<'a>,
    output: FloatSliceMut<'a>,
}

impl Chunk<'_> {
    /// Multiplies the `pending` tokens on the kernel of a tier. If that rounds it reviews them, and
    /// says so.
    fn pass(&mut self, crew: &mut Crew, tier: Tier, pending: &mut [u8]) -> Result<bool> {
        let Self {
            matrix, scratch, ..
        } = *self;
        let form = &matrix.form;
        let mut memory = &mut self.memory[..];
        let tokens = list(pending, take(&mut memory, scratch.list_bytes()));
        let records = take::<u8>(&mut memory, scratch.chunk * scratch.record_bytes);
        let multiplier = matrix.multiplier(tier, tokens.len());
        let least_tokens = match form.bytes() {
            ..=CACHED_BYTES => LEAST_BLOCK_TOKENS_IF_CACHED,
            _ => LEAST_BLOCK_TOKENS,
        };
        let band_bytes = TileRoom::band_bytes(form.layout.steps, self.input.dtype == Dtype::BF16);
        let bands = multiplier
            .uses_tiles()
            .then(|| scratch.tile_bytes / band_bytes);
        let block_tokens = least_tokens..scratch.room.most_tokens(bands);
        let blocks = Blocks::new(
            tokens.len(),
            block_tokens,
            form.strips(),
            self.parts,
            scratch.workers,
        );
        let plan = blocks.plan(
            worthwhile_strips(
                form.layout.strip_bytes(),
                form.layout.steps,
                blocks.block_tokens(),
            ),
            scratch.room.most_strips(blocks.block_tokens()),
            take(&mut memory, scratch.segment_bytes),
        );
        let record_bytes = multiplier.record_bytes();
        let phases = Phases {
            multiplier,
            tokens,
            blocks,
            input: self.input,
            records: DisjointBytes::new(records),
            record_bytes,
            output_dtype: self.output.dtype,
            output: DisjointBytes::new(self.output.bytes),
        };
        let encoding = [Segment::of(tokens.len().div_ceil(TOKENS_PER_ENCODING_TASK))];
        crew.run(TaskPlan::new(&encoding, 1), |own, claims| {
            let mut staging = scratch.of_worker(own).staging;
            for Claim { task, .. } in claims {
                // SAFETY: each unit of the phase is in one task.
                unsafe { phases.encode(&mut staging, task.units) }
            }
        })?;
        crew.run(plan, |own, claims| {
            let mut own = scratch.of_worker(own);
            for claim in claims {
                // SAFETY: the same holds here, and the first phase has ended.
                unsafe { phases.multiply(&mut own, &claim) }
            }
        })?;

        if !multiplier.rounds() {
            return Ok(false);
        }
        let review = Review {
            isa: form.isa(),
            precision: form.kernels.precision(),
            input: self.input,
            output: self.output.as_slice(),
        };
        review.run(crew, pending, |token, squares| {
            let noise = multiplier.noise(&records[token * record_bytes..][..record_bytes]);
            Estimate::of_product(&matrix.profile, noise, squares)
        })?;
        Ok(true)
    }
}

/// Lists in `room` the tokens that are `pending`.
fn list<'a>(pending: &[u8], room: &'a mut [u32]) -> &'a [u32] {
    let mut count = 0;
    for (token, _) in (0..).zip(pending).filter(|(_, flag)| **flag != 0) {
        room[count] = token;
        count += 1;
    }
    &room[..count]
}

/// One pass of a chunk through a matrix.
struct Phases<'a> {
    multiplier: Multiplier<'a>,
    /// The chunk's tokens that take part, in order. Tasks count places in this list.
    tokens: &'a [u32],
    blocks: Blocks,
    input: FloatSlice<'a>,
    records: DisjointBytes<'a>,
    record_bytes: usize,
    output: DisjointBytes<'a>,
    output_dtype: Dtype,
}

impl Phases<'_> {
    fn tokens_at(&self, places: Range<usize>) -> impl Iterator<Item = usize> {
        self.tokens[places].iter().map(|&token| token as usize)
    }

    fn record_at(&self, token: usize) -> Range<usize> {
        token * self.record_bytes..(token + 1) * self.record_bytes
    }

    /// # Safety
    /// Only the encoding of other units may run meanwhile.
    unsafe fn encode(&self, staging: &mut Staging, units: Range<usize>) {
        let inputs = self.multiplier.matrix.form.inputs;
        let edge = |unit: usize| self.tokens.len().min(unit * TOKENS_PER_ENCODING_TASK);
        for token in self.tokens_at(edge(units.start)..edge(units.end)) {
            let values = self.input.slice(token * inputs..(token + 1) * inputs);
            // SAFETY: this task alone has this token.
            let record = unsafe { self.records.write(self.record_at(token)) };
            self.multiplier.encode(values, staging, record);
        }
    }

    /// # Safety
    /// Only other multiplying tasks may run meanwhile.
    unsafe fn multiply(&self, scratch: &mut WorkerScratch, claim: &Claim) {
        let matrix = self.multiplier.matrix;
        let tokens = self.blocks.tokens_of(&claim.task);
        let strips = self.blocks.strips_of(&claim.task);
        let next_strips = self
            .blocks
            .strips_of(claim.next.as_ref().unwrap_or(&claim.task));
        let mut records: [&[u8]; MOST_TOKENS] = [&[]; MOST_TOKENS];
        for (slot, token) in records.iter_mut().zip(self.tokens_at(tokens.clone())) {
            // SAFETY: no task of this phase writes records.
            *slot = unsafe { self.records.read(self.record_at(token)) };
        }
        let pitch = strips.len() * STRIP;
        let products = &mut scratch.products[..tokens.len() * pitch];
        let product = StripProduct {
            strips: strips.clone(),
            pieces: Pieces::WHOLE,
            records: &records[..tokens.len()],
            tokens_key: Some(tokens.start),
            next: self.multiplier.first_read(&next_strips, &Pieces::WHOLE),
            out: products,
            later_pieces: &mut [],
            scratch: scratch.kernel,
        };
        self.multiplier.multiply_strips(product, &mut scratch.tiles);

        let outputs = matrix.form.outputs;
        let rows = strips.start * STRIP..outputs.min(strips.end * STRIP);
        let size = self.output_dtype.size();
        for (token, products) in self.tokens_at(tokens).zip(products.chunks_exact_mut(pitch)) {
            for (product, bias) in products.iter_mut().zip(matrix.bias(&strips).unwrap_or(&[])) {
                *product += bias;
            }
            let start = (token * outputs + rows.start) * size;
            // SAFETY: this task alone has these rows of this token, as the test below checks.
            let out = unsafe { self.output.write(start..start + rows.len() * size) };
            narrow(matrix.form.isa(), products, self.output_dtype, out);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use bytemuck::Zeroable;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::base::seeded(256))]

        #[test]
        fn tasks_cover_each_token_and_strip_once(
            tokens in 1..400usize,
            strips in 1..80usize,
            parts in 1..9usize,
            workers in 1..130usize,
        ) {
            let blocks = Blocks::new(tokens, 8..96, strips, parts, workers);
            let mut room = vec![Segment::zeroed(); parts * tokens.div_ceil(8)];
            let mut visits = vec![0; tokens * strips];
            for task in blocks.plan(2, 9, &mut room).undisturbed(workers, 2).iter().flatten() {
                prop_assert!((1..=blocks.block_tokens()).contains(&blocks.tokens_of(task).len()));
                for token in blocks.tokens_of(task) {
                    blocks.strips_of(task).for_each(|strip| visits[token * strips + strip] += 1);
                }
            }
            prop_assert!(blocks.block_tokens() <= 96 && visits.iter().all(|&count| count == 1));
        }
    }
}
