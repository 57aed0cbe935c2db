//! The arguments of a call on a whole layer, beside its output.

use crate::routing::Pairs;
use moe_core::host::{FloatSlice, require_count, require_ids};
use moe_core::{Float, Result};
use std::ops::Range;

/// The tokens for [`Layer::forward_batch`](crate::Layer::forward_batch), with any routing that is
/// given for them, and where to report the routing that they took.
///
/// ```
/// use moe_kernels::{LayerBatch, Model, Workspace};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # moe_kernels::testing::Generated::small("qwen3_moe", "bf16").save(folder.path()).unwrap();
/// # let path = folder.path();
/// let layer = Model::open(path)?.layer(1).load()?;
/// let hidden = vec![0.5f32; 3 * layer.hidden_size()]; // three tokens
/// let (mut first, mut again) = (hidden.clone(), hidden.clone());
/// let workspace = &mut Workspace::new();
///
/// let (mut ids, mut weights) = (vec![0; 3 * layer.top_k()], vec![0.0; 3 * layer.top_k()]);
/// let mut counts = vec![0; layer.expert_count()];
/// let batch = LayerBatch::new(&hidden).report_routing(&mut ids, &mut weights).count_experts(&mut counts);
/// layer.forward_batch(workspace, batch, &mut first)?;
/// assert_eq!(counts[ids[0] as usize], 3);
///
/// layer.forward_batch(workspace, LayerBatch::new(&hidden).routing(&ids, &weights), &mut again)?;
/// assert_eq!(first, again);
/// # Ok::<(), moe_kernels::Error>(())
/// ```
pub struct LayerBatch<'a> {
    pub(crate) hidden: FloatSlice<'a>,
    pub(crate) input_ids: Option<&'a [i64]>,
    given: Option<Pairs<'a>>,
    report: Option<(&'a mut [i32], &'a mut [f32])>,
    counts: Option<&'a mut [u64]>,
}

impl<'a> LayerBatch<'a> {
    /// Hidden states `[T, H]`, which the layer's own router routes.
    pub fn new<T: Float>(hidden: &'a [T]) -> Self {
        Self::erased(FloatSlice::new(hidden), None)
    }

    /// Gives each token's id in the vocabulary. Hash layers need the ids, and they tell DeepSeek-V4.1 the
    /// tokens of images from those of text. Other layers ignore them.
    pub fn input_ids(self, input_ids: &'a [i64]) -> Self {
        Self {
            input_ids: Some(input_ids),
            ..self
        }
    }

    /// Gives expert ids and weights `[T, k]`, so that the router does not run. The weights are used as
    /// they are, and an id of -1 adds nothing. Any shared expert runs as usual.
    pub fn routing(self, ids: &'a [i32], weights: &'a [f32]) -> Self {
        Self {
            given: Some((ids, weights)),
            ..self
        }
    }

    /// Has the call overwrite `ids` and `weights`, `[T, k]`, with the routing that it used.
    pub fn report_routing(self, ids: &'a mut [i32], weights: &'a mut [f32]) -> Self {
        Self {
            report: Some((ids, weights)),
            ..self
        }
    }

    /// Has the call add to `counts`, `[E]`, how often it routed a token to each expert.
    pub fn count_experts(self, counts: &'a mut [u64]) -> Self {
        Self {
            counts: Some(counts),
            ..self
        }
    }

    /// As [`Self::new`] and [`Self::input_ids`], for a host that knows the type of its floats only at run time.
    pub fn erased(hidden: FloatSlice<'a>, input_ids: Option<&'a [i64]>) -> Self {
        Self {
            hidden,
            input_ids,
            given: None,
            report: None,
            counts: None,
        }
    }

    pub(crate) fn is_routed(&self) -> bool {
        self.given.is_some()
    }

    /// Refuses routing and reports that do not fit so many `pairs` of a token and one of `experts`.
    pub(crate) fn check(&self, pairs: usize, experts: usize) -> Result<()> {
        if let Some((ids, weights)) = self.given {
            require_count("expert ids", pairs, ids.len())?;
            require_count("routing weights", pairs, weights.len())?;
            require_ids(ids, experts)?;
        }
        if let Some((ids, weights)) = &self.report {
            require_count("reported ids", pairs, ids.len())?;
            require_count("reported weights", pairs, weights.len())?;
        }
        if let Some(counts) = &self.counts {
            require_count("expert counts", experts, counts.len())?;
        }
        Ok(())
    }

    /// Some `pairs` of the routing that is given, if any is.
    pub(crate) fn given(&self, pairs: Range<usize>) -> Option<Pairs<'a>> {
        let (ids, weights) = self.given?;
        Some((&ids[pairs.clone()], &weights[pairs]))
    }

    /// Reports the routing that some `pairs` have taken.
    pub(crate) fn record(&mut self, pairs: Range<usize>, (ids, weights): Pairs) {
        if let Some((all_ids, all_weights)) = &mut self.report {
            all_ids[pairs.clone()].copy_from_slice(ids);
            all_weights[pairs].copy_from_slice(weights);
        }
        if let Some(counts) = &mut self.counts {
            for id in ids.iter().filter_map(|&id| usize::try_from(id).ok()) {
                counts[id] = counts[id].wrapping_add(1);
            }
        }
    }
}

impl std::fmt::Debug for LayerBatch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LayerBatch")
            .field("input_ids", &self.input_ids)
            .field("routing", &self.given)
            .finish_non_exhaustive()
    }
}
