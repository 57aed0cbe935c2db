//! A model's settings and tensors: a folder with a config and safetensors files, or GGUF files.

mod arithmetic;
mod contents;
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
pub use gguf::{choose_gguf, gguf_files_in, has_whole_gguf_header};
pub use prefix::Prefix;
pub use rules::ModuleRules;
pub use settings::Settings;
pub use shard::Shard;

use super::{QuantConfig, Tensor};
use crate::base::{Error, Result};
use contents::{Contents, has_safetensors};
use side_files::SideFiles;
use std::ops::Bound;
use std::path::{Path, PathBuf};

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
            return Self::open_gguf(&file, gguf::Extent::Whole);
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

    /// Reads what tells of a model before its weights are there: the config, or headers of GGUF.
    /// With those, files may end before their tensors, so nothing can be loaded.
    #[doc(hidden)]
    pub fn open_outline(path: &Path, conventions: &[&'static Conventions]) -> Result<Self> {
        if let Some(file) = gguf::find(path)? {
            return Self::open_gguf(&file, gguf::Extent::Header);
        }
        let is_own = |name: &str| name == CONFIG || name == INDEX || name.ends_with(".safetensors");
        match path.file_name().filter(|_| path.is_file()) {
            None => Self::open_config(path, conventions),
            Some(name) if is_own(&name.to_string_lossy()) => {
                Self::open_config(folder_of(path), conventions)
            }
            Some(_) => Err(Error::file(path, "neither GGUF nor a model's config.json")),
        }
    }

    fn open_folder(folder: &Path, conventions: &[&'static Conventions]) -> Result<Self> {
        let without_tensors = Self::open_config(folder, conventions)?;
        Ok(Self {
            contents: Contents::of_folder(folder)?,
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
        let has_scales = self.names().any(|name| name.contains("weight_scale"));
        match has_scales || self.contents.files.is_empty() {
            true => &side_files::NAMES[..self.side_files.wanted],
            false => &[],
        }
    }

    /// The settings of its quantizer, if it has one.
    #[doc(hidden)]
    pub fn quantization(&self) -> Result<Option<Settings<'_>>> {
        let of_config = dialect::quantization_config(self.settings());
        Ok(self.side_files.settings()?.or(of_config))
    }

    /// Refuses a model whose settings change its arithmetic in a way that we do not follow.
    #[doc(hidden)]
    pub fn refuse_unknown_arithmetic(&self) -> Result<()> {
        arithmetic::refuse_unknown(self.settings())
    }

    /// The schemes that a module may follow if it is quantized.
    #[doc(hidden)]
    pub fn schemes_of(&self, module: &str) -> Result<Vec<QuantConfig>> {
        self.dialect.schemes_of(module)
    }

    /// Whether the config says that the routed experts are MXFP4, whatever its schemes are.
    #[doc(hidden)]
    pub fn says_fp4(&self) -> bool {
        self.dialect.says_fp4
    }

    /// Whether a tensor of this name is listed.
    pub fn contains(&self, name: &str) -> bool {
        self.contents.files.contains_key(name)
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Result<Tensor<'static>> {
        self.shard_of(name)?.tensor(name)
    }

    /// The bytes of a tensor in its file, whatever its type.
    #[doc(hidden)]
    pub fn stored_bytes(&self, name: &str) -> Result<u64> {
        self.shard_of(name)?.stored_bytes(name)
    }

    fn shard_of(&self, name: &str) -> Result<&Shard> {
        let Some(file) = self.contents.files.get(name) else {
            return Err(self.blame(format_args!("tensor {name} is missing")));
        };
        let open = || Shard::open(&self.folder.join(file));
        let shard = self.contents.shards[file].get_or_init(open);
        shard.as_ref().map_err(Clone::clone)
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

fn folder_of(file: &Path) -> &Path {
    let parent = file.parent().filter(|it| !it.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}
