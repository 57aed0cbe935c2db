//! The steps of a graph, each with the layer that runs it.

use super::fused::tables_follow_ids;
use super::operand::clear;
use super::{Layers, Scratch};
use crate::host::{CpuBackend, Graph, Node, Op};
use crate::matching::{FusedGraph, Product, dense_products};
use moe_core::host::{AnyLinear, ExpertSet};
use moe_core::{ErrorKind, Result};
use std::ops::RangeInclusive;
use std::sync::Arc;

/// A product, with a matrix for each of its weight's experts.
pub type WithMatrices = (Product, Arc<[AnyLinear<'static>]>);

enum Work {
    FusedGraph(Box<FusedGraph>, Arc<ExpertSet<'static>>),
    /// Dense products that share one input.
    Dense(Vec<WithMatrices>),
    ByIds(WithMatrices),
}

pub struct Step {
    work: Work,
    pub places: RangeInclusive<usize>,
    /// The graph's own nodes, which the step stands for.
    pub nodes: Vec<Node>,
}

pub fn find_all(graph: &Graph, layers: &Layers) -> Vec<Step> {
    let nodes = graph.nodes();
    let mut steps = Vec::new();
    let mut first = 0;
    while first < nodes.len() {
        let Some((work, last)) = work_at(graph, first, layers) else {
            first += 1;
            continue;
        };
        steps.push(Step {
            work,
            places: first..=last,
            nodes: nodes[first..=last].to_vec(),
        });
        first = last + 1;
    }
    steps
}

/// What starts at `first`, with the place of its last node. If our layers cannot take its sizes or its
/// parameters, a block's products run alone, and a product is left to the host.
fn work_at(graph: &Graph, first: usize, layers: &Layers) -> Option<(Work, usize)> {
    let node = graph.nodes()[first];
    let product = Product::to_run(node)?;
    let with_matrices = |product: Product| {
        let warn = |why: &_| log::warn!("{} is left to ggml: {why}", product.weight.node.name());
        Some((product, layers.matrices(&product).inspect_err(warn).ok()?))
    };
    if node.op() == Op::MulMat {
        let (products, last) = dense_products(graph, first);
        let products = products.into_iter().map(with_matrices);
        return Some((Work::Dense(products.collect::<Option<_>>()?), last));
    }
    if let Some(block) = FusedGraph::starting_at(graph, first) {
        let last = block.last;
        match layers.experts(&block) {
            Ok(experts) => return Some((Work::FusedGraph(Box::new(block), experts), last)),
            Err(why) => log::warn!(
                "the block of {} is not fused: {why}",
                product.weight.node.name()
            ),
        }
    }
    Some((Work::ByIds(with_matrices(product)?), first))
}

impl Step {
    /// Whether its weights are constant, so that what its layer has found out about them stays true.
    pub fn may_be_kept(&self) -> bool {
        let is_constant = |(product, _): &WithMatrices| product.weight.node.is_constant();
        match &self.work {
            Work::FusedGraph(block, _) => {
                (block.projections().iter().flatten()).all(|it| it.weight.node.is_constant())
            }
            Work::Dense(products) => products.iter().all(is_constant),
            Work::ByIds(product) => is_constant(product),
        }
    }

    pub(super) fn run(&self, scratch: &mut Scratch) -> Result<()> {
        let is_as_matched = match &self.work {
            Work::FusedGraph(block, _) => tables_follow_ids(block)?,
            _ => true,
        };
        if is_as_matched && !scratch.has_given_up {
            match self.run_on_our_kernels(scratch) {
                // Memory is taken before any result is written, so the nodes can still run as stock.
                Err(why) if why.kind() == ErrorKind::OutOfMemory => {
                    log::warn!("{why}, so this context runs as stock from here on");
                    *scratch = Scratch {
                        has_given_up: true,
                        counts: scratch.counts,
                        ..Scratch::default()
                    };
                }
                outcome => return outcome.map_err(|error| error.about(self.nodes[0].name())),
            }
        }
        CpuBackend::new()?.run_nodes(&self.nodes)
    }

    /// Leaves zeros in place of its results. ggml goes on with a graph that has failed, and may abort on a NaN.
    pub(super) fn clear_results(&self) {
        let nodes = match &self.work {
            Work::FusedGraph(block, _) => vec![block.output],
            Work::Dense(products) => products.iter().map(|(it, _)| it.node).collect(),
            Work::ByIds((product, _)) => vec![product.node],
        };
        nodes.into_iter().for_each(clear);
    }

    fn run_on_our_kernels(&self, scratch: &mut Scratch) -> Result<()> {
        match &self.work {
            Work::FusedGraph(block, experts) => {
                scratch.run_block(block, experts)?;
                scratch.counts.blocks += 1;
                scratch.counts.sums += usize::from(block.sum.is_some());
            }
            Work::Dense(products) => {
                scratch.multiply_each(products)?;
                scratch.counts.dense_products += products.len();
                scratch.counts.dense_calls += 1;
            }
            Work::ByIds(product) => {
                scratch.multiply_by_ids(product)?;
                scratch.counts.expert_products += 1;
            }
        }
        Ok(())
    }
}
