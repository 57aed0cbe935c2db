//! What becomes of the products of gate and up: the activation, an estimate of what rounding has done
//! to it, and its encoding for down.

use super::Phases;
use super::multiply::Worker;
use crate::base::FloatSlice;
use crate::format::STRIP;
use crate::matmul::{Encode, Estimate, Multiplier, Profile, StripErrors, weighted_norm};
use crate::moe::activate::{Activate, Propagate};
use crate::moe::expert::Slice;
use crate::moe::rotation::Rotate;
use crate::moe::schedule::{Stage, Work};
use crate::moe::scratch::{Results, WorkerScratch};
use crate::moe::vector::Products;
use crate::simd::{Routine, Simd, dispatch};
use std::ops::Range;

/// The kernels of a task's three matrices.
type Kernels<'a> = Slice<Multiplier<'a>>;

impl Kernels<'_> {
    fn estimates_readers(&self) -> bool {
        self.readers().any(|reader| reader.is_estimated())
    }
}

/// The results of gate and of up. An activation without a gate ignores what it gets for one.
fn gate_and_up<'a, 'b>(work: &Work, results: &'a [Results<'b>; 2]) -> [&'a Results<'b>; 2] {
    [&results[0], &results[work.matrices - 1]]
}

impl Phases<'_> {
    /// Asks for what [`Self::activate`] will read of the matrices' profiles.
    pub(super) fn prefetch_profiles(&self, work: &Work, strips: &Range<usize>) {
        let kernels = self.kernels(work);
        if kernels.estimates_readers() {
            dispatch(self.isa, PrefetchProfiles(&kernels, strips));
        }
    }

    /// Works out the noise of gate and up for each of a job's tokens, unless the worker has it.
    ///
    /// # Safety
    /// Up must be running.
    unsafe fn measure_noise(&self, stage: &Stage, work: &Work, worker: &mut Worker) {
        if worker.noise_of.replace(work.segment) == Some(work.segment) {
            return;
        }
        let scratch = &mut worker.scratch;
        for matrix in 0..work.matrices {
            let reader = self.multiplier(stage, work, matrix);
            let (room, staging) = (&mut *scratch.own_records, &mut scratch.staging);
            let noise = &mut *scratch.results[matrix].noise;
            if !reader.is_estimated() {
                noise[..work.job.tokens].fill(Default::default());
                continue;
            }
            let measure = |first: usize, records: &[&[u8]]| {
                reader.noise_of_each(records, &mut noise[first..])
            };
            let assignments = self.schedule.assignments(work.job);
            // SAFETY: up is running.
            unsafe {
                self.inputs
                    .with_records(assignments, reader, room, staging, measure)
            };
        }
    }

    /// Writes the activations of the worker's products, and the errors that they have.
    ///
    /// # Safety
    /// Up must be running, and nothing else may reach the activations of these strips.
    pub(super) unsafe fn activate(
        &self,
        stage: &Stage,
        work: &Work,
        strips: &Range<usize>,
        worker: &mut Worker,
    ) {
        // SAFETY: up is running.
        unsafe { self.measure_noise(stage, work, worker) };
        let config = &self.set.plan.config;
        let kernels = self.kernels(work);
        let up = kernels.up.matrix;
        let gate = kernels.gate.map_or(up, |gate| gate.matrix);
        let [gate_results, up_results] = gate_and_up(work, &worker.scratch.results);
        let profiles = kernels.estimates_readers().then(|| {
            let down = kernels.down.matrix.profile();
            let down_inputs = &down.inputs()[2 * strips.start..2 * strips.end];
            (
                gate.profile().rows(strips),
                up.profile().rows(strips),
                down_inputs,
                down.norm(),
            )
        });
        let pitch = strips.len() * STRIP;
        let assignments = self.schedule.assignments(work.job).iter();
        let record_bytes = self.schedule.slice(work.job, work.part).record_bytes;
        let places = self.schedule.activations(work, strips);
        for (index, (assignment, [values, errors])) in assignments.zip(places).enumerate() {
            let factor = if self.weighs_input(work.job) {
                assignment.weight
            } else {
                1.0
            };
            let propagate =
                profiles.map(|(gate_rows, up_rows, down_inputs, down_norm)| Propagate {
                    gate_noise: gate_results.noise[index].times(factor),
                    gate_rows,
                    up_noise: up_results.noise[index].times(factor),
                    up_rows,
                    down_inputs,
                    down_norm,
                    // SAFETY: the caller has these bytes.
                    out: unsafe { self.activations.write(errors) },
                });
            // SAFETY: the caller has these bytes too, which lie apart from the errors.
            let out: &mut [f32] = unsafe { self.activations.write(values) };
            let activate = Activate {
                activation: config.activation_of(self.is_shared(work.job)),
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
                next_out: out.as_ptr().wrapping_byte_add(record_bytes),
                out,
                propagate,
            };
            dispatch(self.isa, activate);
        }
    }

    /// Replaces the f32 activations of a job and part with their encoding, and writes the
    /// estimates of their errors in the output.
    ///
    /// # Safety
    /// Nothing else may reach the activations or the estimates of that job and part. The worker
    /// must have just activated some of it.
    pub(super) unsafe fn finish_up(&self, work: &Work, scratch: &mut WorkerScratch) {
        let kernels = self.kernels(work);
        let size = self.schedule.slice(work.job, work.part);
        let down = kernels.down;
        let form = &down.matrix.form;
        let estimates_readers = kernels.estimates_readers();
        // SAFETY: the caller has these activations.
        let records: &mut [u8] = unsafe {
            self.activations
                .write(self.schedule.records(work.job, work.part))
        };
        let records = records.chunks_exact_mut(size.record_bytes);
        let assignments = self.schedule.assignments(work.job);
        for (index, (record, assignment)) in records.zip(assignments).enumerate() {
            if let Some(rotation) = &self.set.rotation {
                let values = bytemuck::cast_slice_mut(&mut record[..size.errors_at()]);
                dispatch(self.isa, Rotate(rotation, &mut values[..form.inputs]));
            }
            let (values, errors) = record.split_at(size.errors_at());
            let values: &[f32] = bytemuck::cast_slice(values);
            let summary = (estimates_readers || down.is_estimated()).then(|| {
                let errors =
                    estimates_readers.then(|| &bytemuck::cast_slice(errors)[..size.strips]);
                dispatch(
                    self.isa,
                    Summarize {
                        values,
                        errors,
                        profile: down.matrix.profile(),
                    },
                )
            });

            let token = FloatSlice::new(&values[..form.inputs]);
            let staging = &mut scratch.staging;
            let encode = Encode {
                encoding: down.encoding(),
                values: staging.load(self.isa, token, form.order.as_ref(), form.layout.steps),
                residuals: form.residuals(),
                record,
            };
            dispatch(self.isa, encode);

            let Some((of_activations, signal)) = summary else {
                continue;
            };
            // An activation is about the product of two outputs, so it shrinks with both.
            let [of_gate, of_up] = gate_and_up(work, &scratch.results).map(|it| it.noise[index]);
            let noise = down.noise(record).after(of_up).after(of_gate);
            let profile = down.matrix.profile();
            let mut estimate = Estimate::of_product(profile, noise, signal).plus(&of_activations);
            if !self.weighs_input(work.job) {
                estimate = estimate.times(assignment.weight);
            }
            let bytes = self.schedule.estimate(assignment, work.part);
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
            Some(errors) => Estimate::of_strips(s, profile, errors),
            None => Estimate::default(),
        };
        (estimate, f64::from(norm).powi(2))
    }
}
