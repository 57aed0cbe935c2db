//! Intel's auto-round, which writes GPTQ's or AWQ's tensors.

use super::{overridden, unknown, unsupported};
use crate::files::Settings;
use crate::quantization::{ModuleRules, Schemes};
use moe_core::backend::QuantConfig;
use moe_core::{Packing, Result};

/// A key of `extra_config` with any of these is a regular expression, and otherwise a name.
const SPECIAL: [char; 10] = ['*', '^', '$', '|', '(', ')', '[', '?', '+', '\\'];

pub fn read(config: Settings) -> Result<Schemes> {
    let packing = match config.lower_case("packing_format")?.as_str() {
        "" | "auto_round:auto_gptq" | "auto_round:gptq" => Packing::GptqV1,
        "auto_round" | "auto_round:gptqmodel" => Packing::GptqV2,
        "auto_round:auto_awq" | "auto_round:awq" => Packing::AwqGemm,
        other => return unknown(config, format_args!("auto-round packing {other}")),
    };
    let apply = |scheme: QuantConfig, rule: Settings| match rule.lower_case("data_type")? {
        kind if kind.is_empty() || kind.starts_with("int") => overridden(scheme, rule),
        kind => Err(unsupported(config, format_args!("auto-round type {kind}"))),
    };
    let unstated = QuantConfig {
        packing,
        ..QuantConfig::default()
    };
    let usual = apply(unstated, config)?;

    let mut rules = ModuleRules::new(config, "extra_config");
    for (key, rule) in config.members("extra_config") {
        // Such rules leave modules in floats, which their tensors show.
        if rule.count("bits", 64)?.is_some_and(|bits| bits >= 16) {
            continue;
        }
        match key.contains(SPECIAL) {
            true => rules.add_pattern(key.into(), apply(usual, rule))?,
            false => rules.add_name(key, apply(usual, rule)),
        }
    }
    Ok(Schemes::ByModule(usual, rules))
}
