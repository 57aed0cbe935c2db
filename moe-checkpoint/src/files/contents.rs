//! Which file each of a checkpoint's tensors is in.

use super::listing::{Listing, Text};
use super::{INDEX, SINGLE, Shard, json, limits};
use moe_core::{Error, Result};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};
use std::sync::OnceLock;

/// Where the tensors are.
#[derive(Default)]
pub struct Contents {
    /// The file of each tensor.
    pub files: BTreeMap<String, String>,
    /// Each shard by the name of its file. A shard is opened when one of its tensors is first used.
    pub shards: BTreeMap<String, OnceLock<Result<Shard>>>,
}

impl Contents {
    pub fn of_folder(folder: &Path) -> Result<Self> {
        let index = folder.join(INDEX);
        match index.exists() && !folder.join(SINGLE).exists() {
            true => Self::from_index(&index),
            false => Self::from_headers(folder),
        }
    }

    fn from_index(path: &Path) -> Result<Self> {
        let bytes = json::read(path, limits::INDEX)?;
        let text = json::without_long_strings(&bytes);
        let index: Index = json::parse(path, &text, limits::INDEX)?;
        let listed = index.weight_map.0.into_iter();
        let files = listed
            .map(|(name, Text(file))| (name, file.into_owned()))
            .collect();
        let named = indexed_shards(&files).map_err(|error| error.about(path.display()))?;
        let shards = named
            .into_iter()
            .map(|file| (file.to_owned(), OnceLock::new()))
            .collect();
        Ok(Self { files, shards })
    }

    fn from_headers(folder: &Path) -> Result<Self> {
        let mut contents = Self::default();
        for file in shard_names(folder)? {
            contents.add(folder, &file, Shard::open(&folder.join(&file))?)?;
        }
        Ok(contents)
    }

    /// Adds the tensors of a `file` in `folder`.
    pub fn add(&mut self, folder: &Path, file: &str, shard: Shard) -> Result<()> {
        for name in shard.names() {
            if let Some(other) = self.files.insert(name.clone(), file.into()) {
                let both = format!("tensor {name} is in both {other} and {file}");
                return Err(Error::invalid(both).about(folder.display()));
            }
        }
        self.shards.insert(file.into(), OnceLock::from(Ok(shard)));
        Ok(())
    }
}

#[derive(serde::Deserialize)]
struct Index<'a> {
    #[serde(borrow)]
    weight_map: Listing<Text<'a>>,
}

/// The files that an index names, which must be inside its folder.
fn indexed_shards(files: &BTreeMap<String, String>) -> Result<BTreeSet<&str>> {
    let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    let mut shards = BTreeSet::new();
    for (name, file) in files {
        if shards.insert(file.as_str()) && !Path::new(file).components().all(is_inside) {
            return Err(Error::invalid(format_args!(
                "{name} is in {file}, outside the folder"
            )));
        } else if shards.len() > limits::SHARDS {
            return Err(Error::mismatch(
                "weight_map",
                format_args!("at most {} shards", limits::SHARDS),
                "more",
            ));
        }
    }
    Ok(shards)
}

pub fn has_safetensors(folder: &Path) -> bool {
    folder.join(INDEX).exists() || shard_names(folder).is_ok()
}

/// The safetensors files of a folder without an index.
fn shard_names(folder: &Path) -> Result<Vec<String>> {
    if folder.join(SINGLE).symlink_metadata().is_ok() {
        return Ok(vec![SINGLE.into()]);
    }
    let entries = folder
        .read_dir()
        .map_err(|cause| Error::io(folder, cause))?
        .flatten();
    let is_shard = |name: &String| name.ends_with(".safetensors") && !name.starts_with('.');
    let mut names: Vec<_> = entries
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .filter(is_shard)
        .collect();
    names.sort();
    if names.is_empty() {
        Err(Error::file(
            folder,
            format_args!("found neither {SINGLE} nor {INDEX}"),
        ))
    } else {
        Ok(names)
    }
}
