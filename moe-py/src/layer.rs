//! A whole layer. The GIL is released for the work.

use crate::array::Array;
use crate::experts::{Facts, facts, narrowed};
use crate::loan::Loan;
use crate::scratch::{FreesScratch, with_workspace};
use moe_kernels::{LayerBatch, Workspace};
use pyo3::prelude::*;

/// The ids and weights of each token's experts.
type Routing<'py> = (PyRef<'py, Array>, PyRef<'py, Array>);

#[pyclass(frozen)]
pub struct Layer(moe_kernels::Layer, FreesScratch);

impl From<moe_kernels::Layer> for Layer {
    fn from(layer: moe_kernels::Layer) -> Self {
        Self(layer, FreesScratch)
    }
}

#[pymethods]
impl Layer {
    fn facts(&self) -> Facts {
        facts(self.0.experts(), self.0.weight_bytes())
    }

    /// The object never changes, so a copy can be the same object.
    fn __deepcopy__(this: Py<Self>, _memo: &Bound<PyAny>) -> Py<Self> {
        this
    }

    /// Routed experts, and those for each token.
    #[getter]
    fn shape(&self) -> (usize, usize) {
        (self.0.expert_count(), self.0.top_k())
    }

    /// `given` stands in for the router, `report` is overwritten, and `counts` is added to.
    #[allow(clippy::too_many_arguments)]
    fn forward(
        &self,
        py: Python,
        hidden: &Array,
        input_ids: Option<&Array>,
        given: Option<Routing>,
        report: Option<Routing>,
        counts: Option<&Array>,
        output: &Array,
    ) -> PyResult<()> {
        let (width, (experts, top_k)) = (self.0.hidden_size(), self.shape());
        let Some(leading @ [_, ..]) = hidden.shape.strip_suffix(&[width]) else {
            let expected = format!("shape [tokens, {width}] or [batch, length, {width}]");
            return Err(hidden.wrong(expected, &hidden.shape));
        };
        let input_ids = input_ids
            .map(|ids| per_token(ids, leading, &[])?.to_i64())
            .transpose()?;
        let read = |(ids, weights): Routing| {
            let values = per_token(&ids, leading, &[top_k])?.to_i64()?;
            let weights = per_token(&weights, leading, &[top_k])?.to_f32()?;
            PyResult::Ok((narrowed(&ids, values, experts, false)?, weights))
        };
        let given = given.map(read).transpose()?;

        let loan = Loan::default();
        let mut batch = LayerBatch::erased(loan.floats(hidden)?, input_ids.as_deref());
        if let Some((ids, weights)) = &given {
            batch = batch.routing(ids, weights);
        }
        if let Some((ids, weights)) = &report {
            batch = batch.report_routing(loan.elements_mut(ids)?, loan.elements_mut(weights)?);
        }
        if let Some(counts) = counts {
            let signed = loan.elements_mut::<i64>(counts.require_shape(&[experts])?)?;
            batch = batch.count_experts(bytemuck::cast_slice_mut(signed));
        }
        let output = loan.floats_mut(per_token(output, leading, &[width])?)?;
        let run = |workspace: &mut Workspace| self.0.forward_erased(workspace, batch, output);
        loan.run(py, || with_workspace(run))
    }
}

/// Refuses an array that lacks the shape `each` for every token. The tokens may have their `leading`
/// dimensions, or just one.
fn per_token<'a>(array: &'a Array, leading: &[usize], each: &[usize]) -> PyResult<&'a Array> {
    let flat = [&[leading.iter().product()], each].concat();
    match array.shape == flat {
        true => Ok(array),
        false => array.require_shape(&[leading, each].concat()),
    }
}
