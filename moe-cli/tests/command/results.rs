//! What each command prints or writes.

use crate::{Case, RUN};
use moe_kernels::Precision;
use std::process::Command;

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
        .moe("bench --shape granite-1b --format k2 --tokens 1,3 --seconds 0 --routing skewed --outliers --json", true);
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
        "error",
    ];
    assert!(numbers.iter().all(|field| rows[0][field].is_number()));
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
