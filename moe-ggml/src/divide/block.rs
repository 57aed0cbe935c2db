//! A block of experts whose nodes the scheduler has given to a GPU, in several splits.

use super::Held;
use super::arena::Arena;
use super::layout::Layout;
use super::share_graph::ShareGraph;
use crate::host::{GpuBackend, GraphView, Node, Region};
use crate::matching::FusedGraph;
use moe_core::host::Demand;
use moe_core::{Error, Result};

/// For each stack, where each expert lies on the GPU already.
pub type Places = Vec<Vec<Option<Region>>>;

/// A tensor with some bytes for each expert: matrices, biases or scales.
#[derive(Clone, Copy)]
pub struct Stack {
    pub original: Node,
    pub copy: Node,
    pub experts: usize,
    pub expert_bytes: usize,
    pub has_matrices: bool,
}

impl Stack {
    /// Where each expert lies in llama.cpp's cache, going by the writes that it asked for.
    pub fn cached(&self, held: &[Held]) -> Vec<Option<Region>> {
        let mut places = vec![None; self.experts];
        for write in held {
            if let Held::Copy { from, to, copy } = *write
                && copy == self.copy
            {
                let first = (to.address().addr() - copy.data().addr()) / self.expert_bytes;
                for index in 0..from.len() / self.expert_bytes {
                    places[first + index] =
                        Some(from.part(index * self.expert_bytes, self.expert_bytes));
                }
            }
        }
        places
    }
}

pub struct Block {
    /// It has the originals for weights, and the GPU's tensors for all else.
    pub graph: FusedGraph,
    /// Those of the first product come first.
    pub stacks: Vec<Stack>,
    /// The node with each expert's outputs, `[T, k, H]`.
    pub outputs: Node,
    pub layout: Layout,
    /// The address of the CPU backend whose threads are free meanwhile.
    pub cpu: usize,
    pub last_split: usize,
    /// The block's nodes in its last split.
    pub in_last_split: GraphView,
    /// Those among them that weigh and add up `outputs`. They turn rows of zeros into nothing.
    pub sum: GraphView,
    /// The rest of that split.
    pub after: GraphView,
}

impl Block {
    /// `whole` is the nodes of some splits from the one at `index` on. `starts` has the place of each split's first
    /// node, and then the end. `copy_of` gives an original's device copy, if only this block reads it.
    pub fn new(
        gpu: GpuBackend,
        cpu: usize,
        graph: FusedGraph,
        (whole, index, starts): (GraphView, usize, &[usize]),
        copy_of: impl Fn(Node) -> Option<Node>,
    ) -> Option<Self> {
        let last_split = starts.partition_point(|&start| start <= graph.last) - 1;
        let [start, end] = [starts[last_split], starts[last_split + 1]];
        let nodes = whole.part(0..end).with(|it| it.nodes().to_vec());
        let mut stacks = Vec::<Stack>::new();
        let experts = graph.down.weight.matrices;
        for projection in graph.projections().into_iter().flatten() {
            let matrices = projection.weight.node;
            for original in [Some(matrices), projection.scale, projection.bias]
                .into_iter()
                .flatten()
            {
                if stacks.iter().all(|it| it.original != original) {
                    stacks.push(Stack {
                        original,
                        copy: copy_of(original)?,
                        experts,
                        expert_bytes: original.addresses().len() / experts,
                        has_matrices: original == matrices,
                    });
                }
            }
        }
        stacks.sort_by_key(|it| nodes[0].source(0) != Some(it.copy));

        // Only at the start of a split does llama.cpp upload in a way that we can hold back.
        let starts_a_split = |stack: &Stack| {
            let mut firsts = starts[..=last_split].iter().map(|&start| nodes[start]);
            firsts.any(|first| first.source(0) == Some(stack.copy))
        };
        let is_usual = stacks
            .iter()
            .filter(|it| it.has_matrices)
            .all(starts_a_split)
            && graph
                .projections()
                .iter()
                .flatten()
                .all(|it| it.table_ids.is_empty())
            && graph.rotation.is_none()
            && graph.up.input.is_contiguous()
            && graph.down_end >= start;
        if !is_usual {
            return None;
        }

        let outputs = nodes[graph.down_end];
        let share = ShareGraph {
            graph: &graph,
            stacks: &stacks,
            outputs,
        };
        let layout = Layout::new(gpu, share, &idle_memory(&nodes, graph.last, &stacks));
        let warn =
            |why: &Error| log::warn!("the block of {} is not divided: {why}", outputs.name());
        Some(Self {
            layout: layout.inspect_err(warn).ok()?,
            stacks,
            outputs,
            cpu,
            last_split: index + last_split,
            in_last_split: whole.part(start..graph.last + 1),
            sum: whole.part(graph.down_end + 1..graph.last + 1),
            after: whole.part(graph.last + 1..end),
            graph,
        })
    }

    /// The tokens of each expert.
    pub fn loads(&self, ids: &[i32]) -> Result<Vec<usize>> {
        let mut loads = vec![0; self.stacks[0].experts];
        moe_core::host::require_ids(ids, loads.len())?;
        for id in ids.iter().filter_map(|&id| usize::try_from(id).ok()) {
            loads[id] += 1;
        }
        Ok(loads)
    }

    pub fn expert_bytes(&self) -> usize {
        self.share().expert_bytes()
    }

    pub fn share(&self) -> ShareGraph<'_> {
        ShareGraph {
            graph: &self.graph,
            stacks: &self.stacks,
            outputs: self.outputs,
        }
    }

    /// It tells the block's layer from any other, in any graph.
    pub fn address(&self) -> usize {
        self.stacks[0].original.data().addr()
    }

    pub fn input_bytes(&self) -> usize {
        self.graph.up.input.addresses().len()
    }

    pub fn no_places(&self) -> Places {
        self.stacks
            .iter()
            .map(|it| vec![None; it.experts])
            .collect()
    }

    /// Whether uploads are faster by way of pinned memory.
    pub fn needs_staging(&self, gpu: GpuBackend) -> bool {
        self.stacks
            .iter()
            .any(|it| gpu.prefers_a_pinned_copy(it.original))
    }

    pub fn demand<'a>(
        &self,
        loads: &'a [usize],
        is_cached: &'a [bool],
        is_ahead: &'a [bool],
    ) -> Demand<'a> {
        Demand {
            loads,
            is_cached,
            is_ahead,
            expert_bytes: self.expert_bytes(),
            input_bytes: self.input_bytes(),
            output_bytes: self.graph.output.addresses().len(),
        }
    }
}

/// The memory that nothing needs from a block's start to its end, if its nodes do not run. `nodes` are those of its
/// splits, and the block ends at `last`.
///
/// The allocator gives a tensor only memory whose earlier tensors have no reader left. So the memory of the block's
/// results and device copies holds nothing but what these nodes read from elsewhere. That includes what the scheduler
/// copies in between two of the splits.
fn idle_memory(nodes: &[Node], last: usize, stacks: &[Stack]) -> Arena {
    let copies = Vec::from_iter(stacks.iter().filter(|it| it.has_matrices).map(|it| it.copy));
    let results = nodes[..=last].iter().filter(|it| it.viewed().is_none());
    let mut arena = Arena::of(results.chain(&copies).filter_map(|it| it.region()));
    for source in nodes.iter().flat_map(|it| it.sources()).map(Node::owner) {
        if !nodes.contains(&source) && !copies.contains(&source) {
            arena.exclude(source);
        }
    }
    arena
}
