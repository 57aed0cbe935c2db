//! JSON from strangers, parsed only if it is within the limits.

use super::limits::{self, Json};
use indexmap::IndexMap;
use moe_core::host::{open_file, reserve};
use moe_core::{Error, Result};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use std::borrow::Cow;
use std::io::Read;
use std::path::Path;

/// The objects of a `quantization_config` in which the first member that matches a module wins.
const ORDERED: [&str; 3] = ["dynamic", "extra_config", "layer_quant_config"];

/// Reads a config. Objects whose order matters become lists of `[value, key]`.
///
/// serde_json's feature `preserve_order` cannot serve: it would change how every program that uses
/// this crate writes its own JSON.
pub fn read_config(path: &Path) -> Result<Value> {
    let text = quote_non_finite(&read(path, limits::CONFIG)?);
    let mut config: Value = parse(path, &text, limits::CONFIG)?;
    for key in ORDERED {
        let nested = ["text_config", "quantization_config", key];
        for place in [&nested[..], &nested[1..]] {
            let pointer = format!("/{}", place.join("/"));
            if let Some(object) = config.pointer_mut(&pointer).filter(|it| it.is_object()) {
                let keys = keys_at(&text, place).map_err(|cause| invalid(path, cause))?;
                let pair = |key: String| Value::from([object[&key].take(), key.into()]);
                *object = keys.into_iter().map(pair).collect();
            }
        }
    }
    Ok(config)
}

/// The keys, in the file's order, of the object that `path` leads to.
fn keys_at(text: &[u8], path: &[&str]) -> serde_json::Result<Vec<String>> {
    let members: IndexMap<String, &RawValue> = serde_json::from_slice(text)?;
    match path {
        [] => Ok(members.into_keys().collect()),
        [first, rest @ ..] => keys_at(members[*first].get().as_bytes(), rest),
    }
}

/// The bytes of a file.
pub(super) fn read(path: &Path, limit: Json) -> Result<Vec<u8>> {
    let mut file = open_file(path)?;
    let size = file
        .metadata()
        .map_err(|cause| Error::io(path, cause))?
        .len();
    check_size(path, size, limit)?;
    let mut bytes = Vec::new();
    reserve(&mut bytes, size as usize, path.display())?;
    file.read_to_end(&mut bytes)
        .map_err(|cause| Error::io(path, cause))?;
    if bytes.starts_with(b"version https://git-lfs") {
        let error = Error::invalid("this is a Git LFS pointer; run `git lfs pull`");
        return Err(error.about(path.display()));
    }
    // Editors on Windows start a file with a byte order mark, which JSON does not allow.
    if bytes.starts_with("\u{feff}".as_bytes()) {
        bytes.drain(.."\u{feff}".len());
    }
    Ok(bytes)
}

/// The `text` of a header or an index, with only the start of any very long string. Such a string is either
/// metadata that nobody reads, or a fault.
///
/// serde quotes a string of the wrong type in full, at up to six bytes for each of its own, and has no limit
/// for that.
pub(super) fn without_long_strings(text: &[u8]) -> Cow<'_, [u8]> {
    const LONGEST: usize = 64 << 10;
    const KEPT: usize = 256;
    let mut shortened = Vec::new();
    let (mut copied, mut opened, mut at) = (0, None, 0);
    while let Some(&byte) = text.get(at) {
        // An escape takes the next byte with it, which may be a quote.
        at += 1 + usize::from(byte == b'\\');
        match (byte, opened) {
            (b'"', None) => opened = Some(at),
            (b'"', Some(start)) => {
                opened = None;
                if at - start > LONGEST {
                    // The cut falls neither in an escape nor in a character.
                    let is_plain = |byte: &&u8| byte.is_ascii() && **byte != b'\\';
                    let kept = text[start..][..KEPT].iter().take_while(is_plain).count();
                    shortened.extend_from_slice(&text[copied..start + kept]);
                    shortened.extend_from_slice(b"...");
                    copied = at - 1;
                }
            }
            _ => {}
        }
    }
    if copied == 0 {
        return text.into();
    }
    shortened.extend_from_slice(&text[copied..]);
    shortened.into()
}

/// Parses the `text` of the file at `path`.
pub(super) fn parse<'a, T: Deserialize<'a>>(path: &Path, text: &'a [u8], limit: Json) -> Result<T> {
    check_size(path, text.len() as u64, limit)?;
    // serde_json has no limit on memory, and a parsed value can take a hundred times its text.
    let values = text.iter().filter(|byte| b",{[".contains(byte)).count();
    if values > limit.values {
        let expected = format!("at most {} values", limit.values);
        return Err(Error::mismatch(path.display(), expected, values));
    }
    let not_text = |cause| Error::mismatch(path.display(), "JSON in UTF-8", cause);
    serde_json::from_str(str::from_utf8(text).map_err(not_text)?).map_err(|it| invalid(path, it))
}

fn invalid(path: &Path, cause: serde_json::Error) -> Error {
    Error::invalid(format_args!("{}: invalid JSON: {cause}", path.display()))
}

fn check_size(path: &Path, size: u64, limit: Json) -> Result<()> {
    if size > limit.bytes {
        let expected = format!("at most {} bytes", limit.bytes);
        return Err(Error::mismatch(path.display(), expected, size));
    }
    Ok(())
}

/// Python writes three numbers that JSON lacks. As strings they do no harm in a key that is not
/// read, and are refused in one that is.
///
/// A lenient parser cannot serve: serde_json's `Value` would hold them as `null`, which means a
/// default.
fn quote_non_finite(mut text: &[u8]) -> Vec<u8> {
    const NUMBERS: [&[u8]; 3] = [b"NaN", b"Infinity", b"-Infinity"];
    let mut quoted = Vec::with_capacity(text.len());
    let mut in_string = false;
    while let Some(&byte) = text.first() {
        let length;
        if !in_string && let Some(number) = NUMBERS.iter().find(|number| text.starts_with(number)) {
            length = number.len();
            quoted.extend([b"\"", *number, b"\""].concat());
        } else {
            // An escape takes the next byte with it, which may be a quote.
            length = if byte == b'\\' { text.len().min(2) } else { 1 };
            in_string ^= byte == b'"';
            quoted.extend_from_slice(&text[..length]);
        }
        text = &text[length..];
    }
    quoted
}
