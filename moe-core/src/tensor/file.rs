//! A file of tensors. It is open only while they are in use, and only a few such files at once.

use super::Tensor;
use super::data::Data;
use crate::base::{Dtype, Error, GgmlType, Result};
use crate::sys::{open_file, read_at, reserve};
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::SystemTime;

/// Further files are opened anew for each read. A process may be allowed as few as 256.
const MOST_KEPT_OPEN: usize = 16;
static KEPT_OPEN: AtomicUsize = AtomicUsize::new(0);

/// A file as it was when it was first opened.
#[derive(Clone)]
struct Identity {
    /// As it was given, for errors.
    name: PathBuf,
    /// The absolute path, which stays right if the working directory changes.
    absolute: PathBuf,
    size: u64,
    modified: Option<SystemTime>,
}

impl Identity {
    fn of(name: &Path, absolute: PathBuf, file: &File) -> Result<Self> {
        let metadata = file.metadata().map_err(|cause| Error::io(name, cause))?;
        Ok(Self {
            name: name.into(),
            absolute,
            size: metadata.len(),
            modified: metadata.modified().ok(),
        })
    }

    fn reopen(&self) -> Result<File> {
        let file = open_file(&self.absolute)?;
        let now = Self::of(&self.name, PathBuf::new(), &file)?;
        if now.size < self.size {
            return Err(Error::file(&self.name, "the file is truncated"));
        } else if (now.size, now.modified) != (self.size, self.modified) {
            return Err(Error::file(
                &self.name,
                "the file has changed since it was opened",
            ));
        }
        Ok(file)
    }
}

/// A file that holds tensors. It keeps no descriptor itself, and notices if the file is changed.
pub struct TensorFile {
    identity: Identity,
    open: Mutex<Weak<OpenFile>>,
}

impl TensorFile {
    /// Notes the size of the file, and when it was modified.
    pub fn open(path: &Path) -> Result<Self> {
        let absolute = std::path::absolute(path).map_err(|cause| Error::io(path, cause))?;
        Ok(Self {
            identity: Identity::of(path, absolute, &open_file(path)?)?,
            open: Mutex::default(),
        })
    }

    /// The path as it was given.
    pub fn path(&self) -> &Path {
        &self.identity.name
    }

    /// Bytes in the file.
    pub fn size(&self) -> u64 {
        self.identity.size
    }

    /// Opens the file for as long as the result lives. All tensors in use at one time share one descriptor.
    pub fn keep_open(&self) -> Result<Arc<OpenFile>> {
        let mut current = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(open) = current.upgrade() {
            return Ok(open);
        }
        let file = self.identity.reopen()?;
        let one_more = |count: usize| (count < MOST_KEPT_OPEN).then_some(count + 1);
        let may_keep = KEPT_OPEN.fetch_update(Relaxed, Relaxed, one_more).is_ok();
        let open = Arc::new(OpenFile {
            identity: self.identity.clone(),
            kept: may_keep.then_some(file),
        });
        *current = Arc::downgrade(&open);
        Ok(open)
    }
}

/// A [`TensorFile`] while some of its tensors are in use.
pub struct OpenFile {
    identity: Identity,
    kept: Option<File>,
}

impl OpenFile {
    /// As [`Tensor::from_bytes`], for the `len` bytes from `start`. They are read only when they are used.
    pub fn tensor(
        self: Arc<Self>,
        start: u64,
        len: usize,
        dtype: Dtype,
        shape: &[usize],
    ) -> Result<Tensor<'static>> {
        Tensor::row_major(Data::File { file: self, start }, len, dtype, shape)
    }

    /// As [`Tensor::from_ggml`], for the `len` bytes from `start`.
    pub fn ggml_tensor(
        self: Arc<Self>,
        start: u64,
        len: usize,
        ggml_type: GgmlType,
        shape: &[usize],
    ) -> Result<Tensor<'static>> {
        Tensor::of_ggml(Data::File { file: self, start }, len, ggml_type, shape)
    }

    /// The bytes of `ranges`, which are counted from `start`, one after the other.
    pub fn read(&self, start: u64, ranges: &[Range<usize>]) -> Result<Vec<u8>> {
        let name = &self.identity.name;
        let file = match &self.kept {
            Some(file) => file,
            None => &self.identity.reopen()?,
        };
        let mut bytes = Vec::new();
        let total = ranges.iter().map(Range::len).sum();
        reserve(&mut bytes, total, name.display())?;
        for range in ranges {
            let filled = bytes.len();
            bytes.resize(filled + range.len(), 0);
            read_at(file, name, start + range.start as u64, &mut bytes[filled..])?;
        }
        Ok(bytes)
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        if self.kept.is_some() {
            KEPT_OPEN.fetch_sub(1, Relaxed);
        }
    }
}
