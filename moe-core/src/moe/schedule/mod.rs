//! Cuts a chunk's work into tasks, and gives each the bytes that it may write.
//!
//! The driver's `unsafe` rests on two facts, which `tests` checks: the tasks of a phase write
//! disjoint bytes, and exactly one task of a job and part is told that it is the last.
//!
//! Kernels and the order of every sum follow from the batch alone. Only the size of jobs and tasks
//! follows the number of threads, and no result depends on it.

#[cfg(test)]
mod balance;
mod grain;
mod jobs;
mod stage;
mod tables;
#[cfg(test)]
mod tests;

pub(super) use grain::MOST_PIECES;
pub(super) use jobs::{Assignment, Job};
pub(super) use stage::{Product, Run, Stage, Work};
pub(super) use tables::{StageTables, TableLengths};

use super::Batch;
use super::layout::{LayerLayout, SliceSize};
use super::scratch::{STRIP_BYTES, Scratch};
use crate::base::{Dtype, even_runs};
use crate::matmul::{Estimate, StripErrors, Tier, TileRoom};
use grain::{Grain, SHORT_JOB};
use std::ops::Range;

/// In [`Schedule::places`], a choice that goes through no expert.
const NOWHERE: u32 = u32::MAX;

/// The tokens of a chunk that a pass takes.
#[derive(Clone, Copy)]
pub(super) struct PassTokens<'a> {
    pub tier: Tier,
    /// Where in the batch the chunk starts.
    pub first: usize,
    /// For each token of the chunk, whether it takes part. The outputs of the others are kept.
    pub pending: &'a [u8],
}

pub(super) struct Schedule<'a> {
    layout: &'a LayerLayout,
    scratch: &'a Scratch,
    assignments: &'a [Assignment],
    /// For each token and choice, its place in `assignments`.
    places: &'a [u32],
    pub jobs: &'a [Job],
    longest_job: usize,
    up_pieces: usize,
    down_pieces: usize,
    /// The most strips of down whose outputs are held at once.
    band_strips: usize,
}

impl<'a> Schedule<'a> {
    /// Takes its tables off `memory`, and those of its stages too.
    pub fn new(
        layout: &'a LayerLayout,
        batch: &Batch,
        tokens: PassTokens,
        scratch: &'a Scratch,
        memory: &mut &'a mut [u8],
    ) -> (Self, StageTables<'a>) {
        let (tables, stage_tables) = scratch.tables.take(memory);
        let unsorted = jobs::assign(layout, batch, tokens.first, tokens.pending, tables.unsorted);
        let assignments = jobs::sort(layout.experts.len(), unsorted, tables.assignments);
        tables.places.fill(NOWHERE);
        for (place, one) in (0..).zip(assignments) {
            tables.places[one.token as usize * layout.choices() + one.choice as usize] = place;
        }
        let hidden_strips = layout.hidden_strips();
        let output_strip_bytes = assignments.len().max(1) * layout.parts * STRIP_BYTES;
        let bands = hidden_strips.div_ceil(scratch.inputs_or_outputs / output_strip_bytes);
        let band_strips = hidden_strips.div_ceil(bands);

        let by_expert = jobs::list(layout, assignments, usize::MAX, tables.jobs);
        let mut longest_job = longest(by_expert);
        // Only a first pass has pieces, so that a token's bits do not depend on which others failed.
        // A piece of a strip in place would be a short stretch of each row, which memory is slow to give.
        let may_have_pieces =
            tokens.tier.is_first() && longest_job <= 2 * SHORT_JOB && !layout.is_in_place;
        let pieces = |product: Product| match may_have_pieces {
            true => Grain::of(layout, by_expert, &product, SHORT_JOB).pieces(),
            false => 1,
        };
        let up_pieces = pieces(Product::Up);
        let down_pieces = pieces(Product::Down(0..hidden_strips));

        let mut count = by_expert.len();
        let has_room_for = most_job_tokens(layout, scratch, tokens.tier, batch.hidden.dtype);
        let is_coarse = |jobs: &[Job]| {
            let is_coarse = |product| {
                let grain = Grain::of(layout, jobs, &product, usize::MAX);
                grain.is_coarse(scratch.workers) || grain.is_narrow(jobs.len(), scratch.workers)
            };
            is_coarse(Product::Up) || is_coarse(Product::Down(0..hidden_strips / bands))
        };
        while longest_job > has_room_for
            || (longest_job > SHORT_JOB && is_coarse(&tables.jobs[..count]))
        {
            let most_tokens = match longest_job > has_room_for {
                true => has_room_for,
                false => longest_job * 3 / 4,
            };
            let jobs = jobs::list(layout, assignments, most_tokens, tables.jobs);
            count = jobs.len();
            longest_job = longest(jobs);
        }
        let schedule = Self {
            layout,
            scratch,
            assignments,
            places: tables.places,
            jobs: &tables.jobs[..count],
            longest_job,
            up_pieces,
            down_pieces,
            band_strips,
        };
        (schedule, stage_tables)
    }

    pub fn assignments(&self, job: &Job) -> &'a [Assignment] {
        &self.assignments[job.first_assignment..][..job.tokens]
    }

    pub fn slice(&self, job: &Job, part: usize) -> SliceSize {
        self.layout.experts[job.expert][part]
    }

    /// A worker's room holds each piece apart until they are added.
    fn most_strips(&self, job: &Job, pieces: usize) -> usize {
        let room = self.scratch.worker.room;
        match self.layout.is_inputs_first {
            true => room.strips_that_fit(job.tokens),
            false => room.most_strips(job.tokens * pieces),
        }
    }

    /// The bytes of activations that hold a record for each of a job's tokens, in one of its parts.
    pub fn records(&self, job: &Job, part: usize) -> Range<usize> {
        let start = job.activations + job.tokens * self.layout.bytes_before(job.expert, part);
        start..start + job.tokens * self.slice(job, part).record_bytes
    }

    /// For each of a job's tokens, the bytes of activations that some strips of up fill, and those
    /// for their errors.
    pub fn activations(
        &self,
        work: &Work,
        strips: &Range<usize>,
    ) -> impl Iterator<Item = [Range<usize>; 2]> + use<> {
        let size = self.slice(work.job, work.part);
        let strips = strips.clone();
        let records = self.records(work.job, work.part).step_by(size.record_bytes);
        records.map(move |record| {
            let within = |start: usize, bytes: usize| {
                start + strips.start * bytes..start + strips.end * bytes
            };
            [
                within(record, STRIP_BYTES),
                within(record + size.errors_at(), size_of::<StripErrors>()),
            ]
        })
    }

    /// The bytes of the estimate for an assignment in one part. A token's estimates lie together.
    pub fn estimate(&self, assignment: &Assignment, part: usize) -> Range<usize> {
        let choice = assignment.token as usize * self.layout.choices() + assignment.choice as usize;
        let index = choice * self.layout.parts + part;
        index * size_of::<Estimate>()..(index + 1) * size_of::<Estimate>()
    }

    /// The runs of down's strips that are multiplied and then summed, one after the other.
    pub fn bands(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        even_runs(self.layout.hidden_strips(), self.band_strips)
    }

    /// The bytes that all experts' outputs take in a band.
    pub fn band_bytes(&self, band: &Range<usize>) -> usize {
        self.layout.parts * self.assignments.len() * band.len() * STRIP_BYTES
    }

    /// Of those, the bytes of some strips for the assignment at `place`, in one part.
    fn output(
        &self,
        place: usize,
        part: usize,
        band: &Range<usize>,
        strips: &Range<usize>,
    ) -> Range<usize> {
        let first_strip = (part * self.assignments.len() + place) * band.len();
        let edge = |strip: usize| (first_strip + strip - band.start) * STRIP_BYTES;
        edge(strips.start)..edge(strips.end)
    }

    /// [`Self::output`] for each of a job's tokens.
    pub fn outputs_of_job(
        &self,
        work: &Work,
        strips: &Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> {
        let places = work.job.first_assignment..work.job.first_assignment + work.job.tokens;
        places.map(|place| self.output(place, work.part, &work.strips, strips))
    }

    /// [`Self::output`] for each of a token's experts and parts, in the order of their sum.
    pub fn outputs_of_token(
        &self,
        token: usize,
        band: &Range<usize>,
        strips: &Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> {
        let choices = self.layout.choices();
        let places = self.places[token * choices..][..choices].iter();
        places
            .filter(|&&place| place != NOWHERE)
            .flat_map(move |&place| {
                let expert = self.assignments[place as usize].expert as usize;
                let parts = 0..self.layout.experts[expert].len();
                parts.map(move |part| self.output(place as usize, part, band, strips))
            })
    }
}

fn longest(jobs: &[Job]) -> usize {
    jobs.iter().map(|job| job.tokens).max().unwrap_or(0)
}

/// The most tokens in a job that a worker has room for.
fn most_job_tokens(layout: &LayerLayout, scratch: &Scratch, tier: Tier, dtype: Dtype) -> usize {
    // A job's tokens would be lined up for every call if they did not all fit.
    let band_bytes = TileRoom::band_bytes(layout.most_steps, dtype == Dtype::BF16);
    let uses_tiles = layout.has_tiles && tier.is_first();
    scratch
        .worker
        .room
        .most_tokens(uses_tiles.then(|| scratch.worker.tiles / band_bytes))
}
