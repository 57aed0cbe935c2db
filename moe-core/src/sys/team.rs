//! The threads of a host's OpenMP runtime.
//!
//! With one team for both libraries, neither's idle threads spin against the other's work.
#![allow(unsafe_code)]

use super::Work;
use std::ffi::{c_int, c_uint, c_void};
use std::mem::transmute;
use std::num::NonZeroUsize;

type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
type ThreadNumber = extern "C" fn() -> c_int;

/// Two functions that the runtimes of GNU, LLVM and Intel all have.
#[derive(Clone, Copy)]
pub struct OpenMp {
    parallel: Parallel,
    thread_number: ThreadNumber,
}

/// What each thread of a parallel region gets.
struct Region<'a> {
    thread_number: ThreadNumber,
    workers: usize,
    work: &'a Work<'a>,
}

impl OpenMp {
    /// # Safety
    /// These must be the addresses of `GOMP_parallel` and `omp_get_thread_num`, in a runtime that
    /// is never unloaded.
    pub unsafe fn new(parallel: NonZeroUsize, thread_number: NonZeroUsize) -> Self {
        // SAFETY: the caller vouches for both.
        unsafe {
            Self {
                parallel: transmute::<NonZeroUsize, Parallel>(parallel),
                thread_number: transmute::<NonZeroUsize, ThreadNumber>(thread_number),
            }
        }
    }

    /// Does what [`Executor::broadcast`](super::Executor::broadcast) must, in a team of `size`.
    ///
    /// That should be the size of the host's own teams even if few workers are wanted, since GNU's
    /// runtime ends the threads that a smaller team leaves out, and has to start them again.
    pub fn broadcast(&self, size: usize, workers: usize, work: &Work) {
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
        // SAFETY: `enter` matches the data, and does not unwind.
        unsafe { (self.parallel)(enter, (&raw mut region).cast(), size as c_uint, 0) }
    }
}
