//! What the tasks of a pass's phases do: encode the tokens, run gate and [`up`], and then, a band of
//! columns at a time, run [`down`] and [`sum`] each token's experts.
//!
//! A barrier separates the phases. Within one, tasks write the disjoint bytes that the schedule
//! gives them.
#![allow(unsafe_code)]

mod down;
mod inputs;
mod multiply;
mod sum;
mod up;

use super::ExpertSet;
use super::expert::Slice;
use super::schedule::{Job, PassTokens, Product, Schedule, Stage, StageTables, Work};
use super::scratch::Scratch;
use crate::base::{Dtype, FloatSlice, FloatSliceMut, Result};
use crate::matmul::{Estimate, Multiplier};
use crate::simd::Isa;
use crate::sys::{Crew, DisjointBytes, take};
use inputs::Inputs;

/// Some tokens of a chunk, on the kernels of one tier.
pub(super) struct Pass<'a> {
    pub tokens: PassTokens<'a>,
    pub hidden: FloatSlice<'a>,
    pub output: FloatSliceMut<'a>,
    /// They are overwritten. See [`Schedule::estimate`].
    pub estimates: &'a mut [Estimate],
}

/// A pass on its way through a layer.
pub(super) struct Phases<'a> {
    set: &'a ExpertSet<'a>,
    isa: Isa,
    scratch: &'a Scratch,
    schedule: Schedule<'a>,
    tokens: PassTokens<'a>,
    inputs: Inputs<'a>,
    activations: DisjointBytes<'a>,
    estimates: DisjointBytes<'a>,
    shared_strips: DisjointBytes<'a>,
    /// A band of each expert's weighted outputs. They take the place of the inputs.
    expert_outputs: DisjointBytes<'a>,
    output: DisjointBytes<'a>,
    output_dtype: Dtype,
}

impl<'a> Phases<'a> {
    /// `memory` is the scratch that follows the schedule's tables.
    pub fn new(
        set: &'a ExpertSet<'a>,
        schedule: Schedule<'a>,
        pass: Pass<'a>,
        scratch: &'a Scratch,
        mut memory: &'a mut [u8],
    ) -> Self {
        pass.estimates.fill(Estimate::default());
        let wanted = take(&mut memory, scratch.wanted);
        let mut region = |bytes| DisjointBytes::new(take(&mut memory, bytes));
        let activations = region(scratch.activations);
        let shared_strips = region(scratch.shared_strips);
        let inputs_or_outputs = region(scratch.inputs_or_outputs);
        Self {
            set,
            isa: set.plan.isa(),
            scratch,
            inputs: Inputs::new(
                set,
                &schedule,
                pass.tokens,
                pass.hidden,
                wanted,
                inputs_or_outputs,
            ),
            schedule,
            tokens: pass.tokens,
            activations,
            estimates: DisjointBytes::new(bytemuck::cast_slice_mut(pass.estimates)),
            shared_strips,
            expert_outputs: inputs_or_outputs,
            output_dtype: pass.output.dtype,
            output: DisjointBytes::new(pass.output.bytes),
        }
    }

    /// Whether the error of any kernel of the pass is estimated.
    pub fn is_estimated(&self) -> bool {
        self.schedule.jobs.iter().any(|job| {
            let mut matrices = self.set.experts[job.expert]
                .iter()
                .flat_map(Slice::matrices);
            matrices.any(|matrix| {
                matrix
                    .multiplier(self.tokens.tier, job.expert_tokens)
                    .is_estimated()
            })
        })
    }

    pub fn run(self, crew: &mut Crew, tables: &mut StageTables) -> Result<()> {
        // SAFETY: each phase ends before the next starts, and they come in the order that they ask
        // for. Nothing else has the scratch or the output.
        unsafe {
            // Beside a GPU it is common for no expert to be left.
            if self.schedule.jobs.is_empty() {
                return self.sum(crew, &(0..self.set.layout.hidden_strips()));
            }
            self.inputs.encode(crew, self.scratch.worker)?;
            self.multiply(crew, &Stage::new(&self.schedule, Product::Up, tables))?;
            for band in self.schedule.bands() {
                let down = Product::Down(band.clone());
                self.multiply(crew, &Stage::new(&self.schedule, down, tables))?;
                self.sum(crew, &band)?;
            }
        }
        Ok(())
    }

    /// The three matrices of a job and part, with their kernels.
    fn kernels(&self, work: &Work) -> Slice<Multiplier<'a>> {
        let slice = &self.set.experts[work.job.expert][work.part];
        slice.map(|matrix| matrix.multiplier(self.tokens.tier, work.job.expert_tokens))
    }

    /// Whether a job's routing weights multiply its input rather than its output.
    fn weighs_input(&self, job: &Job) -> bool {
        self.set.plan.config.weight_on_input && !self.is_shared(job)
    }

    fn is_shared(&self, job: &Job) -> bool {
        self.set.layout.shared() == Some(job.expert)
    }
}
