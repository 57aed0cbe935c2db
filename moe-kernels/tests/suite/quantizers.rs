//! What each quantizing tool says in its config, and the files that it puts beside that.

use crate::*;
use moe_kernels::testing::sample::Owned;
use serde_json::{Value, json};
use std::fs;

const BLOCK: &str = "model.layers.1.mlp";

/// A model whose gate, up, down and shared expert each have their own variant.
fn mixture(variants: [&str; 4], config: Value) -> Generated {
    let generate = |name| Generated::new("deepseek_v3", variant(name), [4, 2, 160, 128]);
    let [mut mixed, up, down, shared] = variants.map(generate);
    for (place, from) in [(1, &up), (2, &down), (3, &shared)] {
        let is_its = |name: &String| match place {
            1 => name.contains(".experts.") && name.contains("up_proj"),
            2 => name.contains(".experts.") && name.contains("down_proj"),
            _ => name.contains("shared_experts"),
        };
        mixed.tensors.retain(|name, _| !is_its(name));
        let its = from.tensors.clone().into_iter();
        mixed.tensors.extend(its.filter(|(name, _)| is_its(name)));
    }
    for (at, expert) in mixed.oracle.experts.iter_mut().enumerate() {
        expert[1] = up.oracle.experts[at][1].clone();
        expert[2] = down.oracle.experts[at][2].clone();
    }
    mixed.oracle.shared = shared.oracle.shared;
    mixed.config["quantization_config"] = config;
    mixed
}

#[track_caller]
fn assert_right(generated: &Generated) {
    let layer = load(&saved(generated)).unwrap();
    assert_accurate(errors(generated, &layer), &generated.config);
}

#[test]
fn any_mixture_of_formats_whose_tensors_tell_them_apart() {
    const FORMATS: [&str; 5] = [
        "nvfp4-modelopt",
        "mxfp8",
        "fp8-tensor",
        "bf16",
        "mxfp4-quark",
    ];
    let config = json!({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"});
    for (first, step) in (0..5).flat_map(|first| (1..5).map(move |step| (first, step))) {
        let variants = [0, 1, 2, 3].map(|place| FORMATS[(first + place * step) % 5]);
        assert_right(&mixture(variants, config.clone()));
    }
}

#[test]
fn releases_whose_shared_expert_has_another_format_than_the_routed_ones() {
    let group = |format: &str, weights: Value| json!({"format": format, "weights": weights});
    let compressed = |groups: [Value; 2]| {
        let [a, b] = groups;
        json!({"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": {"a": a, "b": b}})
    };
    let nvfp4 = group(
        "nvfp4-pack-quantized",
        json!({"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}),
    );
    let mxfp8 = group(
        "mxfp8-quantized",
        json!({"num_bits": 8, "type": "float", "strategy": "group", "group_size": 32}),
    );
    let by_channel = group(
        "float-quantized",
        json!({"num_bits": 8, "type": "float", "strategy": "channel"}),
    );
    let deepseek = json!({"quant_method": "fp8", "weight_block_size": [32, 64], "expert_dtype": "fp4", "moe_quant_algo": "NVFP4"});
    let quark = json!({
        "quant_method": "quark",
        "global_quant_config": {"weight": {"dtype": "fp4", "scale_format": "e8m0", "group_size": 32}},
        "layer_quant_config": {"*shared_experts*": {"weight": {"dtype": "fp8_e4m3"}}},
    });
    let awq = json!({"quant_method": "auto-round", "packing_format": "auto_round:auto_awq", "bits": 4, "group_size": 128, "sym": false});
    for (routed, shared, config) in [
        ("nvfp4-modelopt", "fp8-block-e8m0", deepseek),
        (
            "nvfp4-compressed",
            "fp8-channel",
            compressed([by_channel, nvfp4.clone()]),
        ),
        ("mxfp8", "nvfp4-compressed", compressed([nvfp4, mxfp8])),
        ("w4afp8", "fp8-block", json!({"quant_method": "w4afp8"})),
        ("mxfp4-quark", "fp8-tensor", quark),
        ("awq-gemm", "f16", awq),
    ] {
        assert_right(&mixture([routed, routed, routed, shared], config));
    }
}

#[test]
fn the_first_of_gptqs_dynamic_rules_that_matches_applies() {
    let with_rules = |rules: &str| {
        let variants = ["gptq-v1-row", "gptq8-group-8", "gptq-v1-row", "bf16"];
        let config = json!({"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": false, "dynamic": "RULES"});
        let generated = mixture(variants, config);
        let folder = saved(&generated);
        // A `Value` would sort the rules.
        let text = generated.config.to_string().replace("\"RULES\"", rules);
        fs::write(folder.path().join("config.json"), text).unwrap();
        load(&folder).map(|layer| errors(&generated, &layer))
    };
    let for_up = r#""model.*\\d+\\.(?!gate|down)\\w+_proj$": {"bits": 8, "group_size": 8}"#;
    let for_all = r#""+:.*": {"bits": 4}"#;
    let rules =
        format!(r#"{{"-:.*shared.*": {{}}, "up_proj": {{"bits": 2}}, {for_up}, {for_all}}}"#);
    assert_accurate(with_rules(&rules).unwrap(), "in order");
    assert_refused(
        with_rules(&format!("{{{for_all}, {for_up}}}")),
        &["experts.0.up_proj"],
    );
    assert_refused(
        with_rules(r#"{"(": {"bits": 8}}"#),
        &["config.json", "dynamic", "("],
    );
}

#[test]
fn auto_rounds_overrides_go_by_name_and_by_pattern() {
    let variants = [
        "gptq-v1-row",
        "gptq8-group-8",
        "gptq-v1-row",
        "gptq8-group-8",
    ];
    let shared = json!({"bits": 8, "group_size": 8});
    let mut config = json!({
        "quant_method": "auto-round", "bits": 4, "group_size": -1, "sym": false, "data_type": "int",
        "extra_config": {
            r"experts\.\d+\.up_proj": {"bits": 8, "group_size": 8},
            "model.layers.1.mlp.shared_experts": shared,
            "model.layers.1.mlp.gate": {"bits": 16, "data_type": "fp"},
            "lm_head": {"data_type": "mx_fp"},
        },
    });
    assert_right(&mixture(variants, config.clone()));
    config["extra_config"]["down_proj"] = json!({"data_type": "mx_fp"});
    assert_refused(load(&saved(&mixture(variants, config))), &["mx_fp"]);
}

#[test]
fn modelopts_files_stand_in_for_a_quantization_config() {
    let mut generated = Generated::new("qwen3_moe", variant("w4afp8"), [4, 2, 256, 128]);
    let group = generated.config["quantization_config"].take()["group_size"].take();
    let folder = saved(&generated);
    let write = |name: &str, text: Value| fs::write(folder.path().join(name), text.to_string());
    assert_refused(load(&folder), &["offset by 8, signed"]);

    let mixed = json!({"quantization": {"quant_algo": "MIXED_PRECISION"}});
    let layers =
        json!({"model.layers.1.mlp.experts": {"quant_algo": "W4A8_AWQ", "group_size": group}});
    write("hf_quant_config.json", mixed).unwrap();
    assert!(load(&folder).is_err(), "signed nibbles were taken for FP4");
    let listed = json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers});
    write("quant_cfg.json", listed).unwrap();
    assert_accurate(errors(&generated, &load(&folder).unwrap()), "listed");

    write(
        "hf_quant_config.json",
        json!({"quantization": {"quant_algo": "INT3"}}),
    )
    .unwrap();
    assert_refused(load(&folder), &["hf_quant_config.json", "INT3"]);
    fs::write(folder.path().join("hf_quant_config.json"), "{").unwrap();
    assert_refused(load(&folder), &["hf_quant_config.json", "invalid JSON"]);
}

#[test]
fn a_router_may_have_any_format() {
    for name in ["gptq8", "awq", "nvfp4-compressed", "mxfp8"] {
        let mut generated = Generated::small("qwen3_moe", name);
        let router = (variant(name).make)(&mut testing::sample::Draw::new(2), [8, 96]);
        generated.tensors.remove(&format!("{BLOCK}.gate.weight"));
        for (suffix, tensor) in router.tensors {
            let name = format!("{BLOCK}.gate.{suffix}");
            generated.tensors.insert(name, tensor);
        }
        generated.oracle.router = router.dense;
        assert_right(&generated);
    }
}

#[test]
fn no_tensor_among_the_experts_is_ignored_in_silence() {
    let with = |family: &str, name: &str| {
        let mut generated = Generated::small(family, "bf16");
        let router = generated.tensors.keys().find(|it| it.contains(".experts."));
        let block = router.unwrap().split(".experts.").next().unwrap();
        let one = Owned::floats(Dtype::F32, &[], &mut [1.0]);
        generated.tensors.insert(format!("{block}.{name}"), one);
        load(&saved(&generated))
    };
    for (family, name, cause) in [
        ("deepseek_v3", "experts.3.up_proj.pre_quant_scale", "inputs"),
        ("deepseek_v3", "experts.3.up_proj.svdquant_lora_a", "SVD"),
        (
            "deepseek_v3",
            "experts.3.up_proj.lora_A.weight",
            "not understood",
        ),
        ("deepseek_v3", "experts.7.norm.weight", "not understood"),
        ("deepseek_v3", "experts.gain", "not understood"),
        ("deepseek_v3", "shared_experts.gain", "not understood"),
        ("gpt_oss", "experts.down_proj_gain", "not understood"),
        ("gpt_oss", "experts.down_proj_pre_quant_scale", "inputs"),
    ] {
        assert_refused(with(family, name), &[name, cause]);
    }
    assert_refused(
        with("deepseek_v3", "experts.3.up_proj.weight_scale_2"),
        &["experts.3.up_proj.weight_scale_2"],
    );
    assert_refused(
        with("deepseek_v3", "experts.8.up_proj.weight"),
        &["8 experts", "experts.8"],
    );
    with("deepseek_v3", "experts.3.up_proj.input_scale").unwrap();
}

#[test]
fn what_changes_the_inputs_or_has_other_codes_is_refused_by_name() {
    let quark =
        |weight: Value| json!({"quant_method": "quark", "global_quant_config": {"weight": weight}});
    let mut rotated = quark(json!({"dtype": "fp4", "scale_format": "e8m0"}));
    rotated["algo_config"] = json!([{"r4": true}]);
    for (config, word) in [
        (quark(json!({"dtype": "int4"})), "int4"),
        (rotated, "rotation of the inputs (r4"),
        (
            json!({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}),
            "INT4_AWQ",
        ),
        (
            json!({"quant_method": "auto-round", "packing_format": "gguf"}),
            "gguf",
        ),
        (
            json!({"quant_method": "auto-round", "rotation_config": {"a": 1}}),
            "rotation_config",
        ),
    ] {
        let mut generated = Generated::small("qwen3_moe", "mxfp4-quark");
        generated.config["quantization_config"] = config;
        assert_refused(load(&saved(&generated)), &["config.json", word]);
    }
}
