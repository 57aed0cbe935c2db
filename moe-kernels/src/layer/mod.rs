//! Running a whole layer: the router's product, top-k, then the experts.

mod batch;
mod builder;
mod model;

pub use batch::LayerBatch;
pub use builder::{CheckedLayer, LayerBuilder};
pub use model::Model;

use crate::routing::{Request, Routing};
use crate::wrapper::{Chunk, Chunking, Wrapper};
use moe_core::host::{FloatSliceMut, tokens_in};
use moe_core::{Experts, Float, Result, Workspace};

/// A model's MoE module, ready to run. Any number of threads may share it.
pub struct Layer {
    pub(crate) routing: Routing,
    pub(crate) experts: Experts,
    pub(crate) wrapper: Wrapper,
    pub(crate) chunking: Chunking,
}

impl Layer {
    /// Overwrites `output` with the module's result for `hidden`. Both are `[T, H]`.
    pub fn forward<I: Float, O: Float>(
        &self,
        workspace: &mut Workspace,
        hidden: &[I],
        output: &mut [O],
    ) -> Result<()> {
        self.forward_batch(workspace, LayerBatch::new(hidden), output)
    }

    /// As [`Self::forward`], for a batch that gives its routing, or asks for it.
    pub fn forward_batch<O: Float>(
        &self,
        workspace: &mut Workspace,
        batch: LayerBatch,
        output: &mut [O],
    ) -> Result<()> {
        self.forward_erased(workspace, batch, FloatSliceMut::new(output))
    }

    /// Whether the layer routes by token id, as DeepSeek-V4's first layers do.
    pub fn needs_input_ids(&self) -> bool {
        self.routing.needs_input_ids()
    }

    /// Whether token ids can change the result.
    pub fn reads_input_ids(&self) -> bool {
        self.routing.reads_input_ids()
    }

    /// Values in a token.
    pub fn hidden_size(&self) -> usize {
        self.routing.logits.in_features()
    }

    /// The routed experts that the router chooses from.
    pub fn expert_count(&self) -> usize {
        self.routing.logits.out_features()
    }

    /// Experts for each token.
    pub fn top_k(&self) -> usize {
        self.experts.top_k()
    }

    /// Bytes of packed weights, those of any latent projections included.
    pub fn weight_bytes(&self) -> usize {
        self.experts.weight_bytes() + self.wrapper.weight_bytes()
    }

    /// The routed and shared experts. With a [latent size](moe_checkpoint::Description::latent_size), just the
    /// routed ones.
    pub fn experts(&self) -> &Experts {
        &self.experts
    }

    /// As [`Self::forward_batch`], for a host that knows the type of its floats only at run time.
    pub fn forward_erased(
        &self,
        workspace: &mut Workspace,
        mut batch: LayerBatch,
        mut output: FloatSliceMut,
    ) -> Result<()> {
        let (width, top_k) = (self.hidden_size(), self.top_k());
        let tokens = tokens_in(width, batch.hidden.count(), output.count())?;
        batch.check(tokens * top_k, self.expert_count())?;
        if !batch.is_routed() {
            self.routing.check_input_ids(batch.input_ids, tokens)?;
        }
        let input_ids = batch.input_ids.unwrap_or(&[]);
        let most = self.chunking.tokens(tokens).max(1);
        workspace.with_routing(self.chunking.bytes(tokens), |workspace, buffer| {
            for first in (0..tokens).step_by(most) {
                let count = most.min(tokens - first);
                let values = first * width..(first + count) * width;
                let pairs = first * top_k..(first + count) * top_k;
                let chunk = Chunk {
                    hidden: batch.hidden.slice(values.clone()),
                    request: match batch.given(pairs.clone()) {
                        Some(given) => Request::Given(given),
                        None => Request::Choose(input_ids.get(first..).unwrap_or(&[])),
                    },
                    output: output.slice(values),
                    buffers: self.chunking.split(buffer, count),
                };
                let choice =
                    self.wrapper
                        .forward(workspace, &self.routing, &self.experts, chunk)?;
                batch.record(pairs, choice.pairs);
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
