//! The router. The GIL is released for the work.

use crate::{Raise, array::Array};
use moe_kernels::{Rule, Scoring};
use pyo3::prelude::*;

/// Sigmoid scores with a selection bias. `groups` is all of them and those kept; `ids` and
/// `weights` are filled.
#[pyfunction]
#[allow(clippy::too_many_arguments)]
pub fn grouped_topk(
    py: Python,
    logits: &Array,
    bias: Option<&Array>,
    groups: [usize; 2],
    renormalize: bool,
    scale: f32,
    ids: &Array,
    weights: &Array,
) -> PyResult<()> {
    let (&[_, experts], &[_, top_k]) = (&logits.shape[..], &ids.shape[..]) else {
        return Err(logits.wrong("shape [tokens, experts]", &logits.shape));
    };
    let mut rule = Rule::new(experts, top_k)
        .scoring(Scoring::Sigmoid)
        .groups(groups[0], groups[1])
        .renormalize(renormalize)
        .scale(scale);
    if let Some(bias) = bias {
        rule = rule.bias(&bias.require_shape(&[experts])?.to_f32()?);
    }
    let (router, values) = (rule.build().raise()?, logits.floats()?);
    let chosen = bytemuck::try_cast_slice_mut(ids.output(&[logits, weights])?)
        .map_err(|why| ids.wrong("I32", why))?;
    let shares = bytemuck::try_cast_slice_mut(weights.output(&[logits])?)
        .map_err(|why| weights.wrong("F32", why))?;
    crate::work::detached(py, || router.route_erased(values, chosen, shares))
}
