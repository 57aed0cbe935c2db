//! A file of tensors. It is open only while they are in use, and only a few such files at once.

use crate::base::{Error, Result};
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
    /// It stays right if the working directory changes.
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

/// Hands out [`Reader`]s, and holds no descriptor itself.
pub(super) struct TensorFile {
    identity: Identity,
    reader: Mutex<Weak<Reader>>,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        let absolute = std::path::absolute(path).map_err(|cause| Error::io(path, cause))?;
        Ok(Self {
            identity: Identity::of(path, absolute, &open_file(path)?)?,
            reader: Mutex::default(),
        })
    }

    pub fn path(&self) -> &Path {
        &self.identity.name
    }

    pub fn size(&self) -> u64 {
        self.identity.size
    }

    /// All tensors that are in use at one time share it.
    pub fn reader(&self) -> Result<Arc<Reader>> {
        let mut current = self.reader.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(reader) = current.upgrade() {
            return Ok(reader);
        }
        let file = self.identity.reopen()?;
        let one_more = |count: usize| (count < MOST_KEPT_OPEN).then_some(count + 1);
        let has_room = KEPT_OPEN.fetch_update(Relaxed, Relaxed, one_more).is_ok();
        let reader = Arc::new(Reader {
            identity: self.identity.clone(),
            kept: has_room.then_some(file),
        });
        *current = Arc::downgrade(&reader);
        Ok(reader)
    }
}

pub(super) struct Reader {
    identity: Identity,
    kept: Option<File>,
}

impl Reader {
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

impl Drop for Reader {
    fn drop(&mut self) {
        if self.kept.is_some() {
            KEPT_OPEN.fetch_sub(1, Relaxed);
        }
    }
}
