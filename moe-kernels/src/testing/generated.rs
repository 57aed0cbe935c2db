//! Checkpoints with one MoE layer, number 1, named as each family's released files are.

use super::files;
use super::maker::{Maker, unfuse};
use super::reference::Dense;
use super::sample::{Draw, Owned, Variant};
use super::{Oracle, Routing};
use moe_core::{Activation, Dtype, Scoring};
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

impl Generated {
    /// Eight experts, two a token, with H = 96 and I = 64.
    pub fn small(family: &str, variant: &str) -> Self {
        Self::new(family, super::variant(variant), [8, 2, 96, 64])
    }

    /// gpt-oss takes float or MXFP4 weights. Qwen3.5 and Llama-4 are fused in floats, and otherwise
    /// by expert.
    pub fn new(
        family: &str,
        variant: &Variant,
        [experts, top_k, hidden, width]: [usize; 4],
    ) -> Self {
        let model_type = family.trim_end_matches("_hash");
        let (layer, block) = match model_type {
            "mixtral" | "minimax_m2" | "granitemoeshared" => ("model.layers.1", "block_sparse_moe"),
            "qwen3_5_moe" => ("model.language_model.layers.1", "mlp"),
            "kimi_k25" => ("language_model.model.layers.1", "mlp"),
            "llama4" => ("language_model.model.layers.1", "feed_forward"),
            "deepseek_v4" => ("layers.1", "ffn"),
            _ => ("model.layers.1", "mlp"),
        };
        let mut draft = Draft {
            family,
            layer,
            block: format!("{layer}.{block}"),
            experts,
            width,
            make: Maker {
                variant,
                draw: Draw::new(7),
                tensors: BTreeMap::new(),
                hidden,
            },
            config: json!({
                "model_type": model_type, "num_hidden_layers": 2, "hidden_size": hidden,
                "num_experts_per_tok": top_k, "hidden_act": "silu",
            }),
            oracle: Oracle::new(Dense::default(), top_k, Vec::new()),
        };
        draft.sizes();
        draft.rule();
        draft.router();
        draft.routed_experts();
        draft.shared_expert();
        if family.ends_with("_hash") {
            draft.hash_table();
        }
        let Draft {
            mut config,
            make,
            oracle,
            ..
        } = draft;
        if matches!(family, "qwen3_5_moe" | "kimi_k25" | "llama4") {
            config = json!({"model_type": family, "text_config": config});
        }
        config["quantization_config"] =
            serde_json::from_str(variant.config).expect("a variant's config is JSON");
        Self {
            config,
            tensors: make.tensors,
            oracle,
        }
    }

    pub fn save(&self, folder: &Path) -> std::io::Result<()> {
        std::fs::write(folder.join("config.json"), format!("{:#}", self.config))?;
        std::fs::write(
            folder.join("model.safetensors"),
            files::safetensors(&self.tensors),
        )
    }
}

/// A checkpoint in the making. Each step adds to the config, the tensors and the oracle together.
struct Draft<'a> {
    family: &'a str,
    /// The prefixes of the layer's tensors, and of its block's.
    layer: &'a str,
    block: String,
    experts: usize,
    width: usize,
    make: Maker<'a>,
    config: Value,
    oracle: Oracle,
}

impl Draft<'_> {
    fn set(&mut self, keys: Value) {
        keys.as_object()
            .into_iter()
            .flatten()
            .for_each(|(key, value)| self.config[key] = value.clone());
    }

    fn follows_deepseek(&self) -> bool {
        self.family.starts_with("deepseek") || matches!(self.family, "kimi_k25" | "glm4_moe")
    }

    fn sizes(&mut self) {
        let (experts, width) = (self.experts, self.width);
        self.set(match self.family {
            _ if self.follows_deepseek() => json!({
                "n_routed_experts": experts, "moe_intermediate_size": width,
                "first_k_dense_replace": 1, "n_shared_experts": 2,
            }),
            "olmoe" => json!({"num_experts": experts, "intermediate_size": width}),
            _ if self.family.starts_with("qwen") => {
                json!({"num_experts": experts, "moe_intermediate_size": width, "intermediate_size": 7})
            }
            _ => json!({"num_local_experts": experts, "intermediate_size": width}),
        });
    }

    /// The routing rule and the activation, with the keys that differ from the family's defaults.
    fn rule(&mut self) {
        let softmax = self.oracle.routing.clone();
        let sigmoid = Routing {
            scoring: Scoring::Sigmoid,
            ..softmax.clone()
        };
        let (routing, keys) = match self.family {
            "qwen2_moe" | "olmoe" => (
                Routing {
                    renormalize: false,
                    ..softmax
                },
                json!({}),
            ),
            "qwen3_moe" => (
                softmax,
                json!({"norm_topk_prob": true, "mlp_only_layers": [0]}),
            ),
            "deepseek_v2" => (
                Routing {
                    groups: [4, 2],
                    renormalize: false,
                    scale: 16.0,
                    ..softmax
                },
                json!({
                    "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "routed_scaling_factor": 16.0,
                }),
            ),
            "deepseek_v3" => (
                Routing {
                    groups: [2, 1],
                    scale: 2.5,
                    ..sigmoid
                },
                json!({"n_group": 2, "topk_group": 1}),
            ),
            "kimi_k25" => (
                Routing {
                    scale: 2.827,
                    ..sigmoid
                },
                json!({"model_type": "deepseek_v3", "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827}),
            ),
            "deepseek_v4" | "deepseek_v4_hash" => {
                self.oracle.activation = Activation::ClampedSwiglu { limit: 1.5 };
                let hashed = if self.family == "deepseek_v4" { 1 } else { 2 };
                (
                    Routing {
                        scoring: Scoring::SqrtSoftplus,
                        scale: 1.5,
                        ..softmax
                    },
                    json!({"num_hash_layers": hashed, "swiglu_limit": 1.5, "scoring_func": "sqrtsoftplus"}),
                )
            }
            "glm4_moe" | "minimax_m2" => (sigmoid, json!({})),
            "llama4" => {
                self.oracle.weight_on_input = true;
                (
                    Routing {
                        renormalize: false,
                        ..sigmoid
                    },
                    json!({}),
                )
            }
            "gpt_oss" => {
                self.oracle.activation = Activation::SwigluOai {
                    alpha: 1.702,
                    limit: 7.0,
                };
                (softmax, json!({}))
            }
            _ => (softmax, json!({})),
        };
        self.oracle.routing = routing;
        self.set(keys);
    }

    /// A matrix that reads the hidden states, and gives logits of about 1.
    fn logits(&mut self, name: &str, dtype: Dtype, rows: usize) -> Dense {
        let (name, hidden) = (format!("{}.{name}.weight", self.block), self.make.hidden);
        Dense::new(
            self.make
                .floats(name, dtype, &[rows, hidden], (hidden as f32).sqrt().recip()),
        )
    }

    fn router(&mut self) {
        let name = match self.family {
            "gpt_oss" | "llama4" => "router",
            "granitemoeshared" => "router.layer",
            _ => "gate",
        };
        self.oracle.router = self.logits(name, Dtype::BF16, self.experts);
        let (bias, name) = match self.family {
            "gpt_oss" => (&mut self.oracle.router.bias, "router.bias"),
            "minimax_m2" => (&mut self.oracle.routing.bias, "e_score_correction_bias"),
            "deepseek_v4" => (&mut self.oracle.routing.bias, "gate.bias"),
            "deepseek_v3" | "kimi_k25" | "glm4_moe" => (
                &mut self.oracle.routing.bias,
                "gate.e_score_correction_bias",
            ),
            _ => return,
        };
        *bias = self.make.floats(
            format!("{}.{name}", self.block),
            Dtype::F32,
            &[self.experts],
            0.3,
        );
    }

    /// An expert with a tensor for each projection.
    fn separate(&mut self, name: &str, width: usize) -> [Dense; 3] {
        let numbered = self.block.ends_with("block_sparse_moe") || self.block.ends_with("ffn");
        let names = if numbered {
            ["w1", "w3", "w2"]
        } else {
            ["gate_proj", "up_proj", "down_proj"]
        };
        self.make
            .separate(format!("{}.{name}", self.block), names, width)
    }

    fn routed_experts(&mut self) {
        let (experts, hidden, width) = (self.experts, self.make.hidden, self.width);
        let fused = match self.family {
            "granitemoeshared" => Some(["input_linear", "output_linear"]),
            "qwen3_5_moe" | "llama4" if self.make.variant.config != "null" => None,
            "qwen3_5_moe" | "llama4" | "gpt_oss" => {
                Some(["experts.gate_up_proj", "experts.down_proj"])
            }
            _ => None,
        };
        self.oracle.experts = if let Some([both, down]) = fused {
            let (inputs_first, oss) = (
                matches!(self.family, "llama4" | "gpt_oss"),
                self.family == "gpt_oss",
            );
            let mut stacked = |name, shape| {
                self.make
                    .stacked(format!("{}.{name}", self.block), shape, inputs_first, oss)
            };
            let both = stacked(both, [experts, 2 * width, hidden]);
            let down = stacked(down, [experts, hidden, width]);
            both.iter()
                .zip(down)
                .map(|(both, down)| unfuse(both, down, hidden, oss))
                .collect()
        } else {
            (0..experts)
                .map(|expert| self.separate(&format!("experts.{expert}"), width))
                .collect()
        };
    }

    fn shared_expert(&mut self) {
        let (hidden, width) = (self.make.hidden, self.width);
        match self.family {
            _ if self.follows_deepseek() => {
                self.oracle.shared = Some(self.separate("shared_experts", 2 * width))
            }
            "llama4" => self.oracle.shared = Some(self.separate("shared_expert", width)),
            "qwen2_moe" | "qwen3_next" | "qwen3_5_moe" => {
                self.set(json!({"shared_expert_intermediate_size": width + 32}));
                self.oracle.shared = Some(self.separate("shared_expert", width + 32));
                self.oracle.shared_gate = Some(self.logits("shared_expert_gate", Dtype::F16, 1));
            }
            "granitemoeshared" => {
                self.set(json!({"shared_intermediate_size": 32}));
                let both = self.make.projection(
                    format!("{}.shared_mlp.input_linear", self.layer),
                    [64, hidden],
                );
                let down = self.make.projection(
                    format!("{}.shared_mlp.output_linear", self.layer),
                    [hidden, 32],
                );
                self.oracle.shared = Some(unfuse(&both, down, hidden, false));
            }
            _ => {}
        }
    }

    /// For a vocabulary of 64.
    fn hash_table(&mut self) {
        let top_k = self.oracle.routing.top_k;
        let (ids, _) = self.make.draw.rng.routing(64, self.experts, top_k);
        self.oracle.table = ids
            .chunks(top_k)
            .map(|ids| ids.iter().map(|&id| id as usize).collect())
            .collect();
        let table = Owned::packed(Dtype::I32, 32, [64, top_k], |token, at| {
            ids[token * top_k + at] as u32
        });
        self.make
            .tensors
            .insert(format!("{}.gate.tid2eid", self.block), table);
    }
}
