//! The tasks of one grouped GEMM: gate and up, one output chunk of down, or the matrices of a dense call.
//!
//! A segment is one job in one part. Its units are N tiles or, where those are shared, each K split of
//! each matrix of each N tile.

use super::costs::Costs;
use super::tables::{Counter, PlanTables};
use super::{Job, Jobs};
use crate::matmul::{CallLimits, KSplits, n_tile_cost, worthwhile_n_tiles};
use crate::moe::layout::{LayerLayout, WeightSize};
use crate::moe::scratch::{N_TILE_BYTES, Scratch};
use crate::sys::{Segment, Task, TaskPlan, atomics};
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::AcqRel};

/// The shapes of the matrices in a grouped GEMM.
pub enum Product<'a> {
    GateUp(&'a LayerLayout),
    /// With the N tiles of the output.
    Down(&'a LayerLayout, Range<usize>),
    Dense {
        /// Gives the number of N tiles of a matrix, and their size.
        matrix: &'a (dyn Fn(usize) -> (usize, WeightSize) + Sync),
        /// Each part has an equal share of the N tiles.
        parts: usize,
    },
}

impl Product<'_> {
    fn parts(&self) -> usize {
        match self {
            Self::GateUp(layout) | Self::Down(layout, _) => layout.parts,
            Self::Dense { parts, .. } => *parts,
        }
    }

    /// Whether weights in place are stored as `[K, N]`, and are to be read in whole rows.
    pub fn is_inputs_first(&self) -> bool {
        matches!(self, Self::GateUp(layout) | Self::Down(layout, _) if layout.is_inputs_first)
    }

    /// The N tiles that an expert has in one part, and their size. `None` if it has none there.
    #[inline]
    pub(super) fn shape(&self, expert: usize, part: usize) -> Option<(Range<usize>, WeightSize)> {
        match self {
            Self::GateUp(layout) => layout.experts[expert]
                .get(part)
                .map(|it| (0..it.n_tiles, it.up)),
            Self::Down(layout, m_tile) => layout.experts[expert]
                .get(part)
                .map(|it| (m_tile.clone(), it.down)),
            Self::Dense { matrix, parts } => {
                let (all, size) = matrix(expert);
                let n_tiles = all * part / parts..all * (part + 1) / parts;
                (!n_tiles.is_empty()).then_some((n_tiles, size))
            }
        }
    }

    /// [`Self::shape`] in each part.
    pub(super) fn shapes(
        &self,
        expert: usize,
    ) -> impl Iterator<Item = (Range<usize>, WeightSize)> + Clone {
        (0..self.parts()).filter_map(move |part| self.shape(expert, part))
    }

    /// The most N tiles whose products a worker can hold. It holds each K split apart until they are added.
    fn most_n_tiles(&self, limits: CallLimits, job: &Job, k_splits: usize) -> usize {
        match self.is_inputs_first() {
            true => limits.n_tiles_that_fit(job.tokens),
            false => limits.most_n_tiles(job.tokens * k_splits),
        }
    }
}

/// One job in one part.
pub struct JobPart<'a> {
    pub segment: usize,
    pub job: &'a Job,
    pub part: usize,
    /// All of its N tiles in this GEMM.
    pub n_tiles: Range<usize>,
    /// 2 for gate and up, and otherwise 1.
    pub matrices: usize,
    /// The most N tiles whose products a worker can hold.
    pub most_n_tiles: usize,
}

/// One call of a kernel.
#[derive(Clone)]
pub struct KernelRun {
    pub matrix: usize,
    pub k_splits: KSplits,
    pub n_tiles: Range<usize>,
}

pub struct GemmPlan<'a> {
    jobs: &'a [Job],
    longest_job: usize,
    limits: CallLimits,
    pub product: Product<'a>,
    pub tasks: TaskPlan<'a>,
    /// A product is the sum of this many, in their order, whoever makes them.
    pub k_splits: usize,
    /// Whether several tasks multiply one N tile, and leave their partial sums for the job's last task.
    pub shares_n_tiles: bool,
    /// For each segment, a [`Counter`] of its units that have yet to finish.
    pending: &'a [AtomicU32],
}

impl<'a> GemmPlan<'a> {
    pub fn new(
        jobs: &'a Jobs,
        product: Product<'a>,
        k_splits: usize,
        scratch: &Scratch,
        tables: &'a mut PlanTables,
    ) -> Self {
        let (longest_job, jobs, limits) = (jobs.longest, jobs.list(), scratch.worker.limits);
        let (mut all_n_tiles, mut fine_units) = (0, 0);
        for (n_tiles, size) in jobs.iter().flat_map(|job| product.shapes(job.expert)) {
            all_n_tiles += n_tiles.len();
            fine_units += n_tiles.len() * size.matrices * k_splits;
        }
        // In `[K, N]`, an N tile is one line of each stored row. So tasks are as wide as the workers allow.
        let least_units = match product.is_inputs_first() {
            true => all_n_tiles / (2 * scratch.workers),
            false => 0,
        };
        let shares_n_tiles = fine_units * longest_job * N_TILE_BYTES <= scratch.shared_n_tiles
            && !product.is_inputs_first()
            && Costs::of(jobs, &product, usize::MAX).is_coarse(scratch.workers);

        let count = product.parts() * jobs.len();
        let segments = &mut tables.segments[..count];
        let counters = &mut tables.counters[..count];
        let mut end = 0;
        for (index, (segment, counter)) in segments.iter_mut().zip(&mut *counters).enumerate() {
            let job = &jobs[index % jobs.len()];
            let part = index / jobs.len();
            *segment = Segment {
                part,
                ..Segment::of(end)
            };
            let Some((n_tiles, size)) = product.shape(job.expert, part) else {
                continue;
            };
            let (per_n_tile, matrices_at_once) = match shares_n_tiles {
                true => (size.matrices * k_splits, 1),
                false => (1, size.matrices),
            };
            let read_together = size.n_tile_bytes / size.matrices * matrices_at_once;
            counter[0] = (n_tiles.len() * per_n_tile) as u32;
            end += n_tiles.len() * per_n_tile;
            segment.end = end;
            segment.unit_cost = n_tile_cost(size.n_tile_bytes, job.tokens).div_ceil(per_n_tile);
            segment.least_units =
                worthwhile_n_tiles(read_together, size.k_tiles, job.tokens).max(least_units);
            segment.most_units = product.most_n_tiles(limits, job, k_splits);
        }
        Self {
            jobs,
            longest_job,
            limits,
            tasks: TaskPlan::new(segments, product.parts()),
            product,
            k_splits,
            shares_n_tiles,
            pending: atomics(counters.as_flattened_mut()),
        }
    }

    pub fn job_of(&self, task: &Task) -> JobPart<'a> {
        let jobs = self.jobs;
        let job = &jobs[task.segment % jobs.len()];
        let part = task.segment / jobs.len();
        let (n_tiles, size) = self
            .product
            .shape(job.expert, part)
            .expect("a task has N tiles");
        JobPart {
            segment: task.segment,
            job,
            part,
            n_tiles,
            matrices: size.matrices,
            most_n_tiles: self.product.most_n_tiles(self.limits, job, self.k_splits),
        }
    }

    /// A task's calls, in order of matrix and then of K split.
    pub fn runs(&self, work: &JobPart, task: &Task) -> impl Iterator<Item = KernelRun> + use<> {
        let first_n_tile = work.n_tiles.start;
        let n_tiles = work.n_tiles.len();
        let units = task.units.clone();
        let Self {
            k_splits,
            shares_n_tiles,
            ..
        } = *self;
        let at_once = if shares_n_tiles { 1 } else { k_splits };
        (0..work.matrices * k_splits)
            .step_by(at_once)
            .filter_map(move |index| {
                let first_unit = if shares_n_tiles { index * n_tiles } else { 0 };
                let n_tile =
                    |unit: usize| first_n_tile + unit.saturating_sub(first_unit).min(n_tiles);
                let run = KernelRun {
                    matrix: index / k_splits,
                    k_splits: KSplits {
                        taken: index % k_splits..index % k_splits + at_once,
                        count: k_splits,
                    },
                    n_tiles: n_tile(units.start)..n_tile(units.end),
                };
                (!run.n_tiles.is_empty()).then_some(run)
            })
    }

    /// The bytes of shared N tiles that hold the products of a run of one K split, as `[n_tile][token][row]`.
    pub fn shared_bytes(&self, work: &JobPart, run: &KernelRun) -> Range<usize> {
        let segment_start = self.tasks.start(work.segment) * self.longest_job * N_TILE_BYTES;
        let first_unit =
            (run.matrix * self.k_splits + run.k_splits.taken.start) * work.n_tiles.len();
        let edge = |n_tile: usize| {
            let unit = first_unit + n_tile - work.n_tiles.start;
            segment_start + unit * work.job.tokens * N_TILE_BYTES
        };
        edge(run.n_tiles.start)..edge(run.n_tiles.end)
    }

    /// Encoded tokens that a task is done, and says whether it was the last of its segment. If so, the
    /// caller sees all that the others wrote.
    pub fn finish(&self, task: &Task) -> bool {
        let units = task.units.len() as u32;
        let counter = &self.pending[task.segment * size_of::<Counter>() / size_of::<u32>()];
        counter.fetch_sub(units, AcqRel) == units
    }
}
