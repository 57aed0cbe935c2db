//! The functions that ggml calls. Each hands over to safe code, and none lets a panic out.
#![allow(unsafe_code)]

mod backend;
mod buffer;
mod device;
mod entry;

pub use buffer::BUFFER_TYPE;

use crate::report;
use moe_kernels::Result;
use std::ffi::{CStr, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Of the backend, its device and its buffers.
const NAME: &CStr = c"MOE";

extern "C" fn name<T>(_: *const T) -> *const c_char {
    NAME.as_ptr()
}

/// Runs `body`. If that fails or panics, the cause goes to stderr and there is no result.
fn guarded<T>(body: impl FnOnce() -> Result<T>) -> Option<T> {
    let say = |error: &_| report::say(format_args!("error: {error}"));
    // Rust's own hook has printed a panic.
    catch_unwind(AssertUnwindSafe(|| body().inspect_err(say).ok())).unwrap_or(None)
}
