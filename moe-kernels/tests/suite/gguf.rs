//! GGUF: its types in memory, and its files. Python's tests compare both with the `gguf` package.

use crate::*;
use moe_kernels::checkpoint::choose_gguf;
use moe_kernels::testing::conformance::Coverage;
use moe_kernels::testing::gguf::{GgufFile, Stored, Value};
use moe_kernels::testing::sample::Draw;
use moe_kernels::testing::{ggml_subjects, ggml_weights};
use std::fs;
use std::path::Path;

const UP: &str = "blk.1.ffn_up_exps.weight";

fn model() -> (Generated, GgufFile) {
    let generated = Generated::small("qwen3_moe", "q5_0");
    let file = GgufFile::of(&generated, GgmlType::Q5_0);
    (generated, file)
}

fn open(path: &Path) -> Result<Layer> {
    Model::open(path)?.layer(1).load()
}

fn from_bytes(bytes: &[u8]) -> Result<Layer> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tiny.gguf");
    fs::write(&path, bytes).unwrap();
    open(&path)
}

#[test]
fn every_kernel_in_full() {
    every_cpu::conform(
        ggml_subjects(),
        Coverage::Full,
        every_cpu::WITHOUT_GGML_KERNELS,
    );
}

#[test]
fn every_type_keeps_the_files_width() {
    for subject in &ggml_subjects()[..2] {
        for variant in subject.variants {
            // Granite 1B has the shortest rows of any released model, so its gains count the most.
            let bytes = |inputs| {
                let sample = (variant.make)(&mut Draw::new(1), [32, inputs]);
                let checked =
                    LinearConfig::new(inputs, 32).check(subject.backend, sample.projection());
                [
                    checked.unwrap().weight_bytes(),
                    sample.tensors[0].1.bytes.len(),
                ]
            };
            let [reader, down] = [1024, 512].map(bytes);
            let [packed, stored] = [0, 1].map(|it| (reader[it] + down[it]) as f64);
            assert!(
                packed <= 1.06 * stored,
                "{}: {}",
                variant.name,
                packed / stored
            );
        }
    }
}

#[test]
fn each_projection_may_have_its_own_type_in_any_parts_and_from_the_cache() {
    let [hidden, width] = [256, 768];
    let mut draw = Draw::new(1);
    let types = [
        ["q4_k", "iq3_s", "q6_k"],
        ["iq1_m", "q5_1", "iq2_xs"],
        ["bf16", "q8_0", "q2_k"],
    ];
    let shapes = [[width, hidden], [width, hidden], [hidden, width]];
    let expert =
        |names: [&str; 3]| [0, 1, 2].map(|at| (variant(names[at]).make)(&mut draw, shapes[at]));
    let experts = types.map(expert).into();
    let fixture = Fixture {
        samples: SampleExperts { experts, hidden },
        config: Config::new(3, 2, hidden, width),
        activation: Activation::Silu,
    };
    // The experts get 20, 14 and 6 tokens, which is past every switch and before some.
    let ids = Vec::from_iter((0..20).flat_map(|token| [0, 1 + i32::from(token < 6)]));
    let cache = tempfile::tempdir().unwrap();
    for (precision, parts) in [
        (Precision::Accurate, 1),
        (Precision::Fast, 3),
        (Precision::Accurate, 2),
    ] {
        let options = Options::new()
            .precision(precision)
            .parts(parts)
            .cache(cache.path());
        let plan = fixture.config.clone().options(options).plan().unwrap();
        for widen in [false, true] {
            let backend = AnyFormat::new().widen_codebooks(widen);
            let weights = fixture.samples.weights(Activation::Silu);
            let [packed, cached] =
                [(); 2].map(|()| plan.check(&backend, &weights).unwrap().load().unwrap());
            let is_hit = |experts: &Experts| {
                experts
                    .cache_notes()
                    .iter()
                    .all(|it| it.starts_with("cache hit"))
            };
            assert!(!is_hit(&packed) && is_hit(&cached));
            let (output, errors) = fixture.run(&packed, &ids);
            errors.within(precision).unwrap();
            assert!(fixture.run(&cached, &ids).0 == output);
        }
    }
}

/// Every sum of bytes is then as large as it can be.
#[test]
fn the_largest_codes_times_the_largest_activations_do_not_overflow() {
    let samples = ggml_subjects().into_iter().flat_map(|subject| {
        let sample = move |variant: &testing::sample::Variant| {
            (subject.backend, (variant.make)(&mut Draw::new(1), [1, 256]))
        };
        subject.variants.iter().map(sample)
    });
    for (backend, sample) in samples {
        let ggml_type = sample.ggml_type.unwrap();
        // From a seeded start, take any change of a byte that keeps the scale and makes the sum larger.
        let mut bytes = sample.tensors[0].1.bytes[..ggml_type.block_bytes()].to_vec();
        testing::set_ggml_scale(ggml_type, &mut bytes, 0.01);
        let sum = |bytes: &[u8]| ggml_weights(ggml_type, bytes).iter().sum::<f32>();
        for at in 0..bytes.len() {
            for byte in [0x00, 0x77, 0x7f, 0xff] {
                let mut changed = bytes.clone();
                changed[at] = byte;
                testing::set_ggml_scale(ggml_type, &mut changed, 0.01);
                if sum(&changed) > sum(&bytes) {
                    bytes = changed;
                }
            }
        }
        let inputs = ggml_type.block_weights();
        let weight = Tensor::from_ggml(&bytes, ggml_type, &[1, inputs]).unwrap();
        for (precision, tokens) in [
            (Precision::Accurate, 1),
            (Precision::Fast, 1),
            (Precision::Fast, 20),
        ] {
            let config = LinearConfig::new(inputs, 1).options(Options::new().precision(precision));
            let linear = config
                .check(backend, weight.clone())
                .unwrap()
                .load()
                .unwrap();
            let mut output = vec![f32::NAN; tokens];
            linear
                .forward(
                    &mut Workspace::new(),
                    &vec![-1f32; tokens * inputs],
                    &mut output,
                )
                .unwrap();
            let error = output[0] / -sum(&bytes) - 1.0;
            assert!(
                f64::from(error.abs()) < precision.budget().0,
                "{ggml_type} {precision}: {error}"
            );
        }
    }
}

#[test]
fn blocks_that_do_not_fit_are_refused() {
    let bytes = [0; 2 * 144];
    let of_shape = |shape: &[usize]| Tensor::from_ggml(&bytes, GgmlType::Q4_K, shape);
    assert_refused(of_shape(&[4, 128]), &["Q4_K", "blocks of 256", "128"]);
    assert_refused(of_shape(&[3, 256]), &["Q4_K [3, 256]", "432 bytes", "288"]);
    let weight = of_shape(&[2, 256]).unwrap();
    let check = |inputs, outputs, projection: Projection| {
        LinearConfig::new(inputs, outputs)
            .check(&AnyFormat::new(), projection)
            .map(drop)
    };
    assert_refused(
        check(512, 1, weight.clone().into()),
        &["1 outputs of 512", "Q4_K [2, 256]"],
    );
    let transposed = Projection::new(weight.clone()).orientation(Orientation::InputsFirst);
    assert_refused(check(256, 2, transposed), &["inputs first"]);
    let quantizing = AnyFormat::new().quantize(Quantize::Int8);
    assert_refused(
        LinearConfig::new(256, 2).check(&quantizing, weight),
        &["to quantize"],
    );
}

#[test]
fn ordinary_variants_of_a_file_give_the_same_bits() {
    let (generated, file) = model();
    let clean = from_bytes(&file.bytes()).unwrap();
    assert_accurate(errors(&generated, &clean), "clean");
    let aligned = |alignment| {
        GgufFile {
            alignment,
            ..file.clone()
        }
        .with("general.alignment", Value::u32(alignment))
    };
    let texts = |count: usize| Value::array(&vec![Value::text("a token of some length"); count]);
    let mut with_unknown_type = file.clone();
    let unknown = Stored {
        type_id: 139,
        shape: vec![7],
        bytes: vec![1; 50],
    };
    with_unknown_type
        .tensors
        .insert("blk.0.attn_q.weight".into(), unknown);
    let variants = [
        GgufFile {
            version: 2,
            ..file.clone()
        },
        aligned(1),
        aligned(4096),
        with_unknown_type,
        file.clone().with("tokenizer.ggml.tokens", texts(300_000)),
        file.clone()
            .with("tokenizer.chat_template", Value::text(&"x".repeat(100_000))),
        file.clone()
            .with("nested", Value::array(&[texts(2), texts(3)])),
        file.clone().with("unused", Value::f32(f32::NAN)),
        file.clone().with(
            "qwen3moe.expert_used_count",
            Value::array(&[0, 2].map(Value::u32)),
        ),
        file.clone().with(
            "qwen3moe.expert_count",
            Value(10, 8u64.to_le_bytes().into()),
        ),
        file.clone().with("split.count", Value::u32(0)),
    ];
    for (index, variant) in variants.iter().enumerate() {
        assert!(
            output(&from_bytes(&variant.bytes()).unwrap()) == output(&clean),
            "{index}"
        );
    }
}

#[test]
fn a_split_set_opens_by_any_file_or_by_its_folder_and_must_be_whole() {
    let (_, file) = model();
    let clean = output(&from_bytes(&file.bytes()).unwrap());
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("Q5_0");
    fs::create_dir(&folder).unwrap();
    let parts = file.split("tiny-Q5_0");
    let path = |index: usize| folder.join(&parts[index].0);
    (0..5).for_each(|index| parts[index].1.save(&path(index)));
    // These come with many releases.
    for beside in ["config.json", "mmproj-F16.gguf", "._tiny.gguf"] {
        fs::write(root.path().join(beside), "{}").unwrap();
    }
    for start in [path(0), path(3), folder.clone(), root.path().into()] {
        assert!(output(&open(&start).unwrap()) == clean, "{start:?}");
    }

    file.save(&root.path().join("tiny-Q8_0.gguf"));
    assert_refused(
        open(root.path()),
        &[
            "2 GGUF models",
            "Q5_0/tiny-Q5_0-00001-of-00005.gguf",
            "tiny-Q8_0.gguf",
        ],
    );
    parts[1].1.save(&path(2));
    assert_refused(
        open(&path(0)),
        &["00003-of-00005", "part 3 of 5", "part 2 of 5"],
    );
    let mut emptied = parts[2].1.clone();
    emptied.tensors.clear();
    emptied.save(&path(2));
    assert_refused(open(&path(0)), &["tensors in all files", "4", "3"]);
    fs::rename(path(2), folder.join("renamed")).unwrap();
    assert_refused(open(&path(4)), &["tiny-Q5_0-00003-of-00005.gguf"]);
    assert_refused(
        open(&folder.join("renamed")),
        &["renamed", "-00003-of-00005.gguf"],
    );
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    let (_, file) = model();
    let bytes = file.bytes();
    for length in (0..file.header().len() + 40).chain([bytes.len() / 2, bytes.len() - 1]) {
        assert_refused(from_bytes(&bytes[..length]), &["tiny.gguf", "truncated"]);
    }
}

#[test]
fn damage_is_named() {
    let (_, file) = model();
    let patched = |at: usize, patch: &[u8]| {
        let mut bytes = file.bytes();
        bytes[at..][..patch.len()].copy_from_slice(patch);
        bytes
    };
    let with = |key: &str, value| file.clone().with(key, value).bytes();
    let changed = |name: &str, change: &dyn Fn(&mut Stored)| {
        let mut file = file.clone();
        let up = file.tensors[UP].clone();
        change(file.tensors.entry(name.into()).or_insert(up));
        file.bytes()
    };
    let without = |name: &str| {
        let mut file = file.clone();
        file.tensors.retain(|own, _| !own.contains(name));
        file.keys.remove(name);
        file.bytes()
    };
    let huge = (1u64 << 60).to_le_bytes();
    let endless = Value(9, [&8u32.to_le_bytes()[..], &huge].concat());
    let nested = (0..9).fold(Value::u32(1), |inner, _| Value::array(&[inner]));
    let cases: [(Vec<u8>, &[&str]); 25] = [
        (patched(0, b"GGML"), &["not GGUF", "GGML"]),
        (patched(0, b"version https"), &["Git LFS"]),
        (patched(4, &[1]), &["version", "2 or 3", "1"]),
        (patched(4, &[0, 0, 0, 3]), &["big-endian"]),
        (patched(8, &huge), &["tensors", "at most"]),
        (patched(16, &huge), &["keys", "at most"]),
        (patched(24, &huge), &["name of a key", "at most"]),
        (patched(file.header().len() - 8, &[32]), &[UP, "offset"]),
        (with("x", endless), &["x", "truncated"]),
        (with("x", nested), &["x", "arrays in arrays"]),
        (with("x", Value(13, vec![0])), &["x", "type of value", "13"]),
        (
            with("general.alignment", Value::u32(0)),
            &["alignment", "power of two"],
        ),
        (
            with("general.architecture", Value::text("gpt9")),
            &["architecture", "gpt9", "qwen3moe"],
        ),
        (
            with("qwen3moe.expert_used_count", Value::u32(9)),
            &["expert_used_count", "1 to 8", "9"],
        ),
        (
            with("qwen3moe.expert_count", Value::f32(f32::NAN)),
            &["expert_count", "NaN"],
        ),
        (
            with("qwen3moe.expert_shared_count", Value::u32(1)),
            &["ffn_down_shexp.weight", "missing"],
        ),
        (
            with("qwen3moe.embedding_length", Value::u32(64)),
            &["ffn_gate_inp", "[8, 64]"],
        ),
        (
            without("qwen3moe.expert_count"),
            &["expert_count", "nothing"],
        ),
        (
            without("ffn_gate_exps"),
            &["ffn_gate_exps.weight", "missing"],
        ),
        (without("blk."), &["dense"]),
        (
            changed(UP, &|it| it.type_id = 34),
            &[UP, "TQ1_0", "not supported"],
        ),
        (
            changed(UP, &|it| it.type_id = 999),
            &[UP, "unknown ggml type 999"],
        ),
        (
            changed(UP, &|it| it.shape = vec![1 << 40, 1 << 40]),
            &[UP, "2^56"],
        ),
        (
            changed(UP, &|it| it.bytes[..2].fill(0xff)),
            &[UP, "finite", "output 0"],
        ),
        (
            changed("blk.1.ffn_up_exps.lora", &|_| {}),
            &["ffn_up_exps.lora", "not understood"],
        ),
    ];
    for (bytes, words) in cases {
        assert_refused(from_bytes(&bytes), &[words, &["tiny.gguf"]].concat());
    }
}

#[test]
fn a_quantization_picks_one_model_of_a_repository() {
    let names = [
        "README.md",
        "mmproj-F16.gguf",
        "m-Q4_K_M.gguf",
        "m-UD-Q4_K_M.gguf",
        "m-UD-Q2_K_XL.gguf",
        "m.IQ2_XS.gguf",
        "m.IQ2_XXS.gguf",
        "m-MXFP4_MOE.gguf",
        "BF16/m-BF16-00002-of-00002.gguf",
        "../m-Q8_0.gguf",
    ]
    .map(String::from);
    for (tag, file) in [
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
        ("IQ2_XS", "m.IQ2_XS.gguf"),
        ("BF16", "BF16/m-BF16-00001-of-00002.gguf"),
    ] {
        assert_eq!(choose_gguf(&names, Some(tag)).unwrap().unwrap()[0], file);
    }
    for tag in ["Q4_K", "F16", "Q8_0", "Q2_XS"] {
        assert_refused(choose_gguf(&names, Some(tag)), &[tag, "MXFP4_MOE"]);
    }
    assert_refused(choose_gguf(&names, None), &["7 GGUF models", "UD-Q2_K_XL"]);
    assert_eq!(choose_gguf(&names[..2], None).unwrap(), None);
}
