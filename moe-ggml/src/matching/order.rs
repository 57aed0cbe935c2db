//! Brings the dense products of one input together, so that they can run as one.
//!
//! llama.cpp puts q's norm and rotation between q, k and v. This runs before the scheduler allocates the
//! graph, so each result then gets memory that is free at its new place. The order must follow from the
//! model alone, and not from the batch: ggml reuses an allocation for any graph with as many nodes.

use super::Product;
use crate::host::{Node, Op};

/// A product from further on would hold its result for long.
const MOST_NODES_BETWEEN: usize = 32;

pub fn gather_products(nodes: &mut [Node]) {
    let dense = |node: Node| (node.op() == Op::MulMat).then(|| Product::of(node).ok())?;
    let mut place = 0;
    while let Some(&node) = nodes.get(place) {
        place += 1;
        let Some(Product { input, .. }) = dense(node) else {
            continue;
        };
        let within_reach = place..nodes.len().min(place + MOST_NODES_BETWEEN);
        for later in within_reach {
            let node = nodes[later];
            if node.owner() == input.owner() && !node.op().computes_nothing() {
                // This node changes the input in place, so the products after it read other values.
                break;
            }
            let reads_input = node.source(1) == Some(input);
            let weight = reads_input
                .then(|| dense(node))
                .flatten()
                .map(|it| it.weight.node);
            // Only a weight that nothing writes is ready at any place.
            if weight.is_some_and(Node::is_constant) {
                nodes[place..=later].rotate_right(1);
                place += 1;
            }
        }
    }
}
