//! Where the GPU's share of a block lies, within the memory that the block's own nodes would have used.

use super::arena::Arena;
use super::share_graph::{MOST_TENSORS, Operands, ShareGraph};
use crate::host::{Builder, GpuBackend, Region, abi};
use moe_core::{Error, Result};
use std::iter::successors;

/// The most bytes of the experts that are uploaded and run together, unless one alone has more.
const BUNDLE_BYTES: usize = 48 << 20;
/// The most pairs in one graph, and the fewest that are worth one where there are more.
const MOST_PAIRS: usize = 8192;
const LEAST_PAIRS: usize = 32;

pub struct Layout {
    /// The most experts in a bundle.
    pub experts: usize,
    /// No bundle has more. It is the same for layers of different types, so that they can share their staging memory.
    pub bundle_bytes: usize,
    /// The most pairs in a graph, which is a power of two.
    pub pairs: usize,
    /// For a copy of the block's input, whose own memory the scheduler may reuse before the last split.
    pub input: Region,
    /// Two bundles' worth of each stack. One is uploaded while the other is multiplied.
    pub slots: [Vec<Region>; 2],
    /// For the tensors within a graph, in the order of their making.
    pub results: Vec<Region>,
    /// For a row of zeros, and then the indices of all graphs.
    pub indices: Region,
    /// For the CPU's result. It is used only once the GPU's is whole.
    pub of_cpu: Region,
}

impl Layout {
    /// The one with the largest bundles and graphs that `idle` has room for.
    pub fn new(gpu: GpuBackend, share: ShareGraph, idle: &Arena) -> Result<Self> {
        // Two bundles then take less than one device copy does.
        let experts = (BUNDLE_BYTES / share.expert_bytes())
            .min(share.stacks[0].experts / 8)
            .max(1);
        let pairs = share.outputs_form().1[1]
            .next_power_of_two()
            .clamp(2, MOST_PAIRS);
        let halves =
            |most: usize, least| successors(Some(most), move |&it| (it > least).then_some(it / 2));
        for experts in halves(experts, 1) {
            for pairs in halves(pairs, LEAST_PAIRS * experts) {
                let builder = &Builder::new(MOST_TENSORS)?;
                let Some(layout) = Self::of_size(builder, share, idle, experts, pairs) else {
                    continue;
                };
                let mut nodes = builder.unplaced().into_iter();
                return match nodes.find(|&it| !it.op().computes_nothing() && !gpu.supports(it)) {
                    Some(node) => Err(Error::unsupported(format_args!(
                        "{} lacks {}",
                        gpu.name(),
                        node.op_name()
                    ))),
                    None => Ok(layout),
                };
            }
        }
        Err(Error::unsupported(
            "its memory on the GPU has no room for two experts",
        ))
    }

    /// It builds the largest graph, to ask the GPU for the size of each tensor.
    fn of_size(
        builder: &Builder,
        share: ShareGraph,
        idle: &Arena,
        experts: usize,
        pairs: usize,
    ) -> Option<Self> {
        let tensor = |(type_id, shape)| builder.tensor(type_id, shape);
        let (_, [hidden, all_pairs, _]) = share.outputs_form();
        let list = |count| tensor((abi::I32, [count, 1, 1]));
        // Up to half of a graph's pairs only fill a column, and each bundle may end in a short graph. Each of a graph's
        // four lists starts at an aligned address.
        let graphs = all_pairs / (pairs / 2) + share.stacks[0].experts.div_ceil(experts);
        let padding = share
            .outputs
            .region()?
            .alignment()
            .div_ceil(size_of::<i32>());
        let indices = list(hidden + 5 * all_pairs + 4 * graphs * padding);
        let operands = Operands {
            input: tensor(share.input_form()),
            stacks: (share
                .stacks
                .iter()
                .map(|it| tensor(ShareGraph::stack_form(it, experts))))
            .collect(),
            columns: 2,
            rows: list(pairs),
            experts: list(pairs),
            places: vec![list(pairs / 2); 2],
            outputs: tensor(share.outputs_form()),
        };
        let operand_count = builder.unplaced().len();
        share.build(builder, &operands);
        let results = builder.unplaced().split_off(operand_count);
        let results = results.into_iter().filter(|it| it.viewed().is_none());
        // The block needs these two operations as well.
        builder.repeat(tensor((abi::F32, [hidden, 1, 1])), operands.outputs);
        builder.add_inplace(operands.outputs, operands.outputs);

        let (mut during, mut after) = (idle.clone(), idle.clone());
        during.exclude(share.outputs);
        after.exclude(share.graph.output);
        let input = during.take(operands.input)?;
        let mut slot = || {
            operands
                .stacks
                .iter()
                .map(|&it| during.take(it))
                .collect::<Option<_>>()
        };
        Some(Self {
            experts,
            bundle_bytes: share.expert_bytes().max(BUNDLE_BYTES),
            pairs,
            input,
            slots: [slot()?, slot()?],
            results: results.map(|it| during.take(it)).collect::<Option<_>>()?,
            indices: during.take(indices)?,
            of_cpu: after.take(share.graph.output)?,
        })
    }
}
