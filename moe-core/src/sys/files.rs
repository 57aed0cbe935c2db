//! Reading files. Nothing is mapped, so a file that shrinks gives an error rather than a signal.

use crate::base::{Error, Result};
use std::fs::File;
use std::io;
use std::path::Path;

/// Opens a regular file or a link to one. Opening a pipe would wait for ever.
pub fn open_file(path: &Path) -> Result<File> {
    let metadata = path.metadata().map_err(|cause| Error::io(path, cause))?;
    if !metadata.is_file() {
        return Err(Error::file(path, "not a regular file"));
    }
    File::open(path).map_err(|cause| Error::io(path, cause))
}

/// Fills `to` from `offset` on. Any number of threads may read one file at once.
pub fn read_at(file: &File, path: &Path, offset: u64, to: &mut [u8]) -> Result<()> {
    read_exact_at(file, to, offset).map_err(|cause| match cause.kind() {
        io::ErrorKind::UnexpectedEof => Error::file(path, "the file is truncated").caused_by(cause),
        _ => Error::io(path, cause),
    })
}

#[cfg(unix)]
fn read_exact_at(file: &File, to: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, to, offset)
}

#[cfg(not(unix))]
fn read_exact_at(mut file: &File, to: &mut [u8], offset: u64) -> io::Result<()> {
    // A file has one cursor, so readers take turns.
    static CURSOR: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = CURSOR.lock();
    io::Seek::seek(&mut file, io::SeekFrom::Start(offset))?;
    io::Read::read_exact(&mut file, to)
}
