//! What llama.cpp's code fixes for each value of `general.architecture`, and no file states.

use moe_core::Activation;
use moe_core::Scoring::{self, Sigmoid, Softmax, SqrtSoftplus};

/// Whether the chosen experts' weights are divided by their sum, and then multiplied by a scale.
#[derive(Clone, Copy, PartialEq)]
pub enum Weighing {
    AsScored,
    Renormalized,
    /// `expert_weights_norm` and `expert_weights_scale` say.
    ByKeys,
}

#[derive(Clone, Copy)]
pub enum Function {
    Always(Activation),
    /// SiLU, or for a layer that has a limit, what this makes of that.
    Limited(fn(f32) -> Activation),
}

#[derive(Clone, Copy)]
pub struct Architecture {
    pub name: &'static str,
    /// The family of the same models in safetensors. It has the rest: any wrapper around the experts, any
    /// gate on the shared one, and whether biases or weights go before them.
    pub family: &'static str,
    pub scoring: Scoring,
    /// Whether `expert_gating_func` may name another.
    pub reads_scoring: bool,
    pub weighing: Weighing,
    pub needs_selection_bias: bool,
    pub function: Function,
}

const LLAMA: Architecture = Architecture {
    name: "llama",
    family: "mixtral",
    scoring: Softmax,
    reads_scoring: false,
    weighing: Weighing::Renormalized,
    needs_selection_bias: false,
    function: Function::Always(Activation::Silu),
};

const UNNORMALIZED: Architecture = Architecture {
    weighing: Weighing::AsScored,
    ..LLAMA
};

const BY_KEYS: Architecture = Architecture {
    scoring: Sigmoid,
    reads_scoring: true,
    weighing: Weighing::ByKeys,
    ..LLAMA
};

const BIASED: Architecture = Architecture {
    needs_selection_bias: true,
    ..BY_KEYS
};

impl Architecture {
    const fn named(self, name: &'static str, family: &'static str) -> Self {
        Self {
            name,
            family,
            ..self
        }
    }
}

pub const ARCHITECTURES: &[Architecture] = &[
    LLAMA,
    LLAMA.named("granitemoe", "granitemoe"),
    LLAMA.named("granitehybrid", "granitemoehybrid"),
    UNNORMALIZED.named("qwen2moe", "qwen2_moe"),
    UNNORMALIZED.named("olmoe", "olmoe"),
    LLAMA.named("qwen3moe", "qwen3_moe"),
    LLAMA.named("qwen3vlmoe", "qwen3_vl_moe"),
    LLAMA.named("qwen3next", "qwen3_next"),
    LLAMA.named("qwen35moe", "qwen3_5_moe"),
    LLAMA.named("qwen4exp", "qwen4_exp"),
    Architecture {
        function: Function::Always(Activation::SwigluOai {
            alpha: 1.702,
            limit: 7.0,
        }),
        ..LLAMA.named("gpt-oss", "gpt_oss")
    },
    Architecture {
        scoring: Softmax,
        ..BY_KEYS.named("deepseek2", "deepseek_v3")
    },
    BY_KEYS.named("deepseek32", "deepseek_v3"),
    Architecture {
        scoring: SqrtSoftplus,
        function: Function::Limited(|limit| Activation::ClampedSwiglu { limit }),
        ..BIASED.named("deepseek4", "deepseek_v4")
    },
    BIASED.named("glm4moe", "glm4_moe"),
    BY_KEYS.named("glm-dsa", "glm_moe_dsa"),
    Architecture {
        weighing: Weighing::Renormalized,
        ..BIASED.named("minimax-m2", "minimax_m2")
    },
    Architecture {
        scoring: Sigmoid,
        ..UNNORMALIZED.named("llama4", "llama4")
    },
    Architecture {
        function: Function::Limited(|limit| Activation::SwigluStep { limit }),
        ..BY_KEYS.named("step35", "step3p5")
    },
    Architecture {
        function: Function::Always(Activation::GeluTanh),
        ..LLAMA.named("gemma4", "gemma4")
    },
    Architecture {
        reads_scoring: false,
        function: Function::Always(Activation::Relu2NoMul),
        ..BIASED.named("nemotron_h_moe", "nemotron_h")
    },
];
