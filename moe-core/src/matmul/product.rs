//! One packed matrix times any number of tokens, on all threads.
//!
//! A batch is cut into chunks. Each is encoded in one phase, and multiplied in the next, where a
//! task is a block of tokens by a run of strips. Blocks and kernels follow from the batch alone, so
//! the bits are the same on any number of threads. Tokens that fail their review go round again.
#![allow(unsafe_code)]

use super::{
    Encoding, Estimate, MOST_OUTPUTS, MOST_TOKENS, MatrixForm, Multiplier, PackedMatrix, Review,
    SCRATCH_BYTES, Staging, StripProduct, TOKENS_PER_ENCODING_TASK, Tier, Workspace,
    strips_per_task,
};
use crate::base::{Dtype, Error, FloatSlice, FloatSliceMut, Result, even_runs};
use crate::format::STRIP;
use crate::simd::{LINE, narrow};
use crate::sys::{DisjointBytes, Queue, Threads, take};
use std::ops::Range;

/// A chunk's records take at most this, unless one token needs more.
const CHUNK_BYTES: usize = 32 << 20;
/// Longer chunks would save no barrier that matters.
const MOST_CHUNK_TOKENS: usize = 16 * MOST_TOKENS;

/// The sizes of a product's scratch.
struct Scratch {
    /// The most tokens in a chunk.
    chunk: usize,
    /// Room for a token in any encoding.
    record_bytes: usize,
    staging_bytes: usize,
}

/// One worker's own scratch.
struct WorkerScratch<'a> {
    staging: Staging<'a>,
    products: &'a mut [f32],
    kernel: &'a mut [u8],
}

impl Scratch {
    const PRODUCT_BYTES: usize = MOST_OUTPUTS * size_of::<f32>();

    fn new(form: &MatrixForm, tokens: usize) -> Self {
        let record_bytes = Encoding::most_record_bytes(form.layout.steps);
        let most_tokens = (CHUNK_BYTES / record_bytes).clamp(1, MOST_CHUNK_TOKENS);
        Self {
            chunk: tokens.min(most_tokens),
            record_bytes,
            staging_bytes: Staging::bytes(form.layout.steps),
        }
    }

    fn worker_bytes(&self) -> usize {
        self.staging_bytes + Self::PRODUCT_BYTES + SCRATCH_BYTES
    }

    /// Of a byte for each token, which says whether it needs a pass.
    fn flag_bytes(&self) -> usize {
        self.chunk.next_multiple_of(LINE)
    }

    /// Of the list of the tokens in a pass.
    fn list_bytes(&self) -> usize {
        self.flag_bytes() * size_of::<u32>()
    }

    fn bytes(&self, workers: usize) -> usize {
        let of_tokens = self.flag_bytes() + self.list_bytes() + self.chunk * self.record_bytes;
        match self.chunk {
            0 => 0,
            _ => of_tokens + workers * self.worker_bytes(),
        }
    }

    fn of_worker<'a>(&self, mut bytes: &'a mut [u8]) -> WorkerScratch<'a> {
        WorkerScratch {
            staging: Staging::new(take(&mut bytes, self.staging_bytes)),
            products: take(&mut bytes, Self::PRODUCT_BYTES),
            kernel: bytes,
        }
    }
}

impl MatrixForm {
    /// Bytes of [`Workspace`] that a product with `tokens` needs on this many threads.
    pub(crate) fn scratch_bytes(&self, tokens: usize, workers: usize) -> usize {
        Scratch::new(self, tokens).bytes(workers)
    }
}

/// The tasks of a chunk's second phase, in order of part, then of tokens, then of strips. So a
/// worker stays in one part's memory, and keeps its tokens in cache while the weights stream past.
struct Tasks {
    tokens: usize,
    token_blocks: usize,
    strips: usize,
    strips_per_task: usize,
    strip_runs: usize,
    parts: usize,
}

#[derive(Debug)]
struct Task {
    tokens: Range<usize>,
    strips: Range<usize>,
}

impl Tasks {
    fn new(tokens: usize, strips: usize, parts: usize, workers: usize) -> Self {
        let token_blocks = tokens.div_ceil(MOST_TOKENS);
        let strips_per_task = strips_per_task(
            token_blocks * strips,
            tokens.div_ceil(token_blocks),
            workers,
        );
        Self {
            tokens,
            token_blocks,
            strips,
            strips_per_task,
            strip_runs: strips.div_ceil(strips_per_task),
            parts,
        }
    }

    /// The most tokens in a block. It chooses the kernel for all of them.
    fn block_tokens(&self) -> usize {
        self.tokens.div_ceil(self.token_blocks)
    }

    fn count(&self) -> usize {
        self.token_blocks * self.strip_runs
    }

    fn get(&self, task: usize) -> Option<Task> {
        let first_run = |part: usize| self.strip_runs * part / self.parts;
        let part = (0..self.parts).find(|&part| task < self.token_blocks * first_run(part + 1))?;
        let runs = first_run(part + 1) - first_run(part);
        let within_part = task - self.token_blocks * first_run(part);
        let block = within_part / runs;
        let first_strip = (first_run(part) + within_part % runs) * self.strips_per_task;
        let first_token = |block: usize| self.tokens * block / self.token_blocks;
        Some(Task {
            tokens: first_token(block)..first_token(block + 1),
            strips: first_strip..self.strips.min(first_strip + self.strips_per_task),
        })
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
        self.multiply_in_parts(1, threads, workspace, input, output)
    }

    /// The same, where equal runs of rows lie on `parts` different NUMA nodes.
    pub(crate) fn multiply_in_parts(
        &self,
        parts: usize,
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
        let workers = threads.count();
        let scratch = Scratch::new(&self.form, tokens);
        let (mut memory, queues) = workspace.lend(scratch.bytes(workers), workers)?;
        let flags = take::<u8>(&mut memory, scratch.flag_bytes());
        let tiers = Tier::ladder(self.form.kernels.has_narrow_kernels());
        for tokens in even_runs(tokens, scratch.chunk.max(1)) {
            let mut chunk = Chunk {
                matrix: self,
                parts,
                threads,
                queues,
                scratch: &scratch,
                memory,
                input: input.slice(tokens.start * inputs..tokens.end * inputs),
                output: output.slice(tokens.start * outputs..tokens.end * outputs),
            };
            self.second_passes.until_done(
                format_args!("dense layer of {outputs} by {inputs}"),
                tiers,
                &mut flags[..tokens.len()],
                |tier, pending| chunk.pass(tier, pending),
            )?;
        }
        Ok(())
    }
}

/// Some tokens of a call, and all that a pass over them needs.
struct Chunk<'a> {
    matrix: &'a PackedMatrix<'a>,
    parts: usize,
    threads: &'a Threads,
    queues: &'a [Queue],
    scratch: &'a Scratch,
    memory: &'a mut [u8],
    input: FloatSlice<'a>,
    output: FloatSliceMut<'a>,
}

impl Chunk<'_> {
    /// Multiplies the `pending` tokens on the kernel of a tier, and reviews them.
    fn pass(&mut self, tier: Tier, pending: &mut [u8]) -> Result<()> {
        let Self {
            matrix,
            threads,
            queues,
            scratch,
            ..
        } = *self;
        let mut memory = &mut self.memory[..];
        let tokens = list(pending, take(&mut memory, scratch.list_bytes()));
        let records = take::<u8>(&mut memory, scratch.chunk * scratch.record_bytes);
        let tasks = Tasks::new(tokens.len(), matrix.form.strips(), self.parts, queues.len());
        let multiplier = matrix.multiplier(tier, tasks.block_tokens());
        let record_bytes = multiplier.record_bytes();
        let phases = Phases {
            multiplier,
            tokens,
            tasks,
            scratch,
            input: self.input,
            records: DisjointBytes::new(records),
            record_bytes,
            of_workers: DisjointBytes::new(memory),
            output_dtype: self.output.dtype,
            output: DisjointBytes::new(self.output.bytes),
        };
        let encoding_tasks = tokens.len().div_ceil(TOKENS_PER_ENCODING_TASK);
        threads.tasks(queues, encoding_tasks, |worker, task, _| {
            // SAFETY: `tasks` runs each task once, and one at a time on each worker.
            unsafe { phases.encode(worker, task) }
        })?;
        threads.tasks(queues, phases.tasks.count(), |worker, task, next| {
            // SAFETY: the same holds here, and the first phase has ended.
            unsafe { phases.multiply(worker, task, next) }
        })?;

        if !multiplier.rounds() {
            pending.fill(0);
            return Ok(());
        }
        let review = Review {
            threads,
            isa: matrix.form.isa(),
            precision: matrix.form.kernels.precision(),
            input: self.input,
            output: self.output.as_slice(),
        };
        review.run(pending, |token, squares| {
            let noise = multiplier.noise(&records[token * record_bytes..][..record_bytes]);
            Estimate::of_product(&matrix.profile, noise, squares)
        })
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
    tasks: Tasks,
    scratch: &'a Scratch,
    input: FloatSlice<'a>,
    records: DisjointBytes<'a>,
    record_bytes: usize,
    of_workers: DisjointBytes<'a>,
    output: DisjointBytes<'a>,
    output_dtype: Dtype,
}

impl<'a> Phases<'a> {
    /// # Safety
    /// No other scratch of this worker may be in use.
    unsafe fn scratch_of(&self, worker: usize) -> WorkerScratch<'a> {
        let bytes = self.scratch.worker_bytes();
        // SAFETY: each worker has bytes of its own, and the caller rules out a second borrow.
        let own = unsafe { self.of_workers.write(worker * bytes..(worker + 1) * bytes) };
        self.scratch.of_worker(own)
    }

    fn tokens_at(&self, places: Range<usize>) -> impl Iterator<Item = usize> {
        self.tokens[places].iter().map(|&token| token as usize)
    }

    fn record_at(&self, token: usize) -> Range<usize> {
        token * self.record_bytes..(token + 1) * self.record_bytes
    }

    /// # Safety
    /// Only other encoding tasks may run meanwhile, on other workers.
    unsafe fn encode(&self, worker: usize, task: usize) {
        // SAFETY: this is the worker's only task.
        let mut staging = unsafe { self.scratch_of(worker) }.staging;
        let inputs = self.multiplier.matrix.form.inputs;
        let first = task * TOKENS_PER_ENCODING_TASK;
        let end = self.tokens.len().min(first + TOKENS_PER_ENCODING_TASK);
        for token in self.tokens_at(first..end) {
            let values = self.input.slice(token * inputs..(token + 1) * inputs);
            // SAFETY: this task alone has this token.
            let record = unsafe { self.records.write(self.record_at(token)) };
            self.multiplier.encode(values, &mut staging, record);
        }
    }

    /// # Safety
    /// Only other multiplying tasks may run meanwhile, on other workers.
    unsafe fn multiply(&self, worker: usize, task: usize, next: usize) {
        // SAFETY: this is the worker's only task.
        let scratch = unsafe { self.scratch_of(worker) };
        let matrix = self.multiplier.matrix;
        let Task { tokens, strips } = self.tasks.get(task).expect("a counted task");
        let next_strips = self
            .tasks
            .get(next)
            .map_or(strips.clone(), |next| next.strips);
        let mut records: [&[u8]; MOST_TOKENS] = [&[]; MOST_TOKENS];
        for (slot, token) in records.iter_mut().zip(self.tokens_at(tokens.clone())) {
            // SAFETY: no task of this phase writes records.
            *slot = unsafe { self.records.read(self.record_at(token)) };
        }
        let pitch = strips.len() * STRIP;
        let products = &mut scratch.products[..tokens.len() * pitch];
        self.multiplier.multiply_strips(StripProduct {
            strips: strips.clone(),
            records: &records[..tokens.len()],
            next: matrix.strips(&next_strips).as_ptr(),
            out: products,
            scratch: scratch.kernel,
        });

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
            let tasks = Tasks::new(tokens, strips, parts, workers);
            let mut visits = vec![0; tokens * strips];
            for index in 0..tasks.count() {
                let task = tasks.get(index).unwrap();
                prop_assert!((1..=tasks.block_tokens()).contains(&task.tokens.len()));
                prop_assert!(task.tokens.len() * task.strips.len() * STRIP <= MOST_OUTPUTS);
                for token in task.tokens {
                    task.strips.clone().for_each(|strip| visits[token * strips + strip] += 1);
                }
            }
            prop_assert!(tasks.get(tasks.count()).is_none());
            prop_assert!(visits.iter().all(|&count| count == 1));
        }
    }
}
