//! The two ways in: ggml loads us, or we are preloaded and register ourselves.

use super::device::REGISTRY;
use super::guarded;
use crate::host::Library;
use crate::host::abi::{self, Registry};
use crate::plugin::Plugin;
use std::ffi::{c_int, c_void};

/// Zero declines.
#[unsafe(no_mangle)]
extern "C" fn ggml_backend_score() -> c_int {
    registry().is_some().into()
}

#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> Option<&'static Registry> {
    registry()
}

/// Other backends export the two names above as well, so a call by either might reach theirs.
fn registry() -> Option<&'static Registry> {
    guarded(|| Ok(Plugin::start()))?.map(|_| &REGISTRY)
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = register;

/// A llama.cpp whose backends are linked in mostly ignores `GGML_BACKEND_PATH`, so we go to it.
///
/// Under `LD_PRELOAD` this runs in every program that is started, and does nothing in most.
extern "C" fn register() {
    guarded(|| {
        if has_linked_cpu_backend()
            && let Some(plugin) = Plugin::start()
        {
            // SAFETY: the host's ABI has been checked, and it ignores a registry that it has.
            unsafe { (plugin.host.functions.backend_register)(&REGISTRY) }
        }
        Ok(())
    });
}

/// A host without one loads its backends, ours included, but only if it has none yet.
fn has_linked_cpu_backend() -> bool {
    type ByType = unsafe extern "C" fn(c_int) -> *const c_void;
    // SAFETY: it has had this type, and the CPU this number, for as long as ggml has had it.
    unsafe {
        let by_type = Library::global().function::<ByType>("ggml_backend_dev_by_type");
        by_type.is_ok_and(|by_type| !by_type(abi::CPU).is_null())
    }
}
