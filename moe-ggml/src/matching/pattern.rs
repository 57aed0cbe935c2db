//! Walking back from a node through its sources, to see whether they are a known pattern.

use super::{Product, Weight};
use crate::host::{Node, Op};
use moe_core::Precision;
use std::ops::Range;

/// The nodes that have matched so far.
#[derive(Clone, Default)]
pub struct Pattern {
    pub members: Vec<Node>,
}

/// Gate, up or down: some rows of a product with experts, with any scale and bias.
#[derive(Clone)]
pub struct Projection {
    pub weight: Weight,
    pub rows: Range<usize>,
    /// Constant, and `[experts]`.
    pub scale: Option<Node>,
    /// Constant, and `[experts, outputs]` without gaps.
    pub bias: Option<Node>,
    pub input: Node,
    pub ids: Node,
    /// The ids that the scale and the bias are looked up by, where those are another tensor. Beside llama.cpp's expert
    /// cache they are the router's, while the product has -1 for the experts that the GPU runs.
    pub table_ids: Vec<Node>,
    pub precision: Precision,
}

impl Projection {
    /// Notes the ids of a table, and says whether they could be the product's.
    fn looks_up_by(&mut self, ids: Node) -> bool {
        if ids != self.ids {
            self.table_ids.push(ids);
        }
        (ids.type_id(), ids.shape()) == (self.ids.type_id(), self.ids.shape())
    }
}

/// Whether `node` is F32 of this shape, with values that we can read once and keep.
pub fn is_table(node: Node, shape: [usize; 4]) -> bool {
    node.shape() == shape
        && node.is_f32()
        && node.is_contiguous()
        && node.is_constant()
        && node.is_readable()
}

impl Pattern {
    /// If `node` is a plain `op` on F32, makes it a member and gives its sources.
    pub fn take<const N: usize>(&mut self, node: Node, op: Op) -> Option<[Node; N]> {
        let operands = node
            .operands()
            .filter(|_| node.is_plain(op) && node.is_f32())?;
        if !self.members.contains(&node) {
            self.members.push(node);
        }
        Some(operands)
    }

    /// A whole product, or a view of some rows of one that holds both gate and up.
    pub fn projection(&mut self, node: Node) -> Option<Projection> {
        let Some([whole]) = self.take(node, Op::View) else {
            return self.whole_projection(node);
        };
        let (owner, offset) = node.viewed()?;
        let keeps_pairs =
            node.shape()[1..] == whole.shape()[1..] && node.strides()[..3] == whole.strides()[..3];
        let first = offset / size_of::<f32>();
        let rows = first..first + node.shape()[0];
        let is_within = offset.is_multiple_of(size_of::<f32>()) && rows.end <= whole.shape()[0];
        let projection = self.whole_projection(whole)?;
        (owner == whole && keeps_pairs && is_within).then_some(Projection { rows, ..projection })
    }

    /// A MUL_MAT_ID, and after it any scale for each expert, and then any bias.
    pub fn whole_projection(&mut self, node: Node) -> Option<Projection> {
        match node.op() {
            Op::AddId => {
                let [product, bias, ids] = self.take(node, Op::AddId)?;
                let mut projection = self.whole_projection(product)?;
                let Weight {
                    outputs, matrices, ..
                } = projection.weight;
                let is_usable =
                    projection.looks_up_by(ids) && is_table(bias, [outputs, matrices, 1, 1]);
                (is_usable && projection.bias.replace(bias).is_none()).then_some(projection)
            }
            Op::Mul => {
                let [product, factors] = self.take(node, Op::Mul)?;
                let mut projection = self.whole_projection(product)?;
                let scale = self.scale_of_experts(factors, &mut projection)?;
                let is_first =
                    projection.bias.is_none() && projection.scale.replace(scale).is_none();
                is_first.then_some(projection)
            }
            _ => self.product(node),
        }
    }

    /// Gives the scales of `get_rows(repeat(reshape(scales)), ids)`, which is how llama.cpp looks them up.
    fn scale_of_experts(&mut self, factors: Node, projection: &mut Projection) -> Option<Node> {
        let [repeated, ids] = self.take(factors, Op::GetRows)?;
        let [reshaped] = self.take(repeated, Op::Repeat)?;
        let experts = projection.weight.matrices;
        let is_usual = projection.looks_up_by(ids)
            && repeated.shape() == [1, experts, ids.shape()[1], 1]
            && reshaped.op().computes_nothing()
            && is_table(reshaped, [1, experts, 1, 1]);
        is_usual.then_some(reshaped)
    }

    fn product(&mut self, node: Node) -> Option<Projection> {
        let [_, input, ids] = self.take(node, Op::MulMatId)?;
        let Product {
            weight, precision, ..
        } = Product::to_run(node)?;
        Some(Projection {
            weight,
            rows: 0..weight.outputs,
            scale: None,
            bias: None,
            input,
            ids,
            table_ids: Vec::new(),
            precision,
        })
    }
}
