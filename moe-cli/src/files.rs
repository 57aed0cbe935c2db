//! Writing whole files.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

/// Writes beside `path` and then renames, so the file appears whole or not at all. A file that is replaced
/// passes its permissions on.
pub fn save_whole(path: &Path, mut contents: impl io::Read) -> io::Result<()> {
    let mut file =
        tempfile::Builder::new().make_in(folder_of(path), |path| File::create_new(path))?;
    // The permissions are set before any contents can be read.
    if let Ok(replaced) = path.metadata() {
        file.as_file().set_permissions(replaced.permissions())?;
    }
    io::copy(&mut contents, &mut file)?;
    file.as_file().sync_all()?;
    file.persist(path)
        .map(drop)
        .map_err(|failure| failure.error)
}

/// Delivers `bytes` to whatever the user has named. Links are followed, and stay.
pub fn deliver(path: &Path, bytes: &[u8]) -> io::Result<()> {
    match replaceable_file(path)? {
        Some(file) => save_whole(&file, bytes),
        // A descriptor's file may have the shell's earlier output, as after `>>`.
        None => File::options().append(true).open(path)?.write_all(bytes),
    }
}

/// The plain file that `path` leads to, which need not exist. A device, a pipe and an open descriptor such as
/// `/dev/stdout` give `None`, since their readers would not see a file that is renamed into place.
fn replaceable_file(path: &Path) -> io::Result<Option<PathBuf>> {
    let mut path = path.to_owned();
    for _ in 0..MOST_LINKS {
        let folder = folder_of(&path).canonicalize()?;
        if folder.starts_with("/dev/fd") || folder.starts_with("/proc") {
            return Ok(None);
        }
        match fs::read_link(&path) {
            Ok(target) => path = folder.join(target),
            Err(_) if path.metadata().is_ok_and(|found| !found.is_file()) => return Ok(None),
            Err(_) => return Ok(Some(path)),
        }
    }
    // Opening it gives the system's own error for a loop of links.
    Ok(None)
}

fn folder_of(file: &Path) -> &Path {
    let parent = file
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}
