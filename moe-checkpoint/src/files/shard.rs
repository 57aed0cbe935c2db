//! One file of tensors. Only its header is read; tensors are read piece by piece when they are used.
//!
//! The `safetensors` crate wants the whole file in memory, and refuses it for one unknown dtype, so
//! it cannot serve.

use super::listing::Listing;
use super::{json, limits};
use moe_core::host::TensorFile;
use moe_core::{Error, GgmlType, Result, Tensor};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

/// A tensor in the header of a safetensors file.
#[derive(Deserialize)]
#[serde(expecting = "a dtype, a shape and data offsets")]
struct Listed {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

#[derive(Deserialize)]
#[serde(from = "Listed")]
pub(super) struct Entry {
    pub stored: Stored,
    pub shape: Vec<usize>,
    /// From the start of the data.
    pub place: Range<u64>,
}

/// The type of a tensor as its file gives it, which need not be a known one.
pub(super) enum Stored {
    Named(String),
    Ggml(u32),
}

impl From<Listed> for Entry {
    fn from(listed: Listed) -> Self {
        let [start, end] = listed.data_offsets;
        Self {
            stored: Stored::Named(listed.dtype),
            shape: listed.shape,
            place: start..end,
        }
    }
}

pub(super) const LFS_POINTER: &str =
    "this is a Git LFS pointer, not the weights; run `git lfs pull`";

pub(super) fn truncated(needed: u64, size: u64) -> Error {
    Error::invalid(format_args!(
        "truncated: expected at least {needed} bytes, found {size}"
    ))
}

/// Bytes before the header, which give its length.
const LENGTH_BYTES: u64 = 8;

/// The checked header of a file of tensors.
pub struct Shard {
    file: TensorFile,
    data_start: u64,
    entries: BTreeMap<String, Entry>,
}

impl Shard {
    /// Reads a safetensors header, and checks that every tensor has bytes of its own within the file.
    pub fn open(path: &Path) -> Result<Self> {
        let file = TensorFile::open(path)?;
        let size = file.size();
        let fail = |why: String| Error::invalid(why).about(path.display());
        let require_size = |needed: u64| match needed <= size {
            true => Ok(()),
            false => Err(truncated(needed, size).about(path.display())),
        };
        let file_in_use = file.keep_open()?;
        let read = |start: u64, count: u64| {
            require_size(start + count)?;
            file_in_use.read(start, std::slice::from_ref(&(0..count as usize)))
        };

        let length = read(0, LENGTH_BYTES)?;
        if length == b"version " {
            return Err(fail(LFS_POINTER.into()));
        }
        let length: u64 = bytemuck::pod_read_unaligned(&length);
        let limit = limits::INDEX.bytes;
        if length > limit {
            return Err(fail(format!(
                "not safetensors: expected a header of at most {limit} bytes, found {length}"
            )));
        }
        let header = read(LENGTH_BYTES, length)?;
        let Listing(entries) =
            json::parse(path, &json::without_long_strings(&header), limits::INDEX)?;
        let entries = BTreeMap::from_iter(entries);

        let data_start = LENGTH_BYTES + length;
        let data_bytes = data_bytes(&entries).map_err(fail)?;
        require_size(data_start.saturating_add(data_bytes))?;
        Ok(Self::new(file, data_start, entries))
    }

    /// The entries must have been checked against the file.
    pub(super) fn new(file: TensorFile, data_start: u64, entries: BTreeMap<String, Entry>) -> Self {
        Self {
            file,
            data_start,
            entries,
        }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.entries.keys()
    }

    /// The shape of a tensor, even of one without elements.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.entries.get(name).map(|entry| &entry.shape[..])
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        let path = self.file.path().display();
        let missing = || Error::invalid(format_args!("{path}: tensor {name} is missing"));
        self.entries.get(name).ok_or_else(missing)
    }

    /// The bytes of a tensor in the file. In GGUF, one of a type that is not supported
    /// counts as 0.
    pub(crate) fn stored_bytes(&self, name: &str) -> Result<u64> {
        let place = &self.entry(name)?.place;
        Ok(place.end.saturating_sub(place.start))
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Result<Tensor<'static>> {
        let path = self.file.path().display();
        let entry = self.entry(name)?;
        let file = self.file.keep_open()?;
        // `open` has not checked the place of a tensor without bytes.
        let start = self.data_start.saturating_add(entry.place.start);
        let len = (entry.place.end - entry.place.start) as usize;
        let view = || match entry.stored {
            Stored::Named(ref name) => file.tensor(start, len, name.parse()?, &entry.shape),
            Stored::Ggml(id) => match GgmlType::other_element(id) {
                Some(dtype) => file.tensor(start, len, dtype, &entry.shape),
                None => file.ggml_tensor(start, len, GgmlType::from_id(id)?, &entry.shape),
            },
        };
        let in_file = format!("{path}: {name}");
        let tensor = view().map_err(|error| error.about(&in_file))?;
        Ok(match entry.stored {
            Stored::Named(_) => tensor.named(name),
            // A folder may hold many GGUF models, whose tensors have the same names.
            Stored::Ggml(_) => tensor.named(&in_file),
        })
    }
}

/// Where the last tensor ends, or why the tensors do not each have bytes of their own.
fn data_bytes(entries: &BTreeMap<String, Entry>) -> Result<u64, String> {
    let places = entries
        .iter()
        .map(|(name, entry)| ([entry.place.start, entry.place.end], name));
    let mut places: Vec<_> = places.filter(|([start, end], _)| start != end).collect();
    places.sort_unstable();
    let mut previous_end = 0;
    let mut previous_name = "";
    for ([start, end], name) in places {
        if start > end {
            return Err(format!(
                "{name}: data offsets [{start}, {end}] are reversed"
            ));
        } else if start < previous_end {
            return Err(format!(
                "{name}: data offsets [{start}, {end}] overlap {previous_name}"
            ));
        }
        previous_end = end;
        previous_name = name;
    }
    Ok(previous_end)
}
