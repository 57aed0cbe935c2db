//! Tensors that can be read in more than one way: GPTQ's zero points, and layouts without a config.

use crate::*;
use moe_kernels::testing::files;
use moe_kernels::testing::sample::Owned;
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// A folder with one projection, named `p`.
fn folder(config: Value, tensors: Vec<(&str, Owned)>) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let named = tensors
        .into_iter()
        .map(|(suffix, it)| (format!("p.{suffix}"), it));
    let bytes = files::safetensors(&BTreeMap::from_iter(named));
    std::fs::write(folder.path().join("model.safetensors"), bytes).unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

fn projection(folder: &TempDir) -> Result<Projection<'static>> {
    Checkpoint::open(folder.path())?.projection("p")
}

/// The first weight of each output.
fn first_column(projection: Projection, [outputs, inputs]: [usize; 2]) -> Result<Vec<f32>> {
    let config = LinearConfig::new(inputs, outputs).options(Options::new().isa(Isa::Portable));
    let linear = config.check(&AnyFormat::new(), projection)?.load()?;
    let token = Vec::from_iter((0..inputs).map(|at| f32::from(at == 0)));
    let mut output = vec![0f32; outputs];
    linear.forward(&mut Workspace::new(), &token, &mut output)?;
    Ok(output)
}

fn ones(shape: [usize; 2]) -> Owned {
    Owned::floats(Dtype::F32, &shape, &mut vec![1.0; shape[0] * shape[1]])
}

/// 16 outputs of 32 inputs, whose codes are 0 and whose scales are 1. So a weight is minus its zero
/// point.
fn gptq(settings: Value, words: [u32; 2]) -> TempDir {
    let mut config = json!({"quant_method": "gptq", "bits": 4, "group_size": 32});
    config
        .as_object_mut()
        .unwrap()
        .extend(settings.as_object().unwrap().clone());
    let tensors = vec![
        ("qweight", Owned::packed(Dtype::I32, 32, [4, 16], |_, _| 0)),
        (
            "qzeros",
            Owned::packed(Dtype::I32, 32, [1, 2], |_, at| words[at]),
        ),
        ("scales", ones([1, 16])),
    ];
    folder(json!({"quantization_config": config}), tensors)
}

fn zero_points(settings: Value, words: [u32; 2]) -> Result<Vec<i32>> {
    let weights = first_column(projection(&gptq(settings, words))?, [16, 32])?;
    Ok(weights.iter().map(|&weight| -weight as i32).collect())
}

const SEVENS: u32 = 0x7777_7777;
const EIGHTS: u32 = 0x8888_8888;

#[test]
fn symmetric_gptq_is_centred_on_8_whether_it_stores_7_or_8() {
    for format in ["gptq", "gptq_v2"] {
        let settings = json!({"sym": true, "checkpoint_format": format});
        for words in [[SEVENS; 2], [EIGHTS; 2], [SEVENS, EIGHTS]] {
            assert_eq!(zero_points(settings.clone(), words).unwrap(), [8; 16]);
        }
        assert_refused(
            zero_points(settings, [SEVENS, 0x7777_7377]),
            &["p.qzeros", "`sym`", "[3, 7]"],
        );
    }
    assert_eq!(
        zero_points(json!({"sym": false}), [EIGHTS; 2]).unwrap(),
        [9; 16]
    );
    assert_eq!(zero_points(json!({}), [SEVENS; 2]).unwrap(), [8; 16]);
    assert_refused(zero_points(json!({}), [EIGHTS; 2]), &["p.qzeros", "`sym`"]);
    // A rule may make this module asymmetric.
    let mixed = json!({"sym": true, "dynamic": {"+:p": {"sym": false}}});
    assert_eq!(
        zero_points(mixed, [SEVENS, 0x7777_7778]).unwrap()[7..10],
        [8, 9, 8]
    );
}

#[test]
fn a_zero_of_gptq_v1_borrows_within_its_word() {
    let words = [0x7777_776f, 0x0000_0020u32.wrapping_sub(0x1111_1111)];
    let expected = [0, 8, 8, 8, 8, 8, 8, 8, 0, 2, 0, 0, 0, 0, 0, 0];
    assert_eq!(zero_points(json!({"sym": false}), words).unwrap(), expected);
}

#[test]
fn borrows_are_right_where_rows_are_reordered_and_cut_into_parts() {
    // Down's `g_idx` scatters the rows of gate and up, and with them the nibbles of a word.
    let mut draw = testing::sample::Draw::new(1);
    draw.every_code = true;
    let mut fixture = Fixture::new("gptq-group-16-desc-act", [1, 1, 64, 96]);
    let make = variant("gptq-group-16-desc-act").make;
    fixture.samples.experts[0] = [[96, 64], [96, 64], [64, 96]].map(|shape| make(&mut draw, shape));
    assert_accurate(
        fixture
            .run(&fixture.load(Options::new().parts(3)), &[0; 3])
            .1,
        "every code",
    );
}

/// Each folder holds a tiny model, and what format version 1 made of it under the wrong rule.
#[test]
fn a_cache_that_was_packed_under_a_wrong_rule_is_packed_again() {
    for name in ["cache-v1-gptq-sym-8", "cache-v1-gptq-wraps"] {
        let [first, second] = cache::loads_from_version_1(name);
        assert!(
            first.starts_with("cache migrated") && second.starts_with("cache hit"),
            "{first}"
        );
    }
}

#[test]
fn nibbles_that_no_config_explains_are_refused_unless_the_caller_does() {
    let nibbles = |suffix| {
        let codes = Owned::packed(Dtype::I8, 4, [2, 32], |_, _| 9);
        vec![(suffix, codes), ("weight_scale_inv", ones([2, 1]))]
    };
    let read =
        |config, suffix| first_column(projection(&folder(config, nibbles(suffix)))?, [2, 32]);
    let fp8 = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    for config in [json!({}), json!({"quantization_config": fp8})] {
        assert_refused(
            read(config, "weight"),
            &["p.weight", "quantization_config", "offset by 8, signed"],
        );
    }
    let fp4 = json!({"quantization_config": fp8, "expert_dtype": "fp4"});
    assert_eq!(read(fp4, "weight").unwrap(), [-0.5; 2]);
    assert_eq!(read(json!({}), "weight_packed").unwrap(), [1.0; 2]);

    let folder = folder(json!({}), nibbles("weight"));
    let unexplained = projection(&folder).unwrap();
    assert_refused(
        LinearConfig::new(32, 2).check(&moe_k2::K2, unexplained.clone()),
        &["layout"],
    );
    assert_eq!(
        first_column(unexplained.packing(Packing::Plain), [2, 32]).unwrap(),
        [1.0; 2]
    );
}

#[test]
fn scales_that_fit_two_group_sizes_are_refused_unless_one_is_stated() {
    let with_inputs = |inputs: usize| {
        let codes = Owned::packed(Dtype::I8, 8, [1, inputs], |_, _| 3);
        folder(
            json!({}),
            vec![("weight", codes), ("weight_scale", ones([1, 2]))],
        )
    };
    // Two groups in 96 inputs may be of 48, or of 64 and then 32.
    let (ragged, even) = (with_inputs(96), with_inputs(128));
    assert_refused(
        first_column(projection(&ragged).unwrap(), [1, 96]),
        &["group size", "2 groups in 96"],
    );
    assert_eq!(
        first_column(projection(&ragged).unwrap().group_size(64), [1, 96]).unwrap(),
        [3.0]
    );
    assert_eq!(
        first_column(projection(&even).unwrap(), [1, 128]).unwrap(),
        [3.0]
    );
}

#[test]
fn tensors_under_another_formats_config_are_refused_or_read_right() {
    let small = |variant| Generated::new("qwen3_moe", variant, [2, 2, 128, 128]);
    let all = testing::variants();
    let configs = Vec::from_iter(all.iter().map(|&it| (it.name, small(it).config)));
    for &variant in &all {
        let generated = small(variant);
        let folder = saved(&generated);
        for (other, config) in &configs {
            // Nibbles under `weight` may be signed or offset by 8, and only the config can tell.
            if (variant.name, *other) == ("w4afp8", "k2-bytes") {
                continue;
            }
            std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
            match load(&folder) {
                Ok(layer) => assert_accurate(errors(&generated, &layer), (variant.name, other)),
                Err(why) => assert_ne!(variant.name, *other, "{why}"),
            }
        }
    }
}

#[test]
fn packed_int4_is_not_taken_for_fp4_under_a_config_for_fp8() {
    let config = json!({"quantization_config": {"quant_method": "fp8"}});
    for dtype in [Dtype::I32, Dtype::U8] {
        let codes = Owned::packed(dtype, 4, [2, 32], |_, _| 9);
        let tensors = vec![("weight_packed", codes), ("weight_scale", ones([2, 1]))];
        let folder = folder(config.clone(), tensors);
        assert_refused(
            first_column(projection(&folder).unwrap(), [2, 32]),
            &["p.weight_packed", "quantization_config", "int4", "floats"],
        );
    }
}

#[test]
fn packed_int4_is_not_taken_for_signed_under_a_config_for_w4afp8() {
    let config = json!({"quantization_config": {"quant_method": "w4afp8"}});
    for dtype in [Dtype::I32, Dtype::U8] {
        let codes = Owned::packed(dtype, 4, [2, 128], |_, _| 9);
        let tensors = vec![("weight_packed", codes), ("weight_scale", ones([2, 1]))];
        let folder = folder(config.clone(), tensors);
        assert_refused(
            projection(&folder),
            &["p.weight_packed", "signed", "W4AFP8"],
        );
    }
}
