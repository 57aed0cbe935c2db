//! compressed-tensors, which describes each of its groups of modules.

use super::{add_scheme, block, group_size, unsupported};
use crate::files::Settings;
use crate::quantization::Schemes;
use moe_core::Result;
use moe_core::backend::QuantConfig;

pub fn read(config: Settings) -> Result<Schemes> {
    const FORMATS: [&str; 9] = [
        "pack-quantized",
        "int-quantized",
        "float-quantized",
        "naive-quantized",
        "mxfp4-pack-quantized",
        "mxfp8-quantized",
        "nvfp4-pack-quantized",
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
            refusal = Some(unsupported(config, format_args!("format {format}")));
            continue;
        }
        let scheme = compressed_weights(config.within(weights))?;
        add_scheme(&mut schemes, scheme, config, "config_groups")?;
    }
    if schemes.is_empty() {
        let no_group = || config.unexpected("config_groups", "a group with `weights`");
        return Ok(Schemes::Unknown(refusal.unwrap_or_else(no_group)));
    }
    Ok(Schemes::Known(schemes))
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
        is_compressed_tensors: true,
        ..QuantConfig::default()
    })
}
