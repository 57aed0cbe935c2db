//! One packed matrix times any number of tokens, on all threads.
//!
//! A batch is cut into chunks. Each is encoded in one phase, and multiplied in the next, where a
//! task is a block of tokens by a run of strips. The kernel follows from the chunk alone, so the
//! bits are the same on any number of threads. Tokens that fail their review go round again.

mod blocks;
mod phases;
mod scratch;

use super::{
    DEFAULT_SCRATCH_BUDGET, Estimate, MatrixForm, PackedMatrix, Review, ScratchSize, Tier,
    TileRoom, Workspace, worthwhile_strips,
};
use crate::base::{Dtype, Error, FloatSlice, FloatSliceMut, Result, even_runs};
use crate::sys::{Crew, DisjointBytes, Threads, take};
use blocks::Blocks;
use phases::Phases;
use scratch::Scratch;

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
        phases.run(crew, scratch, plan)?;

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
