//! One packed matrix times any number of tokens, on all threads.
//!
//! A batch is cut into chunks. Each is encoded in one phase, and multiplied in the next, where a
//! task is a block of tokens by a run of strips. Blocks and kernels follow from the batch alone, so
//! the bits are the same on any number of threads.
#![allow(unsafe_code)]

use super::{
    Encoding, MOST_OUTPUTS, MOST_TOKENS, MatrixForm, PackedMatrix, SCRATCH_BYTES, Staging,
    StripProduct,
};
use super::{TOKENS_PER_ENCODING_TASK, Workspace, strips_per_task};
use crate::base::{Dtype, Error, FloatSlice, FloatSliceMut, Result, even_runs};
use crate::format::STRIP;
use crate::simd::narrow;
use crate::sys::{DisjointBytes, Threads, take};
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
        let record_bytes = Encoding::F32.record_bytes(form.layout.steps);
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

    fn bytes(&self, workers: usize) -> usize {
        match self.chunk {
            0 => 0,
            chunk => chunk * self.record_bytes + workers * self.worker_bytes(),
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
        let (memory, queues) = workspace.lend(scratch.bytes(workers), workers)?;
        for chunk in even_runs(tokens, scratch.chunk.max(1)) {
            let (records, of_workers) = memory.split_at_mut(scratch.chunk * scratch.record_bytes);
            let output = output.slice(chunk.start * outputs..chunk.end * outputs);
            let tasks = Tasks::new(chunk.len(), self.form.strips(), parts, workers);
            let phases = Phases {
                matrix: self,
                record_bytes: self
                    .encoding(tasks.block_tokens())
                    .record_bytes(self.form.layout.steps),
                tasks,
                scratch: &scratch,
                input: input.slice(chunk.start * inputs..chunk.end * inputs),
                records: DisjointBytes::new(records),
                of_workers: DisjointBytes::new(of_workers),
                output_dtype: output.dtype,
                output: DisjointBytes::new(output.bytes),
            };
            let encoding_tasks = chunk.len().div_ceil(TOKENS_PER_ENCODING_TASK);
            threads.tasks(queues, encoding_tasks, |worker, task, _| {
                // SAFETY: `tasks` runs each task once, and one at a time on each worker.
                unsafe { phases.encode(worker, task) }
            })?;
            threads.tasks(queues, phases.tasks.count(), |worker, task, next| {
                // SAFETY: the same holds here, and the first phase has ended.
                unsafe { phases.multiply(worker, task, next) }
            })?;
        }
        Ok(())
    }
}

/// One chunk on its way through a matrix.
struct Phases<'a> {
    matrix: &'a PackedMatrix<'a>,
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

    fn record_at(&self, token: usize) -> Range<usize> {
        token * self.record_bytes..(token + 1) * self.record_bytes
    }

    /// # Safety
    /// Only other encoding tasks may run meanwhile, on other workers.
    unsafe fn encode(&self, worker: usize, task: usize) {
        // SAFETY: this is the worker's only task.
        let mut staging = unsafe { self.scratch_of(worker) }.staging;
        let inputs = self.matrix.form.inputs;
        let first = task * TOKENS_PER_ENCODING_TASK;
        for token in first..self.tasks.tokens.min(first + TOKENS_PER_ENCODING_TASK) {
            let values = self.input.slice(token * inputs..(token + 1) * inputs);
            // SAFETY: this task alone has this token.
            let record = unsafe { self.records.write(self.record_at(token)) };
            self.matrix
                .encode(self.tasks.block_tokens(), values, &mut staging, record);
        }
    }

    /// # Safety
    /// Only other multiplying tasks may run meanwhile, on other workers.
    unsafe fn multiply(&self, worker: usize, task: usize, next: usize) {
        // SAFETY: this is the worker's only task.
        let scratch = unsafe { self.scratch_of(worker) };
        let Task { tokens, strips } = self.tasks.get(task).expect("a counted task");
        let next_strips = self
            .tasks
            .get(next)
            .map_or(strips.clone(), |next| next.strips);
        let mut records: [&[u8]; MOST_TOKENS] = [&[]; MOST_TOKENS];
        for (slot, token) in records.iter_mut().zip(tokens.clone()) {
            // SAFETY: no task of this phase writes records.
            *slot = unsafe { self.records.read(self.record_at(token)) };
        }
        let pitch = strips.len() * STRIP;
        let products = &mut scratch.products[..tokens.len() * pitch];
        self.matrix.multiply_strips(StripProduct {
            strips: strips.clone(),
            tokens: self.tasks.block_tokens(),
            records: &records[..tokens.len()],
            next: self.matrix.strips(&next_strips).as_ptr(),
            out: products,
            scratch: scratch.kernel,
        });

        let outputs = self.matrix.form.outputs;
        let rows = strips.start * STRIP..outputs.min(strips.end * STRIP);
        let size = self.output_dtype.size();
        for (token, products) in tokens.zip(products.chunks_exact_mut(pitch)) {
            for (product, bias) in products
                .iter_mut()
                .zip(self.matrix.bias(&strips).unwrap_or(&[]))
            {
                *product += bias;
            }
            let start = (token * outputs + rows.start) * size;
            // SAFETY: this task alone has these rows of this token, as the test below checks.
            let out = unsafe { self.output.write(start..start + rows.len() * size) };
            narrow(self.matrix.form.isa(), products, self.output_dtype, out);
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
