//! The two ways in: ggml loads us as if we were a backend, or we are preloaded.

use super::{device, guarded, trial};
use crate::host::abi::{self, Registry};
use crate::host::{Host, Library};
use crate::plugin::Plugin;
use crate::report;
use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

/// Zero declines.
#[unsafe(no_mangle)]
extern "C" fn ggml_backend_score() -> c_int {
    registry().is_some().into()
}

#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> Option<&'static Registry> {
    registry()
}

/// ggml wants an entry for its registry. Ours has no device, so there is nothing for `--device`, `--fit` or
/// Ollama to count.
///
/// Other backends export the two names above as well, so a call by either might reach theirs.
fn registry() -> Option<&'static Registry> {
    static REGISTRY: OnceLock<Registry> = OnceLock::new();
    extern "C" fn name(_: *mut Registry) -> *const c_char {
        c"MOE".as_ptr()
    }
    extern "C" fn device_count(_: *mut Registry) -> usize {
        0
    }
    let new = || Registry {
        // SAFETY: the registry lasts, and the number is its first field.
        api_version: unsafe { (*Host::get().cpu_registry()).api_version },
        get_name: Some(name),
        get_device_count: Some(device_count),
        get_device: 0,
        get_proc_address: None,
        context_and_room: [0; 8],
    };
    start().then(|| REGISTRY.get_or_init(new))
}

/// On the first call, checks the host and stands in front of its CPU backend, or says why not.
fn start() -> bool {
    static HAS_STARTED: OnceLock<bool> = OnceLock::new();
    let first_start = || {
        report::tell_launcher();
        let started = Plugin::create().and_then(|()| trial::run());
        match &started {
            Ok(()) => device::attach(),
            Err(why) => report::say(format_args!("declined, so the host runs as stock: {why}")),
        }
        Ok(started.is_ok())
    };
    *HAS_STARTED.get_or_init(|| guarded(first_start).unwrap_or(false))
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = start_if_linked;

/// A llama.cpp whose backends are linked in mostly ignores `GGML_BACKEND_PATH`, so we go to it.
///
/// Under `LD_PRELOAD` this runs in every program that is started, and does nothing in most.
extern "C" fn start_if_linked() {
    if guarded(|| Ok(has_linked_cpu_backend())) == Some(true) {
        start();
    }
}

/// A host without one loads its backends, ours included, but only if it has none yet.
fn has_linked_cpu_backend() -> bool {
    type ByType = unsafe extern "C" fn(c_int) -> *const c_void;
    // SAFETY: the function has had this type, and the CPU this number, in every version of ggml that exports it.
    unsafe {
        let by_type = Library::global().function::<ByType>("ggml_backend_dev_by_type");
        by_type.is_ok_and(|by_type| !by_type(abi::CPU).is_null())
    }
}
