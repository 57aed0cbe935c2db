//! The threads that load and run layers.

use crate::arguments::{create, required};
use crate::status::MoeStatus;
use moe_kernels::Threads;
use moe_kernels::host::{Executor, Work, limits, within};
use std::ffi::c_void;
use std::mem::MaybeUninit;

/// A set of threads. Layers keep their own reference to it.
pub struct MoeThreads(pub Threads);

/// One worker's share of a phase.
pub type MoeWork = unsafe extern "C" fn(phase: *mut c_void, worker: usize);

/// Runs one phase on the host's threads.
///
/// It calls `work(phase, worker)` for some or all numbers below `workers`, at least one, and never
/// for one number twice at once. It returns only when every call has. The workers take their tasks
/// from one queue and never wait for each other, so they may run one after another.
pub type MoeBroadcast = Option<
    unsafe extern "C" fn(user: *mut c_void, workers: usize, work: MoeWork, phase: *mut c_void),
>;

/// Starts a pool of `count` threads, the caller included. They sleep when idle.
#[unsafe(no_mangle)]
pub extern "C" fn moe_threads_new(
    count: usize,
    threads: Option<&mut MaybeUninit<*mut MoeThreads>>,
) -> MoeStatus {
    create(threads, || Threads::new(count).map(MoeThreads))
}

/// Runs on up to `count` of the host's own threads, and starts none.
///
/// `broadcast` is called on whichever thread loads or runs a layer. `user` may be NULL, and must
/// outlast all layers on these threads.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moe_threads_of_host(
    count: usize,
    broadcast: MoeBroadcast,
    user: *mut c_void,
    threads: Option<&mut MaybeUninit<*mut MoeThreads>>,
) -> MoeStatus {
    create(threads, || {
        required("broadcast", broadcast)?;
        Ok(MoeThreads(Threads::external(HostThreads {
            count: within("threads", count, limits::THREADS)?,
            broadcast,
            user: user.expose_provenance(),
        })))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn moe_threads_free(threads: Option<Box<MoeThreads>>) {
    drop(threads)
}

struct HostThreads {
    count: usize,
    broadcast: MoeBroadcast,
    /// An address, since only the host follows it.
    user: usize,
}

// SAFETY: `MoeBroadcast` asks the same of the host.
unsafe impl Executor for HostThreads {
    fn count(&self) -> usize {
        self.count
    }

    fn broadcast(&self, workers: usize, mut work: &Work) {
        unsafe extern "C" fn enter(phase: *mut c_void, worker: usize) {
            // SAFETY: `phase` is the reference below, which outlives the broadcast.
            unsafe { (*phase.cast::<&Work>())(worker) }
        }
        let broadcast = self.broadcast.expect("it was checked");
        let user = std::ptr::with_exposed_provenance_mut(self.user);
        // SAFETY: the host gave us the function for this.
        unsafe { broadcast(user, workers, enter, (&raw mut work).cast()) }
    }
}
