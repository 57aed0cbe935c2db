//! The one error type of every crate in the workspace.

use super::Escaped;
use std::fmt::Display;
use std::io;
use std::ops::Deref;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::Path;
use std::sync::Arc;

/// Bytes that are kept at each end of an overlong message.
const KEPT_BYTES: usize = 600;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, tensor or file holds something that it must not.
    Invalid,
    /// The input is well formed, but this build or this CPU cannot run it.
    Unsupported,
    /// A file could not be read or written.
    Io,
    /// The memory needed is not available.
    OutOfMemory,
    /// A worker panicked. The layer and its threads remain usable.
    Internal,
}

/// A failure, with a one-line message that names its cause. Where the system refused something, its
/// [`io::Error`] is the [`source`](std::error::Error::source).
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    // thiserror follows `Deref` down to the `io::Error`, which nothing ever changes.
    #[source]
    cause: Option<SystemError>,
}

#[derive(Clone, Debug)]
struct SystemError(Arc<io::Error>);

impl UnwindSafe for SystemError {}
impl RefUnwindSafe for SystemError {}

impl Deref for SystemError {
    type Target = io::Error;

    fn deref(&self) -> &io::Error {
        &self.0
    }
}

impl Error {
    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// An error of any kind. Messages quote names from untrusted files, so each is shortened and escaped here.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        let mut message = message.to_string();
        if message.len() > 3 * KEPT_BYTES {
            let middle = message.floor_char_boundary(KEPT_BYTES)
                ..message.ceil_char_boundary(message.len() - KEPT_BYTES);
            message.replace_range(middle, " ... ");
        }
        Self {
            kind,
            message: Escaped(&message).to_string(),
            cause: None,
        }
    }

    /// An error of kind [`ErrorKind::Invalid`].
    pub fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// An error of kind [`ErrorKind::Unsupported`].
    pub fn unsupported(message: impl Display) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// An invalid value, as "`what`: expected `expected`, found `found`".
    pub fn mismatch(what: impl Display, expected: impl Display, found: impl Display) -> Self {
        Self::invalid(format_args!("{what}: expected {expected}, found {found}"))
    }

    /// A file that cannot be used, for a reason of our own.
    pub fn file(path: &Path, why: impl Display) -> Self {
        Self::new(ErrorKind::Io, format_args!("{}: {why}", path.display()))
    }

    /// A file that the system would not read or write.
    pub fn io(path: &Path, cause: io::Error) -> Self {
        Self::file(path, &cause).caused_by(cause)
    }

    pub(crate) fn caused_by(self, cause: io::Error) -> Self {
        Self {
            cause: Some(SystemError(Arc::new(cause))),
            ..self
        }
    }

    /// Puts the name of the file or tensor concerned before the message.
    pub fn about(self, subject: impl Display) -> Self {
        Self {
            cause: self.cause,
            ..Self::new(self.kind, format_args!("{subject}: {}", self.message))
        }
    }
}

/// The message names no file, so the caller adds one with [`Error::about`].
impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        Self::new(ErrorKind::Io, &cause).caused_by(cause)
    }
}

/// Finds `name`, in any letter case, among `choices`; the error lists them.
pub fn choose<T: Copy>(what: &str, name: &str, choices: &[(&str, T)]) -> Result<T> {
    let is_named = |(known, _): &&(&str, T)| known.eq_ignore_ascii_case(name);
    if let Some(&(_, value)) = choices.iter().find(is_named) {
        return Ok(value);
    }
    let names: Vec<_> = choices.iter().map(|(known, _)| *known).collect();
    let names = names.join(", ");
    Err(Error::invalid(format_args!(
        "unknown {what} `{name}`; valid names: {names}"
    )))
}

/// Refuses a count outside `1..=limit`.
pub fn within(what: impl Display, count: usize, limit: usize) -> Result<usize> {
    if !(1..=limit).contains(&count) {
        return Err(Error::mismatch(what, format_args!("1 to {limit}"), count));
    }
    Ok(count)
}
