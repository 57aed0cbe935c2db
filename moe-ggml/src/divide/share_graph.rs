//! The graph that runs some of the GPU's pairs of a token and an expert.
//!
//! ```text
//! gather each pair's token  →  the block's own operations, up to down  →  scatter to the block's own `outputs`
//! ```
//!
//! ggml documents an id of -1 for a pair that is to be skipped, but CUDA faults on it. So the graph has only the pairs
//! that it is to run, each with a copy of its token. To ggml they are new tokens with two ids each, called *columns*
//! here, since CUDA sorts tokens with one id by a loop that takes longer than their products.
//!
//! The operations are copied from the block's nodes, so any activation comes along.

use super::block::Stack;
use crate::host::{Builder, Node, Op, abi};
use crate::matching::FusedGraph;
use std::collections::HashMap;

/// The longest block has under 50 nodes up to down.
pub const MOST_TENSORS: usize = 128;

/// The tensors that such a graph starts from.
pub struct Operands {
    /// The block's input, as `[rows, H]`.
    pub input: Node,
    /// For each stack, a tensor with some of its experts.
    pub stacks: Vec<Node>,
    /// 2, unless `stacks` have only one expert.
    pub columns: usize,
    /// For each pair, its row of `input` and its expert in `stacks`. The columns take turns.
    pub rows: Node,
    pub experts: Node,
    /// For each column, the row of `outputs` for each of its pairs. Any further pairs only fill the columns up.
    pub places: Vec<Node>,
    /// The block's outputs, as `[T · k, H]`.
    pub outputs: Node,
}

#[derive(Clone, Copy)]
pub struct ShareGraph<'a> {
    pub graph: &'a FusedGraph,
    pub stacks: &'a [Stack],
    pub outputs: Node,
}

/// The type and the shape of a tensor.
pub type Form = (u32, [usize; 3]);

impl ShareGraph<'_> {
    pub fn expert_bytes(&self) -> usize {
        self.stacks.iter().map(|it| it.expert_bytes).sum()
    }

    pub fn input_form(&self) -> Form {
        as_rows(self.graph.up.input)
    }

    pub fn outputs_form(&self) -> Form {
        as_rows(self.outputs)
    }

    /// Of a tensor with so many `experts` of a stack.
    pub fn stack_form(stack: &Stack, experts: usize) -> Form {
        let [columns, rows, ..] = stack.original.shape();
        let shape = match stack.has_matrices {
            true => [columns, rows, experts],
            false => [columns, experts, 1],
        };
        (stack.original.type_id(), shape)
    }

    /// Gives the last node.
    pub fn build(&self, builder: &Builder, operands: &Operands) -> Node {
        let Operands { rows, experts, .. } = *operands;
        let ([hidden, ..], columns) = (operands.input.shape(), operands.columns);
        let count = rows.shape()[0] / columns;
        let tokens = builder.reshape(
            builder.get_rows(operands.input, rows),
            [hidden, columns, count],
        );
        let ids = builder.reshape(experts, [columns, count, 1]);
        let mut twins = Twins {
            builder,
            experts,
            ids,
            known: HashMap::from([(self.graph.up.input, tokens), (self.graph.up.ids, ids)]),
        };
        let copies = self.stacks.iter().map(|it| it.copy);
        twins
            .known
            .extend(copies.zip(operands.stacks.iter().copied()));
        let results = twins.of(self.outputs);
        let mut outputs = operands.outputs;
        for (column, &places) in operands.places.iter().enumerate() {
            outputs = builder.set_rows(
                outputs,
                builder.column(results, column, places.shape()[0]),
                places,
            );
        }
        outputs
    }
}

fn as_rows(node: Node) -> Form {
    let [width, rest @ ..] = node.shape();
    (abi::F32, [width, rest.iter().product(), 1])
}

/// For each of a block's nodes, `[T, k, n]`, the node that computes the same for some pairs, `[tokens, columns, n]`.
struct Twins<'a> {
    builder: &'a Builder,
    /// The same ids, in one row and in columns.
    experts: Node,
    ids: Node,
    known: HashMap<Node, Node>,
}

impl Twins<'_> {
    fn of(&mut self, node: Node) -> Node {
        if let Some(&twin) = self.known.get(&node) {
            return twin;
        }
        let builder = self.builder;
        let sources = Vec::from_iter(node.sources());
        let [columns, tokens, ..] = self.ids.shape();
        let shape = [node.shape()[0], columns, tokens];
        let twin = match (node.op(), node.viewed()) {
            // Gate's or up's half of a product for both.
            (Op::View, Some((whole, offset))) => {
                builder.part_of_rows(self.of(whole), offset, shape[0])
            }
            // llama.cpp repeats the scales for each token before it looks them up.
            (Op::GetRows, _) => {
                let scales = self.of(sources[0].source(0).expect("it is a repetition"));
                builder.reshape(builder.get_rows(scales, self.experts), shape)
            }
            _ => {
                let sources = Vec::from_iter(sources.into_iter().map(|it| self.of(it)));
                builder.same_operation(node, shape, &sources)
            }
        };
        self.known.insert(node, twin);
        twin
    }
}
