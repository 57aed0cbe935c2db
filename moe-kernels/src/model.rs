//! A released model, before any of its layers is loaded.

use crate::LayerBuilder;
use crate::block::Block;
use crate::description::Description;
use crate::family::{Family, LayerFacts};
use crate::inventory::Inventory;
use moe_core::{Activation, Checkpoint, Result};
use std::path::Path;
use std::sync::Arc;

/// A checkpoint of a known family. Opening it reads no weights.
///
/// Where layers differ in their sizes or activation, it tells those of the first with experts.
pub struct Model {
    inventory: Arc<Inventory>,
    pub(crate) family: &'static Family,
    /// Whether each layer has experts.
    sparse: Vec<bool>,
    first: LayerFacts,
}

/// The sizes of one layer's routed experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Shape {
    pub experts: usize,
    pub top_k: usize,
    /// The values that they take and give, which in some families are of a latent width.
    pub hidden: usize,
    pub width: usize,
    pub is_gated: bool,
}

impl Shape {
    /// Weights in one expert.
    pub fn expert_weights(self) -> usize {
        (2 + usize::from(self.is_gated)) * self.hidden * self.width
    }
}

impl Model {
    /// Opens a model's folder, or that of one of its files. For GGUF it takes a file, any file of a
    /// split set, or a folder that holds one model.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        Self::of(Arc::new(Inventory::open(folder.as_ref())?))
    }

    #[doc(hidden)]
    pub fn of(inventory: Arc<Inventory>) -> Result<Self> {
        let description = Description::of(inventory.checkpoint())?;
        let family = description.family()?;
        let sparse = description.sparse_layers()?;
        let first = sparse.iter().position(|&is_sparse| is_sparse);
        Ok(Self {
            first: description.facts(first.unwrap_or(0))?,
            inventory,
            family,
            sparse,
        })
    }

    /// The family's name, such as `deepseek_v3`.
    pub fn family(&self) -> &'static str {
        self.family.types[0]
    }

    /// The architecture that a GGUF file names, such as `deepseek2`.
    pub fn gguf_architecture(&self) -> Option<&'static str> {
        match Description::of(self.checkpoint()) {
            Ok(Description::Gguf(reader)) => Some(reader.architecture()),
            _ => None,
        }
    }

    /// The number of layers, dense ones included.
    pub fn layer_count(&self) -> usize {
        self.sparse.len()
    }

    /// The layers that have experts.
    pub fn moe_layers(&self) -> Vec<usize> {
        (0..self.layer_count())
            .filter(|&layer| self.sparse[layer])
            .collect()
    }

    /// The multi-token-prediction layers that have experts. They are numbered on from
    /// [`Self::layer_count`], and load like any other.
    pub fn mtp_layers(&self) -> Vec<usize> {
        self.inventory.mtp_layers(self.layer_count())
    }

    /// Routed experts in a layer.
    pub fn expert_count(&self) -> usize {
        self.first.experts
    }

    /// Experts for each token.
    pub fn top_k(&self) -> usize {
        self.first.top_k
    }

    /// Values in a token.
    pub fn hidden_size(&self) -> usize {
        self.first.hidden
    }

    /// Values in a token of the routed experts, where they lie between two projections.
    pub fn latent_size(&self) -> Option<usize> {
        self.first.latent
    }

    /// The width of a routed expert.
    pub fn expert_width(&self) -> usize {
        self.first.width
    }

    /// The width of the shared expert, or 0.
    pub fn shared_width(&self) -> usize {
        self.first.shared_width
    }

    /// The experts' activation.
    pub fn activation(&self) -> Activation {
        self.first.activations[0]
    }

    /// The checkpoint's tensors.
    pub fn checkpoint(&self) -> &Checkpoint {
        self.inventory.checkpoint()
    }

    /// Starts to load a layer, counted from 0.
    pub fn layer(&self, index: usize) -> LayerBuilder<'_> {
        LayerBuilder::new(self, index)
    }

    #[doc(hidden)]
    pub fn shape(&self, layer: usize) -> Result<Shape> {
        let facts = self.facts(layer)?;
        Ok(Shape {
            experts: facts.experts,
            top_k: facts.top_k,
            hidden: facts.latent.unwrap_or(facts.hidden),
            width: facts.width,
            is_gated: facts.activations[0].is_gated(),
        })
    }

    pub(crate) fn facts(&self, layer: usize) -> Result<LayerFacts> {
        Description::of(self.checkpoint())?.facts(layer)
    }

    pub(crate) fn block(&self, layer: usize) -> Result<Block<'_>> {
        Ok(Block {
            checkpoint: self.checkpoint(),
            family: self.family,
            place: self.inventory.place_in(&self.sparse, layer)?,
            facts: self.facts(layer)?,
            used: Default::default(),
        })
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Model")
            .field("family", &self.family())
            .field("checkpoint", self.checkpoint())
            .finish_non_exhaustive()
    }
}
