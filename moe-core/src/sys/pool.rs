//! The threads of the low-latency pool. `protocol` has what they do.
#![allow(unsafe_code)]

use super::protocol::Protocol;
use super::{Executor, Machine, Work, affinity};
use crate::base::{Error, ErrorKind, Result};
use std::sync::{Arc, OnceLock};

const STACK_BYTES: usize = 1 << 20;

pub(super) struct Pool {
    count: usize,
    machine: Arc<Machine>,
    /// The process that has the threads.
    process: u32,
    protocol: Arc<Protocol>,
    /// A forked child has none of the threads, and may find the locks held, so it starts its own.
    forked: OnceLock<Option<Box<Pool>>>,
}

impl Pool {
    /// Starts all threads but the caller's.
    pub fn new(count: usize, machine: Arc<Machine>) -> Result<Self> {
        let pool = Self {
            count,
            machine,
            process: std::process::id(),
            protocol: Arc::default(),
            forked: OnceLock::new(),
        };
        for worker in 1..count {
            pool.start(worker).map_err(|cause| {
                let message = format!("cannot start {count} threads: {cause}");
                Error::new(ErrorKind::OutOfMemory, message)
            })?;
        }
        Ok(pool)
    }

    fn start(&self, worker: usize) -> std::io::Result<()> {
        let protocol = self.protocol.clone();
        let node = self.machine.node_for(worker, self.count).cloned();
        let thread = std::thread::Builder::new()
            .name(format!("moe-{worker}"))
            .stack_size(STACK_BYTES);
        thread.spawn(move || {
            if let Some(node) = node {
                affinity::confine(&node.cpus);
            }
            protocol.serve(worker)
        })?;
        Ok(())
    }
}

// SAFETY: the caller is worker 0, each thread has one other number, and `Protocol::broadcast`
// returns or unwinds only once all of them have left.
unsafe impl Executor for Pool {
    fn count(&self) -> usize {
        self.count
    }

    fn broadcast(&self, _workers: usize, work: &Work) {
        if self.process == std::process::id() {
            return self.protocol.broadcast(work);
        }
        let start = || {
            Self::new(self.count, self.machine.clone())
                .ok()
                .map(Box::new)
        };
        match self.forked.get_or_init(start) {
            Some(pool) => pool.broadcast(self.count, work),
            None => work(0),
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            self.protocol.stop();
        }
    }
}
