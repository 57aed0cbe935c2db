//! How a caller hands work to the pool's threads. `tests/pool_model.rs` checks it with loom.
//!
//! The caller *opens* a broadcast, does its own share, *closes* it, and waits for the workers that
//! joined in between. So a worker that is asleep or without a CPU delays nobody unless it has
//! joined.
//!
//! All state is in one word that only read-modify-writes change, which puts any two events in
//! order.
#![allow(unsafe_code)]

use super::sync::{AtomicPtr, AtomicU64, Condvar, Idle, Mutex, poll};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

// The fields of the state word, from its low end. A pool has far fewer than 2^15 threads.
/// One worker that has joined the broadcast and not yet left.
const JOINED: u64 = 1;
/// One worker that sleeps, or is about to.
const SLEEPER: u64 = 1 << 15;
/// The pool is gone, and its workers end.
const STOPPED: u64 = 1 << 30;
/// The broadcast can still be joined.
const OPEN: u64 = 1 << 31;
/// One in the count of broadcasts, which may wrap.
const SERIAL: u64 = 1 << 32;

const ALL_JOINED: u64 = SLEEPER - JOINED;
const ALL_SLEEPERS: u64 = STOPPED - SLEEPER;

type Work<'a> = dyn Fn(usize) + Sync + 'a;

#[derive(Default)]
pub struct Protocol {
    state: AtomicU64,
    /// Points to the caller's `&Work` while the broadcast is open or has workers.
    work: AtomicPtr<()>,
    sleep_lock: Mutex<()>,
    wake_up: Condvar,
    /// Held for a whole broadcast.
    turn: Mutex<()>,
    /// Held while waiting for `turn`. A caller that ends a broadcast and starts another has to pass
    /// here, so it cannot overtake one that waits.
    next_turn: Mutex<()>,
}

/// Closes a broadcast and waits for its workers, even if the caller's own share unwinds.
struct OpenBroadcast<'a>(&'a Protocol);

impl Drop for OpenBroadcast<'_> {
    fn drop(&mut self) {
        let state = &self.0.state;
        state.fetch_and(!OPEN, AcqRel);
        while !poll(|| state.load(Acquire) & ALL_JOINED == 0) {}
    }
}

/// Takes a worker out of a broadcast, even if its share unwinds.
struct Joined<'a>(&'a Protocol);

impl Drop for Joined<'_> {
    fn drop(&mut self) {
        self.0.state.fetch_sub(JOINED, AcqRel);
    }
}

impl Protocol {
    /// Calls `work(0)` here, and `work(worker)` on each worker that joins in time.
    pub fn broadcast(&self, work: &Work) {
        let waiting = self
            .next_turn
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        drop(waiting);

        self.work
            .store((&raw const work).cast_mut().cast(), Relaxed);
        let _open = OpenBroadcast(self);
        self.announce(OPEN);
        work(0);
    }

    /// Makes every worker return from [`Self::serve`]. It is called once, after the last broadcast.
    pub fn stop(&self) {
        self.announce(STOPPED);
    }

    /// Sets a flag that is clear, and makes the workers look at it.
    fn announce(&self, flag: u64) {
        let before = self.state.fetch_add(SERIAL | flag, AcqRel);
        if before & ALL_SLEEPERS != 0 {
            // A sleeper holds the lock from its last look at the state until it waits.
            drop(self.sleep_lock.lock());
            self.wake_up.notify_all();
        }
    }

    /// The life of a worker.
    pub fn serve(&self, worker: usize) {
        let mut seen = 0;
        loop {
            self.wait_for_serial_after(seen);
            let join = |state: u64| (state & OPEN != 0).then_some(state + JOINED);
            let state = match self.state.fetch_update(AcqRel, Acquire, join) {
                Ok(state) => {
                    let _joined = Joined(self);
                    let work = self.work.load(Relaxed).cast::<&Work>();
                    // SAFETY: this worker is counted as joined, so the caller is still inside
                    // `broadcast`, whose frame holds both the reference and the closure.
                    unsafe { (*work)(worker) };
                    state
                }
                Err(state) if state & STOPPED != 0 => return,
                Err(state) => state,
            };
            seen = state / SERIAL;
        }
    }

    /// Spins, and then sleeps.
    fn wait_for_serial_after(&self, seen: u64) {
        let is_new = || self.state.load(Acquire) / SERIAL != seen;
        let idle = Idle::start();
        while !poll(is_new) {
            let others_work = self.state.load(Relaxed) & (OPEN | ALL_JOINED) != 0;
            if idle.should_sleep(others_work) {
                // Either the next announcement sees this sleeper, or `is_new` sees the
                // announcement.
                self.state.fetch_add(SLEEPER, AcqRel);
                let mut lock = self
                    .sleep_lock
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner);
                while !is_new() {
                    lock = self
                        .wake_up
                        .wait(lock)
                        .unwrap_or_else(PoisonError::into_inner);
                }
                drop(lock);
                self.state.fetch_sub(SLEEPER, AcqRel);
            }
        }
    }
}
