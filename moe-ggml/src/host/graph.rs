//! The nodes that ggml gives the CPU's backend. They may be a cut from a larger graph.

use super::{Host, Node, abi};
use std::ffi::c_int;
use std::ops::Range;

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

/// Some consecutive nodes of the graph that a scheduler has cut into splits. It shares that graph's tables, which a
/// backend needs for fusing nodes.
#[derive(Clone, Copy)]
pub struct GraphView(abi::Graph);

impl GraphView {
    /// # Safety
    /// The host's graphs must [have uids](Host::graphs_have_uids). The result may be used only while the scheduler
    /// keeps the splits that `split` is one of, and on the thread that runs them.
    pub unsafe fn of(split: &Graph) -> Self {
        // SAFETY: the host's struct is ours. A backend must not take the view for the split itself.
        Self(abi::Graph {
            uid: 0,
            ..unsafe { *split.raw }
        })
    }

    pub fn len(&self) -> usize {
        self.0.node_count as usize
    }

    /// Whether `graph` has its nodes in these very places.
    pub fn is(&self, graph: &Graph) -> bool {
        std::ptr::eq(
            std::ptr::slice_from_raw_parts(self.0.nodes.cast(), self.len()),
            graph.list(),
        )
    }

    /// These nodes and those of `next`, if that follows at once.
    pub fn joined(mut self, next: &Self) -> Option<Self> {
        let follows = self.0.nodes.wrapping_add(self.len()) == next.0.nodes;
        self.0.node_count += next.0.node_count;
        follows.then_some(self)
    }

    pub fn part(mut self, places: Range<usize>) -> Self {
        assert!(places.start <= places.end && places.end <= self.len());
        self.0.nodes = self.0.nodes.wrapping_add(places.start);
        self.0.node_count = places.len() as c_int;
        self
    }

    pub fn with<T>(mut self, act: impl FnOnce(&Graph) -> T) -> T {
        act(&Graph { raw: &mut self.0 })
    }
}
