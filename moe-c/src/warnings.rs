//! Whatever costs speed is reported to the host.

use log::{LevelFilter, Log, Metadata, Record};
use moe_kernels::host::Escaped;
use std::ffi::{CString, c_char, c_void};
use std::sync::{Mutex, PoisonError};

/// Takes one line, which lasts until it returns. It may be called on any thread, and must not call
/// this library.
pub type MoeWarningHandler = Option<unsafe extern "C" fn(user: *mut c_void, line: *const c_char)>;

/// The handler, and the address of its user data.
struct Warnings(Mutex<(MoeWarningHandler, usize)>);

static WARNINGS: Warnings = Warnings(Mutex::new((None, 0)));

/// Sends `handler` the warnings about whatever costs speed. With NULL, as at first, they are dropped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moe_set_warning_handler(handler: MoeWarningHandler, user: *mut c_void) {
    let mut current = WARNINGS.0.lock().unwrap_or_else(PoisonError::into_inner);
    *current = (handler, user.expose_provenance());
    if log::set_logger(&WARNINGS).is_ok() {
        log::set_max_level(LevelFilter::Warn);
    }
}

impl Log for Warnings {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        // The lock is held throughout, so a handler that has been replaced is no longer running.
        let current = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (Some(handler), user) = *current else {
            return;
        };
        let line = Escaped(&record.args().to_string()).to_string();
        let line = CString::new(line).unwrap_or_default();
        // SAFETY: the host gave us the function for this.
        unsafe { handler(std::ptr::with_exposed_provenance_mut(user), line.as_ptr()) }
    }

    fn flush(&self) {}
}
