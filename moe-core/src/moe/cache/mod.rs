//! The packed-weight cache: a file for each layer and part. `docs/formats.md` describes it.
//!
//! This module says what a file must hold, and `file` reads and writes it.

mod file;

use crate::base::{Error, Escaped, Result};
use crate::format::Loss;
use crate::matmul::{CheckedSource, MatrixPlan};
use crate::sys::Threads;
use file::{CacheFile, HASHED_BYTES, Key, VERSION};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

/// The key of version 1 leaves out the [recipes](MatrixPlan::recipes), so it stands for these, for
/// ever. Such a file is still read if a layer has no other recipe. All new files are of version 2.
const VERSION_1_RECIPES: [&str; 10] = [
    "bf16: 512 columns to 46000, 64 to 32000 each, 1.0995116e12, inf",
    "f16: 512 columns to 46000, 64 to 32000 each, 1.0995116e12, inf",
    "f32: 512 columns to 46000, 64 to 32000 each, 1.0995116e12, inf",
    "fp8: 512 columns to 46000, 64 to 32000 each, 1.0995116e12, 255",
    "int8: 512 columns to 46000, 64 to 32000 each, 1.0995116e12, 255",
    "awq: 512 columns to 46000, 64 to 32000 each, 1.0995116e12, 2040",
    "k2: 512 columns to 46000, 64 to 32000 each, 1.0995116e12, 2040",
    "mxfp4: 512 columns to 46000, 64 to 32000 each, 1.0995116e12, 4080",
    "int4/32 + 8: -9..=6 by 0.16, zero below 7.888609e-31",
    "int8/128 + 0: -9..=6 by 0.5, zero below 7.888609e-31",
];

/// What the cache did while a layer loaded.
#[derive(Clone, Default)]
pub(super) struct Report {
    pub notes: Vec<String>,
    /// The first reason why a file could not be saved.
    pub failure: Option<Error>,
}

/// The cache as it concerns one layer. This is the one place that builds its paths.
pub(super) struct Cache<'a> {
    root: &'a Path,
    threads: &'a Threads,
    fingerprint: u64,
    recipes: BTreeSet<String>,
}

impl<'a> Cache<'a> {
    /// Reads every byte of `sources`. `plans` are all of the layer's.
    pub fn new<'p>(
        root: &'a Path,
        threads: &'a Threads,
        sources: &[&CheckedSource],
        plans: impl Iterator<Item = &'p MatrixPlan<'p>>,
    ) -> Result<Self> {
        let fingerprint = fingerprint(threads, sources)?;
        Ok(Self {
            root,
            threads,
            fingerprint,
            recipes: plans.flat_map(MatrixPlan::recipes).collect(),
        })
    }

    /// The file for one part of a layer's experts.
    pub fn part_of_layer(&self, layer: usize, part: usize, plans: &[&MatrixPlan]) -> Entry<'a> {
        let folder = self
            .root
            .join(format!("_layer_{layer}"))
            .join(format!("_numa_{part}"));
        self.entry(plans, |_| folder.join("experts.pack"))
    }

    /// The file for a dense layer. Such a layer has no index, so its key names it.
    pub fn dense_layer(&self, plan: &MatrixPlan) -> Entry<'a> {
        let folder = |key: &Key| format!("_linear_{:016x}", xxh3_64(bytemuck::bytes_of(key)));
        self.entry(&[plan], |key| {
            self.root.join(folder(key)).join("weights.pack")
        })
    }

    fn entry(&self, plans: &[&MatrixPlan], path_of: impl Fn(&Key) -> PathBuf) -> Entry<'a> {
        let descriptions = plans.iter().map(|plan| plan.description());
        let (key, of_version_1) = keys(descriptions, &self.recipes, self.fingerprint);
        let file = |key| CacheFile {
            path: path_of(&key),
            key,
            threads: self.threads,
        };
        Entry {
            file: file(key),
            of_version_1: of_version_1.map(file),
        }
    }
}

/// The key of a file, and that of a file of version 1 with the same bytes, if there can be one.
fn keys(
    descriptions: impl Iterator<Item = Vec<u8>>,
    recipes: &BTreeSet<String>,
    fingerprint: u64,
) -> (Key, Option<Key>) {
    let key = |version, layout: &Xxh3Default| Key {
        version,
        layout: layout.digest(),
        fingerprint,
    };
    let mut layout = Xxh3Default::new();
    descriptions.for_each(|description| layout.update(&description));
    let is_of_version_1 = |recipe: &String| VERSION_1_RECIPES.contains(&recipe.as_str());
    let of_version_1 = recipes.iter().all(is_of_version_1).then(|| key(1, &layout));
    for recipe in recipes {
        layout.update(recipe.as_bytes());
        layout.update(b"\n");
    }
    (key(VERSION, &layout), of_version_1)
}

/// Hashes every byte of the tensors of `sources`.
fn fingerprint(threads: &Threads, sources: &[&CheckedSource]) -> Result<u64> {
    let mut blocks = Vec::new();
    for tensor in sources.iter().flat_map(|source| source.tensors()) {
        for start in (0..tensor.span()).step_by(HASHED_BYTES) {
            blocks.push((tensor, start..tensor.span().min(start + HASHED_BYTES)));
        }
    }
    let hashes = threads.map_in_turns(blocks, |(tensor, range)| {
        Ok(xxh3_64(&tensor.bytes(range.clone())?))
    })?;
    Ok(xxh3_64(bytemuck::cast_slice::<u64, u8>(&hashes)))
}

/// One file of the cache.
pub(super) struct Entry<'a> {
    file: CacheFile<'a>,
    /// The file that an old release may have written for the same packed bytes. It is only read.
    of_version_1: Option<CacheFile<'a>>,
}

impl Entry<'_> {
    /// Fills `buffer` from the file if that is valid. Otherwise `pack` fills it, and the result is
    /// saved.
    pub fn read_or(
        &self,
        buffer: &mut [u8],
        report: &mut Report,
        pack: impl FnOnce(&mut [u8]) -> Result<Loss>,
    ) -> Result<Loss> {
        let file = &self.file;
        let is_wanted =
            |old: &&CacheFile| old.version() == Some(1) && file.version() != Some(VERSION);
        let stored = self.of_version_1.as_ref().filter(is_wanted).unwrap_or(file);
        let miss = match stored.read(buffer) {
            Ok(loss) => {
                let path = stored.path.to_string_lossy();
                report.notes.push(format!("cache hit: {}", Escaped(&path)));
                return Ok(loss);
            }
            Err(why) => why,
        };
        let is_migration = stored.key.version == VERSION && file.is_of_older_version();
        let loss = pack(buffer)?;
        let saved = file.write(buffer, loss);
        report.notes.push(match is_migration && saved.is_ok() {
            true => format!(
                "cache migrated to version {VERSION}: {}",
                Escaped(&file.path.to_string_lossy())
            ),
            false => format!("cache miss, packing: {miss}"),
        });
        if let Err(why) = saved {
            report.notes.push(format!("cache not saved: {why}"));
            report.failure.get_or_insert(why);
        }
        Ok(loss)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_retuned_constant_changes_the_key() {
        let keys_of = |recipe: &str| {
            let (key, old) = keys(
                [vec![1, 2, 3]].into_iter(),
                &BTreeSet::from([recipe.to_owned()]),
                7,
            );
            assert_eq!(key.version, 2);
            (key.layout, old.map(|old| (old.version, old.layout)))
        };
        let released = VERSION_1_RECIPES[0];
        assert_eq!(keys_of(released).1, Some((1, xxh3_64(&[1, 2, 3]))));
        let lower = keys_of(&released.replace("46000", "45000"));
        let higher = keys_of(&released.replace("46000", "46300"));
        assert_eq!([lower.1, higher.1], [None, None]);
        assert_ne!(lower.0, higher.0);
    }
}
