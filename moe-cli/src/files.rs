//! Writing whole files.

use std::{io, path::Path};

/// Writes beside `path` and then renames, so the file appears whole or not at all.
pub fn save_whole(path: &Path, mut contents: impl io::Read) -> io::Result<()> {
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    let mut file =
        tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path))?;
    io::copy(&mut contents, &mut file)?;
    file.as_file().sync_all()?;
    file.persist(path)
        .map(drop)
        .map_err(|failure| failure.error)
}
