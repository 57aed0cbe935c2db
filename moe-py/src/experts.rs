//! Loaded routed experts. The GIL is released for the work.

use crate::array::Array;
use crate::errors::Raise;
use crate::loan::Loan;
use crate::options::Options;
use crate::scratch::{FreesScratch, with_workspace};
use crate::torch;
use moe_kernels::host::{QuantizedScales, Routed};
use moe_kernels::{Batch, Checked, Error, Workspace};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use std::sync::Arc;

/// The count of tokens in `[tokens, width]`.
fn tokens(hidden: &Array, width: usize) -> PyResult<usize> {
    match hidden.shape[..] {
        [tokens, found] if found == width => Ok(tokens),
        _ => Err(hidden.wrong(format_args!("shape [tokens, {width}]"), &hidden.shape)),
    }
}

/// The ids and weights for `hidden`, once the shapes of all three fit experts of these sizes.
pub fn routing(
    [hidden_size, top_k]: [usize; 2],
    hidden: &Array,
    ids: &Array,
    weights: &Array,
) -> PyResult<(Vec<i64>, Vec<f32>)> {
    let pairs = [tokens(hidden, hidden_size)?, top_k];
    let ids = ids.require_shape(&pairs)?.to_i64()?;
    let weights = weights.require_shape(&pairs)?.to_f32()?;
    Ok((ids, weights))
}

/// The `values` of `ids`, which must be -1 or one of `count`. With `lenient`, any other becomes -1.
pub fn narrowed(ids: &Array, values: Vec<i64>, count: usize, lenient: bool) -> PyResult<Vec<i32>> {
    let narrow = |id: i64| match (-1..count as i64).contains(&id) {
        true => Ok(id as i32),
        false if lenient => Ok(-1),
        false => Err(ids.wrong(format_args!("-1 to {}", count - 1), id)),
    };
    values.into_iter().map(narrow).collect()
}

/// Packed bytes, the instruction set, the error of quantizing, the cache's notes, and why it could
/// not be saved.
pub type Facts = (usize, String, Option<f64>, Vec<String>, Option<String>);

pub fn facts(experts: &moe_kernels::Experts, bytes: usize) -> Facts {
    let notes = experts.cache_notes().to_vec();
    let failure = experts.cache_failure().map(ToString::to_string);
    (
        bytes,
        experts.isa().to_string(),
        experts.weight_error(),
        notes,
        failure,
    )
}

/// The bits of a code, the inputs in a group, and all scales as F32, row by row.
pub type Scales<'py> = (usize, usize, Bound<'py, PyByteArray>);

pub fn scales(py: Python, scales: QuantizedScales) -> Scales {
    let bytes = PyByteArray::new(py, bytemuck::cast_slice(&scales.rows.concat()));
    (scales.bits, scales.group, bytes)
}

#[pyclass(frozen)]
pub struct Experts {
    pub inner: Arc<moe_kernels::Experts>,
    #[pyo3(get)]
    pub formats: Vec<&'static str>,
    _scratch: FreesScratch,
}

impl Experts {
    pub fn load(checked: Checked, options: &Options) -> Result<Self, Error> {
        let progress = options.progress(checked.weight_bytes());
        Ok(Self {
            formats: checked.formats(),
            inner: checked.load_with(&progress)?.into(),
            _scratch: FreesScratch,
        })
    }
}

#[pymethods]
impl Experts {
    fn facts(&self) -> Facts {
        facts(&self.inner, self.inner.weight_bytes())
    }

    /// The object never changes, so a copy can be the same object.
    fn __deepcopy__(this: Py<Self>, _memo: &Bound<PyAny>) -> Py<Self> {
        this
    }

    /// The result for [plain](torch::plain) tensors and no mask, and otherwise `None`.
    fn call<'py>(
        &self,
        lenient: bool,
        states: &Bound<'py, PyAny>,
        ids: &Bound<PyAny>,
        weights: &Bound<PyAny>,
        mask: Option<&Bound<PyAny>>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (Some(hidden), Some(ids), Some(weights), None) = (
            torch::plain(states, "hidden_states"),
            torch::plain(ids, "topk_ids"),
            torch::plain(weights, "topk_weights"),
            mask,
        ) else {
            return Ok(None);
        };
        torch::filled(states, &hidden.shape, |output| {
            self.forward(states.py(), &hidden, &ids, &weights, None, lenient, output)
        })
    }

    /// Ids, ids for each token, and values in a token.
    #[getter]
    fn shape(&self) -> (usize, usize, usize) {
        let experts = self.inner.as_host();
        (experts.id_count(), experts.top_k(), experts.hidden_size())
    }

    /// Overwrites a BF16 or F32 tensor with an id's down, or else with its gate and then its up.
    fn decode(&self, py: Python, id: usize, is_down: bool, output: &Array) -> PyResult<()> {
        let loan = Loan::default();
        let output = loan.floats_mut(output)?;
        let experts = self.inner.as_host();
        let down = experts.projections() - 1;
        let projections = if is_down { down..down + 1 } else { 0..down };
        loan.run(py, || experts.decode(id, projections, output))
    }

    #[getter]
    fn can_project(&self) -> bool {
        self.inner.as_host().can_project()
    }

    /// Overwrites `output` with each row of `input` times one projection of the expert that `ids` has for it, plus
    /// any bias. `projection` counts gate, up and down, or up and down.
    fn project(
        &self,
        py: Python,
        projection: usize,
        input: &Array,
        ids: Vec<i32>,
        output: &Array,
    ) -> PyResult<()> {
        let loan = Loan::default();
        let routed = Routed {
            input: loan.floats(input)?,
            ids: &ids,
        };
        let output = loan.floats_mut(output)?;
        let run = |workspace: &mut Workspace| {
            self.inner
                .as_host()
                .project(workspace, projection, routed, output)
        };
        loan.run(py, || with_workspace(run))
    }

    /// If an id's weights were quantized at load, the scales of its gate and then up, and of its down.
    fn scales<'py>(&self, py: Python<'py>, id: usize) -> PyResult<Option<[Scales<'py>; 2]>> {
        let both = self.inner.as_host().quantized_scales(id).raise()?;
        Ok(both.map(|both| both.map(|it| scales(py, it))))
    }

    /// The biases of an id's gate and then up, and of its down.
    fn biases(&self, id: usize) -> PyResult<[Vec<f32>; 2]> {
        self.inner.as_host().biases(id).raise()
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
        let (wide_ids, weights) = routing(
            [self.inner.hidden_size(), self.inner.top_k()],
            hidden,
            ids,
            weights,
        )?;
        let count = self.inner.as_host().id_count();
        let ids = narrowed(ids, wide_ids, count, lenient)?;
        let mask = mask
            .map(|mask| mask.require_shape(&[count])?.to_i64())
            .transpose()?;
        let mask = mask.map(|mask| Vec::from_iter(mask.iter().map(|&flag| flag != 0)));
        let loan = Loan::default();
        let mut batch = Batch::erased(loan.floats(hidden)?, &ids, &weights);
        if let Some(mask) = &mask {
            batch = batch.mask(mask);
        }
        let output = loan.floats_mut(output.require_shape(&hidden.shape)?)?;
        let run =
            |workspace: &mut Workspace| self.inner.as_host().forward(workspace, batch, output);
        loan.run(py, || with_workspace(run))
    }
}
