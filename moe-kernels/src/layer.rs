//! Running a whole layer: the router's product, top-k, then the experts.

use crate::routing::Routing;
use moe_core::internal::{FloatSlice, FloatSliceMut};
use moe_core::{Experts, Float, Result, Workspace};

/// A model's MoE block, ready to run. Any number of threads may share it.
pub struct Layer {
    pub(crate) routing: Routing,
    pub(crate) experts: Experts,
}

impl Layer {
    /// Overwrites `output` with the block's result for `hidden`. Both are `[T, H]`.
    pub fn forward<I: Float, O: Float>(
        &self,
        workspace: &mut Workspace,
        hidden: &[I],
        output: &mut [O],
    ) -> Result<()> {
        self.forward_erased(
            workspace,
            FloatSlice::new(hidden),
            None,
            FloatSliceMut::new(output),
        )
    }

    /// As [`Self::forward`], given each token's id in the vocabulary. Layers that do not route by
    /// it ignore it.
    pub fn forward_with_ids<I: Float, O: Float>(
        &self,
        workspace: &mut Workspace,
        hidden: &[I],
        input_ids: &[i64],
        output: &mut [O],
    ) -> Result<()> {
        self.forward_erased(
            workspace,
            FloatSlice::new(hidden),
            Some(input_ids),
            FloatSliceMut::new(output),
        )
    }

    /// Whether the layer routes by token id, as DeepSeek-V4's first layers do.
    pub fn needs_input_ids(&self) -> bool {
        self.routing.table.is_some()
    }

    /// The routed and shared experts.
    pub fn experts(&self) -> &Experts {
        &self.experts
    }

    #[doc(hidden)]
    pub fn forward_erased(
        &self,
        workspace: &mut Workspace,
        hidden: FloatSlice,
        input_ids: Option<&[i64]>,
        mut output: FloatSliceMut,
    ) -> Result<()> {
        let tokens = self
            .experts
            .set()
            .tokens_in(hidden.count(), output.count())?;
        self.routing.check_input_ids(input_ids, tokens)?;
        let width = self.experts.hidden_size();
        let chunk = self.routing.chunk(tokens).max(1);
        workspace.with_routing(self.routing.result_bytes(tokens), |workspace, results| {
            let results = bytemuck::cast_slice_mut(results);
            for first in (0..tokens).step_by(chunk) {
                let values = first * width..tokens.min(first + chunk) * width;
                let input_ids = input_ids.and_then(|ids| ids.get(first..)).unwrap_or(&[]);
                let batch = self.routing.route(
                    workspace,
                    hidden.slice(values.clone()),
                    input_ids,
                    results,
                )?;
                self.experts
                    .forward_erased(workspace, batch, output.slice(values))?;
            }
            Ok(())
        })
    }
}

impl std::fmt::Debug for Layer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Layer").field(&self.experts).finish()
    }
}
