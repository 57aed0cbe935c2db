//! `moe inspect`.

use crate::hub::Source;
use anyhow::{Result, bail};
use moe_kernels::Model;
use moe_kernels::internal::Size;
use std::io::Write;

pub fn inspect(out: &mut impl Write, source: &Source) -> Result<()> {
    let model = source.open(None)?;
    let layers = model.moe_layers();
    let runs = layers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    // A folder may hold only some of a model's layers.
    let Some(&layer) = layers
        .iter()
        .find(|&&layer| model.layer(layer).files().is_ok())
        .or(layers.first())
    else {
        bail!("{}: no layer has experts", source.model);
    };
    let checked = model.layer(layer).check()?;
    let bytes = checked.weight_bytes() as u64;
    let mut formats = checked.experts().formats();
    let mut all_bytes = bytes.saturating_mul(layers.len() as u64);
    writeln!(out, "family         {}", model.family())?;
    if let Some(architecture) = model.gguf_architecture() {
        writeln!(out, "architecture   {architecture}")?;
        (formats, all_bytes) = of_each_layer(&model)?;
    }
    writeln!(out, "format         {}", formats.join(" and "))?;
    writeln!(
        out,
        "MoE layers     {} ({} of {})",
        runs.collect::<Vec<_>>().join(", "),
        layers.len(),
        model.layer_count()
    )?;
    let later: Vec<_> = model.mtp_layers().iter().map(usize::to_string).collect();
    if !later.is_empty() {
        writeln!(out, "MTP layers     {}", later.join(", "))?;
    }
    writeln!(
        out,
        "experts        {}, of which a token uses {}",
        model.expert_count(),
        model.top_k()
    )?;
    writeln!(out, "hidden size    {}", model.hidden_size())?;
    if let Some(latent) = model.latent_size() {
        writeln!(out, "latent size    {latent}")?;
    }
    writeln!(out, "expert width   {}", model.expert_width())?;
    writeln!(out, "shared width   {}", model.shared_width())?;
    writeln!(out, "activation     {:?}", model.activation())?;
    writeln!(
        out,
        "memory         {} for layer {layer}; {} for all such layers",
        Size(bytes),
        Size(all_bytes)
    )?;
    let scratch = |tokens| Size(checked.scratch_bytes(tokens) as u64);
    Ok(writeln!(
        out,
        "scratch        {} for one token; at most {}",
        scratch(1),
        scratch(usize::MAX)
    )?)
}

/// The formats and the bytes of all MoE layers. In GGUF, each may have types of its own.
fn of_each_layer(model: &Model) -> Result<(Vec<&'static str>, u64)> {
    let (mut formats, mut bytes) = (Vec::new(), 0);
    for layer in model.moe_layers() {
        let checked = model.layer(layer).check()?;
        bytes += checked.weight_bytes() as u64;
        for format in checked.experts().formats() {
            if !formats.contains(&format) {
                formats.push(format);
            }
        }
    }
    Ok((formats, bytes))
}
