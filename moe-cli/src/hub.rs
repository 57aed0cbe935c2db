//! Opens a model from a folder, or from the Hugging Face hub through its usual cache.
//!
//! The `hf-hub` crate is not used: it takes a file's commit from a ranged request, which mirrors do
//! not always answer.

use crate::files::{progress_bar, save_whole};
use anyhow::{Context, Result, bail};
use moe_kernels::Model;
use moe_kernels::internal::{CONFIG, Escaped, INDEX, SINGLE, Size};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

/// Opens `name`. From the hub, only the files that hold `layer`, or else the first MoE layer, are
/// fetched.
pub fn open(name: &str, layer: Option<usize>) -> Result<Model> {
    if Path::new(name).exists() {
        return Ok(Model::open(name)?);
    }
    let is_word = |word: &str| {
        word.starts_with(char::is_alphanumeric)
            && word
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    if !name.split_once('/').is_some_and(|(owner, model)| {
        is_word(owner) && is_word(model) && !Path::new(owner).is_dir()
    }) {
        bail!("{name}: no such folder");
    }
    Repository::new(name)
        .and_then(|repository| repository.open(layer))
        .with_context(|| format!("{name} is not a folder, and as a hub model"))
}

struct Repository {
    url: String,
    token: Option<String>,
    /// Its folder in the cache.
    folder: PathBuf,
}

impl Repository {
    /// Reads the variables that `huggingface_hub` does.
    fn new(name: &str) -> Result<Self> {
        let path = |variable| env::var_os(variable).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").or(env::home_dir().map(|home| home.join(".cache")));
        let home = path("HF_HOME")
            .or(caches.map(|caches| caches.join("huggingface")))
            .context("HF_HOME is not set")?;
        let endpoint = env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Ok(Self {
            url: format!("{}/{name}/resolve", endpoint.trim_end_matches('/')),
            token: env::var("HF_TOKEN")
                .ok()
                .or(fs::read_to_string(home.join("token")).ok()),
            folder: path("HF_HUB_CACHE")
                .unwrap_or(home.join("hub"))
                .join(format!("models--{}", name.replace('/', "--"))),
        })
    }

    fn open(&self, layer: Option<usize>) -> Result<Model> {
        let commit = self.commit()?;
        let require = |file: &str| {
            if self.fetch(&commit, file)? {
                Ok(())
            } else {
                bail!("{file} is not on the hub")
            }
        };
        require(CONFIG)?;
        if !self.snapshot(&commit).join(SINGLE).exists() && !self.fetch(&commit, INDEX)? {
            require(SINGLE)?;
        }
        let model = Model::open(self.snapshot(&commit))?;
        let layer = layer
            .or(model.moe_layers().first().copied())
            .context("the model has no MoE layer")?;
        model
            .layer(layer)
            .files()?
            .iter()
            .try_for_each(|file| require(&file.to_string_lossy()))?;
        Ok(model)
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Gives `None` if the hub has no such file.
    fn request(&self, method: &str, file: &str, redirects: u32) -> Result<Option<ureq::Response>> {
        if env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| !matches!(value.to_lowercase().as_str(), "" | "0" | "false"))
        {
            bail!("{file} is not in the cache, and HF_HUB_OFFLINE is set");
        }
        let agent = ureq::builder()
            .timeout_connect(Duration::from_secs(10))
            .timeout_read(Duration::from_secs(300));
        let agent = agent
            .redirects(redirects)
            .redirect_auth_headers(ureq::RedirectAuthHeaders::SameHost)
            .build();
        let mut request = agent.request(method, &format!("{}/{file}", self.url));
        if let Some(token) = &self.token {
            request = request.set("Authorization", &format!("Bearer {}", token.trim()));
        }
        match request.call() {
            Ok(response) => Ok(Some(response)),
            Err(ureq::Error::Status(404, _)) => Ok(None),
            Err(error) => bail!("{error}"),
        }
    }

    /// The commit that the cache holds, or else the hub's latest, so that all files come from one.
    fn commit(&self) -> Result<String> {
        let reference = self.folder.join("refs/main");
        if let Ok(commit) = fs::read_to_string(&reference) {
            return Ok(commit.trim().into());
        }
        let response = self
            .request("HEAD", &format!("main/{CONFIG}"), 0)?
            .context("it is not on the hub")?;
        let commit = response
            .header("x-repo-commit")
            .filter(|commit| commit.chars().all(|c| c.is_ascii_hexdigit()));
        let commit =
            commit.context("the hub named no commit; if the model was renamed, use its new id")?;
        save(&reference, commit.as_bytes())?;
        Ok(commit.into())
    }

    /// Says whether the file is now in the cache.
    fn fetch(&self, commit: &str, file: &str) -> Result<bool> {
        let path = self.snapshot(commit).join(file);
        if !path.exists() {
            let Some(response) = self.request("GET", &format!("{commit}/{file}"), 5)? else {
                return Ok(false);
            };
            let size = response
                .header("content-length")
                .and_then(|size| size.parse().ok());
            eprintln!(
                "fetching {} ({})",
                Escaped(file),
                size.map_or("size unknown".into(), |size| Size(size).to_string())
            );
            save(
                &path,
                progress_bar("fetching", size.unwrap_or(0)).wrap_read(response.into_reader()),
            )?;
        }
        Ok(true)
    }
}

fn save(path: &Path, contents: impl io::Read) -> Result<()> {
    let saved = path
        .parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| save_whole(path, contents));
    saved.with_context(|| format!("cannot fetch {}", path.display()))
}
