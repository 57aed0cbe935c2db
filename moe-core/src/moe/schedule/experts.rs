//! The schedule of one pass through a layer of experts, and the places of its intermediate results.

use super::costs::{Costs, SHORT_JOB};
use super::{Assignment, GemmPlan, Job, JobPart, Jobs, PlanTables, Product};
use crate::base::even_runs;
use crate::matmul::{Estimate, NTileErrors, Tier};
use crate::moe::Batch;
use crate::moe::layout::{LayerLayout, SliceSize};
use crate::moe::scratch::{N_TILE_BYTES, Scratch};
use std::ops::Range;

/// In [`Schedule::places`], a choice that goes through no expert.
const NOWHERE: u32 = u32::MAX;

/// The tokens of a chunk that a pass takes.
#[derive(Clone, Copy)]
pub struct PassTokens<'a> {
    pub tier: Tier,
    /// Where in the batch the chunk starts.
    pub first: usize,
    /// For each token of the chunk, whether it takes part. The outputs of the others are kept.
    pub pending: &'a [u8],
}

pub struct Schedule<'a> {
    pub layout: &'a LayerLayout,
    scratch: &'a Scratch,
    pub jobs: Jobs<'a>,
    /// For each token and choice, the index of its assignment in [`Jobs::assignments`].
    places: &'a [u32],
    /// The number of K splits, for gate and up and then for down.
    k_splits: [usize; 2],
    /// The most N tiles of down whose outputs are held at once.
    output_chunk_n_tiles: usize,
}

/// The experts that each pending token goes through, in order of token.
fn assignments<'a>(
    layout: &'a LayerLayout,
    batch: &'a Batch,
    tokens: PassTokens<'a>,
) -> impl Iterator<Item = Assignment> {
    let slot_of = |id: i32| {
        let id = usize::try_from(id).ok()?;
        let is_masked = batch.mask.is_some_and(|mask| mask.get(id) == Some(&true));
        // Another thread may have changed an id since it was checked, if the ids are a host's memory.
        layout.slots.get(id)?.filter(|_| !is_masked)
    };
    let pending = (0..).zip(tokens.pending).filter(|(_, flag)| **flag != 0);
    pending.flat_map(move |(token, _)| {
        let in_batch = tokens.first + token as usize;
        (0..layout.choices()).filter_map(move |choice| {
            let pair = in_batch * layout.top_k + choice;
            let (expert, weight) = match choice < layout.top_k {
                true => (slot_of(batch.ids[pair])?, batch.weights[pair]),
                false => (
                    layout.shared()? as u32,
                    batch.shared_weights.map_or(1.0, |it| it[in_batch]),
                ),
            };
            let choice = choice as u32;
            Some(Assignment {
                token,
                expert,
                choice,
                weight,
            })
        })
    })
}

impl<'a> Schedule<'a> {
    /// Takes the schedule's tables off `memory`, and those of its plans too.
    pub fn new(
        layout: &'a LayerLayout,
        batch: &Batch,
        tokens: PassTokens,
        scratch: &'a Scratch,
        memory: &mut &'a mut [u8],
    ) -> (Self, PlanTables<'a>) {
        // 1. Group the tokens by expert, and note where each of a token's choices has gone.
        let (job_tables, plan_tables, places) = scratch.tables.take(memory);
        let mut jobs = Jobs::new(
            assignments(layout, batch, tokens),
            layout.experts.len(),
            job_tables,
        );
        places.fill(NOWHERE);
        for (place, one) in (0..).zip(jobs.assignments) {
            places[one.token as usize * layout.choices() + one.choice as usize] = place;
        }

        // 2. Cut down's outputs into as few equal output chunks as the scratch can hold.
        let hidden_n_tiles = layout.hidden_n_tiles();
        let output_n_tile_bytes = jobs.assignments.len().max(1) * layout.parts * N_TILE_BYTES;
        let output_chunks =
            hidden_n_tiles.div_ceil(scratch.inputs_or_outputs / output_n_tile_bytes);

        // 3. Split K, if few tokens leave too few N tiles to share. This changes the order of sums, so it comes before
        // any cut that follows the number of threads. Only a first pass has K splits, so that a token's bits do not
        // depend on which others failed. A K split of an N tile in place would be a short stretch of each row, which
        // memory is slow to give.
        let may_have_k_splits =
            tokens.tier.is_first() && jobs.longest <= 2 * SHORT_JOB && !layout.is_in_place;
        let products = |down_n_tiles| {
            [
                Product::GateUp(layout),
                Product::Down(layout, 0..down_n_tiles),
            ]
        };
        let k_splits = products(hidden_n_tiles).map(|product| match may_have_k_splits {
            true => Costs::of(jobs.list(), &product, SHORT_JOB).k_splits(),
            false => 1,
        });

        // 4. Cut long jobs, and lay their activations out one after another.
        let most_tokens = scratch
            .worker
            .most_job_tokens(tokens.tier, batch.hidden.dtype);
        jobs.fit(
            [SHORT_JOB, most_tokens],
            &products(hidden_n_tiles / output_chunks),
            scratch.workers,
        );
        let mut end = 0;
        for job in jobs.list_mut() {
            job.activations = end;
            end += job.tokens * layout.bytes_before(job.expert, layout.parts);
        }
        let output_chunk_n_tiles = hidden_n_tiles.div_ceil(output_chunks);
        (
            Self {
                layout,
                scratch,
                jobs,
                places,
                k_splits,
                output_chunk_n_tiles,
            },
            plan_tables,
        )
    }

    pub fn gate_and_up<'p>(&'p self, tables: &'p mut PlanTables) -> GemmPlan<'p> {
        GemmPlan::new(
            &self.jobs,
            Product::GateUp(self.layout),
            self.k_splits[0],
            self.scratch,
            tables,
        )
    }

    pub fn down<'p>(
        &'p self,
        output_chunk: &Range<usize>,
        tables: &'p mut PlanTables,
    ) -> GemmPlan<'p> {
        let product = Product::Down(self.layout, output_chunk.clone());
        GemmPlan::new(&self.jobs, product, self.k_splits[1], self.scratch, tables)
    }

    pub fn slice(&self, job: &Job, part: usize) -> SliceSize {
        self.layout.experts[job.expert][part]
    }

    /// The bytes of activations that hold an encoded token for each of a job's tokens, in one of its parts.
    pub fn encoded_tokens(&self, job: &Job, part: usize) -> Range<usize> {
        let start = job.activations + job.tokens * self.layout.bytes_before(job.expert, part);
        start..start + job.tokens * self.slice(job, part).encoded_bytes
    }

    /// For each of a job's tokens, the bytes of activations that some N tiles of up fill, and those
    /// for their errors.
    pub fn activations(
        &self,
        work: &JobPart,
        n_tiles: &Range<usize>,
    ) -> impl Iterator<Item = [Range<usize>; 2]> + use<> {
        let size = self.slice(work.job, work.part);
        let n_tiles = n_tiles.clone();
        let encoded_tokens = self
            .encoded_tokens(work.job, work.part)
            .step_by(size.encoded_bytes);
        encoded_tokens.map(move |encoded| {
            let within = |start: usize, bytes: usize| {
                start + n_tiles.start * bytes..start + n_tiles.end * bytes
            };
            [
                within(encoded, N_TILE_BYTES),
                within(encoded + size.errors_at(), size_of::<NTileErrors>()),
            ]
        })
    }

    /// The bytes of the estimate for an assignment in one part. A token's estimates lie together.
    pub fn estimate(&self, assignment: &Assignment, part: usize) -> Range<usize> {
        let choice = assignment.token as usize * self.layout.choices() + assignment.choice as usize;
        let index = choice * self.layout.parts + part;
        index * size_of::<Estimate>()..(index + 1) * size_of::<Estimate>()
    }

    /// The runs of down's N tiles that are multiplied and then summed, one after the other.
    pub fn output_chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        even_runs(self.layout.hidden_n_tiles(), self.output_chunk_n_tiles)
    }

    /// The bytes that all experts' outputs take in an output chunk.
    pub fn output_chunk_bytes(&self, output_chunk: &Range<usize>) -> usize {
        self.layout.parts * self.jobs.assignments.len() * output_chunk.len() * N_TILE_BYTES
    }

    /// Within an output chunk's outputs, the bytes of some N tiles for the assignment at `place`, in one part.
    fn output(
        &self,
        place: usize,
        part: usize,
        output_chunk: &Range<usize>,
        n_tiles: &Range<usize>,
    ) -> Range<usize> {
        let first_n_tile = (part * self.jobs.assignments.len() + place) * output_chunk.len();
        let edge = |n_tile: usize| (first_n_tile + n_tile - output_chunk.start) * N_TILE_BYTES;
        edge(n_tiles.start)..edge(n_tiles.end)
    }

    /// [`Self::output`] for each of a job's tokens.
    pub fn outputs_of_job(
        &self,
        work: &JobPart,
        n_tiles: &Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> {
        let places = work.job.first_assignment..work.job.first_assignment + work.job.tokens;
        places.map(|place| self.output(place, work.part, &work.n_tiles, n_tiles))
    }

    /// [`Self::output`] for each of a token's experts and parts, in the order of their sum.
    pub fn outputs_of_token(
        &self,
        token: usize,
        output_chunk: &Range<usize>,
        n_tiles: &Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> {
        let choices = self.layout.choices();
        let places = self.places[token * choices..][..choices].iter();
        places
            .filter(|&&place| place != NOWHERE)
            .flat_map(move |&place| {
                let expert = self.jobs.assignments[place as usize].expert as usize;
                let parts = 0..self.layout.experts[expert].len();
                parts.map(move |part| self.output(place as usize, part, output_chunk, n_tiles))
            })
    }
}
