//! `moe run`.

mod tensors;

use crate::compute::{Compute, Holding};
use crate::hub;
use crate::output::Output;
use anyhow::Result;
use moe_kernels::host::{Size, reserve};
use moe_kernels::{CheckedLayer, Layer, LayerBatch, Workspace, progress};
use safetensors::Dtype;
use serde::Serialize;
use std::fmt::{self, Display};
use std::path::PathBuf;
use std::time::Instant;
use tensors::{Input, matrix};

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
    /// Take `topk_ids` and `topk_weights` [T,k] from this safetensors file, in place of the router's
    #[arg(long, value_name = "FILE")]
    routing: Option<PathBuf>,
    /// Also write `topk_ids`, `topk_weights` and `expert_counts` [1,E] to OUT
    #[arg(long)]
    save_routing: bool,
    #[command(flatten)]
    holding: Holding,
    /// Keep packed weights in this folder
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
    #[command(flatten)]
    compute: Compute,
}

/// What loading a layer took.
#[derive(Serialize)]
pub struct Loaded {
    formats: Vec<&'static str>,
    isa: String,
    weight_bytes: u64,
    load_seconds: f64,
    weight_error: Option<f64>,
    cache_notes: Vec<String>,
}

#[derive(Serialize)]
struct Report {
    layer: usize,
    tokens: usize,
    #[serde(flatten)]
    loaded: Loaded,
    expert_counts: Vec<u64>,
}

impl Display for Report {
    /// The result is the file, which may itself be stdout.
    fn fmt(&self, _: &mut fmt::Formatter) -> fmt::Result {
        Ok(())
    }
}

impl Run {
    pub fn run(self, output: Output) -> Result<()> {
        let mut options = self.compute.options()?;
        if let Some(folder) = &self.cache {
            options = options.cache(folder);
        }
        let input = Input::open(&self.input)?;
        let given = self.routing.as_deref().map(Input::open).transpose()?;
        let model = self.source.open(Some(self.layer))?;
        let own_inputs = [self.input.clone()].into_iter().chain(self.routing.clone());
        tensors::spare(&self.output, model.checkpoint().paths().chain(own_inputs))?;

        // The layer comes first, so that the input is not blamed for a config with a wrong width.
        let builder = model.layer(self.layer).options(options);
        let checked = builder.backend(self.holding.backend()).check()?;
        let (width, shape) = (model.hidden_size(), model.settings(self.layer)?.shape());
        let hidden = input.hidden_states(width)?;
        let tokens = hidden.len() / width;
        let given = given.map(|file| file.routing(tokens, shape.top_k, shape.experts));
        let given = given.transpose()?;
        let (layer, loaded) = load(checked)?;

        let may_read_ids = layer.reads_input_ids() && input.has("input_ids");
        let reads_ids = tokens > 0 && given.is_none() && (may_read_ids || layer.needs_input_ids());
        let input_ids = if reads_ids {
            input.input_ids()?
        } else {
            Vec::new()
        };
        let mut result = self.zeros::<f32>(hidden.len())?;
        let reported_pairs = if self.save_routing {
            tokens * shape.top_k
        } else {
            0
        };
        let mut ids = self.zeros(reported_pairs)?;
        let mut weights = self.zeros(reported_pairs)?;
        let mut expert_counts = vec![0; shape.experts];

        let mut batch = LayerBatch::new(&hidden).count_experts(&mut expert_counts);
        // An empty batch has all of its ids.
        if reads_ids || tokens == 0 {
            batch = batch.input_ids(&input_ids);
        }
        if let Some(given) = &given {
            batch = batch.routing(&given.ids, &given.weights);
        }
        if self.save_routing {
            batch = batch.report_routing(&mut ids, &mut weights);
        }
        layer.forward_batch(&mut Workspace::new(), batch, &mut result)?;

        // Saving makes a copy of the output, which takes the room of these.
        drop(hidden);
        let mut saved = vec![("output", matrix(Dtype::F32, &result, width)?)];
        if self.save_routing {
            saved.push(("topk_ids", matrix(Dtype::I32, &ids, shape.top_k)?));
            saved.push(("topk_weights", matrix(Dtype::F32, &weights, shape.top_k)?));
            saved.push((
                "expert_counts",
                matrix(Dtype::I64, &expert_counts, shape.experts)?,
            ));
        }
        tensors::save(&self.output, saved)?;
        output.print(&Report {
            layer: self.layer,
            tokens,
            loaded,
            expert_counts,
        })
    }

    /// Room for one of the output's tensors.
    fn zeros<T: Clone + Default>(&self, count: usize) -> Result<Vec<T>> {
        let mut values = Vec::new();
        reserve(&mut values, count, self.output.display())?;
        values.resize(count, T::default());
        Ok(values)
    }
}

/// Loads a layer with a progress bar, and notes on stderr what that took.
pub fn load(checked: CheckedLayer) -> Result<(Layer, Loaded)> {
    let start = Instant::now();
    let bar = progress::of_bytes("loading", checked.experts().weight_bytes() as u64);
    let read = checked.experts().source_bytes();
    let formats = checked.experts().formats();
    let layer = checked.load_with(&|done| bar.set_position(done as u64))?;
    drop(bar);
    let experts = layer.experts();
    let loaded = Loaded {
        formats,
        isa: experts.isa().to_string(),
        weight_bytes: layer.weight_bytes() as u64,
        load_seconds: start.elapsed().as_secs_f64(),
        weight_error: experts.weight_error(),
        cache_notes: experts.cache_notes().to_vec(),
    };
    loaded
        .cache_notes
        .iter()
        .for_each(|note| eprintln!("{note}"));
    eprintln!(
        "loaded {} of {} for {} in {:.2} s ({:.2} GB/s)",
        Size(loaded.weight_bytes),
        loaded.formats.join(" and "),
        loaded.isa,
        loaded.load_seconds,
        read as f64 / loaded.load_seconds / 1e9
    );
    if let Some(error) = loaded.weight_error {
        eprintln!("quantizing caused a relative weight error of {error:.2e}");
    }
    Ok((layer, loaded))
}
