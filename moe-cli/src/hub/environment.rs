//! The environment variables of huggingface_hub, with the meanings that it gives them.

use anyhow::{Context, Result};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

pub struct Environment {
    /// Without a slash at the end.
    pub endpoint: String,
    pub token: Option<String>,
    /// The folder that has one for each model.
    pub cache: PathBuf,
    pub is_offline: bool,
    pub makes_symlinks: bool,
    /// How long a question about a file may go unanswered.
    pub metadata_timeout: Duration,
    /// How long a download may stall.
    pub download_timeout: Duration,
}

impl Environment {
    pub fn read() -> Result<Self> {
        let caches = variable("XDG_CACHE_HOME").unwrap_or("~/.cache".into());
        let home = variable("HF_HOME").unwrap_or(format!("{caches}/huggingface"));
        let cache = variable("HF_HUB_CACHE").or(variable("HUGGINGFACE_HUB_CACHE"));
        let token_file = expand(&variable("HF_TOKEN_PATH").unwrap_or(format!("{home}/token")));
        let clean = |token: String| Some(token.trim().to_owned()).filter(|it| !it.is_empty());
        let token = match variable("HF_PROFILE") {
            // No other token stands in for a profile's, since that may be another account's.
            Some(profile) => token_of_profile(&token_file, &profile).and_then(clean),
            None => variable("HF_TOKEN")
                .or(variable("HUGGING_FACE_HUB_TOKEN"))
                .and_then(clean)
                .or(fs::read_to_string(token_file).ok().and_then(clean)),
        };
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.filter(|_| !is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN"))),
            cache: expand(&cache.unwrap_or(format!("{home}/hub"))),
            is_offline: is_true(variable("HF_HUB_OFFLINE").or(variable("TRANSFORMERS_OFFLINE"))),
            makes_symlinks: !is_true(variable("HF_HUB_DISABLE_SYMLINKS")),
            metadata_timeout: timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }
}

/// `hf auth login` keeps the token of each login in an INI file beside the active one's.
fn token_of_profile(token_file: &Path, profile: &str) -> Option<String> {
    let path = token_file.with_file_name("stored_tokens");
    let stored = ini::Ini::load_from_file(&path).unwrap_or_default();
    let token = stored.get_from(Some(format!("oauth-{profile}")), "hf_token");
    if token.is_none() {
        log::warn!(
            "HF_PROFILE: {} has no profile {profile}, so no token is sent; run `hf auth login`",
            path.display()
        );
    }
    token.map(String::from)
}

/// An empty variable counts as not set.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_true(value: Option<String>) -> bool {
    value.is_some_and(|value| matches!(value.to_uppercase().as_str(), "1" | "ON" | "YES" | "TRUE"))
}

/// Expands `~` and variables.
fn expand(path: &str) -> PathBuf {
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    let expanded = shellexpand::full_with_context_no_errors(path, home, |name| env::var(name).ok());
    expanded.into_owned().into()
}

/// Zero stands for the default too.
fn timeout(name: &str) -> Result<Duration> {
    let text = variable(name).unwrap_or("0".into());
    let parsed = text.trim().parse::<u32>();
    let seconds =
        parsed.with_context(|| format!("{name}: expected whole seconds, found {text}"))?;
    Ok(Duration::from_secs(if seconds == 0 {
        10
    } else {
        seconds.into()
    }))
}
