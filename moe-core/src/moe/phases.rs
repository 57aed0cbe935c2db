//! What the tasks of a call's three phases do: encode the tokens, run gate and up, run down.
//!
//! A barrier separates the phases. Within one, tasks write the disjoint bytes that the schedule
//! gives them.
#![allow(unsafe_code)]

use super::ExpertSet;
use super::expert::Slice;
use super::schedule::{Assignment, DownTask, Job, Schedule, UpTask};
use super::scratch::{MultiplyScratch, REORDERED_TOKENS, Scratch, WorkerScratch};
use super::vector::{Accumulate, Activate, Products};
use crate::base::{Dtype, FloatSlice, FloatSliceMut, Result};
use crate::format::STRIP;
use crate::matmul::{
    Encode, Encoding, MOST_TOKENS, PackedMatrix, Staging, StripProduct, TOKENS_PER_ENCODING_TASK,
};
use crate::simd::{Isa, dispatch, narrow};
use crate::sys::{DisjointBytes, Queue, take};
use std::ops::Range;

/// One chunk on its way through a layer.
pub(super) struct Phases<'a> {
    set: &'a ExpertSet<'a>,
    isa: Isa,
    schedule: Schedule<'a>,
    hidden: FloatSlice<'a>,
    /// For each token, the set of encodings that its experts read.
    wanted: &'a [u8],
    /// A record for each token, in each encoding.
    inputs: [DisjointBytes<'a>; Encoding::ALL.len()],
    activations: DisjointBytes<'a>,
    sums: DisjointBytes<'a>,
    of_workers: DisjointBytes<'a>,
    worker_bytes: usize,
    output: DisjointBytes<'a>,
    output_dtype: Dtype,
}

impl<'a> Phases<'a> {
    /// `memory` is the scratch that follows the schedule's tables.
    pub fn new(
        set: &'a ExpertSet<'a>,
        schedule: Schedule<'a>,
        hidden: FloatSlice<'a>,
        output: FloatSliceMut<'a>,
        scratch: &Scratch,
        mut memory: &'a mut [u8],
    ) -> Self {
        let wanted = take(&mut memory, scratch.wanted);
        mark_wanted_encodings(set, &schedule, wanted);
        let mut region = |bytes| DisjointBytes::new(take(&mut memory, bytes));
        Self {
            set,
            isa: set.plan.isa(),
            schedule,
            hidden,
            wanted,
            inputs: scratch.inputs.map(&mut region),
            activations: region(scratch.activations),
            sums: region(scratch.sums),
            of_workers: region(scratch.workers * scratch.per_worker),
            worker_bytes: scratch.per_worker,
            output_dtype: output.dtype,
            output: DisjointBytes::new(output.bytes),
        }
    }

    pub fn run(self, queues: &[Queue]) -> Result<()> {
        let threads = &self.set.plan.options.threads;
        let schedule = &self.schedule;
        let encoding_tasks = schedule.tokens.div_ceil(TOKENS_PER_ENCODING_TASK);
        threads.tasks(queues, encoding_tasks, |worker, task, _| {
            // SAFETY: `tasks` runs each task once, and one at a time on each worker.
            unsafe { self.encode(self.scratch_of(worker), task) }
        })?;
        threads.tasks(queues, schedule.up_tasks(), |worker, task, next| {
            let task = schedule.up_task(task).expect("a counted task");
            // SAFETY: `tasks` runs each task once, one at a time on each worker, and encoding has
            // ended.
            unsafe { self.up(self.scratch_of(worker), &task, schedule.up_task(next)) }
        })?;
        threads.tasks(queues, schedule.down_tasks(), |worker, task, next| {
            let task = schedule.down_task(task).expect("a counted task");
            // SAFETY: `tasks` runs each task once, one at a time on each worker, and up has ended.
            unsafe { self.down(self.scratch_of(worker), &task, schedule.down_task(next)) }
        })
    }

    /// # Safety
    /// No other scratch of this worker may be in use.
    unsafe fn scratch_of(&self, worker: usize) -> WorkerScratch<'a> {
        let bytes = worker * self.worker_bytes..(worker + 1) * self.worker_bytes;
        // SAFETY: each worker has bytes of its own, and the caller rules out a second borrow.
        WorkerScratch::new(&self.set.layout, unsafe { self.of_workers.write(bytes) })
    }

    fn token(&self, token: usize) -> FloatSlice<'a> {
        let width = self.set.layout.hidden;
        self.hidden.slice(token * width..(token + 1) * width)
    }

    /// The bytes of a token's record among the inputs in `encoding`.
    fn input_at(&self, encoding: Encoding, token: usize) -> Range<usize> {
        let bytes = encoding.record_bytes(self.set.layout.hidden_strips());
        token * bytes..(token + 1) * bytes
    }

    fn slice(&self, job: &Job, part: usize) -> Option<&'a Slice<PackedMatrix<'a>>> {
        self.set.experts[job.expert].get(part)
    }

    /// Whether a job's routing weights multiply its input rather than its output.
    fn weighs_input(&self, job: &Job) -> bool {
        self.set.plan.config.weight_on_input && self.set.layout.shared() != Some(job.expert)
    }

    /// Encodes a few tokens, in each form that one of their experts reads.
    ///
    /// # Safety
    /// Only other encoding tasks may run meanwhile.
    unsafe fn encode(&self, scratch: WorkerScratch, task: usize) {
        let mut staging = scratch.multiplying.staging;
        let steps = self.set.layout.hidden_strips();
        let first = task * TOKENS_PER_ENCODING_TASK;
        for token in first..self.schedule.tokens.min(first + TOKENS_PER_ENCODING_TASK) {
            for encoding in Encoding::ALL {
                if self.wanted[token] & encoding.bit() == 0 {
                    continue;
                }
                let values = staging.load(self.isa, self.token(token), None, steps);
                // SAFETY: this task alone has this token.
                let record =
                    unsafe { self.inputs[encoding as usize].write(self.input_at(encoding, token)) };
                dispatch(
                    self.isa,
                    Encode {
                        encoding,
                        values,
                        keep_residuals: true,
                        record,
                    },
                );
            }
        }
    }

    /// Multiplies a job's hidden states by the task's strips of gate or up. `next` is to be
    /// prefetched.
    ///
    /// # Safety
    /// Encoding must have ended.
    unsafe fn project(
        &self,
        task: &UpTask,
        matrix: &PackedMatrix,
        next: *const u8,
        scratch: &mut MultiplyScratch,
        products: &mut [f32],
    ) {
        let tokens = task.job.tokens;
        let encoding = matrix.encoding(tokens);
        let pitch = task.strips.len() * STRIP;
        // A matrix with an order of its own shares no records, so each task makes them, a few at a
        // time.
        let is_reordered = matrix.form.order.is_some();
        let at_once = if is_reordered {
            REORDERED_TOKENS
        } else {
            MOST_TOKENS
        };
        let runs = self.schedule.assignments(task.job).chunks(at_once);
        for (run, out) in runs.zip(products.chunks_mut(at_once * pitch)) {
            let mut records: [&[u8]; MOST_TOKENS] = [&[]; MOST_TOKENS];
            let mut room = &mut scratch.reordered[..];
            for (slot, assignment) in records.iter_mut().zip(run) {
                let token = assignment.token as usize;
                if is_reordered {
                    let record = take(&mut room, encoding.record_bytes(matrix.form.layout.steps));
                    matrix.encode(tokens, self.token(token), &mut scratch.staging, record);
                    *slot = record;
                } else {
                    // SAFETY: nothing writes inputs once encoding has ended.
                    *slot = unsafe {
                        self.inputs[encoding as usize].read(self.input_at(encoding, token))
                    };
                }
            }
            matrix.multiply_strips(StripProduct {
                strips: task.strips.clone(),
                tokens,
                records: &records[..run.len()],
                next,
                out: &mut out[..run.len() * pitch],
                scratch: scratch.kernel,
            });
        }
    }

    /// The weights that an up task reads first.
    fn first_read_by(&self, task: &UpTask) -> *const u8 {
        let slice = self.slice(task.job, task.part).expect("a task's own slice");
        let first = slice.gate.as_ref().unwrap_or(&slice.up);
        first.strips(&task.strips).as_ptr()
    }

    /// Runs gate, up and the activation. The last task of a job and part encodes the result for
    /// down.
    ///
    /// # Safety
    /// Encoding must have ended, and only other up tasks may run meanwhile.
    unsafe fn up(&self, scratch: WorkerScratch, task: &UpTask, next: Option<UpTask>) {
        let WorkerScratch {
            gate_products,
            products,
            mut multiplying,
        } = scratch;
        let slice = self.slice(task.job, task.part).expect("a task's own slice");
        let up_weights = slice.up.strips(&task.strips).as_ptr();
        if let Some(gate) = &slice.gate {
            // SAFETY: encoding has ended.
            unsafe { self.project(task, gate, up_weights, &mut multiplying, gate_products) };
        }
        let next = next.map_or(up_weights, |next| self.first_read_by(&next));
        // SAFETY: encoding has ended.
        unsafe { self.project(task, &slice.up, next, &mut multiplying, products) };

        let config = &self.set.plan.config;
        let pitch = task.strips.len() * STRIP;
        for (index, assignment) in self.schedule.assignments(task.job).iter().enumerate() {
            let own = index * pitch..(index + 1) * pitch;
            let up = Products {
                values: &products[own.clone()],
                bias: slice.up.bias(&task.strips),
            };
            let gate = match &slice.gate {
                Some(gate) => Products {
                    values: &gate_products[own],
                    bias: gate.bias(&task.strips),
                },
                None => up,
            };
            let factor = if self.weighs_input(task.job) {
                assignment.weight
            } else {
                1.0
            };
            // SAFETY: the schedule gives these bytes to this task alone.
            let out = unsafe { self.activations.write(task.output(index)) };
            dispatch(
                self.isa,
                Activate {
                    activation: config.activation,
                    gate,
                    up,
                    factor,
                    limit: config.clamp,
                    out,
                },
            );
        }
        if self.schedule.finish_up(task) {
            // SAFETY: every other task that writes these records has finished, and `out` is gone.
            let records: &mut [u8] = unsafe { self.activations.write(task.records.clone()) };
            for record in records.chunks_exact_mut(task.record_bytes) {
                self.encode_for_down(
                    &slice.down,
                    task.job.tokens,
                    &mut multiplying.staging,
                    record,
                );
            }
        }
    }

    /// Replaces the f32 activations at the start of `record` with their encoding.
    fn encode_for_down(
        &self,
        down: &PackedMatrix,
        tokens: usize,
        staging: &mut Staging,
        record: &mut [u8],
    ) {
        let form = &down.form;
        let activations: &[f32] = bytemuck::cast_slice(&record[..form.inputs * size_of::<f32>()]);
        let values = staging.load(
            self.isa,
            FloatSlice::new(activations),
            form.order.as_ref(),
            form.layout.steps,
        );
        // Activations are never exact in bf16, so their residuals would double every product.
        dispatch(
            self.isa,
            Encode {
                encoding: down.encoding(tokens),
                values,
                keep_residuals: false,
                record,
            },
        );
    }

    /// The jobs of a task that have a slice in its part, each with its matrix.
    fn down_jobs(
        &self,
        task: &DownTask<'a>,
    ) -> impl Iterator<Item = (&'a Job, &'a PackedMatrix<'a>)> {
        let part = task.part;
        task.jobs
            .iter()
            .filter_map(move |job| Some((job, &self.slice(job, part)?.down)))
    }

    /// Sums down's products over a run of jobs. The last task for some strips writes them to the
    /// output.
    ///
    /// # Safety
    /// Up must have ended, and only other down tasks may run meanwhile.
    unsafe fn down(&self, scratch: WorkerScratch, task: &DownTask<'a>, next: Option<DownTask<'a>>) {
        let pitch = task.strips.len() * STRIP;
        let read_by_next_task = next.and_then(|next| {
            let (_, down) = self.down_jobs(&next).next()?;
            Some(down.strips(&next.strips))
        });
        // SAFETY: the schedule gives these bytes to this task alone.
        let sums: &mut [f32] = unsafe {
            self.sums
                .write(self.schedule.sum_block(task.sum, &task.strips))
        };
        sums.fill(0.0);
        let mut jobs = self.down_jobs(task).peekable();
        while let Some((job, down)) = jobs.next() {
            let read_by_next_job = jobs.peek().map(|(_, down)| down.strips(&task.strips));
            let next = read_by_next_job
                .or(read_by_next_task)
                .unwrap_or(down.strips(&task.strips));
            // SAFETY: nothing writes activations once up has ended.
            let all: &[u8] =
                unsafe { self.activations.read(self.schedule.records(job, task.part)) };
            let record_bytes = self.set.layout.experts[job.expert][task.part].record_bytes;
            let mut records: [&[u8]; MOST_TOKENS] = [&[]; MOST_TOKENS];
            for (slot, record) in records.iter_mut().zip(all.chunks_exact(record_bytes)) {
                *slot = record;
            }
            let products = &mut scratch.products[..job.tokens * pitch];
            down.multiply_strips(StripProduct {
                strips: task.strips.clone(),
                tokens: job.tokens,
                records: &records[..job.tokens],
                next: next.as_ptr(),
                out: products,
                scratch: scratch.multiplying.kernel,
            });
            let assignments = self.schedule.assignments(job);
            for (&Assignment { token, weight, .. }, values) in
                assignments.iter().zip(products.chunks_exact(pitch))
            {
                let products = Products {
                    values,
                    bias: down.bias(&task.strips),
                };
                let weight = if self.weighs_input(job) { 1.0 } else { weight };
                let sum = &mut sums[token as usize * pitch..][..pitch];
                dispatch(
                    self.isa,
                    Accumulate {
                        products,
                        weight,
                        sum,
                    },
                );
            }
        }
        if self.schedule.finish_down(task) {
            // SAFETY: every other task with these strips has finished, and `sums` is not used
            // again.
            unsafe { self.write_output(&task.strips) };
        }
    }

    /// Adds up the partial sums for a run of strips, in their order.
    ///
    /// # Safety
    /// Nothing else may reach the sums or the output of these strips.
    unsafe fn write_output(&self, strips: &Range<usize>) {
        // SAFETY: the caller has these strips of every sum.
        let total: &mut [f32] = unsafe { self.sums.write(self.schedule.sum_block(0, strips)) };
        for sum in 1..self.schedule.sums() {
            // SAFETY: the caller has these too, and they lie apart from the first sum's.
            let values = unsafe { self.sums.read(self.schedule.sum_block(sum, strips)) };
            let products = Products { values, bias: None };
            dispatch(
                self.isa,
                Accumulate {
                    products,
                    weight: 1.0,
                    sum: total,
                },
            );
        }
        let size = self.output_dtype.size();
        for (token, total) in total.chunks_exact(strips.len() * STRIP).enumerate() {
            let values = self.schedule.output(token, strips);
            // SAFETY: the caller has these strips of the output.
            let out = unsafe { self.output.write(values.start * size..values.end * size) };
            narrow(self.isa, total, self.output_dtype, out);
        }
    }
}

/// Fills `wanted` with the set of encodings that each token's experts read.
fn mark_wanted_encodings(set: &ExpertSet, schedule: &Schedule, wanted: &mut [u8]) {
    wanted.fill(0);
    for job in schedule.jobs {
        let readers = set.experts[job.expert].iter().flat_map(Slice::readers);
        let in_order = readers.filter(|matrix| matrix.form.order.is_none());
        let encodings = in_order.fold(0, |set, matrix| set | matrix.encoding(job.tokens).bit());
        for assignment in schedule.assignments(job) {
            wanted[assignment.token as usize] |= encodings;
        }
    }
}
