//! Native work as Python expects it: without the GIL, open to Ctrl-C, and with its warnings.

use crate::array::Array;
use crate::errors::Raise;
use log::{LevelFilter, Log, Metadata, Record};
use moe_kernels::Error;
use moe_kernels::host::interruptible;
use pyo3::exceptions::{PyRuntimeError, PyRuntimeWarning};
use pyo3::prelude::*;
use std::cell::{Cell, RefCell};
use std::ffi::CString;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

thread_local! {
    /// The tensors that this thread's calls in progress have borrowed.
    static BORROWED: RefCell<Vec<TensorAddress>> = const { RefCell::new(Vec::new()) };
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

/// Where the memory of one of PyTorch's tensors was as it was borrowed.
pub struct TensorAddress {
    tensor: Py<PyAny>,
    name: Arc<str>,
    address: usize,
}

impl TensorAddress {
    /// `None` if nothing can take the memory away while the array lasts.
    pub fn of(py: Python, array: &Array) -> Option<Self> {
        let addresses = Some(array.addresses()).filter(|it| !it.is_empty())?;
        Some(Self {
            tensor: array.of_torch.as_ref()?.clone_ref(py),
            name: array.name.clone(),
            address: addresses.start,
        })
    }

    fn require_kept(&self, py: Python) -> PyResult<()> {
        let now = self.tensor.bind(py).call_method0("data_ptr");
        match now.and_then(|it| it.extract::<usize>()) {
            Ok(address) if address == self.address => Ok(()),
            _ => Err(PyRuntimeError::new_err(format!(
                "{}: its memory was replaced during the call",
                self.name
            ))),
        }
    }
}

/// As [`detached`], for `work` that uses the memory at these `places`.
pub fn detached_on<T: Send>(
    py: Python,
    places: impl Iterator<Item = TensorAddress>,
    work: impl FnOnce() -> Result<T, Error> + Send,
) -> PyResult<T> {
    struct Return(usize);

    impl Drop for Return {
        fn drop(&mut self) {
            BORROWED.with_borrow_mut(|all| all.truncate(self.0));
        }
    }

    let _returned = Return(BORROWED.with_borrow(Vec::len));
    BORROWED.with_borrow_mut(|all| all.extend(places));
    detached(py, work)
}

/// Lets Python run its signal handlers, and show the warnings so far.
fn has_python_raised() -> bool {
    let outcome = Python::try_attach(|py| {
        issue_warnings(py)?;
        py.check_signals()?;
        // The work must not go on if that code has freed one of its tensors.
        BORROWED.with_borrow(|all| all.iter().try_for_each(|place| place.require_kept(py)))
    });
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
    // This fails only if the module is loaded again, and then the logger is this one.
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
