//! Runs the kernels on the threads that ggml has sent into one of our steps.
//!
//! The first thread *leads*: it runs the step, as any caller of a layer would. The others *follow*: they wait
//! for each phase that it starts, until it lets them go. So we start no thread, and need to know nothing of
//! where the host's come from.
#![allow(unsafe_code)]

use moe_core::host::{Executor, Work};
use std::cell::Cell;
use std::ptr::null;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

/// As a phase, lets the followers go.
const DONE: u64 = u64::MAX;
/// A phase is its number, above so many bits with its count of workers.
const WORKER_BITS: u32 = 32;
/// After so many turns, the thread that is waited for may have lost its CPU to the one that waits.
const SPINS: usize = 4096;

thread_local! {
    /// The team that this thread leads, and its size.
    static LED: Cell<(*const Team, usize)> = const { Cell::new((null(), 1)) };
    /// See [`with_chore`].
    static CHORE: Cell<Option<*const dyn Fn()>> = const { Cell::new(None) };
}

/// Runs `body`, which must not unwind. Meanwhile this thread calls `chore` between its tasks, and whenever it waits.
pub fn with_chore(chore: &dyn Fn(), body: impl FnOnce()) {
    // SAFETY: only the lifetime changes, and the pointer is taken out again before that ends.
    let chore = unsafe { std::mem::transmute::<&dyn Fn(), *const dyn Fn()>(chore) };
    let outer = CHORE.replace(Some(chore));
    body();
    CHORE.set(outer);
}

fn do_chore() {
    if let Some(chore) = CHORE.get() {
        // SAFETY: `with_chore` borrows the chore for as long as it is in `CHORE`.
        unsafe { (*chore)() }
    }
}

/// Keeps what followers spin on apart from what they write.
#[derive(Default)]
#[repr(align(64))]
struct OwnLine<T>(T);

/// The threads of one run of one step.
#[derive(Default)]
pub struct Team {
    phase: AtomicU64,
    /// A `&Work`.
    work: AtomicPtr<()>,
    /// The followers that have yet to finish the phase.
    working: OwnLine<AtomicUsize>,
}

impl Team {
    /// Runs `step`, which must not unwind, with [`HostThreads`] as this team of `size`. Each of the other
    /// threads must call [`Self::follow`] with a number of its own.
    pub fn lead(&self, size: usize, step: impl FnOnce()) {
        let outer = LED.replace((self, size));
        step();
        LED.set(outer);
        self.phase.store(DONE, Release);
    }

    pub fn follow(&self, worker: usize) {
        let mut seen = 0;
        loop {
            // A follower can miss only phases that do not need it, since the leader waits for the others.
            seen = wait_for(|| Some(self.phase.load(Acquire)).filter(|&phase| phase != seen));
            if seen == DONE {
                return;
            }
            if (worker as u64) < seen % (1 << WORKER_BITS) {
                // SAFETY: the leader stored this before the phase, and keeps it until we have counted down.
                let work = unsafe { *self.work.load(Relaxed).cast::<&Work>() };
                work(worker);
                self.working.0.fetch_sub(1, Release);
            }
        }
    }

    /// `workers` must be at most the team's size.
    fn run_phase(&self, workers: usize, work: &Work) {
        self.work
            .store((&raw const work).cast_mut().cast(), Relaxed);
        self.working.0.store(workers - 1, Relaxed);
        let number = (self.phase.load(Relaxed) >> WORKER_BITS) + 1;
        self.phase
            .store(number << WORKER_BITS | workers as u64, Release);
        work(0);
        wait_for(|| (self.working.0.load(Acquire) == 0).then_some(()));
    }
}

pub fn wait_for<T>(poll: impl Fn() -> Option<T>) -> T {
    let mut turns = 0;
    loop {
        if let Some(value) = poll() {
            return value;
        }
        do_chore();
        turns += 1;
        match turns < SPINS {
            true => std::hint::spin_loop(),
            false => std::thread::yield_now(),
        }
    }
}

/// The team that the calling thread leads, or else that thread alone. Contexts with different numbers of
/// threads thus share a model's layers.
pub struct HostThreads;

// SAFETY: a phase gives each number to one thread, and waits for all of those.
unsafe impl Executor for HostThreads {
    fn count(&self) -> usize {
        LED.get().1
    }

    fn broadcast(&self, workers: usize, work: &Work) {
        let (team, size) = LED.get();
        // SAFETY: `lead` borrows the team for as long as it is in `LED`.
        match unsafe { team.as_ref() } {
            Some(team) => team.run_phase(workers.clamp(1, size), work),
            None => work(0),
        }
    }

    fn between_tasks(&self) {
        do_chore();
    }
}
