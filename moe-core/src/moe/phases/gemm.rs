//! The one loop that multiplies, for gate and up, for down, and for dense layers.
//!
//! ```text
//! for each task that this worker takes:           some strips, by the tokens of one job
//!     for each matrix and piece of the task:
//!         run the kernel, into the worker's scratch
//!     run the epilogue on those strips            while their products are still in cache
//!     if the job has no task left: finish it
//! ```
//!
//! Where tasks share strips, none of them has a whole product. Each copies its partial sums to scratch that all
//! workers reach, and the job's last task adds those up and runs the epilogue. So a job needs no barrier.

use crate::base::{Result, even_runs};
use crate::format::STRIP;
use crate::matmul::{Multiplier, Pieces, Staging, StripProduct};
use crate::moe::schedule::{GemmPlan, JobPart, KernelRun};
use crate::moe::scratch::{WorkerScratch, WorkerSizes};
use crate::sys::{Claim, Crew, DisjointBytes};
use std::ops::Range;

/// The operands and the epilogue of a grouped GEMM.
pub(super) trait Gemm: Sync + Sized {
    /// Whether [`Self::finish_job`] has anything to do.
    const FINISHES_JOBS: bool = false;

    /// One of a job's matrices, with its kernel.
    fn multiplier(&self, work: &JobPart, matrix: usize) -> Multiplier<'_>;

    /// Whether all of a job's kernels get the same records, so that those need be lined up only once.
    fn shares_records(&self, _kernel: Multiplier) -> bool {
        true
    }

    /// Calls `visit` with the records of a job's tokens, and the index of the first. It may take several calls,
    /// if the records have to be made in `scratch`.
    ///
    /// # Safety
    /// The phase that writes the records must have ended, and nothing may write them meanwhile.
    unsafe fn with_records(
        &self,
        work: &JobPart,
        kernel: Multiplier,
        scratch: (&mut [u8], &mut Staging),
        visit: impl FnMut(usize, &[&[u8]]),
    );

    /// Prefetches what the epilogue will read for some strips.
    fn prefetch(&self, _work: &JobPart, _strips: &Range<usize>) {}

    /// Passes on the whole products of some strips, which are in the worker's results.
    ///
    /// # Safety
    /// The conditions of [`Self::run`] must hold, and no other call may get these strips of this job and part.
    unsafe fn epilogue(&self, work: &JobPart, strips: &Range<usize>, scratch: &mut WorkerScratch);

    /// Runs once for each job and part.
    ///
    /// # Safety
    /// Every epilogue of the job and part must have ended, and this worker must have just run one of them.
    unsafe fn finish_job(&self, _work: &JobPart, _scratch: &mut WorkerScratch) {}

    /// Runs all tasks of a plan, as one phase.
    ///
    /// # Safety
    /// The phase that writes the records must have ended. Nothing else may reach the records, `shared_strips`
    /// or what the epilogue writes, until this returns.
    unsafe fn run(
        &self,
        plan: &GemmPlan,
        shared_strips: DisjointBytes,
        sizes: WorkerSizes,
        crew: &mut Crew,
    ) -> Result<()> {
        let phase = Phase {
            gemm: self,
            plan,
            shared_strips,
        };
        crew.run(plan.tasks, |own, claims| {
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
    shared_strips: DisjointBytes<'a>,
}

impl<G: Gemm> Phase<'_, G> {
    /// # Safety
    /// The conditions of [`Gemm::run`] must hold, and no other task may have the claim's units.
    unsafe fn run_task(&self, claim: &Claim, scratch: &mut WorkerScratch) {
        let Self { gemm, plan, .. } = *self;
        let work = &plan.job_of(&claim.task);
        let _tiles = gemm.multiplier(work, 0).hold_tiles(work.job.tokens);
        let units = &claim.task.units;
        let own_strips = work.strips.start + units.start..work.strips.start + units.end;
        if !plan.shares_strips {
            gemm.prefetch(work, &own_strips);
        }
        // SAFETY: this task alone has these units.
        unsafe { self.run_kernels(claim, work, scratch) };

        // `finish` is the one handover between tasks. It tells exactly one of a job's tasks that it is the last,
        // and makes all that the others wrote visible to that one.
        let is_last = match plan.shares_strips {
            false => {
                // SAFETY: whole strips are in one task each.
                unsafe { gemm.epilogue(work, &own_strips, scratch) };
                G::FINISHES_JOBS && plan.finish(&claim.task)
            }
            true if plan.finish(&claim.task) => {
                for run in even_runs(work.strips.len(), work.most_strips) {
                    let strips = work.strips.start + run.start..work.strips.start + run.end;
                    // SAFETY: the job's other tasks have finished, and none of them has run an epilogue.
                    unsafe {
                        self.add_pieces(work, &strips, scratch);
                        gemm.epilogue(work, &strips, scratch);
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
                .first_read(&run.strips, &run.pieces)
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

    /// Multiplies a run, into the worker's results and then any shared strips.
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
        let pitch = run.strips.len() * STRIP;
        let (results, of_up) = scratch.results[run.matrix..].split_at_mut(1);
        let (products, later_pieces) = results[0].products.split_at_mut(work.job.tokens * pitch);
        let multiply = |first: usize, records: &[&[u8]]| {
            let values = first * pitch..(first + records.len()) * pitch;
            let product = StripProduct {
                strips: run.strips.clone(),
                pieces: run.pieces.clone(),
                records,
                tokens_key: self.gemm.shares_records(kernel).then_some(work.segment),
                next,
                out: &mut products[values.clone()],
                up: up.map(|up| (up.matrix, &mut of_up[0].products[values])),
                later_pieces,
                scratch: scratch.kernel,
            };
            kernel.multiply_strips(product, &mut scratch.tiles)
        };
        let for_records = (&mut *scratch.own_records, &mut scratch.staging);
        // SAFETY: the records have been written, and `Gemm::run` rules out writers.
        unsafe { self.gemm.with_records(work, kernel, for_records, multiply) };

        if self.plan.shares_strips {
            // SAFETY: each unit has shared bytes of its own.
            let shared: &mut [[f32; STRIP]] =
                unsafe { self.shared_strips.write(self.plan.shared_bytes(work, run)) };
            let products = products.as_chunks().0;
            for (strip, of_strip) in shared.chunks_exact_mut(work.job.tokens).enumerate() {
                for (token, to) in of_strip.iter_mut().enumerate() {
                    *to = products[token * run.strips.len() + strip];
                }
            }
        }
    }

    /// Adds up the pieces of some shared strips, in their order, into the worker's results.
    ///
    /// # Safety
    /// Every task of the job and part must have finished.
    unsafe fn add_pieces(
        &self,
        work: &JobPart,
        strips: &Range<usize>,
        scratch: &mut WorkerScratch,
    ) {
        let count = self.plan.pieces;
        let all = Pieces {
            taken: 0..count,
            count,
        };
        for matrix in 0..work.matrices {
            let sums = scratch.results[matrix].products.as_chunks_mut::<STRIP>().0;
            for (piece, pieces) in all.each().enumerate() {
                let strips = strips.clone();
                let run = KernelRun {
                    matrix,
                    pieces,
                    strips,
                };
                // SAFETY: the tasks that wrote these bytes have finished.
                let shared: &[[f32; STRIP]] =
                    unsafe { self.shared_strips.read(self.plan.shared_bytes(work, &run)) };
                for (strip, of_strip) in shared.chunks_exact(work.job.tokens).enumerate() {
                    for (token, values) in of_strip.iter().enumerate() {
                        let sum = &mut sums[token * run.strips.len() + strip];
                        *sum = match piece {
                            0 => *values,
                            _ => std::array::from_fn(|row| sum[row] + values[row]),
                        };
                    }
                }
            }
        }
    }
}
