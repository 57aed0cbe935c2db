//! From hidden states to a routed batch: the router's product, top-k, and the shared expert's gate.

use moe_core::internal::{FloatSlice, FloatSliceMut, reserve, with_default_float_mode};
use moe_core::{
    Batch, Error, Linear, LinearConfig, Options, Projection, Result, Tensor, Workspace, bf16,
};
use moe_router::Router;
use std::ops::Range;
use std::sync::OnceLock;

/// Tokens are routed in chunks whose results take at most about this many bytes.
const CHUNK_BYTES: usize = 16 << 20;
/// Fewer tokens are routed sooner than another worker can join.
const TASK_TOKENS: usize = 16;

pub(crate) struct Routing {
    pub logits: Linear,
    pub router: Router,
    /// In a hash layer, the experts of each token id.
    pub table: Option<Vec<i32>>,
    pub shared_gate: Option<Linear>,
    pub top_k: usize,
}

/// A dense layer of `shape` from float tensors of any type. It keeps BF16 where that loses nothing.
pub(crate) fn logits_layer(
    weight: &Tensor,
    bias: Option<Tensor>,
    shape: [usize; 2],
    options: Options,
) -> Result<Linear> {
    let values = weight.expect_shape(&shape)?.to_finite()?;
    let mut narrow = Vec::new();
    let tensor = if values
        .iter()
        .all(|&value| bf16::from_f32(value).to_f32().to_bits() == value.to_bits())
    {
        reserve(&mut narrow, values.len(), weight.name())?;
        narrow.extend(values.iter().map(|&value| bf16::from_f32(value)));
        Tensor::new(&narrow, &shape)?
    } else {
        Tensor::new(&values, &shape)?
    };
    let mut projection = Projection::new(tensor.named(weight.name()));
    if let Some(bias) = bias {
        projection = projection.bias(bias);
    }
    let config = LinearConfig::new(shape[1], shape[0]).options(options);
    let linear = config
        .check(&moe_bf16::Bf16, projection)
        .and_then(|checked| checked.load());
    linear.map_err(|error| match error.kind() {
        moe_core::ErrorKind::OutOfMemory => error.about(weight.name()),
        _ => error,
    })
}

impl Routing {
    /// Bytes of a token's logits, ids, weights and shared weight.
    fn token_bytes(&self) -> usize {
        4 * (self.logits.out_features() + 2 * self.top_k + 1)
    }

    /// The most tokens that are routed at once.
    pub fn chunk(&self, tokens: usize) -> usize {
        tokens.min(CHUNK_BYTES / self.token_bytes())
    }

    /// Bytes of the results for a batch.
    pub fn result_bytes(&self, tokens: usize) -> usize {
        self.chunk(tokens) * self.token_bytes()
    }

    /// Refuses token ids that a hash layer cannot look up.
    pub fn check_input_ids(&self, input_ids: Option<&[i64]>, tokens: usize) -> Result<()> {
        let Some(table) = &self.table else {
            return Ok(());
        };
        let Some(ids) = input_ids.filter(|ids| ids.len() == tokens) else {
            let found = input_ids.map_or("none".into(), |ids| ids.len().to_string());
            return Err(Error::mismatch(
                "input_ids",
                format_args!("{tokens} token ids for this hash layer"),
                found,
            ));
        };
        let last = (table.len() / self.top_k) as i64 - 1;
        match ids.iter().find(|id| !(0..=last).contains(id)) {
            Some(id) => Err(Error::mismatch(
                "input_ids",
                format_args!("0 to {last}"),
                id,
            )),
            None => Ok(()),
        }
    }

    /// Routes a chunk, with its results in `results`.
    pub fn route<'a>(
        &self,
        workspace: &mut Workspace,
        hidden: FloatSlice<'a>,
        input_ids: &[i64],
        results: &'a mut [f32],
    ) -> Result<Batch<'a>> {
        let tokens = hidden.count() / self.logits.in_features();
        let experts = self.logits.out_features();
        let (logits, rest) = results.split_at_mut(tokens * experts);
        let (ids, rest) = rest.split_at_mut(tokens * self.top_k);
        let (weights, rest) = rest.split_at_mut(tokens * self.top_k);
        let ids: &mut [i32] = bytemuck::cast_slice_mut(ids);

        self.logits
            .forward_erased(workspace, hidden, FloatSliceMut::new(logits))?;
        if let Some(table) = &self.table {
            for (ids, &token) in ids.chunks_mut(self.top_k).zip(input_ids) {
                ids.copy_from_slice(&table[token as usize * self.top_k..][..self.top_k]);
            }
        }
        let failure = OnceLock::new();
        let choose = |run: Range<usize>, [ids, weights]: [&mut [i32]; 2]| {
            let logits = &logits[run.start * experts..run.end * experts];
            let weights = bytemuck::cast_slice_mut(weights);
            let outcome = match self.table {
                Some(_) => self.router.weigh(logits, ids, weights),
                None => self.router.route(logits, ids, weights),
            };
            if let Err(error) = outcome {
                failure.get_or_init(|| error);
            }
        };
        let choices = [&mut *ids, bytemuck::cast_slice_mut(weights)];
        workspace.each_run(self.logits.threads(), tokens, TASK_TOKENS, choices, choose)?;
        if let Some(error) = failure.into_inner() {
            return Err(error);
        }

        let batch = Batch::erased(hidden, ids, weights);
        let Some(gate) = &self.shared_gate else {
            return Ok(batch);
        };
        let shared = &mut rest[..tokens];
        gate.forward_erased(workspace, hidden, FloatSliceMut::new(shared))?;
        with_default_float_mode(|| {
            shared
                .iter_mut()
                .for_each(|logit| *logit = 1.0 / (1.0 + (-*logit).exp()))
        });
        Ok(batch.shared_weights(shared))
    }
}
