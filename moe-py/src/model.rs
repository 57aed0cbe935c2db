//! Loading from a checkpoint.

use crate::array::Array;
use crate::errors::Raise;
use crate::experts::Experts;
use crate::layer::Layer;
use crate::linear::Linear;
use crate::loan::Loan;
use crate::options::Options;
use crate::spec::{Function, Spec};
use crate::work::detached;
use moe_kernels::backend::Role;
use moe_kernels::checkpoint::{Description, Inventory};
use moe_kernels::host::dequantize;
use moe_kernels::{AnyFormat, Checkpoint, Error, Orientation, Weights};
use pyo3::prelude::*;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A checkpoint. Only whole layers need its family to be known.
#[pyclass(frozen)]
pub struct Model {
    inventory: Arc<Inventory>,
    of_family: Result<moe_kernels::Model, Error>,
}

/// `moe_cpu._spec.Arrangement`.
#[derive(FromPyObject)]
struct Arrangement {
    module: String,
    count: usize,
    names: Vec<String>,
    inputs_first: Option<bool>,
    is_interleaved: bool,
    is_biased: bool,
    others: Vec<String>,
}

impl Model {
    fn checkpoint(&self) -> &Checkpoint {
        self.inventory.checkpoint()
    }

    fn described(&self) -> PyResult<&moe_kernels::Model> {
        self.of_family.as_ref().map_err(Clone::clone).raise()
    }
}

fn load(
    spec: Spec,
    function: Function,
    (weights, count): (Weights, usize),
    options: &Options,
) -> Result<Experts, Error> {
    let config = spec.config(count, function)?;
    let plan = config.options(options.options.clone()).plan()?;
    Experts::load(plan.check(&options.backend, &weights)?, options)
}

/// The files of the one GGUF model among `names`, or of the one in this quantization.
#[pyfunction]
pub fn choose_gguf(
    names: Vec<String>,
    quantization: Option<&str>,
) -> PyResult<Option<Vec<String>>> {
    moe_kernels::checkpoint::choose_gguf(&names, quantization).raise()
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python, folder: PathBuf) -> PyResult<Self> {
        let inventory = Arc::new(detached(py, || Inventory::open(&folder))?);
        Ok(Self {
            of_family: Description::of(inventory.clone()).and_then(moe_kernels::Model::of),
            inventory,
        })
    }

    #[getter]
    fn folder(&self) -> &Path {
        self.checkpoint().folder()
    }

    #[getter]
    fn is_gguf(&self) -> bool {
        self.checkpoint().is_gguf()
    }

    /// Every file that may be read.
    fn paths(&self) -> Vec<PathBuf> {
        self.checkpoint().paths().collect()
    }

    /// The files beside the config that a download is to fetch, as far as that is known yet.
    fn side_files(&self) -> Vec<&'static str> {
        self.checkpoint().side_files().to_vec()
    }

    /// The suffixes of a projection's tensors: of its codes, of its scales, and of all else but a
    /// bias.
    fn suffixes(&self) -> [Vec<&'static str>; 3] {
        let mut kinds = [const { Vec::new() }; 3];
        for &(suffix, role) in self.checkpoint().suffixes() {
            match role {
                Role::Weight => kinds[0].push(suffix),
                Role::Scales => kinds[1].push(suffix),
                Role::Bias => {}
                _ => kinds[2].push(suffix),
            }
        }
        kinds
    }

    /// The file of each tensor.
    fn tensors(&self) -> BTreeMap<&str, Option<PathBuf>> {
        self.checkpoint()
            .names()
            .map(|name| (name, self.checkpoint().file_of(name).map(Into::into)))
            .collect()
    }

    fn files(&self, layer: usize) -> PyResult<Vec<PathBuf>> {
        let files = self.described()?.module(layer).raise()?.files();
        Ok(files.into_iter().map(Into::into).collect())
    }

    fn expert_count(&self, layer: usize) -> PyResult<usize> {
        Ok(self.described()?.module(layer).raise()?.settings().experts)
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
            .described()?
            .layer(index)
            .options(options.options.clone())
            .backend(options.backend);
        if !shared {
            builder = builder.without_shared();
        }
        if let Some(map) = &expert_map {
            builder = builder.expert_map(map);
        }
        detached(py, || {
            let checked = builder.check()?;
            let progress = options.progress(checked.experts().weight_bytes());
            checked.load_with(&progress).map(Layer::from)
        })
    }

    /// A layer's routed experts alone. What they compute is in the config, or else in `spec`.
    fn experts(&self, py: Python, spec: Spec, options: &Options) -> PyResult<Experts> {
        detached(py, || {
            let function = spec.function(self.inventory.function(spec.layer)?)?;
            let is_gated = function.activation.is_gated();
            let found = self
                .inventory
                .experts_of_layer(spec.layer, spec.sizes(), is_gated)?;
            load(spec, function, found, options)
        })
    }

    /// Routed experts of which the host knows all.
    fn experts_under(
        &self,
        py: Python,
        stored: Arrangement,
        spec: Spec,
        options: &Options,
    ) -> PyResult<Experts> {
        let orientation = |inputs_first| match inputs_first {
            true => Orientation::InputsFirst,
            false => Orientation::OutputsFirst,
        };
        let arrangement = moe_kernels::checkpoint::Arrangement {
            is_gated: spec
                .named_activation()
                .raise()?
                .unwrap_or_default()
                .is_gated(),
            names: stored.names,
            orientation: stored.inputs_first.map(orientation),
            is_interleaved: Some(stored.is_interleaved),
            is_biased: stored.is_biased,
            others: stored.others,
        };
        detached(py, || {
            let inventory = &self.inventory;
            let weights =
                inventory.experts_under(&stored.module, arrangement, stored.count, spec.sizes())?;
            load(spec, Function::default(), (weights, stored.count), options)
        })
    }

    /// The dense layer whose tensors start with `name`, without its bias.
    fn linear(
        &self,
        py: Python,
        name: &str,
        in_features: usize,
        out_features: usize,
        options: &Options,
    ) -> PyResult<Linear> {
        detached(py, || {
            let weight = self.checkpoint().projection(name)?.without_bias();
            Linear::load(weight, in_features, out_features, options)
        })
    }

    /// Refuses settings that change the arithmetic of the whole model in a way that we do not follow.
    fn check_settings(&self) -> PyResult<()> {
        self.checkpoint().refuse_unknown_arithmetic().raise()
    }

    /// Fills `output`, F32 `[outputs, inputs]`, with the weights of a quantized projection.
    fn dequantize(&self, py: Python, name: &str, output: &Array) -> PyResult<()> {
        let &[rows, columns] = &output.shape[..] else {
            return Err(output.wrong("a matrix", &output.shape));
        };
        let loan = Loan::default();
        let values = loan.elements_mut(output)?;
        loan.run(py, || {
            let projection = self.checkpoint().projection(name)?;
            dequantize(&AnyFormat::new(), &projection, [rows, columns], values)
        })
    }
}
