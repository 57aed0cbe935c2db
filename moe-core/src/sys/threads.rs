//! The threads that load and run layers.

use super::interrupt::Pause;
use super::machine::Node;
use super::pool::Pool;
use super::{Machine, affinity, catch_panic, check_interrupt, with_default_float_mode};
use crate::base::{Result, limits, within};
use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};

/// What every worker of a broadcast runs, given its number.
pub type Work<'a> = dyn Fn(usize) + Sync + 'a;

/// A host's own threads. See [`Threads::external`].
///
/// # Safety
/// `broadcast` must call `work` at least once with a number below `workers`, never twice at once
/// with the same number, and must return only when every call has.
#[allow(unsafe_code)]
pub unsafe trait Executor: Send + Sync {
    /// How many threads it has.
    fn count(&self) -> usize;

    /// Runs `work`, which does not unwind, on up to `workers` threads.
    fn broadcast(&self, workers: usize, work: &Work);

    /// Says that other threads need the CPUs now, so that idle ones should not spin.
    fn rest(&self) {}

    /// Each worker calls this before each of its tasks, so that the host can slip urgent work of its own in.
    #[doc(hidden)]
    fn between_tasks(&self) {}
}

/// A handle to a set of threads. Clones share them, and the caller of a layer always works too.
///
/// The default is one pool for the whole process, with a thread for each core that the affinity
/// mask and any cgroup quota allow.
#[derive(Clone)]
pub struct Threads {
    executor: Arc<dyn Executor>,
    machine: Arc<Machine>,
    /// Whether a host owns the threads, so that they may run anywhere.
    is_external: bool,
    /// The CPUs that are meant for the caller, if the other threads are placed.
    caller_cpus: Option<Arc<[usize]>>,
}

impl Threads {
    /// Starts a pool of `count` threads, the caller included. They sleep when idle, and end with
    /// the last handle.
    pub fn new(count: usize) -> Result<Self> {
        Self::on(Machine::host(), count)
    }

    /// As [`Self::new`], with each thread but the caller pinned to one CPU. Cores are taken in order
    /// from the affinity mask, and the first is left for the caller. `None` is one for each core.
    ///
    /// It is for a process that has those cores to itself.
    pub fn pinned(count: Option<usize>) -> Result<Self> {
        Self::pinned_on(Machine::host(), count)
    }

    /// Runs on whichever rayon pool the caller is in.
    #[cfg(feature = "rayon")]
    pub fn rayon() -> Self {
        Self::external(Rayon)
    }

    /// How many threads there are.
    pub fn count(&self) -> usize {
        self.executor.count().clamp(1, limits::THREADS)
    }

    /// A pool on a machine that may be made up, or cut down to some nodes.
    pub fn on(machine: Arc<Machine>, count: usize) -> Result<Self> {
        Self::start(machine, count, false)
    }

    /// [`Self::pinned`] on such a machine.
    pub fn pinned_on(machine: Arc<Machine>, count: Option<usize>) -> Result<Self> {
        let count = count.unwrap_or_else(|| machine.default_threads());
        Self::start(machine, count, true)
    }

    fn start(machine: Arc<Machine>, count: usize, is_pinned: bool) -> Result<Self> {
        let count = within("threads", count, limits::THREADS)?;
        let caller_cpus = machine.places(count, is_pinned).swap_remove(0);
        Ok(Self {
            caller_cpus: caller_cpus.map(Arc::from),
            executor: Arc::new(Pool::new(count, machine.clone(), is_pinned)?),
            machine,
            is_external: false,
        })
    }

    /// Runs on a host's own threads.
    pub fn external(executor: impl Executor + 'static) -> Self {
        Self {
            executor: Arc::new(executor),
            machine: Machine::host(),
            is_external: true,
            caller_cpus: None,
        }
    }

    /// Moves the calling thread to where the first worker belongs, if these threads are placed. It is
    /// for a thread that we have started, and costs nothing once that is there.
    pub fn place_caller(&self) {
        type Place = Option<Arc<[usize]>>;
        // At first it has the CPUs of the thread that started it, which a host may have pinned.
        thread_local!(static PLACE: RefCell<Option<Place>> = const { RefCell::new(None) });
        if PLACE.replace(Some(self.caller_cpus.clone())).as_ref() != Some(&self.caller_cpus) {
            affinity::confine(self.caller_cpus.as_deref().unwrap_or(self.machine.cpus()));
        }
    }

    /// The NUMA nodes at which the workers take turns. It is empty if they are not tied to any.
    pub(super) fn nodes(&self) -> &[Node] {
        match self.is_external {
            true => &[],
            false => self.machine.nodes_of(self.count()),
        }
    }

    /// Warns, once, if the weights of `parts` are tied to NUMA nodes and these threads cannot be.
    pub(crate) fn report_if_unplaced(&self, parts: usize) {
        static REPORTED: AtomicBool = AtomicBool::new(false);
        let nodes = self.machine.nodes_of(parts).len();
        if self.is_external && nodes > 1 && !REPORTED.swap(true, Relaxed) {
            log::warn!(
                "the weights lie on {nodes} NUMA nodes, but PyTorch's or rayon's threads have no \
                 placement and will read remote memory; give a number of threads for a pool that has"
            );
        }
    }

    /// The machine that the threads are placed on.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// What runs the threads' work. A host's own executor can fall back on it.
    pub fn executor(&self) -> &dyn Executor {
        &*self.executor
    }

    /// Runs `work` on up to `workers` threads, and turns a panic in it into an error. After a [`Pause`] it
    /// runs `work` again.
    pub(super) fn broadcast(
        &self,
        workers: usize,
        work: impl Fn(usize, &Pause) + Sync,
    ) -> Result<()> {
        loop {
            let failure = OnceLock::new();
            let has_paused = Pause::during(|pause| {
                let guarded = |worker: usize| {
                    if worker >= workers {
                        return;
                    }
                    let own_share = || with_default_float_mode(|| work(worker, pause));
                    if let Err(error) = catch_panic(own_share) {
                        failure.get_or_init(|| error);
                    }
                };
                match workers {
                    1 => guarded(0),
                    _ => self.executor.broadcast(workers, &guarded),
                }
            });
            failure.into_inner().map_or_else(check_interrupt, Err)?;
            if !has_paused {
                return Ok(());
            }
        }
    }
}

impl Default for Threads {
    fn default() -> Self {
        // Where threads cannot be started, the caller works alone.
        static SHARED: LazyLock<Threads> = LazyLock::new(|| {
            let count = Machine::host().default_threads();
            Threads::new(count)
                .inspect_err(|why| log::warn!("{why}; running on one thread"))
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

#[cfg(feature = "rayon")]
struct Rayon;

#[cfg(feature = "rayon")]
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_of_ours_takes_the_place_of_the_first_worker_and_leaves_it_again() {
        let cpus = || {
            let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
            let line = status
                .lines()
                .find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
            line.map(|list| list.trim().to_owned())
        };
        let Some(all) = cpus() else {
            return eprintln!("SKIPPED the test of placing a caller, which needs Linux");
        };
        Threads::pinned(Some(1)).unwrap().place_caller();
        assert_eq!(cpus(), Some(Machine::host().cpus()[0].to_string()));
        let unplaced = Threads::new(1).unwrap();
        // A new thread inherits the one CPU.
        let of_new_thread = std::thread::scope(|scope| {
            let thread = scope.spawn(|| {
                unplaced.place_caller();
                cpus()
            });
            thread.join().unwrap()
        });
        assert_eq!(of_new_thread.as_ref(), Some(&all));
        unplaced.place_caller();
        assert_eq!(cpus(), Some(all));
    }
}
