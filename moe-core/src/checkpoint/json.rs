//! JSON from strangers, parsed only if it is within the limits.

use super::open_file;
use crate::limits::{Json, STRING_BYTES};
use crate::{Error, Result};
use encoding_rs::CoderResult;
use serde::Deserialize;
use std::fmt::Display;
use std::io::Read;
use std::path::Path;

/// The text of a file, in UTF-8.
pub(super) fn read(path: &Path, limit: Json) -> Result<Vec<u8>> {
    let (mut file, mut bytes) = (open_file(path)?, Vec::new());
    let size = file
        .metadata()
        .map_err(|cause| Error::io(path, cause))?
        .len();
    let too_long = |found: &dyn Display| {
        Error::mismatch(
            path.display(),
            format_args!("at most {} bytes", limit.bytes),
            found,
        )
    };
    if size > limit.bytes {
        return Err(too_long(&size));
    }
    file.read_to_end(&mut bytes)
        .map_err(|cause| Error::io(path, cause))?;
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(
            Error::invalid("this is a Git LFS pointer; run `git lfs pull`").about(path.display()),
        );
    }
    // A byte that is not text becomes three, and the decoder wants room for one more character.
    let room = (3 * size).min(limit.bytes) as usize + 4;
    let mut text = Vec::new();
    crate::memory::reserve(&mut text, room, path.display())?;
    text.resize(room, 0);
    let (outcome, _, written, _) = encoding_rs::UTF_8
        .new_decoder()
        .decode_to_utf8(&bytes, &mut text, true);
    text.truncate(written);
    match outcome {
        CoderResult::InputEmpty => Ok(text),
        CoderResult::OutputFull => Err(too_long(&"more when read as UTF-8")),
    }
}

/// Parses the `text` of the file at `path`.
pub(super) fn parse<'a, T: Deserialize<'a>>(path: &Path, text: &'a [u8], limit: Json) -> Result<T> {
    check(text, limit).map_err(|error| error.about(path.display()))?;
    serde_json::from_slice(text)
        .map_err(|cause| Error::invalid(format_args!("{}: invalid JSON: {cause}", path.display())))
}

/// An empty object or array counts as holding one value.
fn check(text: &[u8], limit: Json) -> Result<()> {
    let mut values = 0;
    for token in tokens(text) {
        values += usize::from(matches!(token, b"," | b"{" | b"["));
        if values > limit.values {
            return Err(Error::mismatch(
                "JSON",
                format_args!("at most {} values", limit.values),
                "more",
            ));
        } else if token.len() > STRING_BYTES {
            return Err(Error::mismatch(
                "JSON",
                format_args!("strings of at most {STRING_BYTES} bytes"),
                token.len(),
            ));
        }
    }
    Ok(())
}

/// Python writes three numbers that JSON lacks. As strings they do no harm in a key that is not read, and are refused
/// in one that is.
pub(super) fn quote_non_finite(text: &[u8]) -> Vec<u8> {
    let mut quoted = Vec::with_capacity(text.len());
    for token in tokens(text) {
        match token {
            b"NaN" | b"Infinity" | b"-Infinity" => quoted.extend([b"\"", token, b"\""].concat()),
            _ => quoted.extend_from_slice(token),
        }
    }
    quoted
}

/// Cuts any bytes into quoted strings, words and single bytes.
fn tokens(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let mut rest = text.iter();
        let length = if *rest.next()? == b'"' {
            while rest.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
                rest.next();
            }
            text.len() - rest.len()
        } else {
            text.iter()
                .take_while(|&&byte| byte.is_ascii_alphabetic() || byte == b'-')
                .count()
                .max(1)
        };
        text.split_off(..length)
    })
}
