//! The one driver, which runs every call on experts or on a dense layer.
//!
//! ```text
//! for each chunk of the batch:                    so that the scratch is bounded
//!     for each tier of kernels, fastest first:
//!         run a pass on the outputs that are pending
//!         stop unless some of them may be over the error budget
//! ```
//!
//! A pass groups its tokens into jobs ([`schedule`](super::schedule)), and runs its
//! [`phases`](super::phases) on all threads. The kernels follow from the chunk alone, so the bits are the same
//! on any number of threads.

use super::scratch::Scratch;
use crate::base::{Precision, Result, even_runs};
use crate::matmul::{SecondPasses, Tier, Workspace};
use crate::sys::{Team, Threads, take};
use std::fmt::Display;
use std::ops::Range;

/// One attempt at some outputs of a chunk.
pub(super) struct Pass<'a, 'c> {
    /// The chunk's tokens within the batch.
    pub chunk: Range<usize>,
    pub tier: Tier,
    /// For each output of the chunk, whether it takes part. The other outputs are kept.
    pub pending: &'a mut [u8],
    /// The rest of the scratch that all workers reach.
    pub memory: &'a mut [u8],
    pub team: &'a mut Team<'c>,
}

/// What the driver needs to know of a layer.
pub(super) struct Driver<'a> {
    /// What warnings call the layer.
    pub name: &'a dyn Display,
    pub threads: &'a Threads,
    pub precision: Precision,
    /// The tiers to try in turn.
    pub tiers: &'a [Tier],
    pub scratch: &'a Scratch,
    pub second_passes: &'a SecondPasses,
}

impl Driver<'_> {
    /// `run_pass` says whether it has [reviewed](crate::matmul::Review::run) the outputs, which it need not if no
    /// kernel rounded.
    pub fn run(
        &self,
        workspace: &mut Workspace,
        tokens: usize,
        mut run_pass: impl FnMut(Pass) -> Result<bool>,
    ) -> Result<()> {
        let scratch = self.scratch;
        let (mut memory, mut team) = workspace.split(self.threads, scratch.size())?;
        let pending = take::<u8>(&mut memory, scratch.pending);
        for chunk in even_runs(tokens, scratch.chunk.max(1)) {
            let pending = &mut pending[..chunk.len() * scratch.outputs_per_token];
            pending.fill(1);
            for (index, &tier) in self.tiers.iter().enumerate() {
                let (chunk, team) = (chunk.clone(), &mut team);
                let left = match run_pass(Pass {
                    chunk,
                    tier,
                    pending,
                    memory,
                    team,
                })? {
                    true => pending.iter().filter(|&&flag| flag != 0).count(),
                    false => 0,
                };
                if index == 0 {
                    (self.second_passes).add(
                        self.name,
                        self.precision,
                        pending.len() as u64,
                        left as u64,
                    );
                }
                if left == 0 {
                    break;
                }
            }
        }
        Ok(())
    }
}
