//! A hub on this machine that serves `resolve/` URLs, and fails as it is told to.

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

pub const WEIGHTS: &str = "model.safetensors";

/// What becomes of one request for the weights themselves.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Status(u16),
    /// 429, with a rate limit that starts afresh within a second.
    RateLimit,
    /// The connection ends after half of what was asked for.
    Cut,
    /// The same, but it stays open.
    Stall,
    /// A part, as if that had been asked for.
    Partial,
    Zeroed,
    LoginPage,
    Empty,
    IgnoredRange,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub headers: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct State {
    /// The commit of each branch and tag.
    pub revisions: BTreeMap<String, String>,
    /// The files of each commit.
    pub commits: BTreeMap<String, BTreeMap<String, Vec<u8>>>,
    pub faults: VecDeque<Fault>,
    /// A status and headers with which every request is answered.
    pub refusal: Option<(u16, &'static str)>,
    /// Another server, to which requests for the weights are sent on.
    pub storage: Option<String>,
    /// Whether its API lists files, which that of some mirrors does not.
    pub lists_files: bool,
    /// The token that it refuses with 401, even for a public model.
    pub stale_token: Option<&'static str>,
    /// The size that it states for the weights, in the place of their own.
    pub stated_size: Option<u64>,
    pub requests: Vec<Request>,
    stalled: Vec<TcpStream>,
}

pub struct Hub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

/// The hub's name for some contents.
pub fn hash(file: &str, bytes: &[u8]) -> String {
    let hash = match file.ends_with(".safetensors") {
        true => digest(&SHA256, bytes),
        false => {
            let object = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
            digest(&SHA1_FOR_LEGACY_USE_ONLY, &object)
        }
    };
    hash.as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

impl Hub {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State::default()));
        let served = state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                served.lock().unwrap().serve(stream);
            }
        });
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The `Range` of each request for the weights themselves since the last look.
    pub fn downloads(&self) -> Vec<String> {
        let requests = std::mem::take(&mut self.state().requests).into_iter();
        let gets = requests.filter(|it| it.method == "GET" && it.path.ends_with(WEIGHTS));
        gets.map(|it| it.headers.get("range").cloned().unwrap_or_default())
            .collect()
    }
}

impl State {
    fn serve(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let words: Vec<_> = lines[0].split(' ').collect();
        let headers = lines[1..].iter().filter_map(|line| line.split_once(": "));
        let request = Request {
            method: words[0].into(),
            path: words[1].into(),
            headers: headers
                .map(|(name, it)| (name.to_lowercase(), it.into()))
                .collect(),
        };
        let is_download = request.method == "GET" && request.path.ends_with(WEIGHTS);
        let fault = is_download.then(|| self.faults.pop_front()).flatten();
        let (status, headers, mut body) = self.answer(&request, fault);
        let head = format!(
            "HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\n\r\n",
            body.len()
        );
        match fault {
            _ if request.method == "HEAD" => body.clear(),
            Some(Fault::Cut | Fault::Stall) => body.truncate(body.len() / 2),
            _ => {}
        }
        self.requests.push(request);
        let _ = stream.write_all(&[head.as_bytes(), &body].concat());
        if let Some(Fault::Stall) = fault {
            self.stalled.push(stream);
        }
    }

    fn answer(&self, request: &Request, fault: Option<Fault>) -> (u16, String, Vec<u8>) {
        let bare = |status, headers: &str| (status, headers.to_owned(), Vec::new());
        if let Some((status, headers)) = self.refusal {
            return bare(status, headers);
        }
        let token = request.headers.get("authorization").map(String::as_str);
        if token.is_some() && token == self.stale_token {
            return bare(401, "");
        }
        if let Some(rest) = request.path.strip_prefix("/owner/renamed/") {
            return bare(307, &format!("Location: /owner/name/{rest}\r\n"));
        }
        if let Some(revision) = request
            .path
            .strip_prefix("/api/models/owner/name/revision/")
            && self.lists_files
        {
            let commit = self
                .revisions
                .get(revision)
                .map_or(revision, String::as_str);
            let names = self.commits[commit].keys();
            let siblings = Vec::from_iter(names.map(|name| serde_json::json!({"rfilename": name})));
            let body = serde_json::json!({"sha": commit, "siblings": siblings});
            return (200, String::new(), body.to_string().into());
        }
        let rest = request.path.strip_prefix("/owner/name/resolve/");
        let Some((revision, file)) = rest.and_then(|rest| rest.split_once('/')) else {
            return bare(401, "X-Error-Code: RepoNotFound\r\n");
        };
        let revision = revision.replace("%2F", "/");
        let commit = self.revisions.get(&revision).unwrap_or(&revision);
        let Some(files) = self.commits.get(commit) else {
            return bare(404, "X-Error-Code: RevisionNotFound\r\n");
        };
        let Some(whole) = files.get(file) else {
            return bare(404, "X-Error-Code: EntryNotFound\r\n");
        };
        let (etag, size) = (hash(file, whole), whole.len());
        let mut headers = format!("X-Repo-Commit: {commit}\r\n");
        if let Some(storage) = self.storage.as_ref().filter(|_| file == WEIGHTS) {
            let size = self.stated_size.unwrap_or(size as u64);
            headers += &format!("X-Linked-Etag: \"{etag}\"\r\nX-Linked-Size: {size}\r\n");
            return bare(
                302,
                &format!("{headers}Location: {storage}{}\r\n", request.path),
            );
        }
        headers += &format!("ETag: W/\"{etag}\"\r\n");
        let range = request.headers.get("range");
        let bounds = range.and_then(|it| it["bytes=".len()..].split_once('-'));
        let start = bounds.map_or(0, |it| it.0.parse().unwrap());
        let last = bounds.and_then(|it| it.1.parse::<usize>().ok());
        let part = |end: usize| {
            let range = format!("Content-Range: bytes {start}-{}/{size}\r\n", end - 1);
            (206, headers.clone() + &range, whole[start..end].to_vec())
        };
        match fault {
            Some(Fault::Status(status)) => bare(status, "Retry-After: 0\r\n"),
            Some(Fault::RateLimit) => bare(429, "RateLimit: \"resolvers\";r=0;t=0\r\n"),
            Some(Fault::Empty) => bare(200, ""),
            Some(Fault::LoginPage) => (200, "Content-Type: text/html\r\n".into(), b"<html>".into()),
            Some(Fault::Zeroed) => (200, headers, [&whole[..size - 2048], &[0; 2048]].concat()),
            Some(Fault::Partial) => part(start + 100),
            Some(Fault::IgnoredRange) => (200, headers, whole.clone()),
            _ if range.is_some() => part(last.map_or(size, |last| size.min(last + 1))),
            _ => (200, headers, whole.clone()),
        }
    }
}
