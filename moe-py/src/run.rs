//! Calls on loaded layers, and on the router. The GIL is released for the work.

use crate::{Raise, array::Array};
use moe_kernels::internal::Escaped;
use moe_kernels::{Batch, Rule, Scoring, Workspace};
use pyo3::prelude::*;
use std::cell::RefCell;
use std::sync::Arc;

thread_local! {
    /// All layers that a thread calls share its scratch.
    pub static WORKSPACE: RefCell<Workspace> = RefCell::default();
}

/// The count of tokens in `[tokens, width]`.
fn tokens(hidden: &Array, width: usize) -> PyResult<usize> {
    match hidden.shape[..] {
        [tokens, found] if found == width => Ok(tokens),
        _ => Err(hidden.wrong(format_args!("shape [tokens, {width}]"), &hidden.shape)),
    }
}

/// Packed bytes, the instruction set, the error of quantizing, and the cache's notes.
type Facts = (usize, String, Option<f64>, Vec<String>);

fn facts(experts: &moe_kernels::Experts) -> Facts {
    let notes = experts.cache_notes().iter().map(|note| Escaped(note).to_string());
    (experts.weight_bytes(), experts.isa().to_string(), experts.weight_error(), notes.collect())
}

#[pyclass(frozen)]
pub struct Experts {
    pub inner: Arc<moe_kernels::Experts>,
    #[pyo3(get)]
    pub formats: Vec<&'static str>,
}

#[pymethods]
impl Experts {
    fn facts(&self) -> Facts {
        facts(&self.inner)
    }

    /// With `lenient`, an id that is out of range is skipped rather than refused.
    #[allow(clippy::too_many_arguments)]
    fn forward(
        &self,
        py: Python,
        hidden: &Array,
        ids: &Array,
        weights: &Array,
        mask: Option<&Array>,
        lenient: bool,
        output: &Array,
    ) -> PyResult<()> {
        let pairs = [tokens(hidden, self.inner.hidden_size())?, self.inner.top_k()];
        let count = self.inner.id_count();
        let narrow = |id: i64| match (-1..count as i64).contains(&id) {
            true => Ok(id as i32),
            false if lenient => Ok(-1),
            false => Err(ids.wrong(format_args!("-1 to {}", count - 1), id)),
        };
        let ids = ids.require_shape(&pairs)?.to_i64()?.into_iter().map(narrow).collect::<PyResult<Vec<_>>>()?;
        let weights = weights.require_shape(&pairs)?.to_f32()?;
        let mask = mask.map(|mask| mask.require_shape(&[count])?.to_i64()).transpose()?;
        let mask = mask.map(|mask| Vec::from_iter(mask.iter().map(|&flag| flag != 0)));
        let batch = mask.iter().fold(Batch::erased(hidden.floats()?, &ids, &weights), |batch, mask| batch.mask(mask));
        let output = output.require_shape(&hidden.shape)?.floats_mut(&[hidden])?;
        py.detach(|| WORKSPACE.with_borrow_mut(|workspace| self.inner.forward_erased(workspace, batch, output))).raise()
    }
}

#[pyclass(frozen)]
pub struct Layer(pub moe_kernels::Layer);

#[pymethods]
impl Layer {
    fn facts(&self) -> Facts {
        facts(self.0.experts())
    }

    fn forward(&self, py: Python, hidden: &Array, input_ids: Option<&Array>, output: &Array) -> PyResult<()> {
        let count = tokens(hidden, self.0.experts().hidden_size())?;
        let ids = input_ids.map(|ids| ids.require_shape(&[count])?.to_i64()).transpose()?;
        let states = hidden.floats()?;
        let output = output.require_shape(&hidden.shape)?.floats_mut(&[hidden])?;
        py.detach(|| {
            WORKSPACE.with_borrow_mut(|workspace| self.0.forward_erased(workspace, states, ids.as_deref(), output))
        })
        .raise()
    }
}

/// Sigmoid scores with a selection bias. `groups` is all of them and those kept; `ids` and `weights` are filled.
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
    let chosen = bytemuck::try_cast_slice_mut(ids.output(&[logits, weights])?).map_err(|why| ids.wrong("I32", why))?;
    let shares = bytemuck::try_cast_slice_mut(weights.output(&[logits])?).map_err(|why| weights.wrong("F32", why))?;
    py.detach(|| router.route_erased(values, chosen, shares)).raise()
}
