//! An instance of the host's CPU backend, for the nodes that we accepted but could not fuse.

use super::abi::{self, Backend, ContextSettings};
use super::{Host, Node};
use moe_kernels::{Error, ErrorKind, Result};
use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

pub struct CpuBackend {
    host: &'static Host,
    backend: *mut Backend,
    /// It owns `graph`.
    context: *mut c_void,
    /// It has room for one node.
    graph: *mut c_void,
}

impl CpuBackend {
    pub fn new(host: &'static Host) -> Result<Self> {
        let functions = &host.functions;
        // SAFETY: the context is sized for its one graph, and `drop` takes a null backend.
        let cpu = unsafe {
            let context = (functions.init)(ContextSettings {
                bytes: (functions.graph_overhead_custom)(1, false),
                memory: null_mut(),
                holds_no_data: true,
            });
            Self {
                host,
                backend: (functions.backend_dev_init)(host.cpu, null()),
                context,
                graph: (functions.new_graph_custom)(context, 1, false),
            }
        };
        match cpu.backend.is_null() {
            true => Err(failure("start")),
            false => Ok(cpu),
        }
    }

    /// # Safety
    /// The node and its sources must be plain data, in memory that the CPU can reach.
    pub unsafe fn run(&mut self, node: Node, threads: usize) -> Result<()> {
        type SetThreads = unsafe extern "C" fn(*mut Backend, c_int);
        let functions = &self.host.functions;
        // SAFETY: that is the function's type, the graph is ours, and the caller vouches for the node.
        let status = unsafe {
            let name = c"ggml_backend_set_n_threads";
            if let Some(set_threads) = self.host.cpu_function::<SetThreads>(name) {
                set_threads(self.backend, threads as c_int);
            }
            (functions.graph_clear)(self.graph);
            (functions.graph_add_node)(self.graph, node.tensor);
            (functions.backend_graph_compute)(self.backend, self.graph)
        };
        match status {
            abi::SUCCESS => Ok(()),
            _ => Err(failure("run it")),
        }
    }
}

fn failure(action: &str) -> Error {
    let message = format!("ggml's CPU backend failed to {action}");
    Error::new(ErrorKind::Internal, message)
}

impl Drop for CpuBackend {
    fn drop(&mut self) {
        // SAFETY: both are ours, and nothing uses them again.
        unsafe {
            (self.host.functions.backend_free)(self.backend);
            (self.host.functions.free)(self.context);
        }
    }
}
