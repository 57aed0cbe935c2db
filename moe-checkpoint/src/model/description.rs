//! A model of a known family, before any of its weights is read.

use super::Inventory;
use crate::checkpoint::Checkpoint;
use crate::family::{Family, LayerSettings};
use crate::naming::MoeModule;
use moe_core::{Activation, Result};
use std::path::Path;
use std::sync::Arc;

/// A checkpoint of a known family, with what its settings say of each layer.
///
/// Where layers differ in their sizes or activation, the methods without a layer tell those of the first
/// with experts.
pub struct Description {
    inventory: Arc<Inventory>,
    pub(crate) family: &'static Family,
    /// Whether each layer has experts.
    sparse: Vec<bool>,
    first: LayerSettings,
}

impl Description {
    /// Opens what [`Checkpoint::open`] does.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        Self::of(Arc::new(Inventory::open(folder)?))
    }

    /// Reads the settings of a checkpoint that is already open.
    pub fn of(inventory: Arc<Inventory>) -> Result<Self> {
        let reader = inventory.reader()?;
        let family = reader.family()?;
        let sparse = reader.sparse_layers()?;
        let first = sparse.iter().position(|&is_sparse| is_sparse);
        Ok(Self {
            first: reader.settings(first.unwrap_or(0))?,
            inventory: inventory.clone(),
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
        self.inventory.reader().ok()?.architecture()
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

    /// The model's settings and tensors.
    pub fn checkpoint(&self) -> &Checkpoint {
        self.inventory.checkpoint()
    }

    /// The sizes and function of a layer, counted from 0. Its tensors need not be there.
    pub fn settings(&self, layer: usize) -> Result<LayerSettings> {
        self.inventory.reader()?.settings(layer)
    }

    /// The tensors of a layer's router and experts.
    pub fn module(&self, layer: usize) -> Result<MoeModule<'_>> {
        Ok(MoeModule {
            checkpoint: self.checkpoint(),
            naming: self.inventory.naming,
            family: self.family,
            layer,
            prefixes: self.inventory.prefixes_among(&self.sparse, layer)?,
            settings: self.settings(layer)?,
            used: Default::default(),
        })
    }
}

impl std::fmt::Debug for Description {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Description")
            .field("family", &self.family())
            .field("checkpoint", self.checkpoint())
            .finish_non_exhaustive()
    }
}
