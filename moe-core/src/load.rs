//! The last phase of building a layer: allocating and packing its weights.

use crate::cache::{self, Entry};
use crate::driver::{blueprint::Blueprint, scratch::Scratch};
use crate::memory::Buffer;
use crate::pack::{cut::Cut, quantize::Loss, source::Source, survey::is_wild};
use crate::{Experts, Result};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Packed bytes in one task. It bounds how much of a file each thread has mapped.
const TASK_BYTES: usize = 1 << 20;

/// A layer whose weights have been checked, but not yet read.
pub struct Checked<'a> {
    pub(crate) blueprint: Blueprint,
    pub(crate) cuts: Vec<Vec<Cut<'a>>>,
    pub(crate) part_bytes: Vec<usize>,
    /// Each projection once, in the order of the cuts.
    pub(crate) sources: Vec<Arc<Source<'a>>>,
}

impl Checked<'_> {
    /// Bytes that the packed weights will take.
    pub fn weight_bytes(&self) -> usize {
        self.part_bytes
            .iter()
            .fold(0, |sum, &bytes| sum.saturating_add(bytes))
    }

    /// Bytes of codes, scales and zero points that loading will read.
    #[doc(hidden)]
    pub fn source_bytes(&self) -> usize {
        self.sources
            .iter()
            .flat_map(|source| source.grids())
            .map(|grid| grid.tensor.byte_count())
            .sum()
    }

    /// Bytes of [`Workspace`](crate::Workspace) that a batch of `tokens` needs. It stops growing at a few thousand.
    pub fn scratch_bytes(&self, tokens: usize) -> usize {
        Scratch::new(&self.blueprint, tokens, self.blueprint.plan.threads.count()).bytes()
    }

    /// The names of the packed formats in use.
    #[doc(hidden)]
    pub fn formats(&self) -> Vec<&'static str> {
        let mut names = Vec::new();
        for name in self.cuts.iter().flatten().map(|cut| cut.codec().name()) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }

    /// Packs the weights, or takes them from the cache. It refuses at once if they would not fit in memory.
    pub fn load(self) -> Result<Experts> {
        self.load_with(&|_| {})
    }

    /// As [`Self::load`], calling `progress` from any thread with the packed bytes done so far.
    pub fn load_with(mut self, progress: &(dyn Fn(usize) + Sync)) -> Result<Experts> {
        let plan = &self.blueprint.plan;
        plan.threads
            .machine()
            .check_memory("the weights", self.weight_bytes())?;
        // Scales are few, so a bad one need not wait for the weights before it to be packed.
        plan.threads
            .each(self.sources.iter(), |source| source.check_scales())?;
        let mut parts = self
            .part_bytes
            .iter()
            .map(|&bytes| Buffer::new(bytes))
            .collect::<Result<Vec<_>>>()?;
        let cache = match &plan.config.options.cache {
            Some(root) => Some((root, cache::fingerprint(&plan.threads, &self.sources)?)),
            None => None,
        };
        let (mut done, mut loss, mut report) = (0, Loss::default(), cache::Report::default());
        for (part, (buffer, cuts)) in parts.iter_mut().zip(&self.cuts).enumerate() {
            if cuts.is_empty() {
                continue;
            }
            if let Some(node) = plan.threads.machine().node_for(part, plan.parts) {
                buffer.prefer_node(node.id);
            }
            let pack =
                |buffer: &mut [u8]| self.pack(cuts, buffer, &|packed| progress(done + packed));
            loss += match cache {
                Some((root, fingerprint)) => {
                    let entry = Entry::new(root, plan.config.layer, part, cuts, fingerprint);
                    entry.read_or(&plan.threads, buffer, &mut report, pack)?
                }
                None => pack(buffer)?,
            };
            done += buffer.len();
            progress(done);
        }
        for (part, matrix) in self.blueprint.matrices_mut() {
            matrix.wild = is_wild(&matrix.layout, &parts[part][matrix.bytes.clone()]);
        }
        let quantized = self.cuts[0].iter().any(|cut| cut.quantizer.is_some());
        let weight_error =
            quantized.then(|| (loss.error / loss.weights.max(f64::MIN_POSITIVE)).sqrt());
        Ok(Experts {
            blueprint: self.blueprint,
            parts,
            weight_error,
            cache: report,
        })
    }

    fn pack(
        &self,
        cuts: &[Cut],
        mut buffer: &mut [u8],
        progress: &(dyn Fn(usize) + Sync),
    ) -> Result<Loss> {
        let (plan, mut tasks) = (&self.blueprint.plan, Vec::new());
        for cut in cuts {
            let strip_bytes = cut.layout().strip_bytes();
            let strips = TASK_BYTES.div_ceil(strip_bytes);
            let bytes = buffer
                .split_off_mut(..cut.bytes())
                .expect("sized in phase two");
            tasks.extend(
                bytes
                    .chunks_mut(strips * strip_bytes)
                    .enumerate()
                    .map(|(at, out)| (cut, at * strips, out, Loss::default())),
            );
        }
        let done = AtomicUsize::new(0);
        plan.threads
            .each(tasks.iter_mut(), |(cut, first, out, loss)| {
                *loss = cut.pack(plan.isa, *first, out)?;
                progress(done.fetch_add(out.len(), Relaxed) + out.len());
                Ok(())
            })?;
        let mut total = Loss::default();
        tasks.iter().for_each(|task| total += task.3);
        Ok(total)
    }
}

impl std::fmt::Debug for Checked<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Checked")
            .field("weight_bytes", &self.weight_bytes())
            .finish_non_exhaustive()
    }
}
