//! Sizes from a config or a header alone, against what loading takes.

use crate::*;
use moe_kernels::checkpoint::Outline;
use moe_kernels::testing::gguf::{GgufFile, Value};
use std::fs;

const SHAPE: [usize; 4] = [8, 2, 384, 256];

#[test]
fn a_config_alone_gives_the_bytes_that_loading_takes_in_every_format() {
    for variant in testing::variants() {
        let mut generated = Generated::new("deepseek_v3", variant, SHAPE);
        // Released configs say these, and the samples' leave them to the tensors.
        match variant.name {
            "f32" => generated.config["torch_dtype"] = "float32".into(),
            "f16" => generated.config["dtype"] = "float16".into(),
            "mxfp4-deepseek" => generated.config["expert_dtype"] = "fp4".into(),
            _ => {}
        }
        let folder = saved(&generated);
        let model = Model::open(folder.path()).unwrap();
        let backends = [None, Some(Quantize::Int8), Some(Quantize::Int4)]
            .map(|it| AnyFormat::new().quantize(it));
        let sizes = |checked: Checked| {
            (
                checked.formats(),
                checked.weight_bytes(),
                checked.scratch_bytes(512),
            )
        };
        let real = backends.map(|it| model.layer(1).backend(it).check_experts().map(sizes).ok());
        let loaded = model.layer(1).check_experts().unwrap().load().unwrap();
        assert_eq!(real[0].as_ref().unwrap().1, loaded.weight_bytes());

        fs::remove_file(folder.path().join("model.safetensors")).unwrap();
        let outline = Outline::open(folder.path()).unwrap();
        assert!(!outline.has_headers());
        let found = backends.map(|it| outline.experts(1, &it, Options::new()).map(sizes).ok());
        match variant.name {
            // No config tells of these scales in F32, or of these in bytes.
            "k2-bytes" | "fp8-block-e8m0" => {
                let [found, real] = [found, real].map(|sizes| sizes[0].as_ref().unwrap().1 as f64);
                assert!((found / real - 1.0).abs() < 0.03, "{}", variant.name);
            }
            "fp8-block-odd" => assert_eq!(found[0].as_ref().unwrap().0, ["fp8"]),
            // The order of activations takes a little scratch.
            _ => {
                let without_scratch = |it: Option<(_, _, _)>| it.map(|it| (it.0, it.1));
                assert_eq!(
                    found.map(without_scratch),
                    real.map(without_scratch),
                    "{}",
                    variant.name
                );
            }
        }
    }
}

#[test]
fn the_rest_is_every_tensor_but_those_of_the_routed_experts() {
    for family in testing::FAMILIES {
        let generated = Generated::small(family, "bf16");
        let folder = saved(&generated);
        let mut config = generated.config.clone();
        // Only layer 1 has tensors.
        let scope = if config["text_config"].is_null() {
            &mut config
        } else {
            &mut config["text_config"]
        };
        scope["mlp_layer_types"] = serde_json::json!(["dense", "moe"]);
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let outline = Outline::open(folder.path()).unwrap();
        assert!(outline.has_headers(), "{family}");
        let all: usize = generated.tensors.values().map(|it| it.bytes.len()).sum();
        // BF16 weights, and gpt-oss's biases.
        let biases = generated
            .tensors
            .iter()
            .filter(|it| it.0.ends_with("_proj_bias"));
        let of_experts = 2 * 8 * 3 * 96 * 64 + biases.map(|it| it.1.bytes.len()).sum::<usize>();
        assert_eq!(
            outline.rest_bytes().unwrap() as usize,
            all - of_experts,
            "{family}"
        );
    }
}

#[test]
fn a_gguf_header_alone_gives_the_sizes_of_the_whole_file() {
    let generated = Generated::new("qwen3_moe", variant("iq4_nl"), SHAPE);
    let mut file = GgufFile::of(&generated, GgmlType::IQ4_NL);
    let mut scales = file.tensors["blk.1.ffn_gate_inp.weight"].clone();
    (scales.type_id, scales.shape, scales.bytes) = (0, vec![8], 1f32.to_le_bytes().repeat(8));
    file.tensors
        .insert("blk.1.ffn_up_exps.scale".into(), scales);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    file.save(&path);
    let loaded = Model::open(&path).unwrap().layer(1).load().unwrap();

    fs::write(&path, file.header()).unwrap();
    assert_refused(Model::open(&path), &["truncated"]);
    let outline = Outline::open(&path).unwrap();
    let experts = outline
        .experts(1, &AnyFormat::new(), Options::new())
        .unwrap();
    assert_eq!(experts.weight_bytes(), loaded.weight_bytes());
    let router = file.tensors["blk.1.ffn_gate_inp.weight"].bytes.len();
    assert_eq!(outline.rest_bytes().unwrap() as usize, router);

    fs::write(&path, &file.header()[..60]).unwrap();
    assert_refused(Outline::open(&path), &["model.gguf", "truncated"]);
    file.tensors.retain(|name, _| !name.contains("_exps"));
    file.with("general.architecture", Value::text("gemma3"))
        .save(&path);
    assert_refused(Outline::open(&path), &["model.gguf", "dense", "gemma3"]);
}

#[test]
fn experts_that_modelopt_has_turned_into_nvfp4_are_so_whatever_the_release_said() {
    let layers =
        serde_json::json!({"layers.1.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16}});
    for (key, value, format) in [
        ("fmt", "e4m3".into(), "mxfp4"),
        ("moe_quant_algo", "NVFP4".into(), "nvfp4"),
        ("quantized_layers", layers, "nvfp4"),
    ] {
        let mut generated = Generated::small("deepseek_v3", "bf16");
        generated.config["expert_dtype"] = "fp4".into();
        generated.config["quantization_config"] =
            serde_json::json!({"quant_method": "fp8", key: value});
        let folder = saved(&generated);
        fs::remove_file(folder.path().join("model.safetensors")).unwrap();
        let outline = Outline::open(folder.path()).unwrap();
        let checked = outline
            .experts(1, &AnyFormat::new(), Options::new())
            .unwrap();
        assert_eq!(checked.formats(), [format], "{key}");
    }
}
