//! Native work as Python expects it: without the GIL, open to Ctrl-C, and with its warnings.

use crate::Raise;
use log::{LevelFilter, Log, Metadata, Record};
use moe_kernels::internal::interruptible;
use moe_kernels::{Error, Workspace};
use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;
use std::cell::{Cell, RefCell};
use std::ffi::CString;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

thread_local! {
    /// All layers that a thread calls share its scratch.
    static WORKSPACE: RefCell<Workspace> = RefCell::default();
    /// What a signal handler, or a warning that is an error, has raised during this thread's work.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Warnings wait here for a thread of Python's, since the poller must never take the GIL.
static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());
static HAS_WARNINGS: AtomicBool = AtomicBool::new(false);

/// Runs `work` without the GIL.
pub fn detached<T: Send>(
    py: Python,
    work: impl FnOnce() -> Result<T, Error> + Send,
) -> PyResult<T> {
    let outcome = py.detach(|| interruptible(has_python_raised, work));
    if let Some(error) = RAISED.take() {
        return Err(error);
    }
    issue_warnings(py)?;
    outcome.raise()
}

/// Calls `work` with this thread's workspace.
pub fn with_workspace<T>(work: impl FnOnce(&mut Workspace) -> T) -> T {
    WORKSPACE.with(|own| match own.try_borrow_mut() {
        Ok(mut own) => work(&mut own),
        // A signal handler has called a layer in the middle of another call.
        Err(_) => work(&mut Workspace::new()),
    })
}

/// Lets Python run its signal handlers, and show the warnings so far.
fn has_python_raised() -> bool {
    let outcome = Python::try_attach(|py| issue_warnings(py).and_then(|()| py.check_signals()));
    let error = outcome.and_then(Result::err);
    let has_raised = error.is_some();
    RAISED.set(error);
    has_raised
}

/// Turns what the library has logged into `RuntimeWarning`s.
pub fn issue_warnings(py: Python) -> PyResult<()> {
    if !HAS_WARNINGS.load(Relaxed) {
        return Ok(());
    }
    HAS_WARNINGS.store(false, Relaxed);
    let messages = std::mem::take(&mut *WARNINGS.lock().unwrap_or_else(PoisonError::into_inner));
    for message in messages {
        PyErr::warn(
            py,
            &py.get_type::<PyRuntimeWarning>(),
            &CString::new(message)?,
            1,
        )?;
    }
    Ok(())
}

/// From now on, what the library logs is kept for [`issue_warnings`].
pub fn collect_warnings() {
    // It fails only if the module is loaded again, and then the logger is this one.
    let _ = log::set_logger(&Collector);
    log::set_max_level(LevelFilter::Warn);
}

struct Collector;

impl Log for Collector {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        let mut warnings = WARNINGS.lock().unwrap_or_else(PoisonError::into_inner);
        warnings.push(record.args().to_string());
        HAS_WARNINGS.store(true, Relaxed);
    }

    fn flush(&self) {}
}
