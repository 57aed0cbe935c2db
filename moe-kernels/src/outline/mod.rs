//! What a model will take in memory, before its weights are there.
//!
//! Sizes come from the checks that loading makes. Where only a config is known, those are made on
//! blank tensors in the form that the config describes.

mod form;
mod forms;
mod mixers;
mod rest;

use crate::description::Description;
use crate::inventory::Inventory;
use crate::{AnyFormat, Model};
use forms::Module;
use moe_core::{Backend, Checked, Checkpoint, Config, Error, Mlp, Options, Result, Weights};
use std::path::Path;
use std::sync::Arc;

/// Keys by which configs count their experts, whatever the family.
const EXPERT_KEYS: [&str; 6] = [
    "num_experts",
    "n_routed_experts",
    "num_local_experts",
    "moe_num_experts",
    "num_moe_experts",
    "ffn_config",
];

/// A model of a known family, which need not have its weights.
pub struct Outline {
    model: Model,
    /// Whether the headers of its tensors are known, and not just its config.
    has_headers: bool,
}

impl Outline {
    /// Opens a folder that has at least a config, or GGUF files that have at least their headers.
    pub fn open(path: &Path) -> Result<Self> {
        let conventions = AnyFormat::new().conventions();
        let checkpoint = Checkpoint::open_outline(path, &conventions)?;
        require_experts(&checkpoint)?;
        let is_gguf = checkpoint.is_gguf();
        let model = Model::of(Arc::new(Inventory::of(checkpoint)))?;
        if model.moe_layers().is_empty() {
            return Err(dense(model.checkpoint(), "no layer has experts"));
        }
        let whole = (!is_gguf).then(|| with_all_headers(model.checkpoint().folder()));
        Ok(match whole.flatten() {
            Some(model) => Self {
                model,
                has_headers: true,
            },
            None => Self {
                model,
                has_headers: is_gguf,
            },
        })
    }

    /// Its layers may not be there to load.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Whether sizes come from the tensors' headers, and not just from the config.
    pub fn has_headers(&self) -> bool {
        self.has_headers
    }

    /// A layer's routed experts as they would load. The result is for its sizes alone.
    pub fn experts(
        &self,
        layer: usize,
        backend: AnyFormat,
        options: Options,
    ) -> Result<Checked<'_>> {
        if self.has_headers {
            let builder = self.model.layer(layer).options(options);
            return builder.backend(backend).check_experts();
        }
        let shape = self.model.shape(layer)?;
        let form = forms::of(self.model.checkpoint(), Module::RoutedExperts, layer)?;
        let up = form.blank([shape.width, shape.hidden])?;
        let down = form.blank([shape.hidden, shape.width])?;
        let mlp = match shape.is_gated {
            true => Mlp::separate(up.clone(), up, down),
            false => Mlp::ungated(up, down),
        };
        let config = Config::new(shape.experts, shape.top_k, shape.hidden, shape.width)
            .activation(self.model.facts(layer)?.activations[0])
            .options(options);
        let weights = Weights::per_expert(move |_| Ok(mlp.clone()));
        config.plan()?.check(&backend, &weights)
    }

    /// The stored bytes of all of the language model but its routed experts. Without headers it is an
    /// estimate.
    pub fn rest_bytes(&self) -> Result<u64> {
        match self.has_headers {
            true => rest::from_headers(&self.model),
            false => rest::from_config(&self.model),
        }
    }
}

/// A dense model has no family here, or no count of experts, and neither is the error to give.
fn require_experts(checkpoint: &Checkpoint) -> Result<()> {
    let config = checkpoint.settings();
    let (kind, has_experts) = if checkpoint.is_gguf() {
        let has_experts = checkpoint.names().any(|name| name.contains("_exp"));
        (config.text("general.architecture")?, has_experts)
    } else {
        let counts = |key: &&str| config.get(key).is_some_and(|count| count != 0);
        (config.text("model_type")?, EXPERT_KEYS.iter().any(counts))
    };
    match kind {
        Some(kind) if !has_experts => {
            Err(dense(checkpoint, &format!("this {kind} has no experts")))
        }
        _ => Description::of(checkpoint).map(drop),
    }
}

fn dense(checkpoint: &Checkpoint, why: &str) -> Error {
    let error = Error::invalid(format_args!("the model is dense: {why}"));
    checkpoint.settings().blame(error)
}

/// The model in `folder`, if the files of all of its layers are there. A download may be under way, or
/// have fetched just one layer.
fn with_all_headers(folder: &Path) -> Option<Model> {
    let model = Model::open(folder).ok()?;
    let checkpoint = model.checkpoint();
    let is_there = |name| checkpoint.stored_bytes(name).is_ok();
    let has_layer = |&layer: &usize| model.block(layer).is_ok();
    let is_whole = checkpoint.names().all(is_there) && model.moe_layers().iter().all(has_layer);
    is_whole.then_some(model)
}
