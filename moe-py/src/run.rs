//! Calls on loaded layers. The GIL is released for the work.

use crate::{Raise, array::Array};
use moe_kernels::{Batch, Checked, Error, Workspace};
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

/// Packed bytes, the instruction set, the error of quantizing, the cache's notes, and why it could
/// not be saved.
pub type Facts = (usize, String, Option<f64>, Vec<String>, Option<String>);

fn facts(experts: &moe_kernels::Experts) -> Facts {
    let notes = experts.cache_notes().to_vec();
    let failure = experts.cache_failure().map(ToString::to_string);
    (
        experts.weight_bytes(),
        experts.isa().to_string(),
        experts.weight_error(),
        notes,
        failure,
    )
}

#[pyclass(frozen)]
pub struct Experts {
    pub inner: Arc<moe_kernels::Experts>,
    #[pyo3(get)]
    pub formats: Vec<&'static str>,
}

impl Experts {
    pub fn load(checked: Checked) -> Result<Self, Error> {
        Ok(Self {
            formats: checked.formats(),
            inner: checked.load()?.into(),
        })
    }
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
        let pairs = [
            tokens(hidden, self.inner.hidden_size())?,
            self.inner.top_k(),
        ];
        let count = self.inner.id_count();
        let narrow = |id: i64| match (-1..count as i64).contains(&id) {
            true => Ok(id as i32),
            false if lenient => Ok(-1),
            false => Err(ids.wrong(format_args!("-1 to {}", count - 1), id)),
        };
        let ids = ids
            .require_shape(&pairs)?
            .to_i64()?
            .into_iter()
            .map(narrow)
            .collect::<PyResult<Vec<_>>>()?;
        let weights = weights.require_shape(&pairs)?.to_f32()?;
        let mask = mask
            .map(|mask| mask.require_shape(&[count])?.to_i64())
            .transpose()?;
        let mask = mask.map(|mask| Vec::from_iter(mask.iter().map(|&flag| flag != 0)));
        let mut batch = Batch::erased(hidden.floats()?, &ids, &weights);
        if let Some(mask) = &mask {
            batch = batch.mask(mask);
        }
        let output = output.require_shape(&hidden.shape)?.floats_mut(&[hidden])?;
        py.detach(|| {
            WORKSPACE
                .with_borrow_mut(|workspace| self.inner.forward_erased(workspace, batch, output))
        })
        .raise()
    }
}

#[pyclass(frozen)]
pub struct Layer(pub moe_kernels::Layer);

#[pymethods]
impl Layer {
    fn facts(&self) -> Facts {
        facts(self.0.experts())
    }

    fn forward(
        &self,
        py: Python,
        hidden: &Array,
        input_ids: Option<&Array>,
        output: &Array,
    ) -> PyResult<()> {
        let count = tokens(hidden, self.0.experts().hidden_size())?;
        let ids = input_ids
            .map(|ids| ids.require_shape(&[count])?.to_i64())
            .transpose()?;
        let states = hidden.floats()?;
        let output = output.require_shape(&hidden.shape)?.floats_mut(&[hidden])?;
        py.detach(|| {
            WORKSPACE.with_borrow_mut(|workspace| {
                self.0
                    .forward_erased(workspace, states, ids.as_deref(), output)
            })
        })
        .raise()
    }
}
