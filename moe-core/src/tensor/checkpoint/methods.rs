//! The built-in readers of `quantization_config`, which take from it what tensors cannot tell.

use super::{Schemes, Settings};
use crate::base::{Error, Result, limits};
use crate::tensor::{Packing, QuantConfig};
use std::fmt::Display;

pub(super) fn unsupported(config: Settings, what: impl Display) -> Error {
    let message = format!("quantization {what} is not supported");
    config.blame(Error::unsupported(message))
}

fn unknown(config: Settings, what: impl Display) -> Result<Schemes> {
    Ok(Schemes::Unknown(unsupported(config, what)))
}

fn known(scheme: QuantConfig) -> Result<Schemes> {
    Ok(Schemes::Known(vec![scheme]))
}

fn float_codes() -> QuantConfig {
    QuantConfig {
        float: Some(true),
        ..QuantConfig::default()
    }
}

fn integer_codes(config: Settings) -> Result<QuantConfig> {
    Ok(QuantConfig {
        bits: config.count("bits", 64)?,
        group: group_size(config)?,
        ..QuantConfig::default()
    })
}

pub(super) fn fp8(config: Settings) -> Result<Schemes> {
    let format = config.lower_case("fmt")?;
    if !matches!(format.as_str(), "" | "e4m3" | "e4m3fn" | "float8_e4m3fn") {
        return unknown(config, format_args!("FP8 format {format}"));
    }
    known(QuantConfig {
        block: block(config, "weight_block_size")?,
        ..float_codes()
    })
}

pub(super) fn mxfp4(_: Settings) -> Result<Schemes> {
    known(float_codes())
}

pub(super) fn mxfp8(config: Settings) -> Result<Schemes> {
    unknown(config, "MXFP8")
}

pub(super) fn modelopt(config: Settings) -> Result<Schemes> {
    let algorithm = config.text("quant_algo")?.unwrap_or("NVFP4");
    if !algorithm.eq_ignore_ascii_case("fp8") {
        return unknown(config, format_args!("modelopt {algorithm}"));
    }
    known(float_codes())
}

pub(super) fn awq(config: Settings) -> Result<Schemes> {
    let packing = match format_under(config, "version")?.as_str() {
        "" | "gemm" => Packing::AwqGemm,
        "gemv" => Packing::AwqGemv,
        other => return unknown(config, format_args!("AWQ version {other}")),
    };
    known(QuantConfig {
        packing,
        zero_point: config.flag("zero_point")?,
        ..integer_codes(config)?
    })
}

pub(super) fn gptq(config: Settings) -> Result<Schemes> {
    let format = format_under(config, "checkpoint_format")?;
    if config.flag("is_marlin_format")? == Some(true) {
        return unknown(config, "GPTQ format marlin");
    }
    let packing = match format.as_str() {
        "" | "gptq" => Packing::GptqV1,
        "gptq_v2" => Packing::GptqV2,
        other => return unknown(config, format_args!("GPTQ format {other}")),
    };
    // With static groups the order of activations is used only while quantizing.
    let scattered =
        config.flag("desc_act")? == Some(true) && config.flag("static_groups")? != Some(true);
    let symmetric = config.flag("sym")?;
    // A `dynamic` rule can give some modules another `sym`. Then only their tensors can tell.
    let rules = config.get("dynamic").and_then(|rules| rules.as_object());
    let differs = |rule| {
        config
            .within(rule)
            .flag("sym")
            .is_ok_and(|own| own.is_some() && own != symmetric)
    };
    let is_uniform = !rules.is_some_and(|rules| rules.values().any(differs));
    let zero_point = symmetric.filter(|_| is_uniform).map(|symmetric| !symmetric);
    known(QuantConfig {
        packing,
        zero_point,
        scattered,
        ..integer_codes(config)?
    })
}

/// AWQ and GPTQ name their layout under a key of their own, or else under `format`.
fn format_under(config: Settings, key: &str) -> Result<String> {
    let own = config.lower_case(key)?;
    let common = config.lower_case("format")?;
    Ok(if own.is_empty() { common } else { own })
}

pub(super) fn compressed_tensors(config: Settings) -> Result<Schemes> {
    const FORMATS: [&str; 7] = [
        "pack-quantized",
        "int-quantized",
        "float-quantized",
        "naive-quantized",
        "mxfp4-pack-quantized",
        "dense",
        "mixed-precision",
    ];
    let groups = config
        .get("config_groups")
        .and_then(|groups| groups.as_object());
    let mut schemes = Vec::new();
    let mut refusal = None;
    for group in groups.into_iter().flat_map(|groups| groups.values()) {
        let group = config.within(group);
        let Some(weights) = group.get("weights") else {
            continue;
        };
        let format = group
            .text("format")?
            .or(config.text("format")?)
            .unwrap_or(FORMATS[0]);
        if !FORMATS
            .iter()
            .any(|known| known.eq_ignore_ascii_case(format))
        {
            refusal = Some(unsupported_format(config, format));
            continue;
        }
        let scheme = compressed_weights(config.within(weights))?;
        if !schemes.contains(&scheme) {
            schemes.push(scheme);
        }
        if schemes.len() > limits::SCHEMES {
            let expected = format!("at most {} different ones", limits::SCHEMES);
            return Err(config.unexpected("config_groups", expected));
        }
    }
    let transforms = config
        .get("transform_config")
        .and_then(|transforms| transforms.as_object());
    if transforms.is_some_and(|transforms| !transforms.is_empty()) {
        return Err(unsupported(config, "with a transform_config"));
    }
    if schemes.is_empty() {
        let no_group = || config.unexpected("config_groups", "a group with `weights`");
        return Ok(Schemes::Unknown(refusal.unwrap_or_else(no_group)));
    }
    Ok(Schemes::Known(schemes))
}

/// Adds the name by which users know the format.
fn unsupported_format(config: Settings, format: &str) -> Error {
    let usual_name = match format {
        _ if format.starts_with("nvfp4") => " (NVFP4)",
        _ if format.starts_with("mxfp8") => " (MXFP8)",
        _ => "",
    };
    unsupported(config, format_args!("format {format}{usual_name}"))
}

/// The scheme in the `weights` of one of compressed-tensors' groups.
fn compressed_weights(weights: Settings) -> Result<QuantConfig> {
    let group = match weights.lower_case("strategy")?.as_str() {
        "channel" => Some(usize::MAX),
        _ => group_size(weights)?,
    };
    let kind = weights.text("type")?;
    let order = weights.get("actorder");
    Ok(QuantConfig {
        bits: weights.count("num_bits", 64)?,
        float: kind.map(|kind| kind.eq_ignore_ascii_case("float")),
        group,
        block: block(weights, "block_structure")?,
        zero_point: Some(weights.flag("symmetric")? == Some(false)),
        scattered: order.is_some_and(|order| order == "group" || order == true),
        ..QuantConfig::default()
    })
}

fn group_size(config: Settings) -> Result<Option<usize>> {
    match config.number("group_size")? {
        Some(-1.0) => Ok(Some(usize::MAX)),
        Some(_) => config.size(&["group_size"], limits::WIDTH).map(Some),
        None => Ok(None),
    }
}

fn block(config: Settings, key: &str) -> Result<Option<[usize; 2]>> {
    match config.counts(key, limits::WIDTH)?.as_deref() {
        Some(&[outputs, inputs]) => Ok(Some([outputs, inputs])),
        Some(_) => Err(config.unexpected(key, "two sizes")),
        None => Ok(None),
    }
}
