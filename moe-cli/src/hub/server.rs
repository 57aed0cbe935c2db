//! Requests to the hub. For safetensors they use only its `resolve/` URLs, which is all that some mirrors
//! serve. The files of GGUF models have no fixed names, so those need its API too.

use super::download::Hash;
use super::environment::Environment;
use super::failure::{Failure, trying};
use moe_kernels::checkpoint::CONFIG;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

const MOST_REDIRECTS: usize = 10;
/// What must be escaped in one segment of a URL's path.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~');

/// What the hub's API says of a revision.
#[derive(Deserialize)]
struct Contents {
    sha: Option<String>,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

/// What the hub says of a file.
pub struct Listed {
    pub name: String,
    pub url: String,
    pub hash: Hash,
    pub size: Option<u64>,
}

/// Some bytes of a file. Without an end, they go on to the file's.
#[derive(Clone, Copy, PartialEq)]
pub struct Span {
    pub start: u64,
    pub end: Option<u64>,
}

impl Span {
    const WHOLE: Self = Self {
        start: 0,
        end: None,
    };
}

/// The headers that describe a file. Each may come with a redirect, or with the final answer.
#[derive(Default)]
struct Headers {
    commit: Option<String>,
    etag: Option<String>,
    size: Option<String>,
}

/// One model on a hub.
pub struct Server {
    agent: Agent,
    environment: Environment,
    name: String,
    /// Whether the hub has refused the token, which is then no longer sent.
    is_token_stale: AtomicBool,
}

impl Server {
    pub fn new(environment: Environment, name: &str) -> Self {
        // The other provider, aws-lc, takes minutes to compile. This one lacks only post-quantum keys.
        #[allow(deprecated)]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            // Redirects carry the hashes, and decide who gets the token.
            .max_redirects(0)
            // A server may close a connection at any time, and there are few requests.
            .max_idle_connections(0);
        Self {
            agent: config.build().into(),
            environment,
            name: name.into(),
            is_token_stale: AtomicBool::new(false),
        }
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let escape = |segment| utf8_percent_encode(segment, ESCAPED).to_string();
        let file: Vec<_> = file.split('/').map(escape).collect();
        let model = format!("{}/{}", self.environment.endpoint, self.name);
        format!("{model}/resolve/{}/{}", escape(revision), file.join("/"))
    }

    /// The commit that a branch or tag is at. Only if `is_patient` is a failure tried again.
    pub fn commit_of(&self, revision: &str, is_patient: bool) -> Result<String, Failure> {
        let commit = match self.headers(&self.url(revision, CONFIG), is_patient) {
            // A repository of GGUF files need not have a config.
            Err(Failure::NoFile) => {
                self.contents(revision, is_patient)
                    .map_err(|_| Failure::NoFile)?
                    .sha
            }
            headers => headers?.commit,
        };
        commit
            .filter(|commit| super::is_commit(commit))
            .ok_or_else(|| self.not_a_hub("commit"))
    }

    /// The names of all files of a commit.
    pub fn files(&self, commit: &str, is_patient: bool) -> Result<Vec<String>, Failure> {
        let files = self.contents(commit, is_patient)?.siblings;
        Ok(files.into_iter().map(|file| file.rfilename).collect())
    }

    fn contents(&self, revision: &str, is_patient: bool) -> Result<Contents, Failure> {
        let revision = utf8_percent_encode(revision, ESCAPED);
        let url = format!(
            "{}/api/models/{}/revision/{revision}",
            self.environment.endpoint, self.name
        );
        let text = trying(is_patient, || {
            Ok(self.get(&url, Span::WHOLE)?.into_body().read_to_vec()?)
        })?;
        serde_json::from_slice(&text).map_err(|_| self.not_a_hub("list of files"))
    }

    pub fn describe(&self, commit: &str, file: &str, is_patient: bool) -> Result<Listed, Failure> {
        let url = self.url(commit, file);
        let headers = self.headers(&url, is_patient)?;
        let hash = headers.etag.as_deref().and_then(Hash::from_etag);
        Ok(Listed {
            name: file.into(),
            url,
            hash: hash.ok_or_else(|| self.not_a_hub("hash in its ETag"))?,
            size: headers.size.and_then(|size| size.parse().ok()),
        })
    }

    fn not_a_hub(&self, missing: &str) -> Failure {
        Failure::Lasting(format!(
            "the answer from {} has no {missing}; check HF_ENDPOINT, and whether a proxy or a login \
             page is in the way",
            self.environment.endpoint
        ))
    }

    fn headers(&self, url: &str, is_patient: bool) -> Result<Headers, Failure> {
        trying(is_patient, || self.headers_once(url))
    }

    fn headers_once(&self, url: &str) -> Result<Headers, Failure> {
        let mut found = Headers::default();
        let last = self.follow(Method::HEAD, url, Span::WHOLE, |response| {
            let take = |known: &mut Option<String>, name| {
                *known = known.take().or(header(response, name).map(String::from));
            };
            take(&mut found.commit, "x-repo-commit");
            take(&mut found.etag, "x-linked-etag");
            take(&mut found.size, "x-linked-size");
            // A large file is on another server, which need not be asked.
            found.commit.is_some() && found.etag.is_some() && found.size.is_some()
        })?;
        let of_last = |name| header(&last, name).map(String::from);
        Ok(Headers {
            commit: found.commit,
            etag: found.etag.or(of_last("etag")),
            size: found.size.or(of_last("content-length")),
        })
    }

    /// Asks for some of a file. The answer's status is one of success.
    pub fn get(&self, url: &str, span: Span) -> Result<Response<Body>, Failure> {
        self.follow(Method::GET, url, span, |_| false)
    }

    /// Follows redirects to an answer, or until `is_enough` says so of one.
    fn follow(
        &self,
        method: Method,
        url: &str,
        span: Span,
        mut is_enough: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<Response<Body>, Failure> {
        let mut url = url.to_owned();
        for _ in 0..=MOST_REDIRECTS {
            let mut response = self.send(&method, &url, span)?;
            // The token of a browser login expires. The hub then refuses it even for a public model.
            if response.status() == 401 && self.token_for(&url).is_some() {
                self.is_token_stale.store(true, Relaxed);
                response = self.send(&method, &url, span)?;
            }
            let location = header(&response, "location");
            let location = location.filter(|_| response.status().is_redirection());
            if location.is_none() && !response.status().is_success() {
                return Err(self.refusal(&response));
            }
            match (is_enough(&response), location) {
                (false, Some(location)) => url = join(&url, location),
                _ => return Ok(response),
            }
        }
        Err(Failure::Lasting("too many redirects".into()))
    }

    /// The token goes to the endpoint alone.
    fn token_for(&self, url: &str) -> Option<&str> {
        let is_sent =
            origin(url) == origin(&self.environment.endpoint) && !self.is_token_stale.load(Relaxed);
        self.environment.token.as_deref().filter(|_| is_sent)
    }

    fn send(&self, method: &Method, url: &str, span: Span) -> Result<Response<Body>, ureq::Error> {
        let environment = &self.environment;
        let mut request = Request::builder().method(method).uri(url);
        request = request.header("accept-encoding", "identity");
        if span != Span::WHOLE {
            let last = span.end.map_or(String::new(), |end| (end - 1).to_string());
            request = request.header("range", format!("bytes={}-{last}", span.start));
        }
        if let Some(token) = self.token_for(url) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let timeout = Some(match *method {
            Method::HEAD => environment.metadata_timeout,
            _ => environment.download_timeout,
        });
        let request = self.agent.configure_request(request.body(())?);
        self.agent.run(
            request
                .timeout_connect(timeout)
                .timeout_per_read(timeout)
                .build(),
        )
    }

    /// Says what an answer that is no success means, and what to do about it.
    fn refusal(&self, response: &Response<Body>) -> Failure {
        let status = response.status();
        let page = format!("{}/{}", self.environment.endpoint, self.name);
        let remedy = match self.environment.token {
            Some(_) if self.is_token_stale.load(Relaxed) => {
                "check that your token has not expired, or run `hf auth login` again"
            }
            Some(_) => "check that your token belongs to that account and may read it",
            None => "set HF_TOKEN or run `hf auth login`",
        };
        let answered = format!("the server answered {status}");
        match (status.as_u16(), header(response, "x-error-code")) {
            (_, Some("RevisionNotFound")) => Failure::NoRevision,
            (_, Some("GatedRepo")) => Failure::Lasting(format!(
                "it is gated: sign in at {page} and accept its terms, then {remedy}"
            )),
            (401 | 403, _) | (_, Some("RepoNotFound")) => Failure::Lasting(format!(
                "{answered}: the model does not exist, or is private or gated. If so, get access \
                 at {page}, then {remedy}"
            )),
            (404, _) => Failure::NoFile,
            (408 | 429 | 500..600, _) => {
                let of_limit = header(response, "ratelimit").and_then(seconds_to_reset);
                let of_retry = header(response, "retry-after").and_then(|it| it.parse().ok());
                let asked = of_limit.filter(|_| status == 429).or(of_retry);
                Failure::Passing(answered, asked.map(Duration::from_secs))
            }
            _ => Failure::Lasting(answered),
        }
    }
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The time after which an exhausted rate limit starts afresh, from a header such as `"api";r=0;t=55`.
fn seconds_to_reset(limit: &str) -> Option<u64> {
    let parameter = |wanted: &str| {
        let mut all = limit.split([';', ',']).filter_map(|it| it.split_once('='));
        let (_, value) = all.find(|(name, _)| name.trim() == wanted)?;
        value.trim().parse::<u64>().ok()
    };
    // The seconds are rounded down.
    parameter("t")
        .filter(|_| parameter("r") == Some(0))
        .map(|seconds| seconds.saturating_add(1))
}

/// The scheme, host and port.
fn origin(url: &str) -> Option<String> {
    let url: Uri = url.parse().ok()?;
    Some(format!("{}://{}", url.scheme()?, url.authority()?))
}

/// Where a redirect from `url` leads.
fn join(url: &str, location: &str) -> String {
    match origin(url) {
        Some(origin) if location.starts_with('/') => origin + location,
        _ => location.into(),
    }
}
