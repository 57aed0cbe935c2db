//! The queue of experts that are to be written into a host's own buffers.

use super::buffers::{Destination, destinations};
use super::cpu_layer::without_panic;
use super::{lock, poller};
use crate::errors::Raise;
use moe_kernels::host::{ExportForm, fork_generation};
use moe_kernels::{Error, Experts};
use pyo3::prelude::*;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

struct Job {
    experts: Arc<Experts>,
    id: usize,
    form: ExportForm,
    destinations: Vec<Destination>,
}

#[derive(Default)]
struct Queue {
    jobs: Mutex<VecDeque<Job>>,
    /// The jobs that wait, and any that is running.
    unfinished: AtomicUsize,
    /// The first failure since the last sync. It is locked while a job runs, so they run in order.
    failure: Mutex<Option<Error>>,
}

/// The queue of one process, and a link to that of a child which has been forked from it.
struct OfProcess {
    fork_generation: u32,
    queue: Queue,
    of_child: OnceLock<Box<OfProcess>>,
}

/// This process's own queue. A forked child must not wait for its parent's jobs or run them again, and may
/// find the parent's locks held for good.
fn queue() -> &'static Queue {
    static FIRST: OnceLock<Box<OfProcess>> = OnceLock::new();
    let now = fork_generation();
    let new = || {
        Box::new(OfProcess {
            fork_generation: now,
            queue: Queue::default(),
            of_child: OnceLock::new(),
        })
    };
    let mut link = FIRST.get_or_init(new);
    while link.fork_generation != now {
        link = link.of_child.get_or_init(new);
    }
    &link.queue
}

impl Job {
    fn run(self) -> Result<(), Error> {
        // SAFETY: no two destinations overlap. The host has promised that they are writable, and leaves them
        // alone until it syncs.
        let shares = self
            .destinations
            .into_iter()
            .map(|it| unsafe { it.into_share() });
        let export = self.experts.as_host().export(self.id, self.form)?;
        export.write(shares.collect())
    }
}

/// Runs the next job, unless there is none or one is running, and says whether it did. A thread of
/// our own first moves to where the job's caller belongs.
#[inline]
pub fn run_next(is_own_thread: bool) -> bool {
    let queue = queue();
    if queue.unfinished.load(Acquire) == 0 {
        return false;
    }
    let Ok(mut failure) = queue.failure.try_lock() else {
        return false;
    };
    let Some(job) = lock(&queue.jobs).pop_front() else {
        return false;
    };
    if is_own_thread {
        job.experts.threads().place_caller();
    }
    if let Err(error) = without_panic(|| job.run()) {
        failure.get_or_insert(error);
    }
    queue.unfinished.fetch_sub(1, Release);
    true
}

/// Checks an export, and queues it. `addresses` has a list for each tensor, with an entry for each
/// rank. Without `scales`, their lists are ignored.
#[pyfunction]
pub fn submit_export(
    experts: &crate::experts::Experts,
    id: usize,
    scales: Option<&str>,
    ranks: usize,
    addresses: [Vec<usize>; 4],
) -> PyResult<()> {
    let scales = scales.map(str::parse).transpose().raise()?;
    let form = ExportForm::Stored { scales };
    let destinations =
        destinations(experts.inner.as_host(), id, form, ranks, &addresses).raise()?;
    poller::start()?;
    // The count comes first, since the job could otherwise end before it is counted.
    queue().unfinished.fetch_add(1, Release);
    lock(&queue().jobs).push_back(Job {
        experts: experts.inner.clone(),
        id,
        form,
        destinations,
    });
    poller::wake();
    Ok(())
}

/// Waits for all exports that this process has started, and raises the first failure among them.
#[pyfunction]
pub fn sync_exports(py: Python) -> PyResult<()> {
    let failure = py.detach(|| {
        while queue().unfinished.load(Acquire) > 0 {
            // The poller may be slow to wake, have ended, or be the parent's of a forked process.
            if !run_next(false) {
                thread::yield_now();
            }
        }
        lock(&queue().failure).take()
    });
    failure.map_or(Ok(()), Err).raise()
}
