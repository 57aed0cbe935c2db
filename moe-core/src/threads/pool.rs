//! The low-latency pool. Workers spin briefly after each round, then sleep.
//!
//! A round waits only for the workers that joined it, so one that is asleep or has lost its CPU delays nobody.
#![allow(unsafe_code)]

use super::{Executor, Work, affinity};
use crate::error::{Error, ErrorKind, Result};
use crate::machine::Machine;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

/// How long a worker waits for the next round before it sleeps.
const SPIN: Duration = Duration::from_micros(300);

// The state word: the round's number, whether it can still be joined, and how many workers are in it.
const ROUND: u64 = 1 << 32;
const OPEN: u64 = 1 << 31;
const BUSY: u64 = OPEN - 1;

#[derive(Default)]
struct Board {
    state: AtomicU64,
    /// Points to the caller's `&Work` while the round is open or has workers.
    work: AtomicPtr<()>,
    sleepers: AtomicUsize,
    stop: AtomicBool,
    bed: Mutex<()>,
    bell: Condvar,
    /// Callers take turns.
    turn: Mutex<()>,
}

pub(super) struct Pool {
    count: usize,
    machine: Arc<Machine>,
    process: u32,
    board: Arc<Board>,
    /// A forked child has none of the threads, and may find the locks held, so it starts a pool of its own.
    forked: OnceLock<Option<Box<Pool>>>,
}

impl Pool {
    pub fn new(count: usize, machine: Arc<Machine>) -> Result<Self> {
        let pool = Self {
            count,
            machine,
            process: std::process::id(),
            board: Arc::default(),
            forked: OnceLock::new(),
        };
        for worker in 1..count {
            let board = pool.board.clone();
            let node = pool.machine.node_for(worker, count).cloned();
            let thread = std::thread::Builder::new()
                .name(format!("moe-{worker}"))
                .stack_size(1 << 20);
            let started = thread.spawn(move || {
                node.inspect(|node| affinity::confine(&node.cpus));
                board.serve(worker)
            });
            started.map_err(|cause| {
                Error::new(
                    ErrorKind::OutOfMemory,
                    format_args!("cannot start {count} threads: {cause}"),
                )
            })?;
        }
        Ok(pool)
    }
}

// SAFETY: the caller is worker 0, each thread has one other number, and `run` returns only once all have left.
unsafe impl Executor for Pool {
    fn count(&self) -> usize {
        self.count
    }

    fn broadcast(&self, _workers: usize, work: &Work) {
        if self.process == std::process::id() {
            return self.board.run(work);
        }
        match self.forked.get_or_init(|| {
            Self::new(self.count, self.machine.clone())
                .ok()
                .map(Box::new)
        }) {
            Some(pool) => pool.broadcast(self.count, work),
            None => work(0),
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            self.board.stop.store(true, SeqCst);
            self.board.state.fetch_add(ROUND, SeqCst);
            self.board.wake();
        }
    }
}

impl Board {
    /// `work` must not unwind.
    fn run(&self, work: &Work) {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        self.work.store((&raw const work).cast_mut().cast(), SeqCst);
        self.state.fetch_add(ROUND | OPEN, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            self.wake();
        }
        work(0);
        self.state.fetch_and(!OPEN, SeqCst);
        while !spin(|| self.state.load(SeqCst) & BUSY == 0) {}
    }

    fn wake(&self) {
        drop(self.bed.lock());
        self.bell.notify_all();
    }

    fn serve(&self, worker: usize) {
        let mut seen = 0;
        while !self.stop.load(SeqCst) {
            let fresh = || self.state.load(SeqCst) / ROUND != seen;
            let since = Instant::now();
            while !spin(fresh) {
                // While others are still in the round, the next one is near.
                let patience = if self.state.load(SeqCst) & (OPEN | BUSY) == 0 {
                    SPIN
                } else {
                    10 * SPIN
                };
                if since.elapsed() > patience {
                    self.sleepers.fetch_add(1, SeqCst);
                    let bed = self.bed.lock().unwrap_or_else(PoisonError::into_inner);
                    drop(self.bell.wait_while(bed, |()| !fresh()));
                    self.sleepers.fetch_sub(1, SeqCst);
                }
            }
            let joined = self.state.fetch_update(SeqCst, SeqCst, |state| {
                (state & OPEN != 0).then_some(state + 1)
            });
            seen = joined.unwrap_or_else(|state| state) / ROUND;
            if joined.is_ok() {
                // SAFETY: this worker is counted in the round, so the caller is still in `run` and `work` is alive.
                unsafe { (*self.work.load(SeqCst).cast::<&Work>())(worker) };
                self.state.fetch_sub(1, SeqCst);
            }
        }
    }
}

/// Polls for a few microseconds. Failing that it offers the CPU, which matters when threads outnumber cores.
fn spin(done: impl Fn() -> bool) -> bool {
    for _ in 0..128 {
        if done() {
            return true;
        }
        std::hint::spin_loop();
    }
    std::thread::yield_now();
    false
}
