//! How finely a phase must be cut for all workers to end together.
//!
//! The usual unit is an N tile, by a job's tokens. Where that leaves a worker too few, long jobs are cut shorter. Short
//! ones would only read their weights again, so instead their N tiles are *shared*: each matrix of an N tile is a unit,
//! or even each K split of that.

use super::{Job, Product};
use crate::matmul::{UNITS_PER_WORKER, n_tile_cost, worthwhile_n_tiles};

/// Jobs of up to this many tokens are not cut further.
pub(super) const SHORT_JOB: usize = 32;
pub const MOST_K_SPLITS: usize = 12;
/// K splits change the order of sums, so they are planned for this many workers, whatever there are.
const PLANNED_WORKERS: usize = 128;
/// With less than the work of one token on this many bytes, a worker mostly waits at barriers.
const WORTHWHILE_BYTES: usize = 256 << 10;
/// A K split has at least so many K tiles.
const LEAST_K_TILES: usize = 4;

/// The costs of a phase's N tiles.
pub(super) struct Costs {
    total: f64,
    /// The greatest cost of an N tile of gate and up together, or of down.
    costliest: f64,
    /// The greatest cost of an N tile of one matrix.
    costliest_matrix: f64,
    least_k_tiles: usize,
    /// The most bytes that any job has in activations, over those in its weights.
    activation_share: f64,
}

impl Costs {
    /// The greatest costs are counted as if no job had more than `most_tokens`.
    pub fn of(jobs: &[Job], product: &Product, most_tokens: usize) -> Self {
        let mut costs = Self {
            total: 0.0,
            costliest: 0.0,
            costliest_matrix: 0.0,
            least_k_tiles: usize::MAX,
            activation_share: 0.0,
        };
        for job in jobs {
            for (n_tiles, size) in product.shapes(job.expert) {
                let cost = n_tile_cost(size.n_tile_bytes, job.tokens.min(most_tokens)) as f64;
                costs.total +=
                    n_tiles.len() as f64 * n_tile_cost(size.n_tile_bytes, job.tokens) as f64;
                costs.costliest = costs.costliest.max(cost);
                costs.costliest_matrix = costs.costliest_matrix.max(cost / size.matrices as f64);
                let worthwhile = worthwhile_n_tiles(size.n_tile_bytes, size.k_tiles, job.tokens);
                costs.activation_share = costs
                    .activation_share
                    .max(worthwhile as f64 / n_tiles.len() as f64);
                costs.least_k_tiles = costs.least_k_tiles.min(size.k_tiles);
            }
        }
        costs
    }

    /// The most that a unit may cost.
    fn unit(&self, workers: usize) -> f64 {
        let share = self.total / workers as f64;
        share.max(n_tile_cost(WORTHWHILE_BYTES, 1) as f64) / UNITS_PER_WORKER as f64
    }

    /// Whether whole N tiles leave `workers` too uneven.
    pub fn is_coarse(&self, workers: usize) -> bool {
        workers > 1 && self.costliest > self.unit(workers)
    }

    /// Whether `workers` would each take so few N tiles of a job that they read more of its activations
    /// than of its weights.
    pub fn is_narrow(&self, jobs: usize, workers: usize) -> bool {
        // A job is read by each worker that has some of it, and once more as tasks shrink.
        let reads = 2.0 + workers as f64 / jobs as f64;
        workers > 1 && 2 * workers > jobs && reads * self.activation_share > 1.0
    }

    /// The number of K splits of each matrix. They are equal where a few more allow it.
    pub fn k_splits(&self) -> usize {
        let wanted = ((self.costliest_matrix / self.unit(PLANNED_WORKERS)).ceil() as usize).max(1);
        let most = (self.least_k_tiles / LEAST_K_TILES).clamp(1, MOST_K_SPLITS);
        let are_equal = |k_splits: &usize| self.least_k_tiles.is_multiple_of(2 * k_splits);
        let mut counts = wanted..=most.min(2 * wanted - 1);
        counts.find(are_equal).unwrap_or(wanted.min(most))
    }
}
