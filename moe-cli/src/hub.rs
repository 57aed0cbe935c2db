//! Opens a model from a folder, or from the Hugging Face hub through its usual cache.

use anyhow::{Context, Result, bail};
use hf_hub::api::sync::{ApiBuilder, ApiRepo};
use hf_hub::{Cache, CacheRepo};
use moe_kernels::Model;
use moe_kernels::internal::{CONFIG, Escaped, INDEX, SINGLE, Size};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Opens `name`. From the hub, only the files that hold `layer`, or else the first MoE layer, are fetched.
pub fn open(name: &str, layer: Option<usize>) -> Result<Model> {
    if Path::new(name).exists() {
        return Ok(Model::open(name)?);
    }
    let is_word = |word: &str| {
        word.starts_with(char::is_alphanumeric) && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    if !name
        .split_once('/')
        .is_some_and(|(owner, model)| is_word(owner) && is_word(model) && !Path::new(owner).is_dir())
    {
        bail!("{name}: no such folder");
    }
    Repository::new(name)?.open(layer).with_context(|| format!("{name} is not a folder, and as a hub model"))
}

struct Repository {
    remote: ApiRepo,
    local: CacheRepo,
    token: Option<String>,
}

impl Repository {
    fn new(name: &str) -> Result<Self> {
        let home = Cache::from_env();
        let cache = std::env::var_os("HF_HUB_CACHE").map_or_else(|| home.clone(), |folder| Cache::new(folder.into()));
        let token = std::env::var("HF_TOKEN").ok().or_else(|| home.token());
        let api = ApiBuilder::from_env()
            .with_cache_dir(cache.path().clone())
            .with_token(token.clone())
            .with_retries(2)
            .build()?;
        Ok(Self { remote: api.model(name.into()), local: cache.model(name.into()), token })
    }

    fn open(&self, layer: Option<usize>) -> Result<Model> {
        let config = self.require(CONFIG)?;
        let folder = config.parent().context("the cache has no folder")?;
        if self.local.get(SINGLE).is_none() && self.fetch(INDEX)?.is_none() {
            self.require(SINGLE)?;
        }
        let model = Model::open(folder)?;
        let layer = layer.or(model.moe_layers().first().copied()).context("the model has no MoE layer")?;
        for file in model.layer(layer).files()? {
            self.require(&file.to_string_lossy())?;
        }
        Ok(model)
    }

    fn require(&self, file: &str) -> Result<PathBuf> {
        self.fetch(file)?.with_context(|| format!("{file} is not on the hub"))
    }

    /// Gives `None` if the hub has no such file.
    fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        if let Some(path) = self.local.get(file) {
            return Ok(Some(path));
        } else if std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| !matches!(value.as_str(), "" | "0" | "false")) {
            bail!("{file} is not in the cache, and HF_HUB_OFFLINE is set");
        }
        let request = ureq::builder().timeout_connect(Duration::from_secs(10)).build().head(&self.remote.url(file));
        let request =
            self.token.iter().fold(request, |request, token| request.set("Authorization", &format!("Bearer {token}")));
        let size = match request.set("Accept-Encoding", "identity").call() {
            Err(ureq::Error::Status(404, _)) => return Ok(None),
            Err(error) => bail!("{error}"),
            Ok(response) => response.header("content-length").and_then(|size| size.parse().ok()),
        };
        eprintln!("fetching {} ({})", Escaped(file), size.map_or("size unknown".into(), |size| Size(size).to_string()));
        Ok(Some(self.remote.download(file).map_err(|error| anyhow::anyhow!("{file}: {error}"))?))
    }
}
