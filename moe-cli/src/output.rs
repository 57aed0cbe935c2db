//! What a command reports on stdout: text, or one line of JSON. All else goes to stderr.

use anyhow::Result;
use serde::Serialize;
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

/// Whoever read stdout has gone, as `head` does. That is no fault to report.
#[derive(Debug, thiserror::Error)]
#[error("stdout is closed")]
pub struct Closed;

#[derive(Clone, Copy)]
pub struct Output {
    pub is_json: bool,
}

impl Output {
    /// The text of a report ends in a newline. The names of its JSON fields are a promise.
    pub fn print(self, report: &(impl Serialize + Display)) -> Result<()> {
        match self.is_json {
            true => write(format!("{}\n", serde_json::to_string(report)?).as_bytes()),
            false => write(report.to_string().as_bytes()),
        }
    }
}

pub fn write(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(Closed.into()),
        written => Ok(written?),
    }
}
