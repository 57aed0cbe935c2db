//! The row of each family. Defaults are those of transformers' config classes, or of vLLM's where
//! transformers has none.

use super::Setting::{Always, Default};
use super::{Family, Function, Fused, Shared, Sparse, Wrapper};
use moe_core::Scoring::{Sigmoid, Softmax, SparseMixer, SqrtSoftplus};

const MIXTRAL: Family = Family {
    types: &["mixtral"],
    renamed: &[],
    fixed: &[],
    width: "intermediate_size",
    sparse: Sparse::All,
    shared: Shared::None,
    fused: Fused::Rows,
    function: Function::Named("hidden_act", "silu"),
    wrapper: Wrapper::Nothing,
    scoring: Softmax,
    selection_bias: Always(false),
    renormalize: Always(true),
    epsilon: 0.0,
    least_divisor: Always(0.0),
    scale: Always(1.0),
    groups: Always((1, 1)),
    sums_best_two: false,
    weight_on_input: false,
    biased: false,
    hash_layers: 0,
    first_image_id: Always(0),
};

const QWEN3: Family = Family {
    types: &["qwen3_moe"],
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

const QWEN4: Family = Family {
    types: &["qwen4_moe", "qwen4_moe_text"],
    sparse: Sparse::All,
    renormalize: Default(true),
    ..QWEN2
};

const OLMOE: Family = Family {
    types: &["olmoe"],
    renormalize: Default(false),
    ..MIXTRAL
};

const GRANITE_SHARED: Family = Family {
    types: &["granitemoeshared"],
    shared: Shared::Width("shared_intermediate_size"),
    ..MIXTRAL
};

const GLM: Family = Family {
    types: &["glm4_moe"],
    sparse: Sparse::After(1),
    shared: Shared::Count(1),
    scoring: Sigmoid,
    selection_bias: Always(true),
    renormalize: Default(true),
    epsilon: 1e-20,
    scale: Default(1.0),
    groups: Default((1, 1)),
    ..QWEN3
};

const DEEPSEEK_V3: Family = Family {
    types: &["deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k25"],
    fixed: &[("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")],
    sparse: Sparse::After(3),
    scale: Default(2.5),
    groups: Default((8, 4)),
    ..GLM
};

const DEEPSEEK_V4: Family = Family {
    types: &["deepseek_v4"],
    fixed: &[
        ("scoring_func", "sqrtsoftplus"),
        ("topk_method", "noaux_tc"),
    ],
    sparse: Sparse::All,
    function: Function::Always("clamped_swiglu"),
    scoring: SqrtSoftplus,
    renormalize: Always(true),
    scale: Default(1.5),
    groups: Always((1, 1)),
    hash_layers: 3,
    first_image_id: Always(129_257),
    ..GLM
};

const KIMI_LINEAR: Family = Family {
    types: &["kimi_linear"],
    renamed: &[
        ("num_experts_per_tok", "num_experts_per_token"),
        ("n_shared_experts", "num_shared_experts"),
        ("norm_topk_prob", "moe_renormalize"),
        ("n_group", "num_expert_group"),
    ],
    fixed: &[("moe_router_activation_func", "sigmoid")],
    function: Function::Kimi,
    wrapper: Wrapper::Latent(
        "routed_expert_hidden_size",
        ["routed_expert_down_proj", "routed_expert_up_proj"],
    ),
    scale: Default(2.446),
    ..GLM
};

const MINIMAX_M2: Family = Family {
    types: &["minimax_m2"],
    scoring: Sigmoid,
    selection_bias: Always(true),
    ..MIXTRAL
};

const MISTRAL4: Family = Family {
    types: &["mistral4"],
    sparse: Sparse::After(0),
    scoring: Softmax,
    selection_bias: Always(false),
    sums_best_two: true,
    ..GLM
};

pub const FAMILIES: &[Family] = &[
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
        renormalize: Always(true),
        ..QWEN4
    },
    Family {
        types: &["qwen3_vl_moe", "qwen3_vl_moe_text"],
        fused: Fused::RowsOrColumns,
        renormalize: Always(true),
        ..QWEN3
    },
    QWEN4,
    Family {
        types: &["qwen4_exp", "qwen4_exp_text"],
        ..QWEN4
    },
    Family {
        types: &["mellum"],
        renormalize: Default(true),
        ..QWEN3
    },
    OLMOE,
    Family {
        types: &["flex_olmo"],
        ..OLMOE
    },
    Family {
        types: &["deepseek_v2"],
        fixed: &[("scoring_func", "softmax"), ("norm_topk_prob", "false")],
        sparse: Sparse::After(0),
        shared: Shared::Count(2),
        scoring: Softmax,
        selection_bias: Always(false),
        renormalize: Default(false),
        ..GLM
    },
    DEEPSEEK_V3,
    DEEPSEEK_V4,
    Family {
        types: &["deepseek_v41", "deepseek_v41_text"],
        renormalize: Default(true),
        scale: Default(1.0),
        hash_layers: 0,
        first_image_id: Default(129_264),
        ..DEEPSEEK_V4
    },
    KIMI_LINEAR,
    Family {
        types: &["kimi_k3", "kimi_k31"],
        sparse: Sparse::After(0),
        shared: Shared::Count(0),
        scale: Default(1.0),
        ..KIMI_LINEAR
    },
    Family {
        types: &["bailing_hybrid"],
        fixed: &[("score_function", "sigmoid")],
        sparse: Sparse::After(2),
        function: Function::LimitByLayer([
            "expert_swiglu_limit_list",
            "share_expert_swiglu_limit_list",
        ]),
        wrapper: Wrapper::Nothing,
        scale: Default(2.5),
        groups: Default((8, 4)),
        ..KIMI_LINEAR
    },
    GLM,
    Family {
        types: &["glm4_moe_lite"],
        scale: Default(1.8),
        ..GLM
    },
    Family {
        types: &["glm4v_moe", "glm4v_moe_text"],
        ..GLM
    },
    Family {
        types: &["glm_moe_dsa"],
        sparse: Sparse::After(3),
        scale: Default(2.5),
        ..GLM
    },
    Family {
        types: &["glm5_next", "glm5_next_text"],
        fixed: &[("hidden_act", "silu")],
        sparse: Sparse::After(3),
        function: Function::Always("clamped_swiglu"),
        scale: Default(2.5),
        ..GLM
    },
    Family {
        types: &["dots1"],
        sparse: Sparse::After(0),
        renormalize: Default(false),
        ..GLM
    },
    Family {
        types: &["solar_open"],
        sparse: Sparse::All,
        ..GLM
    },
    Family {
        types: &["minicpm5_moe"],
        scale: Default(3.66),
        ..GLM
    },
    Family {
        types: &["exaone_moe"],
        renamed: &[("n_shared_experts", "num_shared_experts")],
        scale: Default(2.5),
        ..GLM
    },
    Family {
        types: &["afmoe"],
        renamed: &[
            ("n_shared_experts", "num_shared_experts"),
            ("first_k_dense_replace", "num_dense_layers"),
            ("routed_scaling_factor", "route_scale"),
        ],
        fixed: &[("score_func", "sigmoid"), ("route_norm", "true")],
        shared: Shared::Count(2),
        renormalize: Always(true),
        groups: Always((1, 1)),
        ..GLM
    },
    Family {
        types: &["mimo_v2_flash", "mimo_v2"],
        shared: Shared::None,
        ..GLM
    },
    Family {
        types: &["nemotron_h"],
        sparse: Sparse::Pattern,
        shared: Shared::Width("moe_shared_expert_intermediate_size"),
        function: Function::Named("mlp_hidden_act", "relu2"),
        wrapper: Wrapper::Latent("moe_latent_size", ["fc1_latent_proj", "fc2_latent_proj"]),
        ..GLM
    },
    MISTRAL4,
    Family {
        types: &["mistral_large4", "mistral_large4_text"],
        sparse: Sparse::After(1),
        renormalize: Always(true),
        ..MISTRAL4
    },
    Family {
        types: &["hunyuan_v1_moe"],
        renamed: &[("num_experts_per_tok", "moe_topk")],
        fixed: &[("use_mixed_mlp_moe", "true")],
        shared: Shared::Width("intermediate_size"),
        ..MIXTRAL
    },
    Family {
        types: &["hy_v3"],
        renamed: &[
            ("n_shared_experts", "num_shared_experts"),
            ("routed_scaling_factor", "router_scaling_factor"),
        ],
        fixed: &[("route_norm", "true")],
        renormalize: Always(true),
        scale: Default(2.826),
        groups: Always((1, 1)),
        ..GLM
    },
    Family {
        types: &["hy_v4", "hy_v4_vl", "hy_v4_vl_text"],
        function: Function::ClampedIfRouted,
        scale: Default(2.827),
        ..GLM
    },
    Family {
        types: &["lfm2_moe"],
        renamed: &[("first_k_dense_replace", "num_dense_layers")],
        sparse: Sparse::After(2),
        shared: Shared::None,
        function: Function::Always("silu"),
        selection_bias: Default(true),
        epsilon: 1e-6,
        groups: Always((1, 1)),
        ..GLM
    },
    Family {
        types: &["ernie4_5_moe"],
        renamed: &[
            ("num_experts", "moe_num_experts"),
            ("num_experts_per_tok", "moe_k"),
            ("n_shared_experts", "moe_num_shared_experts"),
            ("use_expert_bias", "moe_use_aux_free"),
        ],
        width: "moe_intermediate_size",
        sparse: Sparse::EveryBetween("moe_layer_interval"),
        shared: Shared::Count(2),
        selection_bias: Default(true),
        least_divisor: Default(1e-12),
        ..MIXTRAL
    },
    Family {
        types: &["minimax", "minimax_text_01", "minimax_m1"],
        ..MIXTRAL
    },
    MINIMAX_M2,
    Family {
        types: &["minimax_m3_vl", "minimax_m3_vl_text", "minimax_m3_text"],
        shared: Shared::Width("shared_intermediate_size"),
        function: Function::Always("swigluoai"),
        scale: Default(2.0),
        ..MINIMAX_M2
    },
    Family {
        types: &["step3p5", "step3p7"],
        renamed: &[
            ("num_experts", "moe_num_experts"),
            ("num_experts_per_tok", "moe_top_k"),
            ("routed_scaling_factor", "moe_router_scaling_factor"),
            ("share_expert_dim", "share_expert_dims"),
        ],
        fixed: &[
            ("moe_router_activation", "sigmoid"),
            ("norm_expert_weight", "true"),
        ],
        width: "moe_intermediate_size",
        sparse: Sparse::After(3),
        shared: Shared::Width("share_expert_dim"),
        function: Function::LimitByLayer(["swiglu_limits", "swiglu_limits_shared"]),
        scale: Default(1.0),
        ..MINIMAX_M2
    },
    Family {
        types: &["granitemoe"],
        ..MIXTRAL
    },
    GRANITE_SHARED,
    Family {
        types: &["granitemoehybrid"],
        ..GRANITE_SHARED
    },
    Family {
        types: &["granitemoe_swa"],
        ..GRANITE_SHARED
    },
    Family {
        types: &["gemma4", "gemma4_text"],
        renamed: &[("num_experts_per_tok", "top_k_experts")],
        width: "moe_intermediate_size",
        function: Function::Named("hidden_activation", "gelu_tanh"),
        wrapper: Wrapper::Norms,
        ..MIXTRAL
    },
    Family {
        types: &["phimoe"],
        fixed: &[("num_experts_per_tok", "2")],
        scoring: SparseMixer,
        renormalize: Always(false),
        ..MIXTRAL
    },
    Family {
        types: &["jamba"],
        sparse: Sparse::Periodic,
        renormalize: Always(false),
        ..MIXTRAL
    },
    Family {
        types: &["gpt_oss"],
        fused: Fused::Interleaved,
        function: Function::Always("swigluoai"),
        biased: true,
        ..MIXTRAL
    },
    Family {
        types: &["llama4", "llama4_text"],
        sparse: Sparse::Every("interleave_moe_layer_step"),
        shared: Shared::Width("intermediate_size"),
        fused: Fused::Columns,
        scoring: Sigmoid,
        renormalize: Always(false),
        weight_on_input: true,
        ..MIXTRAL
    },
];
