//! Models by their hub id.

use crate::mock::{Fault, Hub, WEIGHTS, hash};
use crate::{Case, RUN};
use moe_kernels::Precision;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

const FIRST: &str = "1111111111111111111111111111111111111111";
const SECOND: &str = "2222222222222222222222222222222222222222";

/// A model that a hub serves as `owner/name`, for a user whose home is the case's folder.
struct Served {
    case: Case,
    hub: Hub,
    weights: Vec<u8>,
}

impl Served {
    fn new() -> Self {
        let (case, hub) = (Case::new("mixtral", "bf16", 96), Hub::start());
        let read = |file: &str| {
            (
                file.into(),
                fs::read(case.folder.path().join(file)).unwrap(),
            )
        };
        hub.state()
            .commits
            .insert(FIRST.into(), [read("config.json"), read(WEIGHTS)].into());
        hub.state().revisions.insert("main".into(), FIRST.into());
        let weights = read(WEIGHTS).1;
        Self { case, hub, weights }
    }

    fn path(&self, name: &str) -> PathBuf {
        let repository = ".cache/huggingface/hub/models--owner--name";
        self.case.folder.path().join(repository).join(name)
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.path(&format!("snapshots/{commit}/{WEIGHTS}"))
    }

    fn blob(&self) -> PathBuf {
        self.path(&format!("blobs/{}", hash(WEIGHTS, &self.weights)))
    }

    /// What the command says on stderr. If it succeeds, its output is checked.
    fn run_with(&self, model: &str, variables: &[(&str, &str)]) -> Result<String, String> {
        let _ = fs::remove_file(self.case.folder.path().join("io/out"));
        let done = Command::new(env!("CARGO_BIN_EXE_moe"))
            .args(RUN.replace(" . ", &format!(" {model} ")).split(' '))
            .current_dir(self.case.folder.path())
            .env_clear()
            .env("HOME", self.case.folder.path())
            .env("HF_ENDPOINT", &self.hub.endpoint)
            .envs([
                ("HF_HUB_ETAG_TIMEOUT", "600"),
                ("HF_HUB_DOWNLOAD_TIMEOUT", "600"),
            ])
            .envs(variables.iter().copied())
            .output()
            .unwrap();
        let said = String::from_utf8(done.stderr).unwrap();
        if !done.status.success() {
            return Err(said);
        }
        self.case.errors().within(Precision::Accurate).unwrap();
        Ok(said)
    }

    fn run(&self) -> Result<String, String> {
        self.run_with("owner/name", &[])
    }

    /// The header that asks for the weights from this byte on.
    fn range_from(&self, start: usize) -> String {
        format!("bytes={start}-{}", self.weights.len() - 1)
    }

    fn failing(faults: &[Fault]) -> Self {
        let served = Self::new();
        served.hub.state().faults.extend(faults);
        served
    }

    /// The token that the first request since the last look had.
    fn token(&self) -> Option<String> {
        let requests = std::mem::take(&mut self.hub.state().requests);
        requests[0].headers.get("authorization").cloned()
    }
}

#[track_caller]
fn assert_says(said: &str, words: &[&str]) {
    assert!(
        words.iter().all(|word| said.contains(word)),
        "`{said}` should say {words:?}"
    );
}

#[test]
fn a_model_id_is_found_in_the_hub_cache() {
    let case = Case::new("mixtral", "bf16", 96);
    let repository = case.folder.path().join("hub/models--owner--name");
    ["refs", "snapshots/abc"]
        .iter()
        .for_each(|folder| fs::create_dir_all(repository.join(folder)).unwrap());
    fs::write(repository.join("refs/main"), "abc")
        .and_then(|()| case.generated.save(&repository.join("snapshots/abc")))
        .unwrap();
    case.refuses(&RUN.replace(" . ", " owner/other "), "HF_HUB_OFFLINE");
    assert_eq!(case.moe(&RUN.replace(" . ", " owner/name "), false).0, 0);
    case.errors().within(Precision::Accurate).unwrap();
}

#[test]
fn files_become_blobs_and_links_and_an_unchanged_one_is_fetched_once() {
    let served = Served::new();
    assert_says(&served.run().unwrap(), &["fetching model.safetensors ("]);
    let target = PathBuf::from("../../blobs").join(served.blob().file_name().unwrap());
    assert_eq!(fs::read_link(served.snapshot(FIRST)).unwrap(), target);
    assert_eq!(fs::read(served.blob()).unwrap(), served.weights);
    assert_eq!(served.hub.downloads(), [served.range_from(0)]);

    let mut files = served.hub.state().commits[FIRST].clone();
    files.get_mut("config.json").unwrap().push(b'\n');
    served.hub.state().commits.insert(SECOND.into(), files);
    served
        .hub
        .state()
        .revisions
        .insert("main".into(), SECOND.into());
    served.run().unwrap();
    assert_eq!(
        fs::read_to_string(served.path("refs/main")).unwrap(),
        SECOND
    );
    assert!(served.snapshot(SECOND).exists() && served.hub.downloads().is_empty());
}

#[test]
fn modelopts_file_is_fetched_beside_the_config() {
    let mut served = Served::new();
    // Without that file, nothing says that these bytes are in blocks.
    served.case = Case::new("mixtral", "fp8-group-16", 96);
    let mut config = served.case.generated.config.clone();
    config["quantization_config"].take();
    let weights = fs::read(served.case.folder.path().join(WEIGHTS)).unwrap();
    let files = [
        ("config.json".into(), config.to_string().into()),
        (WEIGHTS.into(), weights),
    ];
    served
        .hub
        .state()
        .commits
        .insert(FIRST.into(), files.clone().into());
    assert_says(&served.run().unwrap_err(), &["no block size is stated"]);

    let side = r#"{"quantization": {"quant_algo": "FP8_PB_WO", "config_groups": {"a": {"weights": {"block_structure": [1, 16]}}}}}"#;
    let files = files
        .into_iter()
        .chain([("hf_quant_config.json".into(), side.into())]);
    served
        .hub
        .state()
        .commits
        .insert(SECOND.into(), files.collect());
    served
        .hub
        .state()
        .revisions
        .insert("main".into(), SECOND.into());
    served.run().unwrap();
}

#[test]
fn nothing_but_the_listed_file_enters_the_cache() {
    for (faults, words) in [
        (&[Fault::Zeroed; 2][..], &["expected the hash"][..]),
        (&[Fault::LoginPage], &["6 bytes of text/html"]),
        (&[Fault::Empty], &["with 0 bytes"]),
        (&[Fault::Status(204)], &["204"]),
        (&[Fault::Status(206)], &["206"]),
        (&[Fault::Status(503); 6], &["503"]),
    ] {
        let served = Served::failing(faults);
        let said = served.run().unwrap_err();
        assert_says(
            said.lines().last().unwrap(),
            &[&["cannot fetch model.safetensors"], words].concat(),
        );
        assert!(!served.blob().exists() && !served.snapshot(FIRST).exists());
        served.run().unwrap();
    }
}

#[test]
fn a_download_is_tried_again_and_resumes() {
    let statuses = [408, 429, 500, 502, 503].map(Fault::Status);
    let served = Served::new();
    let ranges = [0, 100, served.weights.len() / 2].map(|start| served.range_from(start));
    let [all, most, half] = ranges.each_ref().map(String::as_str);
    for (faults, ranges) in [
        (&statuses[..], &[all; 6][..]),
        (&[Fault::Cut], &[all, half]),
        (&[Fault::Cut, Fault::IgnoredRange], &[all, half]),
        (&[Fault::Partial], &[all, most]),
        (&[Fault::Zeroed], &[all, all]),
    ] {
        let served = Served::failing(faults);
        served.run().unwrap();
        assert_eq!(served.hub.downloads(), ranges);
    }

    // What one run has fetched outlasts a login page, and serves the next.
    let served = Served::failing(&[Fault::Cut, Fault::LoginPage]);
    served.run().unwrap_err();
    served.run().unwrap();
    assert_eq!(served.hub.downloads(), [all, half, half]);
    assert_eq!(served.path("blobs").read_dir().unwrap().count(), 2);

    let served = Served::failing(&[Fault::Stall]);
    served
        .run_with("owner/name", &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")])
        .unwrap();
    assert!(served.hub.downloads().contains(&half.into()));
}

#[test]
fn a_plain_file_in_a_snapshot_is_checked_and_kept_or_replaced() {
    for is_corrupt in [false, true] {
        let served = Served::new();
        let mut bytes = served.weights.clone();
        *bytes.last_mut().unwrap() ^= u8::from(is_corrupt);
        fs::create_dir_all(served.snapshot(FIRST).parent().unwrap()).unwrap();
        fs::write(served.snapshot(FIRST), bytes).unwrap();
        served.run().unwrap();
        assert_eq!(served.hub.downloads().len(), usize::from(is_corrupt));
        assert!(served.snapshot(FIRST).is_symlink());
        assert_eq!(fs::read(served.snapshot(FIRST)).unwrap(), served.weights);
    }
}

#[test]
fn revisions_and_a_hub_that_is_down() {
    let served = Served::new();
    served
        .hub
        .state()
        .revisions
        .insert("refs/pr/1".into(), FIRST.into());
    served
        .run_with("owner/name --revision refs/pr/1", &[])
        .unwrap();
    assert_eq!(
        fs::read_to_string(served.path("refs/refs/pr/1")).unwrap(),
        FIRST
    );
    let refusal = |model| served.run_with(model, &[]).unwrap_err();
    assert_says(
        &refusal("owner/name --revision v9"),
        &["revision v9", "no such branch"],
    );
    assert_says(
        &refusal("owner/name --revision ../v9"),
        &["--revision", "../v9"],
    );
    assert_says(&refusal(". --revision main"), &["--revision", "is local"]);

    served.run().unwrap();
    served.hub.state().refusal = Some((503, ""));
    assert_says(&served.run().unwrap(), &["using the cached main", "503"]);
    served.hub.state().requests.clear();
    served
        .run_with(&format!("owner/name --revision {FIRST}"), &[])
        .unwrap();
    served
        .run_with("owner/name", &[("HF_HUB_OFFLINE", "Yes")])
        .unwrap();
    assert!(served.hub.state().requests.is_empty());
}

#[test]
fn a_refusal_says_what_to_do() {
    let served = Served::new();
    assert_says(
        &served.run_with("owner/other", &[]).unwrap_err(),
        &["does not exist", "HF_TOKEN"],
    );
    served.hub.state().refusal = Some((401, "X-Error-Code: GatedRepo\r\n"));
    let page = format!("{}/owner/name", served.hub.endpoint);
    assert_says(
        &served.run().unwrap_err(),
        &["gated", &page, "accept its terms", "HF_TOKEN"],
    );
    served.hub.state().refusal = Some((200, "Content-Type: text/html\r\n"));
    assert_says(&served.run().unwrap_err(), &["has no commit", "login page"]);
}

#[test]
fn a_renamed_model_is_followed_and_other_servers_get_no_token() {
    let (served, storage) = (Served::new(), Hub::start());
    storage.state().commits = served.hub.state().commits.clone();
    served.hub.state().storage = Some(storage.endpoint.clone());
    served
        .run_with("owner/renamed", &[("HF_TOKEN", "secret")])
        .unwrap();
    let has_token = |it: &crate::mock::Request| it.headers.contains_key("authorization");
    assert!(served.hub.state().requests.iter().all(has_token));
    assert!(!storage.state().requests.iter().any(has_token));
    assert_eq!(storage.downloads(), [served.range_from(0)]);
}

#[test]
fn variables_mean_what_they_do_to_huggingface_hub() {
    let served = Served::new();
    let home = served.case.folder.path();
    fs::create_dir_all(home.join(".cache/huggingface")).unwrap();
    fs::write(home.join(".cache/huggingface/token"), "saved\n").unwrap();
    fs::write(home.join("elsewhere"), "other").unwrap();
    for (variable, token) in [
        (("HF_TOKEN", ""), Some("Bearer saved")),
        (("HF_HUB_OFFLINE", "no"), Some("Bearer saved")),
        (("HF_TOKEN", " given "), Some("Bearer given")),
        (("HF_TOKEN_PATH", "~/elsewhere"), Some("Bearer other")),
        (("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"), None),
    ] {
        served.run_with("owner/name", &[variable]).unwrap();
        assert_eq!(served.token().as_deref(), token, "{variable:?}");
    }
    for (variable, cache) in [
        (("HF_HOME", "~/hf"), "hf/hub"),
        (("XDG_CACHE_HOME", "$HOME/xdg"), "xdg/huggingface/hub"),
        (("HUGGINGFACE_HUB_CACHE", "old"), "old"),
    ] {
        served
            .run_with("owner/name", &[variable, ("HF_HUB_DISABLE_SYMLINKS", "1")])
            .unwrap();
        let snapshot = home
            .join(cache)
            .join("models--owner--name/snapshots")
            .join(FIRST);
        assert!(snapshot.join(WEIGHTS).symlink_metadata().unwrap().is_file());
        assert_eq!(snapshot.read_dir().unwrap().count(), 2);
    }

    let proxy = Hub::start();
    let through = [("HTTP_PROXY", &*proxy.endpoint), ("HF_HUB_CACHE", "new")];
    served.run_with("owner/name", &through).unwrap_err();
    assert_ne!(std::mem::take(&mut proxy.state().requests).len(), 0);
    served
        .run_with(
            "owner/name",
            &[through[0], through[1], ("NO_PROXY", "127.0.0.1")],
        )
        .unwrap();
    assert!(proxy.state().requests.is_empty());
}

#[test]
fn a_token_that_has_expired_does_not_keep_a_public_model_away() {
    let served = Served::new();
    served.hub.state().stale_token = Some("Bearer old");
    served
        .run_with("owner/name", &[("HF_TOKEN", "old")])
        .unwrap();
    let requests = std::mem::take(&mut served.hub.state().requests);
    assert_eq!(
        requests
            .iter()
            .filter(|it| it.headers.contains_key("authorization"))
            .count(),
        1
    );
    let said = served
        .run_with("owner/other", &[("HF_TOKEN", "old")])
        .unwrap_err();
    assert_says(&said, &["expired", "hf auth login"]);
    // The cause comes before the remark that it was taken for a hub id.
    assert!(
        said.find("does not exist") < said.find("no folder here"),
        "{said}"
    );
}

#[test]
fn a_profile_comes_before_any_other_token() {
    let served = Served::new();
    let home = served.case.folder.path().join(".cache/huggingface");
    fs::create_dir_all(&home).unwrap();
    fs::write(
        home.join("stored_tokens"),
        "[oauth-work]\nhf_token = hf_work\n\n[other]\nhf_token = hf_other\n",
    )
    .unwrap();
    let run = |profile| {
        served
            .run_with(
                "owner/name",
                &[("HF_PROFILE", profile), ("HF_TOKEN", "hf_env")],
            )
            .unwrap()
    };
    run("work");
    assert_eq!(served.token().as_deref(), Some("Bearer hf_work"));
    assert_says(&run("other"), &["HF_PROFILE", "no profile other"]);
    assert_eq!(served.token(), None);
}

#[test]
fn a_rate_limit_is_waited_out_for_as_long_as_it_says() {
    let said = Served::failing(&[Fault::RateLimit]).run().unwrap();
    assert_says(&said, &["429", "trying again in 1s"]);
}

#[test]
fn a_very_large_file_is_asked_for_in_bounded_ranges() {
    let (served, storage) = (Served::new(), Hub::start());
    storage.state().refusal = Some((403, ""));
    served.hub.state().storage = Some(storage.endpoint.clone());
    served.hub.state().stated_size = Some(465 << 30);
    served.run().unwrap_err();
    assert_eq!(storage.downloads(), [format!("bytes=0-{}", (1 << 30) - 1)]);
}
