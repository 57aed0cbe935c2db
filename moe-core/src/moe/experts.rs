//! A loaded layer of experts, and the arguments of a call.

use super::ExpertSet;
use super::cache::Report;
use crate::base::{Error, Float, FloatSlice, FloatSliceMut, Result};
use crate::matmul::Workspace;
use crate::simd::Isa;
use crate::sys::Threads;

/// The tokens of one call, and where each is routed.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub(crate) hidden: FloatSlice<'a>,
    pub(crate) ids: &'a [i32],
    pub(crate) weights: &'a [f32],
    pub(crate) mask: Option<&'a [bool]>,
    pub(crate) shared_weights: Option<&'a [f32]>,
}

impl<'a> Batch<'a> {
    /// Hidden states `[T, H]`, with expert ids and routing weights `[T, k]`. An id of -1 adds
    /// nothing.
    pub fn new<T: Float>(hidden: &'a [T], ids: &'a [i32], weights: &'a [f32]) -> Self {
        Self::erased(FloatSlice::new(hidden), ids, weights)
    }

    /// Skips the ids for which `mask` is true, such as those that run on a GPU.
    pub fn mask(self, mask: &'a [bool]) -> Self {
        Self {
            mask: Some(mask),
            ..self
        }
    }

    /// Gives each token's weight for the shared expert, which is otherwise 1.
    pub fn shared_weights(self, weights: &'a [f32]) -> Self {
        Self {
            shared_weights: Some(weights),
            ..self
        }
    }

    /// As [`Self::new`], for a [host](crate::host) that knows the type of its floats only at run time.
    pub fn erased(hidden: FloatSlice<'a>, ids: &'a [i32], weights: &'a [f32]) -> Self {
        Self {
            hidden,
            ids,
            weights,
            mask: None,
            shared_weights: None,
        }
    }
}

impl std::fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Batch")
            .field("ids", &self.ids)
            .field("weights", &self.weights)
            .finish_non_exhaustive()
    }
}

/// The experts of one layer, packed and ready to run. Any number of threads may share them.
pub struct Experts {
    pub(super) set: ExpertSet<'static>,
    pub(super) weight_error: Option<f64>,
    pub(super) cache: Report,
}

impl Experts {
    /// Overwrites `output`, `[T, H]`, with each token's weighted sum of its experts.
    ///
    /// On one instruction set and number of parts, the same call gives the same bits with any
    /// number of threads.
    pub fn forward<T: Float>(
        &self,
        workspace: &mut Workspace,
        batch: Batch,
        output: &mut [T],
    ) -> Result<()> {
        self.set
            .forward(workspace, batch, FloatSliceMut::new(output))
    }

    /// The experts with all that a [host](crate::host) can do with them.
    pub fn as_host(&self) -> &ExpertSet<'static> {
        &self.set
    }

    /// As [`Self::as_host`], for a host that keeps packed experts and those in place alike.
    pub fn into_host(self) -> ExpertSet<'static> {
        self.set
    }

    /// Values in a token.
    pub fn hidden_size(&self) -> usize {
        self.set.plan.config.hidden
    }

    /// Ids for each token.
    pub fn top_k(&self) -> usize {
        self.set.plan.config.top_k
    }

    /// The instruction set that runs.
    pub fn isa(&self) -> Isa {
        self.set.isa()
    }

    /// The threads that run.
    pub fn threads(&self) -> &Threads {
        self.set.threads()
    }

    /// Bytes of packed weights.
    pub fn weight_bytes(&self) -> usize {
        self.set.weight_bytes()
    }

    /// Bytes of [`Workspace`] that a batch of `tokens` needs.
    pub fn scratch_bytes(&self, tokens: usize) -> usize {
        self.set.scratch_size(tokens).bytes()
    }

    /// If the weights were quantized at load, the relative L2 error that this caused in them.
    pub fn weight_error(&self) -> Option<f64> {
        self.weight_error
    }

    /// What the cache did: a line for each hit, each migration, each miss with its reason, and each
    /// file that could not be saved.
    pub fn cache_notes(&self) -> &[String] {
        &self.cache.notes
    }

    /// The first reason why a file of the cache could not be saved.
    pub fn cache_failure(&self) -> Option<&Error> {
        self.cache.failure.as_ref()
    }
}

impl std::fmt::Debug for Experts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Experts")
            .field("config", &self.set.plan.config)
            .finish_non_exhaustive()
    }
}
