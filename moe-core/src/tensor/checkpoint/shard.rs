//! One safetensors file. Only its header is read; tensors are read piece by piece when they are
//! used.
//!
//! The `safetensors` crate wants the whole file in memory, and refuses it for one unknown dtype, so
//! it cannot serve.

use super::json;
use super::listing::Listing;
use crate::base::{Dtype, Error, Result, limits};
use crate::tensor::Tensor;
use crate::tensor::data::Data;
use crate::tensor::file::TensorFile;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::path::Path;

#[derive(Deserialize)]
#[serde(expecting = "a dtype, a shape and data offsets")]
struct Entry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

/// Bytes before the header, which give its length.
const LENGTH_BYTES: u64 = 8;

/// The checked header of a safetensors file.
pub struct Shard {
    file: TensorFile,
    data_start: u64,
    entries: BTreeMap<String, Entry>,
}

impl Shard {
    /// Reads the header, and checks that every tensor has bytes of its own within the file.
    pub fn open(path: &Path) -> Result<Self> {
        let file = TensorFile::open(path)?;
        let size = file.size();
        let fail = |why: String| Error::invalid(why).about(path.display());
        let require_size = |needed: u64| match needed <= size {
            true => Ok(()),
            false => Err(fail(format!(
                "truncated: expected at least {needed} bytes, found {size}"
            ))),
        };
        let reader = file.reader()?;
        let read = |start: u64, count: u64| {
            require_size(start + count)?;
            reader.read(start, std::slice::from_ref(&(0..count as usize)))
        };

        let length = read(0, LENGTH_BYTES)?;
        if length == b"version " {
            return Err(fail(
                "this is a Git LFS pointer, not the weights; run `git lfs pull`".into(),
            ));
        }
        let length: u64 = bytemuck::pod_read_unaligned(&length);
        let limit = limits::INDEX.bytes;
        if length > limit {
            return Err(fail(format!(
                "not safetensors: expected a header of at most {limit} bytes, found {length}"
            )));
        }
        let header = read(LENGTH_BYTES, length)?;
        let Listing(entries) = json::parse(path, &header, limits::INDEX)?;
        let entries = BTreeMap::from_iter(entries);

        let data_start = LENGTH_BYTES + length;
        let data_bytes = data_bytes(&entries).map_err(fail)?;
        require_size(data_start.saturating_add(data_bytes))?;
        Ok(Self {
            file,
            data_start,
            entries,
        })
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.entries.keys()
    }

    /// The shape of a tensor, even of one without elements.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.entries.get(name).map(|entry| &entry.shape[..])
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Result<Tensor<'static>> {
        let path = self.file.path().display();
        let Some(entry) = self.entries.get(name) else {
            return Err(Error::invalid(format_args!(
                "{path}: tensor {name} is missing"
            )));
        };
        let [start, end] = entry.data_offsets;
        // `open` has not checked the place of a tensor without bytes.
        let data = Data::File {
            file: self.file.reader()?,
            start: self.data_start.saturating_add(start),
        };
        let view =
            |dtype: Dtype| Tensor::row_major(data, (end - start) as usize, dtype, &entry.shape);
        match entry.dtype.parse().and_then(view) {
            Ok(tensor) => Ok(tensor.named(name)),
            Err(error) => Err(error.about(format_args!("{path}: {name}"))),
        }
    }
}

/// Where the last tensor ends, or why the tensors do not each have bytes of their own.
fn data_bytes(entries: &BTreeMap<String, Entry>) -> Result<u64, String> {
    let places = entries
        .iter()
        .map(|(name, entry)| (entry.data_offsets, name));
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
