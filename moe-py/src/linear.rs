//! A dense layer. The GIL is released for the work.

use crate::array::Array;
use crate::run::Facts;
use crate::spec::{Matrix, Options};
use crate::work::{detached, with_workspace};
use moe_kernels::LinearConfig;
use pyo3::prelude::*;

#[pyclass(frozen)]
pub struct Linear(moe_kernels::Linear);

#[pymethods]
impl Linear {
    #[new]
    fn new(
        py: Python,
        weight: Matrix,
        in_features: usize,
        out_features: usize,
        options: &Options,
    ) -> PyResult<Self> {
        let projection = weight.projection()?;
        let config = LinearConfig::new(in_features, out_features).options(options.options.clone());
        let backend = options.backend();
        detached(py, || config.check(&backend, projection)?.load()).map(Self)
    }

    /// It never changes, so a copy can be the same object.
    fn __deepcopy__(this: Py<Self>, _memo: &Bound<PyAny>) -> Py<Self> {
        this
    }

    fn facts(&self) -> Facts {
        let linear = &self.0;
        let failure = linear.cache_failure().map(ToString::to_string);
        (
            linear.weight_bytes(),
            linear.isa().to_string(),
            linear.weight_error(),
            linear.cache_notes().to_vec(),
            failure,
        )
    }

    fn forward(&self, py: Python, input: &Array, output: &Array) -> PyResult<()> {
        let in_features = self.0.in_features();
        let Some(leading) = input.shape.strip_suffix(&[in_features]) else {
            return Err(input.wrong(format_args!("shape [..., {in_features}]"), &input.shape));
        };
        let values = input.floats()?;
        let output = output
            .require_shape(&[leading, &[self.0.out_features()]].concat())?
            .floats_mut(&[input])?;
        let run = |workspace: &mut _| self.0.forward_erased(workspace, values, output);
        detached(py, || with_workspace(run))
    }
}
