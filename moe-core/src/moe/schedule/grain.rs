//! How finely a phase must be cut for all workers to end together.
//!
//! The usual unit is a strip, by a job's tokens. Where that leaves a worker too few, long jobs are
//! cut shorter. Short ones would only read their weights again, so instead their strips are
//! *shared*: each matrix of a strip is a unit, or even each *piece* of its depth.

use super::{Job, Product};
use crate::matmul::{UNITS_PER_WORKER, strip_cost};
use crate::moe::layout::LayerLayout;

/// Jobs of up to this many tokens are not cut further.
pub(super) const SHORT_JOB: usize = 32;
pub const MOST_PIECES: usize = 8;
/// Pieces change the order of sums, so they are planned for this many workers, whatever there are.
const PLANNED_WORKERS: usize = 128;
/// With less than the work of one token on this many bytes, a worker mostly waits at barriers.
const WORTHWHILE_BYTES: usize = 256 << 10;
/// A piece has at least so many steps.
const LEAST_STEPS: usize = 4;

/// The costs of a phase's strips.
pub(super) struct Grain {
    total: f64,
    /// Of a strip of all matrices, and of one.
    costliest: f64,
    costliest_matrix: f64,
    least_steps: usize,
}

impl Grain {
    /// As if no job had more than `most_tokens`.
    pub fn of(layout: &LayerLayout, jobs: &[Job], product: &Product, most_tokens: usize) -> Self {
        let mut grain = Self {
            total: 0.0,
            costliest: 0.0,
            costliest_matrix: 0.0,
            least_steps: usize::MAX,
        };
        for job in jobs {
            for slice in &layout.experts[job.expert] {
                let (strips, size) = product.of(slice);
                let cost = strip_cost(size.strip_bytes, job.tokens.min(most_tokens)) as f64;
                grain.total +=
                    strips.len() as f64 * strip_cost(size.strip_bytes, job.tokens) as f64;
                grain.costliest = grain.costliest.max(cost);
                grain.costliest_matrix = grain.costliest_matrix.max(cost / size.matrices as f64);
                grain.least_steps = grain.least_steps.min(size.steps);
            }
        }
        grain
    }

    /// The most that a unit may cost.
    fn unit(&self, workers: usize) -> f64 {
        let share = self.total / workers as f64;
        share.max(strip_cost(WORTHWHILE_BYTES, 1) as f64) / UNITS_PER_WORKER as f64
    }

    /// Whether whole strips leave `workers` too uneven.
    pub fn is_coarse(&self, workers: usize) -> bool {
        workers > 1 && self.costliest > self.unit(workers)
    }

    /// Into how many pieces each matrix's depth is cut. It is a power of two.
    pub fn pieces(&self) -> usize {
        let wanted = (self.costliest_matrix / self.unit(PLANNED_WORKERS)).ceil() as usize;
        let most = (self.least_steps / LEAST_STEPS).clamp(1, MOST_PIECES);
        wanted.next_power_of_two().min(1 << most.ilog2())
    }
}
