//! Model families, as rows of data. Defaults are those of transformers' config classes.

use moe_router::Scoring::{self, Sigmoid, Softmax, SqrtSoftplus};

/// A setting of the routing rule.
#[derive(Clone, Copy)]
pub enum Setting<T> {
    /// The family's code does this whatever the config says.
    Always(T),
    /// The config decides, and this is the default.
    Default(T),
}
use Setting::{Always, Default};

/// Which layers have experts, unless the config lists them.
#[derive(Clone, Copy)]
pub enum Sparse {
    All,
    /// From `first_k_dense_replace`, whose default this is.
    After(usize),
    /// Those whose number, counted from 1, is a multiple of this key.
    Every(&'static str),
}

/// How the width of the shared expert is given.
#[derive(Clone, Copy)]
pub enum Shared {
    None,
    /// As `n_shared_experts` routed widths, with this default.
    Count(usize),
    /// By this key, with a sigmoid gate.
    Gated(&'static str),
    /// By this key.
    Width(&'static str),
}

/// How fused gate and up tensors are laid out.
#[derive(Clone, Copy, PartialEq)]
pub enum Fused {
    /// `[E, 2I, H]` in halves.
    Rows,
    /// `[E, H, 2I]` in halves.
    Columns,
    /// `[E, H, 2I]`, interleaved.
    Interleaved,
}

#[derive(Clone, Copy)]
pub struct Family {
    /// Values of `model_type`; the first names the family.
    pub types: &'static [&'static str],
    /// The name of the block in released files. transformers may also save it as `mlp`.
    pub block: &'static str,
    pub width: &'static str,
    pub sparse: Sparse,
    pub shared: Shared,
    pub fused: Fused,
    pub scoring: Scoring,
    pub selection_bias: bool,
    pub renormalize: Setting<bool>,
    pub epsilon: f32,
    pub scale: Setting<f64>,
    /// Groups, and how many are kept.
    pub groups: Setting<(usize, usize)>,
    pub weight_on_input: bool,
    /// The activation, if it is not `hidden_act`.
    pub activation: Option<&'static str>,
    /// Whether the router and the experts must have biases.
    pub biased: bool,
    /// The default number of first layers that route by token id.
    pub hash_layers: usize,
}

const MIXTRAL: Family = Family {
    types: &["mixtral"],
    block: "block_sparse_moe",
    width: "intermediate_size",
    sparse: Sparse::All,
    shared: Shared::None,
    fused: Fused::Rows,
    scoring: Softmax,
    selection_bias: false,
    renormalize: Always(true),
    epsilon: 0.0,
    scale: Always(1.0),
    groups: Always((1, 1)),
    weight_on_input: false,
    activation: None,
    biased: false,
    hash_layers: 0,
};

const QWEN3: Family = Family {
    types: &["qwen3_moe"],
    block: "mlp",
    width: "moe_intermediate_size",
    sparse: Sparse::Every("decoder_sparse_step"),
    renormalize: Default(false),
    ..MIXTRAL
};

const QWEN2: Family = Family {
    types: &["qwen2_moe"],
    shared: Shared::Gated("shared_expert_intermediate_size"),
    ..QWEN3
};

const DEEPSEEK_V3: Family = Family {
    types: &["deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k25"],
    sparse: Sparse::After(3),
    shared: Shared::Count(1),
    scoring: Sigmoid,
    selection_bias: true,
    renormalize: Default(true),
    epsilon: 1e-20,
    scale: Default(2.5),
    groups: Default((8, 4)),
    ..QWEN3
};

const GLM: Family = Family {
    types: &["glm4_moe"],
    sparse: Sparse::After(1),
    scale: Default(1.0),
    groups: Default((1, 1)),
    ..DEEPSEEK_V3
};

pub const FAMILIES: [Family; 17] = [
    MIXTRAL,
    QWEN2,
    QWEN3,
    Family {
        types: &["qwen3_next"],
        renormalize: Default(true),
        ..QWEN2
    },
    Family {
        types: &["qwen3_5_moe", "qwen3_5_moe_text"],
        sparse: Sparse::All,
        renormalize: Always(true),
        ..QWEN2
    },
    Family {
        types: &["olmoe"],
        width: "intermediate_size",
        sparse: Sparse::All,
        ..QWEN3
    },
    Family {
        types: &["deepseek_v2"],
        sparse: Sparse::After(0),
        shared: Shared::Count(2),
        scoring: Softmax,
        selection_bias: false,
        renormalize: Default(false),
        ..GLM
    },
    DEEPSEEK_V3,
    Family {
        types: &["deepseek_v4"],
        block: "ffn",
        sparse: Sparse::All,
        scoring: SqrtSoftplus,
        renormalize: Always(true),
        scale: Default(1.5),
        groups: Always((1, 1)),
        activation: Some("clamped_swiglu"),
        hash_layers: 3,
        ..DEEPSEEK_V3
    },
    GLM,
    Family {
        types: &["glm4_moe_lite"],
        scale: Default(1.8),
        ..GLM
    },
    Family {
        types: &["glm_moe_dsa"],
        sparse: Sparse::After(3),
        scale: Default(2.5),
        ..GLM
    },
    Family {
        types: &["minimax_m2"],
        scoring: Sigmoid,
        selection_bias: true,
        ..MIXTRAL
    },
    Family {
        types: &["granitemoe"],
        ..MIXTRAL
    },
    Family {
        types: &["granitemoeshared"],
        shared: Shared::Width("shared_intermediate_size"),
        ..MIXTRAL
    },
    Family {
        types: &["gpt_oss"],
        block: "mlp",
        fused: Fused::Interleaved,
        activation: Some("swigluoai"),
        biased: true,
        ..MIXTRAL
    },
    Family {
        types: &["llama4", "llama4_text"],
        block: "feed_forward",
        sparse: Sparse::Every("interleave_moe_layer_step"),
        shared: Shared::Width("intermediate_size"),
        fused: Fused::Columns,
        scoring: Sigmoid,
        renormalize: Always(false),
        weight_on_input: true,
        ..MIXTRAL
    },
];
