//! The one table of what quantizing tools call things: their `quant_method`s and tensor suffixes.
//!
//! [`BUILT_IN`] has the released tools, so that a checkpoint reads the same with any one backend. A
//! backend adds rows with `Backend::conventions`.

use super::{Settings, methods};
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
    /// A variant that this row cannot read. The error is given if no other row can.
    Unknown(Error),
}

/// The suffix of AWQ's and GPTQ's codes, whose packing only the config tells.
pub(super) const QWEIGHT: &str = ".qweight";
/// The suffix of codes that compressed-tensors has packed into words.
pub(super) const WEIGHT_PACKED: &str = ".weight_packed";

pub(super) const BUILT_IN: Conventions = Conventions {
    methods: &[
        QuantMethod {
            names: &["fp8", "fbgemm_fp8"],
            read: methods::fp8,
        },
        QuantMethod {
            names: &["mxfp4"],
            read: methods::mxfp4,
        },
        QuantMethod {
            names: &["awq"],
            read: methods::awq,
        },
        QuantMethod {
            names: &["gptq"],
            read: methods::gptq,
        },
        QuantMethod {
            names: &["compressed-tensors", "compressed_tensors"],
            read: methods::compressed_tensors,
        },
        QuantMethod {
            names: &["modelopt"],
            read: methods::modelopt,
        },
        QuantMethod {
            names: &["mxfp8"],
            read: methods::mxfp8,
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
        (".weight_scale_2", Role::Unsupported("NVFP4")),
        (".weight_global_scale", Role::Unsupported("NVFP4")),
    ],
};

/// The table as it applies to one checkpoint.
pub(crate) struct Dialect {
    /// Each suffix once.
    pub(super) suffixes: Vec<(&'static str, Role)>,
    /// An error here is given only for a projection that is quantized.
    pub(super) schemes: Result<Vec<QuantConfig>>,
    /// Whether the config says that 4-bit codes are E2M1, in a way that its schemes do not show.
    pub(super) says_fp4: bool,
}

impl Dialect {
    /// `added` come before the built-in rows, and may give a suffix another role.
    pub(super) fn new(model: Settings, added: &[&'static Conventions]) -> Self {
        let tables = [added, &[&BUILT_IN]].concat();
        let mut suffixes: Vec<(&str, Role)> = Vec::new();
        for &(suffix, role) in tables.iter().flat_map(|table| table.suffixes) {
            if suffixes.iter().all(|&(known, _)| known != suffix) {
                suffixes.push((suffix, role));
            }
        }
        Self {
            suffixes,
            schemes: schemes(model, &tables),
            says_fp4: says_fp4(model),
        }
    }

    pub(super) fn suffixes_of(&self, role: Role) -> Vec<&'static str> {
        let rows = self.suffixes.iter().filter(|row| row.1 == role);
        rows.map(|row| row.0).collect()
    }
}

/// DeepSeek-V4 calls its method `fp8`, and says in another key that its routed experts are not.
fn says_fp4(model: Settings) -> bool {
    let is = |settings: Settings, key, value| settings.lower_case(key).is_ok_and(|it| it == value);
    let config = model.get("quantization_config").map(|it| model.within(it));
    is(model, "expert_dtype", "fp4") || config.is_some_and(|it| is(it, "quant_method", "mxfp4"))
}

fn schemes(model: Settings, tables: &[&Conventions]) -> Result<Vec<QuantConfig>> {
    let config = model
        .get("quantization_config")
        .or(model.get("compression_config"));
    let Some(config) = config.map(|config| model.within(config)) else {
        return Ok(vec![QuantConfig::default()]);
    };
    let name = config.lower_case("quant_method")?;
    let methods = tables.iter().flat_map(|table| table.methods);
    let mut schemes = Vec::new();
    let mut refusal = methods::unsupported(config, format_args!("method `{name}`"));
    for method in methods.filter(|method| method.names.contains(&name.as_str())) {
        match (method.read)(config)? {
            Schemes::Known(known) => schemes.extend(known),
            Schemes::Unknown(error) => refusal = error,
        }
    }
    if schemes.is_empty() {
        Err(refusal)
    } else {
        Ok(schemes)
    }
}
