//! AMD's Quark, in MXFP4 and FP8.

use super::{block, float_codes, group_size, unknown, unsupported};
use crate::files::Settings;
use crate::quantization::{ModuleRules, Schemes};
use moe_core::Result;
use moe_core::backend::QuantConfig;

pub fn read(config: Settings) -> Result<Schemes> {
    let format = config.object("export").lower_case("weight_format")?;
    if !matches!(format.as_str(), "" | "real_quantized") {
        return unknown(config, format_args!("Quark format {format}"));
    }
    let of_linear = config.object("layer_type_quant_config").get("Linear");
    let usual = of_linear.map_or(config.object("global_quant_config"), |it| config.within(it));

    let mut rules = ModuleRules::new(config, "layer_quant_config");
    for (glob, rule) in config.members("layer_quant_config") {
        let pieces = glob.split('*').map(fancy_regex::escape);
        let pattern = pieces.collect::<Vec<_>>().join(".*");
        // A rule for the module of all experts holds for each of them.
        rules.add_pattern(format!(r"^{pattern}($|\.)"), scheme(rule))?;
    }
    Ok(Schemes::ByModule(scheme(usual)?, rules))
}

fn scheme(module: Settings) -> Result<QuantConfig> {
    let weight = module.object("weight");
    match weight.lower_case("dtype")?.as_str() {
        "fp4" if weight.lower_case("scale_format")? == "e8m0" => Ok(QuantConfig {
            bits: Some(4),
            group: group_size(weight)?,
            ..float_codes()
        }),
        "fp8_e4m3" => Ok(QuantConfig {
            block: block(weight, "block_size")?,
            ..float_codes()
        }),
        kind => Err(unsupported(module, format_args!("Quark type `{kind}`"))),
    }
}
