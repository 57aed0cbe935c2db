//! Our own pools, and PyTorch's OpenMP team as a stand-in for one.
#![allow(unsafe_code)]

use crate::Raise;
use crate::work::detached;
use moe_kernels::Error;
use moe_kernels::internal::{Executor, Machine, OpenMp, Work, fork_generation};
use pyo3::prelude::*;
use std::ffi::c_int;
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
        let [parallel, thread_number, size] = addresses;
        // SAFETY: the package passes those functions, from a library that is never unloaded.
        let (runtime, size) = unsafe {
            (
                OpenMp::new(parallel, thread_number),
                std::mem::transmute::<NonZeroUsize, TeamSize>(size),
            )
        };
        Self(moe_kernels::Threads::lent(Team {
            runtime,
            size,
            generation: (!is_forked()).then(fork_generation),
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

/// Whether this process is a copy of its parent, which may have used OpenMP before this module was
/// even loaded.
fn is_forked() -> bool {
    const PF_FORKNOEXEC: u64 = 0x40;
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
    // The flags are the seventh field after the name, which may hold anything.
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let flags = after_name
        .split_whitespace()
        .nth(6)
        .and_then(|it| it.parse::<u64>().ok());
    flags.is_some_and(|flags| flags & PF_FORKNOEXEC != 0)
}

type TeamSize = extern "C" fn() -> c_int;

struct Team {
    runtime: OpenMp,
    /// PyTorch's own, which unlike OpenMP's follows `torch.set_num_threads` on any thread.
    size: TeamSize,
    /// That of the process in which OpenMP works, if there is one.
    generation: Option<u32>,
}

// SAFETY: a parallel region numbers its threads from 0, gives each one call, and ends with a
// barrier. The pool that stands in for it is an executor itself, whose surplus workers do nothing.
unsafe impl Executor for Team {
    fn count(&self) -> usize {
        (self.size)() as usize
    }

    fn broadcast(&self, workers: usize, work: &Work) {
        // GNU OpenMP hangs in a forked child.
        if self.generation != Some(fork_generation()) {
            return moe_kernels::Threads::default()
                .executor()
                .broadcast(workers, work);
        }
        self.runtime.broadcast(self.count(), workers, work)
    }
}
