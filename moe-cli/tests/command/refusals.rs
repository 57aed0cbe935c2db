//! Bad arguments and damaged checkpoints, with 1 GiB of address space.

use crate::{Case, RUN};
use moe_kernels::testing::files;
use serde_json::{Value, json};
use std::fs;

#[test]
fn bad_input_gives_one_message_and_no_file() {
    Case::new("qwen3_moe", "bf16", 95).refuses(
        RUN,
        "hidden_states: expected shape [tokens, 96], found BF16 [5, 95]",
    );
    let case = Case::new("qwen3_moe", "bf16", 96);
    case.refuses(&RUN.replace("--layer 1", "--layer 0"), "layer 0 is dense");
    case.refuses(&RUN.replace("io/in", "io/absent"), "io/absent");
    case.refuses(
        &RUN.replace("io/in", "model.safetensors"),
        "hidden_states is missing",
    );
    case.refuses(
        &RUN.replace("io/out", "absent/out"),
        "cannot write absent/out",
    );
    for input in ["io/../io/in", "model.safetensors", "config.json"] {
        case.refuses(&RUN.replace("io/out", input), "which is an input");
    }
    case.refuses(&RUN.replace(" . ", " absent "), "no such folder");
    case.refuses(&format!("{RUN} --threads 0"), "threads: expected 1 to");
    let weights = fs::File::options()
        .write(true)
        .open(case.folder.path().join("model.safetensors"))
        .unwrap();
    // A file far larger than the address space is fine.
    weights.set_len(1 << 36).unwrap();
    assert_eq!(case.moe("inspect .", false).0, 0);
    weights.set_len(100_000).unwrap();
    case.refuses(RUN, "model.safetensors: truncated");
}

fn with_header(header: &str) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()
}

#[test]
fn damaged_checkpoints() {
    let case = Case::new("qwen3_moe", "k2", 96);
    let config = |key: &str, value: Value| {
        let mut config = case.generated.config.clone();
        config[key] = value;
        ("config.json", config.to_string().into_bytes())
    };
    let scales = |change: fn(&mut moe_kernels::testing::sample::Owned)| {
        let mut tensors = case.generated.tensors.clone();
        change(
            tensors
                .get_mut("model.layers.1.mlp.experts.7.up_proj.weight_scale")
                .unwrap(),
        );
        ("model.safetensors", files::safetensors(&tensors))
    };
    let index = |files: &mut dyn Iterator<Item = String>| {
        let entries: Vec<_> = files
            .enumerate()
            .map(|(at, file)| format!(r#""{at}":"{file}""#))
            .collect();
        (
            "model.safetensors.index.json",
            format!(r#"{{"weight_map":{{{}}}}}"#, entries.join(",")).into_bytes(),
        )
    };
    let groups = (1..100).map(|size| (size.to_string(), json!({"weights": {"group_size": size}})));
    let groups = json!({"quant_method": "compressed-tensors", "config_groups": Value::Object(groups.collect())});
    let long = |bytes: usize| "\u{7f}".repeat(bytes);
    for ((file, contents), cause) in [
        (
            (
                "model.safetensors",
                b"version https://git-lfs.github.com/spec/v1".into(),
            ),
            "safetensors: this is a Git LFS",
        ),
        (
            ("model.safetensors", (100u64 << 20).to_le_bytes().into()),
            "safetensors: truncated",
        ),
        (
            (
                "model.safetensors",
                with_header(&format!("[{}0]", "0,".repeat(1 << 20))),
            ),
            "at most 1048576 values",
        ),
        (
            (
                "model.safetensors",
                with_header(&format!(r#"{{"\"{}":0}}"#, long(9 << 20))),
            ),
            "a shape and data offsets",
        ),
        (
            scales(|tensor| tensor.bytes.fill(0xff)),
            "7.up_proj.weight_scale: expected finite scales",
        ),
        (
            scales(|tensor| tensor.shape.reverse()),
            "7.up_proj.weight_scale: expected shape [64, 3]",
        ),
        (
            config("hidden_size", json!(95)),
            "gate.weight: expected shape [8, 95]",
        ),
        (
            config("num_experts", json!(65_536)),
            "gate.weight: expected shape [65536, 96]",
        ),
        (
            config("num_experts", json!(1u64 << 60)),
            "config.json: num_experts",
        ),
        (
            config("hidden_act", json!(long(7 << 20))),
            "valid names: silu",
        ),
        (
            config("quantization_config", groups),
            "config_groups: expected at most 64",
        ),
        (
            (
                "config.json",
                format!("[{}0]", r#"{"":0},"#.repeat(2 << 20)).into(),
            ),
            "at most 524288 values",
        ),
        (
            ("config.json", vec![0xff; 64]),
            "config.json: expected JSON in UTF-8",
        ),
        (
            (
                "model.safetensors.index.json",
                br#"{"weight_map":{"a":"x","b":"x","a":"y"}}"#.into(),
            ),
            "a is listed twice",
        ),
        (
            index(&mut ["../x".into()].into_iter()),
            "index.json: 0 is in ../x, outside the folder",
        ),
        (
            index(&mut (0..20_000).map(|at| at.to_string())),
            "at most 16384 shards",
        ),
    ] {
        case.generated.save(case.folder.path()).unwrap();
        if file.contains("index") {
            fs::remove_file(case.folder.path().join("model.safetensors")).unwrap();
        }
        fs::write(case.folder.path().join(file), contents).unwrap();
        case.refuses(RUN, cause);
    }
}

/// The files are sparse, so they take no room on disk.
#[test]
fn tensors_that_would_not_fit_are_refused_with_both_figures() {
    let case = Case::new("granitemoeshared", "bf16", 96);
    for ([experts, hidden, width], cause) in [
        (
            [8u64, 96, 1 << 18],
            "the weights need 1.14 GiB, but the limit on address space leaves",
        ),
        (
            [1 << 16, 1 << 13, 1],
            "router.layer.weight: the values need 2.00 GiB, but the limit on address space leaves",
        ),
    ] {
        let (mut header, mut end) = (json!({}), 0);
        for (name, shape) in [
            ("router.layer", &[experts, hidden][..]),
            ("input_linear", &[experts, 2 * width, hidden]),
            ("output_linear", &[experts, hidden, width]),
        ] {
            let offsets = [end, end + 2 * shape.iter().product::<u64>()];
            header[format!("model.layers.1.block_sparse_moe.{name}.weight")] =
                json!({"dtype": "BF16", "shape": shape, "data_offsets": offsets});
            end = offsets[1];
        }
        let config = json!({
            "model_type": "granitemoe", "num_hidden_layers": 2, "num_experts_per_tok": 2,
            "num_local_experts": experts, "hidden_size": hidden, "intermediate_size": width,
        });
        let (path, header) = (
            case.folder.path().join("model.safetensors"),
            with_header(&header.to_string()),
        );
        fs::write(case.folder.path().join("config.json"), config.to_string()).unwrap();
        fs::write(&path, &header).unwrap();
        fs::File::options()
            .write(true)
            .open(path)
            .unwrap()
            .set_len(header.len() as u64 + end)
            .unwrap();
        case.refuses(RUN, cause);
    }
}

#[test]
fn an_unknown_name_lists_the_released_ones() {
    let case = Case::new("mixtral", "bf16", 96);
    case.refuses(
        "bench --shape x",
        "qwen3-30b, deepseek-v3, kimi-k2, granite-1b, gpt-oss-20b, glm-4.5-air",
    );
    case.refuses("bench --format x", "bf16, fp8, awq, k2, mxfp4, int8, nvfp4");
    case.refuses(
        "selftest --require x",
        "portable, avx2, avx-vnni, avx512, avx512-vnni, avx512-vbmi, avx512-bf16, amx",
    );
    case.refuses(
        "bench --seconds inf",
        "--seconds: expected 0 to 3600, found inf",
    );
}

#[test]
fn a_file_too_large_for_memory_is_named() {
    let case = Case::new("qwen3_moe", "bf16", 96);
    let length = 120u64 << 20;
    for (name, start, size) in [
        ("model.safetensors.index.json", &[][..], length),
        ("model.safetensors", &length.to_le_bytes(), 8 + length),
    ] {
        let path = case.folder.path().join(name);
        let _ = fs::remove_file(case.folder.path().join("model.safetensors"));
        fs::write(&path, start).unwrap();
        fs::File::options()
            .write(true)
            .open(path)
            .unwrap()
            .set_len(size)
            .unwrap();
        let (code, _, said) = case.moe_under(&format!("--as={length}"), "inspect .");
        assert!(
            code == 1 && said.contains(&format!("{name}: the values need 120")),
            "{said}"
        );
    }
}
