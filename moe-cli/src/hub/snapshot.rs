//! Which of a model's files to fetch.

use super::cache::Cache;
use super::environment::Environment;
use super::failure::Failure;
use super::server::Server;
use super::{download, is_commit};
use anyhow::{Context, Result, anyhow, bail};
use moe_kernels::checkpoint::Outline;
use moe_kernels::checkpoint::{CONFIG, INDEX, SINGLE, choose_gguf, gguf_files_in};
use moe_kernels::{Checkpoint, Model};
use std::path::Path;
use tempfile::TempDir;

/// One commit of a model, which all of its files come from.
pub struct Snapshot<'a> {
    revision: &'a str,
    commit: String,
    cache: Cache,
    /// The hub, or the reason why it is not to be asked.
    server: Result<Server, String>,
}

impl<'a> Snapshot<'a> {
    /// The hub's commit for `revision`. If the hub cannot tell, the one in the cache.
    pub fn find(name: &str, revision: &'a str) -> Result<Self> {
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

    pub fn open(&self, layer: Option<usize>, quantization: Option<&str>) -> Result<Model> {
        let model = if quantization.is_some() {
            self.open_gguf(&self.named_gguf(quantization)?)?
        } else if let Some(missing) = self.fetch_config_and_listing()? {
            self.open_gguf(&self.any_gguf()?.ok_or_else(|| self.lacks(missing))?)?
        } else {
            self.open_safetensors(layer)?
        };
        // Until now the revision has led to the older commit, which still works without a network.
        self.cache.remember(self.revision, &self.commit);
        Ok(model)
    }

    /// See [`Source::outline`](super::Source::outline).
    pub fn outline(self, quantization: Option<&str>) -> Result<(Outline, Option<TempDir>)> {
        let has_config = quantization.is_none() && self.fetch(CONFIG)?;
        let gguf = match quantization {
            Some(_) => Some(self.named_gguf(quantization)?),
            None if has_config && (self.lists(INDEX) || self.lists(SINGLE)) => None,
            None => self.any_gguf()?,
        };
        let outline = match gguf {
            Some(files) => self.outline_gguf(&files)?,
            None if has_config => {
                let open = || Outline::open(&self.cache.snapshot(&self.commit));
                (
                    self.with_side_files(open, |it| it.model().checkpoint())?,
                    None,
                )
            }
            None => return Err(self.lacks(CONFIG)),
        };
        // An older commit may have weights, which should go on working without a network.
        if self.cache.commit_of(self.revision).is_none() {
            self.cache.remember(self.revision, &self.commit);
        }
        Ok(outline)
    }

    /// Whether the cache or the hub has a file. This does not fetch it.
    fn lists(&self, file: &str) -> bool {
        let is_on = |server: &Server| server.describe(&self.commit, file, false).is_ok();
        self.cache.file(&self.commit, file).exists() || self.server.as_ref().is_ok_and(is_on)
    }

    /// The cache takes only whole files, so headers go to a folder of their own.
    fn outline_gguf(&self, files: &[String]) -> Result<(Outline, Option<TempDir>)> {
        let cached = |file: &String| self.cache.file(&self.commit, file);
        let Some(missing) = files.iter().find(|file| !cached(file).exists()) else {
            return Ok((Outline::open(&cached(&files[0]))?, None));
        };
        let server = self.server.as_ref().map_err(|_| self.lacks(missing))?;
        let folder = tempfile::tempdir()?;
        let place = |file: &str| folder.path().join(file.rsplit('/').next().unwrap_or(file));
        for file in files {
            let fetch = || {
                let listed = server.describe(&self.commit, file, true)?;
                download::download_header(server, &listed, &place(file))
            };
            fetch().with_context(|| format!("cannot fetch the header of {file}"))?;
        }
        Ok((Outline::open(&place(&files[0]))?, Some(folder)))
    }

    /// The files of the GGUF model that has been asked for.
    fn named_gguf(&self, quantization: Option<&str>) -> Result<Vec<String>> {
        choose_gguf(&self.gguf_files()?, quantization)?.context("it has no GGUF files")
    }

    /// The files of its GGUF model, if it has one.
    fn any_gguf(&self) -> Result<Option<Vec<String>>> {
        // A hub that cannot list files may well have no GGUF.
        Ok(choose_gguf(&self.gguf_files().unwrap_or_default(), None)?)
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
        let open = || Model::open(self.cache.snapshot(&self.commit));
        let model = self.with_side_files(open, |it| it.checkpoint())?;
        let layer = layer
            .or(model.moe_layers().first().copied())
            .context("the model has no MoE layer")?;
        for file in model.module(layer)?.files() {
            self.require(&file.to_string_lossy())?;
        }
        Ok(model)
    }

    /// One of ModelOpt's files beside the config may call for another.
    fn with_side_files<T>(
        &self,
        open: impl Fn() -> moe_kernels::Result<T>,
        checkpoint: impl Fn(&T) -> &Checkpoint,
    ) -> Result<T> {
        let mut model = open()?;
        let mut tried = 0;
        while let Some(file) = checkpoint(&model).side_files().get(tried) {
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
