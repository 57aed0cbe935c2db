//! What becomes of the products of gate and up: the activation, an estimate of what rounding has done
//! to it, and its encoding for down.

use super::Phases;
use super::gemm::Gemm;
use crate::base::FloatSlice;
use crate::format::STRIP;
use crate::matmul::{Encode, Estimate, Multiplier, Profile, Staging, StripErrors, weighted_norm};
use crate::moe::activate::{Activate, Propagate};
use crate::moe::expert::Slice;
use crate::moe::rotation::Rotate;
use crate::moe::schedule::JobPart;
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
fn gate_and_up<'a, 'b>(work: &JobPart, results: &'a [Results<'b>; 2]) -> [&'a Results<'b>; 2] {
    [&results[0], &results[work.matrices - 1]]
}

pub(super) struct GateUp<'a>(pub &'a Phases<'a>);

impl GateUp<'_> {
    /// Works out the noise of gate and up for each of a job's tokens, unless the worker has it already.
    ///
    /// # Safety
    /// Encoding must have ended, and nothing may write the records meanwhile.
    unsafe fn measure_noise(&self, work: &JobPart, scratch: &mut WorkerScratch) {
        if scratch.noise_of.replace(work.segment) == Some(work.segment) {
            return;
        }
        for matrix in 0..work.matrices {
            let kernel = self.multiplier(work, matrix);
            let noise = &mut *scratch.results[matrix].noise;
            if !kernel.is_estimated() {
                noise[..work.job.tokens].fill(Default::default());
                continue;
            }
            let measure = |first: usize, records: &[&[u8]]| {
                kernel.noise_of_each(records, &mut noise[first..])
            };
            let for_records = (&mut *scratch.own_records, &mut scratch.staging);
            // SAFETY: encoding has ended, and the caller rules out writers.
            unsafe { self.with_records(work, kernel, for_records, measure) };
        }
    }
}

impl Gemm for GateUp<'_> {
    const FINISHES_JOBS: bool = true;

    fn multiplier(&self, work: &JobPart, matrix: usize) -> Multiplier<'_> {
        let slice = &self.0.set.experts[work.job.expert][work.part];
        let gate = slice.gate.as_ref().filter(|_| matrix == 0);
        gate.unwrap_or(&slice.up)
            .multiplier(self.0.tokens.tier, work.job.expert_tokens)
    }

    fn shares_records(&self, kernel: Multiplier) -> bool {
        self.0.inputs.form.is_read_by(kernel)
    }

    unsafe fn with_records(
        &self,
        work: &JobPart,
        kernel: Multiplier,
        (room, staging): (&mut [u8], &mut Staging),
        visit: impl FnMut(usize, &[&[u8]]),
    ) {
        let assignments = self.0.schedule.jobs.assignments_of(work.job);
        // SAFETY: encoding has ended, and down, which overwrites the records, has not begun.
        unsafe { (self.0.inputs).with_records(assignments, kernel, room, staging, visit) }
    }

    fn prefetch(&self, work: &JobPart, strips: &Range<usize>) {
        let kernels = self.0.kernels(work);
        if kernels.estimates_readers() {
            dispatch(self.0.isa, PrefetchProfiles(&kernels, strips));
        }
    }

    /// Writes the activations of the worker's products, and the errors that they have.
    unsafe fn epilogue(&self, work: &JobPart, strips: &Range<usize>, scratch: &mut WorkerScratch) {
        // SAFETY: encoding has ended, and down has not begun.
        unsafe { self.measure_noise(work, scratch) };
        let phases = self.0;
        let config = &phases.set.plan.config;
        let kernels = phases.kernels(work);
        let up = kernels.up.matrix;
        let gate = kernels.gate.map_or(up, |gate| gate.matrix);
        let [gate_results, up_results] = gate_and_up(work, &scratch.results);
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
        let assignments = phases.schedule.jobs.assignments_of(work.job).iter();
        let record_bytes = phases.schedule.slice(work.job, work.part).record_bytes;
        let places = phases.schedule.activations(work, strips);
        for (index, (assignment, [values, errors])) in assignments.zip(places).enumerate() {
            let factor = if phases.weighs_input(work.job) {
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
                    // SAFETY: only this epilogue has the errors of these strips.
                    out: unsafe { phases.activations.write(errors) },
                });
            // SAFETY: only this epilogue has the values of these strips, which lie apart from their errors.
            let out: &mut [f32] = unsafe { phases.activations.write(values) };
            let activate = Activate {
                activation: config.activation_of(phases.is_shared(work.job)),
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
            dispatch(phases.isa, activate);
        }
    }

    /// Replaces the f32 activations of a job and part with their encoding, and writes the
    /// estimates of their errors in the output.
    unsafe fn finish_job(&self, work: &JobPart, scratch: &mut WorkerScratch) {
        let phases = self.0;
        let kernels = phases.kernels(work);
        let size = phases.schedule.slice(work.job, work.part);
        let down = kernels.down;
        let form = &down.matrix.form;
        let estimates_readers = kernels.estimates_readers();
        // SAFETY: the job's epilogues have ended, and no other job or part has these bytes.
        let records: &mut [u8] = unsafe {
            phases
                .activations
                .write(phases.schedule.records(work.job, work.part))
        };
        let records = records.chunks_exact_mut(size.record_bytes);
        let assignments = phases.schedule.jobs.assignments_of(work.job);
        for (index, (record, assignment)) in records.zip(assignments).enumerate() {
            if let Some(rotation) = &phases.set.rotation {
                let values = bytemuck::cast_slice_mut(&mut record[..size.errors_at()]);
                dispatch(phases.isa, Rotate(rotation, &mut values[..form.inputs]));
            }
            let (values, errors) = record.split_at(size.errors_at());
            let values: &[f32] = bytemuck::cast_slice(values);
            let summary = (estimates_readers || down.is_estimated()).then(|| {
                let errors =
                    estimates_readers.then(|| &bytemuck::cast_slice(errors)[..size.strips]);
                dispatch(
                    phases.isa,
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
                values: staging.load(phases.isa, token, form.order.as_ref(), form.layout.steps),
                residuals: form.residuals(),
                record,
            };
            dispatch(phases.isa, encode);

            let Some((of_activations, signal)) = summary else {
                continue;
            };
            // An activation is about the product of two outputs, so it shrinks with both.
            let [of_gate, of_up] = gate_and_up(work, &scratch.results).map(|it| it.noise[index]);
            let noise = down.noise(record).after(of_up).after(of_gate);
            let profile = down.matrix.profile();
            let mut estimate = Estimate::of_product(profile, noise, signal).plus(&of_activations);
            if !phases.weighs_input(work.job) {
                estimate = estimate.times(assignment.weight);
            }
            let bytes = phases.schedule.estimate(assignment, work.part);
            // SAFETY: each assignment has an estimate of its own in each part, and is in one job.
            let place = unsafe { phases.estimates.write(bytes) };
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
