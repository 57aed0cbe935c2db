//! An instance of the host's CPU backend that is ours, and runs as stock on the calling thread alone.

use super::abi::{self, Backend, Graph};
use super::{Context, Host, Node};
use moe_core::{Error, ErrorKind, Result};
use std::ffi::c_int;
use std::ptr::null;

pub struct CpuBackend(pub *mut Backend);

impl CpuBackend {
    pub fn new() -> Result<Self> {
        type SetThreads = unsafe extern "C" fn(*mut Backend, c_int);
        let host = Host::get();
        // SAFETY: this is the CPU's own function for its device, and `SetThreads` is the other's type.
        unsafe {
            let backend = (host.init_stock_backend)(host.cpu, null());
            if backend.is_null() {
                return Err(failure("start"));
            }
            if let Some(set_threads) =
                host.cpu_function::<SetThreads>(c"ggml_backend_set_n_threads")
            {
                set_threads(backend, 1);
            }
            Ok(Self(backend))
        }
    }

    /// # Safety
    /// The graph's tensors must be allocated in memory that the CPU can reach, and nothing else may use them.
    pub unsafe fn run(&self, graph: *mut Graph) -> Result<()> {
        // SAFETY: the graph is valid, and its tensors have their memory.
        match unsafe { (Host::get().functions.backend_graph_compute)(self.0, graph) } {
            abi::SUCCESS => Ok(()),
            _ => Err(failure("run a graph")),
        }
    }

    /// Runs some nodes of a graph that is running, in their order.
    pub fn run_nodes(&self, nodes: &[Node]) -> Result<()> {
        let functions = &Host::get().functions;
        let context = Context::new(functions, 0, nodes.len())?;
        let graph = context.new_graph();
        // SAFETY: the graph has room for them. Their own graph has allocated them, and waits for us.
        unsafe {
            for node in nodes {
                (functions.graph_add_node)(graph, node.raw());
            }
            self.run(graph)
        }
    }
}

fn failure(action: &str) -> Error {
    let message = format!("ggml's CPU backend failed to {action}");
    Error::new(ErrorKind::Internal, message)
}

impl Drop for CpuBackend {
    fn drop(&mut self) {
        // SAFETY: this value owns the backend, and nothing uses the backend again.
        unsafe { (Host::get().functions.backend_free)(self.0) }
    }
}
