//! The last step of building a layer: allocating its weights, and packing them or reading the
//! cache.

use super::cache::{Cache, Report};
use super::expert::{Expert, Slice};
use super::layout::LayerLayout;
use super::scratch::Scratch;
use super::{ExpertSet, Experts, Plan};
use crate::base::Result;
use crate::format::Loss;
use crate::matmul::{
    Arena, CheckedSource, Matrix, MatrixPlan, ScratchSize, check_sources, pack_all,
};
use crate::sys::{Buffer, catch_panic};
use std::sync::Arc;

/// A layer whose weights have been checked, but not yet read.
pub struct Checked<'a> {
    pub(super) plan: Plan,
    pub(super) layout: LayerLayout,
    pub(super) experts: Vec<Expert<MatrixPlan<'a>>>,
    /// The projections, each listed once.
    pub(super) sources: Vec<Arc<CheckedSource<'a>>>,
}

impl<'a> Checked<'a> {
    fn plans(&self) -> impl Iterator<Item = &MatrixPlan<'a>> {
        self.experts.iter().flatten().flat_map(Slice::matrices)
    }

    /// The matrices of one part, in the order of their bytes.
    fn plans_in(&self, part: usize) -> Vec<&MatrixPlan<'a>> {
        let slices = self.experts.iter().filter_map(|slices| slices.get(part));
        slices.flat_map(Slice::matrices).collect()
    }
}

impl Checked<'_> {
    /// Bytes that the packed weights will take.
    pub fn weight_bytes(&self) -> usize {
        self.plans()
            .map(MatrixPlan::bytes)
            .fold(0, usize::saturating_add)
    }

    /// Bytes of codes, scales and zero points that loading will read.
    pub fn source_bytes(&self) -> usize {
        let tensors = self.sources.iter().flat_map(|source| source.tensors());
        tensors.map(|tensor| tensor.byte_count()).sum()
    }

    /// Bytes of [`Workspace`](crate::Workspace) that a batch of `tokens` needs. It stops growing at
    /// the [budget](super::Options::scratch_budget).
    pub fn scratch_bytes(&self, tokens: usize) -> usize {
        self.scratch_size(tokens).bytes()
    }

    /// [`Self::scratch_bytes`] in the form that adds up across layers.
    pub fn scratch_size(&self, tokens: usize) -> ScratchSize {
        Scratch::of_experts(&self.layout, tokens, self.plan.options.threads.count()).size()
    }

    /// The names of the packed formats in use.
    pub fn formats(&self) -> Vec<&'static str> {
        let mut names = Vec::new();
        for name in self.plans().map(|plan| plan.table().name()) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }

    /// The first expert's matrices in its first part: any gate, up and down.
    pub fn first_matrices(&self) -> Vec<&MatrixPlan<'_>> {
        let first = self.experts.iter().flatten().take(1);
        first.flat_map(Slice::matrices).collect()
    }

    /// Packs the weights, or takes them from the cache. It refuses at once if they would not fit in
    /// memory.
    pub fn load(self) -> Result<Experts> {
        self.load_with(&|_| {})
    }

    /// As [`Self::load`], calling `progress` with the packed bytes done so far. The threads are
    /// free meanwhile, so it may run other layers. If it panics, loading fails.
    pub fn load_with(self, progress: &(dyn Fn(usize) + Sync)) -> Result<Experts> {
        let options = &self.plan.options;
        let threads = &options.threads;
        threads
            .machine()
            .check_memory("the weights", self.weight_bytes())?;
        let sources: Vec<_> = self.sources.iter().map(Arc::as_ref).collect();
        check_sources(threads, &sources)?;
        let buffers = (0..options.parts).map(|part| self.allocate(part));
        let mut buffers = buffers.collect::<Result<Vec<_>>>()?;
        let open_cache = |root| Cache::new(root, threads, &sources, self.plans());
        let cache = options.cache.as_deref().map(open_cache).transpose()?;

        let mut done = 0;
        let mut loss = Loss::default();
        let mut report = Report::default();
        // Narrow experts leave the last parts empty.
        for (part, buffer) in buffers
            .iter_mut()
            .enumerate()
            .filter(|(_, buffer)| !buffer.is_empty())
        {
            let plans = self.plans_in(part);
            let tell = |in_part: usize| catch_panic(|| progress(done + in_part));
            let pack = |buffer: &mut [u8]| pack_all(threads, &plans, buffer, &tell);
            loss += match &cache {
                Some(cache) => {
                    let entry = cache.part_of_layer(self.plan.config.layer, part, &plans);
                    entry.read_or(buffer, &mut report, pack)?
                }
                None => pack(buffer)?,
            };
            tell(buffer.len())?;
            done += buffer.len();
        }
        let is_quantized = self.plans().any(MatrixPlan::is_quantized);
        let buffers: Vec<_> = buffers.into_iter().map(Arc::new).collect();
        let experts = attach(&self.experts, &buffers);
        Ok(Experts {
            set: ExpertSet::new(self.plan, self.layout, experts)?,
            weight_error: is_quantized.then(|| loss.relative()),
            cache: report,
        })
    }

    /// The memory of one part, on its NUMA node.
    fn allocate(&self, part: usize) -> Result<Buffer> {
        let options = &self.plan.options;
        let buffer = Buffer::new(self.plans_in(part).iter().map(|plan| plan.bytes()).sum())?;
        if let Some(node) = options.threads.machine().node_of_part(part, options.parts) {
            buffer.prefer_node(0..buffer.len(), node.id);
        }
        Ok(buffer)
    }
}

/// The matrices that `plans` have been packed into, given the buffer of each part.
fn attach(plans: &[Expert<MatrixPlan>], buffers: &[Arc<Buffer>]) -> Vec<Expert<Matrix<'static>>> {
    let mut arenas = Vec::from_iter(buffers.iter().cloned().map(Arena::new));
    let mut attach_slice = |(part, slice): (usize, &Slice<MatrixPlan>)| {
        slice.map(|plan| plan.attach(arenas[part].take(plan.bytes())))
    };
    plans
        .iter()
        .map(|slices| slices.iter().enumerate().map(&mut attach_slice).collect())
        .collect()
}

impl std::fmt::Debug for Checked<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Checked")
            .field("weight_bytes", &self.weight_bytes())
            .finish_non_exhaustive()
    }
}
