//! `moe plan`.

use crate::mock::{Hub, WEIGHTS};
use crate::{Case, RUN, fields};
use moe_kernels::GgmlType;
use moe_kernels::testing::gguf::{GgufFile, Value as GgufValue};
use moe_kernels::testing::{Generated, variant};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

const COMMIT: &str = "1111111111111111111111111111111111111111";

/// The sizes of DeepSeek-V3 as it was released.
fn deepseek_v3() -> Value {
    json!({
        "model_type": "deepseek_v3", "num_hidden_layers": 61, "first_k_dense_replace": 3, "hidden_size": 7168,
        "n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_shared_experts": 1,
        "intermediate_size": 18432, "vocab_size": 129280, "num_attention_heads": 128, "q_lora_rank": 1536,
        "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "torch_dtype": "bfloat16", "num_nextn_predict_layers": 1,
        "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    })
}

/// A folder that has just this config.
fn with_config(config: &str) -> Case {
    let case = Case::new("mixtral", "bf16", 96);
    fs::remove_file(case.folder.path().join(WEIGHTS)).unwrap();
    fs::write(case.folder.path().join("config.json"), config).unwrap();
    case
}

/// The plan for a process with so many GiB of address space, as text or JSON.
fn plan_in(case: &Case, gib: u64, flags: &str) -> String {
    let (code, printed, said) =
        case.moe_under(&format!("--as={}", gib << 30), &format!("plan . {flags}"));
    assert_eq!(code, 0, "{said}");
    printed
}

fn command_for<'a>(plan: &'a Value, host: &str) -> Option<&'a str> {
    let mut hosts = plan["hosts"].as_array().unwrap().iter();
    hosts.find(|it| it["host"] == host)?["command"].as_str()
}

#[test]
fn deepseek_v3_does_not_fit_and_that_is_an_answer() {
    let case = with_config(&deepseek_v3().to_string());
    // There is no room to time it in either.
    let plan: Value = serde_json::from_str(&plan_in(&case, 1, "--json")).unwrap();
    let ratio = |bytes: &Value, expected: f64| bytes.as_u64().unwrap() as f64 / expected;
    let weights = 58.0 * 256.0 * 3.0 * 7168.0 * 2048.0;
    assert!(
        (1.0..1.01).contains(&ratio(&plan["experts_bytes"], weights)),
        "{plan}"
    );
    // Its makers count 671 billion weights, and those of the embeddings and the head take two bytes.
    let rest = 671.03e9 - weights + 2.0 * 129280.0 * 7168.0;
    assert!(
        (0.98..1.02).contains(&ratio(&plan["rest_bytes"], rest)),
        "{plan}"
    );
    let alternatives = &plan["alternatives"];
    assert!(
        alternatives[0]["flags"] == "--quantize int8"
            && alternatives[1]["flags"] == "--quantize int4"
    );
    assert!((1.0..1.01).contains(&ratio(
        &alternatives[1]["experts_bytes"],
        weights * 4.5 / 8.0
    )));
    assert!(plan["fits"] == false && alternatives[1]["fits"] == false && plan["speed"].is_null());
    assert!(plan["would_fit"]["machines"].as_u64() > Some(600));

    assert_eq!(
        fields(&plan),
        "alternatives bits_per_weight expert_width experts experts_bytes family fits fits_beside_gpu flags \
         formats from_headers hidden_size hosts isa layers leaves_out memory model moe_layer_count numa_nodes \
         parts precision prompt_tokens rest_bytes scratch_bytes speed threads top_k total_bytes \
         unsuited_hosts would_fit"
    );
    assert_eq!(
        fields(&plan["would_fit"]),
        "bits_per_weight gguf_type machines"
    );
    assert_eq!(fields(&plan["hosts"][0]), "command fits host remark");
    assert_eq!(fields(&plan["unsuited_hosts"][0]), "host reason");
    let text = plan_in(&case, 1, "--seconds 0");
    for words in [
        "does not fit",
        "--quantize int4, on a machine with",
        "--kt-method FP8",
        "Left out",
    ] {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn each_host_gets_the_first_way_that_fits() {
    // The experts take 2.25 GiB as stored, 1.14 in int8 and 0.63 in int4.
    let mut config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 2, "hidden_size": 2048, "num_experts": 128,
        "num_experts_per_tok": 8, "moe_intermediate_size": 768, "vocab_size": 1000,
    });
    let plan = |config: &Value, flags: &str| {
        let flags = format!("--seconds 0 --threads 3 --scratch-budget-mib 8 --json {flags}");
        serde_json::from_str::<Value>(&plan_in(&with_config(&config.to_string()), 2, &flags))
            .unwrap()
    };
    let small_rest = plan(&config, "--parts 1");
    assert!(small_rest["fits"] == false && small_rest["would_fit"]["gguf_type"] == "Q8_0");
    assert!(
        command_for(&small_rest, "transformers")
            .unwrap()
            .ends_with(r#"load(".", quantize="int8")"#)
    );
    assert!(
        command_for(&small_rest, "SGLang")
            .unwrap()
            .contains("AMXINT8 --kt-cpuinfer 2 --kt-threadpool-count 1")
    );
    assert_eq!(command_for(&small_rest, "llama.cpp"), None);

    config["vocab_size"] = 250_000.into();
    let large_rest = plan(&config, "--parts 2 --precision fast");
    let arguments = r#"device="cuda", quantize="int8", precision="fast", threads=3, parts=2)"#;
    assert!(
        command_for(&large_rest, "transformers")
            .unwrap()
            .ends_with(arguments)
    );
    let of_vllm = command_for(&large_rest, "vLLM").unwrap();
    assert!(
        of_vllm.starts_with("MOE_PRECISION=fast MOE_VLLM=1") && of_vllm.contains("parallel-size 2")
    );

    config["quantization_config"] =
        json!({"quant_method": "auto-round", "bits": 8, "group_size": 128});
    let integers = plan(&config, "");
    assert!(
        integers["alternatives"] == json!([]) && integers["hosts"].as_array().unwrap().len() == 1
    );
}

#[test]
fn headers_give_the_bytes_that_loading_takes_and_each_choice_is_timed() {
    let case = Case::new("deepseek_v3", "fp8", 96);
    let plan = case.json("plan config.json --seconds 0.01 --prompt-tokens 9");
    assert!(plan["from_headers"] == true && plan["fits"] == true && plan["would_fit"].is_null());
    for choice in [&plan, &plan["alternatives"][0], &plan["alternatives"][1]] {
        let speed = &choice["speed"];
        assert_eq!(
            fields(speed),
            "decode_ms_per_token decode_tokens_per_second prompt_ms_per_token prompt_tokens_per_second"
        );
        assert!(speed["decode_ms_per_token"].as_f64() > Some(0.0));
    }
    let case = Case::new("mixtral", "bf16", 96);
    let plan = case.json("plan . --seconds 0");
    for choice in [&plan, &plan["alternatives"][0], &plan["alternatives"][1]] {
        let loaded = case.json(&format!("{RUN} {}", choice["flags"].as_str().unwrap_or("")));
        // Of its two layers, the files have one.
        assert_eq!(
            choice["experts_bytes"],
            2 * loaded["weight_bytes"].as_u64().unwrap()
        );
    }
}

#[test]
fn every_format_can_be_timed() {
    for name in moe_kernels::testing::variants().iter().map(|it| it.name) {
        let plan =
            Case::new("deepseek_v3", name, 96).json("plan . --seconds 0.001 --prompt-tokens 4");
        assert!(plan["speed"].is_object(), "{name}");
    }
    // Experts without a gate, in a latent width.
    let config = json!({
        "model_type": "nemotron_h", "hybrid_override_pattern": "M*E", "hidden_size": 128, "n_routed_experts": 4,
        "num_experts_per_tok": 2, "moe_intermediate_size": 64, "moe_latent_size": 32,
        "moe_shared_expert_intermediate_size": 64,
    });
    let plan = with_config(&config.to_string()).json("plan . --seconds 0.001");
    assert!(plan["speed"].is_object() && command_for(&plan, "vLLM").is_none());
    assert_eq!(plan["experts_bytes"], 4 * (2 * 2 * 32 * 64 + 4 * (64 + 32)));
}

#[test]
fn a_missing_damaged_or_dense_config_is_named() {
    let changed = |key: &str, value: Value| {
        let mut config = deepseek_v3();
        config[key] = value;
        config.to_string()
    };
    let dense = "config.json: the model is dense";
    for (config, cause) in [
        (
            r#"{"model_type": "llama", "hidden_size": 64}"#.into(),
            dense,
        ),
        (changed("n_routed_experts", 0.into()), dense),
        (changed("first_k_dense_replace", 61.into()), dense),
        (
            changed("model_type", "newcomer".into()),
            "model_type: expected a known family",
        ),
        (
            changed("hidden_size", "wide".into()),
            "config.json: hidden_size: expected a whole number",
        ),
        (
            changed(
                "quantization_config",
                json!({"quant_method": "bitsandbytes"}),
            ),
            "`bitsandbytes` is not supported",
        ),
        (
            changed(
                "quantization_config",
                json!({"quant_method": "gptq", "bits": 3}),
            ),
            "gptq in 3 bits is not supported",
        ),
        (deepseek_v3().to_string()[..200].into(), "config.json"),
        (String::new(), "config.json"),
        ("{}".into(), "config.json: model_type"),
    ] {
        with_config(&config).refuses("plan .", cause);
    }
    let case = with_config("");
    fs::remove_file(case.folder.path().join("config.json")).unwrap();
    case.refuses("plan .", "config.json: No such file");
    case.refuses("plan config.json", "config.json: no such file");
    case.refuses("plan io/in", "io/in: neither GGUF nor");
    case.refuses("plan owner/name", "HF_HUB_OFFLINE");
}

/// The plan for a model on a hub that has these files, and the ranges that were fetched of each.
fn from_hub(model: &str, files: BTreeMap<String, Vec<u8>>) -> (Value, Vec<(String, String)>) {
    let (hub, home) = (Hub::start(), tempfile::tempdir().unwrap());
    hub.state().commits.insert(COMMIT.into(), files);
    hub.state().revisions.insert("main".into(), COMMIT.into());
    hub.state().lists_files = true;
    let done = Command::new(env!("CARGO_BIN_EXE_moe"))
        .args([
            "plan",
            model,
            "--json",
            "--seconds",
            "0.001",
            "--threads",
            "2",
        ])
        .current_dir(home.path())
        .env_clear()
        .env("HOME", home.path())
        .env("HF_ENDPOINT", &hub.endpoint)
        .envs([
            ("HF_HUB_ETAG_TIMEOUT", "600"),
            ("HF_HUB_DOWNLOAD_TIMEOUT", "600"),
        ])
        .output()
        .unwrap();
    assert!(
        done.status.success(),
        "{}",
        String::from_utf8_lossy(&done.stderr)
    );
    let state = hub.state();
    let downloads = state
        .requests
        .iter()
        .filter(|it| it.method == "GET" && !it.path.starts_with("/api"));
    let downloads = downloads.map(|request| {
        let range = request.headers.get("range").cloned().unwrap_or_default();
        (request.path.rsplit('/').next().unwrap().into(), range)
    });
    (
        serde_json::from_slice(&done.stdout).unwrap(),
        downloads.collect(),
    )
}

#[test]
fn of_safetensors_on_a_hub_only_the_configs_are_fetched() {
    let config = Generated::small("qwen3_moe", "bf16").config.to_string();
    let side = json!({"quantization": {"quant_algo": "NVFP4", "group_size": 16}}).to_string();
    let files = [
        ("config.json", config.as_str()),
        ("hf_quant_config.json", &side),
        (WEIGHTS, "weights"),
    ];
    let (plan, downloads) = from_hub(
        "owner/name",
        files.map(|(name, it)| (name.into(), it.into())).into(),
    );
    assert_eq!(plan["formats"], json!(["nvfp4"]));
    assert_eq!(
        Vec::from_iter(downloads.iter().map(|it| &it.0)),
        ["config.json", "hf_quant_config.json"]
    );
    assert!(
        command_for(&plan, "vLLM")
            .unwrap()
            .contains("vllm serve owner/name ")
    );
}

#[test]
fn of_gguf_on_a_hub_only_the_headers_are_fetched() {
    let generated = Generated::new("qwen3_moe", variant("iq3_s"), [8, 2, 512, 256]);
    // A header of 100 KB takes two requests.
    let tokens = GgufValue::array(&vec![GgufValue::text("ab"); 10_000]);
    let file = GgufFile::of(&generated, GgmlType::IQ3_S).with("tokenizer.ggml.tokens", tokens);
    let whole = BTreeMap::from([
        ("tiny-IQ3_S.gguf".into(), file.bytes()),
        ("config.json".into(), b"{}".into()),
    ]);
    let (plan, downloads) = from_hub("owner/name", whole);
    let ranges = Vec::from_iter(downloads.iter().map(|it| it.1.as_str()));
    assert_eq!(ranges, ["bytes=0-1", "bytes=0-65535", "bytes=65536-131071"]);
    assert!(plan["precision"] == "fast" && plan["alternatives"][0]["flags"] == "--widen-codebooks");
    assert!(plan["speed"].is_object() && plan["alternatives"][0]["speed"].is_object());

    let parts = file.split("IQ3_S/tiny-IQ3_S").into_iter();
    let (split, downloads) = from_hub(
        "owner/name:IQ3_S",
        parts.map(|(name, part)| (name, part.bytes())).collect(),
    );
    assert_eq!(downloads.len(), 6);
    assert_eq!(split["total_bytes"], plan["total_bytes"]);
    assert_eq!(
        command_for(&split, "llama.cpp"),
        Some("moe exec llama-server -hf owner/name:IQ3_S -t 2")
    );
}
