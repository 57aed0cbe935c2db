//! Reads `quantization_config` for what tensors cannot tell.

use super::settings::Settings;
use crate::projection::Stated;
use crate::{Error, Packing, Result, limits};

/// The schemes that the model's quantized tensors may follow, or the reason why they cannot be read.
pub(super) fn schemes(model: Settings) -> Result<Vec<Stated>> {
    let Some(config) = model
        .get("quantization_config")
        .or(model.get("compression_config"))
    else {
        return Ok(vec![Stated::default()]);
    };
    let config = model.within(config);
    let lower = |key: &str| Ok::<_, Error>(config.text(key)?.unwrap_or("").to_ascii_lowercase());
    let refuse = |what: &str| {
        Err(config.blame(Error::unsupported(format_args!(
            "quantization {what} is not supported"
        ))))
    };
    let integers = || {
        Ok::<_, Error>(Stated {
            bits: config.count("bits", 64)?,
            group: group_size(config)?,
            ..Stated::default()
        })
    };
    let method = lower("quant_method")?;
    let stated = match method.as_str() {
        "fp8" | "fbgemm_fp8" => match lower("fmt")?.as_str() {
            "" | "e4m3" | "e4m3fn" | "float8_e4m3fn" => Stated {
                block: block(config, "weight_block_size")?,
                float: Some(true),
                ..Stated::default()
            },
            other => return refuse(&format!("FP8 format {other}")),
        },
        "mxfp4" => Stated {
            float: Some(true),
            ..Stated::default()
        },
        "awq" => {
            let packing = match [lower("version")?, lower("format")?]
                .into_iter()
                .find(|name| !name.is_empty())
                .as_deref()
            {
                None | Some("gemm") => Packing::AwqGemm,
                Some("gemv") => Packing::AwqGemv,
                Some(other) => return refuse(&format!("AWQ version {other}")),
            };
            Stated {
                packing,
                zero_point: config.flag("zero_point")?,
                ..integers()?
            }
        }
        "gptq" => {
            let packing = match [lower("checkpoint_format")?, lower("format")?]
                .into_iter()
                .find(|name| !name.is_empty())
                .as_deref()
            {
                _ if config.flag("is_marlin_format")? == Some(true) => {
                    return refuse("GPTQ format marlin");
                }
                None | Some("gptq") => Packing::GptqV1,
                Some("gptq_v2") => Packing::GptqV2,
                Some(other) => return refuse(&format!("GPTQ format {other}")),
            };
            let scattered = config.flag("desc_act")? == Some(true)
                && config.flag("static_groups")? != Some(true);
            Stated {
                packing,
                zero_point: config.flag("sym")?.map(|symmetric| !symmetric),
                scattered,
                ..integers()?
            }
        }
        "compressed-tensors" | "compressed_tensors" => return compressed_tensors(config),
        "modelopt" if lower("quant_algo")? == "fp8" => Stated {
            float: Some(true),
            ..Stated::default()
        },
        "modelopt" => {
            return refuse(&format!(
                "modelopt {}",
                config.text("quant_algo")?.unwrap_or("NVFP4")
            ));
        }
        "mxfp8" => return refuse("MXFP8"),
        _ => return refuse(&format!("method `{method}`")),
    };
    Ok(vec![stated])
}

fn compressed_tensors(config: Settings) -> Result<Vec<Stated>> {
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
    let (mut schemes, mut refusal) = (Vec::new(), None);
    for group in groups
        .into_iter()
        .flat_map(|groups| groups.values())
        .map(|group| config.within(group))
    {
        let Some(weights) = group.get("weights").map(|weights| config.within(weights)) else {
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
            let name = if format.starts_with("nvfp4") {
                " (NVFP4)"
            } else if format.starts_with("mxfp8") {
                " (MXFP8)"
            } else {
                ""
            };
            refusal = Some(config.blame(Error::unsupported(format_args!(
                "quantization format {format}{name} is not supported"
            ))));
            continue;
        }
        let whole_rows = weights
            .text("strategy")?
            .is_some_and(|strategy| strategy.eq_ignore_ascii_case("channel"));
        let scattered = weights
            .get("actorder")
            .is_some_and(|order| order == "group" || order == true);
        let stated = Stated {
            packing: Packing::Plain,
            bits: weights.count("num_bits", 64)?,
            float: weights
                .text("type")?
                .map(|kind| kind.eq_ignore_ascii_case("float")),
            group: if whole_rows {
                Some(usize::MAX)
            } else {
                group_size(weights)?
            },
            block: block(weights, "block_structure")?,
            zero_point: Some(weights.flag("symmetric")? == Some(false)),
            scattered,
        };
        if !schemes.contains(&stated) {
            schemes.push(stated);
        }
        if schemes.len() > limits::SCHEMES {
            return Err(config.unexpected(
                "config_groups",
                format_args!("at most {} different ones", limits::SCHEMES),
            ));
        }
    }
    if config
        .get("transform_config")
        .and_then(|transforms| transforms.as_object())
        .is_some_and(|transforms| !transforms.is_empty())
    {
        return Err(config.blame(Error::unsupported(
            "quantization with a transform_config is not supported",
        )));
    }
    match schemes.is_empty() {
        true => {
            Err(refusal
                .unwrap_or_else(|| config.unexpected("config_groups", "a group with `weights`")))
        }
        false => Ok(schemes),
    }
}

fn group_size(config: Settings) -> Result<Option<usize>> {
    match config.number("group_size")? {
        Some(-1.0) => Ok(Some(usize::MAX)),
        Some(_) => config.size(&["group_size"], limits::WIDTH).map(Some),
        None => Ok(None),
    }
}

fn block(config: Settings, key: &str) -> Result<Option<[usize; 2]>> {
    let pair = |sizes: Vec<usize>| {
        sizes
            .try_into()
            .map_err(|_| config.unexpected(key, "two sizes"))
    };
    config.counts(key, limits::WIDTH)?.map(pair).transpose()
}
