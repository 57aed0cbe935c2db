//! A model's folder: its config, and its tensors in one or more safetensors files.

mod json;
mod listing;
pub mod prefix;
mod schemes;
pub mod settings;
pub mod shard;
mod suffixes;

use crate::projection::Stated;
use crate::{Error, Mlp, Result, Tensor, Weights, limits};
use listing::{Listing, Text};
use settings::Settings;
use shard::Shard;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;

/// The names of a checkpoint's files.
pub const CONFIG: &str = "config.json";
/// See [`CONFIG`].
pub const INDEX: &str = "model.safetensors.index.json";
/// See [`CONFIG`].
pub const SINGLE: &str = "model.safetensors";

/// A checkpoint as released. Opening it reads no weights, and a shard is opened only when one of its tensors is used.
///
/// Its files must not change while a layer loads from them.
pub struct Checkpoint {
    folder: PathBuf,
    config: serde_json::Value,
    config_name: String,
    schemes: Result<Vec<Stated>>,
    /// The file of each tensor.
    files: BTreeMap<String, String>,
    shards: BTreeMap<String, OnceLock<Result<Shard>>>,
}

impl Checkpoint {
    /// Opens a folder that holds `config.json`, and `model.safetensors`, an index of shards, or just the shards.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let path = folder.join(CONFIG);
        let config = json::parse(
            &path,
            &json::quote_non_finite(&json::read(&path, limits::CONFIG)?),
            limits::CONFIG,
        )?;
        let config_name = path.display().to_string();
        let (mut files, mut shards) = (BTreeMap::new(), BTreeMap::new());
        if folder.join(INDEX).exists() && !folder.join(SINGLE).exists() {
            let path = folder.join(INDEX);
            let text = json::read(&path, limits::INDEX)?;
            let Listing(listed) = json::parse::<Index>(&path, &text, limits::INDEX)?.weight_map;
            files = listed
                .into_iter()
                .map(|(name, Text(file))| (name, file.into_owned()))
                .collect();
            let named = indexed_shards(&files).map_err(|error| error.about(path.display()))?;
            shards.extend(
                named
                    .into_iter()
                    .map(|file| (file.to_owned(), OnceLock::new())),
            );
        } else {
            for file in shard_names(folder)? {
                let shard = Shard::open(&folder.join(&file))?;
                for name in shard.names() {
                    if let Some(other) = files.insert(name.clone(), file.clone()) {
                        let both = format_args!("tensor {name} is in both {other} and {file}");
                        return Err(Error::invalid(both).about(folder.display()));
                    }
                }
                shards.insert(file, OnceLock::from(Ok(shard)));
            }
        }
        let schemes = schemes::schemes(Settings::new(&config, &config_name));
        Ok(Self {
            folder: folder.into(),
            config,
            config_name,
            schemes,
            files,
            shards,
        })
    }

    /// Whether a tensor of this name is listed.
    pub fn contains(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Result<Tensor<'static>> {
        let file = self
            .files
            .get(name)
            .ok_or_else(|| self.blame(format_args!("tensor {name} is missing")))?;
        self.shards[file]
            .get_or_init(|| Shard::open(&self.folder.join(file)))
            .as_ref()
            .map_err(Error::clone)?
            .tensor(name)
    }

    /// The experts named `<prefix>.<index>.<projection>`, given the names of gate, up and down.
    pub fn experts<'a>(&'a self, prefix: &str, projections: [&'a str; 3]) -> Weights<'a> {
        let prefix = prefix.to_owned();
        Weights::per_expert(move |expert| {
            let [gate, up, down] =
                projections.map(|name| self.projection(&format!("{prefix}.{expert}.{name}")));
            Ok(Mlp::separate(gate?, up?, down?))
        })
    }

    #[doc(hidden)]
    pub fn settings(&self) -> Settings<'_> {
        Settings::new(&self.config, &self.config_name)
    }

    #[doc(hidden)]
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.files.keys().map(String::as_str)
    }

    /// Every file that may be read.
    #[doc(hidden)]
    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        [CONFIG, INDEX]
            .into_iter()
            .chain(self.shards.keys().map(String::as_str))
            .map(|file| self.folder.join(file))
    }

    /// The file that holds a tensor, relative to the folder.
    #[doc(hidden)]
    pub fn file_of(&self, name: &str) -> Option<&Path> {
        self.files.get(name).map(Path::new)
    }

    #[doc(hidden)]
    pub fn blame(&self, message: impl std::fmt::Display) -> Error {
        Error::invalid(message).about(self.folder.display())
    }
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Checkpoint").field(&self.folder).finish()
    }
}

/// Opens a regular file or a link to one. Opening a pipe would wait for ever.
pub(crate) fn open_file(path: &Path) -> Result<File> {
    match path
        .metadata()
        .map_err(|cause| Error::io(path, cause))?
        .is_file()
    {
        true => File::open(path).map_err(|cause| Error::io(path, cause)),
        false => Err(Error::io(path, "not a regular file")),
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
        Err(Error::io(
            folder,
            format_args!("found neither {SINGLE} nor {INDEX}"),
        ))
    } else {
        Ok(names)
    }
}
