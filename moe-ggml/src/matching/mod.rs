//! Which nodes of a graph we take. Whatever is not exactly as we know it is left to the host.

mod activation;
mod fused;
mod order;
mod pattern;
mod product;
mod sum;

pub use fused::FusedGraph;
pub use order::gather_products;
pub use pattern::Projection;
pub use product::{Product, Weight};
pub use sum::{Sum, product_summed_by};

use crate::host::{Graph, Node};

/// The dense products from `first` on that read one input, such as q, k and v, with the place of the last.
pub fn dense_products(graph: &Graph, first: usize) -> (Vec<Product>, usize) {
    let mut products: Vec<Product> = Vec::new();
    for &node in &graph.nodes()[first..] {
        let joins = |next: &Product| {
            let fits = |earlier: &Product| {
                (earlier.input, earlier.precision) == (next.input, next.precision)
                    && !earlier.node.overlaps(next.node)
            };
            next.ids.is_none() && products.iter().all(fits)
        };
        match Product::to_run(node).filter(joins) {
            Some(product) => products.push(product),
            None => break,
        }
    }
    let last = first + products.len().max(1) - 1;
    (products, last)
}

/// The places of the nodes after `place` that compute something.
fn work_after(nodes: &[Node], place: usize) -> impl Iterator<Item = usize> {
    (place + 1..nodes.len()).filter(|&later| nodes[later].is_work())
}
