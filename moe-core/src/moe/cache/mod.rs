//! The packed-weight cache: a file for each layer and part. `docs/formats.md` describes it.
//!
//! This module says what a file must hold, and `file` reads and writes it.

mod file;

use crate::base::{Error, Escaped, Result};
use crate::format::Loss;
use crate::matmul::{CheckedSource, MatrixPlan};
use crate::sys::Threads;
use file::{CacheFile, HASHED_BYTES, Key};
use std::collections::BTreeSet;
use std::path::Path;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

/// The key of version 1 leaves out the [recipes](MatrixPlan::recipes), so it stands for these, for
/// ever. A layer with any other recipe has files of version 2, whose key includes them all.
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
        let path = self
            .root
            .join(format!("_layer_{layer}"))
            .join(format!("_numa_{part}"))
            .join("experts.pack");
        Entry(CacheFile {
            path,
            key: self.key(plans),
            threads: self.threads,
        })
    }

    /// The file for a dense layer. Such a layer has no index, so its key names it.
    pub fn dense_layer(&self, plan: &MatrixPlan) -> Entry<'a> {
        let key = self.key(&[plan]);
        let name = xxh3_64(bytemuck::bytes_of(&key));
        let path = self
            .root
            .join(format!("_linear_{name:016x}"))
            .join("weights.pack");
        Entry(CacheFile {
            path,
            key,
            threads: self.threads,
        })
    }

    fn key(&self, plans: &[&MatrixPlan]) -> Key {
        let descriptions = plans.iter().map(|plan| plan.description());
        key(descriptions, &self.recipes, self.fingerprint)
    }
}

fn key(
    descriptions: impl Iterator<Item = Vec<u8>>,
    recipes: &BTreeSet<String>,
    fingerprint: u64,
) -> Key {
    let mut layout = Xxh3Default::new();
    descriptions.for_each(|description| layout.update(&description));
    if recipes
        .iter()
        .all(|recipe| VERSION_1_RECIPES.contains(&recipe.as_str()))
    {
        return Key {
            version: 1,
            layout: layout.digest(),
            fingerprint,
        };
    }
    for recipe in recipes {
        layout.update(recipe.as_bytes());
        layout.update(b"\n");
    }
    Key {
        version: 2,
        layout: layout.digest(),
        fingerprint,
    }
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
pub(super) struct Entry<'a>(CacheFile<'a>);

impl Entry<'_> {
    /// Fills `buffer` from the file if that is valid. Otherwise `pack` fills it, and the result is
    /// saved.
    pub fn read_or(
        &self,
        buffer: &mut [u8],
        report: &mut Report,
        pack: impl FnOnce(&mut [u8]) -> Result<Loss>,
    ) -> Result<Loss> {
        let file = &self.0;
        let path = file.path.to_string_lossy();
        let miss = match file.read(buffer) {
            Ok(loss) => {
                report.notes.push(format!("cache hit: {}", Escaped(&path)));
                return Ok(loss);
            }
            Err(why) => why,
        };
        let is_migration = file.is_of_older_version();
        let loss = pack(buffer)?;
        let saved = file.write(buffer, loss);
        report.notes.push(match is_migration && saved.is_ok() {
            true => format!(
                "cache migrated to version {}: {}",
                file.key.version,
                Escaped(&path)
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
        let key_of = |recipe: &str| {
            let key = key(
                [vec![1, 2, 3]].into_iter(),
                &BTreeSet::from([recipe.to_owned()]),
                7,
            );
            (key.version, key.layout)
        };
        let released = VERSION_1_RECIPES[0];
        assert_eq!(key_of(released), (1, xxh3_64(&[1, 2, 3])));
        let lower = key_of(&released.replace("46000", "45000"));
        let higher = key_of(&released.replace("46000", "46300"));
        assert_eq!([lower.0, higher.0], [2, 2]);
        assert_ne!(lower.1, higher.1);
    }
}
