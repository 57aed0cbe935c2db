//! Loading experts and layers, from tensors or from a checkpoint.

use crate::array::Array;
use crate::run::{Experts, Layer};
use crate::{Raise, threads::Threads};
use moe_kernels::internal::{choose, dequantize};
use moe_kernels::{
    Activation, AnyFormat, Checked, Config, Error, Mlp, Orientation, Packing, Projection, Quantize, Weights,
};
use pyo3::prelude::*;
use std::collections::BTreeMap;
use std::path::PathBuf;

#[pyclass(frozen)]
pub struct Options {
    options: moe_kernels::Options,
    quantize: Option<Quantize>,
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
        let options = moe_kernels::Options::new()
            .threads(threads.0.clone())
            .precision(precision.parse().raise()?)
            .isa(isa.parse().raise()?);
        let options = cache
            .into_iter()
            .fold(parts.into_iter().fold(options, moe_kernels::Options::parts), moe_kernels::Options::cache);
        Ok(Self { options, quantize: quantize.map(str::parse).transpose().raise()? })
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
    layer: usize,
}

impl Spec {
    fn config(mut self, experts: usize, default: Activation) -> Result<Config, Error> {
        let mut activation = self.activation.as_deref().map_or(Ok(default), str::parse)?;
        let mut set = |name: &str, value: &mut f32| *value = self.parameters.remove(name).unwrap_or(*value);
        match &mut activation {
            Activation::ClampedSwiglu { limit } | Activation::SwigluStep { limit } => set("limit", limit),
            Activation::SwigluOai { alpha, limit } => _ = (set("alpha", alpha), set("limit", limit)),
            Activation::Situ { beta, linear_beta } => _ = (set("beta", beta), set("linear_beta", linear_beta)),
            _ => {}
        }
        if let Some(name) = self.parameters.keys().next() {
            return Err(Error::mismatch("activation_parameters", format_args!("those of {activation:?}"), name));
        }
        let config = Config::new(experts, self.top_k, self.hidden_size, self.intermediate_size)
            .activation(activation)
            .layer(self.layer);
        let config = config.weight_on_input(self.weight_on_input).clamp(self.clamp.unwrap_or(f32::INFINITY));
        Ok(self.expert_map.into_iter().fold(config, Config::expert_map))
    }
}

/// `moe_cpu._spec.Matrix`.
#[derive(FromPyObject)]
pub struct Matrix {
    weight: Py<Array>,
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
    fn projection(&self) -> PyResult<Projection<'_>> {
        let packings = [
            ("plain", Packing::Plain),
            ("compressed-tensors", Packing::CompressedTensors),
            ("awq-gemm", Packing::AwqGemm),
            ("awq-gemv", Packing::AwqGemv),
            ("gptq-v1", Packing::GptqV1),
            ("gptq-v2", Packing::GptqV2),
        ];
        let mut projection =
            Projection::new(self.weight.get().tensor()?).packing(choose("packing", &self.packing, &packings).raise()?);
        for (array, add) in
            self.extras.iter().zip([Projection::scales, Projection::zeros, Projection::group_index, Projection::bias])
        {
            if let Some(array) = array {
                projection = add(projection, array.get().tensor()?);
            }
        }
        let orientation = if self.inputs_first { Orientation::InputsFirst } else { Orientation::OutputsFirst };
        Ok(projection.orientation(orientation).stating(|stated| {
            (stated.group, stated.block) = (self.group_size, self.block);
            (stated.bits, stated.float) = self.code.unzip();
        }))
    }
}

fn load(checked: Checked) -> Result<Experts, Error> {
    Ok(Experts { formats: checked.formats(), inner: checked.load()?.into() })
}

/// Packs stacked tensors. `matrices` ends with down; with two of them, `order` says what the first is.
#[pyfunction]
pub fn pack(py: Python, matrices: Vec<Matrix>, order: &str, spec: Spec, options: &Options) -> PyResult<Experts> {
    let projections = matrices.iter().map(Matrix::projection).collect::<PyResult<Vec<_>>>()?;
    let mlp = match (order, &projections[..]) {
        ("separate", [gate, up, down]) => Mlp::separate(gate.clone(), up.clone(), down.clone()),
        ("halves", [both, down]) => Mlp::halves(both.clone(), down.clone()),
        ("interleaved", [both, down]) => Mlp::interleaved(both.clone(), down.clone()),
        ("ungated", [up, down]) => Mlp::ungated(up.clone(), down.clone()),
        _ => return Err(Error::mismatch("order", "halves or interleaved", order)).raise(),
    };
    let experts = matrices[0].weight.get().shape.first().copied().unwrap_or(0);
    let plan = spec
        .config(experts, Activation::Silu)
        .and_then(|config| config.options(options.options.clone()).plan())
        .raise()?;
    py.detach(|| load(plan.check(&AnyFormat::new().quantize(options.quantize), &Weights::stacked(mlp))?)).raise()
}

#[pyclass(frozen)]
pub struct Model(moe_kernels::Model);

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python, folder: PathBuf) -> PyResult<Self> {
        py.detach(|| moe_kernels::Model::open(folder)).map(Self).raise()
    }

    /// Experts, experts per token, hidden size and expert width.
    #[getter]
    fn sizes(&self) -> (usize, usize, usize, usize) {
        (self.0.expert_count(), self.0.top_k(), self.0.hidden_size(), self.0.expert_width())
    }

    /// The file of each tensor.
    fn tensors(&self) -> BTreeMap<&str, Option<PathBuf>> {
        self.0.checkpoint().names().map(|name| (name, self.0.checkpoint().file_of(name).map(Into::into))).collect()
    }

    fn files(&self, layer: usize) -> PyResult<Vec<PathBuf>> {
        Ok(self.0.layer(layer).files().raise()?.into_iter().map(Into::into).collect())
    }

    fn layer(
        &self,
        py: Python,
        index: usize,
        options: &Options,
        expert_map: Option<Vec<Option<usize>>>,
        shared: bool,
    ) -> PyResult<Layer> {
        let builder = self.0.layer(index).options(options.options.clone()).quantize(options.quantize);
        let builder = expert_map
            .iter()
            .fold(if shared { builder } else { builder.without_shared() }, |builder, map| builder.expert_map(map));
        py.detach(|| builder.load()).map(Layer).raise()
    }

    /// A layer's routed experts alone.
    fn experts(&self, py: Python, spec: Spec, options: &Options) -> PyResult<Experts> {
        let builder = self.0.layer(spec.layer);
        let config = spec.config(self.0.expert_count(), self.0.activation()).raise()?;
        py.detach(|| {
            load(
                builder
                    .configure(|_| config)
                    .options(options.options.clone())
                    .quantize(options.quantize)
                    .check_experts()?,
            )
        })
        .raise()
    }

    /// Fills `output`, F32 `[outputs, inputs]`, with the weights of a quantized projection.
    fn dequantize(&self, py: Python, name: &str, output: &Array) -> PyResult<()> {
        let (&[rows, columns], Ok(values)) = (&output.shape[..], bytemuck::try_cast_slice_mut(output.output(&[])?))
        else {
            return Err(output.wrong("a matrix of F32", &output.shape));
        };
        py.detach(|| dequantize(&AnyFormat::new(), &self.0.checkpoint().projection(name)?, [rows, columns], values))
            .raise()
    }
}
