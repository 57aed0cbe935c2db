//! How a layer is loaded and run, whatever its shape.

use crate::errors::Raise;
use crate::threads::Threads;
use moe_kernels::{AnyFormat, Quantize, progress};
use pyo3::prelude::*;
use std::path::PathBuf;

/// Fewer load before a bar could be read.
const LEAST_BYTES_FOR_A_BAR: usize = 16 << 20;

#[pyclass(frozen)]
#[derive(Clone)]
pub struct Options {
    pub options: moe_kernels::Options,
    pub backend: AnyFormat,
    shows_progress: bool,
}

impl Options {
    /// What is to be told how many of so many `bytes` have loaded. Its bar goes when it does.
    pub fn progress(&self, bytes: usize) -> impl Fn(usize) + Sync + use<> {
        let is_long = self.shows_progress && bytes >= LEAST_BYTES_FOR_A_BAR;
        let bar = is_long.then(|| progress::of_bytes("packing", bytes as u64));
        move |done| bar.iter().for_each(|bar| bar.set_position(done as u64))
    }
}

#[pymethods]
impl Options {
    #[new]
    #[allow(clippy::too_many_arguments)]
    fn new(
        threads: &Threads,
        precision: &str,
        isa: &str,
        parts: Option<usize>,
        cache: Option<PathBuf>,
        quantize: Option<&str>,
        scratch_budget: Option<usize>,
        widens_codebooks: bool,
    ) -> PyResult<Self> {
        let mut options = moe_kernels::Options::new()
            .threads(threads.0.clone())
            .precision(precision.parse().raise()?)
            .isa(isa.parse().raise()?);
        if let Some(parts) = parts {
            options = options.parts(parts);
        }
        if let Some(bytes) = scratch_budget {
            options = options.scratch_budget(bytes);
        }
        if let Some(folder) = cache {
            options = options.cache(folder);
        }
        Ok(Self {
            options,
            backend: AnyFormat::new()
                .quantize(parsed(quantize)?)
                .widen_codebooks(widens_codebooks),
            shows_progress: true,
        })
    }

    /// These options, with another format to quantize into.
    fn quantizing(&self, quantize: Option<&str>) -> PyResult<Self> {
        Ok(Self {
            backend: self.backend.quantize(parsed(quantize)?),
            ..self.clone()
        })
    }

    /// These options, for a caller that shows its own progress.
    fn quiet(&self) -> Self {
        Self {
            shows_progress: false,
            ..self.clone()
        }
    }

    /// The object never changes, so a copy can be the same object.
    fn __deepcopy__(this: Py<Self>, _memo: &Bound<PyAny>) -> Py<Self> {
        this
    }
}

fn parsed(quantize: Option<&str>) -> PyResult<Option<Quantize>> {
    quantize.map(str::parse).transpose().raise()
}
