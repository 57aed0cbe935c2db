//! How a caller hands work to the pool's threads. `tests/pool_model.rs` checks it with loom.
//!
//! The caller *invites* some workers, does its own share, withdraws the invitations that are left,
//! and waits for the workers that joined in between. So a worker that is asleep or without a CPU
//! delays nobody unless it has joined.
//!
//! Workers sit in *groups* of a few from one NUMA node, so that no cache line has many writers. A
//! group's state is one word that only read-modify-writes change, which puts any two of its events
//! in order.
#![allow(unsafe_code)]

use super::sync::{AtomicPtr, AtomicU64, Condvar, GROUP_SLOTS, Idle, Mutex, poll};
use std::sync::PoisonError;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

// The state word has a bit for each slot in each of three fields, which start at these bits.
const INVITED: usize = 0;
/// The first of the bits that say that a worker has taken up its invitation, and not yet left.
const JOINED: usize = GROUP_SLOTS;
/// The first of the bits that say that a worker sleeps, or is about to. Whoever clears one must wake that worker.
const ASLEEP: usize = 2 * GROUP_SLOTS;
/// The pool is gone, and its workers end.
const STOPPED: u64 = 1 << (3 * GROUP_SLOTS);
const ALL_SLOTS: u64 = (1 << GROUP_SLOTS) - 1;

type Work<'a> = dyn Fn(usize) + Sync + 'a;

/// Two cache lines of its own, since CPUs fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

#[derive(Default)]
struct Group {
    state: Apart<AtomicU64>,
    alarms: [(Mutex<()>, Condvar); GROUP_SLOTS],
}

impl Group {
    /// Invites the first `count` slots. Waking takes microseconds, so this wakes one sleeper, which
    /// wakes the others.
    fn invite(&self, count: usize) {
        let slots = (1 << count) - 1;
        let before = self.state.0.fetch_or(slots << INVITED, AcqRel);
        let sleepers = before >> ASLEEP & slots;
        let lowest = sleepers & sleepers.wrapping_neg();
        self.wake(lowest);
    }

    /// Wakes those of `slots` that sleep.
    fn wake(&self, slots: u64) {
        if slots == 0 {
            return;
        }
        let before = self.state.0.fetch_and(!(slots << ASLEEP), AcqRel);
        for (slot, (lock, alarm)) in self.alarms.iter().enumerate() {
            if before >> ASLEEP & slots & 1 << slot != 0 {
                // A sleeper holds the lock from its last look at the state until it waits.
                drop(lock.lock());
                alarm.notify_one();
            }
        }
    }

    /// Sleeps until woken, unless the slot is wanted already.
    fn sleep(&self, slot: usize) {
        let state = &self.state.0;
        let asleep = 1 << (ASLEEP + slot);
        let lie_down = |state: u64| (!is_wanted(state, slot)).then_some(state | asleep);
        if state.fetch_update(AcqRel, Acquire, lie_down).is_err() {
            return;
        }
        let (lock, alarm) = &self.alarms[slot];
        let mut lock = lock.lock().unwrap_or_else(PoisonError::into_inner);
        while state.load(Acquire) & asleep != 0 {
            lock = alarm.wait(lock).unwrap_or_else(PoisonError::into_inner);
        }
        drop(lock);
        let now = state.load(Acquire);
        self.wake(now >> INVITED & now >> ASLEEP & ALL_SLOTS);
    }
}

fn is_wanted(state: u64, slot: usize) -> bool {
    state & (1 << (INVITED + slot) | STOPPED) != 0
}

pub struct Protocol {
    /// Worker `w` is on node `w % nodes`. Worker 0 is the caller, and has no slot.
    nodes: usize,
    /// The groups of workers. Like the workers themselves, they are dealt to the NUMA nodes in turn.
    groups: Vec<Group>,
    /// Points to the caller's `&Work` during a broadcast, and is null between them.
    work: Apart<AtomicPtr<()>>,
    /// Held for a whole broadcast.
    turn: Mutex<()>,
    /// Held while waiting for `turn`. A caller that ends a broadcast and starts another has to pass
    /// here, so it cannot overtake one that waits.
    next_turn: Mutex<()>,
    /// Idle workers sleep at once. Nothing but speed depends on it, so loom does not follow it.
    is_resting: Apart<AtomicBool>,
}

/// Ends a broadcast to this many workers and waits for them, even if the caller's share unwinds.
struct OpenBroadcast<'a>(&'a Protocol, usize);

impl Drop for OpenBroadcast<'_> {
    fn drop(&mut self) {
        let Self(protocol, workers) = *self;
        for (group, _) in protocol.groups_of(workers) {
            group.state.0.fetch_and(!(ALL_SLOTS << INVITED), AcqRel);
        }
        for (group, _) in protocol.groups_of(workers) {
            while !poll(|| group.state.0.load(Acquire) >> JOINED & ALL_SLOTS == 0) {}
        }
        protocol.work.0.store(std::ptr::null_mut(), Relaxed);
    }
}

/// Takes a slot out of a broadcast, even if its share unwinds.
struct Joined<'a>(&'a Group, usize);

impl Drop for Joined<'_> {
    fn drop(&mut self) {
        let Self(group, slot) = *self;
        group.state.0.fetch_and(!(1 << (JOINED + slot)), AcqRel);
    }
}

impl Protocol {
    /// The protocol for `workers`, the caller included, that are dealt to `nodes` in turn.
    pub fn new(workers: usize, nodes: usize) -> Self {
        let groups = nodes * (workers - 1).div_ceil(nodes * GROUP_SLOTS);
        Self {
            nodes,
            groups: (0..groups).map(|_| Group::default()).collect(),
            work: Apart::default(),
            turn: Mutex::default(),
            next_turn: Mutex::default(),
            is_resting: Apart::default(),
        }
    }

    /// The groups of the first `workers`, each with how many of them it has.
    fn groups_of(&self, workers: usize) -> impl Iterator<Item = (&Group, usize)> {
        let nodes = self.nodes;
        let with_count = move |(index, group)| {
            let first_worker = 1 + index / nodes * nodes * GROUP_SLOTS + index % nodes;
            let count = workers.saturating_sub(first_worker).div_ceil(nodes);
            (group, count.min(GROUP_SLOTS))
        };
        let groups = self.groups.iter().enumerate().map(with_count);
        groups.take_while(|&(_, count)| count > 0)
    }

    /// Calls `work(0)` here, and `work(worker)` on each of the first `workers` that joins in time.
    pub fn broadcast(&self, workers: usize, work: &Work) {
        let waiting = self
            .next_turn
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        drop(waiting);

        // Workers poll this line, so it is written only if it changes.
        if self.is_resting.0.load(Relaxed) {
            self.is_resting.0.store(false, Relaxed);
        }
        let address = (&raw const work).cast_mut().cast();
        self.work.0.store(address, Relaxed);
        let _open = OpenBroadcast(self, workers);
        for (group, count) in self.groups_of(workers) {
            group.invite(count);
        }
        work(0);
    }

    /// Sends the workers to sleep without their usual spin, until the next broadcast.
    pub fn rest(&self) {
        self.is_resting.0.store(true, Relaxed);
    }

    /// Makes every worker return from [`Self::serve`]. It is called once, after the last broadcast.
    pub fn stop(&self) {
        for group in &self.groups {
            group.state.0.fetch_or(STOPPED, AcqRel);
            group.wake(ALL_SLOTS);
        }
    }

    /// The life of a worker.
    pub fn serve(&self, worker: usize) {
        let on_its_node = (worker - 1) / self.nodes;
        let group = on_its_node / GROUP_SLOTS * self.nodes + (worker - 1) % self.nodes;
        let group = &self.groups[group];
        let slot = on_its_node % GROUP_SLOTS;
        let invited = 1 << (INVITED + slot);
        let join = |state: u64| {
            let joined = state & !invited | 1 << (JOINED + slot);
            (state & invited != 0).then_some(joined)
        };
        loop {
            self.wait(group, slot);
            match group.state.0.fetch_update(AcqRel, Acquire, join) {
                Ok(_) => {
                    let _joined = Joined(group, slot);
                    let work = self.work.0.load(Relaxed).cast::<&Work>();
                    // SAFETY: this worker is marked as joined, so the caller is still inside
                    // `broadcast`, whose frame holds both the reference and the closure.
                    unsafe { (*work)(worker) };
                }
                Err(state) if state & STOPPED != 0 => return,
                Err(_) => {}
            }
        }
    }

    /// Spins until the slot is wanted, or else sleeps until it is woken.
    fn wait(&self, group: &Group, slot: usize) {
        let idle = Idle::start();
        while !poll(|| is_wanted(group.state.0.load(Acquire), slot)) {
            let others_work = !self.work.0.load(Relaxed).is_null();
            if self.is_resting.0.load(Relaxed) || idle.should_sleep(others_work) {
                return group.sleep(slot);
            }
        }
    }
}
