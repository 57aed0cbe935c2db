//! Reads the header of one GGUF file: its keys, and what it says of each tensor.
//!
//! The crates that read GGUF keep every value, tokenizers included, and take its counts on trust.

use crate::files::limits;
use crate::files::shard::{LFS_POINTER, truncated};
use moe_core::host::open_file;
use moe_core::{Error, Result};
use serde_json::{Map, Value};
use std::fmt::Display;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

pub const MAGIC: [u8; 4] = *b"GGUF";
const MOST_DIMENSIONS: usize = 4;
/// How deep arrays may lie within arrays.
const MOST_NESTING: usize = 4;
const BUFFER_BYTES: usize = 64 << 10;
/// The kinds of value that have no fixed size.
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// What a header says of a tensor.
pub struct Listed {
    pub name: String,
    /// Outermost first.
    pub shape: Vec<usize>,
    pub type_id: u32,
    /// From the start of the data.
    pub offset: u64,
}

pub struct Header {
    /// Only short texts and short lists of numbers are kept. Another value is an object with its
    /// `length`.
    pub keys: Map<String, Value>,
    pub tensors: Vec<Listed>,
    /// The header's size, without any padding.
    pub bytes: u64,
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        let header = Input::open(path)?.header();
        header.map_err(|error| error.about(path.display()))
    }
}

/// Whether the start of a GGUF file that has been fetched so far holds all of its header. Any other
/// fault of the header is an error, which does not name the file.
pub fn has_whole_gguf_header(path: &Path) -> Result<bool> {
    let mut input = Input::open(path)?;
    match input.header() {
        Err(_) if input.has_run_out => Ok(false),
        header => header.map(|_| true),
    }
}

struct Input {
    file: BufReader<File>,
    position: u64,
    size: u64,
    /// How many more elements of lists may be kept.
    values_left: usize,
    /// Whether the header goes on past the file's end.
    has_run_out: bool,
}

impl Input {
    fn open(path: &Path) -> Result<Self> {
        let file = open_file(path)?;
        let metadata = file.metadata().map_err(|cause| Error::io(path, cause))?;
        Ok(Self {
            file: BufReader::with_capacity(BUFFER_BYTES, file),
            position: 0,
            size: metadata.len(),
            values_left: limits::CONFIG.values,
            has_run_out: false,
        })
    }

    fn header(&mut self) -> Result<Header> {
        self.require_known_version()?;
        let tensor_count = self.count("tensors", limits::GGUF_TENSORS)?;
        let key_count = self.count("keys", limits::GGUF_KEYS)?;
        let mut keys = Map::new();
        for _ in 0..key_count {
            let key = self.name("a key")?;
            let value = self.value().map_err(|error| error.about(&key))?;
            if keys.insert(key.clone(), value).is_some() {
                return Err(Error::invalid(format_args!("key {key} is listed twice")));
            }
        }
        let mut tensors = Vec::new();
        for _ in 0..tensor_count {
            let name = self.name("a tensor")?;
            tensors.push(self.tensor(&name).map_err(|error| error.about(&name))?);
        }
        Ok(Header {
            keys,
            tensors,
            bytes: self.position,
        })
    }

    fn require_known_version(&mut self) -> Result<()> {
        let start: [u8; 8] = self.bytes()?;
        if start == *b"version " {
            return Err(Error::invalid(LFS_POINTER));
        } else if !start.starts_with(&MAGIC) {
            let found = start[..MAGIC.len()].escape_ascii();
            return Err(Error::mismatch("not GGUF", "the magic bytes GGUF", found));
        }
        match bytemuck::pod_read_unaligned::<u32>(&start[MAGIC.len()..]) {
            2 | 3 => Ok(()),
            version if matches!(version.swap_bytes(), 2 | 3) => {
                Err(Error::unsupported("big-endian GGUF is not supported"))
            }
            version => Err(Error::mismatch("GGUF version", "2 or 3", version)),
        }
    }

    fn tensor(&mut self, name: &str) -> Result<Listed> {
        let rank = self.u32()? as usize;
        if rank > MOST_DIMENSIONS {
            return Err(at_most("dimensions", MOST_DIMENSIONS, rank));
        }
        let mut shape = vec![0; rank];
        for len in shape.iter_mut().rev() {
            *len = self.u64()? as usize;
        }
        Ok(Listed {
            name: name.into(),
            shape,
            type_id: self.u32()?,
            offset: self.u64()?,
        })
    }

    fn value(&mut self) -> Result<Value> {
        let length = match self.u32()? {
            STRING => {
                let length = self.u64()?;
                if length <= limits::GGUF_NAME_BYTES as u64 {
                    return self.text(length as usize).map(Value::from);
                }
                self.skip(length)?;
                length
            }
            ARRAY => {
                let (kind, length) = (self.u32()?, self.u64()?);
                let is_short = length <= limits::LAYERS.min(self.values_left) as u64;
                if is_short && !matches!(kind, STRING | ARRAY) {
                    self.values_left -= length as usize;
                    return (0..length).map(|_| self.number(kind)).collect();
                }
                self.skip_elements(kind, length, 1)?;
                length
            }
            kind => return self.number(kind),
        };
        Ok(serde_json::json!({ "length": length }))
    }

    fn number(&mut self, kind: u32) -> Result<Value> {
        // JSON has no NaN or infinity. As null, either would pass for a key that is absent.
        let float = |it: f64| {
            if it.is_finite() {
                it.into()
            } else {
                it.to_string().into()
            }
        };
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => float(f32::from_le_bytes(self.bytes()?).into()),
            7 => (self.bytes()? != [0]).into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => float(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(unknown_kind(kind)),
        })
    }

    fn skip_elements(&mut self, kind: u32, count: u64, nesting: usize) -> Result<()> {
        let least_bytes = match kind {
            0 | 1 | 7 => 1,
            2 | 3 => 2,
            4..=6 => 4,
            STRING | ARRAY | 10..=12 => 8,
            _ => return Err(unknown_kind(kind)),
        };
        let bytes = count.saturating_mul(least_bytes);
        self.require(bytes)?;
        match kind {
            STRING => (0..count).try_for_each(|_| self.u64().and_then(|length| self.skip(length))),
            ARRAY if nesting == MOST_NESTING => {
                Err(at_most("arrays in arrays", MOST_NESTING, "more"))
            }
            ARRAY => (0..count).try_for_each(|_| {
                let (kind, count) = (self.u32()?, self.u64()?);
                self.skip_elements(kind, count, nesting + 1)
            }),
            _ => self.skip(bytes),
        }
    }

    fn count(&mut self, what: impl Display, limit: usize) -> Result<usize> {
        match self.u64()? as usize {
            count if count <= limit => Ok(count),
            count => Err(at_most(what, limit, count)),
        }
    }

    fn name(&mut self, of: &str) -> Result<String> {
        let length = self.count(
            format_args!("bytes in the name of {of}"),
            limits::GGUF_NAME_BYTES,
        )?;
        self.text(length)
    }

    fn text(&mut self, length: usize) -> Result<String> {
        let mut bytes = vec![0; length];
        self.fill(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    fn fill(&mut self, to: &mut [u8]) -> Result<()> {
        self.position = self.require(to.len() as u64)?;
        Ok(self.file.read_exact(to)?)
    }

    fn skip(&mut self, bytes: u64) -> Result<()> {
        self.position = self.require(bytes)?;
        Ok(self.file.seek_relative(bytes as i64)?)
    }

    /// The position after `bytes` more, if the header can have them.
    fn require(&mut self, bytes: u64) -> Result<u64> {
        match self.position.saturating_add(bytes) {
            end if end > self.size => {
                // No more of the file can mend a header that is past the limit.
                self.has_run_out = end <= limits::GGUF_HEADER_BYTES;
                Err(truncated(end, self.size))
            }
            end if end > limits::GGUF_HEADER_BYTES => Err(at_most(
                "bytes in the header",
                limits::GGUF_HEADER_BYTES,
                end,
            )),
            end => Ok(end),
        }
    }
}

fn at_most(what: impl Display, limit: impl Display, found: impl Display) -> Error {
    Error::mismatch(what, format_args!("at most {limit}"), found)
}

fn unknown_kind(kind: u32) -> Error {
    Error::mismatch("type of value", "0 to 12", kind)
}
