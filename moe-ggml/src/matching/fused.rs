//! Finding the nodes of a block of experts, which one call can stand in for.

use super::pattern::{Pattern, Projection, is_table};
use super::{Sum, work_after};
use crate::host::{Graph, Node, Op};
use moe_core::Activation;

/// After down's product come at most a scale's three nodes, a bias, and the undoing of a rescaling.
const MOST_NODES_AFTER_DOWN: usize = 5;
/// The hint that a product's matrix is a Hadamard matrix.
const IS_HADAMARD: u32 = 1;

/// Gate, up, the activation and down, and the weighted sum if that follows in a way that we know.
#[derive(Clone)]
pub struct FusedGraph {
    pub gate: Option<Projection>,
    pub up: Projection,
    pub down: Projection,
    pub activation: Activation,
    pub rotation: Option<Rotation>,
    /// Without it, the output has a row for each of a token's experts.
    pub sum: Option<Sum>,
    pub output: Node,
    /// The place of `output` in the graph.
    pub last: usize,
    /// The place of the node with each expert's outputs, before any sum.
    pub down_end: usize,
}

/// A Hadamard transform of the activations, in files whose down has the inverse folded into it.
#[derive(Clone, Copy)]
pub struct Rotation {
    /// Each run of so many activations is transformed alone.
    pub size: usize,
    /// Constant factors that come first, one for each activation.
    pub signs: Option<Node>,
}

impl FusedGraph {
    /// The longest block that starts at the product at `first`.
    pub fn starting_at(graph: &Graph, first: usize) -> Option<Self> {
        let nodes = graph.nodes();
        let is_product = |place: &usize| nodes[*place].op() == Op::MulMatId;
        // Down is the third product, or the second if there is no gate of its own.
        let downs = (first + 1..nodes.len()).filter(is_product).take(2);
        let mut ends = Vec::new();
        for down in downs {
            ends.push(down);
            ends.extend(work_after(nodes, down).take(MOST_NODES_AFTER_DOWN));
        }
        ends.into_iter()
            .rev()
            .find_map(|end| Self::with_down_ending_at(graph, first, end))
    }

    fn with_down_ending_at(graph: &Graph, first: usize, end: usize) -> Option<Self> {
        let nodes = graph.nodes();
        let (block, pattern) = Self::up_to_down(nodes, end)?;
        let mut longer = pattern.clone();
        // Where each of a token's experts has an input of its own, they cannot be summed as one token's.
        let shares_input = block.up.input.shape()[1] == 1;
        match longer.sum_after(nodes, end).filter(|_| shares_input) {
            Some((sum, last)) if can_fuse(graph, first, last, &longer) => Some(Self {
                sum: Some(sum),
                output: nodes[last],
                last,
                ..block
            }),
            _ => can_fuse(graph, first, end, &pattern).then_some(block),
        }
    }

    /// The block whose down ends at `last`.
    fn up_to_down(nodes: &[Node], last: usize) -> Option<(Self, Pattern)> {
        let mut pattern = Pattern::default();
        let output = nodes[last];
        let is_rescaled = output.source(1).is_some_and(|it| it.op() == Op::Exp);
        let (down, factor) = match is_rescaled {
            true => pattern
                .take(output, Op::Mul)
                .map(|[down, factor]| (down, Some(factor)))?,
            false => (output, None),
        };
        let down = pattern.whole_projection(down)?;
        // A bias would reach the rows that down skips, which our layers leave at zero.
        if down.bias.is_some() && !down.table_ids.is_empty() {
            return None;
        }
        let (mut activated, rotation) = pattern.rotation(down.input)?;
        if let Some(factor) = factor {
            // A bias would be multiplied by the factor, and not divided by it.
            activated = pattern
                .rescaling(activated, factor)
                .filter(|_| down.bias.is_none())?;
        }
        let activated = pattern.activation(activated)?;
        let up = pattern.projection(activated.up)?;
        let gate = match activated.gate {
            Some(gate) => Some(pattern.projection(gate)?),
            None => None,
        };
        let fits_down = |projection: &Projection| {
            let [own, of_down] = [projection.weight, down.weight];
            projection.input == up.input
                && projection.ids == down.ids
                && projection.rows.len() == of_down.inputs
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
            rotation,
            sum: None,
            output,
            last,
            down_end: last,
        };
        Some((block, pattern))
    }

    /// The experts that one row of our layer's output is the sum of.
    pub fn ids_per_row(&self) -> usize {
        match &self.sum {
            Some(Sum { norm: None, .. }) => self.down.ids.shape()[0],
            _ => 1,
        }
    }

    /// Gate, up and down.
    pub fn projections(&self) -> [Option<&Projection>; 3] {
        [self.gate.as_ref(), Some(&self.up), Some(&self.down)]
    }
}

impl Pattern {
    /// Gives `x` of `x / factor`, where the factor is a power of two for each row of `x`. llama.cpp keeps the
    /// input of down within F16 that way, and multiplies its output by the same. In f32 the two cancel.
    fn rescaling(&mut self, node: Node, factor: Node) -> Option<Node> {
        let [x, divisor] = self.take(node, Op::Div)?;
        let [exponent] = self.take(factor, Op::Exp)?;
        let [clamped] = self.take(exponent, Op::Scale)?;
        let [mut earlier] = self.take(clamped, Op::Clamp)?;
        for op in [Op::Ceil, Op::Scale, Op::Log, Op::Scale, Op::Pool, Op::Abs] {
            [earlier] = self.take(earlier, op)?;
        }
        // Whatever came before the clamp, the factor is then finite and not zero.
        let is_finite = [clamped.parameter(0), clamped.parameter(1)] == [0.0, 127.0]
            && [exponent.parameter(0), exponent.parameter(1)] == [std::f32::consts::LN_2, 0.0];
        (divisor == factor && earlier == x && factor.shape()[0] == 1 && is_finite).then_some(x)
    }

    /// What `node` is a rotation of, with that rotation. A node that is none stands for itself.
    fn rotation(&mut self, node: Node) -> Option<(Node, Option<Rotation>)> {
        let Some([product]) = self.take(node, Op::Reshape) else {
            return Some((node, None));
        };
        let [matrix, runs] = self.take(product, Op::MulMat)?;
        let [mut x] = self.take(runs, Op::Reshape)?;
        let [width, ..] = node.shape();
        let [size, ..] = matrix.shape();
        let is_usual = product.integer_parameter(1) == IS_HADAMARD
            && matrix.shape() == [size, size, 1, 1]
            && size.is_power_of_two()
            && width.is_multiple_of(size)
            && x.shape() == node.shape();
        let signs = x
            .source(1)
            .filter(|&it| x.op() == Op::Mul && is_table(it, [width, 1, 1, 1]));
        if signs.is_some() {
            [x, _] = self.take(x, Op::Mul)?;
        }
        is_usual.then_some((x, Some(Rotation { size, signs })))
    }
}

/// Whether writing the node at `last` is enough, in place of all nodes from `first` on.
fn can_fuse(graph: &Graph, first: usize, last: usize, pattern: &Pattern) -> bool {
    let nodes = graph.nodes();
    let is_member = |place: &usize| pattern.members.contains(&nodes[*place]);
    let (members, others): (Vec<_>, Vec<_>) = (first..=last).partition(is_member);
    let output = nodes[last];
    members.len() == pattern.members.len()
        && !others.iter().any(|&other| nodes[other].is_work())
        && output.viewed().is_none()
        && output.is_contiguous()
        && graph.needs_only_last(&members)
}
