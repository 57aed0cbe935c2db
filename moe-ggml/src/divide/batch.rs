//! Runs one batch of a block on both sides.
//!
//! ```text
//! the link    | bundle 0 | bundle 1 | bundle 2 | …  |        | the CPU's result |
//! the GPU     | zeros    | bundle 0 | bundle 1 | …  | … | sum |                  | add
//! the CPU       | its own experts, with copies to pinned memory in between |
//! ```
#![allow(unsafe_code)]

use super::Held;
use super::block::Block;
use super::bundles::{Bundle, bundles_of};
use super::share_graph::{MOST_TENSORS, Operands, ShareGraph};
use super::staging::{STAGED_BUNDLES, Staging};
use crate::compute::{RunBlock, Sides, copy_of, wait_for};
use crate::host::{Builder, Event, GpuBackend, Graph, Node, Pinned, Region, Stream, abi};
use crate::matching::FusedGraph;
use crate::report::Divisions;
use moe_core::host::{Division, ExpertSet, Times};
use moe_core::{Error, ErrorKind, Result};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

/// Runs both sides on the threads of the CPU backend at an address.
pub type RunSides = fn(usize, Sides) -> Result<()>;

/// What the batches of one backend share.
pub struct Resources {
    /// Each marks the end of the uploads to one slot. They are freed before their stream.
    uploaded: [Event; 2],
    uploads: Stream,
    ids: Pinned,
    exchange: Pinned,
    staging: Pinned,
}

impl Resources {
    pub fn new(gpu: GpuBackend) -> Result<Self> {
        let uploads = Stream::beside(gpu)?;
        Ok(Self {
            uploaded: [(); 2].map(|()| Event::new(uploads.backend())),
            uploads,
            ids: Pinned::default(),
            exchange: Pinned::default(),
            staging: Pinned::default(),
        })
    }

    /// Waits for all earlier work on the GPU.
    pub fn fetch_ids(&mut self, gpu: GpuBackend, block: &Block) -> Result<Vec<i32>> {
        let ids = block.graph.up.ids;
        let builder = Builder::new(1)?;
        let fetched = builder.like(ids, self.ids.take(gpu, ids.addresses().len())?)?;
        gpu.download(ids, fetched);
        gpu.wait();
        copy_of(fetched)
    }
}

pub struct Batch {
    pub division: Division,
    start: Instant,
    ids: Vec<i32>,
    /// For each stack, where llama.cpp's cache has each expert.
    cached: Vec<Vec<Option<Region>>>,
    experts: Arc<ExpertSet<'static>>,
    /// The block with tensors in pinned memory, and with -1 for the GPU's experts.
    of_cpu: FusedGraph,
    /// Each tensor that the CPU reads, on the GPU and in pinned memory.
    downloads: Vec<[Node; 2]>,
    /// It holds the tensors above.
    _builder: Builder,
    /// Pinned memory for the indices, and for the uploads if those need it.
    indices: Region,
    staging: Option<Region>,
}

impl Batch {
    /// Takes all memory that the batch needs, and saves the block's input.
    pub fn begin(
        gpu: GpuBackend,
        block: &Block,
        resources: &mut Resources,
        experts: Arc<ExpertSet<'static>>,
        ids: Vec<i32>,
        division: Division,
        start: Instant,
    ) -> Result<Self> {
        let (graph, layout) = (&block.graph, &block.layout);
        let bundle_bytes = layout.experts * block.demand(&[], &[]).expert_bytes;
        let is_staged = block.stacks.iter().any(|it| gpu.prefers_a_pinned_copy(it.original));
        let staging = is_staged.then(|| resources.staging.take(gpu, STAGED_BUNDLES * bundle_bytes));
        let staging = staging.transpose()?;

        let factors = graph.sum.as_ref().map_or(&[][..], |sum| &sum.factors);
        let builder = Builder::new(factors.len() * 2 + 8)?;
        let [top_k, tokens, ..] = graph.up.ids.shape();
        let dense_ids = builder.tensor(abi::I32, [top_k, tokens, 1]);
        let models = [&[dense_ids, graph.output, graph.up.input], factors].concat();
        // The kernels are fastest on whole lines.
        let room = |model: &Node| model.addresses().len().next_multiple_of(64);
        let bytes = models.iter().map(room).sum::<usize>();
        let exchange = resources.exchange.take(gpu, bytes + layout.indices.len())?;
        let mut pinned = Vec::new();
        let mut used = 0;
        for model in &models {
            pinned.push(builder.like(*model, exchange.part(used, room(model)))?);
            used += room(model);
        }

        let mut of_cpu = graph.clone();
        [of_cpu.up.ids, of_cpu.output, of_cpu.up.input] = [pinned[0], pinned[1], pinned[2]];
        if let Some(sum) = &mut of_cpu.sum {
            sum.factors = pinned[3..].to_vec();
        }
        let mut is_of_gpu = vec![false; block.stacks[0].experts];
        division.of_gpu().iter().for_each(|&expert| is_of_gpu[expert] = true);
        let own_ids = ids.iter().map(|&id| if id >= 0 && is_of_gpu[id as usize] { -1 } else { id });
        write(exchange, &Vec::from_iter(own_ids));

        let input = graph.up.input.region().expect("the graph is allocated");
        gpu.copy(input, layout.input.part(0, input.len()))?;
        let saved = builder.like(graph.up.input, layout.input)?;
        let sources = [&[saved], factors].concat();
        Ok(Self {
            division,
            start,
            ids,
            cached: block.stacks.iter().map(|it| vec![None; it.experts]).collect(),
            experts,
            of_cpu,
            downloads: sources.iter().zip(&pinned[2..]).map(|(&from, &to)| [from, to]).collect(),
            _builder: builder,
            indices: exchange.part(bytes, layout.indices.len()),
            staging,
        })
    }

    /// Takes note of one of the block's splits, and of the writes that llama.cpp asked for before it.
    pub fn note_split(&mut self, block: &Block, split: &Graph, held: &[Held]) -> Result<()> {
        for (stack, cached) in block.stacks.iter().zip(&mut self.cached) {
            if !stack.has_matrices || split.nodes()[0].source(0) != Some(stack.copy) {
                continue;
            } else if held.is_empty() {
                // The device copy has been written after all, perhaps over the saved input.
                let message = format!("{} was uploaded in a way that we do not know", stack.original.name());
                return Err(Error::new(ErrorKind::Internal, message));
            }
            *cached = stack.cached(held);
        }
        Ok(())
    }

    /// Leaves the block's result in its place.
    pub fn run(&self, gpu: GpuBackend, block: &Block, resources: &Resources, sides: RunSides) -> Result<Times> {
        let (mut bundles, indices) = bundles_of(block, self.division.of_gpu(), &self.ids, &self.cached);
        write(self.indices, &indices);
        // SAFETY: the weights last, and this batch alone has the pinned memory.
        let staging = &self.staging.map_or_else(Staging::default, |it| unsafe { Staging::new(&mut bundles, it) });
        let has_input = &AtomicBool::new(false);
        let mut driver = Driver {
            gpu,
            block,
            resources,
            bundles: &bundles,
            staging,
            times: Times::default(),
        };
        let has_cpu_share = self.division.cpu_experts() > 0;
        let (of_cpu, experts) = (&self.of_cpu, &*self.experts);
        let (mut cpu, mut helpers) = (Duration::ZERO, 1);
        let outcome = sides(block.cpu, Sides {
            gpu: &mut || {
                let lets_cpu_start = SetOnDrop(has_input);
                // SAFETY: the pinned indices stay as they are until the wait below.
                unsafe { gpu.upload(self.indices.address(), block.layout.indices.part(0, size_of_val(&*indices))) }?;
                for &[from, to] in self.downloads.iter().filter(|_| has_cpu_share) {
                    gpu.download(from, to);
                }
                driver.run(lets_cpu_start)
            },
            cpu: &mut |run_block: RunBlock, threads| {
                helpers = threads as u32;
                wait_for(|| has_input.load(Acquire).then_some(()));
                let (start, staged_before) = (Instant::now(), staging.time());
                let outcome = if has_cpu_share { run_block(of_cpu, experts) } else { Ok(()) };
                cpu = start.elapsed().saturating_sub((staging.time() - staged_before) / helpers);
                outcome
            },
            chore: &|| staging.help(),
        });
        // After a failure, nothing may go on reading pinned memory or writing the block's.
        resources.uploads.backend().wait();
        gpu.wait();
        outcome.map_err(|error| error.about(block.outputs.name()))?;
        if has_cpu_share {
            self.add_cpus_result(gpu, block)?;
        }
        Ok(Times {
            cpu,
            staging: staging.time() / helpers,
            total: self.start.elapsed(),
            ..driver.times
        })
    }

    fn add_cpus_result(&self, gpu: GpuBackend, block: &Block) -> Result<()> {
        let (output, result) = (block.graph.output, self.of_cpu.output);
        let place = output.region().expect("the graph is allocated");
        let is_whole = self.division.of_gpu().is_empty();
        let to = if is_whole { place } else { block.layout.of_cpu.part(0, place.len()) };
        // SAFETY: the result has as many bytes as the output, and each way on waits for the GPU.
        unsafe { gpu.upload(result.data(), to) }?;
        if is_whole {
            gpu.wait();
            return Ok(());
        }
        let builder = Builder::new(3)?;
        let sum = builder.add_inplace(builder.like(output, place)?, builder.like(output, to)?);
        gpu.run(&builder, sum, &[])
    }

    /// Adds the batch to what the verbose log says.
    pub fn count(&self, block: &Block, times: Times, divisions: &mut Divisions) {
        let of_gpu = self.division.of_gpu();
        let cached = of_gpu.iter().filter(|&&expert| self.cached[0][expert].is_some()).count();
        let is_of_cpu = |id: &&i32| **id >= 0 && of_gpu.binary_search(&(**id as usize)).is_err();
        let cpu_pairs = self.ids.iter().filter(is_of_cpu).count();
        let matrices = block.graph.projections().into_iter().flatten();
        divisions.blocks += 1;
        divisions.uploaded += of_gpu.len() - cached;
        divisions.cached += cached;
        divisions.of_cpu += self.division.cpu_experts();
        divisions.cpu_pairs += cpu_pairs;
        divisions.cpu_operations += matrices.map(|it| 2 * cpu_pairs * it.rows.len() * it.weight.inputs).sum::<usize>();
        divisions.uploaded_bytes += (of_gpu.len() - cached) * block.demand(&[], &[]).expert_bytes;
        divisions.add_times(times);
    }
}

/// Writes to the start of some pinned memory that nothing else is using.
fn write(pinned: Region, values: &[i32]) {
    let to = pinned.part(0, size_of_val(values));
    // SAFETY: the region is in the host's memory, and has as many bytes.
    unsafe { to.address().copy_from_nonoverlapping(values.as_ptr().cast(), to.len()) }
}

/// Sets a flag even if its owner fails first, so that no thread waits for good.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Release);
    }
}

/// The GPU's side of a batch.
struct Driver<'a> {
    gpu: GpuBackend,
    block: &'a Block,
    resources: &'a Resources,
    bundles: &'a [Bundle],
    staging: &'a Staging,
    times: Times,
}

impl Driver<'_> {
    /// `has_input` is dropped once the work that the GPU already has is done.
    fn run(&mut self, has_input: SetOnDrop) -> Result<()> {
        let start = Instant::now();
        self.upload(0)?;
        self.gpu.wait();
        drop(has_input);
        if self.bundles.is_empty() {
            return Ok(());
        }
        for (index, bundle) in self.bundles.iter().enumerate() {
            // The other slot is free, so the link has work while this bundle is waited for and multiplied.
            self.upload(index + 1)?;
            if index == 0 {
                self.clear_outputs()?;
            }
            self.resources.uploaded[bundle.slot].wait();
            self.staging.note_uploaded();
            self.times.uploads = start.elapsed();
            self.multiply(bundle)?;
            self.times.gpu += start.elapsed() - self.times.uploads;
        }
        self.gpu.start_view(self.block.sum)
    }

    /// Starts the uploads of a bundle, if there is one at `index`.
    fn upload(&self, index: usize) -> Result<()> {
        let Some(bundle) = self.bundles.get(index) else {
            return Ok(());
        };
        self.staging.finish(index);
        for upload in &bundle.uploads {
            // SAFETY: weights do not change, and nor does a staged bundle before its upload has been waited for.
            unsafe { self.resources.uploads.backend().upload(upload.from, upload.to) }?;
        }
        self.resources.uploaded[bundle.slot].record();
        Ok(())
    }

    fn share(&self) -> ShareGraph<'_> {
        ShareGraph {
            graph: &self.block.graph,
            stacks: &self.block.stacks,
            outputs: self.block.outputs,
        }
    }

    fn outputs(&self) -> Region {
        self.block.outputs.region().expect("the graph is allocated")
    }

    /// The CPU's pairs keep these zeros.
    fn clear_outputs(&self) -> Result<()> {
        let builder = Builder::new(3)?;
        let (type_id, shape) = self.share().outputs_form();
        let row = builder.tensor_in(self.block.layout.indices, type_id, [shape[0], 1, 1])?;
        let zeros = builder.repeat(row, builder.tensor_in(self.outputs(), type_id, shape)?);
        self.gpu.run(&builder, zeros, &[self.outputs()])
    }

    fn multiply(&self, bundle: &Bundle) -> Result<()> {
        let (layout, share) = (&self.block.layout, self.share());
        for &[from, to] in &bundle.copies {
            self.gpu.copy(from, to)?;
        }
        for lists in &bundle.graphs {
            let builder = &Builder::new(MOST_TENSORS)?;
            let tensor = |region, (type_id, shape)| builder.tensor_in(region, type_id, shape);
            let list = |list: Region| tensor(list, (abi::I32, [list.len() / size_of::<i32>(), 1, 1]));
            let stack = |(stack, &slot)| tensor(slot, ShareGraph::stack_form(stack, bundle.experts));
            let stacks = share.stacks.iter().zip(&layout.slots[bundle.slot]);
            let operands = Operands {
                input: tensor(layout.input, share.input_form())?,
                stacks: stacks.map(stack).collect::<Result<_>>()?,
                indices: [list(lists[0])?, list(lists[1])?, list(lists[2])?],
                outputs: tensor(self.outputs(), share.outputs_form())?,
            };
            self.gpu.run(builder, share.build(builder, &operands), &layout.results)?;
        }
        Ok(())
    }
}
