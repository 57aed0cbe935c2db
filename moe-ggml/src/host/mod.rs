//! The ggml that this process has loaded. We link to none, and find its functions as we start.
#![allow(unsafe_code)]

pub mod abi;
mod check;
mod cpu;
mod functions;
mod graph;
mod library;
mod node;
mod op;
mod threads;

pub use cpu::CpuBackend;
pub use graph::Graph;
pub use library::Library;
pub use node::Node;
pub use op::Op;
pub use threads::HostThreads;

use abi::{Device, Feature};
use functions::Functions;
use moe_kernels::internal::OpenMp;
use moe_kernels::{Error, Result};
use std::ffi::CStr;

/// A ggml whose structs are those of [`abi`].
pub struct Host {
    pub functions: Functions,
    cpu: &'static Device,
}

impl Host {
    /// Finds the loaded ggml, and checks its ABI.
    pub fn find(accepts_newer: bool) -> Result<Self> {
        let library = Library::of_ggml()?;
        check::version(&library, accepts_newer)?;
        let functions = Functions::find(&library)?;
        check::layouts(&functions)?;
        // SAFETY: the layouts have been checked, and ggml keeps its devices for good.
        let cpu = unsafe { (functions.backend_dev_by_type)(abi::CPU).as_ref() };
        let cpu =
            cpu.ok_or_else(|| Error::unsupported("ggml has not loaded its CPU backend yet"))?;
        check::api_version(cpu.registry)?;
        Ok(Self { functions, cpu })
    }

    pub fn has_gpu(&self) -> bool {
        let by_type = self.functions.backend_dev_by_type;
        // SAFETY: it takes any number.
        unsafe { !by_type(abi::GPU).is_null() || !by_type(abi::INTEGRATED_GPU).is_null() }
    }

    /// Whether the CPU backend was built with a feature, such as `AMX_INT8`.
    pub fn has_feature(&self, name: &CStr) -> bool {
        type List = unsafe extern "C" fn(*const abi::Registry) -> *const Feature;
        // SAFETY: that is the function's type. It gives a static list that ends in a null name.
        unsafe {
            let Some(list) = self.cpu_function::<List>(c"ggml_backend_get_features") else {
                return false;
            };
            let features = list(self.cpu.registry);
            let names = (0..).map(|index| (*features.add(index)).name);
            let mut names = names.take_while(|name| !name.is_null());
            names.any(|known| CStr::from_ptr(known) == name)
        }
    }

    /// The OpenMP runtime that the CPU backend runs on.
    pub fn openmp(&self) -> Option<OpenMp> {
        if !self.has_feature(c"OPENMP") {
            return None;
        }
        let backend = Library::that_holds(self.cpu.registry.get_name as usize)?;
        // The same order as the loader's, so that this is the runtime that the backend is bound to.
        [Library::global(), backend].iter().find_map(|library| {
            let parallel = library.address(c"GOMP_parallel")?;
            let thread_number = library.address(c"omp_get_thread_num")?;
            // SAFETY: they are those functions, of a library that is kept open.
            Some(unsafe { OpenMp::new(parallel, thread_number) })
        })
    }

    /// One of the CPU backend's optional functions.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to it.
    unsafe fn cpu_function<F>(&self, name: &CStr) -> Option<F> {
        let registry = self.cpu.registry;
        // SAFETY: the name ends in a zero, and null is the `None` of a pointer to a function.
        unsafe {
            let address = (registry.get_proc_address?)(registry, name.as_ptr());
            std::mem::transmute_copy(&address)
        }
    }
}
