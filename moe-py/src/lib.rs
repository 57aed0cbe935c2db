//! `moe_cpu._native`. The Python package around it is the public interface; `_native.pyi` describes this one.

mod array;
mod build;
mod handoff;
mod run;
mod threads;

use moe_kernels::{Error, ErrorKind};
use pyo3::exceptions::{PyMemoryError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

/// Turns the library's errors into Python's.
trait Raise<T> {
    fn raise(self) -> PyResult<T>;
}

impl<T> Raise<T> for Result<T, Error> {
    fn raise(self) -> PyResult<T> {
        self.map_err(|error| match error.kind() {
            ErrorKind::Invalid | ErrorKind::Unsupported => PyValueError::new_err(error.to_string()),
            ErrorKind::Io => PyOSError::new_err(error.to_string()),
            ErrorKind::OutOfMemory => PyMemoryError::new_err(error.to_string()),
            _ => PyRuntimeError::new_err(error.to_string()),
        })
    }
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        array::Array,
        build::{Model, Options, pack},
        handoff::{Station, callbacks, drain, stop},
        run::{Experts, Layer, grouped_topk},
        threads::Threads,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
