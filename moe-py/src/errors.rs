//! The library's errors as Python's exceptions.

use moe_kernels::{Error, ErrorKind};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use std::io;

/// Turns the library's errors into Python's.
pub trait Raise<T> {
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
