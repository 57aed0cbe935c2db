//! Long reads and whole writes.

use std::{io, path::Path};

/// A progress bar for bytes. It is drawn only on a terminal.
pub fn progress_bar(what: &'static str, bytes: u64) -> indicatif::ProgressBar {
    let style = indicatif::ProgressStyle::with_template(
        "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}",
    );
    indicatif::ProgressBar::new(bytes)
        .with_style(style.expect("a valid template"))
        .with_message(what)
        .with_finish(indicatif::ProgressFinish::AndClear)
}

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
