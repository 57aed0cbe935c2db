//! Loading from a checkpoint.

use crate::run::{Experts, Layer};
use crate::spec::{Options, Spec};
use crate::{Raise, array::Array};
use moe_kernels::internal::{KernelChoice, MatrixPlan};
use moe_kernels::{AnyFormat, Isa, Precision};
use pyo3::prelude::*;
use std::collections::BTreeMap;
use std::path::PathBuf;

#[pyclass(frozen)]
pub struct Model(moe_kernels::Model);

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python, folder: PathBuf) -> PyResult<Self> {
        py.detach(|| moe_kernels::Model::open(folder))
            .map(Self)
            .raise()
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
        py.detach(|| builder.load()).map(Layer).raise()
    }

    /// A layer's routed experts alone.
    fn experts(&self, py: Python, spec: Spec, options: &Options) -> PyResult<Experts> {
        let builder = self.0.layer(spec.layer);
        let config = spec
            .config(self.0.expert_count(), self.0.activation())
            .raise()?;
        let builder = builder
            .configure(config)
            .options(options.options.clone())
            .quantize(options.quantize);
        py.detach(|| Experts::load(builder.check_experts()?))
            .raise()
    }

    /// Fills `output`, F32 `[outputs, inputs]`, with the weights of a quantized projection.
    fn dequantize(&self, py: Python, name: &str, output: &Array) -> PyResult<()> {
        let (&[rows, columns], Ok(values)) = (
            &output.shape[..],
            bytemuck::try_cast_slice_mut(output.output(&[])?),
        ) else {
            return Err(output.wrong("a matrix of F32", &output.shape));
        };
        py.detach(|| {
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
        .raise()
    }
}
