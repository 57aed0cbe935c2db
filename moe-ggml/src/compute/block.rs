//! Finding the nodes of a block of experts, which one call can stand in for.

use super::pattern::{Pattern, Projection};
use crate::host::{Graph, Node, Op};
use moe_kernels::Activation;

/// Gate, up, the activation and down, and the weighted sum if that follows in the usual way.
pub struct Block<'g> {
    pub gate: Option<Projection<'g>>,
    pub up: Projection<'g>,
    pub down: Projection<'g>,
    pub activation: Activation,
    /// `[T, k, 1]`. Without them, the output has a row for each of a token's experts.
    pub routing_weights: Option<Node<'g>>,
    pub output: Node<'g>,
    /// The place of `output` in the graph.
    pub last: usize,
}

impl<'g> Block<'g> {
    pub fn starting_at(graph: &Graph<'g>, first: usize) -> Option<Self> {
        let is_product = |place: &usize| graph.nodes[*place].op() == Op::MulMatId;
        if !is_product(&first) {
            return None;
        }
        // Down is the third product, or the second if there is no gate of its own.
        let later_products = (first + 1..graph.nodes.len()).filter(is_product);
        later_products
            .take(2)
            .find_map(|down| Self::with_down_at(graph, first, down))
    }

    fn with_down_at(graph: &Graph<'g>, first: usize, place: usize) -> Option<Self> {
        let is_bias = |next: &usize| graph.nodes[*next].op() == Op::AddId;
        let last = work_after(graph, place).next().filter(is_bias);
        let (block, pattern) = Self::up_to_down(graph, last.unwrap_or(place))?;

        let mut longer = pattern.clone();
        match block.weighted_sum(graph, &mut longer) {
            Some((weights, last)) if can_fuse(graph, first, last, &longer) => Some(Self {
                routing_weights: Some(weights),
                output: graph.nodes[last],
                last,
                ..block
            }),
            _ => can_fuse(graph, first, block.last, &pattern).then_some(block),
        }
    }

    /// The block whose down ends at `last`.
    fn up_to_down(graph: &Graph<'g>, last: usize) -> Option<(Self, Pattern<'g>)> {
        let mut pattern = Pattern::default();
        let output = graph.nodes[last];
        let down = pattern.whole_projection(output)?;
        let activated = pattern.activation(down.input)?;
        let up = pattern.projection(activated.up)?;
        let gate = match activated.gate {
            Some(gate) => Some(pattern.projection(gate)?),
            None => None,
        };
        let fits_down = |reader: &Projection| {
            let [own, of_down] = [reader, &down].map(|it| it.weight.form);
            reader.input == up.input
                && reader.ids == down.ids
                && reader.rows.len() == of_down.inputs
                && (own.inputs, own.matrices) == (of_down.outputs, of_down.matrices)
        };
        if !gate.iter().chain([&up]).all(fits_down) {
            return None;
        }
        let block = Self {
            gate,
            up,
            down,
            activation: activated.activation,
            routing_weights: None,
            output,
            last,
        };
        Some((block, pattern))
    }

    /// Matches a MUL by the routing weights, and the ADDs of a view for each of a token's experts.
    /// Gives the weights, and the place of the sum.
    fn weighted_sum(
        &self,
        graph: &Graph<'g>,
        pattern: &mut Pattern<'g>,
    ) -> Option<(Node<'g>, usize)> {
        let [_, top_k, tokens, _] = self.output.shape();
        let mut later = work_after(graph, self.last);
        let mut last = later.next()?;
        let weighted = graph.nodes[last];
        let [products, weights] = pattern.take(weighted, Op::Mul)?;
        let is_usual = products == self.output
            && weights.is_f32()
            && weights.shape() == [1, top_k, tokens, 1]
            && !pattern.members.contains(&weights)
            && self.up.input.shape()[1] == 1;
        if !is_usual {
            return None;
        }
        for choice in 1..top_k {
            let earlier_sum = graph.nodes[last];
            last = later.next()?;
            let [so_far, term] = pattern.take(graph.nodes[last], Op::Add)?;
            match choice {
                1 => view_of_choice(pattern, so_far, weighted, 0)?,
                _ => (so_far == earlier_sum).then_some(())?,
            }
            view_of_choice(pattern, term, weighted, choice)?;
        }
        Some((weights, last))
    }
}

/// Matches a view, `[T, H]`, of the same one of each token's rows in `weighted`, `[T, k, H]`.
fn view_of_choice<'g>(
    pattern: &mut Pattern<'g>,
    view: Node<'g>,
    weighted: Node<'g>,
    choice: usize,
) -> Option<()> {
    let [_] = pattern.take(view, Op::View)?;
    let [hidden, _, tokens, _] = weighted.shape();
    let [value_bytes, row_bytes, token_bytes, _] = weighted.strides();
    let is_match = view.viewed() == Some((weighted, choice * row_bytes))
        && view.shape() == [hidden, tokens, 1, 1]
        && view.strides()[..2] == [value_bytes, token_bytes];
    is_match.then_some(())
}

/// The places of the nodes after `place` that compute something.
fn work_after(graph: &Graph, place: usize) -> impl Iterator<Item = usize> {
    (place + 1..graph.nodes.len()).filter(|&later| graph.nodes[later].is_work())
}

/// Whether it is enough to write the node at `last`, in place of all from `first` on.
fn can_fuse(graph: &Graph, first: usize, last: usize, pattern: &Pattern) -> bool {
    let is_member = |place: &usize| pattern.members.contains(&graph.nodes[*place]);
    let (members, others): (Vec<_>, Vec<_>) = (first..=last).partition(is_member);
    let output = graph.nodes[last];
    members.len() == pattern.members.len()
        && !others.iter().any(|&other| graph.nodes[other].is_work())
        && output.viewed().is_none()
        && output.is_contiguous()
        && graph.needs_only_last(&members)
}
