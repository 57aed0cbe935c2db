//! A model's settings and tensors: a folder with a config and safetensors files, or GGUF files.

mod conventions;
mod dialect;
mod gguf;
mod json;
mod listing;
mod methods;
mod prefix;
mod projections;
mod rules;
mod settings;
mod shard;
mod side_files;

pub use conventions::{Conventions, QuantMethod, Schemes};
pub(crate) use dialect::Dialect;
pub use gguf::{choose_gguf, gguf_files_in};
pub use prefix::Prefix;
pub use rules::ModuleRules;
pub use settings::Settings;
pub use shard::Shard;

use super::Tensor;
use crate::base::{Error, Result, limits};
use listing::{Listing, Text};
use side_files::SideFiles;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;

/// The names of a checkpoint's files.
pub const CONFIG: &str = "config.json";
/// See [`CONFIG`].
pub const INDEX: &str = "model.safetensors.index.json";
/// See [`CONFIG`].
pub const SINGLE: &str = "model.safetensors";

/// A checkpoint as released. Opening it reads no weights, and a shard is opened only when one of
/// its tensors is used.
pub struct Checkpoint {
    folder: PathBuf,
    config: serde_json::Value,
    config_name: String,
    side_files: SideFiles,
    dialect: Dialect,
    contents: Contents,
    /// The config then has the keys of the first file, and that file's name.
    is_gguf: bool,
}

/// Where the tensors are.
#[derive(Default)]
struct Contents {
    /// The file of each tensor.
    files: BTreeMap<String, String>,
    /// By the names of their files.
    shards: BTreeMap<String, OnceLock<Result<Shard>>>,
}

impl Contents {
    fn from_index(path: &Path) -> Result<Self> {
        let bytes = json::read(path, limits::INDEX)?;
        let text = json::text(&bytes);
        let index: Index = json::parse(path, text.as_bytes(), limits::INDEX)?;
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
    fn add(&mut self, folder: &Path, file: &str, shard: Shard) -> Result<()> {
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

impl Checkpoint {
    /// Opens a folder that holds `config.json`, and `model.safetensors`, an index of shards, or
    /// just the shards. The path of any of those files stands for the folder.
    ///
    /// It also opens GGUF: a file, any file of a split set, or a folder that holds one model.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(folder.as_ref(), &[])
    }

    /// As [`Self::open`], with the rows that backends add to the table of conventions.
    #[doc(hidden)]
    pub fn open_with(path: &Path, conventions: &[&'static Conventions]) -> Result<Self> {
        if let Some(file) = gguf::find(path)? {
            return Self::open_gguf(&file);
        } else if !path.is_file() {
            return Self::open_folder(path, conventions);
        }
        let checkpoint = Self::open_folder(folder_of(path), conventions)?;
        // Another file in the folder may well hold other weights.
        if !checkpoint
            .paths()
            .any(|own| own.file_name() == path.file_name())
        {
            let why = "not one of the files of the checkpoint in its folder";
            return Err(Error::file(path, why));
        }
        Ok(checkpoint)
    }

    /// Reads just the config of a folder, and lists no tensors.
    #[doc(hidden)]
    pub fn open_config(folder: &Path, conventions: &[&'static Conventions]) -> Result<Self> {
        let path = folder.join(CONFIG);
        let config = json::read_config(&path)?;
        let config_name = path.display().to_string();
        let settings = Settings::new(&config, &config_name);
        let side_files = match dialect::may_have_side_files(settings) {
            true => SideFiles::read(folder),
            false => SideFiles::default(),
        };
        Ok(Self {
            folder: folder.into(),
            dialect: Dialect::new(settings, &side_files, conventions),
            side_files,
            config,
            config_name,
            contents: Contents::default(),
            is_gguf: false,
        })
    }

    fn open_folder(folder: &Path, conventions: &[&'static Conventions]) -> Result<Self> {
        let without_tensors = Self::open_config(folder, conventions)?;
        let index = folder.join(INDEX);
        let contents = match index.exists() && !folder.join(SINGLE).exists() {
            true => Contents::from_index(&index)?,
            false => Contents::from_headers(folder)?,
        };
        Ok(Self {
            contents,
            ..without_tensors
        })
    }

    /// The table of conventions with these rows added, if there are any.
    pub(crate) fn dialect_with(&self, conventions: &[&'static Conventions]) -> Option<Dialect> {
        let dialect = || Dialect::new(self.settings(), &self.side_files, conventions);
        (!conventions.is_empty() && !self.is_gguf).then(dialect)
    }

    pub(crate) fn dialect(&self) -> &Dialect {
        &self.dialect
    }

    /// The files beside the config that a download is to fetch if the model has them. Once one has
    /// come, the checkpoint must be opened again, and may then want another.
    #[doc(hidden)]
    pub fn side_files(&self) -> &'static [&'static str] {
        let is_quantized = self.names().any(|name| name.contains("weight_scale"));
        &side_files::NAMES[..if is_quantized {
            self.side_files.wanted
        } else {
            0
        }]
    }

    /// Whether a tensor of this name is listed.
    pub fn contains(&self, name: &str) -> bool {
        self.contents.files.contains_key(name)
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Result<Tensor<'static>> {
        let Some(file) = self.contents.files.get(name) else {
            return Err(self.blame(format_args!("tensor {name} is missing")));
        };
        let open = || Shard::open(&self.folder.join(file));
        match self.contents.shards[file].get_or_init(open) {
            Ok(shard) => shard.tensor(name),
            Err(error) => Err(error.clone()),
        }
    }

    #[doc(hidden)]
    pub fn settings(&self) -> Settings<'_> {
        Settings::new(&self.config, &self.config_name)
    }

    #[doc(hidden)]
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.contents.files.keys().map(String::as_str)
    }

    /// The names that start with `start`.
    #[doc(hidden)]
    pub fn names_under<'a>(&'a self, start: &'a str) -> impl Iterator<Item = &'a str> {
        let from = (Bound::Included(start), Bound::Unbounded);
        let later = self.contents.files.range::<str, _>(from);
        let names = later.map(|(name, _)| name.as_str());
        names.take_while(move |name| name.starts_with(start))
    }

    #[doc(hidden)]
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    #[doc(hidden)]
    pub fn is_gguf(&self) -> bool {
        self.is_gguf
    }

    /// Every file that may be read.
    #[doc(hidden)]
    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        [CONFIG, INDEX]
            .into_iter()
            .chain(side_files::NAMES)
            .filter(|_| !self.is_gguf)
            .chain(self.contents.shards.keys().map(String::as_str))
            .map(|file| self.folder.join(file))
    }

    /// The file that holds a tensor, relative to the folder.
    #[doc(hidden)]
    pub fn file_of(&self, name: &str) -> Option<&Path> {
        self.contents.files.get(name).map(Path::new)
    }

    #[doc(hidden)]
    pub fn blame(&self, message: impl std::fmt::Display) -> Error {
        self.about(Error::invalid(message))
    }

    /// Puts the model's folder before an error, or its first GGUF file.
    #[doc(hidden)]
    pub fn about(&self, error: Error) -> Error {
        match self.is_gguf {
            true => error.about(&self.config_name),
            false => error.about(self.folder.display()),
        }
    }
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Checkpoint").field(&self.folder).finish()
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

fn folder_of(file: &Path) -> &Path {
    let parent = file.parent().filter(|it| !it.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

fn has_safetensors(folder: &Path) -> bool {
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
