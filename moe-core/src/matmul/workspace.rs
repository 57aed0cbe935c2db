//! The memory that a caller lends to its calls.

use crate::base::Result;
use crate::sys::{Buffer, Queue};

/// Scratch memory for calls. One serves any number of layers, one call at a time.
///
/// It grows to fit the largest call so far, and calls that fit allocate nothing.
#[derive(Default)]
pub struct Workspace {
    scratch: Buffer,
    queues: Vec<Queue>,
    routing: Buffer,
}

impl Workspace {
    /// An empty workspace.
    pub fn new() -> Self {
        Self::default()
    }

    /// Bytes held.
    pub fn bytes(&self) -> usize {
        self.scratch.len() + self.routing.len()
    }

    /// `bytes` of scratch that hold anything, and a queue for each of `workers`.
    pub(crate) fn lend(&mut self, bytes: usize, workers: usize) -> Result<(&mut [u8], &[Queue])> {
        self.scratch.grow(bytes)?;
        if self.queues.len() < workers {
            self.queues.resize_with(workers, Queue::default);
        }
        Ok((&mut self.scratch[..bytes], &self.queues[..workers]))
    }

    /// Lends `bytes` more, for a router's results, beside the workspace itself.
    #[doc(hidden)]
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
    #[doc(hidden)]
    pub fn fill(&mut self, byte: u8) {
        self.scratch.fill(byte);
        self.routing.fill(byte);
    }
}

impl std::fmt::Debug for Workspace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Workspace({} bytes)", self.bytes())
    }
}
