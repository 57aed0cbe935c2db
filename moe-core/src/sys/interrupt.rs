//! Lets a host end long work early, as Python does on Ctrl-C.

use crate::base::{Error, ErrorKind, Result};
use std::cell::Cell;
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
    static IS_ASKING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body`, in which loads and calls ask `wants_to_stop` now and then, on this thread. Once it
/// says yes, they all fail, and leave their outputs incomplete. It may use the library itself.
pub fn interruptible<R>(wants_to_stop: fn() -> bool, body: impl FnOnce() -> R) -> R {
    struct Restore(Option<Watch>);

    impl Drop for Restore {
        fn drop(&mut self) {
            WATCH.set(self.0);
        }
    }

    let _outer = Restore(WATCH.replace(Some(Watch {
        wants_to_stop,
        next_question: Instant::now() + PERIOD,
        has_stopped: false,
    })));
    body()
}

/// Whether this thread's host wants the work to end. It is false on a pool's own threads.
pub(super) fn is_interrupted() -> bool {
    let Some(mut watch) = WATCH.get() else {
        return false;
    };
    if !watch.has_stopped && Instant::now() >= watch.next_question {
        let was_asking = IS_ASKING.replace(true);
        watch.has_stopped = (watch.wants_to_stop)();
        IS_ASKING.set(was_asking);
        watch.next_question = Instant::now() + PERIOD;
        WATCH.set(Some(watch));
    }
    watch.has_stopped
}

/// Fails if this thread's host wants the work to end.
pub fn check_interrupt() -> Result<()> {
    match is_interrupted() {
        true => Err(Error::new(ErrorKind::Internal, "interrupted")),
        false => Ok(()),
    }
}

/// Whether the host's own code is running in the middle of our work, which may hold a pool.
pub(super) fn is_asking() -> bool {
    IS_ASKING.get()
}
