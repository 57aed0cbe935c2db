//! The one loop that multiplies, for gate and up, for down, and for dense layers.
//!
//! ```text
//! for each task that this worker takes:           some N tiles, by the tokens of one job
//!     for each matrix and K split of the task:
//!         run the kernel, into the worker's scratch
//!     run the epilogue on those N tiles            while their products are still in cache
//!     if the job has no task left: finish it
//! ```
//!
//! Where tasks share N tiles, none of them has a whole product. Each copies its partial sums to scratch that all
//! workers reach, and the job's last task adds those up and runs the epilogue. So a job needs no barrier.

use crate::base::{Result, even_runs};
use crate::format::N_TILE;
use crate::matmul::{KSplits, Multiplier, NTileProduct, Staging};
use crate::moe::schedule::{GemmPlan, JobPart, KernelRun};
use crate::moe::scratch::{WorkerScratch, WorkerSizes};
use crate::sys::{Claim, DisjointBytes, Team};
use std::ops::Range;

/// The operands and the epilogue of a grouped GEMM.
pub(super) trait Gemm: Sync + Sized {
    /// Whether [`Self::finish_job`] has anything to do.
    const FINISHES_JOBS: bool = false;

    /// One of a job's matrices, with its kernel.
    fn multiplier(&self, work: &JobPart, matrix: usize) -> Multiplier<'_>;

    /// Whether all of a job's kernels get the same encoded tokens, so that those are packed for AMX only once.
    fn shares_encoding(&self, _kernel: Multiplier) -> bool {
        true
    }

    /// Calls `visit` with a job's encoded tokens, and the index of the first. There may be several calls, if the tokens
    /// have to be encoded in `scratch`.
    ///
    /// # Safety
    /// The phase that writes the encoded tokens must have ended, and nothing may write them meanwhile.
    unsafe fn with_encoded_tokens(
        &self,
        work: &JobPart,
        kernel: Multiplier,
        scratch: (&mut [u8], &mut Staging),
        visit: impl FnMut(usize, &[&[u8]]),
    );

    /// Prefetches what the epilogue will read for some N tiles.
    fn prefetch(&self, _work: &JobPart, _n_tiles: &Range<usize>) {}

    /// Passes on the whole products of some N tiles, which are in the worker's results.
    ///
    /// # Safety
    /// The conditions of [`Self::run`] must hold, and no other call may get these N tiles of this job and part.
    unsafe fn epilogue(&self, work: &JobPart, n_tiles: &Range<usize>, scratch: &mut WorkerScratch);

    /// Runs once for each job and part.
    ///
    /// # Safety
    /// Every epilogue of the job and part must have ended, and this worker must have just run one of them.
    unsafe fn finish_job(&self, _work: &JobPart, _scratch: &mut WorkerScratch) {}

    /// Runs all tasks of a plan, as one phase.
    ///
    /// # Safety
    /// The phase that writes the encoded tokens must have ended. Nothing else may reach the encoded tokens,
    /// `shared_n_tiles` or what the epilogue writes, until this returns.
    unsafe fn run(
        &self,
        plan: &GemmPlan,
        shared_n_tiles: DisjointBytes,
        sizes: WorkerSizes,
        team: &mut Team,
    ) -> Result<()> {
        let phase = Phase {
            gemm: self,
            plan,
            shared_n_tiles,
        };
        team.run(plan.tasks, |own, claims| {
            let scratch = &mut sizes.of_worker(own);
            for claim in claims {
                // SAFETY: each unit of the plan is in one task.
                unsafe { phase.run_task(&claim, scratch) };
            }
        })
    }
}

struct Phase<'a, G> {
    gemm: &'a G,
    plan: &'a GemmPlan<'a>,
    shared_n_tiles: DisjointBytes<'a>,
}

impl<G: Gemm> Phase<'_, G> {
    /// # Safety
    /// The conditions of [`Gemm::run`] must hold, and no other task may have the claim's units.
    unsafe fn run_task(&self, claim: &Claim, scratch: &mut WorkerScratch) {
        let Self { gemm, plan, .. } = *self;
        let work = &plan.job_of(&claim.task);
        let _tiles = gemm.multiplier(work, 0).hold_tiles(work.job.tokens);
        let units = &claim.task.units;
        let own_n_tiles = work.n_tiles.start + units.start..work.n_tiles.start + units.end;
        if !plan.shares_n_tiles {
            gemm.prefetch(work, &own_n_tiles);
        }
        // SAFETY: this task alone has these units.
        unsafe { self.run_kernels(claim, work, scratch) };

        // `finish` is the one handover between tasks. It tells exactly one of a job's tasks that it is the last,
        // and makes all that the others wrote visible to that one.
        let is_last = match plan.shares_n_tiles {
            false => {
                // SAFETY: whole N tiles are in one task each.
                unsafe { gemm.epilogue(work, &own_n_tiles, scratch) };
                G::FINISHES_JOBS && plan.finish(&claim.task)
            }
            true if plan.finish(&claim.task) => {
                for run in even_runs(work.n_tiles.len(), work.most_n_tiles) {
                    let n_tiles = work.n_tiles.start + run.start..work.n_tiles.start + run.end;
                    // SAFETY: the job's other tasks have finished, and none of them has run an epilogue.
                    unsafe {
                        self.add_k_splits(work, &n_tiles, scratch);
                        gemm.epilogue(work, &n_tiles, scratch);
                    }
                }
                true
            }
            true => false,
        };
        if is_last {
            // SAFETY: this is the job's last task, and it has just run an epilogue.
            unsafe { gemm.finish_job(work, scratch) };
        }
    }

    /// Makes a task's calls of kernels. Each call prefetches the weights of the next, across tasks too.
    ///
    /// # Safety
    /// The conditions of [`Self::run_task`] must hold.
    unsafe fn run_kernels(&self, claim: &Claim, work: &JobPart, scratch: &mut WorkerScratch) {
        let Self { gemm, plan, .. } = *self;
        let first_read = |work, run: &KernelRun| {
            gemm.multiplier(work, run.matrix)
                .first_read(&run.n_tiles, &run.k_splits)
        };
        let next_task = claim.next.as_ref().unwrap_or(&claim.task);
        let next_work = &plan.job_of(next_task);
        let after_last = plan
            .runs(next_work, next_task)
            .next()
            .expect("a task has a run");
        // In `[K, N]`, gate and up share their stored rows, and one call gives the products of both.
        let up = (work.matrices == 2 && plan.product.is_inputs_first())
            .then(|| gemm.multiplier(work, 1));
        let up = up.filter(|&up| gemm.multiplier(work, 0).takes_along(up));
        let runs = plan.runs(work, &claim.task);
        let mut runs = runs
            .filter(|run| run.matrix == 0 || up.is_none())
            .peekable();
        while let Some(run) = runs.next() {
            let next = match runs.peek() {
                Some(next) => first_read(work, next),
                None => first_read(next_work, &after_last),
            };
            // SAFETY: the run has only units of this task.
            unsafe { self.run_kernel(work, &run, up, next, scratch) };
        }
    }

    /// Multiplies a run, into the worker's results and then any shared N tiles.
    ///
    /// # Safety
    /// The conditions of [`Gemm::run`] must hold, and no other task may have the run's units.
    unsafe fn run_kernel(
        &self,
        work: &JobPart,
        run: &KernelRun,
        up: Option<Multiplier>,
        next: *const u8,
        scratch: &mut WorkerScratch,
    ) {
        let kernel = self.gemm.multiplier(work, run.matrix);
        let pitch = run.n_tiles.len() * N_TILE;
        let (results, of_up) = scratch.results[run.matrix..].split_at_mut(1);
        let (products, later_k_splits) = results[0].products.split_at_mut(work.job.tokens * pitch);
        let multiply = |first: usize, encoded_tokens: &[&[u8]]| {
            let values = first * pitch..(first + encoded_tokens.len()) * pitch;
            let product = NTileProduct {
                n_tiles: run.n_tiles.clone(),
                k_splits: run.k_splits.clone(),
                encoded_tokens,
                tokens_key: self.gemm.shares_encoding(kernel).then_some(work.segment),
                next,
                out: &mut products[values.clone()],
                up: up.map(|up| (up.matrix, &mut of_up[0].products[values])),
                later_k_splits,
                scratch: scratch.kernel,
            };
            kernel.multiply_n_tiles(product, &mut scratch.tiles)
        };
        let buffers = (&mut *scratch.own_encoded, &mut scratch.staging);
        // SAFETY: the encoded tokens have been written, and `Gemm::run` rules out writers.
        unsafe {
            self.gemm
                .with_encoded_tokens(work, kernel, buffers, multiply)
        };

        if self.plan.shares_n_tiles {
            // SAFETY: each unit has shared bytes of its own.
            let shared: &mut [[f32; N_TILE]] =
                unsafe { self.shared_n_tiles.write(self.plan.shared_bytes(work, run)) };
            let products = products.as_chunks().0;
            for (n_tile, of_n_tile) in shared.chunks_exact_mut(work.job.tokens).enumerate() {
                for (token, to) in of_n_tile.iter_mut().enumerate() {
                    *to = products[token * run.n_tiles.len() + n_tile];
                }
            }
        }
    }

    /// Adds up the K splits of some shared N tiles, in their order, into the worker's results.
    ///
    /// # Safety
    /// Every task of the job and part must have finished.
    unsafe fn add_k_splits(
        &self,
        work: &JobPart,
        n_tiles: &Range<usize>,
        scratch: &mut WorkerScratch,
    ) {
        let count = self.plan.k_splits;
        let all = KSplits {
            taken: 0..count,
            count,
        };
        for matrix in 0..work.matrices {
            let sums = scratch.results[matrix].products.as_chunks_mut::<N_TILE>().0;
            for (k_split, k_splits) in all.each().enumerate() {
                let n_tiles = n_tiles.clone();
                let run = KernelRun {
                    matrix,
                    k_splits,
                    n_tiles,
                };
                // SAFETY: the tasks that wrote these bytes have finished.
                let shared: &[[f32; N_TILE]] =
                    unsafe { self.shared_n_tiles.read(self.plan.shared_bytes(work, &run)) };
                for (n_tile, of_n_tile) in shared.chunks_exact(work.job.tokens).enumerate() {
                    for (token, values) in of_n_tile.iter().enumerate() {
                        let sum = &mut sums[token * run.n_tiles.len() + n_tile];
                        *sum = match k_split {
                            0 => *values,
                            _ => std::array::from_fn(|row| sum[row] + values[row]),
                        };
                    }
                }
            }
        }
    }
}
