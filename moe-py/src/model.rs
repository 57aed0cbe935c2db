//! Loading from a checkpoint.

use crate::run::{Experts, Layer};
use crate::spec::{Function, Options, Spec};
use crate::work::detached;
use crate::{Raise, array::Array};
use moe_kernels::internal::{KernelChoice, MatrixPlan};
use moe_kernels::{AnyFormat, Isa, Precision};
use pyo3::prelude::*;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

#[pyclass(frozen)]
pub struct Model(moe_kernels::Model);

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python, folder: PathBuf) -> PyResult<Self> {
        detached(py, || moe_kernels::Model::open(folder)).map(Self)
    }

    #[getter]
    fn folder(&self) -> &Path {
        self.0.checkpoint().folder()
    }

    /// Every file that may be read.
    fn paths(&self) -> Vec<PathBuf> {
        self.0.checkpoint().paths().collect()
    }

    /// Experts, experts per token, hidden size and expert width.
    #[getter]
    fn sizes(&self) -> (usize, usize, usize, usize) {
        (
            self.0.expert_count(),
            self.0.top_k(),
            self.0.hidden_size(),
            self.0.expert_width(),
        )
    }

    /// The file of each tensor.
    fn tensors(&self) -> BTreeMap<&str, Option<PathBuf>> {
        self.0
            .checkpoint()
            .names()
            .map(|name| (name, self.0.checkpoint().file_of(name).map(Into::into)))
            .collect()
    }

    fn files(&self, layer: usize) -> PyResult<Vec<PathBuf>> {
        Ok(self
            .0
            .layer(layer)
            .files()
            .raise()?
            .into_iter()
            .map(Into::into)
            .collect())
    }

    fn layer(
        &self,
        py: Python,
        index: usize,
        options: &Options,
        expert_map: Option<Vec<Option<usize>>>,
        shared: bool,
    ) -> PyResult<Layer> {
        let mut builder = self
            .0
            .layer(index)
            .options(options.options.clone())
            .quantize(options.quantize);
        if !shared {
            builder = builder.without_shared();
        }
        if let Some(map) = &expert_map {
            builder = builder.expert_map(map);
        }
        detached(py, || builder.load()).map(Layer)
    }

    /// A layer's routed experts alone.
    fn experts(&self, py: Python, spec: Spec, options: &Options) -> PyResult<Experts> {
        let builder = self.0.layer(spec.layer);
        let function = Function {
            activation: self.0.activation(),
            weighs_input: self.0.weighs_input(),
        };
        let config = spec.config(self.0.expert_count(), function).raise()?;
        let builder = builder
            .configure(config)
            .options(options.options.clone())
            .quantize(options.quantize);
        detached(py, || Experts::load(builder.check_experts()?))
    }

    /// Fills `output`, F32 `[outputs, inputs]`, with the weights of a quantized projection.
    fn dequantize(&self, py: Python, name: &str, output: &Array) -> PyResult<()> {
        let (&[rows, columns], Ok(values)) = (
            &output.shape[..],
            bytemuck::try_cast_slice_mut(output.output(&[])?),
        ) else {
            return Err(output.wrong("a matrix of F32", &output.shape));
        };
        detached(py, || {
            let projection = self.0.checkpoint().projection(name)?;
            let mut kernels = KernelChoice::new(Isa::Auto, Precision::Accurate)?;
            MatrixPlan::new(
                &AnyFormat::new(),
                &projection,
                [rows, columns],
                &mut kernels,
            )?
            .dequantize(values)
        })
    }
}

/// What the config in `folder` says of its experts, if there is one of a known family.
#[pyfunction]
pub fn expert_function(folder: PathBuf) -> PyResult<Option<Function>> {
    let found = moe_kernels::Model::expert_function(&folder).raise()?;
    Ok(found.map(|(activation, weighs_input)| Function {
        activation,
        weighs_input,
    }))
}
