//! Cuts a chunk's work into tasks, and gives each the bytes that it may write.
//!
//! The driver's `unsafe` rests on two facts, which `tests` checks: the tasks of a phase write
//! disjoint bytes, and exactly one task is told that it is the last of its kind.
//!
//! Jobs, kernels and the order of every sum follow from the batch alone. Only the size of tasks
//! follows the number of threads, and no result depends on it.

mod jobs;
mod tables;
#[cfg(test)]
mod tests;

pub(super) use jobs::{Assignment, Job};
pub(super) use tables::TableLengths;

use super::Batch;
use super::layout::{LayerLayout, SliceSize};
use super::scratch::Scratch;
use crate::format::STRIP;
use crate::matmul::{Estimate, StripErrors, strips_per_task};
use crate::sys::atomics;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::AcqRel};

/// A chunk of up to this many tokens has too few outputs to go round many threads, so its jobs are
/// shared out as well, among several partial sums.
const MOST_TOKENS_WITH_PARTIAL_SUMS: usize = 2;
const PARTIAL_SUMS: usize = 4;

/// How many partial sums each part keeps for a chunk.
fn partial_sums(tokens: usize) -> usize {
    if tokens <= MOST_TOKENS_WITH_PARTIAL_SUMS {
        PARTIAL_SUMS
    } else {
        1
    }
}

/// The most tokens times partial sums, for any chunk of up to `tokens`.
pub(super) fn most_token_sums(tokens: usize) -> usize {
    tokens.max(tokens.min(MOST_TOKENS_WITH_PARTIAL_SUMS) * PARTIAL_SUMS)
}

/// A task of the second phase: some strips of gate and up, for one job in one part.
pub(super) struct UpTask<'a> {
    pub job: &'a Job,
    pub part: usize,
    pub strips: Range<usize>,
    /// The bytes of activations with the job's records for this part.
    pub records: Range<usize>,
    pub size: SliceSize,
    /// The place of its part and job in `up_pending`.
    job_part: usize,
}

impl UpTask<'_> {
    /// The bytes of activations that this task writes for one of its job's tokens.
    pub fn output(&self, index: usize) -> Range<usize> {
        self.within_record(index, 0, STRIP * size_of::<f32>())
    }

    /// Likewise, the bytes for the errors of those activations.
    pub fn errors(&self, index: usize) -> Range<usize> {
        self.within_record(index, self.size.errors_at(), size_of::<StripErrors>())
    }

    fn within_record(&self, index: usize, offset: usize, strip_bytes: usize) -> Range<usize> {
        let start = self.records.start + index * self.size.record_bytes + offset;
        start + self.strips.start * strip_bytes..start + self.strips.end * strip_bytes
    }
}

/// A task of the third phase: some strips of down, for a run of jobs in one part.
pub(super) struct DownTask<'a> {
    pub jobs: &'a [Job],
    pub part: usize,
    /// Which of [`Schedule::sums`] it adds to.
    pub sum: usize,
    pub strips: Range<usize>,
}

pub(super) struct Schedule<'a> {
    layout: &'a LayerLayout,
    pub tokens: usize,
    assignments: &'a [Assignment],
    pub jobs: &'a [Job],
    /// For each part and then each job, the number of up tasks up to and including its own.
    up_ends: &'a [u32],
    /// For each part and then each job, its up tasks that have yet to finish.
    up_pending: &'a [AtomicU32],
    /// At the first strip of each run, the down tasks for that run that have yet to finish.
    down_pending: &'a [AtomicU32],
    strips_per_up_task: usize,
    strips_per_down_task: usize,
}

impl<'a> Schedule<'a> {
    /// Schedules those tokens of `batch` from `first_token` on that are `pending`, with tables
    /// taken off `memory`.
    pub fn new(
        layout: &'a LayerLayout,
        batch: &Batch,
        first_token: usize,
        pending: &[u8],
        scratch: &Scratch,
        memory: &mut &'a mut [u8],
    ) -> Self {
        let tables = scratch.tables.take(memory);
        let assignments = jobs::assign(layout, batch, first_token, pending, tables.assignments);
        let jobs = jobs::list(layout, assignments, tables.jobs);

        let most_tokens = jobs.iter().map(|job| job.tokens).max().unwrap_or(1);
        let slices = jobs.iter().flat_map(|job| &layout.experts[job.expert]);
        let up_strips = slices.map(|slice| slice.strips).sum();
        let strips_per_up_task = strips_per_task(up_strips, most_tokens, scratch.workers);
        let sums = layout.parts * partial_sums(pending.len());
        let down_strips = sums * layout.hidden_strips();

        let mut job_parts = 0;
        let mut up_tasks = 0;
        for part in 0..layout.parts {
            for job in jobs {
                let slice = layout.experts[job.expert].get(part);
                let own_tasks =
                    slice.map_or(0, |slice| slice.strips.div_ceil(strips_per_up_task)) as u32;
                up_tasks += own_tasks;
                tables.up_pending[job_parts] = own_tasks;
                tables.up_ends[job_parts] = up_tasks;
                job_parts += 1;
            }
        }
        tables.down_pending.fill(sums as u32);
        Self {
            layout,
            tokens: pending.len(),
            assignments,
            jobs,
            up_ends: &tables.up_ends[..job_parts],
            up_pending: atomics(tables.up_pending),
            down_pending: atomics(tables.down_pending),
            strips_per_up_task,
            strips_per_down_task: strips_per_task(down_strips, most_tokens, scratch.workers),
        }
    }

    pub fn assignments(&self, job: &Job) -> &'a [Assignment] {
        &self.assignments[job.first_assignment..][..job.tokens]
    }

    fn slice(&self, job: &Job, part: usize) -> SliceSize {
        self.layout.experts[job.expert][part]
    }

    /// The bytes of activations that hold a record for each of a job's tokens, in one of its parts.
    pub fn records(&self, job: &Job, part: usize) -> Range<usize> {
        let start = job.activations + job.tokens * self.layout.bytes_before(job.expert, part);
        start..start + job.tokens * self.slice(job, part).record_bytes
    }

    pub fn up_tasks(&self) -> usize {
        self.up_ends.last().map_or(0, |&end| end as usize)
    }

    /// They are in order of part, then of job, then of strips, which is the order of the weights.
    pub fn up_task(&self, task: usize) -> Option<UpTask<'a>> {
        let job_part = self.up_ends.partition_point(|&end| end as usize <= task);
        if job_part == self.up_ends.len() {
            return None;
        }
        let job = &self.jobs[job_part % self.jobs.len()];
        let part = job_part / self.jobs.len();
        let slice = self.slice(job, part);
        let first_task = self.up_ends[..job_part]
            .last()
            .map_or(0, |&end| end as usize);
        let first_strip = (task - first_task) * self.strips_per_up_task;
        Some(UpTask {
            job,
            part,
            strips: first_strip..slice.strips.min(first_strip + self.strips_per_up_task),
            records: self.records(job, part),
            size: slice,
            job_part,
        })
    }

    /// Records that a task is done, and says whether it was the last of its job and part. If so,
    /// the caller sees all that the others wrote.
    pub fn finish_up(&self, task: &UpTask) -> bool {
        self.up_pending[task.job_part].fetch_sub(1, AcqRel) == 1
    }

    /// The bytes of the estimate for an assignment in one part. A token's estimates lie together.
    pub fn estimate(&self, assignment: &Assignment, part: usize) -> Range<usize> {
        let choice = assignment.token as usize * self.layout.choices() + assignment.choice as usize;
        let index = choice * self.layout.parts + part;
        index * size_of::<Estimate>()..(index + 1) * size_of::<Estimate>()
    }

    /// How many partial sums there are, in all parts.
    pub fn sums(&self) -> usize {
        self.layout.parts * partial_sums(self.tokens)
    }

    fn down_tasks_per_sum(&self) -> usize {
        self.layout
            .hidden_strips()
            .div_ceil(self.strips_per_down_task)
    }

    pub fn down_tasks(&self) -> usize {
        self.sums() * self.down_tasks_per_sum()
    }

    /// They are in order of part, then of partial sum, then of strips.
    pub fn down_task(&self, task: usize) -> Option<DownTask<'a>> {
        let sum = task / self.down_tasks_per_sum();
        if sum >= self.sums() {
            return None;
        }
        let first_strip = task % self.down_tasks_per_sum() * self.strips_per_down_task;
        let per_part = partial_sums(self.tokens);
        let share = sum % per_part;
        let first_job = |share: usize| self.jobs.len() * share / per_part;
        Some(DownTask {
            jobs: &self.jobs[first_job(share)..first_job(share + 1)],
            part: sum / per_part,
            sum,
            strips: first_strip
                ..self
                    .layout
                    .hidden_strips()
                    .min(first_strip + self.strips_per_down_task),
        })
    }

    /// The bytes of one partial sum for a down task's strips, as `[token][column]` in f32.
    pub fn sum_block(&self, sum: usize, strips: &Range<usize>) -> Range<usize> {
        let strip_bytes = self.tokens * STRIP * size_of::<f32>();
        let edge = |strip: usize| (sum * self.layout.hidden_strips() + strip) * strip_bytes;
        edge(strips.start)..edge(strips.end)
    }

    /// The values of the output for one token and a down task's strips.
    pub fn output(&self, token: usize, strips: &Range<usize>) -> Range<usize> {
        let hidden = self.layout.hidden;
        let edge = |strip: usize| token * hidden + hidden.min(strip * STRIP);
        edge(strips.start)..edge(strips.end)
    }

    /// As [`Self::finish_up`], for the last task with these strips.
    pub fn finish_down(&self, task: &DownTask) -> bool {
        self.down_pending[task.strips.start].fetch_sub(1, AcqRel) == 1
    }
}
