//! The GPU's side of a batch.

use super::block::{Block, Places};
use super::bundles::{Lists, transfers_of};
use super::link::{Link, Uploads};
use super::share_graph::{MOST_TENSORS, Operands, ShareGraph};
use crate::host::{Builder, GpuBackend, Region, abi};
use moe_core::Result;
use std::time::{Duration, Instant};

pub struct Driver<'a> {
    gpu: GpuBackend,
    block: &'a Block,
    /// They take turns at the layout's two slots.
    pub bundles: Vec<Vec<usize>>,
    pub uploads: Uploads<'a>,
    /// For each bundle, what is copied within the GPU.
    copies: Vec<Vec<[Region; 2]>>,
}

impl<'a> Driver<'a> {
    pub fn new(
        (gpu, link): (GpuBackend, &'a Link),
        block: &'a Block,
        bundles: Vec<Vec<usize>>,
        places: &Places,
        staging: Option<Region>,
    ) -> Self {
        let slots = block.layout.slots.iter().cycle();
        let transfers = bundles
            .iter()
            .zip(slots)
            .map(|(own, slot)| transfers_of(&block.stacks, own, places, slot));
        let (uploads, copies) = transfers.unzip();
        Self {
            gpu,
            block,
            bundles,
            uploads: Uploads::new(link, uploads, staging),
            copies,
        }
    }

    /// Runs each bundle's `graphs`, and the block's sum. The first bundle's uploads must have been started. Gives the
    /// time of the products.
    pub fn run(&self, graphs: &[Vec<Lists>]) -> Result<Duration> {
        let mut time = Duration::ZERO;
        for (index, graphs) in graphs.iter().enumerate() {
            // The other slot is free, so the link has work while this bundle is waited for and multiplied.
            self.uploads.start(index + 1)?;
            if index == 0 {
                self.clear_outputs()?;
            }
            self.uploads.wait_for(index);
            let start = Instant::now();
            for &[from, to] in &self.copies[index] {
                self.gpu.copy(from, to)?;
            }
            graphs
                .iter()
                .try_for_each(|lists| self.multiply(index, lists))?;
            time += start.elapsed();
        }
        if !graphs.is_empty() {
            self.gpu.start_view(self.block.sum)?;
            self.gpu.wait();
        }
        Ok(time)
    }

    fn outputs(&self) -> Region {
        self.block.outputs.region().expect("the graph is allocated")
    }

    /// The CPU's pairs keep these zeros.
    fn clear_outputs(&self) -> Result<()> {
        let builder = Builder::new(3)?;
        let (type_id, shape) = self.block.share().outputs_form();
        let row = builder.tensor_in(self.block.layout.indices, type_id, [shape[0], 1, 1])?;
        let zeros = builder.repeat(row, builder.tensor_in(self.outputs(), type_id, shape)?);
        self.gpu.run(&builder, zeros, &[self.outputs()])
    }

    /// Runs one graph of the bundle at `index`.
    fn multiply(&self, index: usize, lists: &Lists) -> Result<()> {
        let (layout, share) = (&self.block.layout, self.block.share());
        let builder = &Builder::new(MOST_TENSORS)?;
        let tensor = |region, (type_id, shape)| builder.tensor_in(region, type_id, shape);
        let list = |list: Region| tensor(list, (abi::I32, [list.len() / size_of::<i32>(), 1, 1]));
        let stack = |(stack, &slot)| {
            tensor(
                slot,
                ShareGraph::stack_form(stack, self.bundles[index].len()),
            )
        };
        let stacks = share.stacks.iter().zip(&layout.slots[index % 2]);
        let operands = Operands {
            input: tensor(layout.input, share.input_form())?,
            stacks: stacks.map(stack).collect::<Result<_>>()?,
            columns: lists.columns,
            rows: list(lists.rows)?,
            experts: list(lists.experts)?,
            places: lists
                .places
                .iter()
                .copied()
                .map(list)
                .collect::<Result<_>>()?,
            outputs: tensor(self.outputs(), share.outputs_form())?,
        };
        self.gpu
            .run(builder, share.build(builder, &operands), &layout.results)
    }
}
