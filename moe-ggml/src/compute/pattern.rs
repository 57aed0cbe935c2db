//! Walking back from a node through its sources, to see whether they are a known pattern.

use super::packed_weight;
use crate::host::{Node, Op};
use crate::weights::{Rows, Weight};
use std::ops::Range;
use std::sync::Arc;

/// The nodes that have matched so far.
#[derive(Clone, Default)]
pub struct Pattern<'g> {
    pub members: Vec<Node<'g>>,
}

/// Gate, up or down: some rows of a product with our experts, with any bias.
pub struct Projection<'g> {
    pub weight: Arc<Weight>,
    pub rows: Range<usize>,
    /// Constant, and `[experts, outputs]` without gaps.
    pub bias: Option<Node<'g>>,
    pub input: Node<'g>,
    pub ids: Node<'g>,
}

impl Projection<'_> {
    pub fn key(&self) -> Rows {
        Rows {
            serial: self.weight.serial,
            range: self.rows.clone(),
            bias_address: self.bias.map(|bias| bias.data().addr()),
        }
    }
}

impl<'g> Pattern<'g> {
    /// If `node` is `op` on F32, makes it a member and gives its sources.
    pub fn take<const N: usize>(&mut self, node: Node<'g>, op: Op) -> Option<[Node<'g>; N]> {
        let operands = node
            .operands()
            .filter(|_| node.op() == op && node.is_f32())?;
        if !self.members.contains(&node) {
            self.members.push(node);
        }
        Some(operands)
    }

    /// A whole product, or a view of some rows of one that holds both gate and up.
    pub fn projection(&mut self, node: Node<'g>) -> Option<Projection<'g>> {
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

    /// A MUL_MAT_ID, or the ADD_ID of its bias.
    pub fn whole_projection(&mut self, node: Node<'g>) -> Option<Projection<'g>> {
        let Some([product, bias, ids]) = self.take(node, Op::AddId) else {
            return self.product(node);
        };
        let projection = self.product(product)?;
        let form = projection.weight.form;
        let is_usable = ids == projection.ids
            && bias.shape() == [form.outputs, form.matrices, 1, 1]
            && bias.is_f32()
            && bias.is_contiguous()
            && bias.is_constant();
        is_usable.then_some(Projection {
            bias: Some(bias),
            ..projection
        })
    }

    fn product(&mut self, node: Node<'g>) -> Option<Projection<'g>> {
        let [_, input, ids] = self.take(node, Op::MulMatId)?;
        Some(Projection {
            weight: packed_weight(node)?,
            rows: 0..node.shape()[0],
            bias: None,
            input,
            ids,
        })
    }
}
