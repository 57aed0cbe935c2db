//! A released model, before any of its layers is loaded.

use super::LayerBuilder;
use crate::routing::rule_of;
use moe_checkpoint::Description;
use moe_core::Result;
use std::ops::Deref;
use std::path::Path;

/// A checkpoint of a known family, whose layers can be loaded. Opening it reads no weights. Its
/// [`Description`] tells its sizes.
#[derive(Debug)]
pub struct Model(Description);

impl Model {
    /// Opens a model's folder, or that of one of its files. For GGUF it takes a file, any file of a
    /// split set, or a folder that holds one model.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        Self::of(Description::open(folder)?)
    }

    /// Takes a model that is already open. It is refused if its routing rule is not valid.
    pub fn of(model: Description) -> Result<Self> {
        let first = model.moe_layers().first().copied().unwrap_or(0);
        rule_of(model.checkpoint(), &model.settings(first)?)?;
        Ok(Self(model))
    }

    /// Starts to load a layer, counted from 0.
    pub fn layer(&self, index: usize) -> LayerBuilder<'_> {
        LayerBuilder::new(self, index)
    }
}

impl Deref for Model {
    type Target = Description;

    fn deref(&self) -> &Description {
        &self.0
    }
}
