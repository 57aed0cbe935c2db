//! The nodes that ggml gives the CPU's backend. They may be a cut from a larger graph.

use super::{Host, Node, abi};
use std::ffi::c_int;

pub struct Graph {
    raw: *mut abi::Graph,
}

impl Graph {
    /// # Safety
    /// `raw` must be a graph of the host's that lasts as long as the result and the nodes that it gives, and
    /// that no other thread uses meanwhile.
    pub unsafe fn new(raw: *mut abi::Graph) -> Self {
        Self { raw }
    }

    pub fn raw(&self) -> *mut abi::Graph {
        self.raw
    }

    /// Two graphs with the same number are the same in all but their values. Only a scheduler's have one.
    pub fn uid(&self) -> Option<u64> {
        // SAFETY: the graph lasts, and the host has been found to have this field.
        let uid = Host::get()
            .graphs_have_uids
            .then(|| unsafe { (*self.raw).uid });
        uid.filter(|&uid| uid != 0)
    }

    fn list(&self) -> *mut [Node] {
        let functions = &Host::get().functions;
        // SAFETY: both only read the graph. A `Node` is a pointer to a tensor.
        unsafe {
            let count = (functions.graph_n_nodes)(self.raw) as usize;
            match count {
                0 => &mut [],
                _ => std::ptr::slice_from_raw_parts_mut(
                    (functions.graph_nodes)(self.raw).cast(),
                    count,
                ),
            }
        }
    }

    /// Each comes after its sources.
    pub fn nodes(&self) -> &[Node] {
        // SAFETY: the list lasts, and is changed only through `nodes_mut`.
        unsafe { &*self.list() }
    }

    pub fn nodes_mut(&mut self) -> &mut [Node] {
        // SAFETY: the list lasts, and no other thread uses it.
        unsafe { &mut *self.list() }
    }

    /// Whether only the last of some nodes has a result that anything else reads, in all of the
    /// larger graph. `places` must be in order.
    pub fn needs_only_last(&self, places: &[usize]) -> bool {
        let nodes = self.nodes();
        let ops = Vec::from_iter(places.iter().map(|&place| nodes[place].op_number()));
        let places = Vec::from_iter(places.iter().map(|&place| place as c_int));
        let Some(last) = places.last() else {
            return false;
        };
        let count = places.len() as c_int;
        let can_fuse = Host::get().functions.can_fuse_subgraph_ext;
        // SAFETY: both lists have `count` entries, the places are the graph's, and there is one output.
        unsafe { can_fuse(self.raw, places.as_ptr(), count, ops.as_ptr(), last, 1) }
    }
}
