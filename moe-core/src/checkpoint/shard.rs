//! One safetensors file. Only its header is read; tensors are mapped piece by piece when they are used.
//!
//! The `safetensors` crate wants the whole file in memory, and refuses it for one unknown dtype, so it cannot serve.

use super::listing::Listing;
use super::{json, open_file};
use crate::{Dtype, Error, Result, Tensor, limits};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(Deserialize)]
#[serde(expecting = "a dtype, a shape and data offsets")]
struct Entry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

struct Opened {
    path: PathBuf,
    file: File,
}

/// The bytes of one tensor in a file.
#[derive(Clone)]
pub(crate) struct Extent {
    opened: Arc<Opened>,
    start: u64,
    pub len: usize,
}

impl Extent {
    #[allow(unsafe_code)]
    pub fn map(&self, range: Range<usize>) -> Result<memmap2::Mmap> {
        assert!(range.end <= self.len);
        let Opened { path, file } = &*self.opened;
        let start = self.start + range.start as u64;
        if file
            .metadata()
            .map_err(|cause| Error::io(path, cause))?
            .len()
            < start + range.len() as u64
        {
            return Err(Error::io(
                path,
                "the file has been truncated since it was opened",
            ));
        }
        let mut options = memmap2::MmapOptions::new();
        if range.len() <= 4 << 20 {
            options.populate();
        }
        // SAFETY: the mapping is read only as plain bytes, and briefly. Changing a checkpoint while it loads is
        // documented as not allowed.
        unsafe { options.offset(start).len(range.len()).map(file) }
            .map_err(|cause| Error::io(path, cause))
    }
}

/// The checked header of a safetensors file.
pub struct Shard {
    opened: Arc<Opened>,
    data_start: u64,
    entries: BTreeMap<String, Entry>,
}

impl Shard {
    /// Reads the header, and checks that every tensor has bytes of its own within the file.
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = open_file(path)?;
        let fail = |why: &dyn std::fmt::Display| Error::invalid(why).about(path.display());
        let size = file
            .metadata()
            .map_err(|cause| Error::io(path, cause))?
            .len();
        let truncated = |needed: u64| {
            fail(&format_args!(
                "truncated: expected at least {needed} bytes, found {size}"
            ))
        };
        let mut length = [0; 8];
        file.read_exact(&mut length).map_err(|_| truncated(8))?;
        if &length == b"version " {
            return Err(fail(
                &"this is a Git LFS pointer, not the weights; run `git lfs pull`",
            ));
        }
        let length = u64::from_le_bytes(length);
        if length > limits::INDEX.bytes {
            return Err(fail(&format_args!(
                "not safetensors: expected a header of at most {} bytes, found {length}",
                limits::INDEX.bytes
            )));
        }
        if 8 + length > size {
            return Err(truncated(8 + length));
        }
        let mut header = Vec::new();
        crate::memory::reserve(&mut header, length as usize, path.display())?;
        (&mut file)
            .take(length)
            .read_to_end(&mut header)
            .map_err(|cause| Error::io(path, cause))?;
        let entries =
            BTreeMap::from_iter(json::parse::<Listing<Entry>>(path, &header, limits::INDEX)?.0);
        let mut places: Vec<_> = entries
            .iter()
            .map(|(name, entry)| (entry.data_offsets, name))
            .collect();
        places.sort_unstable();
        let mut previous = (0, "");
        for ([start, end], name) in places.into_iter().filter(|([start, end], _)| start != end) {
            if start > end || start < previous.0 {
                let why = if start > end {
                    "are reversed".into()
                } else {
                    format!("overlap {}", previous.1)
                };
                return Err(fail(&format_args!(
                    "{name}: data offsets [{start}, {end}] {why}"
                )));
            }
            if end > size - 8 - length {
                return Err(truncated(end.saturating_add(8 + length)));
            }
            previous = (end, name);
        }
        Ok(Self {
            opened: Arc::new(Opened {
                path: path.into(),
                file,
            }),
            data_start: 8 + length,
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
        let path = self.opened.path.display();
        let entry = self
            .entries
            .get(name)
            .ok_or_else(|| Error::invalid(format_args!("{path}: tensor {name} is missing")))?;
        let [start, end] = entry.data_offsets;
        let extent = Extent {
            opened: self.opened.clone(),
            start: self.data_start.saturating_add(start),
            len: (end - start) as usize,
        };
        let tensor = entry
            .dtype
            .parse::<Dtype>()
            .and_then(|dtype| Tensor::in_file(extent, dtype, &entry.shape));
        Ok(tensor
            .map_err(|error| error.about(format_args!("{path}: {name}")))?
            .named(name))
    }
}
