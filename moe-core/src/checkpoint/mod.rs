//! A model's folder: its config, and its tensors in one or more safetensors files.

pub mod prefix;
mod schemes;
pub mod settings;
pub mod shard;
mod suffixes;

use crate::projection::Stated;
use crate::{Error, Mlp, Result, Tensor, Weights, limits};
use serde::de::DeserializeOwned;
use settings::Settings;
use shard::Shard;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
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
    files: BTreeMap<String, PathBuf>,
    shards: BTreeMap<PathBuf, OnceLock<Result<Shard>>>,
}

impl Checkpoint {
    /// Opens a folder that holds `config.json`, and `model.safetensors`, an index of shards, or just the shards.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let config: serde_json::Value = read_json(&folder.join(CONFIG), limits::CONFIG_BYTES)?;
        let config_name = folder.join(CONFIG).display().to_string();
        let (mut files, mut shards) = (BTreeMap::new(), BTreeMap::new());
        if folder.join(INDEX).exists() && !folder.join(SINGLE).exists() {
            files = read_index(&folder.join(INDEX))?;
            shards.extend(files.values().map(|file| (file.clone(), OnceLock::new())));
        } else {
            for file in shard_names(folder)? {
                let shard = Shard::open(&folder.join(&file))?;
                for name in shard.names() {
                    if let Some(other) = files.insert(name.clone(), file.clone()) {
                        let both = format_args!("tensor {name} is in both {} and {}", other.display(), file.display());
                        return Err(Error::invalid(both).about(folder.display()));
                    }
                }
                shards.insert(file, OnceLock::from(Ok(shard)));
            }
        }
        let schemes = schemes::schemes(Settings::new(&config, &config_name));
        Ok(Self { folder: folder.into(), config, config_name, schemes, files, shards })
    }

    /// Whether a tensor of this name is listed.
    pub fn contains(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Result<Tensor<'static>> {
        let file = self.files.get(name).ok_or_else(|| self.blame(format_args!("tensor {name} is missing")))?;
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
            let [gate, up, down] = projections.map(|name| self.projection(&format!("{prefix}.{expert}.{name}")));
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
            .map(Path::new)
            .into_iter()
            .chain(self.shards.keys().map(PathBuf::as_path))
            .map(|file| self.folder.join(file))
    }

    /// The file that holds a tensor, relative to the folder.
    #[doc(hidden)]
    pub fn file_of(&self, name: &str) -> Option<&Path> {
        self.files.get(name).map(PathBuf::as_path)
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
    match path.metadata().map_err(|cause| Error::io(path, cause))?.is_file() {
        true => File::open(path).map_err(|cause| Error::io(path, cause)),
        false => Err(Error::io(path, "not a regular file")),
    }
}

fn read_json<T: DeserializeOwned>(path: &Path, limit: u64) -> Result<T> {
    let (mut file, mut bytes) = (open_file(path)?, Vec::new());
    let size = file.metadata().map_err(|cause| Error::io(path, cause))?.len();
    if size > limit {
        return Err(Error::mismatch(path.display(), format_args!("at most {limit} bytes"), size));
    }
    file.read_to_end(&mut bytes).map_err(|cause| Error::io(path, cause))?;
    let invalid = |why: &dyn std::fmt::Display| Error::invalid(why).about(path.display());
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(invalid(&"this is a Git LFS pointer; run `git lfs pull`"));
    }
    serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0)
        .map_err(|cause| invalid(&format_args!("invalid JSON: {cause}")))
}

fn read_index(path: &Path) -> Result<BTreeMap<String, PathBuf>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, PathBuf>,
    }
    let files = read_json::<Index>(path, limits::INDEX_BYTES)?.weight_map;
    let inside = |file: &Path| file.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    match files.iter().find(|(_, file)| !inside(file)) {
        Some((name, file)) => {
            Err(Error::invalid(format_args!("{name} is in {}, outside the folder", file.display()))
                .about(path.display()))
        }
        None => Ok(files),
    }
}

/// The safetensors files of a folder without an index.
fn shard_names(folder: &Path) -> Result<Vec<PathBuf>> {
    if folder.join(SINGLE).symlink_metadata().is_ok() {
        return Ok(vec![SINGLE.into()]);
    }
    let entries = folder.read_dir().map_err(|cause| Error::io(folder, cause))?.flatten();
    let is_shard = |name: &PathBuf| {
        name.extension().is_some_and(|end| end == "safetensors") && !name.to_string_lossy().starts_with('.')
    };
    let mut names: Vec<_> = entries.map(|entry| PathBuf::from(entry.file_name())).filter(is_shard).collect();
    names.sort();
    if names.is_empty() {
        Err(Error::io(folder, format_args!("found neither {SINGLE} nor {INDEX}")))
    } else {
        Ok(names)
    }
}
