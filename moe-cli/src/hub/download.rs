//! Fetches a file or its header, in as many pieces as it takes. A whole file is checked against its
//! size and hash.

use super::failure::{Failure, Retries};
use super::server::{Listed, Server, Span, header};
use anyhow::{Context, Result, bail, ensure};
use moe_kernels::checkpoint::has_whole_gguf_header;
use moe_kernels::host::{Escaped, Size};
use moe_kernels::progress;
use ring::digest::{Context as Digest, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

const BUFFER_BYTES: usize = 1 << 20;
/// The hub refuses to send a very large file in one answer, so no request is for more than this.
const MOST_RANGE_BYTES: u64 = 1 << 30;
/// A header's length shows only as it is read, so it is asked for in pieces that double between these
/// sizes. With its tokenizer it takes up to about 10 MiB.
const HEADER_PIECES: [u64; 2] = [64 << 10, 2 << 20];

/// In hexadecimal: the SHA-256 of a large file, or git's SHA-1 of a small one.
#[derive(PartialEq)]
pub struct Hash(String);

impl Hash {
    pub fn from_etag(etag: &str) -> Option<Self> {
        let text = etag.trim_start_matches("W/").trim_matches('"');
        let is_hash = matches!(text.len(), 40 | 64) && text.bytes().all(|c| c.is_ascii_hexdigit());
        is_hash.then(|| Self(text.to_ascii_lowercase()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The hash of the same kind of a file.
    fn of_file(&self, path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let mut digest = Digest::new(&SHA256);
        if self.0.len() == 40 {
            digest = Digest::new(&SHA1_FOR_LEGACY_USE_ONLY);
            digest.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
        }
        let mut reader = BufReader::with_capacity(BUFFER_BYTES, file);
        while let piece @ [_, ..] = reader.fill_buf()? {
            digest.update(piece);
            let count = piece.len();
            reader.consume(count);
        }
        let digest = digest.finish();
        Ok(Self(
            digest
                .as_ref()
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect(),
        ))
    }
}

/// Fails unless the file at `path` is the one that is listed.
pub fn verify(listed: &Listed, path: &Path) -> Result<()> {
    let size = path.metadata()?.len();
    if let Some(expected) = listed.size {
        ensure!(size == expected, "expected {expected} bytes, found {size}");
    }
    let found = listed.hash.of_file(path)?;
    ensure!(
        found == listed.hash,
        "expected the hash {}, found {}",
        listed.hash.0,
        found.0
    );
    Ok(())
}

/// Completes the file at `partial`. On failure, what is left there is worth resuming from.
pub fn download(server: &Server, listed: &Listed, partial: &Path) -> Result<()> {
    let size = listed
        .size
        .map_or("size unknown".into(), |size| Size(size).to_string());
    eprintln!("fetching {} ({size})", Escaped(&listed.name));
    let mut is_last_try = false;
    loop {
        complete(server, listed, partial, None)?;
        let Err(why) = verify(listed, partial) else {
            return Ok(());
        };
        fs::remove_file(partial)?;
        if is_last_try {
            bail!("the server keeps sending other contents: {why}");
        }
        log::warn!("{}: {why}; fetching it afresh", listed.name);
        is_last_try = true;
    }
}

/// Fetches the start of a GGUF file, until that holds its header or is all that there is.
pub fn download_header(server: &Server, listed: &Listed, to: &Path) -> Result<()> {
    let size = listed.size.context("the hub does not tell its size")?;
    eprintln!("fetching the header of {}", Escaped(&listed.name));
    let mut end = 0;
    loop {
        end = size.min(end + end.clamp(HEADER_PIECES[0], HEADER_PIECES[1]));
        complete(server, listed, to, Some(end))?;
        if end == size || has_whole_gguf_header(to)? {
            return Ok(());
        }
    }
}

/// Requests the rest of the file, or of its bytes before `end`, for as long as that makes headway.
fn complete(server: &Server, listed: &Listed, partial: &Path, end: Option<u64>) -> Result<()> {
    let cannot_write = || format!("cannot write {}", partial.display());
    let opened = File::options().create(true).append(true).open(partial);
    let mut file = opened.with_context(cannot_write)?;
    // Without a size, nothing tells a part from the whole.
    if listed.size.is_none() {
        file.set_len(0)?;
    }
    let mut retries = Retries::default();
    let mut furthest = file.metadata()?.len();
    while end.or(listed.size).is_none_or(|size| furthest < size) {
        let outcome = append_rest(server, listed, &mut file, end).with_context(cannot_write)?;
        let reached = file.metadata()?.len();
        if reached > furthest {
            furthest = reached;
            retries = Retries::default();
        }
        match outcome {
            Ok(()) if listed.size.is_none() => break,
            Ok(()) => {}
            Err(failure) => retries.after(failure)?,
        }
    }
    file.sync_all().with_context(cannot_write)
}

/// Makes one request. The outer error is the file's, and the inner one the server's.
fn append_rest(
    server: &Server,
    listed: &Listed,
    file: &mut File,
    end: Option<u64>,
) -> io::Result<Result<(), Failure>> {
    let mut held = file.metadata()?.len();
    let wanted = end.or(listed.size);
    let span = Span {
        start: held,
        end: wanted.map(|end| end.min(held + MOST_RANGE_BYTES)),
    };
    let response = match server.get(&listed.url, span) {
        Ok(response) => response,
        Err(failure) => return Ok(Err(failure)),
    };
    let status = response.status();
    let length = header(&response, "content-length").and_then(|it| it.parse::<u64>().ok());
    let range = header(&response, "content-range").unwrap_or("");
    let is_rest = status == 206 && range.starts_with(&format!("bytes {held}-"));
    // A server without ranges sends all again.
    let is_whole = status == 200 && length.zip(listed.size).is_none_or(|(a, b)| a == b);
    if is_whole {
        file.set_len(0)?;
        held = 0;
    } else if !is_rest {
        let kind = header(&response, "content-type").unwrap_or("unknown type");
        let size = |size: Option<u64>| size.map_or("some".into(), |size| size.to_string());
        let (expected, found) = (size(listed.size), size(length));
        return Ok(Err(Failure::Lasting(format!(
            "expected a file of {expected} bytes, but the server answered {status} with {found} \
             bytes of {kind}"
        ))));
    }

    let bar = progress::of_bytes("fetching", wanted.unwrap_or(0)).with_position(held);
    // Of a whole file, one byte too many is enough to fail the check.
    let most = wanted.map_or(u64::MAX, |size| size - held + u64::from(end.is_none()));
    let mut body = bar.wrap_read(response.into_body().into_reader().take(most));
    let mut buffer = vec![0; BUFFER_BYTES];
    let cut = |why: &dyn std::fmt::Display| {
        Failure::Passing(
            format!("{}: the download was cut short: {why}", listed.name),
            None,
        )
    };
    loop {
        match body.read(&mut buffer) {
            Ok(0) => break,
            Ok(count) => file.write_all(&buffer[..count])?,
            Err(why) => return Ok(Err(cut(&why))),
        }
    }
    let held = file.metadata()?.len();
    Ok(match if is_whole { wanted } else { span.end } {
        Some(size) if held < size => Err(cut(&format_args!("{held} of {size} bytes"))),
        _ => Ok(()),
    })
}
