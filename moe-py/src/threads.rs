//! Our own pools, and PyTorch's OpenMP team as a stand-in for one.
#![allow(unsafe_code)]

use crate::Raise;
use moe_kernels::internal::{Executor, Machine, Work};
use pyo3::prelude::*;
use std::ffi::{c_int, c_uint, c_void};

#[pyclass(frozen)]
pub struct Threads(pub moe_kernels::Threads);

#[pymethods]
impl Threads {
    #[new]
    fn new(count: Option<usize>, nodes: Option<Vec<usize>>) -> PyResult<Self> {
        let machine = nodes
            .map_or_else(
                || Ok(Machine::host()),
                |nodes| Machine::host().with_nodes(&nodes).map(Into::into),
            )
            .raise()?;
        Ok(Self(
            count
                .map_or_else(
                    || Ok(Default::default()),
                    |count| moe_kernels::Threads::on(machine, count),
                )
                .raise()?,
        ))
    }

    /// Takes the addresses of `GOMP_parallel`, `omp_get_thread_num` and `omp_get_max_threads`.
    #[staticmethod]
    fn openmp(addresses: [std::num::NonZeroUsize; 3]) -> Self {
        // SAFETY: the package passes those functions, from a library that is never unloaded.
        let functions =
            unsafe { std::mem::transmute::<[std::num::NonZeroUsize; 3], Functions>(addresses) };
        Self(moe_kernels::Threads::lent(Team {
            functions,
            process: std::process::id(),
        }))
    }
}

#[repr(C)]
struct Functions {
    parallel: unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint),
    number: extern "C" fn() -> c_int,
    most: extern "C" fn() -> c_int,
}

/// With one team for both libraries, neither's idle threads spin against the other's work.
struct Team {
    functions: Functions,
    process: u32,
}

// SAFETY: a parallel region numbers its threads from 0, gives each one call, and ends with a
// barrier.
unsafe impl Executor for Team {
    fn count(&self) -> usize {
        // GNU OpenMP hangs in a forked child, which therefore works alone.
        if self.process == std::process::id() {
            (self.functions.most)() as usize
        } else {
            1
        }
    }

    fn broadcast(&self, workers: usize, work: &Work) {
        extern "C" fn enter(data: *mut c_void) {
            // SAFETY: `data` is the pair below, which outlives the region.
            let (team, work) = unsafe { *data.cast::<(&Team, &Work)>() };
            work((team.functions.number)() as usize)
        }
        // SAFETY: `enter` matches the data, and does not unwind.
        unsafe {
            (self.functions.parallel)(
                enter,
                std::ptr::from_mut(&mut (self, work)).cast(),
                workers as c_uint,
                0,
            )
        }
    }
}
