//! Valid checkpoints, usual and unusual.

use crate::*;
use moe_kernels::testing::sample::Owned;
use moe_kernels::testing::{FAMILIES, files, variants};
use serde_json::{Value, json};
use std::fs;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

#[test]
fn every_family_in_every_format() {
    for (family, variant) in FAMILIES.iter().flat_map(|family| {
        variants()
            .into_iter()
            .map(move |variant| (*family, variant))
    }) {
        if family != "gpt_oss" || variant.config == "null" || variant.name == "mxfp4-compressed" {
            let generated = Generated::small(family, variant.name);
            let layer = load(&saved(&generated))
                .unwrap_or_else(|error| panic!("{family} {}: {error}", variant.name));
            assert_accurate(errors(&generated, &layer), (family, variant.name));
        }
    }
}

#[test]
fn long_batches_and_a_single_expert() {
    let generated = Generated::new("qwen2_moe", variant("f32"), [1, 1, 1100, 32]);
    assert_accurate(
        errors(&generated, &load(&saved(&generated)).unwrap()),
        "one expert",
    );
    let generated = Generated::new("qwen2_moe", variant("f32"), [1000, 2, 16, 8]);
    let layer = load(&saved(&generated)).unwrap();
    let hidden = Rng(1).normals(5000 * 16);
    let (mut output, mut workspace) = (vec![0f32; hidden.len()], Workspace::new());
    layer.forward(&mut workspace, &hidden, &mut output).unwrap();
    assert_accurate(
        Errors::of(
            &output[4900 * 16..],
            &generated.oracle.forward(&hidden[4900 * 16..]),
            16,
        ),
        "the second chunk",
    );
    let folder = saved(&generated);
    assert_eq!(
        Model::open(folder.path())
            .unwrap()
            .layer(1)
            .check()
            .unwrap()
            .scratch_bytes(5000),
        workspace.bytes()
    );
}

#[test]
fn hash_layers_need_valid_token_ids() {
    let layer = load(&saved(&Generated::small("deepseek_v4_hash", "bf16"))).unwrap();
    let (hidden, workspace) = ([0f32; 96], &mut Workspace::new());
    assert_refused(
        layer.forward(workspace, &hidden, &mut [0f32; 96]),
        &["input_ids", "none"],
    );
    assert_refused(
        layer.forward_batch(
            workspace,
            LayerBatch::new(&hidden).input_ids(&[64]),
            &mut [0f32; 96],
        ),
        &["input_ids", "0 to 63", "64"],
    );
}

#[test]
fn formats_mix_within_a_layer() {
    let mut generated = Generated::small("kimi_k25", "k2");
    let floats = Generated::small("kimi_k25", "bf16");
    let other =
        |name: &String| name.contains("shared_experts") || name.contains("experts.2.up_proj");
    generated.tensors.retain(|name, _| !other(name));
    generated
        .tensors
        .extend(floats.tensors.into_iter().filter(|(name, _)| other(name)));
    (generated.oracle.shared, generated.oracle.experts[2][1]) =
        (floats.oracle.shared, floats.oracle.experts[2][1].clone());
    assert_accurate(
        errors(&generated, &load(&saved(&generated)).unwrap()),
        "int4 with bf16",
    );
}

#[test]
fn a_subset_loads_without_the_rest_and_the_shares_add_up() {
    let generated = Generated::new("deepseek_v3", variant("bf16"), [16, 4, 64, 32]);
    // Where kernels round, a token may take a second pass in a share but not in the whole.
    let exact = Options::new().isa(Isa::Portable);
    let folder = saved(&generated);
    let model = Model::open(folder.path()).unwrap();
    let whole = output(&model.layer(1).options(exact.clone()).load().unwrap());
    let mut sum = vec![0.0; 640];
    for rank in 0..4 {
        let map = Vec::from_iter((0..16).map(|expert| (expert / 4 == rank).then_some(expert)));
        let mut own = generated.clone();
        own.tensors.retain(|name, _| {
            (0..16)
                .all(|expert| expert / 4 == rank || !name.contains(&format!(".experts.{expert}.")))
        });
        let folder = saved(&own);
        let model = Model::open(folder.path()).unwrap();
        let layer = if rank == 0 {
            model.layer(1)
        } else {
            model.layer(1).without_shared()
        }
        .expert_map(&map)
        .options(exact.clone())
        .load()
        .unwrap();
        sum.iter_mut()
            .zip(output(&layer))
            .for_each(|(sum, value)| *sum += f64::from(value));
        assert_refused(
            model.layer(1).load(),
            &[&format!(
                "experts.{}.gate_proj.weight is missing",
                if rank == 0 { 4 } else { 0 }
            )],
        );
    }
    assert!(Errors::of(&whole, &sum, 64).worst < 1e-6);
}

#[test]
fn equivalent_tensors_and_configs_give_the_same_bits() {
    fn retype(generated: &mut Generated, suffix: &str, change: impl Fn(&mut Owned)) {
        generated
            .tensors
            .iter_mut()
            .filter(|(name, _)| name.ends_with(suffix))
            .for_each(|(_, tensor)| change(tensor));
    }
    fn widen(tensor: &mut Owned) {
        *tensor = Owned::floats(
            Dtype::F32,
            &tensor.shape,
            &mut tensor.view().to_f32().unwrap(),
        );
    }
    fn rename(generated: &mut Generated, from: &str, to: &str) {
        generated.tensors = std::mem::take(&mut generated.tensors)
            .into_iter()
            .map(|(name, tensor)| (name.replace(from, to), tensor))
            .collect();
    }
    type Change = fn(&mut Generated);
    let changes: [(&str, Change); 15] = [
        ("fp8-block-odd", |it| {
            // As ModelOpt stores them.
            retype(it, "scale_inv", |tensor| {
                tensor.shape = vec![tensor.shape[0], 1, tensor.shape[1], 1]
            })
        }),
        ("nvfp4", |it| {
            retype(it, "scale_2", |tensor| tensor.shape = vec![1]);
            it.config["quantization_config"].take();
        }),
        ("k2", |it| {
            retype(it, "packed", |tensor| {
                (tensor.dtype, tensor.shape[1]) = (Dtype::U8, 4 * tensor.shape[1])
            })
        }),
        ("k2", |it| {
            retype(it, "packed", |tensor| tensor.dtype = Dtype::U32)
        }),
        ("k2", |it| retype(it, "weight_scale", widen)),
        ("k2", |it| retype(it, "gate.weight", widen)),
        ("k2", |it| {
            retype(it, "correction_bias", |tensor| tensor.shape.insert(0, 1))
        }),
        ("fp8-channel", |it| {
            retype(it, "scale_inv", |tensor| tensor.shape.truncate(1))
        }),
        ("fp8-tensor", |it| {
            retype(it, "weight_scale", |tensor| tensor.shape.clear())
        }),
        ("fp8", |it| {
            retype(it, "proj.weight", |tensor| tensor.dtype = Dtype::U8)
        }),
        ("fp8", |it| rename(it, "weight_scale_inv", "weight_scale")),
        ("gptq-v1-row", |it| {
            it.tensors.retain(|name, _| !name.ends_with("g_idx"))
        }),
        ("bf16", |it| {
            rename(it, "model.layers", "wrapper.llm.layers")
        }),
        ("bf16", |it| {
            it.tensors.extend(
                it.tensors
                    .clone()
                    .into_iter()
                    .map(|(name, tensor)| (name.replace("model.", "mtp."), tensor)),
            )
        }),
        ("bf16", |it| {
            for (key, value) in [
                ("hidden_size", json!(96.0)),
                ("hidden_act", json!("SiLU")),
                ("moe_layer_freq", Value::Null),
                ("new_key", json!([1])),
            ] {
                it.config[key] = value;
            }
        }),
    ];
    for (index, (format, change)) in changes.into_iter().enumerate() {
        let mut generated = Generated::small("deepseek_v3", format);
        let clean = output(&load(&saved(&generated)).unwrap());
        change(&mut generated);
        assert_eq!(
            output(&load(&saved(&generated)).unwrap()),
            clean,
            "change {index}"
        );
    }
}

/// Saves each tensor in one of three shards, with an index.
pub fn sharded(generated: &Generated) -> TempDir {
    let folder = saved(generated);
    let file = |at: usize| format!("model-{}.safetensors", at % 3);
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    (0..3).for_each(|at| {
        fs::write(
            folder.path().join(file(at)),
            files::safetensors(generated.tensors.iter().skip(at).step_by(3)),
        )
        .unwrap()
    });
    let mut map: serde_json::Map<_, _> = generated
        .tensors
        .keys()
        .enumerate()
        .map(|(at, name)| (name.clone(), file(at).into()))
        .collect();
    map.insert(
        "lm_head.weight".into(),
        "never-downloaded.safetensors".into(),
    );
    fs::write(
        folder.path().join("model.safetensors.index.json"),
        json!({"metadata": null, "weight_map": map}).to_string(),
    )
    .unwrap();
    folder
}

/// Rewrites a file's header, and leaves `gap` bytes before its data.
pub fn edit_header(path: &Path, gap: u64, edit: impl FnOnce(&mut Value)) {
    let bytes = fs::read(path).unwrap();
    let end = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let mut header: Value = serde_json::from_slice(&bytes[8..end]).unwrap();
    for offset in header
        .as_object_mut()
        .unwrap()
        .values_mut()
        .flat_map(|entry| entry["data_offsets"].as_array_mut().unwrap())
    {
        *offset = json!(offset.as_u64().unwrap() + gap);
    }
    edit(&mut header);
    let (header, mut file) = (header.to_string(), fs::File::create(path).unwrap());
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())
        .unwrap();
    file.seek(SeekFrom::Current(gap as i64))
        .and_then(|_| file.write_all(&bytes[end..]))
        .unwrap();
}

#[test]
fn unusual_files_give_the_same_bits() {
    let generated = Generated::small("deepseek_v3", "k2");
    let clean = output(&load(&saved(&generated)).unwrap());
    let changes: [fn(&Path); 7] = [
        |_| {},
        |folder| {
            let text = fs::read_to_string(folder.join("config.json")).unwrap();
            let unknown = r#"{"limits": [-Infinity,Infinity, NaN], "\" NaN \\": "NaN","#;
            fs::write(folder.join("config.json"), text.replacen('{', unknown, 1)).unwrap()
        },
        |folder| fs::remove_file(folder.join("model.safetensors.index.json")).unwrap(),
        |folder| {
            fs::rename(folder.join("model-1.safetensors"), folder.join("blob")).unwrap();
            std::os::unix::fs::symlink("blob", folder.join("model-1.safetensors")).unwrap();
        },
        |folder| {
            edit_header(
                &folder.join("model-0.safetensors"),
                (5 << 30) + 1,
                |header| {
                    header["__metadata__"] = json!({"shape": "any"});
                    header["unrelated"] =
                        json!({"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]});
                },
            )
        },
        |folder| {
            fs::write(
                folder.join("config.json"),
                format!(
                    "\u{feff}{}\r\n",
                    fs::read_to_string(folder.join("config.json")).unwrap()
                ),
            )
            .unwrap()
        },
        |folder| {
            let text = format!(
                "\u{feff}{}",
                fs::read_to_string(folder.join("model.safetensors.index.json")).unwrap()
            );
            fs::write(folder.join("model.safetensors.index.json"), text).unwrap()
        },
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let folder = sharded(&generated);
        change(folder.path());
        assert_eq!(output(&load(&folder).unwrap()), clean, "change {index}");
    }
}

#[test]
fn json_in_another_encoding_is_refused_by_name() {
    let folder = saved(&Generated::small("qwen3_moe", "bf16"));
    let path = folder.path().join("config.json");
    let text = format!("\u{feff}{}", fs::read_to_string(&path).unwrap());
    fs::write(
        &path,
        Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes)),
    )
    .unwrap();
    assert_refused(Model::open(folder.path()), &["config.json", "UTF-8"]);
}

#[test]
fn one_backend_reads_a_checkpoint_alone() {
    let generated = Generated::small("qwen3_moe", "awq");
    let folder = saved(&generated);
    let model = checkpoint::Description::open(folder.path()).unwrap();
    let module = model.module(1).unwrap();
    let (plan, weights) = (module.config().plan().unwrap(), module.routed().unwrap());
    assert_eq!(
        plan.check(&moe_awq::Awq, &weights).unwrap().formats(),
        ["awq"]
    );
    assert_refused(
        plan.check(&moe_k2::K2, &weights),
        &["qweight: zero points", "expected none", "found asymmetric"],
    );
    assert_refused(
        plan.check(&moe_fp8::Fp8, &weights),
        &["qweight", "expected F8_E4M3", "found I32"],
    );
}
