//! The `moe` command, as a user runs it.

use moe_kernels::internal::Shard;
use moe_kernels::testing::reference::Errors;
use moe_kernels::testing::sample::Owned;
use moe_kernels::testing::{Generated, Rng, files};
use moe_kernels::{Dtype, Precision};
use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;

const RUN: &str = "run . --layer 1 --input io/in --output io/out";

/// A model, with an input of five tokens in `io/`.
struct Case {
    folder: tempfile::TempDir,
    generated: Generated,
    hidden: Vec<f32>,
}

impl Case {
    fn new(family: &str, format: &str, width: usize) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let generated = Generated::small(family, format);
        let mut hidden = Rng(1).normals(5 * width);
        let ids = Owned { shape: vec![5], ..Owned::packed(Dtype::I32, 32, [1, 5], |_, token| token as u32) };
        let input = BTreeMap::from([
            ("hidden_states".into(), Owned::floats(Dtype::BF16, &[5, width], &mut hidden)),
            ("input_ids".into(), ids),
        ]);
        generated.save(folder.path()).and_then(|()| fs::create_dir(folder.path().join("io"))).unwrap();
        fs::write(folder.path().join("io/in"), files::safetensors(&input)).unwrap();
        Self { folder, generated, hidden }
    }

    /// The exit code, stdout and stderr, without a hub and, unless `roomy`, with 1 GiB of address space.
    fn moe(&self, arguments: &str, roomy: bool) -> (i32, String, String) {
        let mut command = Command::new("prlimit");
        command
            .arg(if roomy { "--core=0" } else { "--as=1073741824" })
            .arg(env!("CARGO_BIN_EXE_moe"))
            .args(arguments.split_whitespace());
        let done = command
            .current_dir(self.folder.path())
            .env("HF_HUB_CACHE", "hub")
            .env("HF_HUB_OFFLINE", "1")
            .output()
            .unwrap();
        (done.status.code().unwrap(), String::from_utf8(done.stdout).unwrap(), String::from_utf8(done.stderr).unwrap())
    }

    fn errors(&self) -> Errors {
        let output = Shard::open(&self.folder.path().join("io/out")).unwrap().tensor("output").unwrap();
        assert_eq!((output.dtype(), output.shape()), (Dtype::F32, &[5, 96][..]));
        Errors::of(&output.to_f32().unwrap(), &self.generated.oracle.forward(&self.hidden), 96)
    }

    #[track_caller]
    fn refuses(&self, arguments: &str, cause: &str) {
        let (code, _, said) = self.moe(arguments, false);
        assert!(code == 1 && said.lines().last().unwrap().contains(cause) && !said.contains("panicked"), "{said}");
        assert_eq!(fs::read_dir(self.folder.path().join("io")).unwrap().count(), 1);
    }
}

#[test]
fn run_with_each_option() {
    let case = Case::new("deepseek_v4_hash", "mxfp4", 96);
    for (flags, says) in [
        ("", "mxfp4"),
        ("--threads 3 --parts 2 --isa portable", "portable"),
        ("--cache c", "cache miss"),
        ("--cache c", "cache hit"),
    ] {
        let (code, _, said) = case.moe(&format!("{RUN} {flags}"), false);
        assert!(code == 0 && said.contains(says), "{said}");
        case.errors().within(Precision::Accurate).unwrap();
    }
    let case = Case::new("mixtral", "bf16", 96);
    assert!(case.moe(&format!("{RUN} --quantize int8 --precision fast"), false).2.contains("weight error of"));
    case.errors().within(Precision::Fast).unwrap();
}

#[test]
fn a_model_id_is_found_in_the_hub_cache() {
    let case = Case::new("mixtral", "bf16", 96);
    let repository = case.folder.path().join("hub/models--owner--name");
    ["refs", "snapshots/abc"].iter().for_each(|folder| fs::create_dir_all(repository.join(folder)).unwrap());
    fs::write(repository.join("refs/main"), "abc")
        .and_then(|()| case.generated.save(&repository.join("snapshots/abc")))
        .unwrap();
    case.refuses(&RUN.replace(" . ", " owner/other "), "HF_HUB_OFFLINE");
    assert_eq!(case.moe(&RUN.replace(" . ", " owner/name "), false).0, 0);
    case.errors().within(Precision::Accurate).unwrap();
}

#[test]
fn a_model_is_fetched_whole_or_not_at_all() {
    let case = Case::new("mixtral", "bf16", 96);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let served = case.folder.path().to_owned();
    // A hub that drops the connection in the middle of the first download of weights.
    std::thread::spawn(move || {
        let mut dropped = false;
        for mut stream in listener.incoming().flatten() {
            let request: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let file = request[0].split(' ').nth(1).unwrap().rsplit('/').next().unwrap();
            let (status, body) = fs::read(served.join(file)).map_or((404, Vec::new()), |body| (200, body));
            let cut = file == "model.safetensors" && !std::mem::replace(&mut dropped, true);
            let head = format!("HTTP/1.1 {status} X\r\nX-Repo-Commit: abc\r\nContent-Length: {}\r\n\r\n", body.len());
            let _ = stream.write_all(&[head.as_bytes(), &body[..body.len() >> u32::from(cut)]].concat());
        }
    });
    let snapshot = case.folder.path().join("hub/models--owner--name/snapshots/abc");
    for (succeeds, says, files) in [(false, "cannot fetch", 1), (true, "fetching model.safetensors (", 2)] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_moe"));
        command.args(RUN.replace(" . ", " owner/name ").split(' ')).current_dir(case.folder.path());
        let done = command.env_clear().env("HF_HOME", ".").env("HF_ENDPOINT", &endpoint).output().unwrap();
        assert!(done.status.success() == succeeds && String::from_utf8_lossy(&done.stderr).contains(says), "{done:?}");
        assert_eq!(snapshot.read_dir().unwrap().count(), files);
    }
    case.errors().within(Precision::Accurate).unwrap();
}

#[test]
fn bad_input_gives_one_message_and_no_file() {
    Case::new("qwen3_moe", "bf16", 95).refuses(RUN, "hidden_states: expected shape [tokens, 96], found BF16 [5, 95]");
    let case = Case::new("qwen3_moe", "bf16", 96);
    case.refuses(&RUN.replace("--layer 1", "--layer 0"), "layer 0 is dense");
    case.refuses(&RUN.replace("io/in", "io/absent"), "io/absent");
    case.refuses(&RUN.replace("io/in", "model.safetensors"), "hidden_states is missing");
    case.refuses(&RUN.replace("io/out", "absent/out"), "cannot write absent/out");
    for input in ["io/../io/in", "model.safetensors", "config.json"] {
        case.refuses(&RUN.replace("io/out", input), "which is an input");
    }
    case.refuses(&RUN.replace(" . ", " absent "), "no such folder");
    case.refuses(&format!("{RUN} --threads 0"), "threads: expected 1 to");
    let weights = fs::File::options().write(true).open(case.folder.path().join("model.safetensors")).unwrap();
    // A file far larger than the address space is fine.
    weights.set_len(1 << 36).unwrap();
    assert_eq!(case.moe("inspect .", false).0, 0);
    weights.set_len(100_000).unwrap();
    case.refuses(RUN, "model.safetensors: truncated");
}

#[test]
fn reports() {
    let case = Case::new("kimi_k25", "k2", 96);
    for (arguments, words) in [
        ("inspect .", &["deepseek_v3", "k2", "1 (1 of 2)", "KiB"][..]),
        ("info", &["threads", "mxfp4"]),
        ("selftest", &["0 failed"]),
    ] {
        let (code, printed, _) = case.moe(arguments, false);
        assert!(code == 0 && words.iter().all(|word| printed.contains(word)), "{printed}");
    }
}

#[test]
fn without_a_network_the_demo_runs_a_generated_model() {
    let (code, printed, said) = Case::new("mixtral", "bf16", 96).moe("", true);
    assert!(
        code == 0
            && ["could not be fetched", "generated", "512 tokens", "against f64"]
                .iter()
                .all(|word| printed.contains(word)),
        "{printed}{said}"
    );
}

#[test]
fn bench_prints_one_object_a_line_with_the_released_fields() {
    let case = Case::new("mixtral", "bf16", 96);
    let (code, printed, _) = case
        .moe("bench --shape granite-1b --format k2 --tokens 1,3 --seconds 0 --routing skewed --outliers --json", true);
    let rows: Vec<serde_json::Value> = printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(code == 0 && rows.len() == 2 && rows[1]["tokens"] == 3 && rows[1]["ms"].as_f64().unwrap() > 0.0);
    let numbers = [
        "threads",
        "experts",
        "tokens",
        "ms",
        "gbps",
        "gflops",
        "read_gbps",
        "peak_gflops",
        "floor_ms",
        "share",
        "error",
    ];
    assert!(numbers.iter().all(|field| rows[0][field].is_number()));
    assert!(["shape", "format", "precision", "isa"].iter().all(|field| rows[0][field].is_string()));
}
