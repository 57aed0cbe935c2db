//! The nodes that weigh a token's experts and add them up.

use super::pattern::{Pattern, is_table};
use super::{Product, work_after};
use crate::host::{Node, Op};

#[derive(Clone)]
pub struct Sum {
    /// Each is `[T, k, 1]`. Their product is the routing weights.
    pub factors: Vec<Node>,
    /// What each expert's output is first multiplied by, `[H]`, and the epsilon of the RMS norm after that.
    pub norm: Option<(Node, f32)>,
}

/// If `node` weighs or adds up the outputs of experts in the host's memory, gives down's product. The scheduler asks
/// about such a node before it has placed any.
pub fn product_summed_by(node: Node) -> Option<Node> {
    let weighted = match node.op() {
        Op::Add => node.source(1).filter(|it| it.op() == Op::View)?.owner(),
        _ => node,
    };
    let [mut down, factors] = weighted.operands().filter(|_| weighted.op() == Op::Mul)?;
    let is_of_host = |it: Node| it.is_constant() && it.is_readable();
    if down.op() == Op::AddId {
        [down, _, _] = down.operands().filter(|&[_, bias, _]| is_of_host(bias))?;
    }
    // A scale for each expert is looked up by nodes of the GPU's, which would cut the CPU's split in two.
    let is_scale = factors.source(0).is_some_and(|it| it.op() == Op::Repeat);
    let is_down = down.op() == Op::MulMatId && factors.shape()[0] == 1 && !is_scale;
    let product = Product::of(Some(down).filter(|_| is_down)?).ok()?;
    is_of_host(product.weight.node).then_some(down)
}

impl Pattern {
    /// Matches what follows the experts' outputs at `place`: any norm, MULs by weights, and the ADDs of a
    /// view for each of a token's experts. Gives the place of the sum too.
    pub fn sum_after(&mut self, nodes: &[Node], place: usize) -> Option<(Sum, usize)> {
        let [hidden, top_k, tokens, _] = nodes[place].shape();
        let mut last = place;
        // The next node, if it multiplies the last by a factor that `fits`.
        let factor = |pattern: &mut Self, last: &mut usize, fits: &dyn Fn(Node) -> bool| {
            let so_far = nodes[*last];
            let is_wanted = |&next: &usize| {
                let node = nodes[next];
                let operands = node
                    .operands()
                    .filter(|_| node.is_plain(Op::Mul) && node.is_f32());
                operands.is_some_and(|[x, factor]| x == so_far && fits(factor))
            };
            *last = work_after(nodes, *last).next().filter(is_wanted)?;
            pattern
                .take(nodes[*last], Op::Mul)
                .map(|[_, factor]| factor)
        };

        let mut norm = None;
        if let Some(gains) = factor(self, &mut last, &|it| is_table(it, [hidden, 1, 1, 1])) {
            let scaled = nodes[last];
            last = work_after(nodes, last).next()?;
            self.take(nodes[last], Op::RmsNorm)
                .filter(|[x]| *x == scaled)?;
            norm = Some((gains, nodes[last].parameter(0)));
        }
        let mut factors = Vec::new();
        let is_of_pairs = |it: Node| it.is_f32() && it.shape() == [1, top_k, tokens, 1];
        while let Some(next) = factor(self, &mut last, &is_of_pairs) {
            factors.push(next);
        }
        let is_computed_here = |factor: &Node| self.members.contains(&factor.owner());
        if factors.is_empty() || factors.iter().any(is_computed_here) {
            return None;
        }

        let weighted = nodes[last];
        for choice in 1..top_k {
            let earlier_sum = nodes[last];
            last = work_after(nodes, last).next()?;
            let [so_far, term] = self.take(nodes[last], Op::Add)?;
            match choice {
                1 => self.view_of_choice(so_far, weighted, 0)?,
                _ => (so_far == earlier_sum).then_some(())?,
            }
            self.view_of_choice(term, weighted, choice)?;
        }
        Some((Sum { factors, norm }, last))
    }

    /// Matches a view, `[T, H]`, of the same one of each token's rows in `weighted`, `[T, k, H]`.
    fn view_of_choice(&mut self, view: Node, weighted: Node, choice: usize) -> Option<()> {
        let [_] = self.take(view, Op::View)?;
        let [hidden, _, tokens, _] = weighted.shape();
        let [value_bytes, row_bytes, token_bytes, _] = weighted.strides();
        let is_match = view.viewed() == Some((weighted, choice * row_bytes))
            && view.shape() == [hidden, tokens, 1, 1]
            && view.strides()[..2] == [value_bytes, token_bytes];
        is_match.then_some(())
    }
}
