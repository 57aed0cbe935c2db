//! The ggml that this process has loaded. We link to none, and find its functions as we start.
#![allow(unsafe_code)]

pub mod abi;
mod builder;
mod check;
mod context;
mod cpu;
mod functions;
mod gpu;
mod graph;
mod library;
mod node;
mod op;
mod region;

pub use builder::Builder;
pub use check::as_too_new;
pub use context::{Context, custom_node, idle_node};
pub use cpu::CpuBackend;
pub use gpu::{Event, GpuBackend, Memory, Pinned, Stream};
pub use graph::{Graph, GraphView};
pub use library::Library;
pub use node::Node;
pub use op::Op;
pub use region::Region;

use abi::{Device, Feature, InitBackend, Registry};
use functions::Functions;
use moe_core::{Error, Result};
use std::ffi::CStr;
use std::sync::OnceLock;

static HOST: OnceLock<Host> = OnceLock::new();

/// A ggml whose structs are those of [`abi`].
pub struct Host {
    pub functions: &'static Functions,
    pub cpu: *mut Device,
    /// The function that the CPU's device came with.
    pub init_stock_backend: InitBackend,
    pub graphs_have_uids: bool,
}

// SAFETY: ggml keeps its devices for good, and lets any thread use them.
unsafe impl Sync for Host {}
// SAFETY: ggml lets any thread use its devices, which it never frees.
unsafe impl Send for Host {}

impl Host {
    /// Finds the loaded ggml, and checks its ABI.
    pub fn find() -> Result<&'static Self> {
        let library = Library::of_ggml()?;
        check::version(&library)?;
        let functions = &*Box::leak(Box::new(Functions::find(&library).map_err(as_too_new)?));
        check::layouts(functions).map_err(as_too_new)?;
        // SAFETY: the function takes any number as a device type.
        let cpu = unsafe { (functions.backend_dev_by_type)(abi::CPU) };
        if cpu.is_null() {
            return Err(Error::unsupported(
                "ggml has not loaded its CPU backend; load the plug-in after ggml_backend_load_all()",
            ));
        }
        let host = Self {
            functions,
            cpu,
            // SAFETY: the layouts have been checked.
            init_stock_backend: unsafe { (*cpu).init_backend },
            graphs_have_uids: check::graphs_have_uids(functions)?,
        };
        Ok(HOST.get_or_init(|| host))
    }

    /// For all that runs once the host has been found.
    pub fn get() -> &'static Self {
        HOST.get().expect("the host has been found")
    }

    pub fn cpu_registry(&self) -> *mut Registry {
        // SAFETY: the device lasts, and its layout has been checked.
        unsafe { (*self.cpu).registry }
    }

    /// Whether the CPU backend was built with a feature, such as `AMX_INT8`.
    pub fn has_feature(&self, name: &CStr) -> bool {
        type List = unsafe extern "C" fn(*mut Registry) -> *const Feature;
        // SAFETY: that is the function's type. It gives a static list that ends in a null name.
        unsafe {
            let Some(list) = self.cpu_function::<List>(c"ggml_backend_get_features") else {
                return false;
            };
            let features = list(self.cpu_registry());
            let names = (0..).map(|index| (*features.add(index)).name);
            let mut names = names.take_while(|name| !name.is_null());
            names.any(|known| CStr::from_ptr(known) == name)
        }
    }

    /// One of the CPU backend's optional functions.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to it.
    pub unsafe fn cpu_function<F>(&self, name: &CStr) -> Option<F> {
        let find = self.functions.backend_reg_get_proc_address;
        // SAFETY: the name ends in a zero, and null is the `None` of a pointer to a function.
        unsafe { std::mem::transmute_copy(&find(self.cpu_registry(), name.as_ptr())) }
    }
}
