//! The tasks of a phase that multiplies: gate and up, or one band of down.
//!
//! A segment is one job in one part. Its units are strips or, where those are shared, each piece of
//! each matrix of each strip.

use super::grain::Grain;
use super::tables::{Counter, StageTables};
use super::{Job, Schedule};
use crate::matmul::{Pieces, strip_cost, worthwhile_strips};
use crate::moe::layout::{SliceSize, WeightSize};
use crate::moe::scratch::STRIP_BYTES;
use crate::sys::{Segment, Task, TaskPlan, atomics};
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::AcqRel};

/// What a stage multiplies.
#[derive(Clone, Debug)]
pub enum Product {
    Up,
    /// These strips of the output.
    Down(Range<usize>),
}

impl Product {
    /// Its strips in a slice, and their sizes.
    pub(super) fn of(&self, slice: &SliceSize) -> (Range<usize>, WeightSize) {
        match self {
            Self::Up => (0..slice.strips, slice.up),
            Self::Down(band) => (band.clone(), slice.down),
        }
    }
}

/// One job in one part.
pub struct Work<'a> {
    pub segment: usize,
    pub job: &'a Job,
    pub part: usize,
    /// All that the stage has for it.
    pub strips: Range<usize>,
    pub matrices: usize,
    /// The most strips whose products a worker can hold.
    pub most_strips: usize,
}

/// One call of a kernel.
#[derive(Clone)]
pub struct Run {
    pub matrix: usize,
    pub pieces: Pieces,
    pub strips: Range<usize>,
}

pub struct Stage<'a> {
    schedule: &'a Schedule<'a>,
    pub product: Product,
    pub plan: TaskPlan<'a>,
    /// A product is the sum of this many, in their order, whoever makes them.
    pub pieces: usize,
    pub shares_strips: bool,
    /// For each segment, a [`Counter`] of its units that have yet to finish.
    pending: &'a [AtomicU32],
}

impl<'a> Stage<'a> {
    pub fn new(schedule: &'a Schedule<'a>, product: Product, tables: &'a mut StageTables) -> Self {
        let Schedule {
            layout,
            jobs,
            scratch,
            ..
        } = *schedule;
        let pieces = match product {
            Product::Up => schedule.up_pieces,
            Product::Down(_) => schedule.down_pieces,
        };
        let slices = jobs.iter().flat_map(|job| &layout.experts[job.expert]);
        let sizes = slices.map(|slice| product.of(slice));
        let all_strips: usize = sizes.clone().map(|(strips, _)| strips.len()).sum();
        let fine_units: usize = sizes
            .map(|(strips, size)| strips.len() * size.matrices * pieces)
            .sum();
        let has_room = fine_units * schedule.longest_job * STRIP_BYTES <= scratch.shared_strips;
        // In `[K, N]`, a strip is one line of each stored row. So tasks are as wide as the workers allow.
        let least_units = match layout.is_inputs_first {
            true => all_strips / (2 * scratch.workers),
            false => 0,
        };
        let shares_strips = has_room
            && !layout.is_inputs_first
            && Grain::of(layout, jobs, &product, usize::MAX).is_coarse(scratch.workers);

        let count = layout.parts * jobs.len();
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
            let Some(slice) = layout.experts[job.expert].get(part) else {
                continue;
            };
            let (strips, size) = product.of(slice);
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
            segment.most_units = schedule.most_strips(job, pieces);
        }
        Self {
            schedule,
            product,
            plan: TaskPlan::new(segments, layout.parts),
            pieces,
            shares_strips,
            pending: atomics(counters.as_flattened_mut()),
        }
    }

    pub fn work(&self, task: &Task) -> Work<'a> {
        let jobs = self.schedule.jobs;
        let job = &jobs[task.segment % jobs.len()];
        let part = task.segment / jobs.len();
        let (strips, size) = self.product.of(&self.schedule.slice(job, part));
        Work {
            segment: task.segment,
            job,
            part,
            strips,
            matrices: size.matrices,
            most_strips: self.schedule.most_strips(job, self.pieces),
        }
    }

    /// A task's calls, in order of matrix and then of piece.
    pub fn runs(&self, work: &Work, task: &Task) -> impl Iterator<Item = Run> + use<> {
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
                let run = Run {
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
    pub fn shared_bytes(&self, work: &Work, run: &Run) -> Range<usize> {
        let segment_start = self.plan.start(work.segment) * self.schedule.longest_job * STRIP_BYTES;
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
