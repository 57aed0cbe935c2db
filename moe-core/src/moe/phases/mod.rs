//! What the tasks of a pass's three phases do: encode the tokens, run gate and [`up`], run [`down`].
//!
//! A barrier separates the phases. Within one, tasks write the disjoint bytes that the schedule
//! gives them.
#![allow(unsafe_code)]

mod down;
mod up;

use super::ExpertSet;
use super::expert::Slice;
use super::schedule::{Job, Schedule};
use super::scratch::{Scratch, WorkerScratch};
use crate::base::{Dtype, FloatSlice, FloatSliceMut, Result};
use crate::matmul::{Encode, Encoding, Estimate, PackedMatrix, TOKENS_PER_ENCODING_TASK, Tier};
use crate::simd::{Isa, dispatch};
use crate::sys::{DisjointBytes, Queue, take};
use std::ops::Range;

/// Some tokens of a chunk, on the kernels of one tier.
pub(super) struct Pass<'a> {
    pub tier: Tier,
    /// For each token of the chunk, whether it takes part. The outputs of the others are kept.
    pub pending: &'a [u8],
    pub hidden: FloatSlice<'a>,
    pub output: FloatSliceMut<'a>,
    /// They are overwritten. See [`Schedule::estimate`].
    pub estimates: &'a mut [Estimate],
}

/// A pass on its way through a layer.
pub(super) struct Phases<'a> {
    set: &'a ExpertSet<'a>,
    isa: Isa,
    tier: Tier,
    schedule: Schedule<'a>,
    pending: &'a [u8],
    hidden: FloatSlice<'a>,
    /// For each token, the set of encodings that its experts read.
    wanted: &'a [u8],
    /// A record for each token, in each encoding.
    inputs: [DisjointBytes<'a>; Encoding::ALL.len()],
    activations: DisjointBytes<'a>,
    estimates: DisjointBytes<'a>,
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
        pass: Pass<'a>,
        scratch: &Scratch,
        mut memory: &'a mut [u8],
    ) -> Self {
        let wanted = take(&mut memory, scratch.wanted);
        mark_wanted_encodings(set, pass.tier, &schedule, wanted);
        pass.estimates.fill(Estimate::default());
        let mut region = |bytes| DisjointBytes::new(take(&mut memory, bytes));
        Self {
            set,
            isa: set.plan.isa(),
            tier: pass.tier,
            schedule,
            pending: pass.pending,
            hidden: pass.hidden,
            wanted,
            inputs: scratch.inputs[pass.tier as usize].map(&mut region),
            activations: region(scratch.activations),
            estimates: DisjointBytes::new(bytemuck::cast_slice_mut(pass.estimates)),
            sums: region(scratch.sums),
            of_workers: region(scratch.workers * scratch.per_worker),
            worker_bytes: scratch.per_worker,
            output_dtype: pass.output.dtype,
            output: DisjointBytes::new(pass.output.bytes),
        }
    }

    /// Whether any kernel of the pass loses more than f32 arithmetic does.
    pub fn rounds(&self) -> bool {
        self.schedule.jobs.iter().any(|job| {
            let mut matrices = self.set.experts[job.expert]
                .iter()
                .flat_map(Slice::matrices);
            matrices.any(|matrix| matrix.multiplier(self.tier, job.tokens).rounds())
        })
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
            let next = schedule.down_task(next);
            let should_stop = || Queue::should_stop(queues, worker);
            // SAFETY: `tasks` runs each task once, one at a time on each worker, and up has ended.
            unsafe { self.down(self.scratch_of(worker), &task, next, should_stop) }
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
}

/// Fills `wanted` with the set of encodings that each token's experts read.
fn mark_wanted_encodings(set: &ExpertSet, tier: Tier, schedule: &Schedule, wanted: &mut [u8]) {
    wanted.fill(0);
    for job in schedule.jobs {
        let readers = set.experts[job.expert].iter().flat_map(Slice::readers);
        let in_order = readers.filter(|matrix| matrix.form.order.is_none());
        let bits = in_order.map(|matrix| matrix.multiplier(tier, job.tokens).encoding().bit());
        let encodings = bits.fold(0, |set, bit| set | bit);
        for assignment in schedule.assignments(job) {
            wanted[assignment.token as usize] |= encodings;
        }
    }
}
