//! The tasks of one grouped GEMM: gate and up, one band of down, or the matrices of a dense call.
//!
//! A segment is one job in one part. Its units are strips or, where those are shared, each piece of
//! each matrix of each strip.

use super::costs::Costs;
use super::tables::{Counter, PlanTables};
use super::{Job, Jobs};
use crate::matmul::{CallRoom, Pieces, strip_cost, worthwhile_strips};
use crate::moe::layout::{LayerLayout, WeightSize};
use crate::moe::scratch::{STRIP_BYTES, Scratch};
use crate::sys::{Segment, Task, TaskPlan, atomics};
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::AcqRel};

/// The shapes of the matrices in a grouped GEMM.
pub enum Product<'a> {
    GateUp(&'a LayerLayout),
    /// With the strips of the output.
    Down(&'a LayerLayout, Range<usize>),
    Dense {
        /// Gives the number of strips of a matrix, and their size.
        matrix: &'a (dyn Fn(usize) -> (usize, WeightSize) + Sync),
        /// Each part has an equal share of the strips.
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

    /// The strips that an expert has in one part, and their size. `None` if it has none there.
    #[inline]
    pub(super) fn shape(&self, expert: usize, part: usize) -> Option<(Range<usize>, WeightSize)> {
        match self {
            Self::GateUp(layout) => layout.experts[expert]
                .get(part)
                .map(|it| (0..it.strips, it.up)),
            Self::Down(layout, band) => layout.experts[expert]
                .get(part)
                .map(|it| (band.clone(), it.down)),
            Self::Dense { matrix, parts } => {
                let (all, size) = matrix(expert);
                let strips = all * part / parts..all * (part + 1) / parts;
                (!strips.is_empty()).then_some((strips, size))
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

    /// The most strips whose products a worker can hold. It holds each piece apart until they are added.
    fn most_strips(&self, room: CallRoom, job: &Job, pieces: usize) -> usize {
        match self.is_inputs_first() {
            true => room.strips_that_fit(job.tokens),
            false => room.most_strips(job.tokens * pieces),
        }
    }
}

/// One job in one part.
pub struct JobPart<'a> {
    pub segment: usize,
    pub job: &'a Job,
    pub part: usize,
    /// All of its strips in this GEMM.
    pub strips: Range<usize>,
    /// 2 for gate and up, and otherwise 1.
    pub matrices: usize,
    /// The most strips whose products a worker can hold.
    pub most_strips: usize,
}

/// One call of a kernel.
#[derive(Clone)]
pub struct KernelRun {
    pub matrix: usize,
    pub pieces: Pieces,
    pub strips: Range<usize>,
}

pub struct GemmPlan<'a> {
    jobs: &'a [Job],
    longest_job: usize,
    room: CallRoom,
    pub product: Product<'a>,
    pub tasks: TaskPlan<'a>,
    /// A product is the sum of this many, in their order, whoever makes them.
    pub pieces: usize,
    /// Whether several tasks multiply one strip, and leave their partial sums for the job's last task.
    pub shares_strips: bool,
    /// For each segment, a [`Counter`] of its units that have yet to finish.
    pending: &'a [AtomicU32],
}

impl<'a> GemmPlan<'a> {
    pub fn new(
        jobs: &'a Jobs,
        product: Product<'a>,
        pieces: usize,
        scratch: &Scratch,
        tables: &'a mut PlanTables,
    ) -> Self {
        let (longest_job, jobs, room) = (jobs.longest, jobs.list(), scratch.worker.room);
        let (mut all_strips, mut fine_units) = (0, 0);
        for (strips, size) in jobs.iter().flat_map(|job| product.shapes(job.expert)) {
            all_strips += strips.len();
            fine_units += strips.len() * size.matrices * pieces;
        }
        // In `[K, N]`, a strip is one line of each stored row. So tasks are as wide as the workers allow.
        let least_units = match product.is_inputs_first() {
            true => all_strips / (2 * scratch.workers),
            false => 0,
        };
        let shares_strips = fine_units * longest_job * STRIP_BYTES <= scratch.shared_strips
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
            let Some((strips, size)) = product.shape(job.expert, part) else {
                continue;
            };
            let (per_strip, matrices_at_once) = match shares_strips {
                true => (size.matrices * pieces, 1),
                false => (1, size.matrices),
            };
            let read_together = size.strip_bytes / size.matrices * matrices_at_once;
            counter[0] = (strips.len() * per_strip) as u32;
            end += strips.len() * per_strip;
            segment.end = end;
            segment.unit_cost = strip_cost(size.strip_bytes, job.tokens).div_ceil(per_strip);
            segment.least_units =
                worthwhile_strips(read_together, size.steps, job.tokens).max(least_units);
            segment.most_units = product.most_strips(room, job, pieces);
        }
        Self {
            jobs,
            longest_job,
            room,
            tasks: TaskPlan::new(segments, product.parts()),
            product,
            pieces,
            shares_strips,
            pending: atomics(counters.as_flattened_mut()),
        }
    }

    pub fn job_of(&self, task: &Task) -> JobPart<'a> {
        let jobs = self.jobs;
        let job = &jobs[task.segment % jobs.len()];
        let part = task.segment / jobs.len();
        let (strips, size) = self
            .product
            .shape(job.expert, part)
            .expect("a task has strips");
        JobPart {
            segment: task.segment,
            job,
            part,
            strips,
            matrices: size.matrices,
            most_strips: self.product.most_strips(self.room, job, self.pieces),
        }
    }

    /// A task's calls, in order of matrix and then of piece.
    pub fn runs(&self, work: &JobPart, task: &Task) -> impl Iterator<Item = KernelRun> + use<> {
        let first_strip = work.strips.start;
        let strips = work.strips.len();
        let units = task.units.clone();
        let Self {
            pieces,
            shares_strips,
            ..
        } = *self;
        let at_once = if shares_strips { 1 } else { pieces };
        (0..work.matrices * pieces)
            .step_by(at_once)
            .filter_map(move |index| {
                let first_unit = if shares_strips { index * strips } else { 0 };
                let strip = |unit: usize| first_strip + unit.saturating_sub(first_unit).min(strips);
                let run = KernelRun {
                    matrix: index / pieces,
                    pieces: Pieces {
                        taken: index % pieces..index % pieces + at_once,
                        count: pieces,
                    },
                    strips: strip(units.start)..strip(units.end),
                };
                (!run.strips.is_empty()).then_some(run)
            })
    }

    /// The bytes of shared strips that hold the products of a run of one piece, as `[strip][token][row]`.
    pub fn shared_bytes(&self, work: &JobPart, run: &KernelRun) -> Range<usize> {
        let segment_start = self.tasks.start(work.segment) * self.longest_job * STRIP_BYTES;
        let first_unit = (run.matrix * self.pieces + run.pieces.taken.start) * work.strips.len();
        let edge = |strip: usize| {
            let unit = first_unit + strip - work.strips.start;
            segment_start + unit * work.job.tokens * STRIP_BYTES
        };
        edge(run.strips.start)..edge(run.strips.end)
    }

    /// Records that a task is done, and says whether it was the last of its segment. If so, the
    /// caller sees all that the others wrote.
    pub fn finish(&self, task: &Task) -> bool {
        let units = task.units.len() as u32;
        let counter = &self.pending[task.segment * size_of::<Counter>() / size_of::<u32>()];
        counter.fetch_sub(units, AcqRel) == units
    }
}
