//! What each command prints or writes.

use crate::{Case, RUN};
use moe_kernels::internal::Shard;
use moe_kernels::testing::{files, sample::Owned};
use moe_kernels::{Dtype, Precision};
use std::fs;
use std::process::Command;

#[test]
fn run_with_each_option() {
    let case = Case::new("deepseek_v4_hash", "mxfp4", 96);
    for (flags, says) in [
        ("", "mxfp4"),
        ("--threads 3 --parts 2 --isa portable", "portable"),
        ("--pin-threads --scratch-budget-mib 1", "mxfp4"),
        ("--cache c", "cache miss"),
        ("--cache c", "cache hit"),
    ] {
        let (code, _, said) = case.moe(&format!("{RUN} {flags}"), false);
        assert!(code == 0 && said.contains(says), "{said}");
        case.errors().within(Precision::Accurate).unwrap();
    }
    let case = Case::new("mixtral", "bf16", 96);
    assert!(
        case.moe(&format!("{RUN} --quantize int8 --precision fast"), false)
            .2
            .contains("weight error of")
    );
    case.errors().within(Precision::Fast).unwrap();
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
        assert!(
            code == 0 && words.iter().all(|word| printed.contains(word)),
            "{printed}"
        );
    }
}

#[test]
fn without_a_network_the_demo_runs_a_generated_model() {
    let (code, printed, said) = Case::new("mixtral", "bf16", 96).moe("", true);
    assert!(
        code == 0
            && [
                "could not be fetched",
                "generated",
                "512 tokens",
                "against f64"
            ]
            .iter()
            .all(|word| printed.contains(word)),
        "{printed}{said}"
    );
}

#[test]
fn bench_prints_one_object_a_line_with_the_released_fields() {
    let case = Case::new("mixtral", "bf16", 96);
    let (code, printed, _) = case
        .moe("bench --shape granite-1b --format int4 --tokens 1,3 --seconds 0 --routing skewed --outliers --json", true);
    let rows: Vec<serde_json::Value> = printed
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert!(
        code == 0
            && rows.len() == 2
            && rows[1]["tokens"] == 3
            && rows[1]["ms"].as_f64().unwrap() > 0.0
    );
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
        "share_low",
        "share_high",
        "error",
    ];
    assert!(numbers.iter().all(|field| rows[0][field].is_number()));
    let shares = ["share_low", "share", "share_high"].map(|field| rows[0][field].as_f64());
    assert!(shares.is_sorted());
    let has_integers = rows[0]["isa"] != "portable";
    for field in ["i16_peak_gops", "i8_peak_gops"] {
        assert_eq!(rows[0][field].is_number(), has_integers);
    }
    assert!(
        ["shape", "format", "precision", "isa"]
            .iter()
            .all(|field| rows[0][field].is_string())
    );
}

#[test]
fn an_affinity_mask_sets_the_default_threads() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status
        .lines()
        .find_map(|line| line.strip_prefix("Cpus_allowed_list:"))
        .unwrap();
    let cpu = allowed.trim().split([',', '-']).next().unwrap();
    let done = Command::new("taskset")
        .args(["-c", cpu, env!("CARGO_BIN_EXE_moe"), "info"])
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&done.stdout).contains("\nthreads          1\n"),
        "{done:?}"
    );
}

#[test]
fn more_shards_than_files_may_be_open() {
    let case = Case::new("qwen3_moe", "awq", 96);
    fs::remove_file(case.folder.path().join("model.safetensors")).unwrap();
    let mut weight_map = serde_json::Map::new();
    for (index, (name, tensor)) in case.generated.tensors.iter().enumerate() {
        let file = format!("model-{index}.safetensors");
        fs::write(
            case.folder.path().join(&file),
            files::safetensors([(name, tensor)]),
        )
        .unwrap();
        weight_map.insert(name.clone(), file.into());
    }
    assert!(weight_map.len() > 64);
    let index = serde_json::json!({"weight_map": weight_map}).to_string();
    for _ in ["without an index", "with one"] {
        let (code, _, said) = case.moe_under("--nofile=40", &format!("{RUN} --threads 2"));
        assert_eq!(code, 0, "{said}");
        case.errors().within(Precision::Accurate).unwrap();
        fs::write(
            case.folder.path().join("model.safetensors.index.json"),
            &index,
        )
        .unwrap();
    }
}

#[test]
fn an_empty_batch_of_any_rank_and_a_config_in_place_of_its_folder() {
    let case = Case::new("mixtral", "bf16", 96);
    for (shape, code) in [(vec![1, 0, 96], 0), (vec![0, 3, 96], 0), (vec![0, 95], 1)] {
        let (dtype, bytes) = (Dtype::F32, Vec::new());
        let input = files::safetensors([(
            &"hidden_states".into(),
            &Owned {
                dtype,
                shape,
                bytes,
            },
        )]);
        fs::write(case.folder.path().join("io/in"), input).unwrap();
        let (found, _, said) = case.moe(RUN, false);
        assert!(
            found == code && (code == 0 || said.contains("[tokens, 96], found [0, 95]")),
            "{said}"
        );
    }
    let output = Shard::open(&case.folder.path().join("io/out")).unwrap();
    assert_eq!(output.shape("output").unwrap(), [0, 96]);
    assert_eq!(
        case.moe("inspect config.json", false),
        case.moe("inspect .", false)
    );
}
