//! What the tasks of each round do. A barrier separates the rounds; within one, tasks write disjoint bytes.
#![allow(unsafe_code)]

use super::blueprint::Matrix;
use super::schedule::{DownTask, Job, Schedule, UpTask};
use super::scratch::{Local, REORDERED_TOKENS, Scratch, take};
use super::shared::Shared;
use super::vector::{Accumulate, Activate, Encode, Narrow, Products, Widen};
use crate::floats::{Floats, FloatsMut};
use crate::kernel::encode::Encoding;
use crate::kernel::{Call, MOST_TOKENS};
use crate::pack::layout::{STEP, STRIP};
use crate::simd::dispatch;
use crate::threads::Queue;
use crate::{Config, Dtype, Experts, Isa, Result};
use std::ops::Range;

/// Tokens that one task encodes.
pub(super) const ENCODED_TOKENS: usize = 4;

/// One chunk on its way through a layer.
pub(super) struct Rounds<'a> {
    experts: &'a Experts,
    isa: Isa,
    width: usize,
    schedule: Schedule<'a>,
    hidden: Floats<'a>,
    inputs: [Shared<'a>; Encoding::ALL.len()],
    activations: Shared<'a>,
    /// `[sum][block of strips][token][column]`, so that a task's share is contiguous.
    sums: Shared<'a>,
    locals: Shared<'a>,
    local_bytes: usize,
    output: Shared<'a>,
    output_dtype: Dtype,
}

impl<'a> Rounds<'a> {
    pub fn new(
        experts: &'a Experts,
        schedule: Schedule<'a>,
        hidden: Floats<'a>,
        output: FloatsMut<'a>,
        scratch: &Scratch,
        mut memory: &'a mut [u8],
    ) -> Self {
        let mut region = |bytes| Shared::new(take(&mut memory, bytes));
        Self {
            inputs: scratch.inputs.map(&mut region),
            activations: region(scratch.activations),
            sums: region(scratch.sums),
            locals: region(scratch.workers * scratch.local),
            local_bytes: scratch.local,
            output: Shared::new(output.bytes),
            output_dtype: output.dtype,
            isa: experts.isa(),
            width: experts.hidden_size(),
            experts,
            schedule,
            hidden,
        }
    }

    pub fn run(self, queues: &[Queue]) -> Result<()> {
        let (threads, schedule) = (self.experts.threads(), &self.schedule);
        let local = |worker| {
            // SAFETY: a worker runs one task at a time, and each task asks for its worker's scratch once.
            Local::new(&self.experts.blueprint, unsafe {
                self.locals
                    .write(worker * self.local_bytes, self.local_bytes)
            })
        };
        threads.tasks(
            queues,
            schedule.tokens.div_ceil(ENCODED_TOKENS),
            |worker, task, _| self.encode(local(worker), task),
        )?;
        threads.tasks(queues, schedule.up_tasks(), |worker, task, next| {
            self.up(
                local(worker),
                &schedule.up_task(task).expect("a counted task"),
                schedule.up_task(next),
            )
        })?;
        threads.tasks(queues, schedule.down_tasks(), |worker, task, next| {
            self.down(
                local(worker),
                &schedule.down_task(task).expect("a counted task"),
                schedule.down_task(next),
            )
        })
    }

    fn token(&self, token: usize) -> Floats<'a> {
        self.hidden
            .slice(token * self.width..(token + 1) * self.width)
    }

    fn weights(&self, part: usize, matrix: &Matrix, strips: &Range<usize>) -> &'a [u8] {
        &self.experts.parts[part][matrix.strips(strips)]
    }

    /// Encodes a few tokens, in each form that one of their experts wants.
    fn encode(&self, local: Local, task: usize) {
        let (steps, [values, _]) = (self.width.div_ceil(STEP), local.values);
        for token in task * ENCODED_TOKENS..self.schedule.tokens.min((task + 1) * ENCODED_TOKENS) {
            for encoding in Encoding::ALL
                .into_iter()
                .filter(|&encoding| self.schedule.encodings[token] >> encoding as u8 & 1 == 1)
            {
                let values = &mut values[..steps * STEP];
                let bytes = encoding.record_bytes(steps);
                // SAFETY: this task alone has this token.
                let record = unsafe { self.inputs[encoding as usize].write(token * bytes, bytes) };
                dispatch(self.isa, Widen(self.token(token), values));
                dispatch(
                    self.isa,
                    Encode {
                        encoding,
                        values,
                        split: true,
                        record,
                    },
                );
            }
        }
    }

    /// Multiplies a job's hidden states by some strips of gate or up, into `local.products[which]`.
    fn project(
        &self,
        local: &mut Local,
        which: usize,
        task: &UpTask,
        matrix: &Matrix,
        next: *const u8,
    ) {
        let rows = self.schedule.rows(task.job);
        let kernel = matrix.kernel(task.job.tokens);
        let layout = &matrix.layout;
        let encoding = kernel.encoding();
        let weights = self.weights(task.part, matrix, &task.strips);
        let bytes = encoding.record_bytes(layout.steps);
        let pitch = task.strips.len() * STRIP;
        let at_once = if matrix.order.is_some() {
            REORDERED_TOKENS
        } else {
            MOST_TOKENS
        };
        for (rows, out) in rows
            .chunks(at_once)
            .zip(local.products[which].chunks_mut(at_once * pitch))
        {
            let mut records: [&[u8]; MOST_TOKENS] = [&[]; MOST_TOKENS];
            if let Some(order) = &matrix.order {
                let [plain, values] = &mut local.values;
                for ((row, record), slot) in rows
                    .iter()
                    .zip(local.reordered.chunks_exact_mut(bytes))
                    .zip(&mut records)
                {
                    dispatch(self.isa, Widen(self.token(row.token as usize), plain));
                    let (plain, values) = (&plain[..self.width], &mut values[..order.len()]);
                    values
                        .iter_mut()
                        .zip(order.iter())
                        .for_each(|(value, &at)| *value = *plain.get(at as usize).unwrap_or(&0.0));
                    dispatch(
                        self.isa,
                        Encode {
                            encoding,
                            values,
                            split: true,
                            record,
                        },
                    );
                    *slot = record;
                }
            } else {
                for (row, slot) in rows.iter().zip(&mut records) {
                    // SAFETY: inputs were written in the round before.
                    *slot = unsafe {
                        self.inputs[encoding as usize].read(row.token as usize * bytes, bytes)
                    };
                }
            }
            let (records, out) = (&records[..rows.len()], &mut out[..rows.len() * pitch]);
            kernel.run(Call {
                layout,
                weights,
                next,
                records,
                out,
                scratch: local.kernel,
            });
        }
    }

    /// Runs gate, up and the activation. The last task of a job encodes the result for down.
    fn up(&self, mut local: Local, task: &UpTask<'a>, next: Option<UpTask>) {
        let (job, slice) = (task.job, task.slice);
        if let Some(gate) = &slice.gate {
            self.project(
                &mut local,
                0,
                task,
                gate,
                self.weights(task.part, &slice.up, &task.strips).as_ptr(),
            );
        }
        let first_read = |next: UpTask| {
            self.weights(
                next.part,
                next.slice.gate.as_ref().unwrap_or(&next.slice.up),
                &next.strips,
            )
            .as_ptr()
        };
        self.project(
            &mut local,
            1,
            task,
            &slice.up,
            next.map_or(
                self.weights(task.part, &slice.up, &task.strips).as_ptr(),
                first_read,
            ),
        );

        let start = self.schedule.activations(job, task.part);
        let bytes = slice.record_bytes();
        let (first, pitch) = (task.strips.start * STRIP, task.strips.len() * STRIP);
        let Config {
            activation,
            clamp: limit,
            ..
        } = self.experts.blueprint.plan.config;
        for (index, row) in self.schedule.rows(job).iter().enumerate() {
            let products = |which: usize, matrix: &'a Matrix| {
                Products(
                    &local.products[which][index * pitch..][..pitch],
                    matrix.bias.as_ref().map(|bias| &bias[first..]),
                )
            };
            let up = products(1, &slice.up);
            let gate = slice.gate.as_ref().map_or(up, |gate| products(0, gate));
            let factor = if self.schedule.weighs_input(job) {
                row.weight
            } else {
                1.0
            };
            // SAFETY: this task alone has these columns of this job and part.
            let out = unsafe {
                self.activations
                    .write(start + index * bytes + 4 * first, pitch)
            };
            dispatch(
                self.isa,
                Activate {
                    activation,
                    gate,
                    up,
                    factor,
                    limit,
                    out,
                },
            );
        }
        if self.schedule.finish_up(task) {
            let encoding = slice.down.kernel(job.tokens).encoding();
            let values = &mut local.values[0][..slice.strips() * STEP];
            // SAFETY: the counter shows that every other task of this job and part has finished.
            for record in unsafe { self.activations.write::<u8>(start, job.tokens * bytes) }
                .chunks_exact_mut(bytes)
            {
                values.copy_from_slice(bytemuck::cast_slice(&record[..size_of_val(values)]));
                dispatch(
                    self.isa,
                    Encode {
                        encoding,
                        values,
                        split: false,
                        record,
                    },
                );
            }
        }
    }

    /// The jobs of a task that have a slice in its part, each with its matrix.
    fn down_jobs<'t>(&'t self, task: &'t DownTask) -> impl Iterator<Item = (&'t Job, &'t Matrix)> {
        task.jobs
            .iter()
            .filter_map(|job| Some((job, &self.schedule.slice(job, task.part)?.down)))
    }

    /// Sums down's products over a run of jobs. The last task for some columns writes them to the output.
    fn down(&self, local: Local, task: &DownTask, next: Option<DownTask>) {
        let tokens = self.schedule.tokens;
        let first = task.strips.start * STRIP;
        let pitch = task.strips.len() * STRIP;
        let place = |sum: usize| 4 * tokens * (sum * self.width.next_multiple_of(STRIP) + first);
        let first_read = |task: &DownTask| {
            self.down_jobs(task)
                .next()
                .map(|(_, down)| self.weights(task.part, down, &task.strips))
        };
        // SAFETY: this task alone has these columns of this sum.
        let sums = unsafe { self.sums.write::<f32>(place(task.sum), tokens * pitch) };
        sums.fill(0.0);
        let [products, _] = local.products;
        let mut jobs = self.down_jobs(task).peekable();
        while let Some((job, down)) = jobs.next() {
            let weights = self.weights(task.part, down, &task.strips);
            let following = jobs
                .peek()
                .map(|(_, down)| self.weights(task.part, down, &task.strips));
            let next = following
                .or_else(|| first_read(next.as_ref()?))
                .unwrap_or(weights)
                .as_ptr();
            let bytes = Encoding::Floats.record_bytes(down.layout.steps);
            let mut records = [&[][..]; MOST_TOKENS];
            // SAFETY: activations were written in the round before.
            let all = unsafe {
                self.activations.read::<u8>(
                    self.schedule.activations(job, task.part),
                    job.tokens * bytes,
                )
            };
            records
                .iter_mut()
                .zip(all.chunks_exact(bytes))
                .for_each(|(slot, record)| *slot = record);
            let records = &records[..job.tokens];
            let out = &mut products[..job.tokens * pitch];
            down.kernel(job.tokens).run(Call {
                layout: &down.layout,
                weights,
                next,
                records,
                out,
                scratch: local.kernel,
            });
            for (row, products) in self
                .schedule
                .rows(job)
                .iter()
                .zip(products.chunks_exact(pitch))
            {
                let products = Products(products, down.bias.as_ref().map(|bias| &bias[first..]));
                let weight = if self.schedule.weighs_input(job) {
                    1.0
                } else {
                    row.weight
                };
                dispatch(
                    self.isa,
                    Accumulate {
                        products,
                        weight,
                        sum: &mut sums[row.token as usize * pitch..][..pitch],
                    },
                );
            }
        }
        if !self.schedule.finish_down(task) {
            return;
        }
        // SAFETY: the counter shows that every other task with these columns has finished, and `sums` is dead.
        let block = |sum: usize| unsafe { self.sums.write::<f32>(place(sum), tokens * pitch) };
        let (total, size) = (block(0), self.output_dtype.size());
        for sum in 1..self.schedule.sums() {
            dispatch(
                self.isa,
                Accumulate {
                    products: Products(block(sum), None),
                    weight: 1.0,
                    sum: total,
                },
            );
        }
        for (token, total) in total.chunks_exact(pitch).enumerate() {
            // SAFETY: likewise.
            let out = unsafe {
                self.output.write(
                    (token * self.width + first) * size,
                    pitch.min(self.width - first) * size,
                )
            };
            dispatch(self.isa, Narrow(total, self.output_dtype, out));
        }
    }
}
