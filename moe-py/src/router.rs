//! The router. The GIL is released for the work.

use crate::array::Array;
use crate::errors::Raise;
use crate::loan::Loan;
use crate::scratch::with_workspace;
use crate::threads::Threads;
use crate::torch;
use moe_kernels::{Rule, Scoring, Workspace};
use pyo3::prelude::*;
use std::ops::Range;

/// Fewer logits are routed sooner than another thread can join.
const TASK_LOGITS: usize = 1 << 13;

/// DeepSeek-V3's rule: whether to renormalize, the groups, those that are kept, and the scale.
type Settings = (bool, usize, usize, f32);

/// Sigmoid scores with a selection bias. `ids` and `weights` are filled.
///
/// `threads` is called for its result only if the batch is long enough to share out.
#[pyfunction]
pub fn grouped_topk(
    logits: &Array,
    bias: Option<&Array>,
    settings: Settings,
    threads: &Bound<PyAny>,
    ids: &Array,
    weights: &Array,
) -> PyResult<()> {
    let (&[tokens, experts], &[_, top_k]) = (&logits.shape[..], &ids.shape[..]) else {
        return Err(logits.wrong("shape [tokens, experts]", &logits.shape));
    };
    let (renormalize, groups, kept, scale) = settings;
    let mut rule = Rule::new(experts, top_k)
        .scoring(Scoring::Sigmoid)
        .groups(groups, kept)
        .renormalize(renormalize)
        .scale(scale);
    if let Some(bias) = bias {
        rule = rule.bias(&bias.require_shape(&[experts])?.to_f32()?);
    }
    let loan = Loan::default();
    let (router, values) = (rule.build().raise()?, loan.floats(logits)?);
    let chosen = loan.elements_mut::<i32>(ids.require_shape(&[tokens, top_k])?)?;
    let shares = loan.elements_mut::<f32>(weights.require_shape(&ids.shape)?)?;

    let py = threads.py();
    let task_tokens = TASK_LOGITS.div_ceil(experts);
    if tokens <= task_tokens {
        return loan.run(py, || router.route_erased(values, chosen, shares));
    }
    let threads = threads.call0()?.cast_into::<Threads>()?;
    let threads = &threads.get().0;
    let route = |run: Range<usize>, [ids, weights]: [&mut [i32]; 2]| {
        let logits = values.slice(run.start * experts..run.end * experts);
        router.route_erased(logits, ids, bytemuck::cast_slice_mut(weights))
    };
    let results = [chosen, bytemuck::cast_slice_mut(shares)];
    let run = |workspace: &mut Workspace| {
        workspace.try_each_run(threads, tokens, task_tokens, results, route)
    };
    loan.run(py, || with_workspace(run))
}

/// The ids and weights for [plain](torch::plain) tensors and plain numbers, and otherwise `None`.
#[pyfunction]
pub fn grouped_topk_of_plain<'py>(
    states: &Bound<PyAny>,
    logits: &Bound<'py, PyAny>,
    top_k: &Bound<PyAny>,
    bias: Option<&Bound<PyAny>>,
    settings: &Bound<PyAny>,
    threads: &Bound<PyAny>,
) -> PyResult<Option<(Bound<'py, PyAny>, Bound<'py, PyAny>)>> {
    let Some(values) = torch::plain(logits, "gating_output") else {
        return Ok(None);
    };
    // A model's own bias is a parameter, which may ask for gradients. It gets none either way.
    let bias = bias.map(|bias| torch::values(bias, "e_score_correction_bias"));
    let (&[tokens, experts], Ok(top_k), Ok(settings), None | Some(Some(_))) = (
        &values.shape[..],
        top_k.extract(),
        settings.extract(),
        &bias,
    ) else {
        return Ok(None);
    };
    let has_its_tokens = states.is(logits) || torch::length(states) == Some(tokens);
    if !has_its_tokens || !(1..=experts).contains(&top_k) {
        return Ok(None);
    }
    let [ids, weights] = torch::empty_routing(logits, [tokens, top_k])?;
    let (Some(chosen), Some(shares)) = (
        torch::borrow(&ids, "ids"),
        torch::borrow(&weights, "weights"),
    ) else {
        return Ok(None);
    };
    grouped_topk(
        &values,
        bias.flatten().as_ref(),
        settings,
        threads,
        &chosen,
        &shares,
    )?;
    Ok(Some((ids, weights)))
}
