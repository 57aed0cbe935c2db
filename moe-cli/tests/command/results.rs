//! What each command prints or writes.

use crate::{Case, RUN, fields};
use moe_kernels::checkpoint::Shard;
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
        ("completions bash", &["--save-routing", "plan"]),
        ("completions zsh", &["#compdef moe"]),
        ("completions fish", &["complete -c moe"]),
    ] {
        let (code, printed, _) = case.moe(arguments, false);
        assert!(
            code == 0 && words.iter().all(|word| printed.contains(word)),
            "{printed}"
        );
    }
}

#[test]
fn each_report_is_one_json_object_with_the_released_fields() {
    let case = Case::new("kimi_k25", "k2", 96);
    let run = case.json(RUN);
    assert_eq!(
        fields(&run),
        "cache_notes expert_counts formats isa layer load_seconds tokens weight_bytes weight_error"
    );
    let inspection = case.json("inspect .");
    assert_eq!(
        fields(&inspection),
        "activation all_layers_bytes expert_width experts family formats gguf_architecture hidden_size \
         latent_size layer layer_bytes layers moe_layers most_scratch_bytes mtp_layers \
         one_token_scratch_bytes shared_width top_k"
    );
    assert_eq!(
        inspection["layer_bytes"].as_u64().unwrap(),
        run["weight_bytes"]
    );

    let info = case.json("info");
    assert_eq!(
        fields(&info),
        "isa kernels memory numa_nodes targets threads"
    );
    assert_eq!(fields(&info["memory"]), "free_bytes limited_by");
    assert_eq!(fields(&info["targets"][0]), "is_supported name reason");
    assert_eq!(
        fields(&info["kernels"][0]),
        "format long_groups precision short_group switches"
    );
    assert_eq!(
        fields(&info["kernels"][0]["switches"][0]),
        "from_tokens method target"
    );

    let selftest = case.json("selftest");
    assert_eq!(fields(&selftest), "failed kernels passed skipped");
    assert_eq!(
        fields(&selftest["kernels"][0]),
        "error format in_place method reason target verdict"
    );
    assert!(selftest["failed"] == 0 && selftest["passed"].as_u64() > Some(20));
    assert_eq!(case.moe("completions bash --json", false).0, 1);
}

#[test]
fn a_reader_that_leaves_early_gets_no_complaint() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut moe = Command::new(env!("CARGO_BIN_EXE_moe"));
    let done = moe.arg("info").stdout(writer).output().unwrap();
    assert_eq!((done.status.code(), &done.stderr[..]), (Some(141), &[][..]));
}

#[test]
fn bench_times_and_checks_a_models_own_layer() {
    // Between them they have biases, a weighted input, scattered groups and weights made at load.
    for (family, format, flags, held) in [
        ("gpt_oss", "mxfp4", "--layer 1", "mxfp4"),
        ("llama4", "bf16", "--quantize int4 --precision fast", "k2"),
        ("deepseek_v3", "gptq-v2-desc-act", "--parts 2", "awq"),
    ] {
        let case = Case::new(family, format, 96);
        let row = case.json(&format!("bench . --tokens 5 --seconds 0 {flags}"));
        assert!(
            row["format"] == held && row["layer"] == 1 && row["experts"] == 8,
            "{row}"
        );
        assert!(
            row["error"].as_f64() > Some(0.0) && row["ms"].as_f64() > Some(0.0),
            "{row}"
        );
    }
    let case = Case::new("deepseek_v3", "k2", 96);
    case.refuses("bench . --layer 0", "layer 0 is dense");
    for flags in [
        ". --format k2",
        ". --shape kimi-k2",
        "--layer 1",
        "--quantize int8",
    ] {
        assert_eq!(case.moe(&format!("bench {flags}"), false).0, 2, "{flags}");
    }
    let (code, printed, _) = case.moe("bench . --switches --seconds 0 --json", true);
    assert_eq!(code, 0);
    for line in printed.lines() {
        let switch = serde_json::from_str(line).unwrap();
        assert_eq!(fields(&switch), "from_tokens kernels tokens");
        assert_eq!(fields(&switch["kernels"][1]), "method ms target");
    }
    assert!(!printed.is_empty() || case.json("info")["isa"] == "portable");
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

#[test]
fn no_two_rows_of_info_have_the_same_label() {
    let printed = Case::new("mixtral", "bf16", 96).moe("info", false).1;
    let (_, rows) = printed.split_once("tokens in an expert\n").unwrap();
    let mut labels = Vec::from_iter(rows.lines().map(|row| row.split(" 1: ").next().unwrap()));
    let count = labels.len();
    labels.sort();
    labels.dedup();
    assert!(count > 20 && labels.len() == count, "{rows}");
}
