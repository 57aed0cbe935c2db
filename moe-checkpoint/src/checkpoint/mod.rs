//! A model's settings and tensors: a folder with a config and safetensors files, or GGUF files.

mod projections;

use crate::files::gguf::{self, Extent};
use crate::files::{CONFIG, Contents, INDEX, Settings, Shard, folder_of, json};
use crate::quantization::side_files::{self, SideFiles};
use crate::quantization::{self, Quantization, arithmetic};
use moe_core::backend::Role;
use moe_core::{Error, Result, Tensor};
use std::ops::Bound;
use std::path::{Path, PathBuf};

/// A checkpoint as released. Opening it reads no weights, and a shard is opened only when one of
/// its tensors is used.
pub struct Checkpoint {
    folder: PathBuf,
    /// `config.json`, or the keys of the first GGUF file.
    config: serde_json::Value,
    /// The path of the file that `config` comes from.
    config_name: String,
    /// What errors call the model: its folder, or its first GGUF file.
    name: String,
    /// The files in `folder` that may be read, beside the shards.
    metadata_files: Vec<&'static str>,
    side_files: SideFiles,
    pub(crate) quantization: Quantization,
    contents: Contents,
    is_gguf: bool,
}

impl Checkpoint {
    /// Opens a folder that holds `config.json`, and `model.safetensors`, an index of shards, or
    /// just the shards. The path of any of those files stands for the folder.
    ///
    /// It also opens GGUF: a file, any file of a split set, or a folder that holds one model.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref();
        if let Some(file) = gguf::find(path)? {
            return Self::open_gguf(&file, Extent::Whole);
        } else if !path.is_file() {
            return Self::open_folder(path);
        }
        let checkpoint = Self::open_folder(folder_of(path))?;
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
    pub(crate) fn open_config(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG);
        let config = json::read_config(&path)?;
        let config_name = path.display().to_string();
        let settings = Settings::new(&config, &config_name);
        let side_files = match quantization::may_have_side_files(settings) {
            true => SideFiles::read(folder),
            false => SideFiles::default(),
        };
        Ok(Self {
            folder: folder.into(),
            name: folder.display().to_string(),
            metadata_files: [[CONFIG, INDEX], side_files::NAMES].concat(),
            quantization: Quantization::of_config(settings, &side_files),
            side_files,
            config,
            config_name,
            contents: Contents::default(),
            is_gguf: false,
        })
    }

    /// Reads what tells of a model before its weights are there: the config, or headers of GGUF.
    /// GGUF files may then end before their tensors, so nothing can be loaded.
    pub(crate) fn open_outline(path: &Path) -> Result<Self> {
        if let Some(file) = gguf::find(path)? {
            return Self::open_gguf(&file, Extent::Header);
        }
        let is_own = |name: &str| name == CONFIG || name == INDEX || name.ends_with(".safetensors");
        match path.file_name().filter(|_| path.is_file()) {
            None => Self::open_config(path),
            Some(name) if is_own(&name.to_string_lossy()) => Self::open_config(folder_of(path)),
            Some(_) => Err(Error::file(path, "neither GGUF nor a model's config.json")),
        }
    }

    fn open_folder(folder: &Path) -> Result<Self> {
        let without_tensors = Self::open_config(folder)?;
        Ok(Self {
            contents: Contents::of_folder(folder)?,
            ..without_tensors
        })
    }

    fn open_gguf(path: &Path, extent: Extent) -> Result<Self> {
        let (contents, config, config_name) = gguf::open_set(path, extent)?;
        Ok(Self {
            folder: folder_of(path).into(),
            name: config_name.clone(),
            metadata_files: Vec::new(),
            // A `.scale` multiplies its projection's outputs. Without the files' data it cannot be read, and
            // is ignored, as it takes no memory of its own.
            quantization: Quantization::of_gguf(match extent {
                Extent::Whole => Role::GLOBAL_SCALE,
                Extent::Header => Role::OfActivations,
            }),
            side_files: SideFiles::default(),
            config,
            config_name,
            contents,
            is_gguf: true,
        })
    }

    /// The files beside the config that a download is to fetch if the model has them. Once one has
    /// come, the checkpoint must be opened again, and may then want another.
    pub fn side_files(&self) -> &'static [&'static str] {
        let has_scales = self.names().any(|name| name.contains("weight_scale"));
        match has_scales || self.contents.files.is_empty() {
            true => &side_files::NAMES[..self.side_files.wanted],
            false => &[],
        }
    }

    /// The settings of the tool that quantized the model, if one did.
    pub fn quantization(&self) -> Result<Option<Settings<'_>>> {
        let of_config = quantization::quantization_config(self.settings());
        Ok(self.side_files.settings()?.or(of_config))
    }

    /// Refuses a model whose settings change its arithmetic in a way that we do not follow.
    pub fn refuse_unknown_arithmetic(&self) -> Result<()> {
        arithmetic::refuse_unknown(self.settings())
    }

    /// Whether the config says that the routed experts are MXFP4, whatever its schemes are.
    pub fn says_fp4(&self) -> bool {
        self.quantization.says_fp4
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
    pub(crate) fn stored_bytes(&self, name: &str) -> Result<u64> {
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

    /// The config, or the keys of a GGUF file.
    pub fn settings(&self) -> Settings<'_> {
        Settings::new(&self.config, &self.config_name)
    }

    /// The names of all tensors, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.contents.files.keys().map(String::as_str)
    }

    /// The names that start with `start`.
    pub(crate) fn names_under<'a>(&'a self, start: &'a str) -> impl Iterator<Item = &'a str> {
        let from = (Bound::Included(start), Bound::Unbounded);
        let later = self.contents.files.range::<str, _>(from);
        let names = later.map(|(name, _)| name.as_str());
        names.take_while(move |name| name.starts_with(start))
    }

    /// The folder that holds the files.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether the files are GGUF rather than safetensors.
    pub fn is_gguf(&self) -> bool {
        self.is_gguf
    }

    /// Every file that may be read.
    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        (self.metadata_files.iter().copied())
            .chain(self.contents.shards.keys().map(String::as_str))
            .map(|file| self.folder.join(file))
    }

    /// The file that holds a tensor, relative to the folder.
    pub fn file_of(&self, name: &str) -> Option<&Path> {
        self.contents.files.get(name).map(Path::new)
    }

    /// An error about this model.
    pub(crate) fn blame(&self, message: impl std::fmt::Display) -> Error {
        self.about(Error::invalid(message))
    }

    /// Puts the model's name before an error.
    pub(crate) fn about(&self, error: Error) -> Error {
        error.about(&self.name)
    }
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Checkpoint").field(&self.folder).finish()
    }
}
