//! What the scheduler has planned for a GPU.
//!
//! The scheduler first asks devices about nodes. It then replaces each source in the host's memory with a device copy,
//! which does not lead back to its *original*. Last, it shows each split to its backend. All of that happens on one
//! thread, so the thread keeps the originals from the questions until the splits come.
#![allow(unsafe_code)]

use super::block::Block;
use crate::host::abi::Backend;
use crate::host::{GpuBackend, Graph, GraphView, Node, Op};
use crate::matching::FusedGraph;
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

/// Gate, up and down each start a split, and so does each of their biases.
const MOST_SPLITS_OF_A_BLOCK: usize = 6;

/// A source in the host's memory, with its place among its node's sources.
type Original = (usize, Node);

/// The graph that this thread is scheduling.
#[derive(Default)]
struct Scheduling {
    /// It changes with each graph.
    number: usize,
    /// Whether splits have come since the last question.
    has_splits: bool,
    originals: HashMap<Node, Original>,
    /// The address of the scheduler's CPU backend, once that has had a split.
    cpu: Option<usize>,
}

thread_local!(static SCHEDULING: RefCell<Scheduling> = RefCell::default());

/// Takes note of a node that a GPU is asked about.
pub fn note_question(node: Node) {
    let place = match node.op() {
        Op::MulMatId | Op::Repeat => Some(0),
        Op::AddId => Some(1),
        _ => None,
    };
    let original = place.and_then(|place| Some((place, node.source(place)?)));
    let original = original.filter(|(_, it)| it.is_constant() && it.is_readable());
    SCHEDULING.with_borrow_mut(|scheduling| {
        if scheduling.has_splits {
            *scheduling = Scheduling {
                number: scheduling.number + 1,
                ..Scheduling::default()
            };
        }
        // A node of an earlier graph may have had this address.
        match original {
            Some(original) => scheduling.originals.insert(node, original),
            None if scheduling.originals.is_empty() => None,
            None => scheduling.originals.remove(&node),
        }
    });
}

/// Takes note of the CPU backend whose threads are free while this graph's splits run on a GPU.
pub fn note_cpu_split(backend: *mut Backend) {
    SCHEDULING
        .with_borrow_mut(|it| (it.cpu, it.has_splits) = (Some(backend.expose_provenance()), true));
}

struct Split {
    view: GraphView,
    /// Whether it has been searched for a block that starts with it, and what was found.
    block: Option<Option<Rc<Block>>>,
}

/// The splits of the latest graph that a backend has had any of.
#[derive(Default)]
pub struct Splits {
    /// The thread that scheduled the graph, and the graph's number there.
    schedule: Option<(std::thread::ThreadId, usize)>,
    cpu: Option<usize>,
    all: Vec<Split>,
    /// The index of each, by the address of its graph.
    indices: HashMap<usize, usize>,
    originals: HashMap<Node, Original>,
    /// For each device copy of experts that starts a split, the address of the original's bytes.
    uploaded: HashMap<Node, usize>,
}

impl Splits {
    pub fn add(&mut self, split: &mut Graph, optimize: impl FnOnce()) {
        SCHEDULING.with_borrow_mut(|scheduling| {
            scheduling.has_splits = true;
            let schedule = Some((std::thread::current().id(), scheduling.number));
            if self.schedule != schedule {
                *self = Self {
                    schedule,
                    ..Self::default()
                };
            }
            self.cpu = scheduling.cpu;
            if !scheduling.originals.is_empty() {
                let nodes = split.nodes().iter();
                (self.originals)
                    .extend(nodes.filter_map(|it| scheduling.originals.remove_entry(it)));
            }
        });
        let first = split.nodes().first();
        let Some((&first, &(_, original))) = first.and_then(|it| self.originals.get_key_value(it))
        else {
            return optimize();
        };
        if let Some(copy) = first
            .source(0)
            .filter(|&it| first.op() == Op::MulMatId && it != original)
        {
            self.uploaded.insert(copy, original.data().addr());
        }
        // Vulkan would move a shared expert's products in among the block's nodes. Whatever comes before the first
        // dense product needs nothing later, so it can go back to the front, in the backend's order.
        let is_early = |node: &Node| node.op() != Op::MulMat;
        let early = Vec::from_iter(split.nodes().iter().copied().take_while(is_early));
        optimize();
        split.nodes_mut().sort_by_key(|node| !early.contains(node));

        self.indices.insert(split.raw().addr(), self.all.len());
        self.all.push(Split {
            // SAFETY: a GPU is attached to only where graphs have uids. The view is used only once the scheduler has
            // asked for one of these splits, and is dropped as it makes new ones.
            view: unsafe { GraphView::of(split) },
            block: None,
        });
    }

    /// Where the original of a device copy of experts lies.
    pub fn address_of_original(&self, copy: Node) -> Option<usize> {
        self.uploaded.get(&copy).copied()
    }

    /// A graph has none unless it is a whole split. A caller that looks at nodes, as `llama-imatrix` does, gets parts.
    pub fn index_of(&self, graph: &Graph) -> Option<usize> {
        let index = *self.indices.get(&graph.raw().addr())?;
        self.all[index].view.is(graph).then_some(index)
    }

    /// The block that starts with a split, if it can be divided.
    pub fn block_at(&mut self, index: usize, gpu: GpuBackend) -> Option<Rc<Block>> {
        if self.all[index].block.is_none() {
            self.all[index].block = Some(self.find_block(index, gpu).map(Rc::new));
        }
        self.all[index].block.clone().flatten()
    }

    /// The block that starts right after a split, with no other backend's split between.
    pub fn block_after(&mut self, index: usize, gpu: GpuBackend) -> Option<Rc<Block>> {
        self.all[index]
            .view
            .joined(&self.all.get(index + 1)?.view)?;
        self.block_at(index + 1, gpu)
    }

    fn find_block(&self, index: usize, gpu: GpuBackend) -> Option<Block> {
        let mut whole = self.all[index].view;
        let mut starts = vec![0];
        for next in self.all[index + 1..]
            .iter()
            .take(MOST_SPLITS_OF_A_BLOCK - 1)
        {
            let Some(joined) = whole.joined(&next.view) else {
                break;
            };
            starts.push(whole.len());
            whole = joined;
        }
        starts.push(whole.len());

        // Matching knows blocks by their originals, so those are put back meanwhile.
        let (graph, copies) = whole.with(|whole| {
            let swap = |node: Node, (place, source): Original| {
                // SAFETY: the scheduler waits for us, and each node gets its device copy back below.
                (
                    place,
                    unsafe { node.replace_source(place, source) }.expect("it had a source"),
                )
            };
            let nodes = whole.nodes().iter();
            let copies = nodes.filter_map(|&it| Some((it, swap(it, *self.originals.get(&it)?))));
            let copies = Vec::from_iter(copies);
            let graph = FusedGraph::starting_at(whole, 0);
            let pairs = copies
                .into_iter()
                .map(|(node, copy)| (swap(node, copy).1, copy.1));
            (graph, Vec::from_iter(pairs))
        });
        // A model that runs a layer twice uploads its experts once, for both passes.
        let is_used_once = |original: Node| {
            let users = self.originals.values();
            users
                .filter(|(_, it)| it.owner() == original.owner())
                .count()
                == 1
        };
        let copy_of = |original: Node| {
            let pair = copies.iter().find(|pair| pair.0 == original)?;
            (pair.1 != original && is_used_once(original)).then_some(pair.1)
        };
        Block::new(gpu, self.cpu?, graph?, (whole, index, &starts), copy_of)
    }
}
