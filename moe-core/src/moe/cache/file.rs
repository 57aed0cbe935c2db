//! One file of the cache: a header, then packed bytes.
//!
//! It is trusted only after all of it has been read and found to match, and is replaced only by
//! renaming.

use crate::base::{Error, Escaped, Result};
use crate::format::Loss;
use crate::sys::{Threads, check_interrupt, open_file, read_at};
use bytemuck::{Pod, Zeroable};
use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::mem::offset_of;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use xxhash_rust::xxh3::xxh3_64;

const MAGIC: [u8; 8] = *b"MOEPACK\0";
/// The version of the format that is written. All earlier ones are read.
pub(super) const VERSION: u64 = 2;
/// A writer that has held the lock for this long may be stuck, so the file goes unsaved.
const LOCK_PATIENCE: Duration = Duration::from_secs(30);
/// Bytes are hashed in blocks of this size, so that threads can share the work.
pub(super) const HASHED_BYTES: usize = 4 << 20;

/// All that a file's contents depend on.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Key {
    pub version: u64,
    /// A hash of the formats, shapes and parts of the matrices, and from version 2 on of their
    /// recipes.
    pub layout: u64,
    /// A hash of the source tensors' bytes.
    pub fingerprint: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    key: Key,
    bytes: u64,
    loss: Loss,
    /// A hash of the fields above and of the hashes of the blocks.
    checksum: u64,
}

impl Header {
    fn checksum(&self, blocks: &[u64]) -> u64 {
        let fields = &bytemuck::bytes_of(self)[..offset_of!(Self, checksum)];
        xxh3_64(&[fields, bytemuck::cast_slice(blocks)].concat())
    }
}

/// A path, and the key that its file must have.
pub(super) struct CacheFile<'a> {
    pub path: PathBuf,
    pub key: Key,
    pub threads: &'a Threads,
}

impl CacheFile<'_> {
    fn refuse<T>(&self, why: impl Display) -> Result<T> {
        Err(Error::file(&self.path, why))
    }

    fn open(&self) -> Result<(File, Header)> {
        let file = open_file(&self.path)?;
        let mut header = Header::zeroed();
        read_at(&file, &self.path, 0, bytemuck::bytes_of_mut(&mut header))?;
        if header.magic != MAGIC {
            return self.refuse("not a file of packed weights");
        }
        if !(1..=VERSION).contains(&header.key.version) {
            return self.refuse(format_args!(
                "unknown format version {}",
                header.key.version
            ));
        }
        Ok((file, header))
    }

    /// The version of the file that is there, if one is.
    pub fn version(&self) -> Option<u64> {
        Some(self.open().ok()?.1.key.version)
    }

    /// Whether the file holds these weights as an older version packed them.
    pub fn is_of_older_version(&self) -> bool {
        self.open().is_ok_and(|(_, Header { key, .. })| {
            key.version < self.key.version && key.fingerprint == self.key.fingerprint
        })
    }

    /// Fills `buffer`, or says why the file cannot be used.
    pub fn read(&self, buffer: &mut [u8]) -> Result<Loss> {
        let (file, header) = self.open()?;
        let has_layout =
            header.key.version == self.key.version && header.key.layout == self.key.layout;
        if !has_layout || header.bytes != buffer.len() as u64 {
            return self.refuse("packed for another shape, format or number of parts");
        }
        if header.key.fingerprint != self.key.fingerprint {
            return self.refuse("packed from other weights");
        }
        let offsets = (size_of::<Header>() as u64..).step_by(HASHED_BYTES);
        let blocks = offsets.zip(buffer.chunks_mut(HASHED_BYTES));
        let hashes = self.threads.map_in_turns(blocks, |(offset, block)| {
            read_at(&file, &self.path, *offset, block)?;
            Ok(xxh3_64(block))
        })?;
        if header.checksum(&hashes) != header.checksum {
            return self.refuse("the checksum does not match");
        }
        Ok(header.loss)
    }

    /// Saves `buffer`.
    pub fn write(&self, buffer: &[u8], loss: Loss) -> Result<()> {
        let hashes = self
            .threads
            .map_in_turns(buffer.chunks(HASHED_BYTES), |block| Ok(xxh3_64(block)))?;
        let mut header = Header {
            magic: MAGIC,
            key: self.key,
            bytes: buffer.len() as u64,
            loss,
            checksum: 0,
        };
        header.checksum = header.checksum(&hashes);
        self.replace(&header, buffer)
    }

    /// Writers take turns at one temporary name, so a killed one leaves at most one stray file.
    fn replace(&self, header: &Header, buffer: &[u8]) -> Result<()> {
        let failed = |cause: io::Error| Error::io(&self.path, cause);
        fs::create_dir_all(self.path.parent().expect("a file in a folder")).map_err(failed)?;
        let _lock = self.lock()?;
        let temporary = self.path.with_extension("tmp");
        let save = || {
            let mut file = File::create(&temporary).map_err(failed)?;
            file.write_all(bytemuck::bytes_of(header)).map_err(failed)?;
            for block in buffer.chunks(HASHED_BYTES) {
                check_interrupt()?;
                file.write_all(block).map_err(failed)?;
            }
            fs::rename(&temporary, &self.path).map_err(failed)
        };
        save().inspect_err(|_| drop(fs::remove_file(&temporary)))
    }

    /// A file that holds the writers' lock until it is dropped.
    fn lock(&self) -> Result<File> {
        let path = self.path.with_extension("lock");
        let file = File::create(&path).map_err(|cause| Error::io(&path, cause))?;
        let mut waiting_since = None;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::Error(cause)) => return Err(Error::io(&path, cause)),
                Err(TryLockError::WouldBlock) => {}
            }
            let start = waiting_since.get_or_insert_with(|| {
                let name = Escaped(&path.to_string_lossy()).to_string();
                log::warn!("waiting up to {LOCK_PATIENCE:?} for another process to release {name}");
                Instant::now()
            });
            if start.elapsed() > LOCK_PATIENCE {
                return Err(Error::file(&path, "another process still holds this lock"));
            }
            check_interrupt()?;
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
