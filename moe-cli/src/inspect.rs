//! `moe inspect`.

use crate::hub::Source;
use anyhow::{Context, Result};
use moe_kernels::Model;
use moe_kernels::host::Size;
use serde::Serialize;
use std::fmt::{self, Display};

#[derive(Serialize)]
pub struct Inspection {
    family: &'static str,
    gguf_architecture: Option<&'static str>,
    formats: Vec<&'static str>,
    layers: usize,
    moe_layers: Vec<usize>,
    mtp_layers: Vec<usize>,
    experts: usize,
    top_k: usize,
    hidden_size: usize,
    latent_size: Option<usize>,
    expert_width: usize,
    shared_width: usize,
    activation: String,
    /// The one that `layer_bytes` and the scratch are for.
    layer: usize,
    layer_bytes: u64,
    all_layers_bytes: u64,
    one_token_scratch_bytes: u64,
    most_scratch_bytes: u64,
}

pub fn inspect(source: &Source) -> Result<Inspection> {
    let model = source.open(None)?;
    let moe_layers = model.moe_layers();
    let layer = first_layer(&model).with_context(|| source.model.clone())?;
    let checked = model.layer(layer).check()?;
    let layer_bytes = checked.weight_bytes() as u64;
    let (formats, all_layers_bytes) = match model.gguf_architecture() {
        Some(_) => of_each_layer(&model)?,
        None => {
            let bytes = layer_bytes.saturating_mul(moe_layers.len() as u64);
            (checked.experts().formats(), bytes)
        }
    };
    Ok(Inspection {
        family: model.family(),
        gguf_architecture: model.gguf_architecture(),
        formats,
        layers: model.layer_count(),
        moe_layers,
        mtp_layers: model.mtp_layers(),
        experts: model.expert_count(),
        top_k: model.top_k(),
        hidden_size: model.hidden_size(),
        latent_size: model.latent_size(),
        expert_width: model.expert_width(),
        shared_width: model.shared_width(),
        activation: format!("{:?}", model.activation()),
        layer,
        layer_bytes,
        all_layers_bytes,
        one_token_scratch_bytes: checked.scratch_bytes(1) as u64,
        most_scratch_bytes: checked.scratch_bytes(usize::MAX) as u64,
    })
}

/// The first MoE layer that the files have. A folder may hold only some of a model's layers.
pub fn first_layer(model: &Model) -> Result<usize> {
    let layers = model.moe_layers();
    let listed = layers.iter().find(|&&layer| model.module(layer).is_ok());
    listed
        .or(layers.first())
        .copied()
        .context("no layer has experts")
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

impl Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "family         {}", self.family)?;
        if let Some(architecture) = self.gguf_architecture {
            writeln!(f, "architecture   {architecture}")?;
        }
        writeln!(f, "format         {}", self.formats.join(" and "))?;
        let runs = self
            .moe_layers
            .chunk_by(|a, b| a + 1 == *b)
            .map(|run| match run {
                [first, .., last] => format!("{first}-{last}"),
                _ => run[0].to_string(),
            });
        let runs = Vec::from_iter(runs).join(", ");
        writeln!(
            f,
            "MoE layers     {runs} ({} of {})",
            self.moe_layers.len(),
            self.layers
        )?;
        if !self.mtp_layers.is_empty() {
            let later = Vec::from_iter(self.mtp_layers.iter().map(usize::to_string));
            writeln!(f, "MTP layers     {}", later.join(", "))?;
        }
        let Self {
            experts,
            top_k,
            layer,
            ..
        } = self;
        writeln!(f, "experts        {experts}, of which a token uses {top_k}")?;
        writeln!(f, "hidden size    {}", self.hidden_size)?;
        if let Some(latent) = self.latent_size {
            writeln!(f, "latent size    {latent}")?;
        }
        writeln!(f, "expert width   {}", self.expert_width)?;
        writeln!(f, "shared width   {}", self.shared_width)?;
        writeln!(f, "activation     {}", self.activation)?;
        let [one, all] = [self.layer_bytes, self.all_layers_bytes].map(Size);
        writeln!(
            f,
            "memory         {one} for layer {layer}; {all} for all such layers"
        )?;
        let [least, most] = [self.one_token_scratch_bytes, self.most_scratch_bytes].map(Size);
        writeln!(f, "scratch        {least} for one token; at most {most}")
    }
}
