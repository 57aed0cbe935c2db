//! GPTQ, with GPTQModel's `dynamic` rules.

use super::{format_under, overridden, unknown};
use crate::files::Settings;
use crate::quantization::{ModuleRules, Schemes};
use moe_core::backend::QuantConfig;
use moe_core::{Packing, Result};

pub fn read(config: Settings) -> Result<Schemes> {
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
    let has_static_groups = config.flag("static_groups")? == Some(true);
    let apply = |scheme: QuantConfig, rule: Settings| {
        let is_reordered = rule.flag("desc_act")?.unwrap_or(scheme.scattered);
        Ok(QuantConfig {
            scattered: is_reordered && !has_static_groups,
            ..overridden(scheme, rule)?
        })
    };
    let unstated = QuantConfig {
        packing,
        ..QuantConfig::default()
    };
    let usual = apply(unstated, config)?;

    let mut rules = ModuleRules::new(config, "dynamic");
    for (pattern, rule) in config.members("dynamic") {
        // Such patterns leave modules in floats, which their tensors show.
        if pattern.starts_with("-:") {
            continue;
        }
        let pattern = pattern.strip_prefix("+:").unwrap_or(pattern);
        rules.add_pattern(format!("^(?:{pattern})"), apply(usual, rule))?;
    }
    Ok(Schemes::ByModule(usual, rules))
}
