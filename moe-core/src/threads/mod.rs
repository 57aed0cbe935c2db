//! The threads that load and run layers.

pub(crate) mod affinity;
mod pool;
mod queue;

pub(crate) use queue::Queue;

use crate::error::{Error, ErrorKind, Result, within};
use crate::{limits, machine::Machine};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

/// What every worker of a round runs, given its number.
pub type Work<'a> = dyn Fn(usize) + Sync + 'a;

/// Something that lends threads.
///
/// # Safety
/// `broadcast` must call `work` at least once with a number below `workers`, never twice at once with the same number,
/// and must return only when every call has.
#[allow(unsafe_code)]
pub unsafe trait Executor: Send + Sync {
    /// How many threads it has.
    fn count(&self) -> usize;

    /// Runs `work`, which does not unwind, on up to `workers` threads.
    fn broadcast(&self, workers: usize, work: &Work);
}

/// A handle to a set of threads. Clones share them, and the caller of a layer always works too.
///
/// The default is one pool for the whole process, with a thread for each core that the affinity mask and any cgroup
/// quota allow.
#[derive(Clone)]
pub struct Threads {
    executor: Arc<dyn Executor>,
    machine: Arc<Machine>,
}

impl Threads {
    /// Starts a pool of `count` threads, the caller included. They sleep when idle, and end with the last handle.
    pub fn new(count: usize) -> Result<Self> {
        Self::on(Machine::host(), count)
    }

    /// Runs on whichever rayon pool the caller is in.
    pub fn rayon() -> Self {
        Self::lent(Rayon)
    }

    /// How many threads there are.
    pub fn count(&self) -> usize {
        self.executor.count().clamp(1, limits::THREADS)
    }

    #[doc(hidden)]
    pub fn on(machine: Arc<Machine>, count: usize) -> Result<Self> {
        let pool = pool::Pool::new(within("threads", count, limits::THREADS)?, machine.clone())?;
        Ok(Self {
            executor: Arc::new(pool),
            machine,
        })
    }

    #[doc(hidden)]
    pub fn lent(executor: impl Executor + 'static) -> Self {
        Self {
            executor: Arc::new(executor),
            machine: Machine::host(),
        }
    }

    #[doc(hidden)]
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// Runs one round, and turns a panic in it into an error.
    fn round(&self, workers: usize, work: impl Fn(usize) + Sync) -> Result<()> {
        let failure = OnceLock::new();
        let guarded = |worker: usize| {
            if worker < workers
                && let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(worker)))
            {
                let message = panic
                    .downcast_ref::<String>()
                    .map(String::as_str)
                    .or(panic.downcast_ref().copied());
                let message =
                    format_args!("a worker panicked: {}", message.unwrap_or("no message"));
                let _ = failure.set(Error::new(ErrorKind::Internal, message));
            }
        };
        if workers == 1 {
            guarded(0)
        } else {
            self.executor.broadcast(workers, &guarded)
        }
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Calls `run(worker, task, likely next task)` for each task. There is one queue for each worker.
    pub(crate) fn tasks(
        &self,
        queues: &[Queue],
        tasks: usize,
        run: impl Fn(usize, usize, usize) + Sync,
    ) -> Result<()> {
        let queues = if tasks > 1 { queues } else { &queues[..1] };
        queue::deal(queues, tasks);
        self.round(queues.len(), |worker| {
            queue::drain(queues, worker, |task, next| run(worker, task, next))
        })
    }

    /// Calls `run` on each item, and stops at the first error in the items' order.
    #[doc(hidden)]
    pub fn each<I: Iterator + Send>(
        &self,
        items: I,
        run: impl Fn(I::Item) -> Result<()> + Sync,
    ) -> Result<()> {
        let workers = if items.size_hint().1.is_some_and(|count| count <= 1) {
            1
        } else {
            self.count()
        };
        let state = Mutex::new((items.enumerate(), None::<(usize, Error)>));
        let next = || {
            state.lock().ok().and_then(|mut state| {
                if state.1.is_none() {
                    state.0.next()
                } else {
                    None
                }
            })
        };
        self.round(workers, |_| {
            while let Some((index, item)) = next() {
                if let Err(error) = run(item)
                    && let Ok(mut state) = state.lock()
                    && state.1.as_ref().is_none_or(|(first, _)| index < *first)
                {
                    state.1 = Some((index, error));
                }
            }
        })?;
        state
            .into_inner()
            .ok()
            .and_then(|state| state.1)
            .map_or(Ok(()), |(_, error)| Err(error))
    }
}

impl Default for Threads {
    fn default() -> Self {
        // Where threads cannot be started, the caller works alone.
        static SHARED: LazyLock<Threads> = LazyLock::new(|| {
            let count = Machine::host().default_threads().min(limits::THREADS);
            Threads::new(count)
                .or_else(|_| Threads::new(1))
                .expect("a pool of one starts no thread")
        });
        SHARED.clone()
    }
}

impl std::fmt::Debug for Threads {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Threads({})", self.count())
    }
}

struct Rayon;

#[allow(unsafe_code)]
// SAFETY: the recursion visits each number once, and `join` waits for both sides.
unsafe impl Executor for Rayon {
    fn count(&self) -> usize {
        rayon::current_num_threads()
    }

    fn broadcast(&self, workers: usize, work: &Work) {
        fn split(first: usize, count: usize, work: &Work) {
            match count / 2 {
                0 => work(first),
                half => {
                    _ = rayon::join(
                        || split(first, half, work),
                        || split(first + half, count - half, work),
                    )
                }
            }
        }
        split(0, workers, work)
    }
}
