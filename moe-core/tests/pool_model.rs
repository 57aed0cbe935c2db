//! The pool's protocol under loom, which tries every order of its threads' steps, up to a bound.
//!
//! Loom reports a lost wake-up as a deadlock, and a worker that outlives its broadcast as a data
//! race.

#[path = "../src/sys/protocol.rs"]
mod protocol;

/// Stands in for `src/sys/sync.rs`.
mod sync {
    pub use loom::sync::atomic::{AtomicPtr, AtomicU64};
    pub use loom::sync::{Condvar, Mutex};

    /// Two workers then share a group on one node, and have one each on two.
    pub const GROUP_SLOTS: usize = 2;

    pub fn poll(done: impl Fn() -> bool) -> bool {
        let is_done = done();
        if !is_done {
            loom::thread::yield_now();
        }
        is_done
    }

    /// A worker sleeps at its first chance, since that is the hard case.
    pub struct Idle;

    impl Idle {
        pub fn start() -> Self {
            Self
        }

        pub fn should_sleep(&self, _others_work: bool) -> bool {
            true
        }
    }
}

use loom::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use loom::thread;
use protocol::Protocol;
use std::sync::Arc;

/// Memory that only the protocol protects.
struct Unlocked(loom::cell::UnsafeCell<()>);

#[allow(unsafe_code)]
// SAFETY: it holds no data, and is only ever reached to let loom record the access.
unsafe impl Sync for Unlocked {}

impl Unlocked {
    fn new() -> Self {
        Self(loom::cell::UnsafeCell::new(()))
    }

    fn write(&self) {
        self.0.with_mut(|_| ());
    }
}

/// A bound on preemptions. One more takes about ten times as long, so it waits for `MOE_DEEP`.
fn quick_or_deep(preemptions: usize) -> usize {
    preemptions + usize::from(std::env::var_os("MOE_DEEP").is_some())
}

/// Runs `caller` beside some workers, and then stops them.
fn model(workers: usize, nodes: usize, preemptions: usize, caller: fn(&Arc<Protocol>)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(move || {
        let protocol = Arc::new(Protocol::new(1 + workers, nodes));
        let start = |worker| {
            let protocol = protocol.clone();
            thread::spawn(move || protocol.serve(worker))
        };
        let workers = Vec::from_iter((1..=workers).map(start));
        caller(&protocol);
        protocol.rest();
        protocol.stop();
        workers
            .into_iter()
            .for_each(|worker| worker.join().unwrap());
    });
}

/// A broadcast whose workers each write memory that the caller writes before and after it.
fn broadcast_with_frame(protocol: &Protocol, workers: usize) {
    let frame = [(); 3].map(|()| Unlocked::new());
    let calls = [(); 3].map(|()| AtomicUsize::new(0));
    frame.iter().for_each(Unlocked::write);
    protocol.broadcast(workers, &|worker| {
        frame[worker].write();
        calls[worker].fetch_add(1, Relaxed);
    });
    frame.iter().for_each(Unlocked::write);
    let calls = calls.map(|count| count.load(Relaxed));
    assert!(calls[0] == 1 && calls[1] <= 1 && calls[2] <= 1);
    assert!(calls[workers..].iter().all(|&count| count == 0));
}

#[test]
fn a_worker_runs_at_most_once_and_only_within_a_broadcast() {
    model(1, 1, quick_or_deep(3), |protocol| {
        (0..2).for_each(|_| broadcast_with_frame(protocol, 2))
    });
    for nodes in [1, 2] {
        model(2, nodes, 1, |protocol| broadcast_with_frame(protocol, 3));
    }
}

#[test]
fn a_worker_that_is_not_invited_stays_out() {
    model(2, 1, 1, |protocol| broadcast_with_frame(protocol, 2));
}

/// A broadcast whose caller cannot end its share until the last of the workers has come.
fn broadcast_that_waits(protocol: &Protocol, workers: usize) {
    let (arrive, arrival) = loom::sync::mpsc::channel();
    let arrive = std::sync::Mutex::new(Some(arrive));
    let arrival = std::sync::Mutex::new(Some(arrival));
    protocol.broadcast(workers, &|worker| match worker {
        0 => take(&arrival).recv().unwrap(),
        _ if worker + 1 == workers => take(&arrive).send(()).unwrap(),
        _ => {}
    });
}

#[test]
fn no_wake_up_is_lost() {
    model(1, 1, 4, |protocol| {
        (0..2).for_each(|_| broadcast_that_waits(protocol, 2))
    });
    // The first worker has to wake the second. Yielding lets both fall asleep without a preemption.
    model(2, 1, quick_or_deep(1), |protocol| {
        (0..4).for_each(|_| thread::yield_now());
        broadcast_that_waits(protocol, 3)
    });
}

fn take<T>(slot: &std::sync::Mutex<Option<T>>) -> T {
    slot.lock().unwrap().take().unwrap()
}

#[test]
fn two_callers_take_turns() {
    model(1, 1, quick_or_deep(1), |protocol| {
        let shared = Arc::new(Unlocked::new());
        let call = {
            let protocol = protocol.clone();
            move || {
                protocol.broadcast(2, &|worker| {
                    if worker == 0 {
                        shared.write()
                    }
                })
            }
        };
        let other = thread::spawn(call.clone());
        call();
        other.join().unwrap();
    });
}
