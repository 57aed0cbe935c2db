//! The threads that the kernels run on: the host's OpenMP team, or else a pool of our own.

use crate::plugin::lock;
use moe_kernels::Threads;
use moe_kernels::internal::{Executor, Machine, OpenMp, Work};
use std::cell::Cell;
use std::sync::{Arc, Mutex};

thread_local! {
    /// The threads that the work on this one may use. Contexts with different numbers share a model.
    static COUNT: Cell<usize> = const { Cell::new(1) };
}

#[derive(Clone)]
pub struct HostThreads {
    openmp: Option<OpenMp>,
    /// The largest that was needed so far.
    pool: Arc<Mutex<Option<Threads>>>,
    cores: usize,
}

impl HostThreads {
    pub fn new(openmp: Option<OpenMp>) -> Self {
        Self {
            openmp,
            pool: Arc::default(),
            cores: Machine::host().default_threads(),
        }
    }

    pub fn has_openmp(&self) -> bool {
        self.openmp.is_some()
    }

    /// Lets `work` use `count` threads, or one for each core. None of ours spins afterwards.
    pub fn using<T>(&self, count: Option<usize>, work: impl FnOnce() -> T) -> T {
        COUNT.set(count.unwrap_or(self.cores));
        let outcome = work();
        self.rest();
        outcome
    }

    fn pool(&self) -> Option<Threads> {
        let mut pool = lock(&self.pool);
        if pool.as_ref().is_none_or(|it| it.count() < self.count()) {
            *pool = Threads::new(self.count())
                .inspect_err(|why| log::warn!("{why}; running on one thread"))
                .ok();
        }
        pool.clone()
    }
}

// SAFETY: OpenMP and the pool both keep the contract, and so does one call on this thread.
unsafe impl Executor for HostThreads {
    fn count(&self) -> usize {
        COUNT.get()
    }

    fn broadcast(&self, workers: usize, work: &Work) {
        if let Some(openmp) = &self.openmp {
            return openmp.broadcast(self.count(), workers, work);
        }
        match self.pool() {
            Some(pool) => pool.executor().broadcast(workers, work),
            None => work(0),
        }
    }

    fn rest(&self) {
        if let Some(pool) = &*lock(&self.pool) {
            pool.executor().rest();
        }
    }
}
