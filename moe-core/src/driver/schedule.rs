//! Groups a chunk's tokens by expert, and cuts the work into tasks.
//!
//! Jobs, kernels and the order of every sum follow from the batch alone. Only the size of tasks follows the number of
//! threads, and no result depends on it.

use super::blueprint::{Blueprint, Slice};
use super::scratch::{Scratch, lanes, take};
use super::shared::atomics;
use crate::Batch;
use crate::kernel::{MOST_TOKENS, even_runs, most_strips};
use crate::pack::layout::STRIP;
use bytemuck::{Pod, Zeroable};
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::AcqRel};

/// Tasks are made small enough for each worker to have about this many.
const TASKS_PER_WORKER: usize = 6;

/// One token in one expert.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Row {
    pub token: u32,
    pub weight: f32,
}

/// Some rows that go through one expert together.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Job {
    expert: usize,
    first: usize,
    pub tokens: usize,
    /// Where its activations start: for each part, a record for each token.
    activations: usize,
}

/// A task of the first round: some strips of gate and up, for one job in one part.
pub(super) struct UpTask<'a> {
    pub job: &'a Job,
    pub part: usize,
    pub slice: &'a Slice,
    pub strips: Range<usize>,
    counter: usize,
}

/// A task of the second round: some strips of down, for a run of jobs in one part.
pub(super) struct DownTask<'a> {
    pub jobs: &'a [Job],
    pub part: usize,
    /// Which of the separate sums it adds to.
    pub sum: usize,
    pub strips: Range<usize>,
}

pub(super) struct Schedule<'a> {
    blueprint: &'a Blueprint,
    pub tokens: usize,
    rows: &'a [Row],
    jobs: &'a [Job],
    /// For each part and job, the number of first-round tasks up to and including its own.
    ends: &'a [u32],
    /// Tasks still to finish: for each part and job, then for each block of down's strips.
    pending: &'a [AtomicU32],
    /// For each token, a bit for each encoding that it is wanted in.
    pub encodings: &'a [u8],
    up_strips: usize,
    down_strips: usize,
}

impl<'a> Schedule<'a> {
    /// Schedules the `tokens` of `batch`, with tables taken from `memory`.
    pub fn new(
        blueprint: &'a Blueprint,
        batch: &Batch,
        tokens: Range<usize>,
        scratch: &Scratch,
        memory: &mut &'a mut [u8],
    ) -> Self {
        let [rows, jobs, ends, pending, encodings] = scratch.tables;
        let (rows, jobs) = group(
            blueprint,
            batch,
            tokens.clone(),
            take(memory, rows),
            take(memory, jobs),
        );
        let ends = take::<u32>(memory, ends);
        let pending = take::<u32>(memory, pending);
        let encodings = take::<u8>(memory, encodings);
        let (parts, tokens, mut up_total) = (blueprint.plan.parts, tokens.len(), 0);
        encodings.fill(0);
        for job in jobs {
            let slices = &blueprint.experts[job.expert].slices;
            up_total += slices.iter().map(Slice::strips).sum::<usize>();
            let readers = slices
                .iter()
                .flat_map(Slice::readers)
                .filter(|matrix| matrix.order.is_none());
            let wanted = readers.fold(0, |wanted, matrix| {
                wanted | 1 << matrix.kernel(job.tokens).encoding() as u8
            });
            rows[job.first..][..job.tokens]
                .iter()
                .for_each(|row| encodings[row.token as usize] |= wanted);
        }
        let most = most_strips(jobs.iter().map(|job| job.tokens).max().unwrap_or(1));
        let size = |strips: usize| (strips / (TASKS_PER_WORKER * scratch.workers)).clamp(1, most);
        let hidden_strips = blueprint.plan.config.hidden.div_ceil(STRIP);
        let sums = parts * lanes(tokens);
        let up_strips = size(up_total);
        let down_strips = size(hidden_strips * sums);
        let mut total = 0;
        for index in 0..parts * jobs.len() {
            let slice = blueprint.experts[jobs[index % jobs.len()].expert]
                .slices
                .get(index / jobs.len());
            pending[index] = slice.map_or(0, |slice| slice.strips().div_ceil(up_strips)) as u32;
            total += pending[index];
            ends[index] = total;
        }
        let ends = &ends[..parts * jobs.len()];
        pending[ends.len()..][..hidden_strips].fill(sums as u32);
        Self {
            blueprint,
            tokens,
            rows,
            jobs,
            ends,
            pending: atomics(pending),
            encodings,
            up_strips,
            down_strips,
        }
    }

    pub fn rows(&self, job: &Job) -> &'a [Row] {
        &self.rows[job.first..][..job.tokens]
    }

    pub fn slice(&self, job: &Job, part: usize) -> Option<&'a Slice> {
        self.blueprint.experts[job.expert].slices.get(part)
    }

    /// Where the first of a job's records of activations is, for one part.
    pub fn activations(&self, job: &Job, part: usize) -> usize {
        job.activations + job.tokens * self.blueprint.experts[job.expert].bytes_before(part)
    }

    /// Whether a job's weights multiply its input rather than its output.
    pub fn weighs_input(&self, job: &Job) -> bool {
        self.blueprint.plan.config.weight_on_input
            && !(self.blueprint.shared && job.expert + 1 == self.blueprint.experts.len())
    }

    pub fn up_tasks(&self) -> usize {
        self.ends.last().map_or(0, |&end| end as usize)
    }

    pub fn up_task(&self, task: usize) -> Option<UpTask<'a>> {
        let counter = self.ends.partition_point(|&end| end as usize <= task);
        let after = *self.ends.get(counter)? as usize - task;
        let job = &self.jobs[counter % self.jobs.len()];
        let part = counter / self.jobs.len();
        let slice = self.slice(job, part)?;
        let first = (slice.strips().div_ceil(self.up_strips) - after) * self.up_strips;
        Some(UpTask {
            job,
            part,
            slice,
            strips: first..slice.strips().min(first + self.up_strips),
            counter,
        })
    }

    /// Records that a task is done, and says whether it was the last of its job and part.
    pub fn finish_up(&self, task: &UpTask) -> bool {
        self.pending[task.counter].fetch_sub(1, AcqRel) == 1
    }

    /// How many separate sums there are.
    pub fn sums(&self) -> usize {
        self.blueprint.plan.parts * lanes(self.tokens)
    }

    fn hidden_strips(&self) -> usize {
        self.blueprint.plan.config.hidden.div_ceil(STRIP)
    }

    pub fn down_tasks(&self) -> usize {
        self.sums() * self.hidden_strips().div_ceil(self.down_strips)
    }

    pub fn down_task(&self, task: usize) -> Option<DownTask<'a>> {
        let blocks = self.hidden_strips().div_ceil(self.down_strips);
        let lanes = lanes(self.tokens);
        let sum = Some(task / blocks).filter(|&sum| sum < self.sums())?;
        let first = task % blocks * self.down_strips;
        let edge = |lane: usize| self.jobs.len() * lane / lanes;
        let jobs = &self.jobs[edge(sum % lanes)..edge(sum % lanes + 1)];
        let strips = first..self.hidden_strips().min(first + self.down_strips);
        Some(DownTask {
            jobs,
            part: sum / lanes,
            sum,
            strips,
        })
    }

    /// Records that a task is done, and says whether it was the last for its strips.
    pub fn finish_down(&self, task: &DownTask) -> bool {
        self.pending[self.ends.len() + task.strips.start].fetch_sub(1, AcqRel) == 1
    }
}

/// Sorts the live (token, expert) pairs by expert into `keys`, turns them into rows in place, and lists the jobs.
fn group<'a>(
    blueprint: &Blueprint,
    batch: &Batch,
    tokens: Range<usize>,
    keys: &'a mut [u64],
    jobs: &'a mut [Job],
) -> (&'a [Row], &'a [Job]) {
    let (top_k, mut live) = (blueprint.plan.config.top_k, 0);
    let pairs = tokens.start * top_k..tokens.end * top_k;
    for (pair, &id) in batch.ids[pairs.clone()].iter().enumerate() {
        let id = usize::try_from(id)
            .ok()
            .filter(|&id| batch.mask.is_none_or(|mask| mask.get(id) != Some(&true)));
        if let Some(slot) = id.and_then(|id| *blueprint.slots.get(id)?) {
            keys[live] = u64::from(slot) << 32 | pair as u64;
            live += 1;
        }
    }
    keys[..live].sort_unstable();
    let shared = if blueprint.shared { tokens.len() } else { 0 };
    let keys = &mut keys[..live + shared];
    (0..shared).for_each(|token| {
        keys[live + token] = ((blueprint.experts.len() - 1) << 32 | token) as u64
    });
    let (mut first, mut count, mut activations) = (0, 0, 0);
    for same in keys.chunk_by(|a, b| a >> 32 == b >> 32) {
        let expert = (same[0] >> 32) as usize;
        for run in even_runs(same.len(), MOST_TOKENS) {
            jobs[count] = Job {
                expert,
                first,
                tokens: run.len(),
                activations,
            };
            activations += run.len() * blueprint.experts[expert].bytes_before(blueprint.plan.parts);
            (first, count) = (first + run.len(), count + 1);
        }
    }
    for (index, key) in keys.iter_mut().enumerate() {
        let at = *key as u32 as usize;
        *key = bytemuck::cast(match index < live {
            true => Row {
                token: (at / top_k) as u32,
                weight: batch.weights[pairs.start + at],
            },
            false => Row {
                token: at as u32,
                weight: batch
                    .shared_weights
                    .map_or(1.0, |weights| weights[tokens.start + at]),
            },
        });
    }
    (bytemuck::cast_slice(keys), &jobs[..count])
}
