//! JSON from strangers, parsed only if it is within the limits.

use super::open_file;
use crate::limits::{Json, STRING_BYTES};
use crate::{Error, Result};
use serde::de::DeserializeOwned;
use std::io::Read;
use std::path::Path;

/// Parses a file of text.
pub(super) fn read<T: DeserializeOwned>(path: &Path, limit: Json) -> Result<T> {
    let (mut file, mut bytes) = (open_file(path)?, Vec::new());
    let size = file.metadata().map_err(|cause| Error::io(path, cause))?.len();
    if size > limit.bytes {
        return Err(Error::mismatch(path.display(), format_args!("at most {} bytes", limit.bytes), size));
    }
    file.read_to_end(&mut bytes).map_err(|cause| Error::io(path, cause))?;
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(Error::invalid("this is a Git LFS pointer; run `git lfs pull`").about(path.display()));
    }
    parse(encoding_rs::UTF_8.decode(&bytes).0.as_bytes(), limit).map_err(|error| error.about(path.display()))
}

pub(super) fn parse<T: DeserializeOwned>(text: &[u8], limit: Json) -> Result<T> {
    let (values, longest) = measure(text);
    if values > limit.values {
        return Err(Error::mismatch("JSON", format_args!("at most {} values", limit.values), values));
    } else if longest > STRING_BYTES {
        return Err(Error::mismatch("JSON", format_args!("strings of at most {STRING_BYTES} bytes"), longest));
    }
    serde_json::from_slice(text).map_err(|cause| Error::invalid(format_args!("invalid JSON: {cause}")))
}

/// The number of values, an empty object or array counting as one, and the bytes of the longest string.
fn measure(text: &[u8]) -> (usize, usize) {
    let (mut values, mut longest, mut bytes) = (0, 0, text.iter());
    while let Some(byte) = bytes.next() {
        if matches!(byte, b',' | b'{' | b'[') {
            values += 1;
        } else if *byte == b'"' {
            let before = bytes.len();
            while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
                bytes.next();
            }
            longest = longest.max((before - bytes.len()).saturating_sub(1));
        }
    }
    (values, longest)
}
