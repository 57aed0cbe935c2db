//! Uploads some of the next block's experts while the GPU runs the attention before it, when the link would be idle.
//!
//! That block's routing is not known yet, so these are the experts that were busiest in its last batch. A wrong guess
//! costs nothing but the gain. This is the only memory on the GPU that we take for ourselves.

use super::batch::RunSides;
use super::block::{Block, Places};
use super::bundles::{bundles_of, transfers_of};
use super::link::{Link, Uploads};
use crate::compute::Sides;
use crate::host::{GpuBackend, Memory};
use moe_core::Result;
use moe_core::host::Division;
use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// We take at most so much, and no more than a device copy of one tensor.
const MOST_BYTES: usize = 256 << 20;
/// With less than this left on the GPU we take nothing, since the host's own kernels allocate as they run.
const LEFT_BYTES: usize = 512 << 20;

/// What was done after the latest block.
struct Started {
    /// The next block's address, and the generation of the weights.
    key: (usize, usize),
    places: Places,
    at: Instant,
}

#[derive(Default)]
pub struct Ahead {
    memory: OnceCell<Option<Memory>>,
    /// By a block's address, the latest loads of the experts that were not in llama.cpp's cache.
    loads: HashMap<usize, Vec<usize>>,
    started: Option<Started>,
    /// How long the GPU last worked between two blocks.
    gap: Duration,
}

impl Ahead {
    /// Gives what has been uploaded for a block that now begins, and takes note of its batch.
    pub fn arrive(
        &mut self,
        block: &Block,
        generation: usize,
        loads: &[usize],
        is_cached: &[bool],
    ) -> Places {
        let of_misses = loads
            .iter()
            .zip(is_cached)
            .map(|(&load, &is_cached)| if is_cached { 0 } else { load });
        self.loads.insert(block.address(), of_misses.collect());
        let Some(started) = self
            .started
            .take()
            .filter(|it| it.key == (block.address(), generation))
        else {
            return block.no_places();
        };
        self.gap = started.at.elapsed();
        started.places
    }

    /// Starts the uploads for `block`. The one before it has just run with `division`.
    pub fn start(
        &mut self,
        (gpu, link, sides): (GpuBackend, &mut Link, RunSides),
        block: &Block,
        generation: usize,
        division: &Division,
    ) -> Result<()> {
        let at = Instant::now();
        let of_copy = block.stacks[0].original.addresses().len();
        let memory = self
            .memory
            .get_or_init(|| Memory::on(gpu, of_copy.min(MOST_BYTES), LEFT_BYTES));
        let Some(memory) = memory.as_ref().map(Memory::region) else {
            return Ok(());
        };
        // The link also idles while the next block is divided. But staging keeps this thread, and so prolongs the gap
        // itself: only a share under 1 lets that settle at the GPU's own time.
        let needs_staging = block.needs_staging(gpu);
        let time = self.gap.mul_f64(if needs_staging { 0.95 } else { 1.6 });
        let count = division
            .uploads_in(time)
            .min(division.of_gpu().len() * 2 / 3);
        let mut experts = Vec::from_iter(0..block.stacks[0].experts);
        if let Some(loads) = self
            .loads
            .get(&block.address())
            .filter(|it| it.len() == experts.len())
        {
            experts.retain(|&expert| loads[expert] > 0);
            experts.sort_by_key(|&expert| Reverse(loads[expert]));
        }
        experts.truncate(count.min(memory.len() / block.expert_bytes()));

        let (mut places, mut used) = (block.no_places(), 0);
        let mut bundles = Vec::new();
        for own in &bundles_of(block, &experts, |_| 0) {
            let mut regions = Vec::new();
            for stack in &block.stacks {
                regions.push(memory.part(used, own.len() * stack.expert_bytes));
                used += own.len() * stack.expert_bytes;
            }
            bundles.push(transfers_of(&block.stacks, own, &places, &regions).0);
            for ((stack, region), places) in block.stacks.iter().zip(regions).zip(&mut places) {
                for (index, &expert) in own.iter().enumerate() {
                    places[expert] =
                        Some(region.part(index * stack.expert_bytes, stack.expert_bytes));
                }
            }
        }
        let (count, is_staged) = (bundles.len(), !bundles.is_empty() && needs_staging);
        let staging = is_staged.then(|| link.staging_memory(block.layout.bundle_bytes));
        let Ok(staging) = staging.transpose() else {
            // The block itself will meet the same lack, and then run as stock.
            return Ok(());
        };
        let uploads = &Uploads::new(link, bundles, staging);
        let mut start_all = || {
            (0..count).try_for_each(|index| {
                // Only staging must wait, for its memory.
                if is_staged && index >= 2 {
                    uploads.wait_for(index - 2);
                }
                uploads.start(index)
            })
        };
        let staging = &uploads.staging;
        match is_staged {
            true => sides(
                block.cpu,
                Sides {
                    gpu: &mut start_all,
                    cpu: &mut |_, _| Ok(()),
                    chore: &|| staging.help(),
                },
            )?,
            false => start_all()?,
        }
        let key = (block.address(), generation);
        self.started = Some(Started { key, places, at });
        Ok(())
    }
}
