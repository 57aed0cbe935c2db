//! The second phase: gate, up and the activation, with an estimate of what rounding does to them.

use super::Phases;
use crate::base::FloatSlice;
use crate::format::STRIP;
use crate::matmul::{
    Encode, Estimate, MOST_TOKENS, Multiplier, Profile, StripErrors, StripProduct, weighted_norm,
};
use crate::moe::activate::{Activate, Propagate};
use crate::moe::expert::Slice;
use crate::moe::schedule::UpTask;
use crate::moe::scratch::{MultiplyScratch, REORDERED_TOKENS, Results, WorkerScratch};
use crate::moe::vector::Products;
use crate::simd::{Routine, Simd, dispatch};
use crate::sys::take;
use std::ops::Range;

/// The kernels of a task's three matrices.
type Kernels<'a> = Slice<Multiplier<'a>>;

impl Kernels<'_> {
    fn readers_round(&self) -> bool {
        self.readers().any(|reader| reader.rounds())
    }
}

impl Phases<'_> {
    /// Multiplies a job's hidden states by the task's strips of gate or up. `next` is to be
    /// prefetched.
    ///
    /// # Safety
    /// Encoding must have ended.
    unsafe fn project(
        &self,
        task: &UpTask,
        multiplier: Multiplier,
        next: *const u8,
        scratch: &mut MultiplyScratch,
        results: &mut Results,
    ) {
        let encoding = multiplier.encoding();
        let pitch = task.strips.len() * STRIP;
        // A matrix with an order of its own shares no records, so each task makes them, a few at a
        // time.
        let is_reordered = multiplier.matrix.form.order.is_some();
        let at_once = if is_reordered {
            REORDERED_TOKENS
        } else {
            MOST_TOKENS
        };
        let runs = self.schedule.assignments(task.job).chunks(at_once);
        for (first, run) in (0..).step_by(at_once).zip(runs) {
            let mut records: [&[u8]; MOST_TOKENS] = [&[]; MOST_TOKENS];
            let mut room = &mut scratch.reordered[..];
            for (slot, assignment) in records.iter_mut().zip(run) {
                let token = assignment.token as usize;
                if is_reordered {
                    let record = take(&mut room, multiplier.record_bytes());
                    multiplier.encode(self.token(token), &mut scratch.staging, record);
                    *slot = record;
                } else {
                    let bytes = self.input_at(encoding, token);
                    // SAFETY: nothing writes inputs once encoding has ended.
                    *slot = unsafe { self.inputs[encoding as usize].read(bytes) };
                }
            }
            let records = &records[..run.len()];
            multiplier.multiply_strips(StripProduct {
                strips: task.strips.clone(),
                records,
                next,
                out: &mut results.products[first * pitch..][..run.len() * pitch],
                scratch: scratch.kernel,
            });
            multiplier.noise_of_each(records, &mut results.noise[first..]);
        }
    }

    /// The weights that an up task reads first.
    fn first_read_by(&self, task: &UpTask) -> *const u8 {
        let slice = self.slice(task.job, task.part).expect("a task's own slice");
        let first = slice.gate.as_ref().unwrap_or(&slice.up);
        first.strips(&task.strips).as_ptr()
    }

    /// Runs gate, up and the activation. The last task of a job and part encodes the result for
    /// down.
    ///
    /// # Safety
    /// Encoding must have ended, and only other up tasks may run meanwhile.
    pub(super) unsafe fn up(
        &self,
        mut scratch: WorkerScratch,
        task: &UpTask,
        next: Option<UpTask>,
    ) {
        let slice = self.slice(task.job, task.part).expect("a task's own slice");
        let kernels = slice.map(|matrix| matrix.multiplier(self.tier, task.job.tokens));
        if kernels.readers_round() {
            dispatch(self.isa, PrefetchProfiles(&kernels, &task.strips));
        }
        let WorkerScratch {
            gate,
            up,
            multiplying,
        } = &mut scratch;
        let up_weights = slice.up.strips(&task.strips).as_ptr();
        if let Some(kernel) = kernels.gate {
            // SAFETY: encoding has ended.
            unsafe { self.project(task, kernel, up_weights, multiplying, gate) };
        }
        let next = next.map_or(up_weights, |next| self.first_read_by(&next));
        // SAFETY: encoding has ended.
        unsafe { self.project(task, kernels.up, next, multiplying, up) };
        // SAFETY: only other tasks run, and the schedule gives those other bytes.
        unsafe { self.activate(task, &kernels, &scratch) };
        if self.schedule.finish_up(task) {
            // SAFETY: every other task of this job and part has finished.
            unsafe { self.finish(task, &kernels, &mut scratch) };
        }
    }

    /// Writes the activations of a task's products, and the errors that they have.
    ///
    /// # Safety
    /// Nothing else may reach the task's outputs or errors.
    unsafe fn activate(&self, task: &UpTask, kernels: &Kernels, scratch: &WorkerScratch) {
        let config = &self.set.plan.config;
        let strips = &task.strips;
        let (up, up_results) = (kernels.up.matrix, &scratch.up);
        // An activation without a gate ignores what it gets for one.
        let (gate, gate_results) = match kernels.gate {
            Some(gate) => (gate.matrix, &scratch.gate),
            None => (up, up_results),
        };
        let down = &kernels.down.matrix.profile;
        let profiles = kernels.readers_round().then(|| {
            let down_inputs = &down.inputs()[2 * strips.start..2 * strips.end];
            (
                gate.profile.rows(strips),
                up.profile.rows(strips),
                down_inputs,
            )
        });
        let pitch = strips.len() * STRIP;
        for (index, assignment) in self.schedule.assignments(task.job).iter().enumerate() {
            let factor = if self.weighs_input(task.job) {
                assignment.weight
            } else {
                1.0
            };
            let propagate = profiles.map(|(gate_rows, up_rows, down_inputs)| Propagate {
                gate_noise: gate_results.noise[index].times(factor),
                gate_rows,
                up_noise: up_results.noise[index].times(factor),
                up_rows,
                down_inputs,
                down_norm: down.norm(),
                // SAFETY: the caller has these bytes.
                out: unsafe { self.activations.write(task.errors(index)) },
            });
            let activate = Activate {
                activation: config.activation,
                gate: Products {
                    values: &gate_results.products[index * pitch..][..pitch],
                    bias: gate.bias(strips),
                },
                up: Products {
                    values: &up_results.products[index * pitch..][..pitch],
                    bias: up.bias(strips),
                },
                factor,
                limit: config.clamp,
                // SAFETY: the caller has these bytes too, which lie apart from the errors.
                out: unsafe { self.activations.write(task.output(index)) },
                propagate,
            };
            dispatch(self.isa, activate);
        }
    }

    /// Replaces the f32 activations of a task's job and part with their encoding, and writes the
    /// estimates of their errors in the output.
    ///
    /// # Safety
    /// Nothing else may reach the activations or the estimates of that job and part.
    unsafe fn finish(&self, task: &UpTask, kernels: &Kernels, scratch: &mut WorkerScratch) {
        let down = kernels.down;
        let form = &down.matrix.form;
        let profile = &down.matrix.profile;
        let readers_round = kernels.readers_round();
        // SAFETY: the caller has these activations.
        let records: &mut [u8] = unsafe { self.activations.write(task.records.clone()) };
        let records = records.chunks_exact_mut(task.size.record_bytes);
        let assignments = self.schedule.assignments(task.job);
        for (index, (record, assignment)) in records.zip(assignments).enumerate() {
            let (values, errors) = record.split_at(task.size.errors_at());
            let values: &[f32] = bytemuck::cast_slice(values);
            let summary = (readers_round || down.rounds()).then(|| {
                let errors =
                    readers_round.then(|| &bytemuck::cast_slice(errors)[..task.size.strips]);
                dispatch(
                    self.isa,
                    Summarize {
                        values,
                        errors,
                        profile,
                    },
                )
            });

            let token = FloatSlice::new(&values[..form.inputs]);
            let staging = &mut scratch.multiplying.staging;
            let encode = Encode {
                encoding: down.encoding(),
                values: staging.load(self.isa, token, form.order.as_ref(), form.layout.steps),
                // Activations are never exact in bf16, so residuals would double every product.
                keep_residuals: false,
                record,
            };
            dispatch(self.isa, encode);

            let Some((of_activations, signal)) = summary else {
                continue;
            };
            // An activation is about the product of two outputs, so it shrinks with both.
            let of_up = scratch.up.noise[index];
            let of_gate = kernels.gate.map_or(of_up, |_| scratch.gate.noise[index]);
            let noise = down.noise(record).after(of_up).after(of_gate);
            let mut estimate = Estimate::of_product(profile, noise, signal).plus(&of_activations);
            if !self.weighs_input(task.job) {
                estimate = estimate.times(assignment.weight);
            }
            let bytes = self.schedule.estimate(assignment, task.part);
            // SAFETY: the caller has the estimates of the job's assignments in this part.
            let place = unsafe { self.estimates.write(bytes) };
            place[0] = estimate;
        }
    }
}

struct PrefetchProfiles<'a>(&'a Kernels<'a>, &'a Range<usize>);

impl Routine for PrefetchProfiles<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self(kernels, strips) = self;
        if let Some(gate) = kernels.gate {
            gate.prefetch_profile(s, strips);
        }
        kernels.up.prefetch_profile(s, strips);
        kernels.down.prefetch_profile(s, strips);
    }
}

/// Gives the error that a token's activations bring to the output, and the squared norm that the
/// output would have if their terms were independent.
struct Summarize<'a> {
    values: &'a [f32],
    errors: Option<&'a [StripErrors]>,
    /// Of down.
    profile: &'a Profile,
}

impl Routine for Summarize<'_> {
    type Output = (Estimate, f64);

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> Self::Output {
        let Self {
            values, profile, ..
        } = self;
        let norm = weighted_norm(s, values.as_chunks().0, profile.norm(), profile.inputs());
        let estimate = match self.errors {
            Some(errors) => Estimate::of_strips(s, errors),
            None => Estimate::default(),
        };
        (estimate, f64::from(norm).powi(2))
    }
}
