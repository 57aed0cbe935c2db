//! The options that every kind of layer takes.

use super::dense::DenseOptions;
use crate::base::{Precision, Result, limits, within};
use crate::matmul::{DEFAULT_SCRATCH_BUDGET, Forced, Guarantee, KernelChoice};
use crate::simd::{Isa, Method, Target};
use crate::sys::Threads;
use std::path::PathBuf;

/// How a layer is loaded and run, whatever its shape.
#[derive(Clone, Debug, Default)]
pub struct Options {
    isa: Isa,
    precision: Precision,
    threads: Option<Threads>,
    parts: Option<usize>,
    cache: Option<PathBuf>,
    scratch_budget: Option<usize>,
    forced: Option<Forced>,
    is_wide: bool,
    guarantee: Guarantee,
}

impl Options {
    /// The best instruction set, accurate results, the default threads, a part for each NUMA node,
    /// and no cache.
    pub fn new() -> Self {
        Self::default()
    }

    /// Forces an instruction set. Planning fails if the CPU lacks it.
    pub fn isa(self, isa: Isa) -> Self {
        Self { isa, ..self }
    }

    /// Sets the error budget.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Loads and runs on these threads.
    pub fn threads(self, threads: Threads) -> Self {
        Self {
            threads: Some(threads),
            ..self
        }
    }

    /// Cuts the weights into this many parts, which are dealt to the NUMA nodes. An expert is cut
    /// along its width, and a dense layer along its outputs.
    pub fn parts(self, parts: usize) -> Self {
        Self {
            parts: Some(parts),
            ..self
        }
    }

    /// Keeps packed weights under this folder, and loads them from it when they are still valid.
    pub fn cache(self, folder: impl Into<PathBuf>) -> Self {
        Self {
            cache: Some(folder.into()),
            ..self
        }
    }

    /// Cuts long batches into chunks whose buffers fit in this many bytes. The default is 240 MiB.
    /// The threads' own buffers add up to about half as much.
    ///
    /// Every chunk reads and decodes the weights anew, so more is faster for long prompts through
    /// many experts.
    pub fn scratch_budget(self, bytes: usize) -> Self {
        Self {
            scratch_budget: Some(bytes),
            ..self
        }
    }

    /// Sets how the error budget is kept.
    pub fn guarantee(self, guarantee: Guarantee) -> Self {
        Self { guarantee, ..self }
    }

    /// Takes back [`Self::cache`].
    pub fn without_cache(self) -> Self {
        Self {
            cache: None,
            ..self
        }
    }

    /// Runs one entry of the kernel table at every token count, for testing and timing it. `amx-i8-rounded` is forced
    /// only on matrices that run in place.
    pub fn force(self, method: Method, target: Target) -> Self {
        Self {
            forced: Some(Forced {
                method,
                target: Some(target),
            }),
            ..self
        }
    }
}

/// [`Options`] as they apply to this machine.
#[derive(Clone, Debug)]
pub(crate) struct Resolved {
    pub isa: Isa,
    pub threads: Threads,
    pub parts: usize,
    pub cache: Option<PathBuf>,
    pub precision: Precision,
    pub scratch_budget: usize,
    forced: Option<Forced>,
    is_wide: bool,
    guarantee: Guarantee,
}

impl Resolved {
    pub fn new(options: &Options) -> Result<Self> {
        let isa = options.isa.resolve()?;
        let threads = options.threads.clone().unwrap_or_default();
        let nodes = threads.machine().default_parts();
        let parts = within("parts", options.parts.unwrap_or(nodes), limits::PARTS)?;
        threads.report_if_unplaced(parts);
        let scratch_budget = options.scratch_budget.unwrap_or(DEFAULT_SCRATCH_BUDGET);
        Ok(Self {
            isa,
            threads,
            parts,
            scratch_budget: within("scratch budget", scratch_budget, limits::SCRATCH_BYTES)?,
            cache: options.cache.clone(),
            precision: options.precision,
            forced: options.forced,
            is_wide: options.is_wide,
            guarantee: options.guarantee,
        })
    }

    pub(super) fn dense(&self) -> DenseOptions<'_> {
        DenseOptions {
            threads: &self.threads,
            parts: self.parts,
            scratch_budget: self.scratch_budget,
            is_exact: false,
        }
    }

    pub fn kernels(&self) -> Result<KernelChoice> {
        let kernels = KernelChoice::new(self.isa, self.precision)?;
        Ok(kernels
            .force(self.forced)
            .only_wide(self.is_wide)
            .guarantee(self.guarantee))
    }

    /// These options, held to the kernels that round no operand to under 14 bits.
    pub fn wide(&self) -> Options {
        Options {
            isa: self.isa,
            precision: Precision::Accurate,
            threads: Some(self.threads.clone()),
            parts: Some(self.parts),
            cache: self.cache.clone(),
            scratch_budget: Some(self.scratch_budget),
            forced: None,
            is_wide: true,
            guarantee: Guarantee::Estimated,
        }
    }

    /// Options with this instruction set and these threads, for a small matrix whose products are not to be rounded.
    pub fn in_f32(&self) -> Options {
        let options = Options::new()
            .isa(self.isa)
            .threads(self.threads.clone())
            .scratch_budget(self.scratch_budget)
            .parts(1);
        Options {
            forced: Some(Forced {
                method: Method::F32,
                target: None,
            }),
            ..options
        }
    }
}
