//! A reader uses all of a layer, or says what it has not understood.

use crate::*;
use moe_kernels::testing::gguf::{GgufFile, Stored, Value};
use moe_kernels::testing::sample::Owned;
use serde_json::json;

fn floats(shape: &[usize], value: f32) -> Owned {
    Owned {
        dtype: Dtype::F32,
        shape: shape.to_vec(),
        bytes: value.to_le_bytes().repeat(shape.iter().product()),
    }
}

/// Loads a model with one more tensor beside its router.
fn with_tensor(family: &str, name: &str, value: f32) -> Result<Layer> {
    let mut generated = Generated::small(family, "bf16");
    let block = if family == "mixtral" {
        "block_sparse_moe"
    } else {
        "mlp"
    };
    let name = format!("model.layers.1.{block}.{name}");
    assert!(
        generated
            .tensors
            .insert(name, floats(&[8], value))
            .is_none()
    );
    load(&saved(&generated))
}

#[test]
fn any_tensor_of_the_block_that_has_no_use_is_refused_unless_it_is_a_bias_of_zeros() {
    for (family, name) in [
        ("mixtral", "gate.bias"),
        ("qwen3_moe", "gate.e_score_correction_bias"),
        ("qwen3_moe", "experts.e_score_correction_bias"),
        ("qwen3_moe", "expert_bias"),
        ("qwen2_moe", "shared_expert_gate.bias"),
        ("deepseek_v3", "gate.bias"),
    ] {
        assert_refused(with_tensor(family, name, 0.5), &[name, "not understood"]);
        let errors = errors(
            &Generated::small(family, "bf16"),
            &with_tensor(family, name, 0.0).unwrap(),
        );
        assert_accurate(errors, name);
    }
    for name in [
        "gate.temperature",
        "output_gain",
        "shared_expert_gate.weight",
        "gate.lora_A.weight",
    ] {
        assert_refused(
            with_tensor("qwen3_moe", name, 0.0),
            &[name, "not understood"],
        );
    }
}

fn gguf() -> GgufFile {
    GgufFile::of(&Generated::small("qwen3_moe", "f32"), GgmlType::F32)
}

fn with_vector(mut file: GgufFile, name: &str, values: Owned) -> GgufFile {
    file.tensors
        .insert(format!("blk.1.{name}"), Stored::new(values, GgmlType::F32));
    file
}

fn with_model<T>(file: &GgufFile, read: impl Fn(&Model) -> Result<T>) -> Result<T> {
    let folder = tempfile::tempdir().unwrap();
    file.save(&folder.path().join("tiny.gguf"));
    read(&Model::open(folder.path())?)
}

fn layer_of(file: &GgufFile) -> Result<Layer> {
    with_model(file, |model| model.layer(1).load())
}

#[test]
fn a_selection_bias_in_gguf_is_read_with_or_without_its_suffix() {
    let mut bias = floats(&[8], 0.0);
    bias.bytes[..4].copy_from_slice(&9f32.to_le_bytes());
    let output_of = |file: &GgufFile| output(&layer_of(file).unwrap());
    let [usual, bare] =
        ["exp_probs_b.bias", "exp_probs_b"].map(|name| with_vector(gguf(), name, bias.clone()));
    assert!(output_of(&bare) == output_of(&usual) && output_of(&bare) != output_of(&gguf()));
    assert_refused(
        layer_of(&with_vector(usual, "exp_probs_b", bias)),
        &["exp_probs_b", "not understood"],
    );
}

#[test]
fn other_tensors_and_keys_of_gguf_that_change_the_result_are_refused() {
    for name in [
        "ffn_gate_inp.scale",
        "ffn_gate_tid2eid.weight",
        "ffn_latent_up.weight",
        "ffn_up_chexps.weight",
    ] {
        assert_refused(
            layer_of(&with_vector(gguf(), name, floats(&[8], 1.0))),
            &[name, "not understood"],
        );
    }
    layer_of(&with_vector(gguf(), "ffn_norm.weight", floats(&[96], 1.0))).unwrap();
    let rotated = gguf().with("prism.hadamard.version", Value::u32(1));
    assert_refused(layer_of(&rotated), &["prism.hadamard.version", "Hadamard"]);
}

#[test]
fn deepseek_v4_keeps_its_last_layer_unless_that_is_one_for_prediction() {
    let mut file = gguf();
    let renamed = |(key, value): (String, Value)| (key.replace("qwen3moe", "deepseek4"), value);
    file.keys = file.keys.into_iter().map(renamed).collect();
    let of_layer_0 = |(name, tensor): (String, Stored)| (name.replace("blk.1", "blk.0"), tensor);
    file.tensors
        .extend(file.tensors.clone().into_iter().map(of_layer_0));
    let file = file.with("general.architecture", Value::text("deepseek4"));
    let file = file.with("deepseek4.nextn_predict_layers", Value::u32(1));
    let layers = |file: &GgufFile| {
        with_model(file, |model| Ok((model.moe_layers(), model.mtp_layers()))).unwrap()
    };
    assert_eq!(layers(&file), (vec![0, 1], vec![]));
    let file = with_vector(file, "nextn.eh_proj.weight", floats(&[8], 1.0));
    assert_eq!(layers(&file), (vec![0], vec![1]));
}

#[test]
fn a_setting_that_changes_the_arithmetic_is_refused_even_beside_floats() {
    let online = json!({"config_groups": {"r4": {"apply": [{"location": "input"}]}}});
    let folded = json!({"config_groups": {"r1": {"apply": [{"location": "weight_input"}]}}});
    let with = |key: &str, value| {
        let mut generated = Generated::small("mixtral", "bf16");
        generated.config["quantization_config"] =
            json!({"quant_method": "compressed-tensors", key: value});
        load(&saved(&generated))
    };
    for (key, value) in [
        ("transform_config", online),
        ("rotation_config", json!({"block_size": 32})),
        ("algo_config", json!([{"r4": true}])),
        ("sparsity_config", json!({"format": "sparse-24-bitmask"})),
    ] {
        assert_refused(with(key, value), &[key, "not supported"]);
    }
    with("transform_config", folded).unwrap();
}

/// Checks a dense layer of 32 by 64, whose 4-bit codes are in a tensor with this suffix and type.
fn check_codes(
    backend: &dyn Backend,
    kind: &str,
    codes: (&str, Dtype),
    scales: &str,
) -> Result<()> {
    let weights = json!({"num_bits": 4, "type": kind, "symmetric": true, "strategy": "group", "group_size": 32});
    let format = if kind == "int" {
        "pack-quantized"
    } else {
        "mxfp4-pack-quantized"
    };
    let config = json!({"quant_method": "compressed-tensors", "format": format, "config_groups": {"a": {"weights": weights}}});
    let mut generated = Generated::small("mixtral", "bf16");
    generated.config = json!({"quantization_config": config});
    generated.tensors = [
        (
            format!("p.{}", codes.0),
            Owned::packed(codes.1, 4, [32, 64], |row, column| {
                (row + column) as u32 % 16
            }),
        ),
        (format!("p.{scales}"), floats(&[32, 2], 0.5)),
    ]
    .into();
    let folder = saved(&generated);
    let weight = Checkpoint::open(folder.path())?.projection("p")?;
    LinearConfig::new(64, 32).check(backend, weight).map(drop)
}

#[test]
fn a_backend_alone_refuses_a_config_that_states_the_other_kind_of_code() {
    let [words, bytes] = [Dtype::I32, Dtype::U8].map(|dtype| ("weight_packed", dtype));
    check_codes(&moe_k2::K2, "int", words, "weight_scale").unwrap();
    assert_refused(
        check_codes(&moe_mxfp4::Mxfp4, "int", words, "weight_scale"),
        &["p.weight_packed"],
    );
    assert_refused(
        check_codes(&moe_k2::K2, "float", bytes, "weight_scale"),
        &["codes are floats"],
    );
}

#[test]
fn w4afp8s_tensors_are_refused_under_a_config_of_compressed_tensors() {
    let outcome = check_codes(
        &AnyFormat::new(),
        "int",
        ("weight", Dtype::I8),
        "weight_scale_inv",
    );
    assert_refused(outcome, &["p.weight", "w4afp8"]);
}
