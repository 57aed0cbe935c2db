//! The functions that ggml calls. Each hands over to safe code, and none lets a panic out.
//!
//! ggml's devices, backends and buffers are structs of function pointers. We put ours in some of their
//! slots, and each of ours goes on to the function that it replaced.
#![allow(unsafe_code)]

mod backend;
mod buffer;
mod device;
mod entry;
mod gpu;
mod trial;

use crate::compute::Layers;
use crate::report;
use crate::tally::Tally;
use moe_core::Result;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{LazyLock, Mutex};

static LAYERS: LazyLock<Layers> = LazyLock::new(|| Layers::new(buffer::watch_buffer_of));
static TALLY: LazyLock<Mutex<Tally>> = LazyLock::new(Mutex::default);

/// Runs `body`. If that fails or panics, the cause goes to stderr and there is no result.
fn guarded<T>(body: impl FnOnce() -> Result<T>) -> Option<T> {
    let say = |error: &_| report::say(format_args!("error: {error}"));
    // Rust's own hook has printed a panic.
    catch_unwind(AssertUnwindSafe(|| body().inspect_err(say).ok())).unwrap_or(None)
}
