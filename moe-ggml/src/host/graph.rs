//! The nodes that ggml gives us to run. They may be a cut from a larger graph.

use super::functions::Functions;
use super::{Host, Node};
use std::ffi::{c_int, c_void};

pub struct Graph<'g> {
    functions: &'g Functions,
    raw: *mut c_void,
    /// Each comes after its sources.
    pub nodes: Vec<Node<'g>>,
}

impl<'g> Graph<'g> {
    /// # Safety
    /// `raw` must be a graph of the host's that lasts. Its tensors must be allocated in memory that
    /// the CPU can reach, and no other thread may write them.
    pub unsafe fn new(host: &'g Host, raw: *mut c_void) -> Self {
        let functions = &host.functions;
        // SAFETY: the caller vouches for the graph, which has this many nodes.
        let nodes = unsafe {
            let first = (functions.graph_nodes)(raw);
            let node = |index| Node::new(functions, &**first.add(index));
            (0..(functions.graph_n_nodes)(raw) as usize)
                .map(node)
                .collect()
        };
        Self {
            functions,
            raw,
            nodes,
        }
    }

    /// Whether only the last of some nodes has a result that anything else reads, in all of the
    /// larger graph. `places` must be in order.
    pub fn needs_only_last(&self, places: &[usize]) -> bool {
        let ops = Vec::from_iter(places.iter().map(|&place| self.nodes[place].tensor.op));
        let places = Vec::from_iter(places.iter().map(|&place| place as c_int));
        let Some(last) = places.last() else {
            return false;
        };
        let count = places.len() as c_int;
        let can_fuse = self.functions.can_fuse_subgraph_ext;
        // SAFETY: both lists have `count` entries, the places are the graph's, and there is one output.
        unsafe { can_fuse(self.raw, places.as_ptr(), count, ops.as_ptr(), last, 1) }
    }
}
