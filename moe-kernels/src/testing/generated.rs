//! Checkpoints with one MoE layer, number 1, named as each family's released files are.

use super::oracle::{Oracle, Routing};
use crate::{Activation, Dtype, Scoring};
use moe_core::testing::files;
use moe_core::testing::reference::Dense;
use moe_core::testing::sample::{Draw, Owned, Sample, Variant};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::Path;

/// What [`Generated::new`] knows.
pub const FAMILIES: [&str; 16] = [
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_5_moe",
    "olmoe",
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v4",
    "deepseek_v4_hash",
    "kimi_k25",
    "glm4_moe",
    "minimax_m2",
    "granitemoeshared",
    "gpt_oss",
    "llama4",
];

#[derive(Clone)]
pub struct Generated {
    pub config: Value,
    pub tensors: BTreeMap<String, Owned>,
    pub oracle: Oracle,
}

/// The makings of a checkpoint.
struct Maker<'a> {
    variant: &'a Variant,
    draw: Draw,
    tensors: BTreeMap<String, Owned>,
    hidden: usize,
}

impl Maker<'_> {
    fn floats(&mut self, name: String, dtype: Dtype, shape: &[usize], size: f32) -> Vec<f32> {
        let mut values: Vec<_> =
            self.draw.rng.normals(shape.iter().product()).iter().map(|value| value * size).collect();
        self.tensors.insert(name, Owned::floats(dtype, shape, &mut values));
        values
    }

    fn projection(&mut self, name: String, shape: [usize; 2]) -> Dense {
        let sample = (self.variant.make)(&mut self.draw, shape);
        self.tensors.extend(sample.tensors.into_iter().map(|(suffix, tensor)| (format!("{name}.{suffix}"), tensor)));
        sample.dense
    }

    fn separate(&mut self, prefix: String, names: [&str; 3], width: usize) -> [Dense; 3] {
        let shapes = [[width, self.hidden], [width, self.hidden], [self.hidden, width]];
        [0, 1, 2].map(|at| self.projection(format!("{prefix}.{}", names[at]), shapes[at]))
    }

    /// All experts in one tensor for each suffix. Float weights are transposed if `inputs_first`.
    fn stacked(
        &mut self,
        name: String,
        [experts, rows, columns]: [usize; 3],
        inputs_first: bool,
        biased: bool,
    ) -> Vec<Dense> {
        let mut samples: Vec<Sample> =
            (0..experts).map(|_| (self.variant.make)(&mut self.draw, [rows, columns])).collect();
        samples.iter_mut().filter(|_| biased).for_each(|sample| sample.add_bias(&mut self.draw.rng, rows));
        for (at, (suffix, first)) in samples[0].tensors.iter().enumerate() {
            let all = Owned::stack(samples.iter().map(|sample| &sample.tensors[at].1));
            let (suffix, all) = match (at, *suffix) {
                (_, "bias") => ("_bias".into(), all),
                (0, _) if biased && !first.dtype.is_float() => {
                    ("_blocks".into(), Owned { shape: vec![experts, rows, columns / 32, 16], ..all })
                }
                (1, _) if biased => ("_scales".into(), all),
                (0, _) if name.ends_with("_proj") => (String::new(), if inputs_first { all.transposed() } else { all }),
                _ => (format!(".{suffix}"), all),
            };
            self.tensors.insert(format!("{name}{suffix}"), all);
        }
        samples.into_iter().map(|sample| sample.dense).collect()
    }
}

/// Gate, up and down, from the first two in one matrix.
fn unfuse(both: &Dense, down: Dense, hidden: usize, interleaved: bool) -> [Dense; 3] {
    let width = both.weights.len() / hidden / 2;
    let [gate, up] = [0, 1].map(|half| {
        let rows = || (0..width).map(move |row| if interleaved { 2 * row + half } else { half * width + row });
        let weights = rows().flat_map(|row| &both.weights[row * hidden..][..hidden]).copied().collect();
        Dense { weights, bias: rows().filter_map(|row| both.bias.get(row).copied()).collect() }
    });
    [gate, up, down]
}

impl Generated {
    /// Eight experts, two a token, with H = 96 and I = 64.
    pub fn small(family: &str, variant: &str) -> Self {
        Self::new(family, super::variant(variant), [8, 2, 96, 64])
    }

    /// gpt-oss takes float or MXFP4 weights. Qwen3.5 and Llama-4 are fused in floats, and otherwise by expert.
    pub fn new(family: &str, variant: &Variant, [experts, top_k, hidden, width]: [usize; 4]) -> Self {
        let mut make = Maker { variant, draw: Draw::new(7), tensors: BTreeMap::new(), hidden };
        let mut routing = Routing::new(top_k);
        let model_type = family.trim_end_matches("_hash");
        let hashed = family.ends_with("_hash");
        let deepseek = family.starts_with("deepseek") || matches!(family, "kimi_k25" | "glm4_moe");
        let (layer, block) = match model_type {
            "mixtral" | "minimax_m2" | "granitemoeshared" => ("model.layers.1", "block_sparse_moe"),
            "qwen3_5_moe" => ("model.language_model.layers.1", "mlp"),
            "kimi_k25" => ("language_model.model.layers.1", "mlp"),
            "llama4" => ("language_model.model.layers.1", "feed_forward"),
            "deepseek_v4" => ("layers.1", "ffn"),
            _ => ("model.layers.1", "mlp"),
        };
        let names = if matches!(block, "block_sparse_moe" | "ffn") {
            ["w1", "w3", "w2"]
        } else {
            ["gate_proj", "up_proj", "down_proj"]
        };
        let block = format!("{layer}.{block}");
        let mut config = match model_type {
            _ if deepseek => {
                json!({"n_routed_experts": experts, "moe_intermediate_size": width, "first_k_dense_replace": 1, "n_shared_experts": 2})
            }
            "olmoe" => json!({"num_experts": experts, "intermediate_size": width}),
            _ if family.starts_with("qwen") => {
                json!({"num_experts": experts, "moe_intermediate_size": width, "intermediate_size": 7})
            }
            _ => json!({"num_local_experts": experts, "intermediate_size": width}),
        };
        let mut set = |more: Value| {
            config.as_object_mut().expect("an object").extend(more.as_object().cloned().expect("an object"))
        };
        set(
            json!({"model_type": model_type, "num_hidden_layers": 2, "hidden_size": hidden, "num_experts_per_tok": top_k, "hidden_act": "silu"}),
        );

        let mut activation = Activation::Silu;
        match model_type {
            "qwen2_moe" | "olmoe" => routing.renormalize = false,
            "qwen3_moe" => set(json!({"norm_topk_prob": true, "mlp_only_layers": [0]})),
            "deepseek_v2" => {
                set(
                    json!({"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "routed_scaling_factor": 16.0}),
                );
                routing = Routing { groups: [4, 2], renormalize: false, scale: 16.0, ..routing };
            }
            "deepseek_v3" => {
                set(json!({"n_group": 2, "topk_group": 1}));
                routing = Routing { scoring: Scoring::Sigmoid, groups: [2, 1], scale: 2.5, ..routing };
            }
            "kimi_k25" => {
                set(
                    json!({"model_type": "deepseek_v3", "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827}),
                );
                routing = Routing { scoring: Scoring::Sigmoid, scale: 2.827, ..routing };
            }
            "deepseek_v4" => {
                set(
                    json!({"num_hash_layers": if hashed { 2 } else { 1 }, "swiglu_limit": 1.5, "scoring_func": "sqrtsoftplus"}),
                );
                (routing, activation) = (
                    Routing { scoring: Scoring::SqrtSoftplus, scale: 1.5, ..routing },
                    Activation::ClampedSwiglu { limit: 1.5 },
                );
            }
            "glm4_moe" | "minimax_m2" => routing.scoring = Scoring::Sigmoid,
            "llama4" => routing = Routing { scoring: Scoring::Sigmoid, renormalize: false, ..routing },
            "gpt_oss" => activation = Activation::SwigluOai { alpha: 1.702, limit: 7.0 },
            _ => {}
        }
        let name = match model_type {
            "gpt_oss" | "llama4" => "router",
            "granitemoeshared" => "router.layer",
            _ => "gate",
        };
        let size = (hidden as f32).sqrt().recip();
        let mut router =
            Dense::new(make.floats(format!("{block}.{name}.weight"), Dtype::BF16, &[experts, hidden], size));
        let mut vector = |name: &str| make.floats(format!("{block}.{name}"), Dtype::F32, &[experts], 0.3);
        match family {
            "gpt_oss" => router.bias = vector("router.bias"),
            "minimax_m2" => routing.bias = vector("e_score_correction_bias"),
            "deepseek_v4" => routing.bias = vector("gate.bias"),
            "deepseek_v3" | "kimi_k25" | "glm4_moe" => routing.bias = vector("gate.e_score_correction_bias"),
            _ => {}
        }

        let fused = match model_type {
            "granitemoeshared" => Some(["input_linear", "output_linear"]),
            "qwen3_5_moe" | "llama4" if variant.config != "null" => None,
            "qwen3_5_moe" | "llama4" | "gpt_oss" => Some(["experts.gate_up_proj", "experts.down_proj"]),
            _ => None,
        };
        let routed = if let Some([both, down]) = fused {
            let inputs_first = matches!(family, "llama4" | "gpt_oss");
            let oss = family == "gpt_oss";
            let both = make.stacked(format!("{block}.{both}"), [experts, 2 * width, hidden], inputs_first, oss);
            let down = make.stacked(format!("{block}.{down}"), [experts, hidden, width], inputs_first, oss);
            both.iter().zip(down).map(|(both, down)| unfuse(both, down, hidden, oss)).collect()
        } else {
            (0..experts).map(|expert| make.separate(format!("{block}.experts.{expert}"), names, width)).collect()
        };
        let mut oracle =
            Oracle { routing, activation, weight_on_input: family == "llama4", ..Oracle::new(router, top_k, routed) };
        match family {
            _ if deepseek => oracle.shared = Some(make.separate(format!("{block}.shared_experts"), names, 2 * width)),
            "llama4" => oracle.shared = Some(make.separate(format!("{block}.shared_expert"), names, width)),
            "qwen2_moe" | "qwen3_next" | "qwen3_5_moe" => {
                set(json!({"shared_expert_intermediate_size": width + 32}));
                oracle.shared = Some(make.separate(format!("{block}.shared_expert"), names, width + 32));
                oracle.shared_gate = Some(Dense::new(make.floats(
                    format!("{block}.shared_expert_gate.weight"),
                    Dtype::F16,
                    &[1, hidden],
                    size,
                )));
            }
            "granitemoeshared" => {
                set(json!({"shared_intermediate_size": 32}));
                let both = make.projection(format!("{layer}.shared_mlp.input_linear"), [64, hidden]);
                oracle.shared = Some(unfuse(
                    &both,
                    make.projection(format!("{layer}.shared_mlp.output_linear"), [hidden, 32]),
                    hidden,
                    false,
                ));
            }
            _ => {}
        }
        if hashed {
            oracle.table = make
                .draw
                .rng
                .routing(64, experts, top_k)
                .0
                .chunks(top_k)
                .map(|ids| ids.iter().map(|&id| id as usize).collect())
                .collect();
            let table = Owned::packed(Dtype::I32, 32, [64, top_k], |token, at| oracle.table[token][at] as u32);
            make.tensors.insert(format!("{block}.gate.tid2eid"), table);
        }
        if matches!(family, "qwen3_5_moe" | "kimi_k25" | "llama4") {
            config = json!({"model_type": family, "text_config": config});
        }
        config["quantization_config"] = serde_json::from_str(variant.config).expect("a variant's config is JSON");
        Self { config, tensors: make.tensors, oracle }
    }

    pub fn save(&self, folder: &Path) -> std::io::Result<()> {
        std::fs::write(folder.join("config.json"), format!("{:#}", self.config))?;
        std::fs::write(folder.join("model.safetensors"), files::safetensors(&self.tensors))
    }
}
