//! The one table of what quantizing tools call things: their `quant_method`s and tensor suffixes.
//!
//! [`BUILT_IN`] has the released tools, so that a checkpoint reads the same with any one backend. A
//! backend adds rows with `Backend::conventions`.

use super::{ModuleRules, Settings, methods};
use crate::base::{Error, Result};
use crate::tensor::{QuantConfig, Role};

/// Rows of the table.
#[derive(Debug)]
pub struct Conventions {
    /// Readers of `quantization_config`. Every row for the config's method is consulted.
    pub methods: &'static [QuantMethod],
    /// What follows a projection's name in the name of each of its tensors.
    pub suffixes: &'static [(&'static str, Role)],
}

/// How to read the `quantization_config` of one tool.
#[derive(Debug)]
pub struct QuantMethod {
    /// Its values of `quant_method`, in lower case.
    pub names: &'static [&'static str],
    /// Takes the `quantization_config`. An error refuses it, whatever other rows say.
    pub read: fn(Settings) -> Result<Schemes>,
}

/// What one row makes of a config.
#[derive(Debug)]
pub enum Schemes {
    /// The schemes that quantized tensors may follow. The first that a projection fits applies.
    Known(Vec<QuantConfig>),
    /// The usual scheme, and rules that give some modules another.
    ByModule(QuantConfig, ModuleRules),
    /// A variant that this row cannot read. The error is given if no other row can.
    Unknown(Error),
}

/// The suffix of AWQ's and GPTQ's codes, whose packing only the config tells.
pub(super) const QWEIGHT: &str = ".qweight";
/// The suffix of codes that compressed-tensors has packed into words.
pub(super) const WEIGHT_PACKED: &str = ".weight_packed";

/// ModelOpt's own name for its method, and those that hosts give it.
pub(super) const MODELOPT: [&str; 5] = [
    "modelopt",
    "modelopt_fp4",
    "modelopt_fp8",
    "modelopt_mxfp8",
    "modelopt_mixed",
];

pub(super) const BUILT_IN: Conventions = Conventions {
    methods: &[
        QuantMethod {
            names: &["fp8", "fbgemm_fp8"],
            read: methods::fp8,
        },
        QuantMethod {
            names: &["mxfp4", "mxfp8"],
            read: methods::microscaled,
        },
        QuantMethod {
            names: &["awq"],
            read: methods::awq,
        },
        QuantMethod {
            names: &["gptq"],
            read: methods::gptq::read,
        },
        QuantMethod {
            names: &["compressed-tensors", "compressed_tensors"],
            read: methods::compressed::read,
        },
        QuantMethod {
            names: &MODELOPT,
            read: methods::modelopt::read,
        },
        QuantMethod {
            names: &["auto-round", "auto_round", "intel/auto-round"],
            read: methods::auto_round::read,
        },
        QuantMethod {
            names: &["quark"],
            read: methods::quark::read,
        },
        QuantMethod {
            names: &["w4afp8"],
            read: methods::w4afp8,
        },
    ],
    suffixes: &[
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
    ],
};

const PRE_QUANT_SCALE: Role = Role::Unsupported("a scale of the inputs (pre_quant_scale)");
const SVD_QUANT: Role = Role::Unsupported("SVDQuant");
