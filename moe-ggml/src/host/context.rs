//! A ggml context of our own, for a few tensors and a graph. It holds none of their data.

use super::Host;
use super::abi::{self, ContextSettings, CustomOp, Graph, Tensor};
use super::functions::Functions;
use moe_core::{Error, ErrorKind, Result};
use std::ffi::c_void;
use std::ptr::null_mut;

pub struct Context {
    functions: &'static Functions,
    pub raw: *mut c_void,
    nodes: usize,
}

impl Context {
    /// With room for so many `tensors`, and for one graph of so many `nodes`.
    pub fn new(functions: &'static Functions, tensors: usize, nodes: usize) -> Result<Self> {
        // SAFETY: these take any numbers, and without memory of ours ggml allocates its own.
        let raw = unsafe {
            let of_graph = (functions.graph_overhead_custom)(nodes, false);
            (functions.init)(ContextSettings {
                bytes: tensors * (functions.tensor_overhead)() + of_graph,
                memory: null_mut(),
                holds_no_data: true,
            })
        };
        if raw.is_null() {
            return Err(Error::new(ErrorKind::OutOfMemory, "ggml made no context"));
        }
        Ok(Self {
            functions,
            raw,
            nodes,
        })
    }

    /// A graph that lasts as long as the context. ggml aborts if a second is asked for.
    pub fn new_graph(&self) -> *mut Graph {
        // SAFETY: the context is alive.
        unsafe { (self.functions.new_graph_custom)(self.raw, self.nodes, false) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this value owns the context, and nothing uses the context again.
        unsafe { (self.functions.free)(self.raw) }
    }
}

/// A node for which every thread of a CPU backend calls `run`. It refers to nothing, so it needs no context.
pub fn custom_node(run: CustomOp) -> Result<Tensor> {
    let functions = Host::get().functions;
    let context = Context::new(functions, 1, 1)?;
    let (raw, all) = (context.raw, abi::ALL_THREADS);
    // SAFETY: the context has room for the node.
    let node = unsafe {
        *(functions.custom_4d)(
            raw,
            abi::F32,
            1,
            1,
            1,
            1,
            null_mut(),
            0,
            run,
            all,
            null_mut(),
        )
    };
    Ok(Tensor {
        flags: node.flags | abi::IS_TO_COMPUTE,
        ..node
    })
}

/// A node that computes nothing, and likewise needs no context.
pub fn idle_node() -> Result<Tensor> {
    let functions = Host::get().functions;
    let context = Context::new(functions, 1, 1)?;
    // SAFETY: the context has room for the node.
    Ok(unsafe { *(functions.new_tensor_3d)(context.raw, abi::F32, 1, 1, 1) })
}
