//! Layers that run on their owner's weights, with no copy.

use super::expert::Slice;
use super::layout::LayerLayout;
use super::{AnyLinear, Batch, CheckedLinear, ExpertSet, LinearConfig, Plan, Weights};
use crate::base::{Float, FloatSlice, FloatSliceMut, Result};
use crate::matmul::{Backend, MatrixPlan, Workspace};
use crate::tensor::Projection;
use std::fmt;

impl Plan {
    /// Has `backend` check the weights as [`Self::check`] does, and gives experts that run on those very
    /// bytes. No weight is read before a token needs it, so a mapped file stays on its disk until then.
    ///
    /// The weights must be in memory, as floats or ggml's blocks, with the inputs of each output side by
    /// side. The options for parts and for the cache do not apply.
    pub fn in_place<'a>(
        &self,
        backend: &dyn Backend,
        weights: &Weights<'a>,
    ) -> Result<InPlaceExperts<'a>> {
        let mut plan = self.clone();
        plan.options.parts = 1;
        let checked = plan.check(backend, weights)?;
        let kernels = plan.options.kernels()?;
        let mut in_place = |plan: &MatrixPlan<'a>| plan.in_place(&kernels);
        let mut experts = Vec::with_capacity(checked.experts.len());
        for Slice { gate, up, down } in checked.experts.iter().flatten() {
            // Down comes first, since its format can be the reason why the others' rows are reordered.
            experts.push(vec![Slice {
                down: in_place(down)?,
                gate: gate.as_ref().map(&mut in_place).transpose()?,
                up: in_place(up)?,
            }]);
        }
        let layout = LayerLayout::new(&plan, 1, &experts, checked.layout.has_shared);
        let set = ExpertSet::new(plan, layout, experts)?;
        Ok(InPlaceExperts { set })
    }
}

/// The experts of one layer, on weights that they borrow. Any number of threads may share them.
/// [`Plan::in_place`] builds them.
///
/// They keep the same error budget as [`Experts`](super::Experts). The tables for that are made at each
/// expert's first use, so a call that is the first to reach an expert is slower, and allocates. A weight
/// that is NaN or infinite is not refused, and makes the tokens that meet it NaN or infinite.
pub struct InPlaceExperts<'a> {
    set: ExpertSet<'a>,
}

impl<'a> InPlaceExperts<'a> {
    /// Overwrites `output`, `[T, H]`, with each token's weighted sum of its experts.
    ///
    /// On one instruction set, the same call gives the same bits with any number of threads.
    pub fn forward<T: Float>(
        &self,
        workspace: &mut Workspace,
        batch: Batch,
        output: &mut [T],
    ) -> Result<()> {
        self.set
            .forward(workspace, batch, FloatSliceMut::new(output))
    }

    /// Bytes of [`Workspace`] that a batch of `tokens` needs.
    pub fn scratch_bytes(&self, tokens: usize) -> usize {
        self.set.scratch_size(tokens).bytes()
    }

    /// The experts with all that a [host](crate::host) can do with them.
    pub fn into_host(self) -> ExpertSet<'a> {
        self.set
    }
}

impl LinearConfig {
    /// As [`Plan::in_place`], for a weight of `[out_features, in_features]`.
    pub fn in_place<'a>(
        &self,
        backend: &dyn Backend,
        weight: impl Into<Projection<'a>>,
    ) -> Result<InPlaceLinear<'a>> {
        let CheckedLinear { plan, mut options } = self.check(backend, weight)?;
        options.parts = 1;
        let matrix = plan.in_place(&options.kernels()?)?;
        Ok(InPlaceLinear(AnyLinear { matrix, options }))
    }
}

/// A dense layer on a weight that it borrows, as [`InPlaceExperts`] do. [`LinearConfig::in_place`] builds
/// one.
pub struct InPlaceLinear<'a>(AnyLinear<'a>);

impl<'a> InPlaceLinear<'a> {
    /// Overwrites `output`, `[T, out_features]`, with the result for `input`, `[T, in_features]`.
    pub fn forward<I: Float, O: Float>(
        &self,
        workspace: &mut Workspace,
        input: &[I],
        output: &mut [O],
    ) -> Result<()> {
        (self.0).forward(
            workspace,
            FloatSlice::new(input),
            FloatSliceMut::new(output),
        )
    }

    /// Bytes of [`Workspace`] that a batch of `tokens` needs.
    pub fn scratch_bytes(&self, tokens: usize) -> usize {
        self.0.scratch_size(tokens).bytes()
    }

    /// The layer with all that a [host](crate::host) can do with it.
    pub fn into_host(self) -> AnyLinear<'a> {
        self.0
    }
}

impl fmt::Debug for InPlaceExperts<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InPlaceExperts")
            .field("config", &self.set.plan.config)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for InPlaceLinear<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [out_features, in_features] = self.0.matrix.shape();
        f.debug_struct("InPlaceLinear")
            .field("in_features", &in_features)
            .field("out_features", &out_features)
            .finish_non_exhaustive()
    }
}
