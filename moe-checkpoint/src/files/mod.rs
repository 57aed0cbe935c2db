//! The two containers, safetensors and GGUF, read into one form: settings as JSON, and tensors by name.

mod contents;
pub mod gguf;
pub mod json;
pub mod limits;
mod listing;
mod settings;
mod shard;

pub use contents::Contents;
pub use gguf::{choose_gguf, gguf_files_in, has_whole_gguf_header};
pub use settings::Settings;
pub use shard::Shard;

use std::path::Path;

/// The name of the config in a folder of safetensors.
pub const CONFIG: &str = "config.json";
/// The name of the file that says which shard holds each tensor.
pub const INDEX: &str = "model.safetensors.index.json";
/// The name of the safetensors file of a model that has only one.
pub const SINGLE: &str = "model.safetensors";

pub fn folder_of(file: &Path) -> &Path {
    let parent = file.parent().filter(|it| !it.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}
