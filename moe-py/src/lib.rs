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
mod handoff;
mod linear;
mod model;
mod pack;
mod router;
mod run;
mod spec;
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
        handoff::{Mask, Registration, callbacks, drain, stop},
        linear::Linear,
        model::Model,
        pack::pack,
        router::grouped_topk,
        run::{Experts, Layer},
        spec::Options,
        threads::Threads,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
