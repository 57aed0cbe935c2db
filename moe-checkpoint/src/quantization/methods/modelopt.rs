//! NVIDIA's ModelOpt, whose settings are in `config.json` or in files beside it.

use super::{
    USUAL_GROUP, add_scheme, block, float_codes, fp8_in, group_size, signed_int4, unknown,
};
use crate::files::Settings;
use crate::quantization::Schemes;
use moe_core::Result;
use moe_core::backend::QuantConfig;

/// The `quant_algo` of a model whose modules each have their own.
pub const MIXED: &str = "mixed_precision";

pub fn read(config: Settings) -> Result<Schemes> {
    if config.lower_case("quant_algo")? != MIXED {
        return match scheme(config)? {
            Some(scheme) => Ok(Schemes::Known(vec![scheme])),
            None => {
                let algorithm = config.text("quant_algo")?.unwrap_or_default();
                unknown(config, format_args!("modelopt {algorithm}"))
            }
        };
    }
    // No projection's tensors fit two algorithms, so the names of the modules are not needed.
    let mut schemes = vec![float_codes()];
    for (_, module) in config.members("quantized_layers") {
        if let Some(scheme) = scheme(module)? {
            add_scheme(&mut schemes, scheme, config, "quantized_layers")?;
        }
    }
    // The lists of W4AFP8 releases need not name the modules that stay in FP8.
    schemes.push(fp8_in([USUAL_GROUP; 2]));
    Ok(Schemes::Known(schemes))
}

/// The scheme of a `quant_algo`, if we know it.
fn scheme(config: Settings) -> Result<Option<QuantConfig>> {
    Ok(match config.lower_case("quant_algo")?.as_str() {
        "" | "fp8" | "fp8_per_channel_per_token" | "mxfp8" | "mxfp4" => Some(float_codes()),
        "fp8_pb_wo" | "fp8_block_scales" => Some(fp8_in(fp8_block(config)?)),
        "w4a8_awq" => Some(signed_int4(config)?),
        // What its variants do to the inputs shows in their tensors, which are refused.
        name if name.contains("nvfp4") => Some(float_codes()),
        _ => None,
    })
}

fn fp8_block(config: Settings) -> Result<[usize; 2]> {
    for (_, group) in config.members("config_groups") {
        if let Some(block) = block(group.object("weights"), "block_structure")? {
            return Ok(block);
        }
    }
    Ok([group_size(config)?.unwrap_or(USUAL_GROUP); 2])
}
