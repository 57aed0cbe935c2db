//! Runs one batch of a block on both sides.
//!
//! ```text
//! the link    | bundle 0 | bundle 1 | bundle 2 | …  |        | the CPU's result |
//! the GPU     | zeros    | bundle 0 | bundle 1 | …  | … | sum |                  | add
//! the CPU       | its own experts, with copies to pinned memory in between |
//! ```
#![allow(unsafe_code)]

use super::Held;
use super::block::{Block, Places};
use super::bundles::{bundles_of, graphs_of};
use super::driver::Driver;
use super::link::Link;
use crate::compute::{RunBlock, Sides, copy_of, wait_for};
use crate::host::{Builder, GpuBackend, Graph, Node, Pinned, Region, abi};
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
    pub link: Link,
    ids: Pinned,
    exchange: Pinned,
}

impl Resources {
    pub fn new(gpu: GpuBackend) -> Result<Self> {
        Ok(Self {
            link: Link::new(gpu)?,
            ids: Pinned::default(),
            exchange: Pinned::default(),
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

/// What is known of a batch once its division has been chosen.
pub struct Choice {
    pub division: Division,
    /// How long it took to read the ids and choose, which stock has no need of.
    pub time: Duration,
    pub ids: Vec<i32>,
    pub loads: Vec<usize>,
    pub is_cached: Vec<bool>,
    /// Of the experts that were uploaded ahead, and of those in llama.cpp's cache as their splits come.
    pub places: Places,
}

pub struct Batch {
    pub choice: Choice,
    /// It leaves out the allocations, which only the first batches have.
    start: Instant,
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
        choice: Choice,
    ) -> Result<Self> {
        let (graph, layout) = (&block.graph, &block.layout);
        let Choice { division, ids, .. } = &choice;
        let staging = block
            .needs_staging(gpu)
            .then(|| resources.link.staging_memory(layout.bundle_bytes));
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
        let start = Instant::now();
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
        division
            .of_gpu()
            .iter()
            .for_each(|&expert| is_of_gpu[expert] = true);
        let own_ids = ids.iter().map(|&id| {
            if id >= 0 && is_of_gpu[id as usize] {
                -1
            } else {
                id
            }
        });
        write(exchange, &Vec::from_iter(own_ids));

        let input = graph.up.input.region().expect("the graph is allocated");
        gpu.copy(input, layout.input.part(0, input.len()))?;
        let saved = builder.like(graph.up.input, layout.input)?;
        let sources = [&[saved], factors].concat();
        Ok(Self {
            choice,
            start,
            experts,
            of_cpu,
            downloads: sources
                .iter()
                .zip(&pinned[2..])
                .map(|(&from, &to)| [from, to])
                .collect(),
            _builder: builder,
            indices: exchange.part(bytes, layout.indices.len()),
            staging,
        })
    }

    /// Takes note of one of the block's splits, and of the writes that llama.cpp asked for before it.
    pub fn note_split(&mut self, block: &Block, split: &Graph, held: &[Held]) -> Result<()> {
        for (stack, places) in block.stacks.iter().zip(&mut self.choice.places) {
            if !stack.has_matrices || split.nodes()[0].source(0) != Some(stack.copy) {
                continue;
            } else if held.is_empty() {
                // The device copy has been written after all, perhaps over the saved input.
                let message = format!(
                    "{} was uploaded in a way that we do not know",
                    stack.original.name()
                );
                return Err(Error::new(ErrorKind::Internal, message));
            }
            for (place, in_cache) in places.iter_mut().zip(stack.cached(held)) {
                *place = in_cache.or(*place);
            }
        }
        Ok(())
    }

    /// Leaves the block's result in its place.
    pub fn run(
        &self,
        gpu: GpuBackend,
        block: &Block,
        resources: &Resources,
        sides: RunSides,
    ) -> Result<Times> {
        let Choice {
            division,
            ids,
            loads,
            places,
            ..
        } = &self.choice;
        let bundles = bundles_of(block, division.of_gpu(), |expert| loads[expert]);
        let driver = Driver::new((gpu, &resources.link), block, bundles, places, self.staging);
        let (staging, has_input) = (&driver.uploads.staging, &AtomicBool::new(false));
        let has_cpu_share = division.cpu_experts() > 0;
        let (of_cpu, experts) = (&self.of_cpu, &*self.experts);
        let (mut times, mut cpu, mut helpers) = (Times::default(), Duration::ZERO, 1);
        let outcome = sides(
            block.cpu,
            Sides {
                gpu: &mut || {
                    let (start, lets_cpu_start) = (Instant::now(), SetOnDrop(has_input));
                    for &[from, to] in self.downloads.iter().filter(|_| has_cpu_share) {
                        gpu.download(from, to);
                    }
                    driver.uploads.start(0)?;
                    let (graphs, indices) = graphs_of(block, &driver.bundles, ids);
                    gpu.wait();
                    drop(lets_cpu_start);
                    write(self.indices, &indices);
                    // SAFETY: the pinned indices stay as they are until the wait below.
                    unsafe {
                        gpu.upload(
                            self.indices.address(),
                            block.layout.indices.part(0, size_of_val(&*indices)),
                        )
                    }?;
                    times.gpu = driver.run(&graphs)?;
                    times.uploads = start.elapsed();
                    Ok(())
                },
                cpu: &mut |run_block: RunBlock, threads| {
                    helpers = threads as u32;
                    wait_for(|| has_input.load(Acquire).then_some(()));
                    let (start, staged_before) = (Instant::now(), staging.time());
                    let outcome = if has_cpu_share {
                        run_block(of_cpu, experts)
                    } else {
                        Ok(())
                    };
                    cpu = start
                        .elapsed()
                        .saturating_sub((staging.time() - staged_before) / helpers);
                    outcome
                },
                chore: &|| staging.help(),
            },
        );
        // After a failure, nothing may go on reading pinned memory or writing the block's.
        resources.link.wait();
        gpu.wait();
        outcome.map_err(|error| error.about(block.outputs.name()))?;
        if has_cpu_share {
            self.add_cpus_result(gpu, block)?;
        }
        Ok(Times {
            cpu,
            staging: staging.time() / helpers,
            total: self.choice.time + self.start.elapsed(),
            ..times
        })
    }

    fn add_cpus_result(&self, gpu: GpuBackend, block: &Block) -> Result<()> {
        let (output, result) = (block.graph.output, self.of_cpu.output);
        let place = output.region().expect("the graph is allocated");
        let is_whole = self.choice.division.of_gpu().is_empty();
        let to = if is_whole {
            place
        } else {
            block.layout.of_cpu.part(0, place.len())
        };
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
        let Choice {
            division,
            loads,
            is_cached,
            places,
            ..
        } = &self.choice;
        let of_gpu = division.of_gpu();
        let cached = of_gpu.iter().filter(|&&expert| is_cached[expert]).count();
        let uploaded = of_gpu
            .iter()
            .filter(|&&expert| places[0][expert].is_none())
            .count();
        let cpu_pairs =
            loads.iter().sum::<usize>() - of_gpu.iter().map(|&it| loads[it]).sum::<usize>();
        let matrices = block.graph.projections().into_iter().flatten();
        divisions.blocks += 1;
        divisions.uploaded += of_gpu.len() - cached;
        divisions.ahead += of_gpu.len() - cached - uploaded;
        divisions.cached += cached;
        divisions.of_cpu += division.cpu_experts();
        divisions.cpu_pairs += cpu_pairs;
        divisions.cpu_operations += matrices
            .map(|it| 2 * cpu_pairs * it.rows.len() * it.weight.inputs)
            .sum::<usize>();
        divisions.uploaded_bytes += uploaded * block.expert_bytes();
        divisions.add_times(times);
    }
}

/// Writes to the start of some pinned memory that nothing else is using.
fn write(pinned: Region, values: &[i32]) {
    let to = pinned.part(0, size_of_val(values));
    // SAFETY: the region is in the host's memory, and has as many bytes.
    unsafe {
        to.address()
            .copy_from_nonoverlapping(values.as_ptr().cast(), to.len())
    }
}

/// Sets a flag even if its owner fails first, so that no thread waits for good.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Release);
    }
}
