//! The phases of one pass through a layer of experts, and the buffers between them.

use super::down::Down;
use super::gemm::Gemm;
use super::inputs::{Inputs, TokenForm};
use super::up::GateUp;
use crate::base::{Dtype, FloatSlice, FloatSliceMut, Result};
use crate::matmul::{Estimate, Multiplier};
use crate::moe::ExpertSet;
use crate::moe::expert::Slice;
use crate::moe::schedule::{Job, JobPart, PassTokens, PlanTables, Schedule};
use crate::moe::scratch::{Scratch, encoded_bytes};
use crate::simd::Isa;
use crate::sys::{DisjointBytes, Team, take};

/// What a pass reads and writes for the tokens of its chunk.
pub struct Buffers<'a> {
    pub tokens: PassTokens<'a>,
    pub hidden: FloatSlice<'a>,
    pub output: FloatSliceMut<'a>,
    /// The pass overwrites these. See [`Schedule::estimate`].
    pub estimates: &'a mut [Estimate],
}

/// A pass on its way through a layer.
pub struct Phases<'a> {
    pub(super) set: &'a ExpertSet<'a>,
    pub(super) isa: Isa,
    pub(super) scratch: &'a Scratch,
    pub(super) schedule: Schedule<'a>,
    pub(super) tokens: PassTokens<'a>,
    pub(super) inputs: Inputs<'a>,
    pub(super) activations: DisjointBytes<'a>,
    pub(super) estimates: DisjointBytes<'a>,
    pub(super) shared_n_tiles: DisjointBytes<'a>,
    /// An output chunk of each expert's weighted outputs. They take the place of the inputs.
    pub(super) expert_outputs: DisjointBytes<'a>,
    pub(super) output: DisjointBytes<'a>,
    pub(super) output_dtype: Dtype,
}

impl<'a> Phases<'a> {
    /// `memory` is the scratch that follows the schedule's tables.
    pub fn new(
        set: &'a ExpertSet<'a>,
        schedule: Schedule<'a>,
        pass: Buffers<'a>,
        scratch: &'a Scratch,
        mut memory: &'a mut [u8],
    ) -> Self {
        pass.estimates.fill(Estimate::default());
        let wanted = take(&mut memory, scratch.wanted);
        let mut region = |bytes| DisjointBytes::new(take(&mut memory, bytes));
        let activations = region(scratch.activations);
        let shared_n_tiles = region(scratch.shared_n_tiles);
        let inputs_or_outputs = region(scratch.inputs_or_outputs);
        let (layout, tier) = (&set.layout, pass.tokens.tier);
        let form = TokenForm {
            isa: set.plan.isa(),
            width: layout.hidden,
            k_tiles: layout.hidden_n_tiles(),
            residuals: layout.residuals,
            order: None,
            encoded_bytes: encoded_bytes(layout, tier),
        };
        let gate_and_up = |job: &Job| {
            let (matrices, tokens) = (
                set.experts[job.expert].iter().flat_map(Slice::gate_and_up),
                job.expert_tokens,
            );
            matrices.map(move |matrix| matrix.multiplier(tier, tokens))
        };
        Self {
            set,
            isa: form.isa,
            scratch,
            inputs: Inputs::new(
                form,
                pass.hidden,
                &schedule.jobs,
                gate_and_up,
                wanted,
                inputs_or_outputs,
            ),
            schedule,
            tokens: pass.tokens,
            activations,
            estimates: DisjointBytes::new(bytemuck::cast_slice_mut(pass.estimates)),
            shared_n_tiles,
            expert_outputs: inputs_or_outputs,
            output_dtype: pass.output.dtype,
            output: DisjointBytes::new(pass.output.bytes),
        }
    }

    /// Whether the error of any kernel of the pass is estimated.
    pub fn is_estimated(&self) -> bool {
        self.schedule.jobs.list().iter().any(|job| {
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

    pub fn run(self, team: &mut Team, tables: &mut PlanTables) -> Result<()> {
        let (schedule, sizes) = (&self.schedule, self.scratch.worker);
        // SAFETY: `self` has the scratch and the output to itself. Each phase ends before the next starts,
        // and they come in the order that their own conditions name.
        unsafe {
            // Beside a GPU it is common for no expert to be left.
            if schedule.jobs.list().is_empty() {
                return self.sum(team, &(0..self.set.layout.hidden_n_tiles()));
            }
            self.inputs.encode(team, sizes)?;
            GateUp(&self).run(
                &schedule.gate_and_up(tables),
                self.shared_n_tiles,
                sizes,
                team,
            )?;
            for output_chunk in schedule.output_chunks() {
                Down(&self).run(
                    &schedule.down(&output_chunk, tables),
                    self.shared_n_tiles,
                    sizes,
                    team,
                )?;
                self.sum(team, &output_chunk)?;
            }
        }
        Ok(())
    }

    /// The three matrices of a job and part, with their kernels.
    pub(super) fn kernels(&self, work: &JobPart) -> Slice<Multiplier<'a>> {
        let slice = &self.set.experts[work.job.expert][work.part];
        slice.map(|matrix| matrix.multiplier(self.tokens.tier, work.job.expert_tokens))
    }

    /// Whether a job's routing weights multiply its input rather than its output.
    pub(super) fn weighs_input(&self, job: &Job) -> bool {
        self.set.plan.config.weight_on_input && !self.is_shared(job)
    }

    pub(super) fn is_shared(&self, job: &Job) -> bool {
        self.set.layout.shared() == Some(job.expert)
    }
}
