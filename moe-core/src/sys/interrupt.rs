//! Lets a host end long work early, as Python does on Ctrl-C.
//!
//! The host is asked only between broadcasts, while this thread holds no pool. Its answer can run any code,
//! such as a signal handler that waits for another thread, which may in turn be waiting for the pool. So a
//! long broadcast *pauses* whenever a question is due, and then starts again on the tasks that are left.

use crate::base::{Error, ErrorKind, Result};
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// The time between two questions to the host. Shorter calls never ask.
const PERIOD: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
struct Watch {
    wants_to_stop: fn() -> bool,
    next_question: Instant,
    has_stopped: bool,
}

thread_local! {
    static WATCH: Cell<Option<Watch>> = const { Cell::new(None) };
}

/// Runs `body` under another watch, and puts this thread's own back afterwards.
fn under<R>(watch: Option<Watch>, body: impl FnOnce() -> R) -> R {
    struct Restore(Option<Watch>);

    impl Drop for Restore {
        fn drop(&mut self) {
            WATCH.set(self.0);
        }
    }

    let _outer = Restore(WATCH.replace(watch));
    body()
}

/// Runs `body`, in which loads and calls ask `wants_to_stop` now and then, on this thread. No worker runs
/// their tasks meanwhile. Once it says yes, they all fail, and leave their outputs incomplete. It may use
/// the library itself.
pub fn interruptible<R>(wants_to_stop: fn() -> bool, body: impl FnOnce() -> R) -> R {
    let watch = Watch {
        wants_to_stop,
        next_question: Instant::now() + PERIOD,
        has_stopped: false,
    };
    under(Some(watch), body)
}

/// Fails if this thread's host wants the work to end. Within a broadcast it never does.
pub fn check_interrupt() -> Result<()> {
    let Some(mut watch) = WATCH.get() else {
        return Ok(());
    };
    if !watch.has_stopped && Instant::now() >= watch.next_question {
        watch.has_stopped = (watch.wants_to_stop)();
        watch.next_question = Instant::now() + PERIOD;
        WATCH.set(Some(watch));
    }
    match watch.has_stopped {
        true => Err(Error::new(ErrorKind::Internal, "interrupted")),
        false => Ok(()),
    }
}

/// Tells the workers of one broadcast when to stop taking tasks.
pub(super) struct Pause {
    at: Option<Instant>,
    is_taken: AtomicBool,
}

impl Pause {
    /// Runs a broadcast, during which the host is not asked. Returns whether a worker has paused, so that
    /// tasks may be left.
    pub fn during(broadcast: impl FnOnce(&Self)) -> bool {
        let due = |watch: Watch| match watch.has_stopped {
            true => Instant::now(),
            false => watch.next_question,
        };
        let pause = Self {
            at: WATCH.get().map(due),
            is_taken: AtomicBool::new(false),
        };
        under(None, || broadcast(&pause));
        pause.is_taken.into_inner()
    }

    /// A worker asks this before each task, and returns if the answer is yes.
    pub fn is_due(&self) -> bool {
        let is_due = self.at.is_some_and(|at| Instant::now() >= at);
        if is_due {
            self.is_taken.store(true, Relaxed);
        }
        is_due
    }
}
