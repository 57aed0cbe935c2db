//! One model's share of huggingface_hub's cache, in that library's layout:
//!
//! ```text
//! models--<owner>--<name>/refs/<revision>            the commit
//!                        /snapshots/<commit>/<file>  a relative link to the blob
//!                        /blobs/<hash>               with `.incomplete` while it is fetched
//! .locks/models--<owner>--<name>/<hash>.lock         held by whoever fetches the blob
//! ```

use super::download::verify;
use super::environment::Environment;
use super::server::Listed;
use crate::files::save_whole;
use anyhow::{Context, Result};
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Component, Path, PathBuf};

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
    makes_symlinks: bool,
}

impl Cache {
    pub fn new(environment: &Environment, model: &str) -> Self {
        let name = format!("models--{}", model.replace('/', "--"));
        Self {
            folder: environment.cache.join(&name),
            locks: environment.cache.join(".locks").join(name),
            makes_symlinks: environment.makes_symlinks,
        }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn file(&self, commit: &str, file: &str) -> PathBuf {
        self.snapshot(commit).join(file)
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| !commit.is_empty())
    }

    /// Makes `revision` lead to `commit`. A cache that is read-only still serves without that.
    pub fn remember(&self, revision: &str, commit: &str) {
        if revision == commit
            || self
                .commit_of(revision)
                .is_some_and(|known| known == commit)
        {
            return;
        }
        let path = self.folder.join("refs").join(revision);
        if let Err(why) = make_parent(&path).and_then(|()| save_whole(&path, commit.as_bytes())) {
            log::warn!("cannot write {}: {why}", path.display());
        }
    }

    /// Puts a listed file at `path` in a snapshot. Unless its contents are in the cache, `download`
    /// must leave them, checked, at the path that it gets.
    pub fn add(
        &self,
        listed: &Listed,
        path: &Path,
        download: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let blob = self.folder.join("blobs").join(listed.hash.as_str());
        let cannot_write = || format!("cannot write to {}", self.folder.display());
        // A plain file that is right stays in use even if the cache cannot take it as a blob.
        if !blob.exists() && verify(listed, path).is_ok() {
            let _ = make_parent(&blob)
                .and_then(|()| fs::hard_link(path, &blob))
                .and_then(|()| self.link(listed, &blob, path));
            return Ok(());
        }
        let _lock = self.lock(listed).with_context(cannot_write)?;
        if !blob.exists() {
            let partial = blob.with_extension("incomplete");
            make_parent(&partial).with_context(cannot_write)?;
            download(&partial)?;
            fs::rename(&partial, &blob).with_context(cannot_write)?;
        }
        self.link(listed, &blob, path).with_context(cannot_write)
    }

    fn lock(&self, listed: &Listed) -> io::Result<File> {
        let path = self.locks.join(format!("{}.lock", listed.hash.as_str()));
        make_parent(&path)?;
        let file = File::create(&path)?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            log::warn!(
                "waiting for another process that is fetching {}",
                listed.name
            );
            file.lock()?;
        }
        Ok(file)
    }

    /// Makes `path` lead to `blob`, in one step.
    fn link(&self, listed: &Listed, blob: &Path, path: &Path) -> io::Result<()> {
        make_parent(path)?;
        // The link is below `snapshots`, the commit, and any folders in its own name.
        let names = Path::new(&listed.name).components();
        let depth = 1 + names.filter(|name| *name != Component::CurDir).count();
        let target = format!("{}blobs/{}", "../".repeat(depth), listed.hash.as_str());
        let make = |at: &Path| match self.makes_symlinks && symlink(&target, at).is_ok() {
            true => Ok(()),
            false => fs::hard_link(blob, at).or_else(|_| fs::copy(blob, at).map(drop)),
        };
        let folder = path.parent().expect("a file in a snapshot");
        let link = tempfile::Builder::new().make_in(folder, make)?;
        // A rename onto another name of the same file does nothing, so this is still removed.
        fs::rename(link.path(), path)
    }
}

#[cfg(unix)]
fn symlink(target: &str, at: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, at)
}

#[cfg(not(unix))]
fn symlink(_: &str, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
