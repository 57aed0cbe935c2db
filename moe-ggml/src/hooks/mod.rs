//! The functions that ggml calls. Each hands over to safe code, and none lets a panic out.
//!
//! ggml's devices, backends and buffers are structs of function pointers. We put ours in some of the CPU's
//! slots, and each of ours goes on to the function that it replaced.
#![allow(unsafe_code)]

mod backend;
mod buffer;
mod device;
mod entry;
mod trial;

pub use buffer::watch_buffer_of;

use crate::report;
use moe_core::Result;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `body`. If that fails or panics, the cause goes to stderr and there is no result.
fn guarded<T>(body: impl FnOnce() -> Result<T>) -> Option<T> {
    let say = |error: &_| report::say(format_args!("error: {error}"));
    // Rust's own hook has printed a panic.
    catch_unwind(AssertUnwindSafe(|| body().inspect_err(say).ok())).unwrap_or(None)
}
