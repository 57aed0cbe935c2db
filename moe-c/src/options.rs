//! The options that every kind of layer takes.

use crate::arguments::{optional_path, optional_text};
use crate::threads::MoeThreads;
use moe_kernels::{Options, Result};
use std::ffi::c_char;

/// How a layer is loaded and run. Each pointer may be NULL.
#[repr(C)]
pub struct MoeOptions {
    /// "accurate", which is the default, or "fast".
    pub precision: *const c_char,
    /// "amx", "avx512", "avx2" or "portable". The default is the best that the CPU has.
    pub isa: *const c_char,
    /// The default is one pool for the process, with a thread for each core.
    pub threads: *const MoeThreads,
    /// Parts that each expert is cut into. The default is one for each NUMA node.
    pub parts: usize,
    /// A folder that keeps packed weights from one run to the next.
    pub cache: *const c_char,
    /// Bytes that a call's buffers may take. The default is 240 MiB.
    pub scratch_budget: usize,
}

/// # Safety
/// Each pointer must be null or what its field says.
pub unsafe fn options_from(given: Option<&MoeOptions>) -> Result<Options> {
    let mut options = Options::new();
    let Some(given) = given else {
        return Ok(options);
    };
    // SAFETY: the caller vouches for them.
    unsafe {
        if let Some(name) = optional_text("precision", given.precision)? {
            options = options.precision(name.parse()?);
        }
        if let Some(name) = optional_text("isa", given.isa)? {
            options = options.isa(name.parse()?);
        }
        if let Some(MoeThreads(threads)) = given.threads.as_ref() {
            options = options.threads(threads.clone());
        }
        if let Some(folder) = optional_path(given.cache) {
            options = options.cache(folder);
        }
    }
    if given.parts != 0 {
        options = options.parts(given.parts);
    }
    if given.scratch_budget != 0 {
        options = options.scratch_budget(given.scratch_budget);
    }
    Ok(options)
}
