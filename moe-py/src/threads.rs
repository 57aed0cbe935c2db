//! Our own pools, and PyTorch's OpenMP team as a stand-in for one.
#![allow(unsafe_code)]

use crate::errors::Raise;
use crate::openmp::Team;
use crate::work::detached;
use moe_kernels::Error;
use moe_kernels::host::Machine;
use pyo3::prelude::*;
use std::num::NonZeroUsize;
use std::sync::Arc;

#[pyclass(frozen)]
pub struct Threads(pub moe_kernels::Threads);

#[pymethods]
impl Threads {
    #[new]
    fn new(
        py: Python,
        count: Option<usize>,
        nodes: Option<Vec<usize>>,
        is_pinned: bool,
    ) -> PyResult<Self> {
        let start = || {
            let machine = machine_of(nodes)?;
            match count {
                _ if is_pinned => moe_kernels::Threads::pinned_on(machine, count),
                Some(count) => moe_kernels::Threads::on(machine, count),
                None => Ok(moe_kernels::Threads::default()),
            }
        };
        detached(py, start).map(Self)
    }

    /// Takes the addresses of `GOMP_parallel`, `omp_get_thread_num` and `at::get_num_threads`.
    #[staticmethod]
    fn openmp(addresses: [NonZeroUsize; 3]) -> Self {
        // SAFETY: the package passes those functions, from libraries that are never unloaded.
        Self(moe_kernels::Threads::external(unsafe {
            Team::new(addresses)
        }))
    }
}

/// This machine, with only these nodes if any are named.
fn machine_of(nodes: Option<Vec<usize>>) -> Result<Arc<Machine>, Error> {
    match nodes {
        Some(nodes) => Machine::host().with_nodes(&nodes).map(Arc::new),
        None => Ok(Machine::host()),
    }
}

/// One for each core that the process may use.
#[pyfunction]
pub fn default_threads(nodes: Option<Vec<usize>>) -> PyResult<usize> {
    Ok(machine_of(nodes).raise()?.default_threads())
}
