//! Warnings and errors as the command prints them.

use log::{LevelFilter, Log, Metadata, Record};
use moe_kernels::host::Escaped;

/// From now on, the warnings of this workspace's crates go to stderr.
pub fn print_warnings() {
    log::set_logger(&Stderr).expect("the command sets no other logger");
    log::set_max_level(LevelFilter::Warn);
}

struct Stderr;

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("moe")
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            eprintln!("warning: {}", Escaped(&record.args().to_string()));
        }
    }

    fn flush(&self) {}
}

/// An error with its causes.
pub fn one_line(error: &anyhow::Error) -> String {
    let mut messages = Vec::new();
    for cause in error.chain() {
        messages.push(cause.to_string());
        // The library's messages include their own causes.
        if cause.is::<moe_kernels::Error>() {
            break;
        }
    }
    Escaped(&messages.join(": ")).to_string()
}
