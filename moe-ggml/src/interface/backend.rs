//! A backend, of which llama.cpp makes one for each context. It calls each from one thread at a time.

use super::buffer::has_lost_data;
use super::{NAME, guarded};
use crate::compute::Runner;
use crate::host::Graph;
use crate::host::abi::{self, Backend, Device};
use crate::plugin::Plugin;
use moe_kernels::{Error, ErrorKind};
use std::ffi::{c_char, c_int, c_void};

pub fn new(plugin: &'static Plugin, device: &'static Device) -> *mut Backend {
    Box::into_raw(Box::new(Backend {
        guid: b"moe-kernels ggml",
        get_name: name,
        free,
        async_copies_and_plans: [0; 10],
        graph_compute,
        events_and_optimizing: [0; 3],
        device,
        context: Box::into_raw(Box::new(Runner::new(plugin))).cast(),
    }))
}

/// # Safety
/// `backend` must come from [`new`], and no other call may be using it.
unsafe fn runner<'a>(backend: *mut Backend) -> &'a mut Runner {
    // SAFETY: the caller vouches for that.
    unsafe { &mut *(*backend).context.cast() }
}

extern "C" fn name(_: *mut Backend) -> *const c_char {
    NAME.as_ptr()
}

unsafe extern "C" fn free(backend: *mut Backend) {
    guarded(|| {
        // SAFETY: `new` made both boxes, and ggml frees a backend once.
        drop(unsafe { Box::from_raw(Box::from_raw(backend).context.cast::<Runner>()) });
        Ok(())
    });
}

/// llama.cpp calls this before each graph, with `-t` or `-tb`.
pub unsafe extern "C" fn set_threads(backend: *mut Backend, count: c_int) {
    // SAFETY: ggml passes one of our backends.
    let runner = unsafe { runner(backend) };
    runner.thread_count = usize::try_from(count).ok().filter(|&count| count > 0);
}

unsafe extern "C" fn graph_compute(backend: *mut Backend, graph: *mut c_void) -> c_int {
    let run = || {
        if has_lost_data() {
            let message = "an earlier copy of a tensor failed";
            return Err(Error::new(ErrorKind::Internal, message));
        }
        // SAFETY: ggml passes one of our backends, and a graph that is allocated in buffers which we
        // support. It waits for us, so nothing else writes them.
        unsafe { runner(backend).run(&Graph::new(&Plugin::get().host, graph)) }
    };
    guarded(run).map_or(abi::FAILED, |()| abi::SUCCESS)
}
