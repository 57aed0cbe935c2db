//! Errors, as a code and a message.

use moe_kernels::{Error, ErrorKind, Result};
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// The outcome of a call.
#[repr(C)]
pub enum MoeStatus {
    Ok = 0,
    /// An argument, tensor or file holds something that it must not.
    Invalid = 1,
    /// The input is well formed, but this build or this CPU cannot run it.
    Unsupported = 2,
    /// A file could not be read or written.
    Io = 3,
    OutOfMemory = 4,
    /// A fault in this library. Its objects remain usable.
    Internal = 5,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The cause of this thread's last failure, in one line. It lasts until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn moe_last_error() -> *const c_char {
    let message = LAST_ERROR.try_with(|message| message.borrow().as_ptr());
    message.unwrap_or(c"".as_ptr())
}

/// The version of this library, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn moe_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Runs the body of a function, and turns its error or panic into a status.
pub fn status_of(body: impl FnOnce() -> Result<()>) -> MoeStatus {
    let panicked = |_| Err(Error::new(ErrorKind::Internal, "a panic, shown on stderr"));
    let Err(error) = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked) else {
        return MoeStatus::Ok;
    };
    // Messages have their control characters escaped, so they hold no zero.
    let message = CString::new(error.to_string()).unwrap_or_default();
    // A thread that is ending has nowhere to keep it.
    let _ = LAST_ERROR.try_with(|last| last.replace(message));
    match error.kind() {
        ErrorKind::Invalid => MoeStatus::Invalid,
        ErrorKind::Unsupported => MoeStatus::Unsupported,
        ErrorKind::Io => MoeStatus::Io,
        ErrorKind::OutOfMemory => MoeStatus::OutOfMemory,
        _ => MoeStatus::Internal,
    }
}
