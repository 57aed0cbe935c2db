//! The loop that the tasks of up and of down share: multiply, and hand on the strips
//! that are whole.

use super::Phases;
use super::inputs::with_list;
use crate::base::{Result, even_runs};
use crate::format::STRIP;
use crate::matmul::{Multiplier, Pieces, StripProduct};
use crate::moe::schedule::{Product, Run, Stage, Work};
use crate::moe::scratch::WorkerScratch;
use crate::sys::{Claim, Crew};
use std::ops::Range;

/// A worker's scratch, and what it holds from earlier tasks of the phase.
pub(super) struct Worker<'a> {
    pub scratch: WorkerScratch<'a>,
    /// The segment whose noise is in its results.
    pub noise_of: Option<usize>,
}

impl<'a> Phases<'a> {
    /// Runs a stage.
    ///
    /// # Safety
    /// Up must come after encoding, and down after up. Nothing else may run meanwhile.
    pub(super) unsafe fn multiply(&self, crew: &mut Crew, stage: &Stage) -> Result<()> {
        crew.run(stage.plan, |own, claims| {
            let worker = &mut Worker {
                scratch: self.scratch.worker.of_worker(own),
                noise_of: None,
            };
            for claim in claims {
                // SAFETY: each unit of the stage is in one task.
                unsafe { self.run_task(stage, &claim, worker) };
            }
        })
    }

    /// One of a stage's matrices.
    pub(super) fn multiplier(&self, stage: &Stage, work: &Work, matrix: usize) -> Multiplier<'a> {
        let slice = &self.set.experts[work.job.expert][work.part];
        let matrix = match (&stage.product, &slice.gate) {
            (Product::Down(_), _) => &slice.down,
            (Product::Up, Some(gate)) if matrix == 0 => gate,
            (Product::Up, _) => &slice.up,
        };
        matrix.multiplier(self.tokens.tier, work.job.expert_tokens)
    }

    /// Up, if the call for gate is to give its products too.
    fn up_beside_gate(&self, stage: &Stage, work: &Work) -> Option<Multiplier<'a>> {
        let up = (work.matrices == 2 && self.set.layout.is_inputs_first)
            .then(|| self.multiplier(stage, work, 1))?;
        self.multiplier(stage, work, 0)
            .takes_along(up)
            .then_some(up)
    }

    fn first_read(&self, stage: &Stage, work: &Work, run: &Run) -> *const u8 {
        let multiplier = self.multiplier(stage, work, run.matrix);
        multiplier.first_read(&run.strips, &run.pieces)
    }

    /// # Safety
    /// Only other tasks of the stage may run meanwhile.
    unsafe fn run_task(&self, stage: &Stage, claim: &Claim, worker: &mut Worker) {
        let task = &claim.task;
        let work = &stage.work(task);
        let is_up = matches!(stage.product, Product::Up);
        let next_task = claim.next.as_ref().unwrap_or(task);
        let next_work = &stage.work(next_task);
        let after_last = stage
            .runs(next_work, next_task)
            .next()
            .expect("a task has a run");
        let _tiles = self.multiplier(stage, work, 0).hold_tiles(work.job.tokens);
        let own_strips = work.strips.start + task.units.start..work.strips.start + task.units.end;
        if is_up && !stage.shares_strips {
            self.prefetch_profiles(work, &own_strips);
        }

        let has_one_run = self.up_beside_gate(stage, work).is_some();
        let runs = stage
            .runs(work, task)
            .filter(|run| run.matrix == 0 || !has_one_run);
        let mut runs = runs.peekable();
        while let Some(run) = runs.next() {
            let next = match runs.peek() {
                Some(next) => self.first_read(stage, work, next),
                None => self.first_read(stage, next_work, &after_last),
            };
            // SAFETY: this task alone has these units.
            unsafe { self.run_kernel(stage, work, &run, next, worker) };
        }

        // SAFETY: whole strips are this task's alone. The last task of a segment has all of it.
        unsafe {
            if !stage.shares_strips {
                self.take_products(stage, work, &own_strips, worker);
            }
            if !(is_up || stage.shares_strips) || !stage.finish(task) {
                return;
            }
            if stage.shares_strips {
                for run in even_runs(work.strips.len(), work.most_strips) {
                    let strips = work.strips.start + run.start..work.strips.start + run.end;
                    self.collect(stage, work, &strips, &mut worker.scratch);
                    self.take_products(stage, work, &strips, worker);
                }
            }
            if is_up {
                self.finish_up(work, &mut worker.scratch);
            }
        }
    }

    /// Multiplies a run, into the worker's results and then any shared strips.
    ///
    /// # Safety
    /// The stage must be running, and nothing else may reach the run's shared bytes.
    unsafe fn run_kernel(
        &self,
        stage: &Stage,
        work: &Work,
        run: &Run,
        next: *const u8,
        worker: &mut Worker,
    ) {
        let multiplier = self.multiplier(stage, work, run.matrix);
        let up = self.up_beside_gate(stage, work);
        let scratch = &mut worker.scratch;
        let pitch = run.strips.len() * STRIP;
        let values = work.job.tokens * pitch;
        let (results, of_up) = scratch.results[run.matrix..].split_at_mut(1);
        let (products, later_pieces) = results[0].products.split_at_mut(values);
        let is_up = matches!(stage.product, Product::Up);
        let has_own_records = is_up && !self.inputs.are_shared_with(multiplier);
        let mut multiply = |first: usize, records: &[&[u8]]| {
            let product = StripProduct {
                strips: run.strips.clone(),
                pieces: run.pieces.clone(),
                records,
                tokens_key: (!has_own_records).then_some(work.segment),
                next,
                out: &mut products[first * pitch..][..records.len() * pitch],
                up: up.map(|up| {
                    (
                        up.matrix,
                        &mut of_up[0].products[first * pitch..][..records.len() * pitch],
                    )
                }),
                later_pieces,
                scratch: scratch.kernel,
            };
            multiplier.multiply_strips(product, &mut scratch.tiles)
        };
        if is_up {
            let assignments = self.schedule.assignments(work.job);
            let (room, staging) = (&mut *scratch.own_records, &mut scratch.staging);
            // SAFETY: up is running.
            unsafe {
                self.inputs
                    .with_records(assignments, multiplier, room, staging, multiply)
            };
        } else {
            // SAFETY: nothing writes activations once up has ended.
            let all: &[u8] = unsafe {
                self.activations
                    .read(self.schedule.records(work.job, work.part))
            };
            with_list(all.chunks_exact(all.len() / work.job.tokens), |records| {
                multiply(0, records)
            });
        }

        if stage.shares_strips {
            // SAFETY: the caller has these bytes.
            let shared: &mut [[f32; STRIP]] =
                unsafe { self.shared_strips.write(stage.shared_bytes(work, run)) };
            let products = products.as_chunks().0;
            for (strip, of_strip) in shared.chunks_exact_mut(work.job.tokens).enumerate() {
                for (token, to) in of_strip.iter_mut().enumerate() {
                    *to = products[token * run.strips.len() + strip];
                }
            }
        }
    }

    /// Adds the pieces of some shared strips up, into the worker's results.
    ///
    /// # Safety
    /// Every task of the segment must have finished.
    unsafe fn collect(
        &self,
        stage: &Stage,
        work: &Work,
        strips: &Range<usize>,
        scratch: &mut WorkerScratch,
    ) {
        for matrix in 0..work.matrices {
            let sums = scratch.results[matrix].products.as_chunks_mut::<STRIP>().0;
            let count = stage.pieces;
            for (piece, pieces) in (Pieces {
                taken: 0..count,
                count,
            })
            .each()
            .enumerate()
            {
                let run = Run {
                    matrix,
                    pieces,
                    strips: strips.clone(),
                };
                // SAFETY: the tasks that wrote these bytes have finished.
                let shared: &[[f32; STRIP]] =
                    unsafe { self.shared_strips.read(stage.shared_bytes(work, &run)) };
                for (strip, of_strip) in shared.chunks_exact(work.job.tokens).enumerate() {
                    for (token, values) in of_strip.iter().enumerate() {
                        let sum = &mut sums[token * strips.len() + strip];
                        *sum = match piece {
                            0 => *values,
                            _ => std::array::from_fn(|row| sum[row] + values[row]),
                        };
                    }
                }
            }
        }
    }

    /// Passes on the whole products that the worker holds for some strips.
    ///
    /// # Safety
    /// Nothing else may reach what the stage writes for these strips of this work.
    unsafe fn take_products(
        &self,
        stage: &Stage,
        work: &Work,
        strips: &Range<usize>,
        worker: &mut Worker,
    ) {
        // SAFETY: the caller has these strips.
        unsafe {
            match stage.product {
                Product::Up => self.activate(stage, work, strips, worker),
                Product::Down(_) => self.weigh(work, strips, worker.scratch.results[0].products),
            }
        }
    }
}
