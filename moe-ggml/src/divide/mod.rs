//! Dividing a long batch's experts between a GPU and the CPU.
//!
//! For such a batch, llama.cpp gives each product with experts in the host's memory a *split* of its own on the GPU.
//! Before each split it uploads the experts in use, to a *device copy* of their tensor. We leave that schedule and its
//! memory as they are, and stand in front of the GPU's backend:
//!
//! ```text
//! before a split of a block:   hold its uploads back
//! at the first split:          read the ids, and choose a division; or else let uploads and splits pass as stock
//! at the splits between:       run nothing
//! at the last split:           run the whole block on both sides, and then the rest of that split
//! ```
//!
//! The GPU's share runs in the memory that the scheduler has set aside for the block.
//!
//! | File | Job |
//! |---|---|
//! | `splits` | What the scheduler has planned for a GPU |
//! | `block` | A block of experts within those splits |
//! | `layout`, `arena` | Where the GPU's share lies in the block's memory |
//! | `share_graph` | The graph of the GPU's share |
//! | `bundles` | The uploads and the indices of one batch |
//! | `link`, `staging` | Running uploads, by way of pinned memory if need be |
//! | `driver`, `batch` | Running the GPU's side, and both sides |
//! | `ahead` | Uploading for the next block |

mod ahead;
mod arena;
mod batch;
mod block;
mod bundles;
mod driver;
mod layout;
mod link;
mod share_graph;
mod splits;
mod staging;

pub use batch::RunSides;
pub use splits::{note_cpu_split, note_question};

use crate::compute::Layers;
use crate::host::{GpuBackend, Graph, Node, Region};
use crate::report::Divisions;
use ahead::Ahead;
use batch::{Batch, Choice, Resources};
use block::Block;
use moe_core::Result;
use moe_core::host::{Divider, Division, Way};
use splits::Splits;
use std::rc::Rc;
use std::time::Instant;

/// A write to a device copy that llama.cpp has asked for.
enum Held {
    Upload {
        from: *const u8,
        to: Region,
    },
    /// It is from llama.cpp's expert cache.
    Copy {
        from: Region,
        to: Region,
        copy: Node,
    },
}

/// How a block is being run.
enum Run {
    Divided(Box<Batch>),
    /// As stock, but timed.
    Timed(Division, Instant),
}

/// What we keep for one backend of a GPU.
pub struct Gpu {
    backend: GpuBackend,
    splits: Splits,
    held: Vec<Held>,
    /// The block that has begun, with the split that must come next.
    running: Option<(Rc<Block>, usize, Run)>,
    divider: Divider,
    /// Their uploads end before the memory that `ahead` has is freed.
    resources: Option<Resources>,
    ahead: Ahead,
    /// Set once a division has lacked something that it needs. Later blocks then run as stock.
    has_given_up: bool,
    pub divisions: Divisions,
}

impl Gpu {
    pub fn new(backend: GpuBackend, divider: Divider) -> Self {
        Self {
            backend,
            splits: Splits::default(),
            held: Vec::new(),
            running: None,
            divider,
            resources: None,
            ahead: Ahead::default(),
            has_given_up: false,
            divisions: Divisions::default(),
        }
    }

    /// Takes note of a split that the scheduler has made. `optimize` is the backend's own function for that.
    pub fn note_split(&mut self, split: &mut Graph, optimize: impl FnOnce()) {
        self.running = None;
        self.splits.add(split, optimize);
    }

    /// Whether this upload is one of experts, which we now hold back.
    pub fn holds_upload(&mut self, from: *const u8, to: Node, offset: usize, bytes: usize) -> bool {
        let is_of_experts =
            self.splits.address_of_original(to) == Some(from.addr().wrapping_sub(offset));
        let to = to
            .region()
            .filter(|_| is_of_experts)
            .map(|it| it.part(offset, bytes));
        self.held.extend(to.map(|to| Held::Upload { from, to }));
        to.is_some()
    }

    /// The same for a copy within the device.
    pub fn holds_copy(&mut self, from: Node, to: Node) -> bool {
        let copy = to.owner();
        let is_of_cache = self.splits.address_of_original(copy).is_some() && from.is_constant();
        let regions = from.region().zip(to.region()).filter(|_| is_of_cache);
        self.held
            .extend(regions.map(|(from, to)| Held::Copy { from, to, copy }));
        regions.is_some()
    }

    /// Does whatever is due when the scheduler asks for `graph`. Gives false if the backend is to run it as stock.
    pub fn run(&mut self, graph: &Graph, layers: &Layers, sides: RunSides) -> Result<bool> {
        let held = std::mem::take(&mut self.held);
        let index = self.splits.index_of(graph);
        // A graph that was aborted leaves its block unfinished.
        let mut running = self.running.take().filter(|it| Some(it.1) == index);
        if let (None, Some(index)) = (&running, index.filter(|_| !held.is_empty())) {
            running = self.begin(index, &held, layers)?;
        }
        let Some((block, index, mut run)) = running else {
            return self.release(&held).map(|()| false);
        };
        match &mut run {
            Run::Divided(batch) => batch.note_split(&block, graph, &held)?,
            Run::Timed(..) => self.release(&held)?,
        }
        if index < block.last_split {
            let is_divided = matches!(run, Run::Divided(_));
            self.running = Some((block, index + 1, run));
            return Ok(is_divided);
        }
        match run {
            Run::Divided(batch) => self.finish(&block, &batch, layers, sides)?,
            Run::Timed(division, start) => {
                self.backend.start_view(block.in_last_split)?;
                self.backend.wait();
                self.divider.learn_undivided(&division, start.elapsed());
                self.backend.start_view(block.after)?;
            }
        }
        Ok(true)
    }

    /// Runs a divided block, and starts what follows it.
    fn finish(
        &mut self,
        block: &Block,
        batch: &Batch,
        layers: &Layers,
        sides: RunSides,
    ) -> Result<()> {
        let (gpu, division) = (self.backend, &batch.choice.division);
        let resources = self.resources.as_mut().expect("the batch has come of them");
        let times = batch.run(gpu, block, resources, sides)?;
        gpu.start_view(block.after)?;
        self.divider.learn(division, times);
        batch.count(block, times, &mut self.divisions);
        match self.splits.block_after(block.last_split, gpu) {
            Some(next) => (self.ahead).start(
                (gpu, &mut resources.link, sides),
                &next,
                layers.generation(),
                division,
            ),
            None => Ok(()),
        }
    }

    /// Chooses how to run the block that starts at a split, if one does. `None` is as stock.
    fn begin(
        &mut self,
        index: usize,
        held: &[Held],
        layers: &Layers,
    ) -> Result<Option<(Rc<Block>, usize, Run)>> {
        if self.has_given_up {
            return Ok(None);
        }
        let Some(block) = self.splits.block_at(index, self.backend) else {
            return Ok(None);
        };
        let run = self.choose(&block, held, layers).unwrap_or_else(|why| {
            log::warn!("{why}, so this context runs long batches as stock from here on");
            (self.has_given_up, self.resources) = (true, None);
            None
        });
        self.divisions.undivided += usize::from(!matches!(run, Some(Run::Divided(_))));
        Ok(run.map(|run| (block, index, run)))
    }

    /// It changes nothing that the block's own nodes read, so they can still run if it fails.
    fn choose(&mut self, block: &Block, held: &[Held], layers: &Layers) -> Result<Option<Run>> {
        if self.divider.skips(block.input_bytes()) {
            return Ok(None);
        }
        let gpu = self.backend;
        let resources = match &mut self.resources {
            Some(resources) => resources,
            none => none.insert(Resources::new(gpu)?),
        };
        // Stock waits for the GPU's earlier work too, so that time is no cost of dividing.
        gpu.wait();
        let start = Instant::now();
        let ids = resources.fetch_ids(gpu, block)?;
        let loads = block.loads(&ids)?;
        let flags = |places: &[Option<Region>]| Vec::from_iter(places.iter().map(Option::is_some));
        let is_cached = flags(&block.stacks[0].cached(held));
        let places = self
            .ahead
            .arrive(block, layers.generation(), &loads, &is_cached);
        let division = self
            .divider
            .divide(block.demand(&loads, &is_cached, &flags(&places[0])));
        Ok(match self.divider.way(&division) {
            Way::Undivided => None,
            Way::TimedUndivided => {
                // Any uploads ahead would slow stock's own.
                resources.link.wait();
                Some(Run::Timed(division, Instant::now()))
            }
            Way::Divided => {
                let choice = Choice {
                    division,
                    time: start.elapsed(),
                    ids,
                    loads,
                    is_cached,
                    places,
                };
                // This takes a millisecond in a layer's first batch, which the choice's time must leave out.
                let experts = layers.experts(&block.graph)?;
                let batch = Batch::begin(gpu, block, resources, experts, choice)?;
                Some(Run::Divided(Box::new(batch)))
            }
        })
    }

    /// Starts the writes that were held back.
    fn release(&self, held: &[Held]) -> Result<()> {
        held.iter().try_for_each(|write| match *write {
            #[allow(unsafe_code)]
            // SAFETY: llama.cpp asked for this very upload, from weights that do not change.
            Held::Upload { from, to } => unsafe { self.backend.upload(from, to) },
            Held::Copy { from, to, .. } => self.backend.copy(from, to),
        })
    }
}
