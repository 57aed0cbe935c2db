//! A loaded layer of experts, and the arguments of a call.

use crate::driver::{self, blueprint::Blueprint, scratch::Scratch};
use crate::floats::{Floats, FloatsMut};
use crate::memory::Buffer;
use crate::{Error, Float, Isa, Result, Threads, Workspace, cache};

/// The tokens of one call, and where each is routed.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub(crate) hidden: Floats<'a>,
    pub(crate) ids: &'a [i32],
    pub(crate) weights: &'a [f32],
    pub(crate) mask: Option<&'a [bool]>,
    pub(crate) shared_weights: Option<&'a [f32]>,
}

impl<'a> Batch<'a> {
    /// Hidden states `[T, H]`, with expert ids and routing weights `[T, k]`. An id of -1 adds nothing.
    pub fn new<T: Float>(hidden: &'a [T], ids: &'a [i32], weights: &'a [f32]) -> Self {
        Self::erased(Floats::new(hidden), ids, weights)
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

    #[doc(hidden)]
    pub fn erased(hidden: Floats<'a>, ids: &'a [i32], weights: &'a [f32]) -> Self {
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
    pub(crate) blueprint: Blueprint,
    pub(crate) parts: Vec<Buffer>,
    pub(crate) weight_error: Option<f64>,
    pub(crate) cache: cache::Report,
}

impl Experts {
    /// Overwrites `output`, `[T, H]`, with each token's weighted sum of its experts.
    ///
    /// On one instruction set and number of parts, the same call gives the same bits with any number of threads.
    pub fn forward<T: Float>(
        &self,
        workspace: &mut Workspace,
        batch: Batch,
        output: &mut [T],
    ) -> Result<()> {
        self.forward_erased(workspace, batch, FloatsMut::new(output))
    }

    #[doc(hidden)]
    pub fn forward_erased(
        &self,
        workspace: &mut Workspace,
        batch: Batch,
        output: FloatsMut,
    ) -> Result<()> {
        let tokens = self.tokens_in(batch.hidden.count(), output.count())?;
        let ids = self.blueprint.slots.len();
        let pairs = tokens * self.blueprint.plan.config.top_k;
        for (name, expected, found) in [
            ("expert ids", pairs, Some(batch.ids.len())),
            ("routing weights", pairs, Some(batch.weights.len())),
            ("expert mask", ids, batch.mask.map(<[bool]>::len)),
            (
                "shared weights",
                if self.blueprint.shared { tokens } else { 0 },
                batch.shared_weights.map(<[f32]>::len),
            ),
        ] {
            if let Some(found) = found.filter(|&found| found != expected) {
                return Err(Error::mismatch(
                    name,
                    format_args!("{expected} values"),
                    found,
                ));
            }
        }
        if let Some(id) = batch
            .ids
            .iter()
            .find(|&&id| !(-1..ids as i32).contains(&id))
        {
            return Err(Error::mismatch(
                "expert ids",
                format_args!("-1 to {}", ids - 1),
                id,
            ));
        }
        driver::forward(self, workspace, batch, tokens, output)
    }

    /// The number of tokens in hidden states and an output of these lengths.
    #[doc(hidden)]
    pub fn tokens_in(&self, hidden: usize, output: usize) -> Result<usize> {
        let width = self.hidden_size();
        if !hidden.is_multiple_of(width) {
            return Err(Error::mismatch(
                "hidden states",
                format_args!("a multiple of {width} values"),
                hidden,
            ));
        }
        if output != hidden {
            return Err(Error::mismatch(
                "output",
                format_args!("{hidden} values"),
                output,
            ));
        }
        Ok(hidden / width)
    }

    /// Values in a token.
    pub fn hidden_size(&self) -> usize {
        self.blueprint.plan.config.hidden
    }

    /// Ids for each token.
    pub fn top_k(&self) -> usize {
        self.blueprint.plan.config.top_k
    }

    /// Valid ids are below this.
    #[doc(hidden)]
    pub fn id_count(&self) -> usize {
        self.blueprint.slots.len()
    }

    /// Whether an id runs an expert, rather than being mapped to nothing.
    #[doc(hidden)]
    pub fn is_loaded(&self, id: usize) -> bool {
        self.blueprint.slots.get(id).is_some_and(Option::is_some)
    }

    /// The instruction set that runs.
    pub fn isa(&self) -> Isa {
        self.blueprint.plan.isa
    }

    /// The threads that run.
    pub fn threads(&self) -> &Threads {
        &self.blueprint.plan.threads
    }

    /// Bytes of packed weights.
    pub fn weight_bytes(&self) -> usize {
        self.parts.iter().map(|part| part.len()).sum()
    }

    /// Bytes of [`Workspace`] that a batch of `tokens` needs.
    pub fn scratch_bytes(&self, tokens: usize) -> usize {
        Scratch::new(&self.blueprint, tokens, self.threads().count()).bytes()
    }

    /// If the weights were quantized at load, the relative L2 error that this caused in them.
    pub fn weight_error(&self) -> Option<f64> {
        self.weight_error
    }

    /// What the cache did: a line for each hit, each miss with its reason, and each file that could not be saved.
    pub fn cache_notes(&self) -> &[String] {
        &self.cache.notes
    }

    /// The first reason why a file of the cache could not be saved.
    #[doc(hidden)]
    pub fn cache_failure(&self) -> Option<&Error> {
        self.cache.failure.as_ref()
    }

    /// The tasks in each round of a call with these ids, were there `threads` threads.
    #[doc(hidden)]
    pub fn task_counts(&self, ids: &[i32], threads: usize) -> Result<[usize; 3]> {
        driver::task_counts(&self.blueprint, ids, threads)
    }
}

impl std::fmt::Debug for Experts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Experts")
            .field("config", &self.blueprint.plan.config)
            .finish_non_exhaustive()
    }
}
