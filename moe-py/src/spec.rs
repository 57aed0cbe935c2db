//! What the package says of a layer: its options, its shape and its matrices.

use crate::{Raise, array::Array, threads::Threads};
use moe_kernels::internal::choose;
use moe_kernels::{Activation, Config, Error, Orientation, Packing, Projection, Quantize};
use pyo3::prelude::*;
use std::collections::BTreeMap;
use std::path::PathBuf;

#[pyclass(frozen)]
pub struct Options {
    pub options: moe_kernels::Options,
    pub quantize: Option<Quantize>,
}

#[pymethods]
impl Options {
    #[new]
    fn new(
        threads: &Threads,
        precision: &str,
        isa: &str,
        parts: Option<usize>,
        cache: Option<PathBuf>,
        quantize: Option<&str>,
    ) -> PyResult<Self> {
        let mut options = moe_kernels::Options::new()
            .threads(threads.0.clone())
            .precision(precision.parse().raise()?)
            .isa(isa.parse().raise()?);
        if let Some(parts) = parts {
            options = options.parts(parts);
        }
        if let Some(folder) = cache {
            options = options.cache(folder);
        }
        Ok(Self {
            options,
            quantize: quantize.map(str::parse).transpose().raise()?,
        })
    }
}

/// `moe_cpu._spec.Spec`.
#[derive(FromPyObject)]
pub struct Spec {
    top_k: usize,
    hidden_size: usize,
    intermediate_size: usize,
    activation: Option<String>,
    parameters: BTreeMap<String, f32>,
    clamp: Option<f32>,
    weight_on_input: bool,
    expert_map: Option<Vec<Option<usize>>>,
    pub layer: usize,
}

impl Spec {
    pub fn config(mut self, experts: usize, default: Activation) -> Result<Config, Error> {
        let mut activation = self.activation.as_deref().map_or(Ok(default), str::parse)?;
        let mut set =
            |name: &str, value: &mut f32| *value = self.parameters.remove(name).unwrap_or(*value);
        match &mut activation {
            Activation::ClampedSwiglu { limit } | Activation::SwigluStep { limit } => {
                set("limit", limit)
            }
            Activation::SwigluOai { alpha, limit } => {
                set("alpha", alpha);
                set("limit", limit);
            }
            Activation::Situ { beta, linear_beta } => {
                set("beta", beta);
                set("linear_beta", linear_beta);
            }
            _ => {}
        }
        if let Some(name) = self.parameters.keys().next() {
            return Err(Error::mismatch(
                "activation_parameters",
                format_args!("those of {activation:?}"),
                name,
            ));
        }
        let config = Config::new(
            experts,
            self.top_k,
            self.hidden_size,
            self.intermediate_size,
        )
        .activation(activation)
        .layer(self.layer);
        let config = config
            .weight_on_input(self.weight_on_input)
            .clamp(self.clamp.unwrap_or(f32::INFINITY));
        Ok(if let Some(map) = self.expert_map {
            config.expert_map(map)
        } else {
            config
        })
    }
}

/// `moe_cpu._spec.Matrix`.
#[derive(FromPyObject)]
pub struct Matrix {
    pub weight: Py<Array>,
    /// Scales, zero points, group index and bias.
    extras: [Option<Py<Array>>; 4],
    inputs_first: bool,
    packing: String,
    group_size: Option<usize>,
    block: Option<[usize; 2]>,
    /// Bits in a code, and whether it is a float, where the caller has said.
    code: Option<(usize, bool)>,
}

impl Matrix {
    pub fn projection(&self) -> PyResult<Projection<'_>> {
        let packings = [
            ("plain", Packing::Plain),
            ("compressed-tensors", Packing::CompressedTensors),
            ("awq-gemm", Packing::AwqGemm),
            ("awq-gemv", Packing::AwqGemv),
            ("gptq-v1", Packing::GptqV1),
            ("gptq-v2", Packing::GptqV2),
        ];
        let mut projection = Projection::new(self.weight.get().tensor()?)
            .packing(choose("packing", &self.packing, &packings).raise()?);
        for (array, add) in self.extras.iter().zip([
            Projection::scales,
            Projection::zeros,
            Projection::group_index,
            Projection::bias,
        ]) {
            if let Some(array) = array {
                projection = add(projection, array.get().tensor()?);
            }
        }
        let orientation = if self.inputs_first {
            Orientation::InputsFirst
        } else {
            Orientation::OutputsFirst
        };
        Ok(projection.orientation(orientation).stating(|stated| {
            (stated.group, stated.block) = (self.group_size, self.block);
            (stated.bits, stated.float) = self.code.unzip();
        }))
    }
}
