//! Checks of a call's arguments, which all layers share.

use crate::base::{Error, Result};

/// The number of tokens of `width` in hidden states and an output of these lengths.
pub fn tokens_in(width: usize, hidden: usize, output: usize) -> Result<usize> {
    if !hidden.is_multiple_of(width) {
        let expected = format!("a multiple of {width} values");
        return Err(Error::mismatch("hidden states", expected, hidden));
    }
    require_count("output", hidden, output)?;
    Ok(hidden / width)
}

/// Refuses a slice that has not the `expected` number of values.
pub fn require_count(what: &str, expected: usize, found: usize) -> Result<()> {
    if found != expected {
        return Err(Error::mismatch(
            what,
            format_args!("{expected} values"),
            found,
        ));
    }
    Ok(())
}

/// Refuses an id that is neither -1 nor that of one of so many `experts`.
pub fn require_ids(ids: &[i32], experts: usize) -> Result<()> {
    match ids.iter().find(|id| !(-1..experts as i32).contains(id)) {
        Some(id) => Err(Error::mismatch(
            "expert ids",
            format_args!("-1 to {}", experts as i32 - 1),
            id,
        )),
        None => Ok(()),
    }
}
