//! What becomes of the products of gate and up: the activation, an estimate of what rounding has done
//! to it, and its encoding for down.

use super::Phases;
use super::gemm::Gemm;
use crate::base::FloatSlice;
use crate::format::N_TILE;
use crate::matmul::{
    Encoding, Estimate, Multiplier, NTileErrors, Staging, WeightStats, encode, weighted_norm,
};
use crate::moe::activate::{Activate, Propagate};
use crate::moe::expert::Slice;
use crate::moe::rotation::rotate;
use crate::moe::schedule::JobPart;
use crate::moe::scratch::{Results, WorkerScratch};
use crate::moe::vector::Products;
use crate::simd::{Isa, Simd, dispatch};
use std::ops::Range;

/// The kernels of a task's three matrices.
type Kernels<'a> = Slice<Multiplier<'a>>;

impl Kernels<'_> {
    fn estimates_gate_or_up(&self) -> bool {
        self.gate_and_up().any(|matrix| matrix.is_estimated())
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
    /// Encoding must have ended, and nothing may write the encoded tokens meanwhile.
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
            let measure = |first: usize, encoded_tokens: &[&[u8]]| {
                kernel.noise_of_each(encoded_tokens, &mut noise[first..])
            };
            let buffers = (&mut *scratch.own_encoded, &mut scratch.staging);
            // SAFETY: encoding has ended, and the caller rules out writers.
            unsafe { self.with_encoded_tokens(work, kernel, buffers, measure) };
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

    fn shares_encoding(&self, kernel: Multiplier) -> bool {
        self.0.inputs.form.is_read_by(kernel)
    }

    unsafe fn with_encoded_tokens(
        &self,
        work: &JobPart,
        kernel: Multiplier,
        (buffer, staging): (&mut [u8], &mut Staging),
        visit: impl FnMut(usize, &[&[u8]]),
    ) {
        let assignments = self.0.schedule.jobs.assignments_of(work.job);
        // SAFETY: encoding has ended, and down, which overwrites the encoded tokens, has not begun.
        unsafe { (self.0.inputs).with_encoded_tokens(assignments, kernel, buffer, staging, visit) }
    }

    fn prefetch(&self, work: &JobPart, n_tiles: &Range<usize>) {
        let kernels = self.0.kernels(work);
        if kernels.estimates_gate_or_up() {
            dispatch!(self.0.isa, |s| {
                for kernel in kernels.matrices() {
                    kernel.prefetch_stats(s, n_tiles);
                }
            });
        }
    }

    /// Writes the activations of the worker's products, and the errors that they have.
    unsafe fn epilogue(&self, work: &JobPart, n_tiles: &Range<usize>, scratch: &mut WorkerScratch) {
        // SAFETY: encoding has ended, and down has not begun.
        unsafe { self.measure_noise(work, scratch) };
        let phases = self.0;
        let config = &phases.set.plan.config;
        let kernels = phases.kernels(work);
        let up = kernels.up.matrix;
        let gate = kernels.gate.map_or(up, |gate| gate.matrix);
        let [gate_results, up_results] = gate_and_up(work, &scratch.results);
        let all_stats = kernels.estimates_gate_or_up().then(|| {
            let down = kernels.down.matrix.stats();
            let down_inputs = &down.inputs()[2 * n_tiles.start..2 * n_tiles.end];
            (
                gate.stats().rows(n_tiles),
                up.stats().rows(n_tiles),
                down_inputs,
                down.norm(),
            )
        });
        let pitch = n_tiles.len() * N_TILE;
        let assignments = phases.schedule.jobs.assignments_of(work.job).iter();
        let encoded_bytes = phases.schedule.slice(work.job, work.part).encoded_bytes;
        let places = phases.schedule.activations(work, n_tiles);
        for (index, (assignment, [values, errors])) in assignments.zip(places).enumerate() {
            let factor = if phases.weighs_input(work.job) {
                assignment.weight
            } else {
                1.0
            };
            let propagate =
                all_stats.map(|(gate_rows, up_rows, down_inputs, down_norm)| Propagate {
                    gate_noise: gate_results.noise[index].times(factor),
                    gate_rows,
                    up_noise: up_results.noise[index].times(factor),
                    up_rows,
                    down_inputs,
                    down_norm,
                    // SAFETY: only this epilogue has the errors of these N tiles.
                    out: unsafe { phases.activations.write(errors) },
                });
            // SAFETY: only this epilogue has the values of these N tiles, which lie apart from their errors.
            let out: &mut [f32] = unsafe { phases.activations.write(values) };
            let activate = Activate {
                activation: config.activation_of(phases.is_shared(work.job)),
                gate: Products {
                    values: &gate_results.products[index * pitch..][..pitch],
                    bias: gate.bias(n_tiles),
                },
                up: Products {
                    values: &up_results.products[index * pitch..][..pitch],
                    bias: up.bias(n_tiles),
                },
                factor,
                limit: config.clamp,
                next_out: out.as_ptr().wrapping_byte_add(encoded_bytes),
                out,
                propagate,
            };
            activate.run(phases.isa);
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
        let estimates_gate_or_up = kernels.estimates_gate_or_up();
        // SAFETY: the job's epilogues have ended, and no other job or part has these bytes.
        let encoded_tokens: &mut [u8] = unsafe {
            phases
                .activations
                .write(phases.schedule.encoded_tokens(work.job, work.part))
        };
        let encoded_tokens = encoded_tokens.chunks_exact_mut(size.encoded_bytes);
        let assignments = phases.schedule.jobs.assignments_of(work.job);
        for (index, (encoded, assignment)) in encoded_tokens.zip(assignments).enumerate() {
            if let Some(rotation) = &phases.set.rotation {
                let values = bytemuck::cast_slice_mut(&mut encoded[..size.errors_at()]);
                rotate(phases.isa, rotation, &mut values[..form.inputs]);
            }
            let (values, errors) = encoded.split_at(size.errors_at());
            let values: &[f32] = bytemuck::cast_slice(values);
            let summary = (estimates_gate_or_up || down.is_estimated()).then(|| {
                let errors =
                    estimates_gate_or_up.then(|| &bytemuck::cast_slice(errors)[..size.n_tiles]);
                summarize(
                    phases.isa,
                    down.matrix.stats(),
                    down.encoding(),
                    values,
                    errors,
                )
            });

            let token = FloatSlice::new(&values[..form.inputs]);
            let staging = &mut scratch.staging;
            let values = staging.load(phases.isa, token, form.order.as_ref(), form.layout.k_tiles);
            encode(
                phases.isa,
                down.encoding(),
                form.residuals(),
                values,
                encoded,
            );

            let Some((of_activations, signal)) = summary else {
                continue;
            };
            // An activation is about the product of two outputs, so it inherits the errors in magnitude of both.
            let [of_gate, of_up] = gate_and_up(work, &scratch.results).map(|it| it.noise[index]);
            let noise = down.noise(encoded).after(of_up).after(of_gate);
            let stats = down.matrix.stats();
            let mut estimate = Estimate::of_product(stats, noise, signal).plus(&of_activations);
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

/// Gives the error that a token's activations bring to the output, and the squared norm that the
/// output would have if their terms were independent.
fn summarize(
    isa: Isa,
    down: &WeightStats,
    encoding: Encoding,
    values: &[f32],
    errors: Option<&[NTileErrors]>,
) -> (Estimate, f64) {
    dispatch!(isa, |s| {
        let values = values.as_chunks().0;
        let norm = weighted_norm(s, values, down.norm(), down.inputs());
        let estimate = match errors {
            Some(errors) if encoding == Encoding::Bf16 => {
                Estimate::of_n_tiles(s, down, errors).with_bf16_rounding(s, down, errors, values)
            }
            Some(errors) => Estimate::of_n_tiles(s, down, errors),
            None => Estimate::default(),
        };
        (estimate, f64::from(norm).powi(2))
    })
}
