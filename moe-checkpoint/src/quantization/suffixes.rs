//! What follows a projection's name in the name of each of its tensors, under each quantizing tool.

use moe_core::backend::Role;

/// The suffix of AWQ's and GPTQ's codes, whose packing only the config tells.
pub const QWEIGHT: &str = ".qweight";
/// The suffix of codes that compressed-tensors has packed into words.
pub const WEIGHT_PACKED: &str = ".weight_packed";

pub const SUFFIXES: &[(&str, Role)] = &[
    (".weight", Role::Weight),
    (QWEIGHT, Role::Weight),
    (WEIGHT_PACKED, Role::Weight),
    // Fused experts are parameters rather than modules, so their names have no dot.
    ("", Role::Weight),
    ("_blocks", Role::Weight),
    (".weight_scale_inv", Role::Scales),
    (".weight_scale", Role::Scales),
    (".scales", Role::Scales),
    (".scale", Role::Scales),
    (".qscale_weight", Role::Scales),
    ("_weight_scale", Role::Scales),
    ("_weight_scale_inv", Role::Scales),
    ("_scales", Role::Scales),
    ("_scale_inv", Role::Scales),
    ("_scale", Role::Scales),
    (".qzeros", Role::Zeros),
    (".weight_zero_point", Role::Zeros),
    (".g_idx", Role::GroupIndex),
    (".weight_g_idx", Role::GroupIndex),
    (".bias", Role::Bias),
    ("_bias", Role::Bias),
    (".weight_shape", Role::DeclaredShape),
    (".weight_scale_2", Role::GLOBAL_SCALE),
    ("_weight_scale_2", Role::GLOBAL_SCALE),
    (".weight_global_scale", Role::GLOBAL_DIVISOR),
    ("_weight_global_scale", Role::GLOBAL_DIVISOR),
    (".input_scale", Role::OfActivations),
    ("_input_scale", Role::OfActivations),
    (".input_scale_ub", Role::OfActivations),
    (".input_zero_point", Role::OfActivations),
    (".input_global_scale", Role::OfActivations),
    ("_input_global_scale", Role::OfActivations),
    (".activation_scale", Role::OfActivations),
    ("_activation_scale", Role::OfActivations),
    (".qscale_act", Role::OfActivations),
    (".output_scale", Role::OfActivations),
    (".output_zero_point", Role::OfActivations),
    (".pre_quant_scale", PRE_QUANT_SCALE),
    ("_pre_quant_scale", PRE_QUANT_SCALE),
    (".svdquant_lora_a", SVD_QUANT),
    (".svdquant_lora_b", SVD_QUANT),
];

const PRE_QUANT_SCALE: Role = Role::Unsupported("a scale of the inputs (pre_quant_scale)");
const SVD_QUANT: Role = Role::Unsupported("SVDQuant");
