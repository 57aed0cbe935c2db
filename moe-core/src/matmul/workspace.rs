//! The scratch memory that a caller keeps between its calls.

use crate::base::Result;
use crate::sys::{Buffer, Team, TeamMemory, Threads};
use std::ops::Range;
use std::sync::OnceLock;

/// The bytes that a call's buffers may take, unless the layer's options give another number.
pub const DEFAULT_SCRATCH_BUDGET: usize = 240 << 20;

/// The scratch that a call needs.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScratchSize {
    /// Bytes that all workers reach.
    pub(crate) shared: usize,
    pub(crate) per_worker: usize,
    pub(crate) workers: usize,
}

impl ScratchSize {
    /// The bytes of the shared scratch and of all workers' own.
    pub fn bytes(self) -> usize {
        self.shared + self.workers * self.per_worker
    }

    /// The scratch that serves this call and another in turn, on the same threads.
    pub fn or(self, other: Self) -> Self {
        Self {
            shared: self.shared.max(other.shared),
            per_worker: self.per_worker.max(other.per_worker),
            workers: self.workers.max(other.workers),
        }
    }
}

/// Scratch memory for calls. One serves any number of layers, one call at a time.
///
/// It grows to fit the largest call so far, and calls that fit allocate nothing.
#[derive(Default)]
pub struct Workspace {
    scratch: Buffer,
    team: TeamMemory,
    routing: Buffer,
}

impl Workspace {
    /// An empty workspace.
    pub fn new() -> Self {
        Self::default()
    }

    /// Bytes held.
    pub fn bytes(&self) -> usize {
        self.scratch.len() + self.team.bytes() + self.routing.len()
    }

    /// The shared scratch, and the workers with theirs. Its contents are arbitrary.
    pub(crate) fn split<'a>(
        &'a mut self,
        threads: &'a Threads,
        size: ScratchSize,
    ) -> Result<(&'a mut [u8], Team<'a>)> {
        self.scratch.grow(size.shared)?;
        let team = self.team.team(threads, size.workers, size.per_worker)?;
        Ok((&mut self.scratch[..size.shared], team))
    }

    /// Shares `items` out among `threads`, in runs of about `least` or more. Each of `columns` has as
    /// many values for every item, and `work` gets those of its run.
    pub fn each_run<T: bytemuck::Pod + Send, const N: usize>(
        &mut self,
        threads: &Threads,
        items: usize,
        least: usize,
        columns: [&mut [T]; N],
        work: impl Fn(Range<usize>, [&mut [T]; N]) + Sync,
    ) -> Result<()> {
        let mut team = self.team.team(threads, threads.count(), 0)?;
        team.each_run(items, least.max(1), columns, work)
    }

    /// As [`Self::each_run`], for work that can fail. It gives one of the errors.
    pub fn try_each_run<T: bytemuck::Pod + Send, const N: usize>(
        &mut self,
        threads: &Threads,
        items: usize,
        least: usize,
        columns: [&mut [T]; N],
        work: impl Fn(Range<usize>, [&mut [T]; N]) -> Result<()> + Sync,
    ) -> Result<()> {
        let failure = OnceLock::new();
        self.each_run(threads, items, least, columns, |run, values| {
            if let Err(error) = work(run, values) {
                failure.get_or_init(|| error);
            }
        })?;
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Lends `bytes` more, for a router's results, beside the workspace itself.
    pub fn with_routing(
        &mut self,
        bytes: usize,
        run: impl FnOnce(&mut Self, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        self.routing.grow(bytes)?;
        let mut routing = std::mem::take(&mut self.routing);
        let outcome = run(self, &mut routing[..bytes]);
        self.routing = routing;
        outcome
    }

    /// Overwrites everything held, to show that no call depends on it.
    #[cfg(any(test, feature = "selftest"))]
    pub fn fill(&mut self, byte: u8) {
        self.scratch.fill(byte);
        self.team.fill(byte);
        self.routing.fill(byte);
    }
}

impl std::fmt::Debug for Workspace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Workspace({} bytes)", self.bytes())
    }
}
