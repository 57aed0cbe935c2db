//! Running a whole layer: the router's product, top-k, then the experts.

use moe_core::internal::{FEW_TOKENS, Floats, FloatsMut, Linear};
use moe_core::{Batch, Error, Experts, Float, Result, Workspace};
use moe_router::Router;

/// Tokens are routed in chunks whose logits take at most about this many bytes.
const CHUNK_BYTES: usize = 16 << 20;
/// Tokens in one task of top-k.
const TASK_TOKENS: usize = 64;

pub(crate) struct Routing {
    pub logits: Linear,
    pub router: Router,
    /// In a hash layer, the experts of each token id.
    pub table: Option<Vec<i32>>,
    pub shared_gate: Option<Linear>,
    pub experts: usize,
    pub top_k: usize,
}

impl Routing {
    pub fn chunk(&self, tokens: usize) -> usize {
        tokens.min(CHUNK_BYTES / (4 * (self.experts + 2 * self.top_k + 1)))
    }

    /// Words of logits, of spare room for them, of ids, of weights and of shared weights.
    fn sizes(&self, tokens: usize) -> [usize; 5] {
        [
            tokens * self.experts,
            tokens.min(FEW_TOKENS) * self.experts,
            tokens * self.top_k,
            tokens * self.top_k,
            tokens,
        ]
    }

    pub fn scratch_bytes(&self, tokens: usize) -> usize {
        4 * self.sizes(self.chunk(tokens)).iter().sum::<usize>()
    }
}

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
        self.forward_erased(workspace, Floats::new(hidden), None, FloatsMut::new(output))
    }

    /// As [`Self::forward`], given each token's id in the vocabulary. Layers that do not route by it ignore it.
    pub fn forward_with_ids<I: Float, O: Float>(
        &self,
        workspace: &mut Workspace,
        hidden: &[I],
        input_ids: &[i64],
        output: &mut [O],
    ) -> Result<()> {
        self.forward_erased(
            workspace,
            Floats::new(hidden),
            Some(input_ids),
            FloatsMut::new(output),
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
        hidden: Floats,
        input_ids: Option<&[i64]>,
        mut output: FloatsMut,
    ) -> Result<()> {
        let tokens = self.experts.tokens_in(hidden.count(), output.count())?;
        let width = self.experts.hidden_size();
        if let Some(table) = &self.routing.table {
            let found = |found: &dyn std::fmt::Display| {
                Error::mismatch(
                    "input_ids",
                    format_args!("{tokens} token ids for this hash layer"),
                    found,
                )
            };
            let ids = input_ids.ok_or_else(|| found(&"none"))?;
            let vocabulary = table.len() / self.routing.top_k;
            if ids.len() != tokens {
                return Err(found(&ids.len()));
            } else if let Some(id) = ids
                .iter()
                .find(|&&id| !(0..vocabulary as i64).contains(&id))
            {
                return Err(Error::mismatch(
                    "input_ids",
                    format_args!("0 to {}", vocabulary - 1),
                    id,
                ));
            }
        }
        let chunk = self.routing.chunk(tokens);
        workspace.with_routing(self.routing.scratch_bytes(tokens), |workspace, scratch| {
            (0..tokens).step_by(chunk.max(1)).try_for_each(|first| {
                let values = first * width..tokens.min(first + chunk) * width;
                let input_ids = input_ids.and_then(|ids| ids.get(first..)).unwrap_or(&[]);
                let batch = self.route(
                    hidden.slice(values.clone()),
                    input_ids,
                    bytemuck::cast_slice_mut(scratch),
                )?;
                self.experts
                    .forward_erased(workspace, batch, output.slice(values))
            })
        })
    }

    fn route<'a>(
        &self,
        hidden: Floats<'a>,
        input_ids: &[i64],
        mut scratch: &'a mut [f32],
    ) -> Result<Batch<'a>> {
        let routing = &self.routing;
        let isa = self.experts.isa();
        let threads = self.experts.threads();
        let sizes = routing.sizes(hidden.count() / self.experts.hidden_size());
        let [logits, spare, ids, weights, shared] = sizes.map(|len| {
            scratch
                .split_off_mut(..len)
                .expect("sized for a whole chunk")
        });
        let ids = bytemuck::cast_slice_mut::<_, i32>(ids);
        let pairs = TASK_TOKENS * routing.top_k;
        routing
            .logits
            .forward(isa, threads, hidden, logits, spare)?;
        if let Some(table) = &routing.table {
            let rows = input_ids
                .iter()
                .map(|&token| &table[token as usize * routing.top_k..][..routing.top_k]);
            ids.chunks_mut(routing.top_k)
                .zip(rows)
                .for_each(|(ids, row)| ids.copy_from_slice(row));
        }
        let tasks = logits
            .chunks(TASK_TOKENS * routing.experts)
            .zip(ids.chunks_mut(pairs).zip(weights.chunks_mut(pairs)));
        threads.each(tasks, |(logits, (ids, weights))| match routing.table {
            Some(_) => routing.router.weigh(logits, ids, weights),
            None => routing.router.route(logits, ids, weights),
        })?;
        let Some(gate) = &routing.shared_gate else {
            return Ok(Batch::erased(hidden, ids, weights));
        };
        gate.forward(isa, threads, hidden, shared, spare)?;
        shared
            .iter_mut()
            .for_each(|logit| *logit = 1.0 / (1.0 + (-*logit).exp()));
        Ok(Batch::erased(hidden, ids, weights).shared_weights(shared))
    }
}

impl std::fmt::Debug for Layer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Layer").field(&self.experts).finish()
    }
}
