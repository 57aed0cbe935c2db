//! Running a graph. A block of experts is one call where it can be, and any other node runs alone.

mod activation;
mod block;
mod fused;
mod operand;
mod pattern;
mod product;

use crate::host::{CpuBackend, Graph, Node, Op};
use crate::plugin::Plugin;
use crate::report::{self, Counts};
use crate::weights::{Form, Home, Weight};
use block::Block;
use moe_kernels::{Result, Workspace};
use std::sync::Arc;

/// What one backend keeps from graph to graph.
pub struct Runner {
    plugin: &'static Plugin,
    /// `None` is one for each core.
    pub thread_count: Option<usize>,
    counts: Counts,
    workspace: Workspace,
    /// Copies of tokens, where the host's will not do as they lie.
    inputs: Vec<f32>,
    /// Products in the order of their experts.
    outputs: Vec<f32>,
    cpu: Option<CpuBackend>,
}

impl Runner {
    pub fn new(plugin: &'static Plugin) -> Self {
        Self {
            plugin,
            thread_count: None,
            counts: Counts::default(),
            workspace: Workspace::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            cpu: None,
        }
    }

    pub fn run(&mut self, graph: &Graph) -> Result<()> {
        let threads = &self.plugin.host_threads;
        threads.using(self.thread_count, || {
            let mut place = 0;
            while let Some(node) = graph.nodes.get(place) {
                let done = self.run_from(graph, place);
                place = 1 + done.map_err(|error| error.about(node.name()))?;
            }
            Ok(())
        })
    }

    /// Runs the node at `first`, or the block that starts there. Gives the place of the last node done.
    fn run_from(&mut self, graph: &Graph, first: usize) -> Result<usize> {
        let node = graph.nodes[first];
        if !node.is_work() {
            return Ok(first);
        }
        if let Some(block) = Block::starting_at(graph, first)
            && self.try_block(&block)?
        {
            self.counts.blocks += 1;
            return Ok(block.last);
        }
        match (packed_weight(node), node.op()) {
            (Some(weight), Op::MulMat) => {
                self.counts.dense_products += 1;
                self.multiply(node, &weight)?
            }
            (Some(weight), _) => {
                self.counts.expert_products += 1;
                self.multiply_by_ids(node, &weight)?
            }
            (None, _) => {
                self.counts.nodes_on_host += 1;
                self.leave_to_host(node)?
            }
        }
        Ok(first)
    }

    fn leave_to_host(&mut self, node: Node) -> Result<()> {
        let cpu = match &mut self.cpu {
            Some(cpu) => cpu,
            none => none.insert(CpuBackend::new(&self.plugin.host)?),
        };
        // Without OpenMP, this instance would start new threads for every node.
        let threads = match self.plugin.host_threads.has_openmp() {
            true => self.plugin.threads.count(),
            false => 1,
        };
        operand::run_on_host(cpu, node, threads)
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        if self.plugin.settings.is_verbose && self.counts != Counts::default() {
            report::say(&self.counts);
        }
    }
}

/// The weight of a product that our kernels can run.
fn packed_weight(product: Node) -> Option<Arc<Weight>> {
    let weight = product.source(0)?;
    let Home::Ours(store) = Home::of(weight) else {
        return None;
    };
    store.weight(weight.data().addr(), Form::of_product(product).ok()?)
}
