//! The thread that polls every layer's flag, and the queue of exports.

use super::cpu_layer::Scratch;
use super::endpoint::Endpoint;
use super::{exports, lock};
use pyo3::prelude::*;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// After a batch the poller spins for this long, and then offers its CPU between scans.
const SPIN: Duration = Duration::from_millis(1);
/// After this long it naps between scans. It cannot sleep, since a replayed graph cannot wake it.
const AWAKE: Duration = Duration::from_millis(100);
const NAP: Duration = Duration::from_millis(12);
/// Flags that are read between two looks at the clock.
const READS_PER_SCAN: usize = 2048;

/// By their numbers.
static ENDPOINTS: Mutex<BTreeMap<usize, Arc<Endpoint>>> = Mutex::new(BTreeMap::new());
/// How often `ENDPOINTS` has changed.
static CHANGES: AtomicUsize = AtomicUsize::new(0);
static POLLER: Mutex<Option<JoinHandle<()>>> = Mutex::new(None);
static DRAINING: AtomicBool = AtomicBool::new(false);
static STOPPED: AtomicBool = AtomicBool::new(false);

/// Starts the thread, unless it is running.
pub fn start() -> std::io::Result<()> {
    let mut poller = lock(&POLLER);
    if poller.is_none() {
        *poller = Some(
            thread::Builder::new()
                .name("moe-poller".into())
                .spawn(poll)?,
        );
    }
    Ok(())
}

/// Starts to poll `endpoint`, and returns a number that no other has had.
pub fn register(endpoint: Arc<Endpoint>) -> std::io::Result<usize> {
    start()?;
    let mut endpoints = lock(&ENDPOINTS);
    let number = CHANGES.fetch_add(1, Release);
    endpoints.insert(number, endpoint);
    Ok(number)
}

pub fn unregister(number: usize) {
    lock(&ENDPOINTS).remove(&number);
    CHANGES.fetch_add(1, Release);
}

fn poll() {
    moe_kernels::host::leave_openmp_binding();
    let mut endpoints: Vec<Arc<Endpoint>> = Vec::new();
    let mut seen_changes = usize::MAX;
    let mut last_batch = Instant::now();
    let mut scratch = Scratch::default();
    while !STOPPED.load(Acquire) {
        let changes = CHANGES.load(Acquire);
        if changes != seen_changes {
            seen_changes = changes;
            endpoints = lock(&ENDPOINTS).values().cloned().collect();
        }
        let passes = if last_batch.elapsed() > AWAKE {
            1
        } else {
            READS_PER_SCAN.div_ceil(endpoints.len() + 1)
        };
        for _ in 0..passes {
            let mut has_worked = exports::run_next(true);
            for endpoint in &endpoints {
                has_worked |= endpoint.poll(DRAINING.load(Relaxed), &mut scratch);
            }
            if has_worked {
                last_batch = Instant::now();
            }
        }
        if last_batch.elapsed() > AWAKE {
            let start = Instant::now();
            thread::park_timeout(NAP);
            // An early wake means that a batch is on its way.
            if start.elapsed() < NAP {
                last_batch = Instant::now();
            }
        } else if last_batch.elapsed() > SPIN {
            thread::yield_now();
        }
    }
}

pub fn wake() {
    if let Some(poller) = &*lock(&POLLER) {
        poller.thread().unpark();
    }
}

/// The addresses of two host functions that do what the stream's own write and wait do, for drivers
/// without those.
///
/// Their argument is `layer's number << 32 | request` itself, so there is no record to keep alive.
#[pyfunction]
pub fn callbacks() -> (usize, usize) {
    fn flag(argument: usize) -> Option<&'static AtomicU32> {
        lock(&ENDPOINTS)
            .get(&(argument >> 32))
            .map(|endpoint| endpoint.flag)
    }
    extern "C" fn write(argument: usize) {
        if let Some(flag) = flag(argument) {
            flag.store(argument as u32, Release);
        }
        wake();
    }
    extern "C" fn wait(argument: usize) {
        let Some(flag) = flag(argument) else { return };
        while flag.load(Acquire) != 0 && !STOPPED.load(Relaxed) {
            thread::yield_now();
        }
    }
    (write as *const () as usize, wait as *const () as usize)
}

/// From now on every request is released without being run, so that streams empty quickly at exit.
#[pyfunction]
pub fn drain() {
    DRAINING.store(true, Relaxed);
    wake();
}

/// Ends the poller, before the driver takes the flags' memory away.
#[pyfunction]
pub fn stop(py: Python) {
    STOPPED.store(true, Release);
    wake();
    let poller = lock(&POLLER).take();
    py.detach(|| drop(poller.map(JoinHandle::join)));
}
