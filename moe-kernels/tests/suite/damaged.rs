//! Damaged checkpoints. Each error names the file or tensor, and the cause.

use crate::checkpoints::{edit_header, sharded};
use crate::*;
use serde_json::json;
use std::{fs, path::Path};

#[test]
fn damaged_files() {
    const SHARD: &str = "model-1.safetensors";
    const INDEX: &str = "model.safetensors.index.json";
    fn replace(path: &Path, from: &str, to: &str) {
        fs::write(path, fs::read_to_string(path).unwrap().replace(from, to)).unwrap()
    }
    fn first_entry(path: &Path, key: &str, value: serde_json::Value) {
        edit_header(path, 0, |header| {
            header.as_object_mut().unwrap().values_mut().next().unwrap()[key] = value
        })
    }
    fn repeat_first_entry(path: &Path) {
        let entry = r#""a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}"#;
        let header = format!("{{{entry},{entry}}}");
        fs::write(
            path,
            [
                &(header.len() as u64).to_le_bytes(),
                header.as_bytes(),
                &[0],
            ]
            .concat(),
        )
        .unwrap()
    }
    type Damage = fn(&Path);
    let cases: [(&str, Damage, &str); 19] = [
        (
            SHARD,
            |path| fs::write(path, fs::read(path).unwrap().split_last().unwrap().1).unwrap(),
            "truncated",
        ),
        (
            SHARD,
            |path| fs::write(path, &fs::read(path).unwrap()[..100]).unwrap(),
            "truncated",
        ),
        (SHARD, |path| fs::write(path, "").unwrap(), "truncated"),
        (
            SHARD,
            |path| fs::write(path, "version https://git-lfs.github.com/spec/v1\n").unwrap(),
            "Git LFS",
        ),
        (
            SHARD,
            |path| fs::write(path, "<!DOCTYPE html>").unwrap(),
            "not safetensors",
        ),
        (SHARD, |path| fs::remove_file(path).unwrap(), "No such file"),
        (
            SHARD,
            |path| {
                fs::remove_file(path)
                    .and_then(|()| fs::create_dir(path))
                    .unwrap()
            },
            "not a regular file",
        ),
        (
            SHARD,
            |path| edit_header(path, 0, |header| *header = json!({})),
            "is missing",
        ),
        (
            SHARD,
            |path| first_entry(path, "shape", json!([1u64 << 62, 1u64 << 62])),
            "shape",
        ),
        (
            SHARD,
            |path| first_entry(path, "data_offsets", json!([9, 3])),
            "reversed",
        ),
        (
            SHARD,
            |path| first_entry(path, "data_offsets", json!([0, 20_000])),
            "overlap",
        ),
        (
            SHARD,
            |path| first_entry(path, "dtype", json!("\u{1b}[2J")),
            "\\u{1b}[2J",
        ),
        (SHARD, repeat_first_entry, "listed twice"),
        (
            INDEX,
            |path| replace(path, "\"model-1", "\"../model-1"),
            "outside the folder",
        ),
        (
            INDEX,
            |path| replace(path, "\"model-1", "\"/model-1"),
            "outside the folder",
        ),
        (
            INDEX,
            |path| replace(path, "weight_map", "weights"),
            "weight_map",
        ),
        (
            "config.json",
            |path| replace(path, "true", "NaN"),
            "norm_topk_prob: expected true or false, found \"NaN\"",
        ),
        ("config.json", |path| replace(path, "}", ""), "invalid JSON"),
        (
            "config.json",
            |path| fs::File::create(path).unwrap().set_len(1 << 40).unwrap(),
            "at most",
        ),
    ];
    let generated = Generated::small("qwen3_moe", "bf16");
    for (file, damage, cause) in cases {
        let folder = sharded(&generated);
        damage(&folder.path().join(file));
        assert_refused(load(&folder), &[file, cause]);
    }
}

#[test]
fn configs_that_are_absurd_or_disagree_with_the_tensors() {
    for (key, value, words) in [
        (
            "model_type",
            json!("unheard_of"),
            &["model_type", "unheard_of", "mixtral"][..],
        ),
        ("hidden_act", json!("mish"), &["hidden_act", "mish", "silu"]),
        (
            "hidden_size",
            json!(97),
            &["gate.weight", "[8, 97]", "[8, 96]"],
        ),
        ("hidden_size", json!("96"), &["config.json", "hidden_size"]),
        (
            "moe_intermediate_size",
            json!(32),
            &["experts.0.gate_proj.weight", "[32, 96]", "[64, 96]"],
        ),
        ("n_routed_experts", json!(6), &["gate.weight", "[6, 96]"]),
        (
            "n_routed_experts",
            json!(1u64 << 40),
            &["n_routed_experts", "1 to 65536"],
        ),
        ("num_hidden_layers", json!(-1), &["num_hidden_layers"]),
        (
            "num_experts_per_tok",
            json!(9),
            &["num_experts_per_tok", "1 to 8"],
        ),
        (
            "n_shared_experts",
            json!(0),
            &["no shared expert", "shared_experts"],
        ),
        ("n_group", json!(3), &["config.json", "divisor of 8"]),
        ("first_k_dense_replace", json!(2), &["layer 1 is dense"]),
        (
            "scoring_func",
            json!("softmax"),
            &["scoring_func", "sigmoid"],
        ),
        ("routed_scaling_factor", json!(1e300), &["scale", "inf"]),
    ] {
        let mut generated = Generated::small("deepseek_v3", "bf16");
        generated.config[key] = value;
        assert_refused(load(&saved(&generated)), words);
    }
}

#[test]
fn missing_or_swapped_tensors() {
    for (family, format, name, cause) in [
        (
            "deepseek_v3",
            "bf16",
            "gate.e_score_correction_bias",
            "e_score_correction_bias",
        ),
        (
            "deepseek_v3",
            "bf16",
            "shared_experts.down_proj.weight",
            "shared_experts.down_proj.weight is missing",
        ),
        (
            "qwen2_moe",
            "bf16",
            "shared_expert_gate.weight",
            "shared_expert_gate.weight is missing",
        ),
        (
            "gpt_oss",
            "bf16",
            "experts.down_proj_bias",
            "down_proj_bias is missing",
        ),
        (
            "qwen3_moe",
            "fp8",
            "experts.5.up_proj.weight_scale_inv",
            "experts.5.up_proj.weight: scales",
        ),
        (
            "qwen3_moe",
            "awq",
            "experts.5.up_proj.qzeros",
            "experts.5.up_proj.qweight: zero points",
        ),
        (
            "qwen3_moe",
            "gptq-v2-desc-act",
            "experts.5.up_proj.g_idx",
            "g_idx",
        ),
        (
            "qwen3_moe",
            "compressed-asymmetric",
            "experts.5.up_proj.weight_zero_point",
            "zero points",
        ),
    ] {
        let mut generated = Generated::small(family, format);
        generated
            .tensors
            .remove(&format!("model.layers.1.mlp.{name}"))
            .unwrap();
        assert_refused(load(&saved(&generated)), &[cause]);
    }
    for (format, suffix) in [
        ("bf16", "weight"),
        ("k2", "weight_packed"),
        ("k2", "weight_scale"),
        ("awq", "qweight"),
    ] {
        let mut generated = Generated::small("qwen3_moe", format);
        let name = format!("model.layers.1.mlp.experts.2.down_proj.{suffix}");
        generated.tensors.get_mut(&name).unwrap().shape.reverse();
        assert_refused(load(&saved(&generated)), &[&name, "expected shape"]);
    }
}

#[test]
fn an_error_of_the_system_is_the_source() {
    fn is_unwind_safe(_: &(impl std::panic::UnwindSafe + std::panic::RefUnwindSafe)) {}
    let folder = tempfile::tempdir().unwrap();
    let error = Model::open(folder.path()).unwrap_err();
    is_unwind_safe(&error);
    let source = std::error::Error::source(&error).unwrap();
    let kind = source.downcast_ref::<std::io::Error>().unwrap().kind();
    assert_eq!(
        (error.kind(), kind),
        (ErrorKind::Io, std::io::ErrorKind::NotFound)
    );
}

#[test]
fn a_file_of_a_checkpoint_stands_for_its_folder_and_another_file_does_not() {
    let folder = saved(&Generated::small("qwen3_moe", "bf16"));
    let path = |name: &str| folder.path().join(name);
    std::fs::copy(path("model.safetensors"), path("older.safetensors")).unwrap();
    for name in ["config.json", "model.safetensors"] {
        assert_eq!(Model::open(path(name)).unwrap().hidden_size(), 96);
    }
    assert_refused(
        Model::open(path("older.safetensors")),
        &["older.safetensors", "not one of the files"],
    );
}
