//! What the library logs, for each test apart. Loads and calls log on the thread that makes them.

use std::cell::RefCell;

thread_local! {
    static LOGGED: RefCell<Vec<String>> = RefCell::default();
}

struct Collector;

impl log::Log for Collector {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        LOGGED.with_borrow_mut(|logged| logged.push(record.args().to_string()));
    }

    fn flush(&self) {}
}

/// The result of `body`, and the warnings that it gave.
pub fn of<R>(body: impl FnOnce() -> R) -> (R, Vec<String>) {
    let _ = log::set_logger(&Collector);
    log::set_max_level(log::LevelFilter::Warn);
    LOGGED.take();
    (body(), LOGGED.take())
}

/// Whether this thread has given a warning within [`of`].
pub fn any() -> bool {
    LOGGED.with_borrow(|logged| !logged.is_empty())
}
