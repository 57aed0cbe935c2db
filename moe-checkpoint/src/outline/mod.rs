//! What a model will take in memory, before its weights are there.
//!
//! Sizes come from the checks that loading makes. Where only a config is known, those are made on
//! blank tensors in the form that the config describes.

mod form;
mod forms;
mod mixers;
mod rest;

use crate::checkpoint::Checkpoint;
use crate::model::{Description, Inventory};
use forms::Module;
use moe_core::{Backend, Checked, Config, Error, Mlp, Options, Result, Weights};
use std::path::Path;
use std::sync::Arc;

/// A model of a known family, which need not have its weights.
pub struct Outline {
    model: Description,
    /// Whether the headers of its tensors are known, and not just its config.
    has_headers: bool,
}

impl Outline {
    /// Opens a folder that has at least a config, or GGUF files that have at least their headers.
    pub fn open(path: &Path) -> Result<Self> {
        let inventory = Inventory::of(Checkpoint::open_outline(path)?);
        let checkpoint = inventory.checkpoint();
        // A dense model has no family here, or no count of experts, and neither is the error to give.
        if let Some(kind) = inventory.naming.dense_kind(checkpoint)? {
            return Err(dense(checkpoint, &format!("this {kind} has no experts")));
        }
        let has_headers = checkpoint.names().next().is_some();
        let model = Description::of(Arc::new(inventory))?;
        if model.moe_layers().is_empty() {
            return Err(dense(model.checkpoint(), "no layer has experts"));
        }
        if !has_headers && let Some(model) = with_all_headers(model.checkpoint().folder()) {
            return Ok(Self {
                model,
                has_headers: true,
            });
        }
        Ok(Self { model, has_headers })
    }

    /// The model, whose layers may not be there to load.
    pub fn model(&self) -> &Description {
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
        backend: &dyn Backend,
        options: Options,
    ) -> Result<Checked<'_>> {
        if self.has_headers {
            let module = self.model.module(layer)?;
            let plan = module.config().options(options).plan()?;
            return plan.check(backend, &module.routed()?);
        }
        let settings = self.model.settings(layer)?;
        let shape = settings.shape();
        let form = forms::of(self.model.checkpoint(), Module::RoutedExperts, layer)?;
        let up = form.blank([shape.width, shape.hidden])?;
        let down = form.blank([shape.hidden, shape.width])?;
        let mlp = match shape.is_gated {
            true => Mlp::separate(up.clone(), up, down),
            false => Mlp::ungated(up, down),
        };
        let config = Config::new(shape.experts, shape.top_k, shape.hidden, shape.width)
            .activation(settings.activations[0])
            .options(options);
        let weights = Weights::per_expert(move |_| Ok(mlp.clone()));
        config.plan()?.check(backend, &weights)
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

fn dense(checkpoint: &Checkpoint, why: &str) -> Error {
    let error = Error::invalid(format_args!("the model is dense: {why}"));
    checkpoint.settings().blame(error)
}

/// The model in `folder`, if the files of all of its layers are there. A download may be under way, or
/// have fetched just one layer.
fn with_all_headers(folder: &Path) -> Option<Description> {
    let model = Description::open(folder).ok()?;
    let checkpoint = model.checkpoint();
    let is_there = |name| checkpoint.stored_bytes(name).is_ok();
    let has_layer = |&layer: &usize| model.module(layer).is_ok();
    let is_whole = checkpoint.names().all(is_there) && model.moe_layers().iter().all(has_layer);
    is_whole.then_some(model)
}
