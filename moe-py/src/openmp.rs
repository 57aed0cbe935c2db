//! PyTorch's OpenMP team, as the threads of our layers.
//!
//! With one team for both libraries, neither's idle threads spin against the other's work.
#![allow(unsafe_code)]

use moe_kernels::host::{Executor, Work, fork_generation};
use std::ffi::{c_int, c_uint, c_void};
use std::mem::transmute;
use std::num::NonZeroUsize;

type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
type ThreadNumber = extern "C" fn() -> c_int;
type TeamSize = extern "C" fn() -> c_int;

pub struct Team {
    /// `GOMP_parallel` and `omp_get_thread_num`, which the runtimes of GNU, LLVM and Intel all have.
    parallel: Parallel,
    thread_number: ThreadNumber,
    /// PyTorch's own count, which unlike OpenMP's follows `torch.set_num_threads` on any thread.
    size: TeamSize,
    /// The fork generation of the process in which OpenMP works, if there is one.
    generation: Option<u32>,
}

/// What each thread of a parallel region gets.
struct Region<'a> {
    thread_number: ThreadNumber,
    workers: usize,
    work: &'a Work<'a>,
}

impl Team {
    /// # Safety
    /// These must be the addresses of `GOMP_parallel`, `omp_get_thread_num` and `at::get_num_threads`, in
    /// libraries that are never unloaded.
    pub unsafe fn new([parallel, thread_number, size]: [NonZeroUsize; 3]) -> Self {
        // SAFETY: each address is that of a function of this type.
        unsafe {
            Self {
                parallel: transmute::<NonZeroUsize, Parallel>(parallel),
                thread_number: transmute::<NonZeroUsize, ThreadNumber>(thread_number),
                size: transmute::<NonZeroUsize, TeamSize>(size),
                generation: (!is_forked()).then(fork_generation),
            }
        }
    }
}

/// Whether this process is a copy of its parent, which may have used OpenMP before this module was
/// even loaded.
fn is_forked() -> bool {
    const PF_FORKNOEXEC: u64 = 0x40;
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
    // The flags are the seventh field after the name, which may hold anything.
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let flags = after_name
        .split_whitespace()
        .nth(6)
        .and_then(|it| it.parse::<u64>().ok());
    flags.is_some_and(|flags| flags & PF_FORKNOEXEC != 0)
}

// SAFETY: a parallel region numbers its threads from 0, gives each one call, and ends with a
// barrier. The pool that stands in for it is an executor itself, whose surplus workers do nothing.
unsafe impl Executor for Team {
    fn count(&self) -> usize {
        (self.size)() as usize
    }

    fn broadcast(&self, workers: usize, work: &Work) {
        // GNU OpenMP hangs in a forked child.
        if self.generation != Some(fork_generation()) {
            return moe_kernels::Threads::default()
                .executor()
                .broadcast(workers, work);
        }
        extern "C" fn enter(data: *mut c_void) {
            // SAFETY: `data` is the `Region` below, which outlives all threads' calls.
            let region = unsafe { &*data.cast::<Region>() };
            let worker = (region.thread_number)() as usize;
            if worker < region.workers {
                (region.work)(worker)
            }
        }
        let mut region = Region {
            thread_number: self.thread_number,
            workers,
            work,
        };
        // The team has its usual size even if few workers are wanted, since GNU's runtime ends the threads that a
        // smaller team leaves out, and has to start them again.
        let size = self.count();
        // SAFETY: `enter` matches the data, and does not unwind.
        unsafe { (self.parallel)(enter, (&raw mut region).cast(), size as c_uint, 0) }
    }
}
