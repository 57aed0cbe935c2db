//! The form in which each kind of module is stored, going by a config alone.
//!
//! Loading leaves much of this to the tensors. Here, names of algorithms and lists of modules stand in
//! for them.

use super::form::{ALL, Codes, Form};
use crate::checkpoint::Checkpoint;
use crate::files::Settings;
use moe_core::backend::QuantConfig;
use moe_core::{Dtype, Error, Packing, Result};

/// The keys under which quantizers list what they leave in floats.
const EXCLUSIONS: [&str; 5] = [
    "modules_to_not_convert",
    "ignore",
    "ignored_layers",
    "exclude",
    "exclude_modules",
];

/// The kinds of module that a quantizer may treat differently.
#[derive(Clone, Copy, PartialEq)]
pub enum Module {
    RoutedExperts,
    SharedExpert,
    DenseMlp,
    Attention,
}

impl Module {
    /// What most families call one of these in a layer.
    fn name(self, layer: usize) -> String {
        let within = match self {
            Self::RoutedExperts => "mlp.experts.0.down_proj",
            Self::SharedExpert => "mlp.shared_experts.down_proj",
            Self::DenseMlp => "mlp.down_proj",
            Self::Attention => "self_attn.o_proj",
        };
        format!("model.layers.{layer}.{within}")
    }

    /// Whether a name or a pattern is about this kind. Families differ in all but these words.
    fn is_in(self, text: &str) -> bool {
        let has = |word| text.contains(word);
        match self {
            Self::RoutedExperts => has("experts") && !has("shared"),
            Self::SharedExpert => has("shared_") && !has("shared_expert_gate"),
            Self::DenseMlp => has("mlp") && has("down") && !has("expert"),
            Self::Attention => has("self_attn") && !has("norm") && !has("index"),
        }
    }
}

/// The form of whatever is not quantized.
pub fn floats(checkpoint: &Checkpoint) -> Result<Form> {
    let config = checkpoint.settings();
    let stated = config.text("dtype")?.or(config.text("torch_dtype")?);
    Ok(Form::Floats(match stated {
        Some("float32") => Dtype::F32,
        Some("float16") => Dtype::F16,
        _ => Dtype::BF16,
    }))
}

/// The form of a kind of module in a layer.
pub fn of(checkpoint: &Checkpoint, module: Module, layer: usize) -> Result<Form> {
    let is_routed = module == Module::RoutedExperts;
    let config = checkpoint.quantization()?;
    // A model that ModelOpt has converted keeps the keys of its first release, so those come second.
    if is_routed
        && let Some(config) = config
        && names_nvfp4_for_experts(config)?
    {
        return Ok(Form::Codes(NVFP4));
    } else if is_routed && checkpoint.says_fp4() {
        return Ok(Form::Codes(MXFP4));
    }
    let Some(config) = config else {
        return floats(checkpoint);
    };
    let Some(algorithm) = algorithm_of(config, module)? else {
        return floats(checkpoint);
    };
    // Of several schemes, the routed experts have the narrowest, since they are most of a model.
    let mut schemes = checkpoint.quantization.schemes_of(&module.name(layer))?;
    schemes.sort_by_key(|scheme| scheme.bits.unwrap_or(8));
    let scheme = if is_routed {
        schemes.first()
    } else {
        schemes.last()
    };
    let scheme = scheme.copied().unwrap_or_default();
    let codes = match scheme.float {
        Some(true) => float_codes(scheme, &algorithm),
        _ => integer_codes(scheme, &algorithm),
    };
    codes.map(Form::Codes).map_err(|error| config.blame(error))
}

fn names_nvfp4_for_experts(config: Settings) -> Result<bool> {
    let names = [
        config.lower_case("moe_quant_algo")?,
        algorithm_of(config, Module::RoutedExperts)?.unwrap_or_default(),
    ];
    Ok(names.iter().any(|name| name.contains("nvfp4")))
}

/// The quantizer's name for what it has done to a kind of module, unless it has left that alone.
fn algorithm_of(config: Settings, module: Module) -> Result<Option<String>> {
    let mut listed = config.members("quantized_layers").peekable();
    if listed.peek().is_some() {
        let own = listed.find(|(name, _)| module.is_in(name));
        return own.map(|(_, own)| own.lower_case("quant_algo")).transpose();
    }
    // A list that names routed experts does so for a few layers.
    if module != Module::RoutedExperts && is_left_out(config, module) {
        return Ok(None);
    }
    let names = [
        config.lower_case("quant_method")?,
        config.lower_case("quant_algo")?,
    ];
    // ModelOpt names no algorithm where it has quantized only the cache of attention.
    let is_idle =
        names[1].is_empty() && names[0].is_empty() && config.get("kv_cache_quant_algo").is_some();
    Ok((!is_idle).then(|| names.join(" ")))
}

fn is_left_out(config: Settings, module: Module) -> bool {
    let mut excluded = EXCLUSIONS.iter().flat_map(|key| texts(config, key));
    let mut rules = config.members("dynamic").map(|(pattern, _)| pattern);
    let groups = config.members("config_groups");
    let targets = Vec::from_iter(groups.flat_map(|(_, group)| texts(group, "targets")));
    let is_target = |target: &&str| *target == "Linear" || module.is_in(target);
    excluded.any(|text| module.is_in(text))
        || rules.any(|pattern| pattern.starts_with("-:") && module.is_in(pattern))
        || (!targets.is_empty() && !targets.iter().any(is_target))
}

/// The strings in the list under a key.
fn texts<'a>(config: Settings<'a>, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let list = config.get(key).and_then(|it| it.as_array());
    list.into_iter().flatten().filter_map(|it| it.as_str())
}

const MXFP4: Codes = Codes {
    format: "mxfp4",
    bits: 4,
    block: [1, 32],
    scales: Dtype::U8,
    has_zeros: false,
};

const NVFP4: Codes = Codes {
    format: "nvfp4",
    block: [1, 16],
    scales: Dtype::F8E4M3,
    ..MXFP4
};

const MXFP8: Codes = Codes {
    format: "fp8",
    bits: 8,
    ..MXFP4
};

fn float_codes(scheme: QuantConfig, algorithm: &str) -> Result<Codes> {
    let has = |word| algorithm.contains(word);
    let fp8 = |block: [usize; 2], scales| match block.contains(&0) {
        true => Err(Error::mismatch(
            "block",
            "two sizes from 1",
            format_args!("{block:?}"),
        )),
        false => Ok(Codes {
            block,
            scales,
            ..MXFP8
        }),
    };
    let bits = scheme.bits.unwrap_or(if has("fp4") { 4 } else { 8 });
    match (bits, scheme.block, scheme.group) {
        (4, _, Some(16)) => Ok(NVFP4),
        (4, ..) if has("nvfp4") || has("modelopt_fp4") => Ok(NVFP4),
        (4, ..) => Ok(MXFP4),
        (8, Some([1, 32]), _) | (8, None, Some(32)) => Ok(MXFP8),
        (8, ..) if has("mxfp8") => Ok(MXFP8),
        // Blocks have F32 scales, and groups within a row those of the model's own type.
        (8, Some(block @ [1, _]), _) => fp8(block, Dtype::BF16),
        (8, Some(block), _) => fp8(block, Dtype::F32),
        (8, None, Some(group)) => fp8([1, group], Dtype::BF16),
        (8, ..) if has("channel") || has("fbgemm") => fp8([1, ALL], Dtype::F32),
        (8, ..) => fp8([ALL, ALL], Dtype::F32),
        _ => Err(Error::mismatch("bits", "4 or 8", bits)),
    }
}

fn integer_codes(scheme: QuantConfig, algorithm: &str) -> Result<Codes> {
    let is_gptq = matches!(scheme.packing, Packing::GptqV1 | Packing::GptqV2);
    let is_awq = matches!(scheme.packing, Packing::AwqGemm | Packing::AwqGemv);
    let is_asymmetric = scheme.zero_point == Some(true);
    let (format, bits, has_zeros) = match scheme.bits {
        // GPTQ and AWQ have zero points even where they are symmetric.
        Some(4) | None if is_gptq || is_awq => ("awq", 4, true),
        Some(4) if is_asymmetric => ("awq", 4, true),
        Some(4) => ("k2", 4, false),
        Some(8) if !is_awq && (is_gptq || !is_asymmetric) => ("int8", 8, is_asymmetric),
        bits => {
            let bits = bits.map_or("an unstated number of".into(), |bits| bits.to_string());
            let kind = if is_asymmetric {
                " with zero points"
            } else {
                ""
            };
            let message = format!("{} in {bits} bits{kind} is not supported", algorithm.trim());
            return Err(Error::unsupported(message));
        }
    };
    Ok(Codes {
        format,
        bits,
        block: [1, scheme.group.unwrap_or(ALL)],
        scales: match scheme.packing {
            Packing::Signed => Dtype::F32,
            _ => Dtype::BF16,
        },
        has_zeros,
    })
}
