//! Opens a model from a folder, or from the Hugging Face hub through huggingface_hub's cache.
//!
//! The `hf-hub` crate, as of 1.0, cannot serve. It moves a download into the cache without checking
//! its hash, its size or even its status, and it does not resume.

mod cache;
mod download;
mod environment;
mod failure;
mod server;
mod snapshot;

use crate::errors::one_line;
use anyhow::{Result, anyhow, ensure};
use moe_kernels::Model;
use moe_kernels::checkpoint::Outline;
use snapshot::Snapshot;
use std::path::Path;
use tempfile::TempDir;

/// The arguments that name a model.
#[derive(clap::Args)]
pub struct Source {
    /// A folder, a GGUF file, or a Hugging Face model id. Among GGUF models, ID:Q4_K_M picks one
    pub model: String,
    /// The branch, tag or commit of a model id [default: its main branch]
    #[arg(long, value_name = "NAME")]
    pub revision: Option<String>,
}

impl Source {
    /// From the hub, only the safetensors that hold `layer`, or else the first MoE layer, are fetched. A
    /// GGUF model has no index, so all of its files are.
    pub fn open(&self, layer: Option<usize>) -> Result<Model> {
        let on_hub = |snapshot: Snapshot, quantization| snapshot.open(layer, quantization);
        self.find(|path| Model::open(path), on_hub)
    }

    /// From the hub, only a config or the headers of GGUF are fetched. Those headers lie in the folder
    /// that comes with the outline, and must last as long.
    pub fn outline(&self) -> Result<(Outline, Option<TempDir>)> {
        self.find(|path| Ok((Outline::open(path)?, None)), Snapshot::outline)
    }

    pub fn is_local(&self) -> bool {
        Path::new(&self.model).exists()
    }

    /// `on_hub` also gets what follows the id, which picks a GGUF model.
    fn find<'a, T>(
        &'a self,
        local: impl FnOnce(&Path) -> moe_kernels::Result<T>,
        on_hub: impl FnOnce(Snapshot<'a>, Option<&'a str>) -> Result<T>,
    ) -> Result<T> {
        let name = &self.model;
        if self.is_local() {
            ensure!(
                self.revision.is_none(),
                "--revision: {name} is local, and has no revisions"
            );
            return Ok(local(Path::new(name))?);
        }
        let (id, quantization) = match name.split_once(':') {
            Some((id, quantization)) => (id, Some(quantization)),
            None => (name.as_str(), None),
        };
        let is_file = |extension| name.to_ascii_lowercase().ends_with(extension);
        ensure!(
            !(is_file(".gguf") || is_file(".json")) || quantization.is_some(),
            "{name}: no such file"
        );
        ensure!(
            is_model_id(id) && quantization != Some(""),
            "{name}: no such folder"
        );
        let revision = self.revision.as_deref().unwrap_or("main");
        ensure!(
            is_revision(revision),
            "--revision: `{revision}` is no branch, tag or commit"
        );
        Snapshot::find(id, revision)
            .and_then(|snapshot| on_hub(snapshot, quantization))
            .map_err(|error| {
                anyhow!(
                    "{} (no folder here is called {name}, so it was taken for a hub id)",
                    one_line(&error)
                )
            })
    }
}

/// Under an owner that is a folder here, it is a mistyped path.
fn is_model_id(name: &str) -> bool {
    let is_word = |word: &str| {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        word.starts_with(char::is_alphanumeric) && word.chars().all(is_allowed)
    };
    name.split_once('/').is_some_and(|(owner, model)| {
        is_word(owner) && is_word(model) && !Path::new(owner).is_dir()
    })
}

/// A revision names a file of the cache, so it must not lead out of it.
fn is_revision(name: &str) -> bool {
    name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|c| c.is_ascii_hexdigit())
}
