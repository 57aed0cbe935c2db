//! The bodies of the fuzz targets. Each turns any bytes into an input, and says whether that was
//! accepted.
//!
//! A panic is a finding, as is an error from a worker that panicked, or a wrong result.

use super::gguf::{self, GgufFile};
use super::reference::Errors;
use super::sample::SampleExperts;
use super::{FAMILIES, Generated, Rng, files, variant, variants};
use crate::backends::*;
use crate::layer::*;
use arbitrary::Unstructured;
use moe_core::*;
use serde_json::{Value, json};
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

pub type Target = fn(&[u8]) -> bool;

/// Reads choices from the input. Past its end, every choice is the first.
struct Choices<'a>(Unstructured<'a>);

impl<'a> Choices<'a> {
    fn new(input: &'a [u8]) -> Self {
        Self(Unstructured::new(input))
    }

    fn below(&mut self, end: usize) -> usize {
        self.0.choose_index(end).expect("something to choose from")
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    /// Mostly small, and sometimes at an edge.
    fn size(&mut self) -> usize {
        let edges = [
            0,
            255,
            65_536,
            1 << 18,
            1 << 31,
            1 << 32,
            usize::MAX / 2 + 1,
            usize::MAX,
        ];
        self.below(48)
            .checked_sub(edges.len())
            .unwrap_or_else(|| self.pick(&edges))
    }

    fn value(&mut self) -> Value {
        let words = [
            "",
            "awq",
            "gptq",
            "fp8",
            "gemv",
            "channel",
            "group",
            "sigmoid",
            "greedy",
            "relu2_no_mul",
            "gpt_oss",
            "llama4",
            "dense",
        ];
        match self.below(8) {
            0 => self.pick(&[
                Value::Null,
                json!(true),
                json!(false),
                json!(-1),
                json!(0.5),
                json!(1e300),
                json!({}),
            ]),
            1 => json!(self.pick(&words)),
            2 => json!([self.size(), self.size()]),
            _ => json!(self.size()),
        }
    }

    fn damage(&mut self, bytes: &mut Vec<u8>) {
        match (self.below(8), self.below(bytes.len().max(1))) {
            (0, at) => bytes.truncate(at),
            (1, at) => bytes.insert(at, self.below(256) as u8),
            (_, at) => bytes
                .iter_mut()
                .skip(at)
                .take(1)
                .for_each(|byte| *byte = self.below(256) as u8),
        }
    }
}

fn accepted<T>(outcome: Result<T>) -> Option<T> {
    outcome
        .inspect_err(|error| {
            assert!(
                error.kind() != ErrorKind::Internal
                    && !error.to_string().contains(char::is_control),
                "{error}"
            )
        })
        .ok()
}

fn options() -> Options {
    Options::new()
        .threads(Threads::new(1).expect("no thread to start"))
        .parts(1)
}

fn run(folder: &Path, options: Options) -> Option<(Vec<f32>, bool)> {
    let layer =
        accepted(Model::open(folder).and_then(|model| model.layer(1).options(options).load()))?;
    let hidden = Rng(1).normals(6 * layer.experts().hidden_size());
    let mut output = hidden.clone();
    accepted(layer.forward_batch(
        &mut Workspace::new(),
        LayerBatch::new(&hidden).input_ids(&[0; 6]),
        &mut output,
    ))?;
    Some((
        output,
        layer
            .experts()
            .cache_notes()
            .iter()
            .any(|note| note.starts_with("cache hit")),
    ))
}

/// A tiny model of each family, and one in each format.
static MODELS: LazyLock<Vec<Generated>> = LazyLock::new(|| {
    let pairs = FAMILIES
        .map(|family| (family, variant("bf16")))
        .into_iter()
        .chain(variants().into_iter().map(|variant| ("qwen3_moe", variant)));
    pairs
        .map(|(family, variant)| Generated::new(family, variant, [4, 2, 32, 32]))
        .collect()
});

/// From a GGUF header to a layer's output: changes its keys, then its bytes.
pub fn gguf(input: &[u8]) -> bool {
    const KEYS: [&str; 10] = [
        "general.alignment",
        "split.count",
        "qwen3moe.block_count",
        "qwen3moe.nextn_predict_layers",
        "qwen3moe.embedding_length",
        "qwen3moe.expert_count",
        "qwen3moe.expert_used_count",
        "qwen3moe.expert_group_count",
        "qwen3moe.expert_group_used_count",
        "qwen3moe.expert_shared_count",
    ];
    static FILE: LazyLock<GgufFile> = LazyLock::new(|| {
        let generated = Generated::new("qwen3_moe", variant("q4_1"), [4, 2, 32, 32]);
        let tokens = gguf::Value::array(&["a", "bc"].map(gguf::Value::text));
        GgufFile::of(&generated, GgmlType::Q4_1).with("tokenizer.ggml.tokens", tokens)
    });
    let mut choices = Choices::new(input);
    let mut file = FILE.clone();
    for _ in 0..choices.below(3) {
        let sizes = [choices.size(), choices.size()];
        let value = match choices.below(4) {
            0 => gguf::Value::array(&sizes.map(gguf::Value::u32)),
            1 => gguf::Value(choices.below(14) as u32, sizes[0].to_le_bytes().into()),
            _ => gguf::Value::u32(sizes[0]),
        };
        file = file.with(choices.pick(&KEYS), value);
    }
    let mut bytes = file.bytes();
    let data = bytes.split_off(file.header().len());
    for _ in 0..choices.below(3) {
        choices.damage(&mut bytes);
    }
    let folder = tempfile::tempdir().expect("a folder to write to");
    fs::write(folder.path().join("model.gguf"), [bytes, data].concat())
        .expect("room for a small file");
    run(folder.path(), options()).is_some()
}

/// From a config to a layer's plan: changes values anywhere in it, then its text.
pub fn config(input: &[u8]) -> bool {
    const KEYS: [&str; 26] = [
        "moe_layers_enum",
        "moe_layer_interval",
        "moe_layer_end_index",
        "expert_layer_period",
        "hybrid_override_pattern",
        "moe_latent_size",
        "swiglu_limits",
        "router_jitter_noise",
        "dynamic",
        "quant_algo",
        "n_group",
        "topk_group",
        "norm_topk_prob",
        "moe_layers",
        "mlp_layer_types",
        "decoder_sparse_step",
        "moe_layer_freq",
        "swiglu_limit",
        "num_nextn_predict_layers",
        "group_size",
        "weight_block_size",
        "bits",
        "desc_act",
        "symmetric",
        "strategy",
        "text_config",
    ];
    fn change(value: &mut Value, choices: &mut Choices) {
        match value.as_object_mut().filter(|object| !object.is_empty()) {
            Some(object) if choices.below(4) == 0 => {
                _ = object.insert(choices.pick(&KEYS).into(), choices.value())
            }
            Some(object) => {
                let at = choices.below(object.len());
                object
                    .values_mut()
                    .skip(at)
                    .take(1)
                    .for_each(|value| change(value, choices))
            }
            None => *value = choices.value(),
        }
    }
    let mut choices = Choices::new(input);
    let folder = tempfile::tempdir().expect("a folder");
    let generated = &MODELS[choices.below(MODELS.len())];
    let mut config = generated.config.clone();
    if choices.below(4) == 3 {
        let others = [
            "ernie4_5_moe",
            "jamba",
            "nemotron_h",
            "step3p5",
            "phimoe",
            "kimi_k3",
            "gemma4",
        ];
        config["model_type"] = choices.pick(&others).into();
    }
    (0..choices.below(4)).for_each(|_| change(&mut config, &mut choices));
    let mut text = config.to_string().into_bytes();
    (6..choices.below(8)).for_each(|_| choices.damage(&mut text));
    generated
        .save(folder.path())
        .and_then(|()| fs::write(folder.path().join("config.json"), text))
        .expect("a writable folder");
    run(folder.path(), options()).is_some()
}

/// Tensor views: changes the types, shapes and contents of a checkpoint's tensors, then the bytes
/// of the file or of an index.
pub fn tensors(input: &[u8]) -> bool {
    use Dtype::*;
    let mut choices = Choices::new(input);
    let folder = tempfile::tempdir().expect("a folder");
    let generated = &MODELS[choices.below(MODELS.len())];
    let mut tensors = generated.tensors.clone();
    for _ in 0..choices.below(4) {
        let name = tensors
            .keys()
            .nth(choices.below(tensors.len()))
            .cloned()
            .expect("a tensor");
        let mut tensor = tensors.remove(&name).expect("a tensor");
        if tensor.shape.is_empty() {
            tensor.shape.push(1);
        }
        let axis = choices.below(tensor.shape.len());
        match choices.below(6) {
            0 => continue,
            1 => {
                tensor.dtype = choices.pick(&[
                    F64, F32, F16, BF16, F8E4M3, F8E5M2, F8E8M0, I64, I32, U32, I16, I8, U8,
                ])
            }
            2 => tensor.shape[axis] = choices.below(70),
            3 => tensor.shape.insert(axis, 1 + choices.below(2)),
            4 => tensor.shape.reverse(),
            _ => tensor.bytes.fill(choices.below(256) as u8),
        }
        tensor.bytes.resize(
            tensor.shape.iter().product::<usize>() * tensor.dtype.size(),
            0,
        );
        tensors.insert(name, tensor);
    }
    let mut bytes = files::safetensors(&tensors);
    (4..choices.below(8)).for_each(|_| choices.damage(&mut bytes));
    generated
        .save(folder.path())
        .and_then(|()| fs::write(folder.path().join("model.safetensors"), bytes))
        .expect("a writable folder");
    if choices.below(4) == 3 {
        let files: serde_json::Map<_, _> = tensors
            .keys()
            .map(|name| (name.clone(), json!("shard")))
            .collect();
        let mut index = json!({"weight_map": files}).to_string().into_bytes();
        (0..choices.below(3)).for_each(|_| choices.damage(&mut index));
        fs::rename(
            folder.path().join("model.safetensors"),
            folder.path().join("shard"),
        )
        .and_then(|()| fs::write(folder.path().join("model.safetensors.index.json"), index))
        .expect("a writable folder");
    }
    run(folder.path(), options().parts(1 + choices.below(3))).is_some()
}

/// Cache files: whatever is done to one, the result stays the same. It is accepted if it is still a
/// hit.
pub fn cache(input: &[u8]) -> bool {
    let mut choices = Choices::new(input);
    let folder = tempfile::tempdir().expect("a folder");
    MODELS[choices.below(MODELS.len())]
        .save(folder.path())
        .expect("a writable folder");
    let load = || run(folder.path(), options().cache(folder.path())).expect("a valid model");
    let path = folder.path().join("_layer_1/_numa_0/experts.pack");
    let (clean, mut payload) = (load().0, fs::read(&path).expect("a cache file"));
    let mut header: Vec<_> = payload.drain(..64).collect();
    for bytes in [&mut header, &mut payload] {
        (0..choices.below(3)).for_each(|_| choices.damage(bytes));
    }
    fs::write(&path, [header, payload].concat()).expect("a writable folder");
    let (output, hit) = load();
    assert_eq!(output, clean);
    hit
}

/// The safe API: any views, shapes, options, maps and ids.
pub fn forward(input: &[u8]) -> bool {
    let mut choices = Choices::new(input);
    if choices.below(4) == 0 {
        return strided(&mut choices).is_some();
    }
    let variant = choices.pick(&variants());
    let (_, activation) = choices.pick(&Activation::NAMED);
    let [experts, top_k, hidden, width, tokens] =
        [3, 3, 80, 80, 14].map(|most| 1 + choices.below(most));
    let samples = SampleExperts::new(variant, 1, experts, hidden, width);
    let precision = choices.pick(&[Precision::Accurate, Precision::Fast]);
    let isa = choices.pick(&Vec::from_iter(Isa::all()));
    let config = Config::new(experts, top_k, hidden, width)
        .activation(activation)
        .options(
            options()
                .isa(isa)
                .precision(precision)
                .parts(choices.below(5)),
        );
    let backend = super::subjects()
        .into_iter()
        .find(|subject| subject.variants.iter().any(|own| own.name == variant.name))
        .expect("its backend")
        .backend;
    let Some(layer) = accepted(
        config
            .plan()
            .and_then(|plan| plan.check(backend, &samples.weights(activation))?.load()),
    ) else {
        return false;
    };
    let id = |choices: &mut Choices| {
        if choices.below(200) == 199 {
            choices.size() as i32
        } else {
            choices.below(experts + 1) as i32 - 1
        }
    };
    let ids: Vec<_> = (0..tokens * top_k).map(|_| id(&mut choices)).collect();
    let mut states = Rng(2).normals(tokens * hidden);
    let weights = vec![0.5; ids.len()];
    let mut output = vec![0f32; tokens * hidden];
    let ordinary = choices.below(3) != 2;
    if !ordinary {
        (0..6).for_each(|_| {
            states[choices.below(tokens * hidden)] =
                f32::from_bits((choices.below(1 << 16) as u32) << 16)
        });
    }
    let Some(()) = accepted(layer.forward(
        &mut Workspace::new(),
        Batch::new(&states, &ids, &weights),
        &mut output,
    )) else {
        return false;
    };
    if ordinary {
        let errors = Errors::of(
            &output,
            &samples.expected(activation, &states, &ids, &weights),
            hidden,
        );
        assert!(
            errors.within(precision).is_ok(),
            "{}: {errors}",
            variant.name
        );
    }
    true
}

/// Weights with arbitrary shapes and strides, over the input's own bytes.
fn strided(choices: &mut Choices) -> Option<()> {
    let bytes = choices
        .0
        .peek_bytes(choices.0.len())
        .unwrap_or(&[])
        .repeat(64);
    let [hidden, width] = [(); 2].map(|()| choices.size());
    let mut matrix = |shape: [usize; 2]| {
        let dtype = choices.pick(&[Dtype::BF16, Dtype::F32, Dtype::F8E4M3, Dtype::I8]);
        let weight = Projection::new(accepted(Tensor::strided(
            &bytes,
            dtype,
            &shape,
            &[choices.size(), choices.size()],
        ))?);
        let scales = accepted(Tensor::strided(
            &bytes,
            Dtype::F16,
            &[shape[0], 1],
            &[choices.size(), 0],
        ))?;
        Some(if dtype.size() == 1 {
            weight.scales(scales).group_size(choices.size())
        } else {
            weight
        })
    };
    let mlp = Mlp::halves(
        matrix([width.wrapping_mul(2), hidden])?,
        matrix([hidden, width])?,
    );
    let plan = accepted(Config::new(1, 1, hidden, width).options(options()).plan())?;
    let checked =
        accepted(plan.check(&AnyFormat::new(), &Weights::per_expert(|_| Ok(mlp.clone()))))?;
    let experts = accepted(
        Some(checked)
            .filter(|checked| checked.weight_bytes() < 1 << 20)?
            .load(),
    )?;
    accepted(experts.forward(
        &mut Workspace::new(),
        Batch::new(&vec![1f32; hidden], &[0], &[1.0]),
        &mut vec![0f32; hidden],
    ))
}
