//! The CPU's side of the exchange with a GPU stream. `docs/hybrid.md` describes the protocol.
//!
//! Each layer has a flag in host memory. The stream copies a batch into a buffer, writes a request
//! to the flag, and later waits for it to be zero. One thread polls all flags, runs the batch and
//! writes that zero. It also exports weights in the background. No Python runs on that thread.
#![allow(unsafe_code)]

mod buffers;
mod cpu_layer;
mod deferral;
mod endpoint;
mod exports;
mod poller;

pub use cpu_layer::CpuLayer;
pub use deferral::Carry;
pub use exports::{submit_export, sync_exports};
pub use poller::{callbacks, drain, stop};

use crate::errors::Raise;
use endpoint::{Buffer, Endpoint};
use moe_kernels::host::{limits, within};
use pyo3::prelude::*;
use std::sync::atomic::{AtomicU8, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A byte for each id, which the host may overwrite at any time. The bytes are ours, and the host
/// has only a view, so nothing that it does to its tensor can free them.
#[pyclass(frozen)]
pub struct Mask(Arc<[AtomicU8]>);

#[pymethods]
impl Mask {
    #[new]
    fn new(ids: usize) -> PyResult<Self> {
        within("num_experts", ids, limits::EXPERTS).raise()?;
        Ok(Self((0..ids).map(|_| AtomicU8::new(0)).collect()))
    }

    #[getter]
    fn address(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }
}

/// One layer's place with the poller.
#[pyclass(frozen)]
pub struct Registration {
    /// Identifies the layer to the callbacks.
    #[pyo3(get)]
    number: usize,
    endpoint: Arc<Endpoint>,
}

#[pymethods]
impl Registration {
    /// `flag` is the address of four aligned zero bytes that are never freed.
    #[new]
    fn new(cpu_layer: &CpuLayer, flag: usize) -> PyResult<Self> {
        // SAFETY: the package passes such an address, and the stream writes the flag only as a
        // whole.
        let flag = unsafe { AtomicU32::from_ptr(std::ptr::with_exposed_provenance_mut(flag)) };
        let endpoint = Arc::new(Endpoint::new(flag, cpu_layer.clone()));
        Ok(Self {
            number: poller::register(endpoint.clone())?,
            endpoint,
        })
    }

    /// How long the CPU took for the latest batch.
    #[getter]
    fn seconds(&self) -> f64 {
        lock(&self.endpoint.time).as_secs_f64()
    }

    /// Swaps in experts of the same shape.
    fn replace(&self, cpu_layer: &CpuLayer) -> PyResult<()> {
        self.endpoint.replace(cpu_layer.clone()).raise()
    }

    /// Says which buffer requests mean by `number`. `input` and `output` are each an address and a
    /// count of bytes, which must stay allocated for as long as such requests come.
    fn set_buffer(
        &self,
        number: u8,
        input: [usize; 2],
        output: [usize; 2],
        capacity: usize,
        dtype: &str,
    ) -> PyResult<()> {
        let bytes = |[address, count]: [usize; 2]| address..address + count;
        let buffer = Buffer {
            input: bytes(input),
            output: bytes(output),
            capacity,
            dtype: dtype.parse().raise()?,
        };
        // SAFETY: the package passes the pinned memory of a buffer, and frees it only when its
        // stream is idle and no graph has captured it.
        unsafe { self.endpoint.set_buffer(number, buffer) }.raise()
    }

    /// Wakes the poller, and raises any failure since the last call.
    fn check(&self, py: Python) -> PyResult<()> {
        poller::wake();
        crate::work::issue_warnings(py)?;
        self.endpoint.take_failure().raise()
    }

    /// From now on this layer never touches its flag, which may go to another.
    fn close(&self, py: Python) {
        // A running request may wait for a pool, whose holder may want the GIL to look for Ctrl-C.
        py.detach(|| self.endpoint.close());
        poller::unregister(self.number);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
    }
}
