//! Opens a model from a folder, or from the Hugging Face hub through huggingface_hub's cache.
//!
//! The `hf-hub` crate, as of 1.0, cannot serve. It moves a download into the cache without checking
//! its hash, its size or even its status, and it does not resume.

mod cache;
mod download;
mod environment;
mod server;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cache::Cache;
use environment::Environment;
use moe_kernels::Model;
use moe_kernels::internal::{CONFIG, INDEX, SINGLE, choose_gguf, gguf_files_in};
use server::{Failure, Server};
use std::path::Path;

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
        let name = &self.model;
        if Path::new(name).exists() {
            ensure!(
                self.revision.is_none(),
                "--revision: {name} is local, and has no revisions"
            );
            return Ok(Model::open(name)?);
        }
        let (id, quantization) = match name.split_once(':') {
            Some((id, quantization)) => (id, Some(quantization)),
            None => (name.as_str(), None),
        };
        let is_gguf_file = name.to_ascii_lowercase().ends_with(".gguf");
        ensure!(
            !is_gguf_file || quantization.is_some(),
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
            .and_then(|snapshot| snapshot.open(layer, quantization))
            .with_context(|| format!("{name} is not a folder, and as a hub model"))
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

/// One commit of a model, which all of its files come from.
struct Snapshot<'a> {
    revision: &'a str,
    commit: String,
    cache: Cache,
    /// Or why it is not to be asked.
    server: Result<Server, String>,
}

impl<'a> Snapshot<'a> {
    /// The hub's commit for `revision`. If the hub cannot tell, the one in the cache.
    fn find(name: &str, revision: &'a str) -> Result<Self> {
        let environment = Environment::read()?;
        let cache = Cache::new(&environment, name);
        let server = match environment.is_offline {
            true => Err("HF_HUB_OFFLINE is set".to_owned()),
            false => Ok(Server::new(environment, name)),
        };
        let cached = cache.commit_of(revision);
        let commit = match (&server, cached) {
            _ if is_commit(revision) => revision.to_owned(),
            (Err(_), Some(cached)) => cached,
            (Err(why), None) => bail!("revision {revision} is not in the cache, and {why}"),
            // With a cache to fall back on, a hub that is down is not worth waiting for.
            (Ok(hub), cached) => match (hub.commit_of(revision, cached.is_none()), cached) {
                (Ok(commit), _) => commit,
                (Err(failure @ Failure::NoRevision), _) | (Err(failure), None) => {
                    return Err(failure).with_context(|| format!("revision {revision}"));
                }
                (Err(failure), Some(cached)) => {
                    log::warn!(
                        "{name}: using the cached {revision}, which may be stale: {failure}"
                    );
                    cached
                }
            },
        };
        Ok(Self {
            revision,
            commit,
            cache,
            server,
        })
    }

    fn open(&self, layer: Option<usize>, quantization: Option<&str>) -> Result<Model> {
        let model = if quantization.is_some() {
            let files = choose_gguf(&self.gguf_files()?, quantization)?;
            self.open_gguf(&files.context("it has no GGUF files")?)?
        } else if let Some(missing) = self.fetch_config_and_listing()? {
            // A hub that cannot list files may well have no GGUF.
            let files = choose_gguf(&self.gguf_files().unwrap_or_default(), None)?;
            self.open_gguf(&files.ok_or_else(|| self.lacks(missing))?)?
        } else {
            self.open_safetensors(layer)?
        };
        // Until now the revision has led to the older commit, which still works without a network.
        self.cache.remember(self.revision, &self.commit);
        Ok(model)
    }

    /// The names of files that may be GGUF: the hub's, or if it cannot tell, those in the cache.
    fn gguf_files(&self) -> Result<Vec<String>> {
        let cached = gguf_files_in(&self.cache.snapshot(&self.commit));
        match &self.server {
            Ok(server) => match server.files(&self.commit, cached.is_empty()) {
                Err(failure) if cached.is_empty() => Err(failure).context("cannot list its files"),
                listed => Ok(listed.unwrap_or(cached)),
            },
            Err(why) if cached.is_empty() => bail!("no GGUF file is in the cache, and {why}"),
            Err(_) => Ok(cached),
        }
    }

    fn open_gguf(&self, files: &[String]) -> Result<Model> {
        files.iter().try_for_each(|file| self.require(file))?;
        Ok(Model::open(self.cache.file(&self.commit, &files[0]))?)
    }

    /// Fetches the config, and the file that lists the safetensors. It names whichever is missing.
    fn fetch_config_and_listing(&self) -> Result<Option<&'static str>> {
        if !self.fetch(CONFIG)? {
            return Ok(Some(CONFIG));
        }
        let has_index = !self.cache.file(&self.commit, SINGLE).exists() && self.fetch(INDEX)?;
        Ok((!has_index && !self.fetch(SINGLE)?).then_some(SINGLE))
    }

    fn open_safetensors(&self, layer: Option<usize>) -> Result<Model> {
        let model = self.open_with_side_files()?;
        let layer = layer
            .or(model.moe_layers().first().copied())
            .context("the model has no MoE layer")?;
        for file in model.layer(layer).files()? {
            self.require(&file.to_string_lossy())?;
        }
        Ok(model)
    }

    /// One of ModelOpt's files beside the config may call for another.
    fn open_with_side_files(&self) -> Result<Model> {
        let open = || Model::open(self.cache.snapshot(&self.commit));
        let mut model = open()?;
        let mut tried = 0;
        while let Some(file) = model.checkpoint().side_files().get(tried) {
            tried += 1;
            match self.fetch(file) {
                Ok(true) => model = open()?,
                Ok(false) => {}
                // A layout is never guessed, so without the file a model is at worst refused.
                Err(error) => log::warn!("{error:#}"),
            }
        }
        Ok(model)
    }

    fn require(&self, file: &str) -> Result<()> {
        self.fetch(file)?
            .then_some(())
            .ok_or_else(|| self.lacks(file))
    }

    fn lacks(&self, file: &str) -> anyhow::Error {
        match &self.server {
            Ok(_) => anyhow!("{file} is not on the hub"),
            Err(why) => anyhow!("{file} is not in the cache, and {why}"),
        }
    }

    /// Says whether the file is now in the cache.
    fn fetch(&self, file: &str) -> Result<bool> {
        let path = self.cache.file(&self.commit, file);
        let is_there = path.exists();
        // A link leads to a blob that is named after its hash. A plain file has yet to be checked.
        let (Ok(server), false) = (&self.server, is_there && path.is_symlink()) else {
            return Ok(is_there);
        };
        let listed = match server.describe(&self.commit, file, !is_there) {
            Ok(listed) => listed,
            Err(_) if is_there => return Ok(true),
            Err(Failure::NoFile) => return Ok(false),
            Err(failure) => return Err(failure).with_context(|| format!("cannot fetch {file}")),
        };
        let download = |partial: &Path| download::download(server, &listed, partial);
        let added = self.cache.add(&listed, &path, download);
        added.with_context(|| format!("cannot fetch {file}"))?;
        Ok(true)
    }
}
