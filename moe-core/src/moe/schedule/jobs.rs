//! Groups a chunk's tokens by expert, and cuts each group into jobs. To a dense call, each of its matrices is
//! an expert.

use super::Product;
use super::costs::Costs;
use super::tables::JobTables;
use crate::base::even_runs;
use bytemuck::{Pod, Zeroable};

/// One round of the radix sort takes this many bits of an expert's number, which is all for most models.
const DIGIT_BITS: usize = 10;

/// One token in one expert.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Assignment {
    /// Counted from the start of the chunk.
    pub token: u32,
    /// The index of the expert among those that are loaded, or of the matrix in a dense call.
    pub expert: u32,
    /// The index of the expert among the token's own. The shared expert comes last.
    pub choice: u32,
    pub weight: f32,
}

/// Some assignments that go through one expert together.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Job {
    pub expert: usize,
    pub(super) first_assignment: usize,
    pub tokens: usize,
    /// The tokens in all jobs of the expert. This count chooses the kernels, so they do not depend on the cut.
    pub expert_tokens: usize,
    /// The byte at which the job's activations start: for each part, an encoded token for each token.
    pub(super) activations: usize,
}

/// The jobs of a pass, in order of expert.
pub struct Jobs<'a> {
    /// The assignments in order of expert, and then of token.
    pub assignments: &'a [Assignment],
    /// Only the first `count` are jobs.
    table: &'a mut [Job],
    count: usize,
    /// The most tokens in any job.
    pub longest: usize,
}

impl<'a> Jobs<'a> {
    /// Makes one job for each expert that has an assignment. Experts are numbered below `experts`.
    pub fn new(
        assignments: impl Iterator<Item = Assignment>,
        experts: usize,
        tables: JobTables<'a>,
    ) -> Self {
        let mut count = 0;
        assignments.for_each(|one| {
            tables.unsorted[count] = one;
            count += 1;
        });
        let mut jobs = Self {
            assignments: sort(experts, &mut tables.unsorted[..count], tables.assignments),
            table: tables.jobs,
            count: 0,
            longest: 0,
        };
        jobs.cut(usize::MAX);
        jobs
    }

    pub fn list(&self) -> &[Job] {
        &self.table[..self.count]
    }

    pub(super) fn list_mut(&mut self) -> &mut [Job] {
        &mut self.table[..self.count]
    }

    pub fn assignments_of(&self, job: &Job) -> &'a [Assignment] {
        &self.assignments[job.first_assignment..][..job.tokens]
    }

    /// Cuts the jobs to `most_tokens`, which a worker's scratch can hold. Then it cuts them further, to about
    /// `short`, while the tasks of any of the `products` would not keep all `workers` busy to the end.
    ///
    /// Each job reads its expert's weights anew, so jobs are left as long as they can be.
    pub fn fit(&mut self, [short, most_tokens]: [usize; 2], products: &[Product], workers: usize) {
        if self.longest > most_tokens {
            self.cut(most_tokens);
        }
        let needs_shorter = |jobs: &[Job], product: &Product| {
            let costs = Costs::of(jobs, product, usize::MAX);
            costs.is_coarse(workers) || costs.is_narrow(jobs.len(), workers)
        };
        while self.longest > short && products.iter().any(|it| needs_shorter(self.list(), it)) {
            // Halving could pass the longest length that will do, and cost up to twice the reads of weights.
            self.cut(self.longest * 3 / 4);
        }
    }

    /// Cuts each expert's assignments evenly, into jobs of at most `most_tokens`.
    fn cut(&mut self, most_tokens: usize) {
        (self.count, self.longest) = (0, 0);
        let mut first_assignment = 0;
        for same_expert in self.assignments.chunk_by(|a, b| a.expert == b.expert) {
            for run in even_runs(same_expert.len(), most_tokens) {
                self.table[self.count] = Job {
                    expert: same_expert[0].expert as usize,
                    first_assignment,
                    tokens: run.len(),
                    expert_tokens: same_expert.len(),
                    activations: 0,
                };
                self.count += 1;
                self.longest = self.longest.max(run.len());
                first_assignment += run.len();
            }
        }
    }
}

/// Puts assignments in order of expert, and otherwise keeps their order. A radix sort is used
/// because it is quicker than comparing, and the other threads wait for it.
pub(super) fn sort<'a>(
    experts: usize,
    mut from: &'a mut [Assignment],
    buffer: &'a mut [Assignment],
) -> &'a [Assignment] {
    let mut to = &mut buffer[..from.len()];
    for shift in (0..=experts.max(1).ilog2() as usize).step_by(DIGIT_BITS) {
        let digit = |one: &Assignment| (one.expert as usize >> shift) % (1 << DIGIT_BITS);
        let mut places = [0u32; 1 << DIGIT_BITS];
        from.iter().for_each(|one| places[digit(one)] += 1);
        let mut total = 0;
        for place in places.iter_mut().take(experts) {
            total += std::mem::replace(place, total);
        }
        for one in &*from {
            let place = &mut places[digit(one)];
            to[*place as usize] = *one;
            *place += 1;
        }
        std::mem::swap(&mut from, &mut to);
    }
    from
}
