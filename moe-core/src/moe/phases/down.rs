//! The third phase: down, the weighted sum of each token's experts, and the output.

use super::Phases;
use crate::format::STRIP;
use crate::matmul::{MOST_TOKENS, PackedMatrix, StripProduct};
use crate::moe::schedule::{Assignment, DownTask, Job};
use crate::moe::scratch::WorkerScratch;
use crate::moe::vector::{Accumulate, Products};
use crate::simd::{dispatch, narrow};
use std::ops::Range;

impl<'a> Phases<'a> {
    /// The jobs of a task that have a slice in its part, each with its matrix.
    fn down_jobs(
        &self,
        task: &DownTask<'a>,
    ) -> impl Iterator<Item = (&'a Job, &'a PackedMatrix<'a>)> {
        let part = task.part;
        task.jobs
            .iter()
            .filter_map(move |job| Some((job, &self.slice(job, part)?.down)))
    }

    /// Sums down's products over a run of jobs. The last task for some strips writes them to the
    /// output.
    ///
    /// # Safety
    /// Up must have ended, and only other down tasks may run meanwhile.
    pub(super) unsafe fn down(
        &self,
        scratch: WorkerScratch,
        task: &DownTask<'a>,
        next: Option<DownTask<'a>>,
        should_stop: impl Fn() -> bool,
    ) {
        let pitch = task.strips.len() * STRIP;
        let read_by_next_task = next.and_then(|next| {
            let (_, down) = self.down_jobs(&next).next()?;
            Some(down.strips(&next.strips))
        });
        // SAFETY: the schedule gives these bytes to this task alone.
        let sums: &mut [f32] = unsafe {
            self.sums
                .write(self.schedule.sum_block(task.sum, &task.strips))
        };
        sums.fill(0.0);
        let mut jobs = self.down_jobs(task).peekable();
        while let Some((job, down)) = jobs.next() {
            // A task goes through all tokens of a chunk, which can take a second.
            if self.schedule.tokens > MOST_TOKENS && should_stop() {
                return;
            }
            let read_by_next_job = jobs.peek().map(|(_, down)| down.strips(&task.strips));
            let next = read_by_next_job
                .or(read_by_next_task)
                .unwrap_or(down.strips(&task.strips));
            // SAFETY: nothing writes activations once up has ended.
            let all: &[u8] =
                unsafe { self.activations.read(self.schedule.records(job, task.part)) };
            let record_bytes = self.set.layout.experts[job.expert][task.part].record_bytes;
            let mut records: [&[u8]; MOST_TOKENS] = [&[]; MOST_TOKENS];
            for (slot, record) in records.iter_mut().zip(all.chunks_exact(record_bytes)) {
                *slot = record;
            }
            let products = &mut scratch.up.products[..job.tokens * pitch];
            let multiplier = down.multiplier(self.tier, job.tokens);
            multiplier.multiply_strips(StripProduct {
                strips: task.strips.clone(),
                records: &records[..job.tokens],
                next: next.as_ptr(),
                out: products,
                scratch: scratch.multiplying.kernel,
            });
            let assignments = self.schedule.assignments(job);
            for (&Assignment { token, weight, .. }, values) in
                assignments.iter().zip(products.chunks_exact(pitch))
            {
                let products = Products {
                    values,
                    bias: down.bias(&task.strips),
                };
                let weight = if self.weighs_input(job) { 1.0 } else { weight };
                let sum = &mut sums[token as usize * pitch..][..pitch];
                dispatch(
                    self.isa,
                    Accumulate {
                        products,
                        weight,
                        sum,
                    },
                );
            }
        }
        if self.schedule.finish_down(task) {
            // SAFETY: every other task with these strips has finished, and `sums` is not used
            // again.
            unsafe { self.write_output(&task.strips) };
        }
    }

    /// Adds up the partial sums for a run of strips, in their order.
    ///
    /// # Safety
    /// Nothing else may reach the sums or the output of these strips.
    unsafe fn write_output(&self, strips: &Range<usize>) {
        // SAFETY: the caller has these strips of every sum.
        let total: &mut [f32] = unsafe { self.sums.write(self.schedule.sum_block(0, strips)) };
        for sum in 1..self.schedule.sums() {
            // SAFETY: the caller has these too, and they lie apart from the first sum's.
            let values = unsafe { self.sums.read(self.schedule.sum_block(sum, strips)) };
            let products = Products { values, bias: None };
            dispatch(
                self.isa,
                Accumulate {
                    products,
                    weight: 1.0,
                    sum: total,
                },
            );
        }
        let size = self.output_dtype.size();
        for (token, total) in total.chunks_exact(strips.len() * STRIP).enumerate() {
            if self.pending[token] == 0 {
                continue;
            }
            let values = self.schedule.output(token, strips);
            // SAFETY: the caller has these strips of the output.
            let out = unsafe { self.output.write(values.start * size..values.end * size) };
            narrow(self.isa, total, self.output_dtype, out);
        }
    }
}
