//! The readers of each tool's `quantization_config`, which take from it what tensors cannot tell.

mod auto_round;
mod compressed;
mod gptq;
pub mod modelopt;
mod quark;

use super::Schemes;
use crate::files::{Settings, limits};
use moe_core::backend::QuantConfig;
use moe_core::{Error, Packing, Result};
use std::fmt::Display;

/// ModelOpt's own name for its method, and the names that hosts give it.
pub const MODELOPT: [&str; 5] = [
    "modelopt",
    "modelopt_fp4",
    "modelopt_fp8",
    "modelopt_mxfp8",
    "modelopt_mixed",
];

/// Reads a `quantization_config` whose `quant_method`, in lower case, is `method`. An unknown method has no
/// schemes.
pub fn read(method: &str, config: Settings) -> Result<Schemes> {
    match method {
        "fp8" | "fbgemm_fp8" => fp8(config),
        // The tensors of these formats tell all else.
        "mxfp4" | "mxfp8" => known(float_codes()),
        "awq" => awq(config),
        "gptq" => gptq::read(config),
        "compressed-tensors" | "compressed_tensors" => compressed::read(config),
        "auto-round" | "auto_round" | "intel/auto-round" => auto_round::read(config),
        "quark" => quark::read(config),
        "w4afp8" => w4afp8(config),
        _ if MODELOPT.contains(&method) => modelopt::read(config),
        _ => Ok(Schemes::Known(Vec::new())),
    }
}

/// The group, or the side of a block, where NVIDIA's tools state none.
const USUAL_GROUP: usize = 128;

pub fn unsupported(config: Settings, what: impl Display) -> Error {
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
        float: Some(false),
        group: group_size(config)?,
        ..QuantConfig::default()
    })
}

fn fp8(config: Settings) -> Result<Schemes> {
    let format = config.lower_case("fmt")?;
    if !matches!(format.as_str(), "" | "e4m3" | "e4m3fn" | "float8_e4m3fn") {
        return unknown(config, format_args!("FP8 format {format}"));
    }
    known(QuantConfig {
        block: block(config, "weight_block_size")?,
        ..float_codes()
    })
}

/// Routed experts in signed int4, and all else in FP8.
fn w4afp8(config: Settings) -> Result<Schemes> {
    let block = block(config, "weight_block_size")?;
    let fp8 = fp8_in(block.unwrap_or([USUAL_GROUP; 2]));
    Ok(Schemes::Known(vec![signed_int4(config)?, fp8]))
}

fn fp8_in(block: [usize; 2]) -> QuantConfig {
    QuantConfig {
        block: Some(block),
        ..float_codes()
    }
}

fn signed_int4(config: Settings) -> Result<QuantConfig> {
    Ok(QuantConfig {
        packing: Packing::Signed,
        float: Some(false),
        bits: Some(4),
        group: group_size(config)?.or(Some(USUAL_GROUP)),
        ..QuantConfig::default()
    })
}

fn awq(config: Settings) -> Result<Schemes> {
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

/// AWQ and GPTQ name their layout under a key of their own, or else under `format`.
fn format_under(config: Settings, key: &str) -> Result<String> {
    let own = config.lower_case(key)?;
    let common = config.lower_case("format")?;
    Ok(if own.is_empty() { common } else { own })
}

/// Adds a scheme that is listed under `key`, unless it is there already.
fn add_scheme(
    schemes: &mut Vec<QuantConfig>,
    scheme: QuantConfig,
    config: Settings,
    key: &str,
) -> Result<()> {
    if !schemes.contains(&scheme) {
        schemes.push(scheme);
    }
    if schemes.len() > limits::SCHEMES {
        let expected = format!("at most {} different ones", limits::SCHEMES);
        return Err(config.unexpected(key, expected));
    }
    Ok(())
}

/// `usual`, with what a rule for some modules says of their integers.
fn overridden(usual: QuantConfig, rule: Settings) -> Result<QuantConfig> {
    let symmetric = rule.flag("sym")?;
    Ok(QuantConfig {
        bits: rule.count("bits", 64)?.or(usual.bits),
        float: Some(false),
        group: group_size(rule)?.or(usual.group),
        zero_point: symmetric.map(|symmetric| !symmetric).or(usual.zero_point),
        ..usual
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
