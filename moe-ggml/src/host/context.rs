//! A ggml context of our own, for a few tensors and a graph. It holds none of their data.

use super::abi::{ContextSettings, Graph};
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
