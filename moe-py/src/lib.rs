//! `moe_cpu._native`. The Python package around it is the public interface; `_native.pyi` describes
//! this one.
//!
//! ```python
//! import moe_cpu, numpy as np
//!
//! gate_up, down = np.full((8, 2 * 32, 64), 1 / 64, "float32"), np.full((8, 64, 32), 1 / 32, "float32")
//! experts = moe_cpu.Experts(gate_up=gate_up, down=down, layout="ENK", hidden_size=64, intermediate_size=32, top_k=2)
//! output = experts(np.ones((1, 64), "float32"), np.array([[3, 5]]), np.array([[0.6, 0.4]]))
//! assert abs(output[0, 0] - 0.731) < 3e-3  # silu(1) * 1
//! ```

mod array;
mod experts;
mod handoff;
mod in_place;
mod joined;
mod layer;
mod linear;
mod loan;
mod model;
mod options;
mod pack;
mod router;
mod scratch;
mod spec;
mod threads;
mod torch;
mod work;

use moe_kernels::{Error, ErrorKind};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use std::io;

/// Turns the library's errors into Python's.
trait Raise<T> {
    fn raise(self) -> PyResult<T>;
}

impl<T> Raise<T> for Result<T, Error> {
    fn raise(self) -> PyResult<T> {
        self.map_err(|error| match error.kind() {
            ErrorKind::Invalid | ErrorKind::Unsupported => PyValueError::new_err(error.to_string()),
            // The kind picks the subclass, such as `FileNotFoundError`.
            ErrorKind::Io => io::Error::new(io_kind(&error), error.to_string()).into(),
            ErrorKind::OutOfMemory => PyMemoryError::new_err(error.to_string()),
            _ => PyRuntimeError::new_err(error.to_string()),
        })
    }
}

fn io_kind(error: &Error) -> io::ErrorKind {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref());
    cause.map_or(io::ErrorKind::Other, io::Error::kind)
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        array::Array,
        experts::Experts,
        handoff::{
            Carry, Mask, Registration, Stage, callbacks, drain, stop, submit_export, sync_exports,
        },
        in_place::InPlace,
        layer::Layer,
        linear::Linear,
        model::{Model, choose_gguf},
        options::Options,
        pack::pack,
        router::{grouped_topk, grouped_topk_of_plain},
        threads::{Threads, default_threads},
        torch::run_operator,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::work::collect_warnings();
        Ok(())
    }
}
