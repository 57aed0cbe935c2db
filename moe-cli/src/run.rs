//! `moe run`.

use crate::files::{progress_bar, save_whole};
use crate::{compute::Compute, hub};
use anyhow::{Context, Result, bail};
use moe_kernels::internal::{Shard, Size, reserve};
use moe_kernels::{CheckedLayer, Layer, Quantize, Workspace};
use safetensors::{Dtype, tensor::TensorView};
use std::path::{Path, PathBuf};
use std::time::Instant;

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    source: hub::Source,
    /// The layer, counted from 0. Multi-token-prediction layers follow the last
    #[arg(long, value_name = "L")]
    layer: usize,
    /// A safetensors file with `hidden_states` [T,H], and `input_ids` [T] for DeepSeek-V4's hash layers
    /// and images
    #[arg(long, value_name = "IN")]
    input: PathBuf,
    /// The safetensors file to write, with `output` as F32 [T,H]
    #[arg(long, value_name = "OUT")]
    output: PathBuf,
    /// Quantize float, FP8 or FP4 experts as they load: int8 or int4
    #[arg(long, value_name = "FORMAT")]
    quantize: Option<Quantize>,
    /// Hold GGUF's IQ1, IQ2 and IQ3 types in 4.3 or 4.6 bits, which is faster
    #[arg(long)]
    widen_codebooks: bool,
    /// Keep packed weights in this folder
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
    #[command(flatten)]
    compute: Compute,
}

impl Run {
    pub fn run(self) -> Result<()> {
        let mut options = self.compute.options()?;
        if let Some(folder) = &self.cache {
            options = options.cache(folder);
        }
        let input = Shard::open(&self.input)?;
        let in_input = || self.input.display().to_string();
        let model = self.source.open(Some(self.layer))?;
        spare(
            &self.output,
            model.checkpoint().paths().chain([self.input.clone()]),
        )?;
        // The layer comes first, so that the input is not blamed for a config with a wrong width.
        let checked = model
            .layer(self.layer)
            .options(options)
            .quantize(self.quantize)
            .widen_codebooks(self.widen_codebooks)
            .check()?;
        let width = model.hidden_size();
        let shape = input.shape("hidden_states").unwrap_or(&[]);
        let hidden = match input.tensor("hidden_states") {
            // A tensor cannot be empty, but a batch can.
            _ if shape.contains(&0) && shape.last() == Some(&width) => Vec::new(),
            _ if shape.contains(&0) => {
                bail!(
                    "{}: hidden_states: expected shape [tokens, {width}], found {shape:?}",
                    in_input()
                )
            }
            Ok(states) if states.shape().last() == Some(&width) => {
                states.to_f32().with_context(in_input)?
            }
            Ok(states) => {
                return Err(states.unexpected(format_args!("shape [tokens, {width}]")))
                    .with_context(in_input);
            }
            Err(error) => return Err(error.into()),
        };
        let layer = load(checked)?;
        let has_ids = layer.reads_input_ids() && input.shape("input_ids").is_some();
        let ids = match hidden.is_empty() {
            true => Some(Vec::new()),
            false if has_ids || layer.needs_input_ids() => {
                Some(input.tensor("input_ids")?.to_i64().with_context(in_input)?)
            }
            false => None,
        };
        let mut output = Vec::new();
        reserve(&mut output, hidden.len(), self.output.display())?;
        output.resize(hidden.len(), 0f32);
        let workspace = &mut Workspace::new();
        match ids {
            Some(ids) => layer.forward_with_ids(workspace, &hidden, &ids, &mut output)?,
            None => layer.forward(workspace, &hidden, &mut output)?,
        }
        // Saving makes a copy of the output, which takes the room of these.
        drop(hidden);
        save(&self.output, &output, width)
            .with_context(|| format!("cannot write {}", self.output.display()))
    }
}

/// Refuses an output that would replace one of the files that are read.
fn spare(output: &Path, mut inputs: impl Iterator<Item = PathBuf>) -> Result<()> {
    if let Ok(real) = output.canonicalize()
        && let Some(input) =
            inputs.find(|input| input.canonicalize().is_ok_and(|input| input == real))
    {
        bail!(
            "--output {} would replace {}, which is an input",
            output.display(),
            input.display()
        );
    }
    Ok(())
}

/// Loads a layer with a progress bar, and reports on stderr what that took.
pub fn load(checked: CheckedLayer) -> Result<Layer> {
    let start = Instant::now();
    let bar = progress_bar("loading", checked.experts().weight_bytes() as u64);
    let read = checked.experts().source_bytes();
    let formats = checked.experts().formats().join(" and ");
    let layer = checked.load_with(&|done| bar.set_position(done as u64));
    drop(bar);
    let (layer, seconds) = (layer?, start.elapsed().as_secs_f64());
    let (experts, speed) = (layer.experts(), read as f64 / seconds / 1e9);
    experts
        .cache_notes()
        .iter()
        .for_each(|note| eprintln!("{note}"));
    eprintln!(
        "loaded {} of {formats} for {} in {seconds:.2} s ({speed:.2} GB/s)",
        Size(layer.weight_bytes() as u64),
        experts.isa()
    );
    if let Some(error) = experts.weight_error() {
        eprintln!("quantizing caused a relative weight error of {error:.2e}");
    }
    Ok(layer)
}

fn save(path: &Path, values: &[f32], width: usize) -> Result<()> {
    let view = TensorView::new(
        Dtype::F32,
        vec![values.len() / width, width],
        bytemuck::cast_slice(values),
    )?;
    let bytes = safetensors::serialize([("output", view)], None)?;
    let path = &path.canonicalize().unwrap_or_else(|_| path.into());
    // Renaming would replace a device or a pipe.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Ok(std::fs::write(path, bytes)?);
    }
    Ok(save_whole(path, &bytes[..])?)
}
