//! The threads of the low-latency pool. `protocol` has what they do.
#![allow(unsafe_code)]

use super::protocol::Protocol;
use super::{Executor, Machine, Work, affinity, fork_generation, openmp};
use crate::base::{Error, ErrorKind, Result};
use std::sync::{Arc, OnceLock};

const STACK_BYTES: usize = 1 << 20;

pub(super) struct Pool {
    count: usize,
    machine: Arc<Machine>,
    is_pinned: bool,
    /// The fork generation of the process that started the threads. A child has another, and none of the threads.
    generation: u32,
    protocol: Arc<Protocol>,
    /// A forked child has none of the threads, and may find the locks held, so it starts its own.
    forked: OnceLock<Option<Box<Pool>>>,
}

impl Pool {
    /// Starts all threads but the caller's, each on its NUMA node or, if pinned, on one CPU of it.
    pub fn new(count: usize, machine: Arc<Machine>, is_pinned: bool) -> Result<Self> {
        let pool = Self {
            count,
            is_pinned,
            generation: fork_generation(),
            protocol: Arc::new(Protocol::new(count, machine.nodes_of(count).len().max(1))),
            machine,
            forked: OnceLock::new(),
        };
        let unbound = openmp::bound_cpus();
        if let Some(cpus) = unbound.as_ref().filter(|cpus| cpus.len() < count) {
            log::warn!(
                "{count} threads share the CPUs {cpus:?}, which are all that OpenMP's binding leaves"
            );
        }
        let places = pool.machine.places(count, is_pinned);
        for (worker, cpus) in places.into_iter().enumerate().skip(1) {
            pool.start(worker, cpus.or(unbound.clone()))
                .map_err(|cause| {
                    let message = format!("cannot start {count} threads: {cause}");
                    Error::new(ErrorKind::OutOfMemory, message).caused_by(cause)
                })?;
        }
        Ok(pool)
    }

    /// Without `cpus`, the worker keeps those of the thread that starts it.
    fn start(&self, worker: usize, cpus: Option<Vec<usize>>) -> std::io::Result<()> {
        let protocol = self.protocol.clone();
        let thread = std::thread::Builder::new()
            .name(format!("moe-{worker}"))
            .stack_size(STACK_BYTES);
        thread.spawn(move || {
            if let Some(cpus) = cpus {
                affinity::confine(&cpus);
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

    fn broadcast(&self, workers: usize, work: &Work) {
        if self.generation == fork_generation() {
            return self.protocol.broadcast(workers.min(self.count), work);
        }
        let start = || {
            Self::new(self.count, self.machine.clone(), self.is_pinned)
                .inspect_err(|why| log::warn!("{why}; this forked process runs on one thread"))
                .ok()
                .map(Box::new)
        };
        match self.forked.get_or_init(start) {
            Some(pool) => pool.broadcast(workers, work),
            None => work(0),
        }
    }

    fn rest(&self) {
        self.protocol.rest();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.generation == fork_generation() {
            self.protocol.stop();
        }
    }
}
