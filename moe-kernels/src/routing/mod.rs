//! From hidden states to a routed batch: the router's product, top-k, and the shared expert's gate.

mod load;

pub use load::rule_of;

use moe_core::host::{FloatSlice, FloatSliceMut, with_default_float_mode};
use moe_core::{Batch, Error, Linear, Result, Workspace};
use moe_router::Router;
use std::ops::Range;

/// Fewer tokens are routed sooner than another worker can join.
const TASK_TOKENS: usize = 16;

/// The ids and weights of some tokens' experts.
pub(crate) type Pairs<'a> = (&'a [i32], &'a [f32]);

pub(crate) struct Routing {
    pub logits: Linear,
    router: Router,
    /// In a hash layer, the experts of each token id.
    table: Option<Vec<i32>>,
    /// The token ids of images, with the router that chooses for those.
    images: Option<(Range<i64>, Router)>,
    shared_gate: Option<Linear>,
    top_k: usize,
}

/// Where the experts of some tokens come from.
#[derive(Clone, Copy)]
pub(crate) enum Request<'a> {
    /// From the router, with the ids of these tokens and any later ones, if the caller has given them.
    Choose(&'a [i64]),
    Given(Pairs<'a>),
}

/// The experts of some tokens.
pub(crate) struct Choice<'a> {
    pub pairs: Pairs<'a>,
    shared_weights: Option<&'a [f32]>,
}

impl<'a> Choice<'a> {
    /// The batch in which the experts get `hidden`.
    pub fn batch(&self, hidden: FloatSlice<'a>) -> Batch<'a> {
        let (ids, weights) = self.pairs;
        let batch = Batch::erased(hidden, ids, weights);
        self.shared_weights
            .map_or(batch, |it| batch.shared_weights(it))
    }
}

impl Routing {
    /// The f32 that hold a token's logits, ids, weights and shared weight.
    pub fn values_per_token(&self) -> usize {
        self.logits.out_features() + 2 * self.top_k + 1
    }

    pub fn needs_input_ids(&self) -> bool {
        self.table.is_some()
    }

    pub fn reads_input_ids(&self) -> bool {
        self.table.is_some() || self.images.is_some()
    }

    /// Refuses token ids that are too few or too many, or that a hash layer cannot look up.
    pub fn check_input_ids(&self, input_ids: Option<&[i64]>, tokens: usize) -> Result<()> {
        let count = input_ids.map(<[i64]>::len);
        let is_needed = self.needs_input_ids() || (self.reads_input_ids() && count.is_some());
        if is_needed && count != Some(tokens) {
            let kind = if self.table.is_some() {
                "hash layer"
            } else {
                "layer"
            };
            let expected = format!("{tokens} token ids for this {kind}");
            let found = count.map_or("none".into(), |count| count.to_string());
            return Err(Error::mismatch("input_ids", expected, found));
        }
        let (Some(table), Some(ids)) = (&self.table, input_ids) else {
            return Ok(());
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
        hidden: FloatSlice,
        request: Request<'a>,
        results: &'a mut [f32],
    ) -> Result<Choice<'a>> {
        let tokens = hidden.count() / self.logits.in_features();
        let (of_router, rest) = results.split_at_mut(tokens * (self.values_per_token() - 1));
        let pairs = match request {
            Request::Given(pairs) => pairs,
            Request::Choose(input_ids) => {
                self.run_router(workspace, hidden, input_ids, of_router)?
            }
        };
        let mut shared_weights = None;
        if let Some(gate) = &self.shared_gate {
            let shared = &mut rest[..tokens];
            gate.as_host()
                .forward(workspace, hidden, FloatSliceMut::new(shared))?;
            let sigmoid = |logit: &mut f32| *logit = 1.0 / (1.0 + (-*logit).exp());
            with_default_float_mode(|| shared.iter_mut().for_each(sigmoid));
            shared_weights = Some(&*shared);
        }
        Ok(Choice {
            pairs,
            shared_weights,
        })
    }

    /// `results` has room for each token's logits, ids and weights.
    fn run_router<'a>(
        &self,
        workspace: &mut Workspace,
        hidden: FloatSlice,
        input_ids: &[i64],
        results: &'a mut [f32],
    ) -> Result<Pairs<'a>> {
        let tokens = hidden.count() / self.logits.in_features();
        let experts = self.logits.out_features();
        let (logits, rest) = results.split_at_mut(tokens * experts);
        let (ids, weights) = rest.split_at_mut(tokens * self.top_k);
        let ids: &mut [i32] = bytemuck::cast_slice_mut(ids);

        self.logits
            .as_host()
            .forward(workspace, hidden, FloatSliceMut::new(logits))?;
        if let Some(table) = &self.table {
            for (ids, &token) in ids.chunks_mut(self.top_k).zip(input_ids) {
                ids.copy_from_slice(&table[token as usize * self.top_k..][..self.top_k]);
            }
        }
        let choose = |run: Range<usize>, [ids, weights]: [&mut [i32]; 2]| {
            let logits = &logits[run.start * experts..run.end * experts];
            let input_ids = input_ids.get(run).unwrap_or(&[]);
            self.choose(logits, input_ids, ids, bytemuck::cast_slice_mut(weights))
        };
        let choices = [&mut *ids, bytemuck::cast_slice_mut(weights)];
        workspace.try_each_run(self.logits.threads(), tokens, TASK_TOKENS, choices, choose)?;
        Ok((ids, weights))
    }

    /// Fills `weights`, and `ids` unless the table has. Without `input_ids`, all tokens are text.
    fn choose(
        &self,
        logits: &[f32],
        input_ids: &[i64],
        ids: &mut [i32],
        weights: &mut [f32],
    ) -> Result<()> {
        match self.table {
            Some(_) => self.router.weigh(logits, ids, weights)?,
            None => self.router.route(logits, ids, weights)?,
        }
        let Some((image_ids, router)) = &self.images else {
            return Ok(());
        };
        let tokens = input_ids
            .iter()
            .zip(logits.chunks(self.logits.out_features()));
        let choices = ids
            .chunks_mut(self.top_k)
            .zip(weights.chunks_mut(self.top_k));
        for ((input_id, logits), (ids, weights)) in tokens.zip(choices) {
            if image_ids.contains(input_id) {
                router.route(logits, ids, weights)?;
            }
        }
        Ok(())
    }
}
