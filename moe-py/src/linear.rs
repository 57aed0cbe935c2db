//! A dense layer. The GIL is released for the work.

use crate::array::Array;
use crate::experts::{Facts, Scales, scales};
use crate::joined::{self, Member};
use crate::loan::Loan;
use crate::options::Options;
use crate::scratch::{FreesScratch, with_workspace};
use crate::spec::Matrix;
use crate::torch;
use moe_kernels::{Error, LinearConfig, Projection};
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use std::sync::Arc;

#[pyclass(frozen)]
pub struct Linear {
    layer: Arc<moe_kernels::Linear>,
    /// The layer's place among those that it has been joined with.
    member: Option<Member>,
    _scratch: FreesScratch,
}

impl Linear {
    pub fn load(
        weight: Projection,
        in_features: usize,
        out_features: usize,
        options: &Options,
    ) -> Result<Self, Error> {
        let config = LinearConfig::new(in_features, out_features).options(options.options.clone());
        Ok(Self {
            layer: config.check(&options.backend, weight)?.load()?.into(),
            member: None,
            _scratch: FreesScratch,
        })
    }
}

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
        let loan = Loan::default();
        let weight = weight.projection(&loan)?;
        loan.run(py, || {
            Self::load(weight, in_features, out_features, options)
        })
    }

    /// Stand-ins for `layers`, which have the same options and are called with the same input.
    /// `None` if one product cannot serve them.
    #[staticmethod]
    fn join(layers: Vec<Py<Self>>) -> Option<Vec<Self>> {
        let all: Arc<[_]> = layers.iter().map(|it| it.get().layer.clone()).collect();
        let stand_in = |index: usize| Self {
            layer: all[index].clone(),
            member: Some(Member {
                all: all.clone(),
                index,
            }),
            _scratch: FreesScratch,
        };
        let read_alike = all
            .iter()
            .all(|layer| layer.as_host().reads_like(all[0].as_host()));
        read_alike.then(|| (0..all.len()).map(stand_in).collect())
    }

    /// The object never changes, so a copy can be the same object.
    fn __deepcopy__(this: Py<Self>, _memo: &Bound<PyAny>) -> Py<Self> {
        this
    }

    /// Outputs and inputs.
    #[getter]
    fn shape(&self) -> (usize, usize) {
        (self.layer.out_features(), self.layer.in_features())
    }

    #[getter]
    fn is_joined(&self) -> bool {
        self.member.is_some()
    }

    fn facts(&self) -> Facts {
        let linear = &self.layer;
        let failure = linear.cache_failure().map(ToString::to_string);
        (
            linear.weight_bytes(),
            linear.isa().to_string(),
            linear.weight_error(),
            linear.cache_notes().to_vec(),
            failure,
        )
    }

    /// The layer's scales, if its weights were quantized at load.
    fn scales<'py>(&self, py: Python<'py>) -> Option<Scales<'py>> {
        self.layer
            .as_host()
            .quantized_scales()
            .map(|it| scales(py, it))
    }

    fn forward(&self, py: Python, input: &Array, output: &Array) -> PyResult<()> {
        let in_features = self.layer.in_features();
        let Some(leading) = input.shape.strip_suffix(&[in_features]) else {
            return Err(input.wrong(format_args!("shape [..., {in_features}]"), &input.shape));
        };
        let loan = Loan::default();
        let values = loan.floats(input)?;
        let stored = (input.dtype, loan.dense(input)?);
        let output = loan
            .floats_mut(output.require_shape(&[leading, &[self.layer.out_features()]].concat())?)?;
        let is_short = values.count() <= joined::MOST_TOKENS * in_features;
        let run = |workspace: &mut _| match &self.member {
            Some(member) if is_short => member.forward(workspace, values, stored, output),
            _ => self.layer.as_host().forward(workspace, values, output),
        };
        loan.run(py, || with_workspace(run))
    }

    /// The result for a [plain](torch::plain) tensor, and otherwise `None`.
    fn call<'py>(&self, x: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Some(input) = torch::plain(x, "x") else {
            return Ok(None);
        };
        let leading = &input.shape[..input.shape.len().saturating_sub(1)];
        let shape = [leading, &[self.layer.out_features()]].concat();
        torch::filled(x, &shape, |output| self.forward(x.py(), &input, output))
    }

    /// Fills `output`, `[*ids.shape, in_features]`, with the weights of those outputs.
    fn rows(&self, py: Python, ids: &Array, output: &Array) -> PyResult<()> {
        let count = self.layer.out_features();
        let row = |id: i64| match usize::try_from(id) {
            Ok(row) if row < count => Ok(row),
            // As in PyTorch's embedding.
            _ => Err(PyIndexError::new_err(format!(
                "ids: expected 0 to {}, found {id}",
                count - 1
            ))),
        };
        let rows: Vec<_> = ids
            .to_i64()?
            .into_iter()
            .map(row)
            .collect::<PyResult<_>>()?;
        let loan = Loan::default();
        let output = loan.floats_mut(
            output.require_shape(&[&ids.shape[..], &[self.layer.in_features()]].concat())?,
        )?;
        loan.run(py, || self.layer.as_host().decode_rows(&rows, output))
    }
}
