//! Panics as errors.

use crate::base::{Error, ErrorKind, Result};
use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Turns a panic in `body` into an error. It never unwinds itself.
pub fn catch_panic(body: impl FnOnce()) -> Result<()> {
    catch_unwind(AssertUnwindSafe(body)).map_err(|payload| {
        let message = format!("a worker panicked: {}", message_of(payload));
        Error::new(ErrorKind::Internal, message)
    })
}

fn message_of(payload: Box<dyn Any + Send>) -> String {
    let payload = match payload.downcast::<String>() {
        Ok(message) => return *message,
        Err(other) => other,
    };
    match payload.downcast::<&str>() {
        Ok(message) => message.to_string(),
        Err(other) => {
            // Dropping a value of an unknown type could panic again, where nothing would catch it.
            std::mem::forget(other);
            "no message".into()
        }
    }
}
